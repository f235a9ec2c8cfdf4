"""The same files, weights and batches give Model Garden's numbers.

benchmarks/garden.py runs tf-models-official, and writes the expected values and the checkpoints'
index files. Their data files are too large to keep, and are made again here from seeds.
"""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import garden_cases as cases
import numpy as np
import pytest
import torch
from garden_helpers import EXPECTED, checkpoint, errors, experiment, run_network, tensors_of
from torch import nn

import modelyard
from modelyard.config.interval import Pace
from modelyard.errors import InputError
from modelyard.optim.optimizer import Optimizer
from modelyard.optim.schedule import Schedule
from modelyard.runs.weights import read_weights
from modelyard.tasks.image.multitask.sampler import RoutineSampler
from modelyard.vision.backbones.tf_checkpoint import TfCheckpoint
from modelyard.vision.transforms import EvalTransform

pytestmark = pytest.mark.usefixtures("here")
VALUES = json.loads((EXPECTED / "values.json").read_text())


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name == "vgg16")) for name in cases.NETWORKS],
)
def test_three_steps_from_a_checkpoint_equal_gardens(name):
    found = errors(run_network(name, checkpoint(name)), VALUES[name])
    assert max(found.values()) < 1e-3, found


@pytest.mark.parametrize(
    ("recipe", "expected"), [*zip(cases.RECIPES, VALUES["recipes"], strict=True)]
)
def test_optimisers_and_schedules_equal_gardens(recipe, expected):
    config = experiment(train_steps=cases.UPDATES, optimizer_config=recipe)
    weights = {
        f"dense.{name.replace('kernel', 'weight')}": nn.Parameter(
            torch.tensor(cases.seeded(name, shape).T)
        )
        for name, shape in cases.SHAPES.items()
    }
    optimizer = Optimizer(config.optimizer, weights, scale_loss=False)
    schedule = Schedule(config.schedule, cases.UPDATES, Pace(1, 100))
    for step in range(cases.UPDATES):
        for (name, shape), weight in zip(cases.SHAPES.items(), weights.values(), strict=True):
            weight.grad = torch.tensor(cases.seeded(f"{name} {step}", shape).T)
        optimizer.step(schedule(step))
    found = np.concatenate([each.detach().numpy().T.ravel() for each in weights.values()])
    assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("choice", "expected"), [*zip(cases.SAMPLERS, VALUES["samplers"], strict=True)]
)
def test_task_samplers_give_gardens_chances(choice, expected):
    task = experiment(task_sampler=choice).task
    weights = {name: routine.weight for name, routine in task.routines.items()}
    sampler = RoutineSampler(task.sampler, weights, {}, seed=0, steps=40)
    found = [sampler.chances(step) for step in cases.SAMPLED_STEPS]
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(("shape", "expected"), [*zip(cases.CROPS, VALUES["crops"], strict=True)])
def test_evaluation_crops_are_gardens_rounded_to_whole_levels(shape, expected):
    pixels, size = cases.picture("crop", *shape[:2]), shape[2]
    for geometry, keep in (("garden", size / (size + 32)), ("garden_vision", 0.875)):
        crop = EvalTransform(size, keep, geometry)(pixels)[1]["image"]
        np.testing.assert_allclose(crop.numpy().ravel()[::97], expected[geometry], atol=0.506)


@pytest.mark.parametrize(
    "given", ["tf/model.ckpt", "tf/model.ckpt.index", "tf/model.ckpt.data-00000-of-00001", "tf"]
)
def test_a_checkpoint_is_found_by_any_of_its_names(given):
    Path("tf").mkdir()
    for name in ("model.ckpt", "older"):
        shutil.copy(EXPECTED / "vgg16.index", f"tf/{name}.index")
    with pytest.raises(InputError, match="holds several checkpoints"):
        TfCheckpoint.find(Path("tf"))
    Path("tf/checkpoint").write_bytes(b'model_checkpoint_path: "/elsewhere/model.ckpt"\r\n')
    assert TfCheckpoint.find(Path(given)).index == Path("tf/model.ckpt.index")


def test_a_checkpoint_of_another_network_or_a_damaged_one_is_refused():
    prefix = checkpoint("stock-resnet18")
    data = Path(f"{prefix}.data-00000-of-00001")

    def refused(message, name="garden/resnet18", **options):
        model = {"name": name, "pretrained": False, "options": options}
        task = {"data": {"train": "synthetic", "num_classes": 2}, "model": model, "image_size": 32}
        with pytest.raises(InputError, match=message):
            modelyard.train({"task": task, "init_from": prefix, "train": {"steps": 1}}, "run")

    refused("add: task.model.options.variant=vision")
    refused("another network than garden/resnet10", "garden/resnet10", variant="vision")
    refused("must be one of Model Garden's networks", "test_resnet")
    data.write_bytes(data.read_bytes()[:1000])
    refused("is cut short or corrupt", variant="vision")
    data.unlink()
    refused("needs all its files", variant="vision")


def test_no_damage_to_an_index_goes_unnoticed():
    whole, path = (EXPECTED / "stock-resnet18.index").read_bytes(), Path("a.index")
    path.write_bytes(whole)
    entries, rng = TfCheckpoint(path).entries, np.random.default_rng(0)
    for place in [*rng.integers(0, len(whole), 20), *range(len(whole) - 48, len(whole) - 40)]:
        for data in (whole[:place], whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]):
            path.write_bytes(data)
            with suppress(InputError):
                assert TfCheckpoint(path).entries == entries


def test_a_checkpoint_becomes_a_run_as_it_is():
    model = {"name": "garden/resnet18", "pretrained": False, "options": {"variant": "vision"}}
    data = {
        "train": "synthetic",
        "num_classes": cases.CLASSES,
        "train_count": 60,
        "val_fraction": 0,
    }
    task = {"data": data, "model": model, "image_size": 32, "solve_head": False, "calibrate": False}
    prefix = checkpoint("stock-resnet18")
    modelyard.train({"task": task, "init_from": prefix, "train": {"steps": 0}}, "run")
    kept = read_weights(Path("run"))
    for name, tensor in tensors_of(prefix, kept.card).items():
        assert torch.equal(kept.tensors[name], tensor), name
