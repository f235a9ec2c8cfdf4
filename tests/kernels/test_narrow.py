"""Convolutions in bf16 on inputs that are narrower than their stride, against fp32."""

import copy
import itertools
from pathlib import Path

import pytest
import torch
from runs_helpers import photos, weights
from torch import nn

import modelyard
from modelyard.kernels import narrow


@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize(("kernel", "stride", "padding"), [(3, 2, 1), (7, 4, 3), (4, 3, 1)])
def test_outputs_and_gradients_equal_those_in_fp32(kernel, stride, padding, groups):
    torch.manual_seed(0)
    theirs = nn.Conv2d(16, 16, kernel, stride, padding, groups=groups)
    narrow.guard(ours := copy.deepcopy(theirs).to(memory_format=torch.channels_last))
    for shape in itertools.product(range(max(1, kernel - 2 * padding), 6), repeat=2):
        x = torch.randn(2, 16, *shape, requires_grad=True)
        with torch.autocast("cpu"):
            y = ours(input=x)
        found = y, *torch.autograd.grad(y.sum(), [x, ours.weight])
        exact = (y := theirs(x)), *torch.autograd.grad(y.sum(), [x, theirs.weight])
        for one, other in zip(found, exact, strict=True):
            assert one.shape == other.shape
            assert (one - other).abs().max() <= 0.03 * other.abs().max()


@pytest.mark.parametrize(
    "options", [{"padding": "valid"}, {"padding": 2}, {"padding": 1, "padding_mode": "replicate"}]
)
def test_other_paddings_keep_their_outputs(options):
    theirs = nn.Conv2d(2, 2, 2, 4, **options)
    narrow.guard(ours := copy.deepcopy(theirs))
    x = torch.randn(1, 2, 3, 3)
    assert torch.equal(ours(x), theirs(x))


def test_a_run_leaves_the_weights_that_see_only_padding(here):
    config = {
        "task": {"data": str(photos(Path("data"), 15)), "image_size": 16},
        "train": {"steps": 3, "batch_size": 4},
        "runtime": {"precision": "bf16"},
    }
    config["task"]["model"] = {"name": "test_resnet", "pretrained": False}
    config["task"]["model"]["options"] = {"zero_init_last": False}
    modelyard.train(config, "start", ["optimizer.lr=1e-30"])
    modelyard.train(config, "run", ["optimizer.weight_decay=0"])
    before, after = (weights(run)["backbone.layer4.0.conv1.weight"] for run in ("start", "run"))
    moved = (before != after).flatten(0, 1).any(0)
    assert moved.nonzero().tolist() == [[1, 1]]
