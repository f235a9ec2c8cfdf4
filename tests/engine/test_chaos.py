from importlib import import_module
from pathlib import Path

import pytest
from every_task import TASKS

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
NAMES = [*(task.__name__ for task in TASKS), "two-ranks"]
SLOW = ("solved", "multitask", "two-ranks")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if name in SLOW else ()) for name in NAMES]
)
def test_random_kills_change_nothing(name, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    tally = import_module("chaos").chaos(name, kills=4, seed=0)
    assert tally["kills"] == 4 and tally["identical runs"]
