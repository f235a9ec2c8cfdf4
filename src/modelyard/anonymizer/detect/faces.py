"""The face detectors that come as ONNX files: YuNet and CenterFace."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from modelyard.anonymizer.config import SearchConfig
from modelyard.anonymizer.detect.base import pixels_key
from modelyard.console import log
from modelyard.data.cache import shared_cache
from modelyard.data.fingerprint import file_digest
from modelyard.data.media.regions import Detection
from modelyard.errors import InputError, import_extra

_LONGEST = 1920  # pixels; anything larger is reduced, and left to the tiles
_CLOSE_UP = 256  # both networks miss faces of many hundred pixels, so they also see this size
_OVERLAP = 0.3  # of two boxes with a higher IoU, the weaker is the same face
_STRIDES = (8, 16, 32)
_YUNET = [f"{head}_{stride}" for stride in _STRIDES for head in ("cls", "obj", "bbox")]

# From the outputs, the input's width and the threshold: rows of centre x, y, width, height, score.
Decoder = Callable[[Sequence[np.ndarray], int, float], np.ndarray]


def _yunet(outputs: Sequence[np.ndarray], width: int, threshold: float) -> np.ndarray:
    found = []
    for level, stride in enumerate(_STRIDES):
        face, thing, boxes = (each[0] for each in outputs[3 * level : 3 * level + 3])
        scores = np.sqrt(face.clip(0, 1) * thing.clip(0, 1))[:, 0]
        cells = np.flatnonzero(scores >= threshold)
        corners = np.stack(np.divmod(cells, width // stride)[::-1], 1)
        shapes = np.hstack([corners + boxes[cells, :2], np.exp(boxes[cells, 2:])]) * stride
        found.append(np.column_stack([shapes, scores[cells]]))
    return np.concatenate(found)


def _centerface(outputs: Sequence[np.ndarray], _width: int, threshold: float) -> np.ndarray:
    heat, sizes, offsets = (each[0] for each in outputs)  # the last two hold y, then x
    rows, columns = np.nonzero(heat[0] >= threshold)
    centres = np.stack([columns, rows]) + offsets[::-1, rows, columns] + 0.5
    sides = np.exp(sizes[::-1, rows, columns])
    return np.column_stack([4 * centres.T, 4 * sides.T, heat[0, rows, columns]])


def _suppress(found: np.ndarray) -> list[Detection]:
    found = found[np.argsort(-found[:, 4], kind="stable")]
    low, high = found[:, :2] - found[:, 2:4] / 2, found[:, :2] + found[:, 2:4] / 2
    areas = found[:, 2] * found[:, 3]
    faces, rest = [], np.arange(len(found))
    while len(rest):
        best, rest = rest[0], rest[1:]
        (left, top), (right, bottom) = low[best].tolist(), high[best].tolist()
        faces.append(Detection("faces", (left, top, right, bottom), float(found[best, 4])))
        sides = np.minimum(high[best], high[rest]) - np.maximum(low[best], low[rest])
        shared = sides.clip(0).prod(1)
        rest = rest[shared <= _OVERLAP * (areas[best] + areas[rest] - shared)]
    return faces


class FaceNetwork:
    """A YuNet or CenterFace detector, run by onnxruntime."""

    def __init__(self, path: Path, search: SearchConfig, device: str) -> None:
        onnx = import_extra("onnx", "anonymize", f"The detector {path.name}")
        self.search = search
        model = onnx.load(path, load_external_data=False)
        shapes = {out.name: out.type.tensor_type.shape.dim for out in model.graph.output}
        channels = [len(dims) == 4 and dims[1].dim_value for dims in shapes.values()]
        self.decode: Decoder
        if shapes.keys() >= set(_YUNET):
            self.decode, self.outputs, self.colours = _yunet, _YUNET, slice(None, None, -1)
        elif channels == [1, 2, 2, 10]:
            self.decode, self.outputs, self.colours = _centerface, list(shapes)[:3], slice(None)
        else:
            raise ValueError("its outputs are neither YuNet's nor CenterFace's")
        self.input = _loosen(model.graph, self.outputs)
        self.session = _session(model.SerializeToString(), device)
        self._run(np.zeros((32, 64, 3), np.uint8), 1)  # a graph may be tied to one size
        self._key = f"faces 1 {file_digest(path)} {self.session.get_providers()} {search.threshold}"

    def __call__(self, pixels: np.ndarray, video: bool) -> list[Detection]:
        short, long = sorted(pixels.shape[:2])
        size = self.search.size
        zoom = min(1, _LONGEST / long) if size == "auto" else min(size / short, 2 * size / long)
        found = [self._scan(pixels, zoom)]
        if short * zoom > 2.5 * _CLOSE_UP:
            found.append(self._scan(pixels, _CLOSE_UP / short))
        return _suppress(np.concatenate(found))

    def _scan(self, pixels: np.ndarray, zoom: float) -> np.ndarray:
        key, cache = f"{self._key} {pixels_key(pixels)} {zoom}", shared_cache()
        if (stored := cache.get(key)) is None:
            cache.put(key, stored := bytearray(self._run(pixels, zoom).tobytes()))
        return np.frombuffer(stored).reshape(-1, 5)

    def _run(self, pixels: np.ndarray, zoom: float) -> np.ndarray:
        full_height, full_width = pixels.shape[:2]
        height, width = math.ceil(full_height * zoom), math.ceil(full_width * zoom)
        if zoom != 1:
            resized = Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR)
            pixels = np.asarray(resized)
        batch = np.zeros(
            (1, 3, math.ceil(height / 32) * 32, math.ceil(width / 32) * 32), np.float32
        )
        batch[0, :, :height, :width] = pixels.transpose(2, 0, 1)[self.colours]
        outputs = self.session.run(self.outputs, {self.input: batch})
        if not all(np.isfinite(output).all() for output in outputs):
            raise InputError(f"{self.search.detector} gives NaN scores. Choose another detector.")
        across, down = full_width / width, full_height / height
        found = self.decode(outputs, batch.shape[3], self.search.threshold)
        return found * [across, down, across, down, 1]


def _loosen(graph: Any, outputs: Sequence[str]) -> str:
    """Make the graph take any size and give only `outputs`. Returns its input's name."""
    # Weights that are listed as inputs count as changeable, which stops the runtime fusing layers.
    weights = {tensor.name for tensor in graph.initializer}
    [image] = [each for each in graph.input if each.name not in weights]
    for values, names in ((graph.input, [image.name]), (graph.output, outputs)):
        for value in [each for each in values if each.name not in names]:
            values.remove(value)
    batch, _, height, width = image.type.tensor_type.shape.dim
    batch.dim_value, height.dim_param, width.dim_param = 1, "height", "width"
    for output in graph.output:
        output.type.tensor_type.ClearField("shape")
    graph.ClearField("value_info")
    return image.name


def _session(model: bytes, device: str) -> Any:
    runtime = import_extra("onnxruntime", "anonymize", "An ONNX detector")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    threads = os.environ.get("OMP_NUM_THREADS", "")
    options.intra_op_num_threads = int(threads) if threads.isdecimal() else 0
    # A spinning thread would take a core from the video encoder.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers: list[Any] = ["CPUExecutionProvider"]
    (kind, _, number), cuda = device.partition(":"), "CUDAExecutionProvider"
    if kind in ("auto", "cuda") and cuda in runtime.get_available_providers():
        providers.insert(0, (cuda, {"device_id": int(number)}) if number else cuda)
    elif device not in ("auto", "cpu"):
        log.warning(f"this onnxruntime cannot use {device}, so the face detector runs on the CPU")
    return runtime.InferenceSession(model, options, providers=providers)
