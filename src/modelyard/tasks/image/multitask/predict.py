"""Every head's answer for new images, from one pass."""

import base64
import io
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from modelyard.runs.files import replacing
from modelyard.tasks.image.multitask.model import (
    EMBEDDING,
    MultitaskCard,
    RoutineCard,
    output_names,
)
from modelyard.tasks.image.multitask.routines import masks
from modelyard.tasks.image.multitask.segmentation_head import predicted_classes
from modelyard.vision.onnx import Outputs
from modelyard.vision.predictor import ImagePredictor, top_class


class RoutinePredictor(ImagePredictor):
    """Gives every head's answer, and writes masks into the folder `to`."""

    _batch_size = 16
    _inline_masks = False
    """Whether a result holds its mask itself, as a data URL."""

    def __init__(self, card: MultitaskCard, outputs: Outputs, to: Path | None) -> None:
        super().__init__(card["input"], outputs)
        self._card, self._to = card, to
        self._needs_shape = any(each["type"] == "segment" for each in card["routines"])
        self._written: set[str] = set()
        self._numbers: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))

    def _result(self, item: Any, shape: tuple[int, ...], rows: Sequence[Tensor]) -> dict[str, Any]:
        outputs = dict(zip(output_names(self._card["routines"]), rows, strict=True))
        answers: dict[str, Any] = {}
        for card in self._card["routines"]:
            output = outputs.get(card["name"])
            if card["type"] == "segment":
                answer = self._mask(card, item, outputs[card["name"]], shape)
            else:
                answer = {} if output is None else _answer(card, output.double())
            if card["type"] == "contrastive":
                answer["embedding"] = outputs[EMBEDDING].tolist()
            answers[card["name"]] = answer
        if self._card["task"] != "multitask":
            (answers,) = answers.values()
        return answers

    def _mask(
        self, card: RoutineCard, item: Any, logits: Tensor, shape: tuple[int, ...]
    ) -> dict[str, Any]:
        ids, labels = predicted_classes(logits, shape, card["never_predicted"]), card["labels"]
        areas, order = ids.flatten().bincount().sort(descending=True, stable=True)
        answer: dict[str, Any] = {
            "classes": [labels[number] for number in order[areas > 0].tolist()],
            "shares": [area / ids.numel() for area in areas[areas > 0].tolist()],
        }
        if self._to:
            path = self._free_path(self._to / card["name"], item)
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as partial:
                masks.predicted_image(ids.numpy(), card).save(partial, "PNG")
            answer["mask"] = str(path)
        elif self._inline_masks:
            masks.predicted_image(ids.numpy(), card).save(file := io.BytesIO(), "PNG")
            answer["mask"] = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        return answer

    def _free_path(self, folder: Path, item: Any) -> Path:
        """Named after the input, with a number if another input of that name came first."""
        stem = item.stem if isinstance(item, Path) else "image"
        numbers = self._numbers[str(folder / stem).lower()]
        numbered = (folder / (f"{stem}-{n}.png" if n > 1 else f"{stem}.png") for n in numbers)
        own = item.resolve() if isinstance(item, Path) else None
        # Some file systems ignore case.
        path = next(
            p for p in numbered if str(p).lower() not in self._written and p.resolve() != own
        )
        self._written.add(str(path).lower())
        return path


def _answer(card: RoutineCard, output: Tensor) -> dict[str, Any]:
    labels = card["labels"]
    if card["type"] == "regress":
        return {"values": dict(zip(labels, output.tolist(), strict=True))}
    if card["type"] != "multilabel":
        return top_class(labels, output)
    scores = dict(zip(labels, output.sigmoid().tolist(), strict=True))
    chosen = [label for label, score in scores.items() if score >= card["threshold"]]
    return {"labels": chosen, "scores": scores}
