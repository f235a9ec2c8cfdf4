"""The Python objects that a caller supplies with a config, which can only name them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

PYTHON = "python://"
"""How a config's value starts if it stands for a supplied object."""
NO_DATA = f"{PYTHON}none"
"""Stands for training data that scoring does not need."""

Callback = Callable[[int, Mapping[str, Any]], object]
"""A function of a step and the values of a line of `metrics.jsonl`. If it returns True, the run
ends at that step."""


@dataclass(frozen=True)
class Supplied:
    """None of these is stored with a run, so that opening one runs no code."""

    data: Mapping[str, Any] | None = None
    """By split, a DataFrame, a datasets.Dataset or a sequence of (image, label)."""
    transform: Callable[..., Any] | None = None
    backbone: Any = None
    callbacks: Sequence[Callback] = ()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Apply to all that this thread opens meanwhile."""
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)


_active: ContextVar[Supplied | None] = ContextVar("supplied", default=None)


def supplied() -> Supplied:
    return _active.get() or Supplied()
