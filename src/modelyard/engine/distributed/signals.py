"""Ctrl-C and SIGTERM end a run at a point where it can be saved, on all ranks together."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from modelyard.engine.distributed.world import World
from modelyard.errors import Stopped

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
OUT_OF_TIME = signal.SIGALRM
"""Stands for a deadline that has passed. No such signal is sent."""


class Signals:
    """Remembers a signal until the ranks reach a point at which they can stop."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.received = 0
        self.deadline = math.inf
        """On the clock of `time.monotonic`."""

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Keep signals for `poll`. A second Ctrl-C does not wait."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = [signal.signal(number, self._receive) for number in _SIGNALS]
        try:
            yield
        finally:
            for number, handler in zip(_SIGNALS, before, strict=True):
                signal.signal(number, handler)

    def _receive(self, number: int, _frame: object) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number

    def check(self) -> None:
        """Raise Stopped if this rank had a signal. The caller must tell the other ranks."""
        if self.received:
            raise _stopped(signal.Signals(self.received))
        if time.monotonic() > self.deadline:
            raise _stopped(OUT_OF_TIME)

    def poll(self, flag: bool = False) -> bool:
        """Raise Stopped if any rank had a signal. Returns whether any rank set `flag`."""
        late = time.monotonic() > self.deadline
        *counts, flags = self.world.sum([*(self.received == n for n in _SIGNALS), late, flag])
        for number, count in zip((*_SIGNALS, OUT_OF_TIME), counts, strict=True):
            if count:
                raise _stopped(number)
        return bool(flags)


def _stopped(number: signal.Signals) -> Stopped:
    return Stopped(f"stopped by {number.name}", number)
