"""Every head's answer for new images, from one pass."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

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

    def __init__(self, card: MultitaskCard, outputs: Outputs, **options: Any) -> None:
        routines, self._card = card["routines"], card
        heads = [each["name"] for each in routines if each["type"] == "classify"]
        super().__init__(card, outputs, heads, **options)
        self._needs_shape = any(each["type"] == "segment" for each in routines)

    def _answer_in(self, result: dict[str, Any], head: str) -> dict[str, Any]:
        return result[head]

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
            mask = masks.predicted_image(ids.numpy(), card)
            answer["mask"] = self._save(mask, Path(card["name"]), item)
        elif self._inline_masks:
            masks.predicted_image(ids.numpy(), card).save(file := io.BytesIO(), "PNG")
            answer["mask"] = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        return answer


def _answer(card: RoutineCard, output: Tensor) -> dict[str, Any]:
    labels = card["labels"]
    if card["type"] == "regress":
        return {"values": dict(zip(labels, output.tolist(), strict=True))}
    if card["type"] != "multilabel":
        return top_class(labels, output)
    scores = dict(zip(labels, output.sigmoid().tolist(), strict=True))
    chosen = [label for label, score in scores.items() if score >= card["threshold"]]
    return {"labels": chosen, "scores": scores}
