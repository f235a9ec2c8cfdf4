"""A Qwen3.5 on a GPU, with its activations in host memory."""

import pytest
import qwen3_5_helpers as qwen
import standin_cuda
import torch
from runs_helpers import assert_close

import modelyard
from modelyard.engine.device.hardware import without_tf32

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("here")]


def test_an_offloaded_run_agrees_with_the_cpu(monkeypatch):
    if standin_cuda.installed():  # which cannot allocate pinned memory
        save = torch.autograd.graph.save_on_cpu
        monkeypatch.setattr(torch.autograd.graph, "save_on_cpu", lambda pin_memory: save())
    records = qwen.mixed("qwen3_5_text")
    sections = {"train": {"steps": 1, "batch_size": 3}, "optimizer": {"type": "sgd", "lr": 0.05}}
    config = qwen.config("qwen3_5_text", records, records[:2], {"lora": None}, **sections)
    modelyard.train(config, "cpu")
    overrides = ["runtime.device=cuda", "runtime.parallel.offload_activations=true"]
    with without_tf32():
        modelyard.train(config, "cuda", overrides)
    assert_close("cuda", "cpu", 2e-3)
