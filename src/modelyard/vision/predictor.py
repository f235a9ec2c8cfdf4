"""What the predictors of image models share: inputs are read exactly as validation images are."""

import itertools
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from modelyard.data.media.images import decode, upright_shape
from modelyard.data.sources.inputs import encoded, name_of
from modelyard.data.sources.listed import Columns, with_columns
from modelyard.data.threads import thread_pool
from modelyard.engine.device.hardware import choose_device, without_tf32
from modelyard.engine.task import Predictor
from modelyard.errors import InputError, SampleError
from modelyard.kernels import frozen
from modelyard.runs.files import replacing
from modelyard.runs.predictions import WithColumns
from modelyard.vision import explain as explaining
from modelyard.vision import unknown
from modelyard.vision.onnx import Outputs
from modelyard.vision.spec import ImageCard, has_draft, window_of
from modelyard.vision.transforms import EvalTransform
from modelyard.vision.trunk import Trunk, WithDistances


@dataclass(frozen=True)
class _Input:
    """A decoded input."""

    image: Tensor
    shape: tuple[int, ...]
    """The upright image's own height and width, if the predictor needs them."""


class ImagePredictor(Predictor):
    """Takes paths of images, folders, tables and JSONL files, and images in memory or in files."""

    _batch_size = 32
    _needs_shape = False

    def __init__(
        self,
        card: ImageCard,
        outputs: Outputs,
        heads: Sequence[str],
        to: Path | None,
        explain: bool,
        unknown_rate: float | None,
    ) -> None:
        """`heads` are those that classify. Masks and heat maps go into the folder `to`."""
        self._spec, self._outputs, self._to = card["input"], outputs, to and Path(to)
        self._transform = EvalTransform.of(self._spec)
        specs = sorted(card.get("unknown", {}).items())
        self._thresholds = {head: unknown.threshold(spec, unknown_rate) for head, spec in specs}
        if unknown_rate is not None and not specs:
            raise InputError(
                "--unknown-rate needs a model that can tell unknown images: the final weights of a "
                "classifier with task.unknown, or their safetensors or onnx export."
            )
        if explain and not heads:
            raise InputError("--explain is for models that classify.")
        self._explained = heads if explain else ()
        if explain:
            self._layer = explaining.require_layer(self._torch().model, self._spec["size"])
        self._written: set[str] = set()
        self._numbers: dict[str, int] = defaultdict(int)

    @abstractmethod
    def _result(
        self, item: Any, shape: tuple[int, ...], outputs: Sequence[Tensor]
    ) -> dict[str, Any]:
        """What one image's outputs say."""

    def _answer_in(self, result: dict[str, Any], head: str) -> dict[str, Any]:
        """The part of a result that is one head's."""
        return result

    def stream(self, inputs: Iterable[Any]) -> Iterator[dict[str, Any]]:
        for group in self._batches(inputs):
            results = self._results([(i, each) for i, _, each in group if isinstance(each, _Input)])
            for item, columns, each in group:
                result = {"error": str(each)} if isinstance(each, SampleError) else next(results)
                yield WithColumns.of({"input": name_of(item), **result}, columns)

    def _results(self, batch: Sequence[tuple[Any, _Input]]) -> Iterator[dict[str, Any]]:
        images = torch.stack([each.image for _, each in batch])
        outputs = self._outputs(images)
        count = len(outputs) - len(self._thresholds)
        heat = {
            head: explaining.heat_maps(self._torch().model, self._layer, head, images)
            for head in self._explained
        }
        for row, (item, each) in enumerate(batch):
            result = self._result(item, each.shape, [output[row] for output in outputs[:count]])
            for (head, limit), found in zip(self._thresholds.items(), outputs[count:], strict=True):
                distance = float(found[row])
                self._answer_in(result, head).update(unknown=distance > limit, distance=distance)
            for head, maps in heat.items():
                answer = self._answer_in(result, head)
                folder = Path("heat_maps", "" if answer is result else head)
                answer["heat_map"] = (
                    self._save(explaining.overlay(each.image, maps[row]), folder, item)
                    if self._to
                    else maps[row].double().round(decimals=3).tolist()
                )
            yield result

    def _save(self, image: Image.Image, folder: Path, item: Any) -> str:
        """Named after the input, with a number if another input of that name came first."""
        assert self._to
        stem = self._to / folder / (item.stem if isinstance(item, Path) else "image")
        own, key = item.resolve() if isinstance(item, Path) else None, str(stem).lower()
        while True:
            self._numbers[key] = number = self._numbers[key] + 1
            path = Path(f"{stem}-{number}.png" if number > 1 else f"{stem}.png")
            # Some file systems ignore case.
            if str(path).lower() not in self._written and path.resolve() != own:
                break
        self._written.add(str(path).lower())
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            image.save(partial, "PNG")
        return str(path)

    def embed(self, *inputs: Any) -> np.ndarray:
        rows = [self._torch().embed(images) for images in self._images(inputs)]
        return torch.cat([torch.empty(0, self._torch().model.width), *rows]).numpy()

    @cached_property
    def module(self) -> Trunk:
        return self._torch().lend()

    def preprocess(self, *inputs: Any) -> Tensor:
        """What `module` takes for these images: normalised floats, NxCxHxW, on its device."""
        if not (batches := list(self._images(inputs))):
            raise InputError("Give at least one image.")
        model = self._torch().model
        return model.normalise(torch.cat(batches).to(model.scale.device))

    def _torch(self) -> "TorchOutputs":
        if not isinstance(self._outputs, TorchOutputs):
            raise InputError("This export gives only its predictions. Load its run instead.")
        return self._outputs

    def _images(self, inputs: Iterable[Any]) -> Iterator[Tensor]:
        for group in self._batches(inputs):
            if errors := [str(each) for *_, each in group if isinstance(each, SampleError)]:
                raise InputError("\n".join(errors))
            yield torch.stack([each.image for *_, each in group if isinstance(each, _Input)])

    def _batches(
        self, inputs: Iterable[Any]
    ) -> Iterator[list[tuple[Any, Columns, _Input | SampleError]]]:
        rows = with_columns([inputs])
        with thread_pool() as pool:
            while group := list(itertools.islice(rows, self._batch_size)):
                items, columns = zip(*group, strict=True)
                yield list(zip(items, columns, pool.map(self._load, items), strict=True))

    def _load(self, item: Any) -> _Input | SampleError:
        """A server calls this ahead, in any thread, and gives `stream` the result."""
        if isinstance(item, _Input):
            return item
        name, spec = name_of(item), self._spec
        try:
            data = encoded(item, deep="window" in spec)
            pixels = decode(data, name, spec["decode_size"], has_draft(spec), window_of(spec))
        except SampleError as error:
            return error
        shape = upright_shape(data, name) if self._needs_shape else ()
        return _Input(self._transform.crop(pixels).image(pixels), shape)


class TorchOutputs:
    """Runs a model on uint8 NHWC images, in fp32."""

    def __init__(self, card: ImageCard, model: Trunk, device: str) -> None:
        self.model = model.to(choose_device(device))
        self._may_pack = card["backbone"]["library"] == "timm"

    @cached_property
    def _fast(self) -> Trunk:
        packs = self._may_pack and frozen.is_possible(self.model, torch.float32)
        return frozen.sped_up_twin(self.model) if packs else self.model

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_fast"}

    def lend(self) -> Trunk:
        """The caller may change the model, so from now on it makes the predictions itself."""
        self._may_pack, self._fast = False, self.model
        return self.model

    @torch.no_grad()
    @without_tf32()
    def __call__(self, images: Tensor) -> list[Tensor]:
        pixels = self.model.normalise(images.to(self.model.scale.device))
        return [each.cpu() for each in WithDistances(self._fast)(pixels)]

    @torch.no_grad()
    @without_tf32()
    def embed(self, images: Tensor) -> Tensor:
        return self._fast.backbone(self.model.normalise(images.to(self.model.scale.device))).cpu()


def top_class(classes: Sequence[str], logits: Tensor) -> dict[str, Any]:
    scores = dict(zip(classes, logits.double().softmax(0).tolist(), strict=True))
    return {"label": classes[int(logits.argmax())], "scores": scores}
