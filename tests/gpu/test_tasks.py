"""Each task on a CUDA device, or on the stand-in. These run with `pytest -m gpu` alone."""

import json
import math
from pathlib import Path

import every_task
import numpy as np
import pytest
import standin_cuda
import torch
from children import KEY
from every_task import TASKS, classify, multitask, operator, private, vlm
from PIL import Image
from runs_helpers import assert_close, assert_identical, crashing, info, lines, weights

import modelyard
from modelyard.engine.device.hardware import without_tf32

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("here")]


@pytest.fixture(params=TASKS)
def task(request):
    return request.param


@pytest.fixture
def train(task, monkeypatch):
    monkeypatch.setattr("secrets.token_bytes", lambda count: KEY[:count])
    config = every_task.config(task, runtime={"device": "cuda", "precision": "fp32"})
    return lambda *overrides, out="run": modelyard.train(config, out, overrides)


def first_losses(run):
    line = next(line for line in lines(run) if line["step"] == 1)
    return {key: value for key, value in line.items() if key.startswith("train/")}


def numbers(result):
    """All of a prediction's, in order."""
    if isinstance(result, dict):
        if "files" in result:
            return (np.array(Image.open(result["files"][0])).ravel() / 255).tolist()
        return numbers(list(result.values()))
    if isinstance(result, list | torch.Tensor):
        return [
            n
            for each in (result.tolist() if torch.is_tensor(result) else result)
            for n in numbers(each)
        ]
    return [result] if isinstance(result, float) else []


def test_fp32_agrees_with_the_cpu_and_half_precision_stays_near(task, train):
    train("runtime.device=cpu", out="cpu")
    with without_tf32():
        train(out="fp32")
    assert info("fp32")["hardware"]["device"] == "cuda"
    assert_close("fp32", "cpu", 2e-3)
    there, here = (every_task.predict(task, "fp32", device=each) for each in ("cuda", "cpu"))
    assert numbers(there) == pytest.approx(numbers(here), abs=5e-3)
    assert there == here if task is vlm else numbers(there)

    train("runtime.precision=bf16", "runtime.workers=2", out="bf16")
    assert any(not weights("bf16")[name].equal(each) for name, each in weights("fp32").items())
    if task is not private:  # which logs no training loss
        assert first_losses("bf16") != first_losses("fp32")
    assert first_losses("bf16") == pytest.approx(first_losses("fp32"), rel=0.1, abs=0.05)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_train_resume_evaluate_predict_and_export(task, train, precision, monkeypatch, caplog):
    options = ["runtime.deterministic=true", f"runtime.precision={precision}"]
    if (task, precision) == (private, "fp16"):
        with pytest.raises(modelyard.InputError, match=r"Leave out runtime\.precision fp16"):
            train(*options)
        # On a card without bf16, `auto` gives a private run fp32.
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
        options[1], precision = "runtime.precision=auto", "fp32"
    train(*options, out="unbroken")
    with crashing(3):
        train(*options)
    scores = train(*options)
    assert "from step 2 of 4" in caplog.text
    assert info("run")["hardware"]["precision"] == precision
    assert_identical("run", "unbroken")
    assert all(math.isfinite(value) for each in scores.values() for value in each.values())
    assert all(tensor.isfinite().all() for tensor in weights("run").values())

    torch.testing.assert_close(modelyard.evaluate("run"), scores, atol=1e-4, rtol=0)
    answer = every_task.predict(task, "run")
    found = numbers(answer)
    modelyard.export("run", "export")
    exported = every_task.predict(task, "export")
    assert numbers(exported) == pytest.approx(found, abs=1e-4)
    assert task is not vlm or exported == answer


@pytest.mark.parametrize(
    "task", [classify, *(pytest.param(t, marks=pytest.mark.slow) for t in (multitask, operator))]
)
def test_compiling_changes_only_the_rounding(task, train):
    if standin_cuda.installed():
        pytest.skip("the stand-in has no compiler")
    torch.compiler.reset()
    counts = torch._dynamo.utils.counters["stats"]
    before = counts["unique_graphs"]
    with without_tf32(), torch._dynamo.config.patch(error_on_recompile=task is classify):
        train(out="plain")
        train("runtime.compile=true")
    assert counts["unique_graphs"] > before
    assert_close("run", "plain", 2e-3)


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_a_resized_position_embedding_trains_deterministically(library):
    Path("dinov2").mkdir()
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 56}
    Path("dinov2/config.json").write_text(json.dumps({"model_type": "dinov2", **sizes}))
    model = {
        "timm": {"name": "facebook/dinov2-small", "options": {"depth": 1, "embed_dim": 12}},
        "transformers": {"name": str(Path("dinov2").resolve())},
    }[library]
    config = every_task.config(classify, runtime={"deterministic": True, "precision": "fp32"})
    config["task"] |= {"model": model | {"pretrained": False}, "image_size": 56}
    config["task"]["augment"] = {"start_size": 28}
    for device in ("cpu", "cuda"):
        with without_tf32():
            modelyard.train(config, device, [f"runtime.device={device}"])
    torch.testing.assert_close(weights("cuda"), weights("cpu"))


def test_an_export_for_transformers_predicts_without_tf32():
    Path("resnet").mkdir()
    sizes = {"hidden_sizes": [64, 64], "depths": [1, 1]}
    Path("resnet/config.json").write_text(json.dumps({"model_type": "resnet", **sizes}))
    config = every_task.config(classify, optimizer={"lr": 0.1})
    config["task"]["model"] = {"name": str(Path("resnet").resolve()), "pretrained": False}
    modelyard.train(config, "run")
    modelyard.export("run", "export", "hf")
    there, here = (every_task.predict(classify, "export", device=each) for each in ("cuda", "cpu"))
    assert numbers(there) == pytest.approx(numbers(here), rel=1e-5)


@pytest.mark.parametrize("task", [classify])
def test_distilling_agrees_with_the_cpu(train):
    train("runtime.device=cpu", "task.image_size=40", out="teacher")
    keys = ["task.teacher={run: teacher, unlabelled: data/train}", "task.augment.cutmix=1"]
    keys += ["task.class_weights={red: 2}"]
    train(*keys, "runtime.device=cpu", out="cpu")
    with without_tf32():
        train(*keys, out="fp32")
    assert_close("fp32", "cpu", 2e-3)
    train(*keys, "runtime.precision=bf16", out="bf16")
    assert first_losses("bf16") == pytest.approx(first_losses("fp32"), rel=0.2)
