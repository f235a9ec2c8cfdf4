import random
import runpy
from pathlib import Path

import pytest
from runs_helpers import photos


@pytest.mark.parametrize("ranks", [1, 2])
def test_random_kills_change_nothing(ranks, here):
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/chaos.py"))
    script["COMMAND"].append("train.steps=30")  # ten saves, and three epochs
    photos(here / "data", 90)
    tally = script["chaos"](4, ranks, random.Random(0))
    assert tally["kills"] == 4 and tally["identical runs"]
