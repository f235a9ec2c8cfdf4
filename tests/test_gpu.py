"""Each task on a CUDA device. These run with `pytest -m gpu` alone; see conftest.py."""

import json
import math
from pathlib import Path

import gan_helpers
import operator_helpers
import pytest
import shapes
import torch
import vlm_helpers
from runs_helpers import assert_close, assert_identical, info, lines, weights

import modelyard
from modelyard.engine.learner import Learner

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("here")]
DEVICE = "cuda"


def classify():
    data = shapes.routines(shapes.write(Path("data")))["colour"]["data"]
    return {"model": shapes.MODEL, "image_size": 32, "data": data}


def multitask():
    routines = shapes.routines(shapes.write(Path("data")))
    task = {"type": "multitask", "model": shapes.MODEL, "image_size": 32, "training": "joint"}
    return task | {"routines": routines}


def vlm():
    records = vlm_helpers.mixed("qwen3_vl")
    return vlm_helpers.config("qwen3_vl", records, records[:3])["task"]


def anonymize():
    return gan_helpers.tiny(gan_helpers.fdh(Path("data")))["task"]


def operator():
    return json.loads(operator_helpers.config().read_text())["task"]


TASKS = [classify, multitask, vlm, anonymize, operator]


@pytest.fixture(params=TASKS)
def train(request):
    """Trains four steps. Adam would magnify the rounding in which devices differ."""
    config = {
        "task": request.param(),
        "train": {"steps": 4, "batch_size": 4, "log_every": 1},
        "optimizer": {"type": "sgd", "lr": 1e-3},
        "evaluation": {"every": 4, "final": "last"},
        "checkpoint": {"every": 2},
        "runtime": {"device": DEVICE, "precision": "fp32", "threads": 1, "workers": 0},
    }
    return lambda out, *overrides: modelyard.train(config, out, overrides)


@pytest.fixture
def whole_fp32():
    """cuDNN otherwise rounds the inputs of fp32 convolutions to TensorFloat-32."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def first_losses(run):
    line = next(line for line in lines(run) if line["step"] == 1)
    return {key: value for key, value in line.items() if key.startswith("train/")}


@pytest.mark.usefixtures("whole_fp32")
def test_fp32_agrees_with_the_cpu(train):
    train("cpu", "runtime.device=cpu")
    train("run")
    assert info("run")["hardware"]["device"] == DEVICE
    assert_close("run", "cpu", 2e-3)


def test_bf16_is_used_and_stays_near_fp32(train):
    train("exact")
    scores = train("run", "runtime.precision=bf16", "runtime.workers=2")
    assert info("run")["hardware"]["precision"] == "bf16"
    assert first_losses("run") != first_losses("exact")
    assert first_losses("run") == pytest.approx(first_losses("exact"), rel=0.1, abs=0.05)
    assert all(math.isfinite(value) for each in scores.values() for value in each.values())
    assert all(tensor.isfinite().all() for tensor in weights("run").values())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_deterministic_run_resumes_bit_for_bit(train, precision, monkeypatch, caplog):
    options = ["runtime.deterministic=true", f"runtime.precision={precision}"]
    train("unbroken", *options)
    step = Learner.step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Learner, "step", lambda self, n, *rest: 1 / (3 - n) and step(self, n, *rest))
        train("run", *options)
    train("run", *options)
    assert "from step 2 of 4" in caplog.text
    assert_identical("run", "unbroken")


@pytest.mark.usefixtures("whole_fp32")
@pytest.mark.parametrize("train", [task for task in TASKS if task is not vlm], indirect=True)
def test_compiling_changes_only_the_rounding(train):
    """A vlm refuses to be compiled."""
    torch.compiler.reset()
    counts = torch._dynamo.utils.counters["stats"]
    before = counts["unique_graphs"]
    train("plain")
    train("run", "runtime.compile=true")
    assert counts["unique_graphs"] > before
    assert_close("run", "plain", 2e-3)
