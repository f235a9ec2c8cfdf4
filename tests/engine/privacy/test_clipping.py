"""Clipping by the batch, against Opacus and against one backward pass for each sample."""

import copy
from functools import partial

import opacus
import pytest
import timm
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from modelyard import InputError
from modelyard.engine.privacy import clipping


def small_net():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2, padding=1),
        nn.GroupNorm(2, 8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=4),
        nn.Conv2d(8, 64, (3, 2), stride=(4, 5), padding=(1, 0), dilation=(1, 2)),  # ghost
        nn.Flatten(),
        nn.LazyLinear(5),
    )


def summed(model, x, y):
    return cross_entropy(model(x), y, reduction="sum")


def inputs(size=32):
    torch.manual_seed(0)
    return torch.randn(4, 3, size, size), torch.arange(4)


def by_sample(model, x, y):
    parameters = list(model.parameters())
    rows = [
        torch.autograd.grad(summed(model, a[None], b[None]), parameters)
        for a, b in zip(x, y, strict=True)
    ]
    return rows, torch.stack([nn.utils.get_total_norm(row) for row in rows])


@pytest.mark.parametrize(
    "name", ["small", "test_resnet", "test_efficientnet_gn", "test_vit3", "test_convnext"]
)
def test_equals_one_backward_pass_for_each_sample(name):
    x, y = inputs(64)
    options = {"img_size": 64} if "vit" in name else {}
    model = small_net() if name == "small" else timm.create_model(name, num_classes=5, **options)
    model.eval()(x)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    x = x.contiguous(memory_format=torch.channels_last)
    rows, norms = by_sample(model, x, y)
    clip = float(norms.mean())  # some are clipped, and some not
    parameters = list(model.parameters())
    try:
        ours = clipping.all_at_once(partial(summed, model, x, y), parameters, 4, clip)
    except clipping.Unsupported:
        assert name == "test_convnext"  # its layer scale is reshaped
        parts = [
            clipping.of_one_sample(partial(summed, model, a[None], b[None]), parameters, clip)
            for a, b in zip(x, y, strict=True)
        ]
        ours = {p: sum(part[p] for part in parts) for p in parameters}
    factors = (clip / norms).clamp(max=1)
    for number, parameter in enumerate(parameters):
        expected = sum(row[number] * factor for row, factor in zip(rows, factors, strict=True))
        torch.testing.assert_close(ours[parameter], expected, atol=1e-5 * clip, rtol=1e-3)
        assert parameter.grad is None


@pytest.mark.filterwarnings("ignore")
def test_equals_opacus():
    x, y = inputs()
    model = small_net()
    model(x)
    theirs = opacus.GradSampleModule(copy.deepcopy(model), loss_reduction="sum")
    optimizer = opacus.optimizers.DPOptimizer(
        torch.optim.SGD(theirs.parameters()),
        noise_multiplier=0,
        max_grad_norm=0.5,
        expected_batch_size=4,
        loss_reduction="sum",
    )
    summed(theirs, x, y).backward()
    optimizer.pre_step()
    ours = clipping.all_at_once(partial(summed, model, x, y), list(model.parameters()), 4, 0.5)
    torch.testing.assert_close(list(ours.values()), [p.grad for p in theirs.parameters()])


def test_what_has_no_rule_is_never_passed_unclipped():
    layer, x = nn.Linear(3, 3), torch.randn(4, 2, 3)
    for loss in (
        lambda: layer(layer(x)).sum(),
        lambda: layer(x.transpose(0, 1)).sum(),
        lambda: layer(x).sum() + layer.weight.square().sum(),
    ):
        with pytest.raises(clipping.Unsupported):
            clipping.all_at_once(loss, list(layer.parameters()), 4, 1)
        assert layer.weight.grad is None


def test_batch_statistics_are_refused_even_in_a_frozen_layer():
    model = nn.Sequential(nn.BatchNorm1d(3, affine=False), nn.Linear(3, 1))
    with pytest.raises(InputError, match="BatchNorm in training mode"):
        clipping.all_at_once(lambda: model(torch.randn(4, 3)).sum(), [model[1].weight], 4, 1)
