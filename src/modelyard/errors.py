"""Failures that are shown as a few lines instead of a traceback."""

import importlib
from collections.abc import Sequence
from types import ModuleType


class ModelyardError(Exception):
    """A failure whose message says what went wrong and what to do."""

    exit_status = 1


class InputError(ModelyardError):
    """The config, the data or an argument is at fault."""

    exit_status = 2


class SampleError(InputError):
    """One sample cannot be read. The message names it; a run may skip it."""


class Stopped(ModelyardError):
    """A signal ended the run, which the same command resumes."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal


def listing(lines: Sequence[str], limit: int | None = 10) -> str:
    """Indented lines to append to a message, cut after `limit`."""
    shown = list(lines[:limit])
    if len(lines) > len(shown):
        shown.append(f"... and {len(lines) - len(shown):,} more")
    return "".join(f"\n  {line}" for line in shown)


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs {error.name}, which is not installed. "
            f"In the modelyard checkout, run: pip install '.[{extra}]'"
        ) from error
