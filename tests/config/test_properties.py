"""What holds for any keys of the real tasks' and jobs' configs."""

import copy
import json
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Literal, get_args, get_origin

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from modelyard.api import open_config
from modelyard.config.binding import section_in
from modelyard.config.dump import to_yaml
from modelyard.errors import InputError

pytestmark = pytest.mark.usefixtures("here")
in_one_folder = [HealthCheck.function_scoped_fixture]

BASES = {
    "classify": {"task": {"type": "classify", "data": {"train": "d"}}},
    "multitask": {
        "task": {"type": "multitask", "routines": {"a": {"type": "segment", "data": "d"}}}
    },
    "vlm": {"task": {"type": "vlm", "model": {"name": "m"}, "data": {"train": "d"}}},
    "anonymize": {"task": {"type": "anonymize", "data": {"train": "d"}}},
    "operator": {"task": {"type": "operator", "mode": "table", "data": {"train": "d"}}},
    "cover": {"job": "anonymize", "method": "mask"},
}
SCALARS = {
    bool: st.booleans(),
    int: st.integers(1, 64),
    float: st.sampled_from([1e-5, 0.1, 1 / 3, 0.5]) | st.floats(1e-9, 0.99),
    str: st.sampled_from(["a", "010", "no", "1e-4", "null", "a: b #c", "é ü", "[a]"]),
}


def load(source, overrides=()):
    return open_config([source], overrides, None)[0]


def values(annotation):
    if get_origin(annotation) is Literal:
        return st.sampled_from(get_args(annotation))
    if get_origin(annotation) is Annotated:
        return values(get_args(annotation)[0])
    if get_origin(annotation) is tuple:
        return st.lists(values(get_args(annotation)[0]), min_size=2, max_size=2)
    if get_origin(annotation) is dict:
        return st.nothing()
    arms = map(values, get_args(annotation))
    return st.one_of(SCALARS.get(annotation, st.nothing()), *arms)


def leaves(section, path=()):
    for name, field in section.model_fields.items():
        key, choices = (*path, name), values(field.annotation)
        if inner := section_in(field.annotation):
            yield from leaves(inner, key)
        elif key not in (("task", "type"), ("job",)) and not choices.is_empty:
            yield st.tuples(st.just(key), choices)


@cache
def settings_of(name):
    """A key's path, and a value of its type."""
    return st.one_of(*leaves(type(load(BASES[name]))))


def written(base, path, value):
    section = whole = copy.deepcopy(base)
    for name in path[:-1]:
        section = section.setdefault(name, {})
    section[path[-1]] = value
    return whole


def override(path, value):
    return f"{'.'.join(path)}={json.dumps(value)}"


def outcome(source, overrides=()):
    with suppress(InputError):
        return load(source, overrides).model_dump()
    return "refused"


@pytest.mark.parametrize("name", BASES)
@settings(max_examples=4, suppress_health_check=in_one_folder)
@given(data=st.data())
def test_a_saved_config_reloads_equal(name, data):
    source = BASES[name]
    for setting in data.draw(st.lists(settings_of(name), min_size=15, max_size=15)):
        if outcome(changed := written(source, *setting)) != "refused":
            source = changed
    config = load(source)
    Path("saved.yaml").write_text(to_yaml(config), encoding="utf-8")
    assert outcome("saved.yaml") == config.model_dump()


@pytest.mark.parametrize("name", BASES)
@settings(max_examples=20, suppress_health_check=in_one_folder)
@given(data=st.data())
def test_an_override_is_as_if_written_and_the_last_one_wins(name, data):
    base, (path, value) = BASES[name], data.draw(settings_of(name))
    earlier = data.draw(st.one_of(*SCALARS.values()))
    expected = outcome(written(base, path, value))
    assert outcome(written(base, path, earlier), [override(path, value)]) == expected
    assert outcome(base, [override(path, earlier), override(path, value)]) == expected
