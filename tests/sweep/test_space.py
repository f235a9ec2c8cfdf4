"""Which overrides are swept, and which points are then drawn."""

from pathlib import Path
from statistics import median

import pytest

from modelyard.errors import InputError
from modelyard.runs.objective import Objective
from modelyard.sweep.record import SweepRecord, SweepTrial
from modelyard.sweep.space import Choices, split_overrides
from modelyard.sweep.study import Study


@pytest.mark.parametrize(
    "value",
    ["3", "[a,b]", "{a: 1, b: [2,3]}", "'a,b'", '"a\\",b"', "../a", "t-{0..9}.tar", r"(\d{1,3})"],
)
def test_a_plain_value_is_fixed(value):
    assert split_overrides([f"k={value}", "--flag=a,b"]) == ([f"k={value}", "--flag=a,b"], {})


@pytest.mark.parametrize(
    "values", [("a", "b"), ("[1,2]", "[3]", "null"), ("{a: 1, b: 2}", "'x,y'"), ("it's", "Al's")]
)
def test_choices(values):
    assert split_overrides([f"k={','.join(values)}"]) == ([], {"k": Choices(values)})


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("1e-5..1e-4", "numbers from 1e-05 to 0.0001, on a log scale"),
        ("0..0.3", "numbers from 0.0 to 0.3"),
        ("-2..5", "whole numbers from -2 to 5"),
        ("8..256", "whole numbers from 8 to 256, on a log scale"),
        ("2.0..5", "numbers from 2.0 to 5.0"),
    ],
)
def test_ranges(text, meaning):
    assert str(split_overrides([f"k={text}"])[1]["k"]) == meaning


@pytest.mark.parametrize(
    "overrides", ["k=3..1", "k=1..1", "k=1..1e999", "k=a,", "k=0.001,1e-3", "k=1,2..4", "k=1 k=2,3"]
)
def test_what_is_no_space(overrides):
    with pytest.raises(InputError, match=r"^k\b"):
        split_overrides(overrides.split())


def drawn(overrides, count, score=lambda point: 0):
    """With a new Study for each trial, as after an interruption."""
    space = split_overrides(overrides)[1]
    record = SweepRecord(Path(), {}, None, {}, Objective("val", "loss", -1))
    while len(record.trials) < count and (point := Study(space, 0).next_point(record, count)):
        scores = [{"loss": score(point)}]
        record.trials.append(SweepTrial(len(record.trials) + 1, point, "finished", 0, scores))
    return [tuple(each.point.values()) for each in record.trials]


def test_no_point_is_drawn_twice():
    assert len(set(drawn(["a=1,2,3", "b=x,y,z"], 8))) == 8
    assert sorted(drawn(["a=1..3"], 5)) == [("1",), ("2",), ("3",)]


def test_later_draws_come_nearer_to_the_best_value():
    found = [float(x) for (x,) in drawn(["x=0..1.0"], 25, lambda p: abs(float(p["x"]) - 0.8))]
    assert all(0 <= x <= 1 and x == round(x, 3) for x in found)
    assert median(abs(x - 0.8) for x in found[5:]) < 0.2  # At random it would be 0.3.
