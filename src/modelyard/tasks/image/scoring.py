"""For `eval` of an image model: other data, exports in other formats, and a row for each image."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from modelyard.data.config import TableKeys
from modelyard.data.dataset.image_set import ImageSet
from modelyard.data.sources.files import FileSource
from modelyard.data.sources.listed import Columns, table_rows
from modelyard.data.stream import Stream
from modelyard.engine.task import Predictor
from modelyard.errors import InputError, SampleError
from modelyard.runs.predictions import WithColumns
from modelyard.supplied import NO_DATA
from modelyard.vision.onnx import Outputs

_OF_THE_RUN = ("val", "test", "train_count", "val_count", "exclude", "fold")
"""The keys of a data section that do not carry over to other data."""


def only_val(stored: Mapping[str, Any] | None, val: str | None) -> dict[str, Any]:
    """A data section that reads nothing but `val`, and that as the run read its own data."""
    kept = {key: value for key, value in (stored or {}).items() if key not in _OF_THE_RUN}
    return kept | {"train": NO_DATA, "val": val}


class Imported(nn.Module):
    """An export that another library runs, with as much of a task's model as scoring calls."""

    def __init__(self, outputs: Outputs, routines: Mapping[str, Mapping[str, Any]]) -> None:
        """`routines` are the cards of the outputs, in their order."""
        super().__init__()
        self._outputs, self._routines = outputs, routines

    def normalise(self, images: Tensor) -> Tensor:
        return images  # The export's runner does it.

    features = normalise

    def classify(self, images: Tensor) -> Tensor:
        return self._outputs(images.cpu())[0]

    def run(self, images: Tensor, names: Collection[str]) -> tuple[None, dict[str, Tensor]]:
        outputs = dict(zip(self._routines, self._outputs(images.cpu()), strict=False))
        for name, card in self._routines.items():
            if card.get("type") == "regress":  # which is scored in standard units
                scale, mean = outputs[name].new_tensor([card["scale"], card["mean"]])
                outputs[name] = (outputs[name] - mean) / scale
        return None, outputs


def image_batches(streams: Sequence[Stream], most: int) -> Iterator[Tensor]:
    """Evenly spaced images, as uint8 NHWC, without any that scoring has named as unreadable."""
    places = [
        (each, n) for each in streams for n in each.some(min(len(each), most // len(streams)))
    ]
    for start in range(0, len(places), 8):
        images = []
        for stream, index in places[start : start + 8]:
            with suppress(SampleError):
                images.append(stream.load(index, 0)["image"])
        if images:
            yield torch.stack(images)


class ScoredSet(NamedTuple):
    """A held-out set, as its rows need it."""

    images: ImageSet
    keys: Any
    """Its data section."""
    classes: Sequence[str]
    """Empty unless its images have one class each."""
    routine: str | None
    """The key of its head's answer, if a prediction has several."""


def sample_rows(predictor: Predictor, name: str, scored: ScoredSet) -> Iterator[dict[str, Any]]:
    """Each image's prediction, label and table columns. A skipped one has its error."""
    images, keys, names, routine = scored
    source = images.source
    labels = dict(zip(images.rows.tolist(), images.labels.tolist(), strict=True))
    rows = np.arange(len(source)) if images.skipped else images.rows
    columns = _columns(images, keys)
    for start in range(0, len(rows), 256):
        contents = {row: _read(images, row) for row in rows[start : start + 256].tolist()}
        results = predictor.stream([each for each in contents.values() if isinstance(each, bytes)])
        for row, content in contents.items():
            result: dict[str, Any]
            result = next(results) if isinstance(content, bytes) else {"error": str(content)}
            if "error" in result:
                result = {"error": result["error"].replace("<bytes>", source.location(row), 1)}
            elif row not in labels:
                continue
            else:
                result = result[routine] if routine else result
                if names:
                    truth = names[labels[row]]
                    result |= {"true_label": truth, "correct": result["label"] == truth}
            place = source.location(row)
            result = {"set": name, "input": None, **result} | {"input": place}
            yield WithColumns.of(result, columns.get(Path(place), {}), "true_label", "correct")


def _read(images: ImageSet, row: int) -> bytes | SampleError:
    try:
        return images.source.read(row)
    except SampleError as error:
        return error


def _columns(images: ImageSet, keys: Any) -> dict[Path, Columns]:
    table = images.source.table
    if not (table and isinstance(images.source, FileSource) and isinstance(keys, TableKeys)):
        return {}
    try:
        return dict(table_rows(Path(table), keys))
    except InputError:  # It was in memory, or several files, and so cannot be read again.
        return {}
