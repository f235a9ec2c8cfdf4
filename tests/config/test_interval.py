import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelyard.config.interval import Pace, seconds
from modelyard.config.patterns import select
from modelyard.errors import InputError


@given(st.integers(1, 50), st.integers(1, 200), st.integers(1, 5))
def test_an_epoch_is_due_in_the_step_that_takes_its_last_sample(batch, size, epochs):
    pace = Pace(batch, size)
    steps = pace.steps(f"{epochs} epochs")
    assert (steps - 1) * batch < epochs * size <= steps * batch
    ends = {(epoch * size - 1) // batch + 1 for epoch in range(1, epochs + 1)}
    assert {step for step in range(steps + 1) if pace.due("1 epoch", step)} == ends


def test_units():
    assert [Pace(4, 20).steps(i) for i in (7, "7 steps", "0.5 epochs", "9 samples")] == [7, 7, 3, 3]
    assert [seconds(i) for i in ("30s", "10m", "1.5 h", "2 steps")] == [30, 600, 5400, None]


def test_patterns():
    names = ["blocks", "blocks.0", "blocks.0.mlp", "head"]
    assert select(names, "blocks.*", "key") == ["blocks.0"]
    assert select(names, "**.mlp", "key") == ["blocks.0.mlp"]
    with pytest.raises(InputError, match="key: 'block' matches nothing"):
        select(names, "block", "key")
