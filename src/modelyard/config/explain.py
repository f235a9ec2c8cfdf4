"""Turns pydantic's errors into one line a key, saying what is wrong and what to do."""

import re
import reprlib
from collections.abc import Iterator
from difflib import SequenceMatcher, get_close_matches
from typing import get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from modelyard.config.binding import Places, section_in
from modelyard.config.section import Section
from modelyard.config.tree import Key, Node, Problems

_EXPECTED = {
    r"int_(type|parsing|from_float)": "a whole number",
    r"float_(type|parsing)": "a number",
    r"bool_(type|parsing)": "true or false",
    r"string_type": "text",
    r"(dict|model)_type": "a mapping of keys to values",
    r"(tuple|list)_type": "a list such as [a, b]",
}
_SHOULD_BE = "Input should be "
_PEFT_NAMES = {
    "r": "rank",
    "target_modules": "targets",
    "modules_to_save": "train_modules",
    "use_rslora": "rank_stabilized",
}


def explain(error: ValidationError, places: Places, problems: Problems) -> None:
    by_key: dict[Key, list[ErrorDetails]] = {}
    for detail in error.errors(include_url=False):
        by_key.setdefault(_key_of(detail, places), []).append(detail)
    parents = {key[:length] for key in by_key for length in range(len(key))}
    for key, details in by_key.items():
        kinds = {detail["type"] for detail in details}
        if key not in places:
            problems.add(places[key[:-1]][0].origin, key, "required, but not set. Add it.")
        elif "extra_forbidden" in kinds:
            hint = "" if problems.is_full else _suggest(key, places)
            problems.add(places[key][0].origin, key, f"unknown key. {hint}")
        # If there is a deeper error, one member of a union matched, so skip the others' errors.
        elif key not in parents:
            problems.add(places[key][0].origin, key, _describe(details, places[key][0]))


def _key_of(detail: ErrorDetails, places: Places) -> Key:
    key: Key = ()
    for part in map(str, detail["loc"]):
        if (*key, part) in places:  # The other parts name the arms of unions.
            key = (*key, part)
    return (*key, str(detail["loc"][-1])) if detail["type"] == "missing" else key


def _describe(details: list[ErrorDetails], node: Node) -> str:
    expected, choices = [], []
    for detail in details:
        kind, message = detail["type"], detail["msg"]
        if kind == "value_error":
            return str(detail["ctx"]["error"])
        if kind.startswith("union_tag"):
            tags = detail["ctx"].get("expected_tags", "").replace("'", "")
            return f"type must be one of: {tags}." if tags else "type is required. Add it."
        if kind == "literal_error":
            choices += re.findall(r"'([^']*)'", message)
        words = next((v for k, v in _EXPECTED.items() if re.fullmatch(k, kind)), None)
        if not words and not message.startswith(_SHOULD_BE):
            return message.replace("Tuple", "List").replace(" after validation", "") + "."
        words = words or message.removeprefix(_SHOULD_BE)
        expected.append(f"a number {words}" if kind.startswith(("greater", "less")) else words)
    value = node.plain()
    got = "no value" if value is None else reprlib.repr(value)
    if isinstance(value, bool):
        got = got.lower()
    near = get_close_matches(value.lower(), choices, 1) if isinstance(value, str) else []
    hint = f" Did you mean {near[0]}?" if near else ""
    return f"expected {' or '.join(dict.fromkeys(expected))}, got {got}.{hint}"


def _suggest(key: Key, places: Places) -> str:
    parent = section_in(places[key[:-1]][1])
    siblings = [(*key[:-1], name) for name in parent.model_fields] if parent else []
    everywhere = [*_keys(section_in(places[()][1]), (), ()), ("extends",)]
    if "." in key[-1] and (*key[:-1], *key[-1].split(".")) in everywhere:
        return "Dots only work in overrides: nest each part under the one before it."
    if meant := _misplaced(key, places[key][0], everywhere):
        return f"Did you mean {'.'.join(meant)}?"
    scores = {
        other: _likeness(key[-1], other[-1]) + 0.15 * (other in siblings) - 0.01 * len(other)
        for other in (*siblings, *everywhere)
        # Suggest another section's key only for a top-level key, or if the name is the same.
        if other != key and (not key[1:] or other[0] == key[0] or other[-1] == key[-1])
    }
    best = max(scores, key=scores.__getitem__, default=None)
    if best and scores[best] >= 0.75:
        return f"Did you mean {'.'.join(best)}?"
    return f"The keys here are: {', '.join(other[-1] for other in siblings)}."


def _misplaced(key: Key, node: Node, everywhere: list[Key]) -> Key | None:
    """The key that a path such as `lora.r` or `task.lora_rank` spells, from another place."""
    while isinstance(node.value, dict) and len(node.value) == 1:
        [(name, node)] = node.value.items()
        key = (*key, name)
    *above, last = key
    section, _, inner = last.partition("_")
    for *start, end in ((*above, last), (*above, section, inner)):
        ending = (*start[-1:], _PEFT_NAMES.get(end, end))
        found = [other for other in everywhere if start and other[-2:] == ending]
        if len(found) == 1:
            return found[0]
    return None


def _keys(section: type[Section] | None, key: Key, above: tuple[type, ...]) -> Iterator[Key]:
    if section and section not in above:
        for name, field in section.model_fields.items():
            yield (*key, name)
            # One item may stand for a list of sections, and its keys are then written directly.
            listed = get_args(field.annotation)[:1] if get_origin(field.annotation) is tuple else ()
            inner = section_in(listed[0] if listed else field.annotation)
            yield from _keys(inner, (*key, name), (*above, section))


def _likeness(written: str, valid: str) -> float:
    a, b = (re.findall(r"[^\W_]+", name[:100].lower()) for name in (written, valid))
    ratio = SequenceMatcher(None, "".join(a), "".join(b)).ratio()
    for short, long in ((a, b), (b, a)):
        is_initials = len(long) > 1 and short == ["".join(word[0] for word in long)]
        if is_initials or (short and set(short) < set(long)):  # lr, num_epochs
            ratio = max(ratio, 0.85 if is_initials else 0.8)
    return ratio
