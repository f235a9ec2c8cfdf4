"""Failures that are shown as a few lines instead of a traceback."""

import importlib
from collections.abc import Sequence
from types import ModuleType


class ModelyardError(Exception):
    """The base class of modelyard's errors. The message says what went wrong and what to do."""

    exit_status = 1
    """The status with which a command exits after this error."""


class InputError(ModelyardError):
    """The config, the data or an argument is at fault."""

    exit_status = 2


class SampleError(InputError):
    """One sample cannot be read. Raise it in `Stream.load`, with a message that names the file."""


class Stopped(ModelyardError):
    """A signal ended the run, which the same command resumes."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        """Lets one rank send it to the others."""
        return Stopped, (str(self), self.exit_status - 128)


def listing(lines: Sequence[str], limit: int | None = 10) -> str:
    """Indented lines to append to a message, cut after `limit`."""
    shown = list(lines[:limit])
    if len(lines) > len(shown):
        shown.append(f"... and {len(lines) - len(shown):,} more")
    return "".join(f"\n  {line}" for line in shown)


def counted(count: int, noun: str, plural: str = "") -> str:
    """For messages: "1 image", "2,000 images"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        message = (
            f"{purpose} needs {error.name}, which is not installed. "
            f"In the modelyard checkout, run: pip install '.[{extra}]'"
        )
        if requirements := _requirements(extra):
            message += f"\nOr, from anywhere: pip install {requirements}"
        raise InputError(message) from error


def _requirements(extra: str) -> str:
    """What an extra installs, quoted for a shell. modelyard itself is on no index."""
    from importlib import metadata  # slow to import

    try:
        lines = metadata.requires("modelyard") or []
    except metadata.PackageNotFoundError:
        return ""
    pairs = (line.replace('"', "'").partition("; ") for line in lines)
    return " ".join(f"'{name}'" for name, _, marker in pairs if marker == f"extra == '{extra}'")
