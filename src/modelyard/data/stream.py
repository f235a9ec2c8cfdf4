"""A task's samples, as the loader sees them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeGuard

from torch import Tensor
from torch.utils.data import default_collate

from modelyard.data.sampler import Sampler

Batch = dict[str, Any]
"""What `Stream.collate` returns, with `weight` added: a tensor that has 1 for each real sample, and
0 for padding and for unreadable samples."""

LEFT_OUT = "_left_out"
"""A sample's key for why a part of it is missing. It keeps its weight, and counts as a fault."""


class Stream(ABC):
    """A map-style data set. It must be picklable, since worker processes load its samples."""

    group: int = 1
    """For a loss that couples neighbouring samples: how many of them stay in one micro-batch."""

    coupled: bool = False
    """Whether a loss couples all samples of the global batch. Accumulation is then refused."""

    skip_errors: bool = True
    """Whether a sample that raises SampleError gets weight zero, rather than ending the run."""

    in_memory: bool = False
    """Whether loading is so cheap that worker processes would only slow it."""

    @abstractmethod
    def __len__(self) -> int:
        """The number of samples."""

    @abstractmethod
    def load(self, index: int, draw: int) -> Mapping[str, Any]:
        """Load the sample `index`. `draw` is the number of the batch that it is loaded for.

        The generators of `random`, NumPy and torch are seeded by the sample's position in the run,
        so random augmentation repeats after a resume.
        """

    def arrange(self, order: Sampler) -> Sampler:
        """The sampler for training. By default it is `order`, which shuffles each epoch.

        For another order, return a subclass of `Sampler` that overrides `slot`.
        """
        return order

    def some(self, count: int) -> Sequence[int]:
        """The indices that a limited evaluation scores. By default they are spread evenly."""
        return [number * len(self) // count for number in range(count)]

    def largest(self, count: int) -> Sequence[int]:
        """The indices of the samples that take the most memory, for `micro_batch_size: auto`."""
        return self.some(count)

    def collate(self, samples: list[Mapping[str, Any]]) -> Batch:
        """Join samples into a batch, by default as torch does. The loader then adds `weight`."""
        return default_collate(samples)


class TensorStream(Stream):
    """A stream whose samples are the rows of some tensors, given by name.

    An optional column `weight` has 0 for rows that do not count.
    """

    in_memory = True

    def __init__(self, **columns: Tensor) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def load(self, index: int, draw: int) -> Mapping[str, Any]:
        return {name: column[index] for name, column in self.columns.items()}

    def arrange(self, order: Sampler) -> Sampler:
        return super().arrange(replace(order, seeded=not is_plain(self)))


def is_plain(stream: Stream) -> TypeGuard[TensorStream]:
    """Whether a batch is just some rows of tensors, which need no seeds and no loop."""
    kind = type(stream)
    return (
        isinstance(stream, TensorStream)
        and (kind.load, kind.collate) == (TensorStream.load, Stream.collate)
        and all(isinstance(column, Tensor) for column in stream.columns.values())
    )
