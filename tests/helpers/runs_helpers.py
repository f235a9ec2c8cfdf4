"""Tiny data and configs, and ways to compare runs."""

import json
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from modelyard.engine.learner import Learner

COLOURS = {"blue": (40, 40, 220), "green": (40, 200, 40), "red": (220, 40, 40)}
FP32 = "runtime.precision=fp32"
TINY = [
    "task.model={name: test_resnet, pretrained: false}",
    "task.image_size=32",
    "runtime.threads=1",
]


def photos(folder, count, classes=COLOURS, seed=0):
    """Noisy images of one colour for each class, `count` in all."""
    rng, names = np.random.default_rng(seed), list(classes)
    for number in range(count):
        name = names[number % len(names)]
        pixels = rng.normal(COLOURS.get(name, 128), 30, (40, 48, 3)).clip(0, 255)
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number:03}.jpg")
    return folder


def pretrained(folder):
    """A tiny timm model in a folder, which counts as pretrained. Its own size is 32."""
    import timm

    torch.manual_seed(0)
    model = timm.create_model("test_resnet", pretrained_cfg_overlay={"input_size": (3, 32, 32)})
    timm.models.save_for_hf(model, folder, safe_serialization=True)
    return folder


def toy(kind="sequences", **sections):
    """Write a config for a toy task into the working directory."""
    config = {"train": {"steps": 6, "batch_size": 4, "log_every": 2}, "task": {"type": kind}}
    config |= {"runtime": {"threads": 1, "device": "cpu", "precision": "fp32"}}
    for name, value in sections.items():
        config[name] = config.get(name, {}) | value if isinstance(value, dict) else value
    path = Path(f"{kind}.yaml")
    path.write_text(json.dumps(config))
    return path


@contextmanager
def crashing(step, instead=None):
    """A run inside it fails just before this step, or calls `instead` there and goes on."""
    original = Learner.step

    def patched(learner, done, *rest):
        if done + 1 == step:
            instead() if instead else 1 / 0
        return original(learner, done, *rest)

    expected = nullcontext() if instead else pytest.raises(ZeroDivisionError)
    with mock.patch.object(Learner, "step", patched), expected:
        yield


def lines(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def series(run, key):
    return {line["step"]: line[key] for line in lines(run) if key in line}


def info(run):
    return json.loads(Path(run, "run.json").read_text())


def weights(run):
    return load_file(Path(run, "model.safetensors"))


def checkpoints(run):
    return sorted(int(path.name[5:]) for path in Path(run).glob("checkpoints/step-*"))


def assert_identical(run, other):
    assert lines(run) == lines(other)
    assert (
        Path(run, "model.safetensors").read_bytes() == Path(other, "model.safetensors").read_bytes()
    )


def assert_close(run, other, tolerance=1e-5):
    torch.testing.assert_close(weights(run), weights(other), atol=tolerance, rtol=tolerance)
    for ours, theirs in zip(lines(run), lines(other), strict=True):
        torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)
