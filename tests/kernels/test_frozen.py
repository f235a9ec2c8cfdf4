"""The faster frozen pass, against the model's own."""

import pytest
import timm
import torch

from modelyard.kernels import frozen
from modelyard.vision.trunk import frozen_in


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_vit", {}),
        ("test_vit", {"act_layer": "gelu_tanh", "qkv_bias": False}),
        ("test_convnext", {}),
        ("test_resnet", {}),
        ("swin_tiny_patch4_window7_224", {"img_size": 160, "embed_dim": 12, "window_size": 5}),
    ],
)
@torch.no_grad()
def test_features_equal_the_models_own_and_it_is_left_as_it_was(name, options, dtype):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=0, **options).eval()
    if not frozen.is_possible(model, dtype):
        pytest.skip("this CPU has no such kernels")
    for key, each in model.named_parameters():  # Layer scales start too small to show a fault.
        each.fill_(1) if "gamma" in key else each.add_(torch.randn_like(each) / 20)
    images, half = torch.randn(3, 3, 160, 160), dtype == torch.bfloat16
    expected = model(images)
    with frozen_in(model, dtype), torch.autocast("cpu", enabled=half):
        found = model(images)
        assert model(images.flip(0)).equal(found.flip(0))  # which the cache relies on
    assert (found - expected).norm() < (0.05 if half else 1e-5) * expected.norm()
    assert model(images).equal(expected)


@torch.no_grad()
def test_attention_with_many_scores_stays_fused(monkeypatch):
    model = timm.create_model("test_vit", num_classes=0).eval()
    if not frozen.is_possible(model, torch.float32):
        pytest.skip("this CPU has no such kernels")
    attention = model.blocks[0].attn
    monkeypatch.setattr(frozen, "_MAX_UNFUSED_SCORES", attention.num_heads * 101**2)
    with frozen.sped_up(model, unfused_attention=True):
        for count in (2, 1):
            model(torch.zeros(count, 3, 160, 160))
            assert attention.fused_attn == (count == 2)
    assert attention.fused_attn
