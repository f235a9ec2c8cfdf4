"""Patterns that pick modules and parameters by their dotted names."""

import re
from collections.abc import Iterable

from modelyard.errors import InputError


def select(names: Iterable[str], pattern: str, key: str) -> list[str]:
    """The names that match: `*` is any text within one part of a name, `**` any text at all."""
    names = list(names)
    regex = re.compile(re.escape(pattern).replace(r"\*\*", ".*").replace(r"\*", "[^.]*"))
    if chosen := [name for name in names if regex.fullmatch(name)]:
        return chosen
    examples = ", ".join(name for name in names[:: len(names) // 6 + 1] if name)
    raise InputError(f"{key}: {pattern!r} matches nothing. The model has names such as {examples}")
