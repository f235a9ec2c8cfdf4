"""Another trainer's config, with a record of how each key was handled.

A key is honoured once it is read, is ignored with a reason, or is refused. One that a
dialect does not touch is an error, so none can be dropped by an oversight.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from modelyard.config.layers import read_override
from modelyard.config.references import resolve
from modelyard.config.tree import Key, Node, Problems, merge


@dataclass(frozen=True)
class Translation:
    """A native config that was translated from another trainer's, and what to do with it."""

    config: dict[str, Any]
    """The native config. Relative paths count from the working directory."""
    out: str | None = None
    """The run folder, if the file names one. `--out` wins."""
    action: Literal["train", "follow", "eval", "watch", "export"] = "train"
    """What `modelyard train` does with the run folder. `follow` trains a run inside it from each
    checkpoint of `init_from`, as they appear."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """For export, `to` and `checkpoint`; for watch and follow, `timeout`."""


class SourceConfig:
    """Another trainer's config, read by dotted key. Errors are collected, not raised."""

    def __init__(
        self,
        layers: Sequence[Node],
        overrides: Sequence[str],
        flags: Mapping[str, str],
        problems: Problems,
        path: Path | None = None,
    ) -> None:
        self.path, self.flags, self.problems = path, dict(flags), problems
        self.notes: list[str] = []
        self.native_names: set[str] = set()
        """The top-level keys of the config that this becomes."""
        self._layers = list(layers)
        self._overrides = [(text, read_override(text, problems)) for text in overrides]
        self._states: dict[Key, str | None] = {}  # the reason for no effect, or None if honoured
        self._asked: set[str] = set()
        self._invalid: set[str] = set()  # Each is reported once.
        self._merge()

    def _merge(self) -> None:
        self._root = self._layers[0]
        for layer in self._layers[1:]:
            self._root = _by_position(self._root, layer)
        self._files = self._root
        self._written = {key for key, _ in _leaves(self._root)}
        for _, layer in self._overrides:
            self._root = merge(self._root, layer)

    def lay(self, layer: Node) -> None:
        """Put a layer over the files and under the `key=value` overrides."""
        self._layers.append(layer)
        self._merge()

    def lay_under(self, layer: Node) -> None:
        """Put defaults under the files."""
        self._layers.insert(0, layer)
        self._merge()

    def resolve_references(self) -> None:
        """Replace each ${a.b} with that key's value, as the overrides have left it."""
        added = {key for key, _ in _leaves(self._root)} - self._written
        self._root = resolve(self._root, self.problems)
        self._written = {key for key, _ in _leaves(self._root)} - added

    def flag(self, name: str) -> str | None:
        """Take the text of `--name=text`. A flag that nothing takes is an error."""
        return self.flags.pop(name, None)

    def _node(self, key: str, root: Node | None = None) -> Node | None:
        node: Node | None = root or self._root
        for name in filter(None, key.split(".")):
            node = node and node.child(name)
        return node

    def peek(self, key: str = "") -> Any:
        """The plain value, or None, without counting the key as honoured."""
        node = self._node(key)
        return node and node.plain()

    def written(self, key: str) -> Any:
        """The plain value that the files hold, whatever the overrides say."""
        node = self._node(key, self._files)
        return node and node.plain()

    def names(self, key: str = "") -> list[str]:
        """The keys of a mapping, or the numbers of a list's items."""
        node = self._node(key)
        return list(node.children()) if node else []

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        """Read a key and mark it as honoured. A missing, null or invalid value gives `default`."""
        self._asked.add(key)
        self._states[_split(key)] = None
        return self.validated(key, kind, default)

    def validated(self, key: str, kind: Any, default: Any = None) -> Any:
        """Like `get`, but without counting the key as honoured."""
        node = self._node(key)
        if node is None or node.value is None or key in self._invalid:
            return default
        value = node.text if kind is str and node.text is not None else node.plain()
        if isinstance(value, str) and "\0" in value:  # Path functions would raise on it.
            self.error(key, f"expected text without a null character, got {value!r:.80}.")
            return default
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            expected = " or ".join(
                dict.fromkeys(e["msg"].removeprefix("Input should be ") for e in error.errors())
            )
            self._invalid.add(key)
            self.error(key, f"expected {expected}, got {value!r:.80}.")
            return default

    def ignored(self, reason: str, *keys: str) -> None:
        """These keys, and what the files hold below them, have no effect on results here."""
        for key in keys:
            self._asked.add(key)
            self._states[_split(key)] = reason

    def omit(self, key: str) -> None:
        """Leave a key that is not a setting out of the report."""
        self._states[_split(key)] = ""

    def is_read(self, key: str) -> bool:
        return _split(key) in self._states

    def refuse(self, key: str, reason: str) -> None:
        """The key's value would change results, and cannot be honoured."""
        self.error(key, f"refused: {reason}")

    def only(self, key: str, allowed: tuple[Any, ...], reason: str, kind: Any = Any) -> None:
        """Refuse a key unless it is null or has one of the values that need nothing done."""
        if self.get(key, kind) not in (None, *allowed):
            self.refuse(key, reason)

    def off(self, reason: str, *keys: str) -> None:
        """Refuse each of these keys that is switched on."""
        for key in keys:
            self.only(key, (False, "", [], {}), reason)

    def error(self, key: str, message: str) -> None:
        self._states.setdefault(_split(key), None)
        near = key
        while (node := self._node(near)) is None:
            near = near.rpartition(".")[0]
        self.problems.add(node.origin, _split(key), message)

    def note(self, text: str) -> None:
        """Tell the user of a difference from the other trainer."""
        self.notes.append(text)

    def _owner(self, key: Key) -> Key | None:
        """The nearest key, at or above this one, that the dialect has dealt with."""
        for length in range(len(key), 0, -1):
            if (above := key[:length]) in self._states:
                # An override below an ignored section may be meant for the native config.
                covers = self._states[above] is None or above == key or key in self._written
                return above if covers else None
        return None

    def native_overrides(self) -> list[str]:
        """The overrides of keys that the dialect does not know, outside its own sections."""
        theirs = {key[0] for key in self._written if key[1:]} - self.native_names
        return [
            text
            for text, layer in self._overrides
            if not any(self._owner(key) or key[0] in theirs for key, _ in _leaves(layer))
        ]

    def account(self) -> dict[str | None, list[str]]:
        """The ignored keys by reason, and the honoured ones under None. Unread keys are errors."""
        native = set(self.native_overrides())
        theirs = {k for t, layer in self._overrides if t in native for k, _ in _leaves(layer)}
        states: dict[str | None, dict[str, None]] = {}
        for key, node in _leaves(self._root):
            name = ".".join(key)
            if owner := self._owner(key):
                states.setdefault(self._states[owner], {})[".".join(owner)] = None
            elif key in theirs and key not in self._written:
                continue
            elif node.value not in (None, {}, []) or not self._is_section(name):
                near = [] if self.problems.is_full else get_close_matches(name, self._asked, 1, 0.7)
                hint = f"Did you mean {near[0]}?" if near else "Remove it."
                self.problems.add(node.origin, key, f"unknown key. {hint}")
        return {reason: list(keys) for reason, keys in states.items() if reason != ""}

    def _is_section(self, name: str) -> bool:
        return not name or any(asked.startswith(f"{name}.") for asked in self._asked)


def _split(key: str) -> Key:
    return tuple(key.split("."))


def _leaves(node: Node, key: Key = ()) -> Iterator[tuple[Key, Node]]:
    """Each value that is no mapping, and no list of mappings."""
    children = node.children()
    if isinstance(node.value, list) and not any(isinstance(n.value, dict) for n in node.value):
        children = {}
    if not children:
        yield key, node
        children = node.under.children() if node.under else {}
    for name, child in children.items():
        yield from _leaves(child, (*key, name))


def _by_position(old: Node | None, new: Node) -> Node:
    """Like `merge`, but equally long lists of mappings merge item by item, as in Model Garden."""
    if old is None or type(old.value) is not type(new.value):
        return new
    if isinstance(new.value, dict):
        merged = {name: _by_position(old.value.get(name), n) for name, n in new.value.items()}
        return replace(old, value=old.value | merged)
    if isinstance(new.value, list) and len(old.value) == len(new.value):
        return replace(new, value=list(map(_by_position, old.value, new.value)))
    return new
