"""Kernels that only a GPU has move a vlm's weights as the CPU's do in fp32."""

import sys
from importlib.util import find_spec

import pytest
import qwen3_5_helpers as qwen
import standin_cuda
import torch
import vlm_helpers
from runs_helpers import series, weights
from torch.nn.attention import varlen
from torch.nn.functional import cosine_similarity

import modelyard

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("here")]
HEADS = {"head_dim": 16, "hidden_size": 64, "intermediate_size": 64}


def needs(package):
    if standin_cuda.installed():
        pytest.skip(f"the stand-in cannot run {package}")
    if not find_spec(package):
        pytest.skip(f"{package} is not installed")


def calls_of(owner, name, monkeypatch):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(1) or function(*a, **k))
    return calls


def assert_steps_as_the_cpu(model, *overrides, cosine=0.99, **task):
    """One step of SGD. The records share a prefix, and their row ends in padding."""
    records = vlm_helpers.mixed("llama") * 2
    task |= {"model": model, "pad_to_multiple_of": 64, "answers": None}
    sections = {"train": {"steps": 1, "batch_size": 4}, "optimizer": {"type": "sgd", "lr": 0.05}}
    config = vlm_helpers.config("llama", records, None, task, **sections)
    modelyard.train(config, "start", ["optimizer.lr=1e-30"])
    modelyard.train(config, "cpu")
    modelyard.train(config, "cuda", ["runtime.device=cuda", "runtime.precision=bf16", *overrides])
    start = weights("start")
    ours, exact = (
        torch.cat([(weights(run)[name] - each).flatten() for name, each in start.items()])
        for run in ("cuda", "cpu")
    )
    assert series("cuda", "train/loss") == pytest.approx(series("cpu", "train/loss"), rel=0.01)
    assert cosine_similarity(ours, exact, 0) > cosine
    assert ours.norm().item() == pytest.approx(exact.norm().item(), rel=0.05)


@pytest.mark.parametrize("lora", [{"rank": 4}, None], ids=["lora", "full"])
def test_one_attention_call_for_the_whole_row(lora, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    calls = calls_of(varlen, "varlen_attn", monkeypatch)
    assert_steps_as_the_cpu(vlm_helpers.tiny("llama", **HEADS), lora=lora)
    assert calls


@pytest.mark.slow  # Triton compiles and tunes for over a minute.
def test_flash_linear_attention(monkeypatch):
    needs("fla")
    from fla.ops import gated_delta_rule

    calls = calls_of(gated_delta_rule, "chunk_gated_delta_rule", monkeypatch)
    model = qwen.tiny("qwen3_5_text", linear_key_head_dim=64, linear_value_head_dim=64)
    assert_steps_as_the_cpu(model, lora={"rank": 4})
    assert calls


def test_a_4_bit_base():
    needs("bitsandbytes")
    model = {"name": vlm_helpers.tiny("llama", **HEADS), "quantize": 4}
    assert_steps_as_the_cpu(model, cosine=0.98, lora={"rank": 4})
