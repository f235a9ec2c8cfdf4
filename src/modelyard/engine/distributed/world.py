"""The processes of a run, and the small messages between them. One process is a world too."""

import atexit
import os
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from modelyard.engine.distributed.watchdog import Watchdog
from modelyard.errors import InputError, ModelyardError

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """The ranks of a run, and the collectives that pass small values between them."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    control: Any = None
    """Refers to a Gloo group, so that counts and flags never make the host wait for a GPU."""
    patient: Any = None
    """Refers to one with a long timeout, for waits on storage before the loop and in saves."""
    sequence_size: int = 1
    """So many neighbouring ranks train on the same samples."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def data_rank(self) -> int:
        return self.rank // self.sequence_size

    @property
    def data_size(self) -> int:
        """Among how many a training batch is divided."""
        return self.size // self.sequence_size

    def sum(self, values: list[float]) -> list[float]:
        if self.size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, group=self.control())
        return tensor.tolist()

    def gather(self, value: T, patient: bool = False) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            group = self.patient() if patient else self.control()
            dist.all_gather_object(values, value, group=group)
        return values

    def on_main(self, work: Callable[[], T], patient: bool = False) -> T:
        """Do some work on rank 0. All ranks get its result, or its error."""
        output: Any = None
        if self.is_main:
            try:
                output = work()
            except ModelyardError as error:
                if self.size == 1:
                    raise
                output = error
        output = self.gather(output, patient)[0]
        if isinstance(output, ModelyardError):
            raise output
        return output

    def in_turn(self, work: Callable[[], T]) -> T:
        """One rank of each machine goes first, so that the others find the caches filled."""
        if self.local_rank:
            self.gather(None, patient=True)
        result = work()
        if not self.local_rank:
            self.gather(None, patient=True)
        return result


@cache
def _connect(device_type: str) -> World:
    """Join the group that the launcher's environment describes, once for the process."""
    if device_type == "mps":
        raise InputError("MPS runs one process only. Leave out --nproc, or set runtime.device=cpu.")
    if not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    # The references are weak, so that `destroy_process_group` joins the groups' threads. One that
    # frees its last tensor while the interpreter shuts down aborts the process.
    return World(
        rank,
        size,
        int(os.environ.get("LOCAL_RANK", 0)),
        int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        control=weakref.ref(dist.new_group(backend="gloo")),
        patient=weakref.ref(dist.new_group(backend="gloo", timeout=timedelta(days=1))),
    )


def _disconnect() -> None:
    if dist.is_initialized():  # A script may have destroyed the groups itself.
        dist.destroy_process_group()


@contextmanager
def joined(device: torch.device, timeout: int) -> Iterator[World]:
    """If any rank fails inside this block, or dies, all of them end and say why."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World()
        return
    if _connect(device.type).control() is None:  # destroyed since the last run
        _connect.cache_clear()
    world = _connect(device.type)
    atexit.unregister(_disconnect)
    launch = world.gather(uuid.uuid4().hex)[0]
    with Watchdog(launch, world.rank, world.size, timeout):
        yield world
        world.gather(None, patient=True)
    # Only after success: with a peer gone, this can wait for ever.
    atexit.register(_disconnect)
