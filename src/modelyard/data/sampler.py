"""Which samples a step gets, computed from the seed, and how ranks share them."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

_BLOCK = 4096
_ROUNDS = 8


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part, the same on every machine and version."""
    text = "\0".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) >> 1


def _mix(x: np.ndarray) -> np.ndarray:
    # SplitMix64's finaliser.
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@lru_cache(maxsize=64)
def _permuted_block(seed: int, epoch: int, size: int, block: int) -> list[int]:
    """One block of a random permutation of range(size), without making the rest.

    A Feistel network permutes the next power of four; values that land outside go round again.
    """
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    key = derive_seed(seed, "epoch", epoch)
    keys = [derive_seed(key, turn) for turn in range(_ROUNDS)]
    values = np.arange(block * _BLOCK, min(size, (block + 1) * _BLOCK), dtype=np.uint64)
    pending = np.ones(len(values), dtype=bool)
    while pending.any():
        left, right = values[pending] >> half, values[pending] & mask
        for turn_key in keys:
            left, right = right, left ^ (_mix(right + turn_key) & mask)
        values[pending] = (left << half) | right
        pending = values >= size
    return values.tolist()


class Slot(NamedTuple):
    """One place in a batch."""

    sample: int
    """The sample's index in its stream."""
    seed: int
    """The seed for the random numbers that loading it draws."""
    real: bool = True
    """False for padding, which gets weight 0."""


class Request(NamedTuple):
    """A micro-batch to load."""

    slots: list[Slot]
    draw: int = 0
    last: bool = True


def padding(group: int) -> list[Slot]:
    """Weightless work for a rank that has none, so that all ranks run the model equally often."""
    return [Slot(0, 0, real=False)] * group


@dataclass(frozen=True)
class _Slots(Sequence[Slot]):
    """Computed as they are asked for, since a rank needs only its own."""

    slot: Callable[[int], Slot]
    positions: range

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: Any) -> Any:
        chosen = self.positions[index]
        return list(map(self.slot, chosen)) if isinstance(chosen, range) else self.slot(chosen)


@dataclass(frozen=True)
class Sampler:
    """An endless sequence of shuffled epochs, cut into global batches, which are called draws.

    It has no state: each position is computed from the seed, so a resume replays nothing.
    """

    seed: int
    """The seed of the shuffle and of each sample."""
    size: int
    """The number of samples in the stream."""
    batch_size: int
    """The number of samples in a draw, over all ranks."""
    micro_batch_size: int | None = None
    """The most samples on one device at a time, if there is a limit."""
    group: int = 1
    """The stream's `group`."""
    rank: int = 0
    """This process's number, from 0."""
    ranks: int = 1
    """The number of processes."""
    seeded: bool = True
    """Whether loading a sample may draw random numbers."""

    def slot(self, position: int) -> Slot:
        """The sample at a position in the sequence. Positions count from 0, across epochs."""
        epoch, place = divmod(position, self.size)
        block = _permuted_block(self.seed, epoch, self.size, place // _BLOCK)
        seed = derive_seed(self.seed, "sample", position) if self.seeded else 0
        return Slot(block[place % _BLOCK], seed)

    def slots(self, draw: int) -> Sequence[Slot]:
        """The samples of the global batch number `draw`."""
        return _Slots(self.slot, range(draw * self.batch_size, (draw + 1) * self.batch_size))

    def requests(self, draw: int) -> list[Request]:
        """This rank's micro-batches of a draw. All ranks get equally many, of near-equal size."""
        batch = self.slots(draw)
        groups = len(batch) // self.group
        fit = max(1, (self.micro_batch_size or len(batch)) // self.group)
        count = max(1, math.ceil(groups / (fit * self.ranks)))
        parts = count * self.ranks
        requests = []
        for turn in range(count):
            part = turn * self.ranks + self.rank
            start, stop = (
                math.ceil(groups * edge / parts) * self.group for edge in (part, part + 1)
            )
            slots = list(batch[start:stop])
            requests.append(Request(slots or padding(self.group), draw, turn == count - 1))
        return requests


def chunks(size: int, batch_size: int, rank: int, ranks: int) -> list[range]:
    """This rank's batches of one pass in order. Every rank gets as many; some may be empty."""
    stride = batch_size * ranks
    starts = range(rank * batch_size, math.ceil(size / stride) * stride, stride)
    return [range(start, min(size, start + batch_size)) for start in starts]
