"""The convolution whose weight gradient is one matrix product, against torch's."""

import copy

import pytest
import torch
from torch import nn

from modelyard.kernels import im2col


def gradients(layer, x, half):
    with torch.autocast("cpu", enabled=half):
        y = layer(x)
    first = torch.autograd.grad(y.float().sin().sum(), [x, *layer.parameters()], create_graph=True)
    second = torch.autograd.grad(first[0].square().sum(), layer.weight)
    return y, *first, *second


@pytest.mark.parametrize(("stride", "shape"), [(1, (5, 4)), (2, (5, 6)), (2, (1, 1))])
@pytest.mark.parametrize(("half", "bias"), [(False, True), (True, False)])
def test_outputs_and_gradients_equal_torchs(stride, shape, half, bias):
    torch.manual_seed(0)
    theirs = nn.Conv2d(6, 128, 3, stride, 1, bias=bias)
    im2col.speed_up(ours := copy.deepcopy(theirs))
    x = torch.randn(2, 6, *shape, requires_grad=True)
    assert type(ours(x).grad_fn) is not type(theirs(x).grad_fn)
    # In fp32 even for bf16: torch's own gradient for a 1x1 image is then wrong.
    for found, expected in zip(gradients(ours, x, half), gradients(theirs, x, False), strict=True):
        assert (found - expected).abs().max() <= (0.03 if half else 1e-5) * expected.abs().max()
