"""What the predictors of image models share: inputs are read exactly as validation images are."""

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modelyard.data.media.images import decode, upright_shape
from modelyard.data.sources.inputs import encoded, expand, name_of
from modelyard.data.threads import thread_pool
from modelyard.engine.device.hardware import choose_device, without_tf32
from modelyard.engine.task import Predictor
from modelyard.errors import InputError, SampleError
from modelyard.vision.onnx import Outputs
from modelyard.vision.spec import InputSpec, has_draft, window_of
from modelyard.vision.transforms import EvalTransform
from modelyard.vision.trunk import Trunk


@dataclass(frozen=True)
class _Input:
    """A decoded input."""

    image: Tensor
    shape: tuple[int, ...]
    """The upright image's own height and width, if the predictor needs them."""


class ImagePredictor(Predictor):
    """Takes paths of images, folders and JSONL files, and images in memory or in open files."""

    _batch_size = 32
    _needs_shape = False

    def __init__(self, spec: InputSpec, outputs: Outputs) -> None:
        self._spec, self._outputs, self._transform = spec, outputs, EvalTransform.of(spec)

    @abstractmethod
    def _result(
        self, item: Any, shape: tuple[int, ...], outputs: Sequence[Tensor]
    ) -> dict[str, Any]:
        """What one image's outputs say."""

    def stream(self, inputs: Iterable[Any]) -> Iterator[dict[str, Any]]:
        for group, loaded in self._batches(inputs):
            good = [each.image for each in loaded if isinstance(each, _Input)]
            rows = zip(*self._outputs(torch.stack(good)) if good else (), strict=True)
            for item, each in zip(group, loaded, strict=True):
                if isinstance(each, SampleError):
                    yield {"input": name_of(item), "error": str(each)}
                else:
                    yield {"input": name_of(item), **self._result(item, each.shape, next(rows))}

    def embed(self, *inputs: Any) -> np.ndarray:
        rows = [self._torch().embed(images) for images in self._images(inputs)]
        return torch.cat([torch.empty(0, self.module.width), *rows]).numpy()

    @cached_property
    def module(self) -> Trunk:
        return self._torch().model

    def preprocess(self, *inputs: Any) -> Tensor:
        """What `module` takes for these images: normalised floats, NxCxHxW, on its device."""
        if not (batches := list(self._images(inputs))):
            raise InputError("Give at least one image.")
        return self.module.normalise(torch.cat(batches).to(self.module.scale.device))

    def _torch(self) -> "TorchOutputs":
        if not isinstance(self._outputs, TorchOutputs):
            raise InputError("This export gives only its predictions. Load its run instead.")
        return self._outputs

    def _images(self, inputs: Iterable[Any]) -> Iterator[Tensor]:
        for _, loaded in self._batches(inputs):
            if errors := [str(each) for each in loaded if isinstance(each, SampleError)]:
                raise InputError("\n".join(errors))
            yield torch.stack([each.image for each in loaded if isinstance(each, _Input)])

    def _batches(
        self, inputs: Iterable[Any]
    ) -> Iterator[tuple[list[Any], list[_Input | SampleError]]]:
        items = expand([inputs], "image")
        with thread_pool() as pool:
            while group := list(itertools.islice(items, self._batch_size)):
                yield group, list(pool.map(self._load, group))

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

    def __init__(self, model: Trunk, device: str) -> None:
        self.model = model.to(choose_device(device))

    @torch.no_grad()
    @without_tf32()
    def __call__(self, images: Tensor) -> list[Tensor]:
        result = self.model(self.model.normalise(images.to(self.model.scale.device)))
        return [each.cpu() for each in (result if isinstance(result, tuple) else [result])]

    @torch.no_grad()
    @without_tf32()
    def embed(self, images: Tensor) -> Tensor:
        return self.model.backbone(self.model.normalise(images.to(self.model.scale.device))).cpu()


def top_class(classes: Sequence[str], logits: Tensor) -> dict[str, Any]:
    scores = dict(zip(classes, logits.double().softmax(0).tolist(), strict=True))
    return {"label": classes[int(logits.argmax())], "scores": scores}
