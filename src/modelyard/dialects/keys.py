"""Short ways to read, refuse and set aside the keys of a foreign file."""

from collections.abc import Callable
from typing import Any

from modelyard.dialects.foreign import Foreign

ONLY_SPEED = "it changes only speed or memory"


def given(**values: Any) -> dict[str, Any]:
    """Without the values that are None, so that the native defaults apply."""
    return {key: value for key, value in values.items() if value is not None}


def only(file: Foreign, key: str, allowed: tuple[Any, ...], reason: str) -> None:
    """Refuse a key unless it is null or has one of the values that need nothing done."""
    if file.get(key, Any) not in (None, *allowed):
        file.refuse(key, reason)


def off(file: Foreign, reason: str, *keys: str) -> None:
    """Refuse each of these keys that is switched on."""
    for key in keys:
        only(file, key, (False, "", [], {}), reason)


def under(file: Foreign, section: str) -> Callable[..., Any]:
    """`file.get` for the keys of one section."""
    return lambda key, *rest: file.get(f"{section}.{key}".lstrip("."), *rest)


def inert(file: Foreign, section: str, reason: str, names: str) -> None:
    """`file.inert` for the keys of one section, separated by spaces."""
    file.inert(reason, *(f"{section}.{name}".lstrip(".") for name in names.split()))


def inert_within(file: Foreign, section: str, reason: str) -> None:
    """Each key of a section is without effect, unless it is read afterwards."""
    file.inert(reason, section, *(f"{section}.{name}" for name in file.names(section)))
