"""Labels for new images, read exactly as validation images are."""

import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from modelyard.data.images import decode
from modelyard.data.inputs import expand
from modelyard.engine.hardware import choose_device
from modelyard.engine.task import Predictor
from modelyard.errors import SampleError
from modelyard.tasks.classify import export
from modelyard.vision.views import centre

_BATCH = 32


class ClassPredictor(Predictor):
    """Takes paths of images, folders and JSONL files, encoded bytes, and Pillow images."""

    def __init__(self, card: Mapping[str, Any], logits: Callable[[Tensor], Tensor]) -> None:
        self.classes: list[str] = card["classes"]
        self._input, self._logits = card["input"], logits

    def stream(self, inputs: Iterable[Any]) -> Iterator[dict[str, Any]]:
        items = expand(inputs, "image")
        with ThreadPoolExecutor() as pool:
            while group := list(itertools.islice(items, _BATCH)):
                views = list(pool.map(self._view, group))
                good = [view for view in views if isinstance(view, Tensor)]
                rows = iter(self._logits(torch.stack(good)).double().softmax(1) if good else ())
                for item, view in zip(group, views, strict=True):
                    if isinstance(view, SampleError):
                        yield {"input": _name(item), "error": str(view)}
                        continue
                    row = next(rows)
                    scores = dict(zip(self.classes, row.tolist(), strict=True))
                    label = self.classes[int(row.argmax())]
                    yield {"input": _name(item), "label": label, "scores": scores}

    def _view(self, item: Any) -> Tensor | SampleError:
        try:
            pixels = decode(_encoded(item), _name(item), self._input["decode_size"])
        except SampleError as error:
            return error
        return centre(pixels, self._input["size"], self._input["crop"])


def _name(item: Any) -> str:
    return str(item) if isinstance(item, Path) else f"<{type(item).__name__}>"


def _encoded(item: Any) -> bytes:
    if isinstance(item, bytes):
        return item
    if isinstance(item, Image.Image):
        # Through a lossless file, so that orientation and colour take the one path of all images.
        buffer = io.BytesIO()
        kind = "TIFF" if item.mode in ("CMYK", "F", "I", "LAB", "YCbCr") else "PNG"
        item.save(buffer, kind, exif=item.getexif(), compress_level=0)
        return buffer.getvalue()
    if not isinstance(item, Path):
        raise SampleError(f"{_name(item)}: give a path, bytes or a Pillow image")
    try:
        return item.read_bytes()
    except OSError as error:
        raise SampleError(f"{item}: {error.strerror}") from error


def open_predictor(card: Mapping[str, Any], weights: dict[str, Tensor] | Path) -> ClassPredictor:
    if isinstance(weights, Path):
        return ClassPredictor(card, export.open_onnx(card, weights))
    device = choose_device()
    model = export.restore(card, weights).to(device)

    @torch.no_grad()
    def logits(images: Tensor) -> Tensor:
        return model(model.normalise(images.to(device))).cpu()

    return ClassPredictor(card, logits)
