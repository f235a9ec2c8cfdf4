"""Reading Model Garden's keys, and the flags that lie over them."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from modelyard.config.layers import read_file, read_override
from modelyard.config.syntax import parse
from modelyard.config.tree import Budget, Node, Origin, from_python
from modelyard.dialects.foreign import Foreign
from modelyard.errors import InputError

Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]

_FLAG = "--params_override"
_PAIR = re.compile(r"""(?:'[^']*'|"[^"]*"|\[[^\]]*\]|[^,])+""")


@dataclass(frozen=True)
class Keys:
    """One section of a file. `keys / "name"` is the section below."""

    file: Foreign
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
        """A key without a default. `stand_in` lets the reading go on to further errors."""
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
        self.inert("not the chosen type", *(name for name in choices if name != chosen))
        if chosen is not None and chosen in choices:
            if not self.peek(chosen):
                self.get(chosen, dict)
            return chosen
        if chosen is not None:
            self.refuse("type", f"there is no {chosen} here. Choose from {', '.join(choices)}.")
            self.inert("refused", chosen)
        return None

    def only(self, name: str, value: Any, reason: str) -> None:
        """A key of which just one value can be honoured."""
        if self.get(name, type(value), value) != value:
            self.refuse(name, reason)

    def inert(self, reason: str, *names: str) -> None:
        for name in names:
            self.file.inert(reason, self.key(name))
            # So that an override below it is not taken for a native key.
            if isinstance(section := self.peek(name), dict):
                (self / name).inert(reason, *section)

    def refuse(self, name: str, reason: str) -> None:
        self.file.refuse(self.key(name), reason)

    def error(self, name: str, message: str) -> None:
        self.file.error(self.key(name), message)


def agreed(file: Foreign, keys: Sequence[str], kind: Any, default: Any = None) -> Any:
    """One setting that Garden has in several places: those that are written must be equal."""
    written = {key: value for key in keys if (value := file.get(key, kind)) not in (None, [])}
    values = list(written.values())
    if any(value != values[0] for value in values):
        where = ", ".join(f"{key} is {value}" for key, value in written.items())
        file.error(next(iter(written)), f"these disagree: {where}. Make them equal.")
    return values[0] if values else default


def given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def lay_flags(file: Foreign, targets: Mapping[str, Sequence[str]]) -> None:
    """Write each flag to its keys. Unlike in Garden, one that is not given changes nothing."""
    for flag, keys in targets.items():
        if not (text := file.flag(flag)):
            continue
        for key in keys:
            value: Any = text
            for name in reversed(key.split(".")):
                value = {name: value}
            file.lay(from_python(value, Origin(f"--{flag}", Path.cwd()), Budget()))


def lay_params_override(file: Foreign) -> None:
    """It is a file's path, inline YAML or JSON, or `a.b=1,c=[1,2],d='x,y',v[0]=1`."""
    text = (file.flag("params_override") or "").strip()
    origin = Origin(_FLAG, Path.cwd())
    if os.path.isfile(text):  # noqa: PTH113 (is_file raises on an overlong name)
        file.lay(read_file(Path(text), file.problems))
    elif re.match(r"[\w.\[\]]+\s*=", text):
        for pair in _pairs(text):
            file.lay(_from(origin, read_override(pair, file.problems)))
    elif text:
        layer = parse(text, lambda line: origin, file.problems)
        if not isinstance(layer.value, dict):
            raise InputError(f"{_FLAG}: {text!r:.80} is no file, YAML mapping or a.b=1,c=2.")
        file.lay(layer)


def _pairs(text: str) -> list[str]:
    pairs = []
    lists: dict[str, dict[int, str]] = {}
    for pair in filter(str.strip, _PAIR.findall(text)):
        key, equals, value = (part.strip() for part in pair.partition("="))
        if equals and (item := re.fullmatch(r"([\w.]+)\[(\d{1,6})\]", key)):
            lists.setdefault(item[1], {})[int(item[2])] = value
        elif equals and re.search(r"\[|\.\d+(\.|$)", key):
            dotted = re.sub(r"\[(\d+)\]", r".\1", key)
            raise InputError(
                f"{_FLAG} cannot reach into a list. Give {dotted}={value} as its own argument."
            )
        else:
            pairs.append(f"{key}=''" if equals and not value else pair)
    for key, items in lists.items():
        if gaps := set(range(len(items))) - items.keys():
            raise InputError(f"{_FLAG} builds all of the list {key}, but lacks {key}[{min(gaps)}].")
        pairs.append(f"{key}=[{', '.join(items[number] for number in sorted(items))}]")
    return pairs


def _from(origin: Origin, node: Node) -> Node:
    """Let messages name the flag."""
    if isinstance(node.value, dict):
        return Node({name: _from(origin, child) for name, child in node.value.items()}, origin)
    return Node(node.value, origin, node.text)
