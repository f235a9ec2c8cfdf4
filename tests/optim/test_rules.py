import sys
from functools import partial
from importlib.util import find_spec

import children
import pytest
import torch
from rule_helpers import RULES, advance, compare_shards, interrupted, make, network, wave
from torch import nn

from modelyard.errors import InputError

needs_bitsandbytes = pytest.mark.skipif(not find_spec("bitsandbytes"), reason="no bitsandbytes")


def path(start, gradients, rates, **config):
    """The weights after each update."""
    weight = nn.Parameter(torch.tensor([start], dtype=torch.float64))
    optimizer, points = make({"weight": weight}, lr=1, **config), []
    for gradient, rate in zip(gradients, rates, strict=True):
        weight.grad = torch.tensor([gradient], dtype=torch.float64)
        optimizer.step(rate)
        points += weight.flatten().tolist()
    return points


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"type": "keras_sgd"}, [0.95, 0.9025]),
        ({"type": "keras_sgd", "nesterov": True}, [0.905, 0.85975]),
        ({"type": "keras_sgd", "momentum": 0, "options": {"lr_decay": 1}}, [0.95, 0.94875]),
        ({"type": "keras_rmsprop", "eps": 0.001}, [0.6899132, 0.3963407]),
        ({"type": "keras_rmsprop", "eps": 0.001, "momentum": 0}, [0.6857597, 0.6711019]),
        ({"type": "keras_adam", "eps": 0.001}, [0.9059483, 0.8971258]),
        ({"type": "keras_adam", "eps": 0.001, "weight_decay": 0.01}, [0.9049483, 0.8960353]),
    ],
)
def test_the_worked_numbers(config, expected):
    assert path([1], [[0.5], [0.25]], [0.1, 0.01], **config) == pytest.approx(expected)


def test_the_worked_numbers_of_lars_and_lamb():
    step = partial(path, [3, 4], [[0.6, 0.8]], weight_decay=0.01)
    assert step([1], type="keras_lars") == pytest.approx([2.997, 3.996])
    assert step([0.1], type="keras_lamb") == pytest.approx([2.648159, 3.644743])
    assert step([1], type="keras_lars", no_adaptation=["kernels"]) == pytest.approx([2.37, 3.16])
    assert step([1], type="keras_lars", no_decay=["weight"]) == pytest.approx([2.4, 3.2])
    assert path([0, 0], [[3, 4]], [1], type="keras_lars") == [-3, -4]


def test_lars_adapts_before_its_momentum_or_after():
    steps = partial(path, [10], [[1], [1]], [1, 1], type="keras_lars")
    assert steps(options={"trust": 0.1}) == pytest.approx([9, 9 - 0.9 - 0.9])
    assert steps(options={"trust": 0.1, "classic_momentum": False}) == pytest.approx([9, 8.1])


def test_lookahead():
    points = path([1], [[1]] * 12, [0.1] * 12, type="keras_sgd", momentum=0, lookahead=True)
    assert [points[4], points[5], points[11]] == pytest.approx([0.5, 0.7, 0.4])


# From Keras 3.16's optimisers, given the same kernel in Keras' order of axes.
@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            {"type": "keras_sgd", "nesterov": True, "weight_decay": 0.1},
            [-0.126042, 0.298237, -0.570358],
        ),
        (
            {"type": "keras_rmsprop", "eps": 1e-3, "options": {"centered": True, "rho": 0.8}},
            [-0.745392, -0.259006, -0.182223],
        ),
        (
            {"type": "keras_adam", "betas": (0.5, 0.5), "eps": 1e-3, "options": {"amsgrad": True}},
            [0.137647, 0.334873, -0.816651],
        ),
        (
            {"type": "keras_adam", "weight_decay": 0.1, "clip_value": 0.5},
            [0.101819, 0.308766, -0.793689],
        ),
        ({"type": "keras_adagrad", "clip_tensor_norm": 1}, [0.214408, 0.411407, -0.880882]),
        ({"type": "keras_adafactor"}, [0.212101, 0.384701, -0.867231]),
        ({"type": "keras_lamb"}, [0.128606, 0.344637, -0.814986]),
    ],
)
def test_rules_equal_keras(config, expected):
    weight = nn.Parameter(wave(0.3))
    optimizer = make({"weight": weight}, **config)
    for step in range(1, 5):
        weight.grad = wave(step) / step
        optimizer.step(1 / step)
    assert weight.flatten()[::8].tolist() == pytest.approx(expected, abs=3e-6)


def test_keras_adam_corrects_a_late_parameter_by_the_shared_count():
    early, late = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
    optimizer = make({"early": early, "late": late}, type="keras_adam", lr_scale={"early": 2})
    for parameter in (early, late):
        parameter.grad = torch.ones(1)
        optimizer.step(1)
    correction = (1 - 0.999**2) ** 0.5 / (1 - 0.9**2)
    assert late.item() == pytest.approx(-0.1 * correction * 0.1 / 0.001**0.5, rel=1e-4)


@pytest.mark.parametrize("config", RULES, ids=lambda config: config["type"])
def test_rules_resume_exactly(config):
    unbroken = make(network(), **config)
    torch.testing.assert_close(interrupted(config), advance(unbroken, range(9)), rtol=0, atol=0)
    slots = [tensor for name, tensor in unbroken.tensors().items() if not name.endswith(".step")]
    assert sum(tensor.nbytes for tensor in slots) <= unbroken.state_bytes()


def test_uneven_shards_resume_and_equal_whole_tensors():
    children.run("--version", ranks=2, hooks=[compare_shards]).ok()


def test_muon_takes_the_hidden_matrices_and_adamw_the_rest():
    ours = advance(make(network(), type="muon", weight_decay=0), range(9))
    theirs = advance(make(network(), type="adamw", weight_decay=0), range(9))
    weight = nn.Parameter(wave(0.3, (3, 4)))
    muon = torch.optim.Muon([weight], weight_decay=0, adjust_lr_fn="match_rms_adamw")
    for step in range(1, 10):
        weight.grad, muon.param_groups[0]["lr"] = wave(step, (3, 4)), 0.1 / step
        muon.step()
    torch.testing.assert_close(ours, theirs | {"mix.weight": weight.detach()})


def test_8_bit_adamw_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(InputError, match=r"pip install '\.\[8bit\]'"):
        make(network(), type="adamw_8bit")


@needs_bitsandbytes
def test_8_bit_adamw_resumes_and_follows_adamw_on_channels_last_kernels():
    shapes, config = {"conv.weight": (64, 16, 3, 3)}, {"type": "adamw_8bit"}
    place = partial(torch.Tensor.contiguous, memory_format=torch.channels_last)
    unbroken = advance(make(network(shapes, place), **config), range(9), place)
    torch.testing.assert_close(interrupted(config, shapes, place), unbroken, rtol=0, atol=0)
    exact = advance(make(network(shapes)), range(9))
    assert (unbroken["conv.weight"] - exact["conv.weight"]).abs().mean() < 0.005
