"""A packed Qwen3.5 gives each record what plain transformers gives it alone."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
from qwen3_5_helpers import built, mixed, tiny
from torch.nn import functional
from transformers.models.qwen3_5 import modeling_qwen3_5 as reference
from vlm_helpers import losses, stock, stock_answer, stock_losses

from modelyard.tasks.vlm.runners import delta_net
from modelyard.tasks.vlm.runners.attention import PackedLayout
from modelyard.tasks.vlm.runners.generation import Decoding
from modelyard.tasks.vlm.runners.packed import PackedRunner

pytestmark = pytest.mark.usefixtures("here")

LORA = {"lora": {"rank": 2, "init": False}}
FULL = {"lora": None, "freeze": {"vision": False, "projector": False}}
PACKED = {"packing": "isolated", "max_length": 1234, "pad_to_multiple_of": 8}


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3_5", FULL | PACKED),
        ("qwen3_5_moe", LORA),
        ("qwen3_5_text", LORA | PACKED),
        ("qwen3_5_moe_text", {"lora": None}),
    ],
)
def test_loss_and_gradients(kind, settings):
    records = mixed(kind)
    vlm = built(kind, records, **settings)
    assert isinstance(vlm.vlm_model.runner, PackedRunner)
    total, _ = losses(vlm)["loss"]
    total.backward()
    model, processor = stock(tiny(kind))
    if adapter := vlm.vlm_model.adapter:
        peft.inject_adapter_in_model(peft.LoraConfig(**adapter), model)
        model.load_state_dict(vlm.model.state_dict())
    expected = sum(stock_losses(model, processor, records)[0])
    expected.backward()
    torch.testing.assert_close(total, expected, atol=0, rtol=1e-5)
    torch.testing.assert_close(gradients(vlm.model), gradients(model), atol=5e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe_text"])
@torch.no_grad()
def test_answers(kind):
    records = mixed(kind)
    vlm = built(kind, records, lora=None, pad_to_multiple_of=8)
    vlm.model.eval()
    loaded, prompts = {}, []
    for record in vlm.corpora["train"].records:
        prompts += vlm.encoder.encode(record, prompt=True).examples
        vlm.media_loader.load(prompts[-1], record, loaded)
    model, processor = stock(tiny(kind))
    expected = [stock_answer(model, processor, record) for record in records]
    assert vlm.vlm_model.answer(prompts, loaded, [Decoding(5)] * len(prompts)) == expected
    assert len(set(expected)) > 1


def test_bf16_stays_near_fp32():
    vlm = built("qwen3_5_text", mixed("qwen3_5_text"), **LORA)
    trained, found = [p for p in vlm.model.parameters() if p.requires_grad], []
    for enabled in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled):
            total, _ = losses(vlm)["loss"]
        found.append(torch.cat([each.flatten() for each in torch.autograd.grad(total, trained)]))
    assert functional.cosine_similarity(*found, dim=0) > 0.99


def _varlen_rule(q, k, v, g, beta, cu_seqlens, **options):
    parts = (each.split(cu_seqlens.diff().tolist(), 1) for each in (q, k, v, g, beta))
    rule = reference.torch_recurrent_gated_delta_rule
    found = [rule(*each, **options) for each in zip(*parts, strict=True)]
    return torch.cat([output for output, _ in found], 1), torch.cat([state for _, state in found])


def _varlen_convolution(x, weight, seq_idx, activation):
    assert seq_idx.dtype == torch.int32 and x.stride(1) == 1
    parts = x.split(seq_idx[0].bincount().tolist(), 2)
    return torch.cat([reference.causal_conv1d_fn(p, weight, None, activation) for p in parts], 2)


@pytest.mark.parametrize("packages", [["fla"], ["fla", "causal_conv1d"]])
def test_the_cuda_kernels_get_the_boundaries(packages, monkeypatch):
    """Against stand-ins that run transformers' token-by-token rule on each sequence."""
    torch.manual_seed(0)
    keys = [np.arange(64), np.array([99]), np.r_[np.arange(20), 100 + np.arange(130)], np.arange(2)]
    layout = PackedLayout(keys, torch.device("cpu"), multiple=8)
    count = len(layout.tokens)
    gates = -torch.rand(count, 4) / 20, torch.rand(count, 4)
    inputs = delta_net.DeltaInputs(torch.randn(count, 56), *gates, torch.randn(56, 4), 8, 6)
    ours = layout.chunks.run(inputs, final=True)

    functions = {"chunk_gated_delta_rule": _varlen_rule, "causal_conv1d_fn": _varlen_convolution}
    for name in (*packages, "fla.ops.gated_delta_rule"):
        module = SimpleNamespace(__spec__=ModuleSpec(name, None), **functions)
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(delta_net, "takes_fla", lambda _: True)
    torch.testing.assert_close(layout.chunks.run(inputs, final=True), ours, atol=1e-5, rtol=1e-4)
