import copy

import pytest
import torch
from torch import nn

from modelyard.engine import convolution


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("shape", [(1, 64, 7, 7), (3, 64, 8, 13)])
def test_first_and_second_derivatives_equal_torchs(shape, layout):
    torch.manual_seed(0)
    layers = [nn.Conv2d(a, b, 3, padding=1, bias=False) for a, b in ((64, 70), (70, 64))]
    plain = nn.Sequential(layers[0], nn.Tanh(), layers[1]).double().to(memory_format=layout)
    fast = copy.deepcopy(plain)
    convolution.speed_up(fast)
    x = torch.randn(shape).double().contiguous(memory_format=layout)
    assert fast(x).grad_fn.name() != plain(x).grad_fn.name()

    def derivatives(model):
        first = torch.autograd.grad(model(x).square().sum(), [*model.parameters()])
        leaf = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(leaf).square().sum(), leaf, create_graph=True)
        return first, slope, torch.autograd.grad(slope.square().sum(), [*model.parameters()])

    torch.testing.assert_close(derivatives(fast), derivatives(plain))
