"""Loads requested micro-batches ahead of time. No result depends on the number of workers."""

import multiprocessing
import os
import random
import signal
import threading
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset

from modelyard.data.sampler import Request, Slot
from modelyard.data.stream import LEFT_OUT, Batch, Stream, TensorStream, is_plain
from modelyard.errors import InputError, ModelyardError, SampleError

_STAND_IN_TRIES = 100
_MANY_WORKERS = "This DataLoader will create"


@dataclass
class MicroBatch:
    """A loaded batch. `last` marks the last one of its step."""

    batch: Batch
    last: bool = True
    faults: dict[int, str] = field(default_factory=dict)
    """Why each unreadable sample, by index, has weight zero."""

    def pin_memory(self) -> "MicroBatch":
        self.batch = tree_map_only(torch.Tensor, lambda each: each.pin_memory(), self.batch)
        return self


def seed_host(seed: int) -> None:
    """Seed the generators of Python, NumPy and torch's CPU."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


class _Batches(Dataset[MicroBatch | ModelyardError]):
    """Turns a stream's number and a request into a micro-batch, in a loader worker."""

    def __init__(self, streams: Sequence[Stream]) -> None:
        self.streams = streams

    def __getitem__(self, wanted: tuple[int, Request]) -> MicroBatch | ModelyardError:
        number, request = wanted
        try:
            return _batch(self.streams[number], request)
        except ModelyardError as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback


def _batch(stream: Stream, request: Request) -> MicroBatch:
    samples: list[Mapping[str, Any]] = []
    weights, faults = [], {}
    for slot in request.slots:
        try:
            seed_host(slot.seed)
            sample = dict(stream.load(slot.sample, request.draw))
            if (reason := sample.pop(LEFT_OUT, None)) and slot.real:
                faults[slot.sample] = reason
            samples.append(sample)
            weights.append(float(slot.real))
        except SampleError as error:
            if slot.real:
                if not stream.skip_errors:
                    raise
                faults[slot.sample] = str(error)
            samples.append(_stand_in(stream, slot, request.draw, error))
            weights.append(0.0)
    batch = stream.collate(samples)
    batch["weight"] = torch.tensor(weights) * batch.get("weight", 1)
    return MicroBatch(batch, request.last, faults)


def _stand_in(stream: Stream, slot: Slot, draw: int, error: SampleError) -> Mapping[str, Any]:
    """A readable neighbour, since a real image keeps shapes and batch statistics realistic."""
    for offset in range(1, min(len(stream), _STAND_IN_TRIES)):
        try:
            seed_host(slot.seed)
            return stream.load((slot.sample + offset) % len(stream), draw)
        except SampleError:
            continue
    raise InputError(f"{error}\nThe samples after it cannot be read either. Check the data.")


def _rows(stream: TensorStream, request: Request) -> MicroBatch:
    """What `_batch` makes of plain tensors, with one operation for each column."""
    samples, _, real = zip(*request.slots, strict=True)
    index, weight = torch.from_numpy(np.array(samples)), torch.from_numpy(np.array(real, "f"))
    batch = {
        name: column.index_select(0, index.to(column.device))
        for name, column in stream.columns.items()
    }
    batch["weight"] = weight * batch["weight"] if "weight" in batch else weight
    return MicroBatch(batch, request.last)


def _live_with_parent(_worker: int) -> None:
    # Terminals and schedulers signal every process; the parent needs its workers until it saves.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    # torch's own check misses a parent that is killed while the worker starts.
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _unchanged(item: Any) -> Any:
    return item


class _Requests:
    """A sampler whose content is replaced before each pass."""

    def __init__(self) -> None:
        self.next_pass: Iterable[tuple[int, Request]] = ()

    def __iter__(self) -> Iterator[tuple[int, Request]]:
        return iter(self.next_pass)


class Loader:
    """Worker processes for some streams. They start when first needed, and last until `close`."""

    def __init__(self, streams: Sequence[Stream], workers: int, pin: bool) -> None:
        self.streams, self._requests = streams, _Requests()
        self._items: Any = None
        with warnings.catch_warnings():  # other trainers' files ask for more workers than cores
            warnings.filterwarnings("ignore", _MANY_WORKERS)
            self._loader = DataLoader(
                _Batches(streams),
                batch_size=None,
                sampler=self._requests,
                collate_fn=_unchanged,
                num_workers=workers,
                persistent_workers=workers > 0,
                pin_memory=pin,
                worker_init_fn=_live_with_parent,
            )

    def load(
        self, stream: Stream, requests: Iterable[Request]
    ) -> Generator[MicroBatch, None, None]:
        number = [*map(id, self.streams)].index(id(stream))
        self._requests.next_pass = ((number, request) for request in requests)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", _MANY_WORKERS)
                self._items = iter(self._loader)
            for item in self._items:
                if isinstance(item, ModelyardError):
                    raise item
                yield item
        except (ConnectionError, EOFError) as error:
            if not self._loader.num_workers:
                raise
            # It died while handing over a batch. Left as it is, this would read as a lost rank.
            raise RuntimeError(f"DataLoader worker stopped answering ({error!r})") from error

    def close(self) -> None:
        # A traceback can keep the iterator alive, and at exit Python would then wait for ever
        # on workers that ignore SIGTERM.
        if self._loader.num_workers and self._items is not None:
            self._items._shutdown_workers()
            for worker in self._items._workers:
                worker.kill()


def load(
    stream: Stream, requests: Iterable[Request], workers: int = 0, pin: bool = False
) -> Generator[MicroBatch, None, None]:
    """The requested micro-batches, in order. Closing the generator ends its workers."""
    if is_plain(stream):
        yield from (_rows(stream, request) for request in requests)
        return
    with closing(Loader([stream], 0 if stream.in_memory else workers, pin)) as loader:
        yield from loader.load(stream, requests)
