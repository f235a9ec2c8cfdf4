"""The ranks join, and agree on the device and the precision."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from modelyard.console import log
from modelyard.engine.config import Config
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
from modelyard.kernels import winograd


@contextmanager
def start_runtime(
    config: Config[Any], restrict: Callable[[Hardware], Hardware] = lambda hardware: hardware
) -> Iterator[tuple[World, Hardware]]:
    """Join the other ranks, and set torch's switches until the block ends."""
    runtime = config.runtime
    device = choose_device(runtime.device)
    with joined(device, runtime.parallel.timeout) as world:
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
