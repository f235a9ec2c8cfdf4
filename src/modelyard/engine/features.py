"""The one cache for what a frozen model makes of each sample. Deleting it changes no result."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

import numpy as np
import safetensors.torch
import torch
import xxhash
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from modelyard.data.cache import shared_cache
from modelyard.engine.device.hardware import numerics

T = TypeVar("T")

Features = dict[str, Tensor]


class FeatureCache:
    """Features by sample, for one encoder in the arithmetic that is in force as this is made.

    Kernels round differently from one batch size to another. So features are always computed in
    batches of `batch_size`, padded if need be, and that size is part of the key.
    """

    def __init__(self, encoder: str, device: torch.device, batch_size: int) -> None:
        """`encoder` stands for its weights and for all that shapes its input, but the sample."""
        self.encoder, self.batch_size = encoder, batch_size
        self._numerics, self._cache = numerics(device), shared_cache()

    def _key(self, sample: str) -> str:
        return f"features 1 {self.encoder} {self._numerics} {self.batch_size} {sample}"

    def get(self, sample: str) -> Features | None:
        stored = self._cache.get(self._key(sample))
        return safetensors.torch.load(bytes(stored)) if stored else None

    def put(self, sample: str, features: Features) -> None:
        self._cache.put(self._key(sample), safetensors.torch.save(features))

    def encode(
        self,
        samples: Sequence[str],
        inputs: Sequence[T],
        encoder: Callable[[list[T]], Tensor],
        one_off: Collection[str] = (),
    ) -> Tensor:
        """A row for each input, on the host. The samples in `one_off` are not worth storing."""
        rows, missing = {}, []
        for sample, each in dict(zip(samples, inputs, strict=True)).items():
            if stored := self.get(sample):
                rows[sample] = stored["row"]
            else:
                missing.append((sample, each))
        for start in range(0, len(missing), self.batch_size):
            names, batch = zip(*missing[start : start + self.batch_size], strict=True)
            padded = [*batch, *batch[:1] * (self.batch_size - len(batch))]
            for sample, row in zip(names, encoder(padded).cpu(), strict=False):
                rows[sample] = row.contiguous()
                if sample not in one_off:
                    self.put(sample, {"row": rows[sample]})
        return torch.stack([rows[sample] for sample in samples])


def pixel_key(pixels: np.ndarray) -> str:
    """Stands for a sample by its content."""
    return f"{pixels.shape} {xxhash.xxh3_128_hexdigest(pixels.tobytes())}"


def digest(module: nn.Module, device: torch.device | None = None) -> str:
    """Stands for a module's weights in cache keys. Sharded ones are gathered on `device`."""
    return digest_tensors(module.state_dict(), device)


def digest_tensors(tensors: Mapping[str, Tensor], device: torch.device | None = None) -> str:
    state = xxhash.xxh3_128()
    for name, tensor in tensors.items():
        state.update(name.encode())
        state.update(whole(tensor, device).contiguous().view(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()


def whole(tensor: Tensor, device: torch.device | None) -> Tensor:
    """On the host. A sharded one is gathered on `device`, so all ranks must ask."""
    if isinstance(tensor, DTensor):
        tensor = tensor.to(device).full_tensor()  # type: ignore[attr-defined]
    return tensor.cpu()
