"""tests/dialects/test_originals.py compares both rules with their authors' packages."""

import pytest
import torch
from rule_helpers import advance, interrupted, make, network, wave

RULES = [
    {"type": "galore", "options": {"rank": 2, "interval": 3}},
    {"type": "apollo", "options": {"rank": 2, "interval": 3}},
    {"type": "apollo", "options": {"rank": 1, "interval": 3, "per_tensor": True, "svd": True}},
]


@pytest.mark.parametrize("config", RULES)
def test_a_resumed_run_is_the_same(config):
    whole = advance(make(network(), **config), range(9))
    torch.testing.assert_close(interrupted(config), whole, rtol=0, atol=0)


@pytest.mark.parametrize("config", RULES)
def test_the_state_is_small_and_its_basis_is_renewed(config):
    optimizer, bases = make(network({"wide": (6, 20), "head": (6, 20)}), **config), []
    for step in range(4):
        advance(optimizer, [step])
        bases.append((state := optimizer.tensors())["wide.basis"])
    assert [torch.equal(basis, bases[0]) for basis in bases] == [True, True, True, False]
    assert state["wide.exp_avg"].shape == (20, config["options"]["rank"])
    assert state["head.exp_avg"].shape == (6, 20)


def test_apollo_moves_a_weight_whose_first_gradient_is_zero():
    optimizer = make(network({"lora_A": (4, 6)}), type="apollo", weight_decay=0)
    (weight,) = optimizer.parameters.values()
    for size in (0, 1):
        weight.grad = size * wave(2, (4, 6))
        optimizer.step(1)
    assert (weight - wave(0.3, (4, 6))).abs().max() > 0.01


@pytest.mark.parametrize("options", [{"rank": 0}, {"interval": 2.5}])
def test_rank_and_interval_are_whole_numbers(options):
    with pytest.raises(ValueError, match="whole number"):
        make(network(), type="galore", options=options)
