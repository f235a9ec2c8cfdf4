"""What a task is told of where it runs."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from modelyard.engine.config import Precision
from modelyard.engine.device.hardware import choose, choose_device


@dataclass(frozen=True)
class Runtime:
    """Where this process runs, with each `auto` of the config's `runtime` resolved."""

    device: torch.device
    """The device that holds the model and its batches."""
    precision: Precision
    """The precision of the forward pass."""
    rank: int = 0
    """This process's number, from 0."""
    world_size: int = 1
    """The number of processes."""


active_runtime: ContextVar[Runtime | None] = ContextVar("runtime", default=None)


def current_runtime(task: Any) -> Runtime:
    """That of the job which is running, or else of one process with the task's config."""
    if runtime := active_runtime.get():
        return runtime
    device = choose_device(task.config.runtime.device)
    return Runtime(device, choose(task.config.runtime, device, 1, task.config.task).precision)
