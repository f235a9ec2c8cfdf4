"""Reading, refusing and ignoring the keys in one section of another trainer's file."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Annotated, Any

from pydantic import Field

from modelyard.dialects.source_config import SourceConfig

Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Kinds = Mapping[Any, str]
"""For each type of value, the names of the keys that take it, separated by spaces."""
ONLY_SPEED = "it changes only speed or memory"


def given(**values: Any) -> dict[str, Any]:
    """Drop the values that are None, so that the native defaults apply."""
    return {key: value for key, value in values.items() if value is not None}


def suggestion(name: str, known: Sequence[str], otherwise: str) -> str:
    near = get_close_matches(name, known, 1, 0.7)
    return f"Did you mean {near[0]}?" if near else otherwise


@dataclass(frozen=True)
class Keys:
    """One section of a file. `keys / "name"` is the section below."""

    file: SourceConfig
    path: str = ""

    def __truediv__(self, name: str) -> "Keys":
        return Keys(self.file, self.key(name))

    def key(self, name: str) -> str:
        return ".".join(filter(None, (self.path, name)))

    def peek(self, name: str = "") -> Any:
        return self.file.peek(self.key(name))

    def get(self, name: str, kind: Any, default: Any = None) -> Any:
        return self.file.get(self.key(name), kind, default)

    def need(self, name: str, kind: Any, stand_in: Any) -> Any:
        """Read a required key. If it is missing, return `stand_in` so that reading can go on."""
        if self.peek(name) is None:
            self.error(name, "this key is required.")
        return self.get(name, kind, stand_in)

    def items(self, name: str) -> list["Keys"]:
        """The mappings in a list."""
        value = self.peek(name)
        if isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
            return [self / f"{name}.{number}" for number in range(len(value))]
        self.get(name, list[dict[str, Any]])
        return []

    def one_of(self, choices: Sequence[str], default: str | None = None) -> str | None:
        """The sibling section that `type` picks."""
        chosen: str | None = self.get("type", str, default)
        self.ignored("not the chosen type", *(name for name in choices if name != chosen))
        if chosen is not None and chosen in choices:
            if not self.peek(chosen):
                self.get(chosen, dict)
            return chosen
        if chosen is not None:
            self.refuse("type", f"there is no {chosen} here. Choose from {', '.join(choices)}.")
            self.ignored("refused", chosen)
        return None

    def only(self, name: str, value: Any, reason: str) -> None:
        self.file.only(self.key(name), (value,), reason, type(value))

    def ignored(self, reason: str, *names: str) -> None:
        """One argument may hold several names, separated by spaces."""
        for name in " ".join(names).split():
            self.file.ignored(reason, self.key(name))
            # So that an override below it is not taken for a native key.
            if isinstance(section := self.peek(name), dict):
                (self / name).ignored(reason, *map(str, section))

    def ignored_unless_read(self, reason: str) -> None:
        """Each key of the section has no effect, unless it is read afterwards."""
        self.file.ignored(reason, self.path, *map(self.key, self.file.names(self.path)))

    def expect(self, kinds: Kinds) -> None:
        """Check these keys' values, whether or not they have an effect."""
        for kind, names in kinds.items():
            for name in names.split():
                self.file.validated(self.key(name), kind)

    def expect_only(self, kinds: Kinds) -> None:
        """The same, for a section that has no other keys."""
        self.file.validated(self.path, dict[str, Any])
        self.expect(kinds)
        known = " ".join(kinds.values()).split()
        for name in self.file.names(self.path):
            if name not in known:
                self.error(name, f"unknown key. {suggestion(name, known, 'Remove it.')}")

    def refuse(self, name: str, reason: str) -> None:
        self.file.refuse(self.key(name), reason)

    def error(self, name: str, message: str) -> None:
        self.file.error(self.key(name), message)


def agreed(file: SourceConfig, keys: Sequence[str], kind: Any, default: Any = None) -> Any:
    """One setting that a file has in several places: those that are written must be equal."""
    written = {key: value for key in keys if (value := file.get(key, kind)) not in (None, [])}
    values = list(written.values())
    if any(value != values[0] for value in values):
        where = ", ".join(f"{key} is {value}" for key, value in written.items())
        file.error(next(iter(written)), f"these disagree: {where}. Make them equal.")
    return values[0] if values else default


def launched_ranks() -> int | None:
    """The number of processes that torchrun or `--nproc` has started."""
    text = os.environ.get("WORLD_SIZE", "")
    return int(text) if text.isdecimal() and int(text) else None
