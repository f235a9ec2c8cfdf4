"""A quantised base with adapters, on a CUDA device or on the stand-in."""

import every_task
import pytest
from runs_helpers import assert_close
from vlm_helpers import tiny

import modelyard
from modelyard.engine.device.hardware import without_tf32

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("here")]


def test_an_8_bit_base_with_pissa_and_new_tokens_agrees_with_the_cpu():
    """4 bits need bitsandbytes' own CUDA library, which the stand-in cannot run."""
    config = every_task.config(lambda: every_task.vlm("llama"), runtime={"precision": "fp32"})
    model = {"name": tiny("llama"), "quantize": 8, "new_tokens": ["Add"]}
    config["task"] |= {"model": model, "lora": {"init": "pissa"}}
    with without_tf32():
        for device in ("cpu", "cuda"):
            modelyard.train(config, device, [f"runtime.device={device}"])
    assert_close("cuda", "cpu", 2e-3)
