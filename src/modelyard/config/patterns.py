"""Patterns that pick modules and parameters by their dotted names."""

import re
from collections.abc import Iterable

from modelyard.errors import InputError


def select(names: Iterable[str], pattern: str, key: str) -> list[str]:
    """The names that match: `*` is any text within one part of a name, `**` any text at all.

    After `re:` comes a regular expression.
    """
    names = list(names)
    glob = (
        re.escape(re.sub(r"\*{3,}", "**", pattern)).replace(r"\*\*", ".*").replace(r"\*", "[^.]*")
    )
    try:
        regex = re.compile(pattern[3:] if pattern.startswith("re:") else glob)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"{key}: {pattern!r} is not a regular expression ({error}).") from None
    if chosen := [name for name in names if regex.fullmatch(name)]:
        return chosen
    examples = ", ".join(name for name in names[:: len(names) // 6 + 1] if name)
    raise InputError(f"{key}: {pattern!r} matches nothing. The model has names such as {examples}")
