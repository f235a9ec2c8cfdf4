"""The GAN's layers that take another way on a GPU."""

from functools import partial

import pytest
import torch

from modelyard.engine.device.hardware import without_tf32
from modelyard.tasks.inpaint.model.layers import downsample, smooth, upsample

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("layer", "size"),
    [
        *((partial(smooth, padding=n), size) for n in (1, 2) for size in [(6, 4), (5, 7)]),
        *((downsample, (6, 4)), (upsample, (3, 2))),
    ],
)
def test_a_filter_and_its_gradient_equal_the_cpus(layer, size):
    def run(device):
        torch.manual_seed(0)
        x = torch.randn(2, 8, *size).to(device, memory_format=torch.channels_last)
        y = layer(x.requires_grad_())
        return y.cpu(), torch.autograd.grad(y.square().sum(), x)[0].cpu()

    with without_tf32():
        torch.testing.assert_close(run("cuda"), run("cpu"))
