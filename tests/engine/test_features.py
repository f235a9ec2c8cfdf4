"""Frozen features are cached by sample, and a cached one equals a fresh one."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from runs_helpers import TINY, assert_identical, photos

import modelyard
from modelyard.data.cache import Cache
from modelyard.data.config import DataConfig
from modelyard.data.dataset import image_set
from modelyard.data.dataset.load import open_splits
from modelyard.data.threads import cores
from modelyard.engine.inference import Inference
from modelyard.vision.probe import keep_rows

pytestmark = pytest.mark.usefixtures("here")
PROBE = [*TINY, "task.tune=head", "task.data.val_fraction=0", "train.batch_size=8"]


@pytest.fixture
def encoded(monkeypatch):
    """The number of real samples in each batch that is encoded, and that batch's size."""
    batches, run = [], Inference.run

    def counting(self, *arguments):
        for chunk, loaded, result in run(self, *arguments):
            batches.append((len(chunk), len(loaded.batch["weight"])))
            yield chunk, loaded, result

    monkeypatch.setattr(Inference, "run", counting)
    return batches


@pytest.mark.parametrize("model", ["test_resnet", "test_vit"])
def test_only_new_pixels_are_encoded_and_equal_a_cold_run(model, encoded, auto):
    options = [*PROBE, f"task.model.name={model}", "runtime.threads=3"]
    modelyard.train(photos(Path("data"), 21), "first", options)
    assert encoded == [(8, 8), (8, 8), (5, 8)]
    encoded.clear()
    shutil.copy(photos(Path("more"), 1, seed=5) / "blue/000.jpg", "data/blue/0.jpg")
    Path("data/red/002.jpg").rename("data/green/relabelled.jpg")
    modelyard.train(Path("data").rename("moved"), "partly warm", options)
    assert encoded == [(1, 8)]
    Cache().clear()
    modelyard.train("moved", "cold", options)
    assert sum(real for real, _ in encoded) == 1 + 22
    assert_identical("partly warm", "cold")


def test_a_cache_too_small_for_the_pixels_keeps_the_scans_verdicts(monkeypatch):
    monkeypatch.setenv("MODELYARD_CACHE_GB", "0.00005")  # six of the 60 images
    monkeypatch.setattr("modelyard.data.threads._MAX_THREADS", 1)  # Two may take the last room.
    config = DataConfig(train=str(photos(Path("data"), 60)))
    open_splits(config, 40)
    kept = Cache().usage()["images"]["entries"]
    assert kept == 6
    Cache().put("anything newer", bytes(30_000))
    monkeypatch.delattr(image_set, "decode")
    assert len(open_splits(config, 40).sets["train"]) == 48


EARLY = """
import sys, time
from modelyard import console, load_config
from modelyard.data.cache import Cache

console.owns_process, config = True, load_config("data", sys.argv[1:])
with config.task._head_start(config):
    while Cache().usage()["images"]["entries"] < 66:
        time.sleep(0.02)
"""


@pytest.mark.skipif(sys.platform != "linux" or cores() < 2, reason="needs fork and a spare core")
def test_images_decoded_during_the_imports_are_those_that_the_run_needs(monkeypatch):
    photos(Path("data/train"), 60)
    photos(Path("data/val"), 6, seed=1)
    Path("data/train/red/broken.jpg").write_text("no image")
    timm.models.save_for_hf(timm.create_model("test_vit"), "model", safe_serialization=True)
    options = ["task.model=./model", "task.image_size=32", "task.data.on_error=skip"]
    subprocess.run([sys.executable, "-c", EARLY, *options], check=True, timeout=60)
    decoded, decode = [], image_set.decode
    monkeypatch.setattr(image_set, "decode", lambda *a: decoded.append(str(a[1])) or decode(*a))
    modelyard.train("data", "run", options)
    assert [Path(each).name for each in decoded] == ["broken.jpg"]


def test_rows_are_dropped_in_place():
    matrix, keep = torch.randn(3000, 2), torch.rand(3000) < 0.7
    expected = matrix[keep]
    assert (kept := keep_rows(matrix, keep)).equal(expected)
    assert kept.data_ptr() == matrix.data_ptr()


GROWTH = """
import torch, types
from modelyard.engine.device import memory
from modelyard.tasks.image.multitask.segmentation_head import predicted_classes
from modelyard.vision import probe

def growth(work):
    before = memory.start_afresh(torch.device("cpu"))
    work()
    return memory.peak(torch.device("cpu")) - before

def solve(rows):
    features, counted = torch.randn(rows, 512), (torch.arange(rows) > 0).float()
    bench = types.SimpleNamespace(device=features.device, arithmetic="", on_main=lambda f: f(int))
    labels = (features[:, 0] > 0).long()
    return growth(lambda: probe.solve(bench, features, labels, counted, torch.ones(2), 1e4))

solve(100)
print(solve(50_000) / (50_000 * 512 * 4))
print(growth(lambda: predicted_classes(torch.randn(3, 32, 32), (6000, 6000), 2)) / 6000**2)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_the_probe_and_a_large_mask_take_little_memory():
    printed = subprocess.check_output([sys.executable, "-c", GROWTH], text=True)
    beyond_the_features, bytes_a_pixel = map(float, printed.split())
    assert beyond_the_features < 0.5
    assert bytes_a_pixel < 8
