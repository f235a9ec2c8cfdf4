"""The ranks join, and agree on the device and the precision."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from modelyard.console import log
from modelyard.engine.config import Config, ParallelConfig
from modelyard.engine.device.hardware import (
    Hardware,
    choose,
    choose_device,
    takes_im2col,
    takes_winograd,
    tuned,
)
from modelyard.engine.distributed.world import World, joined
from modelyard.engine.runtime import Runtime, active_runtime
from modelyard.errors import InputError
from modelyard.kernels import winograd


def _grouped(world: World, parallel: ParallelConfig) -> World:
    """One process runs any config, so that it can check or evaluate it."""
    for key in ("expert_size", "sequence_size"):
        if (size := getattr(parallel, key)) > 1 and world.size == 1:
            log.warning(f"one process has nothing to divide; runtime.parallel.{key} is not used")
        elif world.size % size:
            raise InputError(f"runtime.parallel.{key}: {size} must divide the {world.size} ranks")
    return replace(world, sequence_size=min(parallel.sequence_size, world.size))


@contextmanager
def start_runtime(
    config: Config[Any], restrict: Callable[[Hardware], Hardware] = lambda hardware: hardware
) -> Iterator[tuple[World, Hardware]]:
    """Join the other ranks, and set torch's switches until the block ends."""
    runtime = config.runtime
    device = choose_device(runtime.device)
    with joined(device, runtime.parallel.timeout) as world:
        world = _grouped(world, runtime.parallel)
        hardware = choose(runtime, device, world.local_size, config.task)
        precisions = set(world.gather(hardware.precision))
        if len(precisions) > 1:
            hardware = replace(hardware, precision="fp32" if "fp32" in precisions else "fp16")
        wanted = takes_winograd(runtime, hardware)
        if wanted and (missing := winograd.missing_internal()):
            log.warning(f"this torch has no {missing}, so its own, slower convolution is used")
            wanted = False
        im2col = all(world.gather(takes_im2col(runtime, hardware)))
        hardware = restrict(replace(hardware, winograd=all(world.gather(wanted)), im2col=im2col))
        token = active_runtime.set(Runtime(device, hardware.precision, world.rank, world.size))
        try:
            with tuned(hardware, runtime.deterministic, runtime.tf32):
                yield world, hardware
        finally:
            active_runtime.reset(token)
