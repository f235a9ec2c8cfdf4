"""A private run's Gaussian noise, drawn on the host before the step that needs it.

A device's generator takes a seed of 64 bits, which would throw away most of the key's 256.
"""

import itertools
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from modelyard.data.threads import cores
from modelyard.engine.device.hardware import Hardware
from modelyard.engine.device.transfer import to_device
from modelyard.engine.privacy.sampling import Secret

_MOST_THREADS = 8
_MOST_VALUES = 2**28  # a gigabyte of noise may wait for each stream


class Draw(NamedTuple):
    """All that decides some noise, so the time and the thread that draw it change nothing."""

    secret: Secret
    stream: str
    step: int
    update: int
    size: int


class Noise:
    """One thread draws more slowly than a GPU steps, so several steps are drawn side by side."""

    def __init__(self, hardware: Hardware) -> None:
        self.device = hardware.device
        self._threads = max(1, min(_MOST_THREADS, cores() // 2))
        self._pool = ThreadPoolExecutor(self._threads, "noise")
        self._ahead: dict[Draw, Future[Tensor]] = {}

    def take(self, draw: Draw) -> Tensor:
        """Standard normal values on the device."""
        ahead = self._ahead.pop(draw, None)
        values = ahead.result() if ahead else self._on_host(draw)
        return to_device(values, self.device)

    def draw_ahead(self, draw: Draw, later_steps: Iterable[int]) -> None:
        """After `draw`, start on the same for the stream's next steps."""
        if self.device.type == "cpu":  # a thread would only take a core from the step
            return
        for unused in [each for each in self._ahead if each.step <= draw.step]:
            self._ahead.pop(unused).cancel()
        depth = max(1, min(self._threads, _MOST_VALUES // draw.size))
        for step in itertools.islice(later_steps, depth):
            if (later := draw._replace(step=step)) not in self._ahead:
                self._ahead[later] = self._pool.submit(self._on_host, later)

    def _on_host(self, draw: Draw) -> Tensor:
        generator = draw.secret.generator("noise", draw.stream, draw.step, draw.update)
        values = torch.from_numpy(generator.standard_normal(draw.size, np.float32))
        if self.device.type != "cuda":
            return values
        torch.cuda.set_device(self.device)  # or a new thread would open the first GPU too
        return values.pin_memory()
