"""The networks against their published sizes, and against layers written the long way."""

import math

import pytest
import torch
from torch.nn import functional

from modelyard.errors import InputError
from modelyard.tasks.inpaint.model.conditioning import Conditioning
from modelyard.tasks.inpaint.model.discriminator import Discriminator
from modelyard.tasks.inpaint.model.discriminator_config import DiscriminatorConfig
from modelyard.tasks.inpaint.model.generator_config import GeneratorConfig
from modelyard.tasks.inpaint.model.layers import Dense, Residual
from modelyard.tasks.inpaint.model.pose import keypoint_maps
from modelyard.tasks.inpaint.model.unet import Generator

SIZE = (16, 8)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def generator(**options):
    return Generator(GeneratorConfig(width=3, min_size=4, z_size=6, w_size=5, **options), SIZE, 4)


def batch(count=2):
    return {
        "image": torch.randint(256, (count, 3, *SIZE), dtype=torch.uint8),
        "mask": torch.rand(count, 1, *SIZE) < 0.6,
        "E_mask": torch.rand(count, 1, *SIZE) < 0.5,
        "vertices": torch.randint(9, (count, 1, *SIZE), dtype=torch.int32),
        "keypoints": torch.rand(count, 17, 3),
    }


def test_the_full_size_networks_have_the_published_parameters_and_channels():
    with torch.device("meta"):
        g = Generator(GeneratorConfig(embedding=True), (288, 160), 16)
        d = Discriminator(DiscriminatorConfig(), (288, 160), 16)
    millions = [sum(p.numel() for p in each.parameters()) / 1e6 for each in (g, d)]
    assert [round(each, 1) for each in millions] == [43.1, 45.7]
    assert (g.stem.weight.shape[1], d.hidden.weight.shape[1]) == (21, 640 * 4 * 2)
    assert [len(block.second.weight) for block in g.encoder] == [128, 256, 512, 512, 512, 512]
    assert [len(block.second.weight) for block in g.decoder] == [512, 512, 512, 256, 128, 64]


def filtered(x, before, after):
    taps = torch.tensor([1, 3, 3, 1], dtype=x.dtype) / 8
    x = functional.pad(x, (before, after) * 2)
    flat = functional.conv2d(x.flatten(0, 1)[:, None], taps.outer(taps)[None, None])
    return flat.view(*x.shape[:2], *flat.shape[2:])


def long_way(layer, x, w, gain, active=True, down=False, up=False):
    """Insert zeros, filter, convolve and drop pixels, one at a time."""
    weight = layer.weight / math.sqrt(layer.weight[0].numel())
    half = weight.shape[2] // 2
    if w is not None:
        scale, shift = (w @ d.weight.T / math.sqrt(5) + d.bias for d in (layer.scale, layer.shift))
        x = x * scale[..., None, None] + shift[..., None, None]
    if up:
        sparse = torch.kron(x.contiguous(), x.new_tensor([[4, 0], [0, 0]]))
        x = functional.conv2d(filtered(sparse, 2 + half, 1 + half), weight.flip(2, 3))
    elif down:
        x = functional.conv2d(filtered(x, 1 + half, 1 + half), weight)[..., ::2, ::2]
    else:
        x = functional.conv2d(x, weight, padding=half)
    x = x if w is None else functional.instance_norm(x)
    if layer.bias is None:
        return (functional.leaky_relu(x, 0.2) * math.sqrt(2) if active else x) * gain
    x = functional.leaky_relu(x + layer.bias[:, None, None], 0.2) * math.sqrt(2)
    return x.clamp(-1.5, 1.5) * gain


@pytest.mark.parametrize("size", [(8, 6), (9, 5)])
@pytest.mark.parametrize(
    ("styled", "legacy", "down", "up"),
    [(0, 0, 0, 0), (0, 1, 1, 0), (0, 0, 1, 0), (1, 0, 0, 1), (1, 1, 0, 1), (1, 0, 0, 0)],
)
def test_blocks_and_their_two_derivatives_equal_the_long_way(size, styled, legacy, down, up):
    options = {"clamp": 1.5, "gain": 0.6, "active_skip": legacy, "down": down, "up": up}
    block = Residual(3, 4, w_size=5 * styled, **options).double()
    for parameter in block.parameters():
        parameter.data += torch.randn_like(parameter) / 2
    x = torch.randn(2, 3, *size).double().to(memory_format=torch.channels_last).requires_grad_()
    w = torch.randn(2, 5).double() if styled else None

    def expected():
        main = long_way(block.second, long_way(block.first, x, w, 1, down=down), w, 0.6, up=up)
        return main + long_way(block.skip, x, None, 0.6, legacy, down, up)

    def derivatives(output):
        (gradient,) = torch.autograd.grad(output.sin().sum(), x, create_graph=True)
        return output, gradient, torch.autograd.grad(gradient.square().sum(), [*block.parameters()])

    torch.testing.assert_close(derivatives(block(x, w)), derivatives(expected()))


def test_a_slow_dense_layer_starts_at_unit_scale_and_learns_at_its_rate():
    layer, x = Dense(400, 300, active=True, rate=0.01), torch.randn(50, 400)
    assert layer(x).square().mean().item() == pytest.approx(1, abs=0.1)
    assert layer.weight.std().item() == pytest.approx(100, rel=0.02)


@pytest.mark.parametrize(
    "options",
    [{}, {"mask_output": False}, {"embedding": True, "keypoints": (0, 5), "middle_blocks": 1}],
)
def test_hidden_pixels_cannot_change_the_output(options):
    g, crops, z, table = generator(**options), batch(), torch.randn(2, 6), torch.randn(9, 4)

    def painted(changed):
        image = torch.where(changed, 255 - crops["image"], crops["image"])
        return g(Conditioning.of(crops | {"image": image}, table), z)

    plain = painted(torch.tensor(False))
    assert torch.equal(painted(~crops["mask"]), plain)
    assert not torch.equal(painted(crops["mask"]) * ~crops["mask"], plain * ~crops["mask"])
    kept = torch.equal(plain * crops["mask"], (crops["image"] / 127.5 - 1) * crops["mask"])
    assert kept == g.config.mask_output


@pytest.mark.parametrize("key", ["vertices", "keypoints"])
def test_the_conditioning_reaches_the_output(key):
    g, crops, table = generator(embedding=True, keypoints=(3,)), batch(), torch.randn(9, 4)
    z, other = torch.randn(2, 6), crops | {key: crops[key].flip(0)}
    assert not torch.equal(g(Conditioning.of(crops, table), z), g(Conditioning.of(other, table), z))


def test_the_embedding_is_looked_up_where_the_surface_is_known():
    crops, table = batch(), torch.randn(9, 4)
    surface = Conditioning.of(crops, table).surface
    for row, column in [(0, 0), (3, 5), (15, 7), (8, 1)]:
        known, vertex = crops["E_mask"][1, 0, row, column], crops["vertices"][1, 0, row, column]
        assert surface[1, :, row, column].tolist() == [*(table[vertex] * known).tolist(), known]


def test_a_keypoint_marks_its_pixel_if_it_is_visible():
    points = torch.tensor([[[0.3, 0.5, 1], [1, 1, 1], [0.5, 0.5, 0]]])
    assert keypoint_maps(points, 16, 8).nonzero().tolist() == [[0, 0, 8, 2], [0, 1, 15, 7]]


def test_the_gradient_is_divided_by_the_share_of_the_hole_which_may_be_empty():
    crops, z = batch(), torch.randn(2, 6)
    crops["mask"][:] = True
    crops["mask"][0, :, :4] = False
    slopes = []
    for scaled in (True, False):
        torch.manual_seed(1)
        g = generator(scale_grad=scaled)
        g(Conditioning.of(crops), z).sum().backward()
        slopes.append(g.to_rgb.weight.grad)
    torch.testing.assert_close(slopes[0], 4 * slopes[1])


def test_the_discriminator_couples_the_samples_of_a_group_and_no_others():
    d = Discriminator(DiscriminatorConfig(width=3, group=2), SIZE, 0)
    inputs, (real, fake) = Conditioning.of(batch(4)), torch.randn(2, 4, 3, *SIZE)
    together, _ = d(inputs, real, fake)
    torch.testing.assert_close(together, torch.cat([d(inputs, real)[0], d(inputs, fake)[0]]))
    real[0] = 0
    assert (d(inputs, real, fake)[0] != together).tolist() == [[1, 1, 0, 0], [0] * 4]


def test_a_size_that_cannot_be_halved_is_refused():
    with pytest.raises(InputError, match="multiples of 8"):
        Generator(GeneratorConfig(), (72, 44), 0)
    with pytest.raises(InputError, match="leaves nothing"):
        Discriminator(DiscriminatorConfig(), (64, 8), 0)
