"""Checks what a Python caller passes, and turns objects into the config keys that name them."""

import inspect
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from modelyard.config.layers import read_override
from modelyard.config.references import escape
from modelyard.config.stored import dotted
from modelyard.config.tree import Problems
from modelyard.errors import InputError
from modelyard.supplied import PYTHON, Supplied

StrPath = str | os.PathLike[str]
"""A path, as text or as an object."""
Overrides = Sequence[str] | Mapping[str, Any]
"""Texts such as `"train.epochs=3"`, or a mapping from dotted or nested keys to values, such as
`{"train.epochs": 3}`."""

DATA = f"{PYTHON}data"


def as_path(value: Any, name: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{name} must be a path, not {_kind(value)}.")
    return Path(value)


def as_texts(overrides: Any) -> list[str]:
    if isinstance(overrides, Mapping):
        return [f"{key}={_json(key, value)}" for key, value in overrides.items()]
    texts = (
        [overrides]
        if isinstance(overrides, str) or not isinstance(overrides, Iterable)
        else [*overrides]
    )
    if odd := [each for each in texts if not isinstance(each, str)]:
        raise InputError(
            f'overrides must be a dict or texts such as "train.epochs=3", not {_kind(odd[0])}.'
        )
    return texts


def _json(key: str, value: Any) -> str:
    def plain(each: Any) -> Any:
        if isinstance(each, os.PathLike):
            return escape(os.fspath(each))
        if isinstance(each, Mapping):
            return dict(each)
        if hasattr(each, "tolist"):  # of NumPy or torch
            return each.tolist()
        raise InputError(
            f"{key} cannot be {_kind(each)}. Data is train's first argument, and it takes other "
            "objects as transform=, backbone= and callbacks=."
        )

    return json.dumps(value, ensure_ascii=False, default=plain)


def _kind(value: Any) -> str:
    return f"a value of the type {type(value).__name__}"


def checked(
    data: Any = None, transform: Any = None, backbone: Any = None, callbacks: Any = ()
) -> Supplied:
    if data is not None:
        from modelyard.data.sources.memory import by_split

        data = by_split(data)
    if isinstance(transform, type) or not (transform is None or callable(transform)):
        raise InputError(f"transform= must be a function of an image, not {_kind(transform)}.")
    if backbone is not None:
        from torch import nn

        if not isinstance(backbone, nn.Module):
            raise InputError(
                f"backbone= must be a torch.nn.Module, not {_kind(backbone)}. A name is task.model."
            )
    callbacks = [*callbacks] if isinstance(callbacks, Iterable) else [*filter(None, [callbacks])]
    if odd := [each for each in callbacks if not _takes_two(each)]:
        raise InputError(
            f"Each of callbacks= must be a function of (step, values). {odd[0]!r} is not."
        )
    return Supplied(data, transform, backbone, callbacks)


def _takes_two(callback: Any) -> bool:
    try:
        inspect.signature(callback).bind(0, {})
    except TypeError:
        return False
    except ValueError:  # Some built-in functions do not tell.
        pass
    return True


def overrides_for(objects: Supplied, overrides: Sequence[str]) -> list[str]:
    """With these in its config, a run resumes only if it is given such objects again."""
    keys = {}
    if objects.data:
        keys["task.data.train"] = DATA
    if objects.transform is not None:
        described = re.sub(r" at 0x[0-9a-fA-F]+", "", " ".join(repr(objects.transform).split()))
        keys["task.transform"] = escape(described)
    if objects.backbone is not None:
        keys["task.model.name"] = PYTHON + type(objects.backbone).__name__
    layers = (read_override(text, Problems()).plain() for text in overrides)
    for key, value in (pair for layer in layers for pair in dotted(layer)):
        if not isinstance(value, Mapping) and keys.keys() & {key, f"{key}.name", f"{key}.train"}:
            raise InputError(f"{key} is set, and an object is given in its place. Remove one.")
    return as_texts(keys)
