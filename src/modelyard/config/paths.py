"""Field types for paths, which become absolute relative to where they were written."""

import glob
import os
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator

from modelyard.console import log

HUB = "hf://datasets/"
"""How the location of a data set on the Hugging Face Hub begins."""

_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")


class Written(str):
    """A string with the folder of the file that it was written in; None once it is resolved."""

    folder: Path | None
    or_from_here = False
    """Whether to prefer a path that exists under the working directory."""

    def __new__(cls, text: str, folder: Path | None = None) -> Self:
        self = super().__new__(cls, text)
        self.folder = folder
        return self


def _locate(value: Any) -> Any:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or _URL.match(text):
        return text
    if not text or "\0" in text:
        raise ValueError(f"expected a path, got {text!r}.")
    folder = getattr(value, "folder", None) or Path.cwd()
    # Path.expanduser raises on a name such as ~draft that is no user's home.
    path = os.path.normpath(folder / os.path.expanduser(text))  # noqa: PTH111
    here = _locate(str(text)) if getattr(value, "or_from_here", False) else path
    if os.path.realpath(here) != os.path.realpath(path) and _found(here):
        log.warning(
            f"{here} is used, from the working directory, and not {path}. "
            "To be explicit, write an absolute path."
        )
        return here
    return path


def _found(pattern: str) -> bool:
    wild = re.sub(r"\{[^{}]*\}", "*", pattern)
    return os.path.exists(pattern) or any(glob.iglob(wild))  # noqa: PTH110, PTH207


def _locate_unless_name(value: Any) -> Any:
    if isinstance(value, Written) and value.folder is None:
        return value
    if value == "":
        raise ValueError("expected a name or a path, got ''.")
    path = _locate(value)
    if not isinstance(value, str) or value.startswith(("./", "../", "/", "~")):
        return path
    # Path.exists raises on a name that is too long to be a file's.
    return path if os.path.exists(path) else value  # noqa: PTH110


Location = Annotated[str, BeforeValidator(_locate)]
"""A path, glob, brace pattern or URL. It need not exist."""

NameOrPath = Annotated[str, BeforeValidator(_locate_unless_name)]
"""A path if it starts with ./ ../ / or ~, or exists; otherwise a model's name."""
