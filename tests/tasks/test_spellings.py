"""The same idea has the same key in every task, and is saved under the task's own."""

import pytest

import modelyard
from modelyard import api
from modelyard.errors import InputError

VLM = {"task": {"type": "vlm", "data": "a.jsonl"}}
GAN = {"task": {"type": "anonymize", "data": "crops"}}
COMPOSE = {"job": "compose", "tree": "f(a)", "operators": {"f": "run"}}


def read(config, overrides):
    return api.open_config([config], overrides.split(), None)[0]


@pytest.mark.parametrize(
    ("config", "common", "own"),
    [
        (VLM, "task.tune=lora:16 task.lora.alpha=4", "task.lora.rank=16 task.lora.alpha=4"),
        (VLM, "task.tune=full", "task.lora=null"),
        (VLM, "task.tune=last:2", "task.lora=null task.freeze.train_layers=2"),
        (VLM, "task.tune=first:2", "task.lora=null task.freeze.train_layers=-2"),
        (GAN, "task.augment.hflip=0", "task.data.hflip=0"),
        (GAN, "task.image_size=64", "task.image_size=[64,64]"),
        ({"job": "anonymize"}, "to=out", "output=out"),
        (COMPOSE, "seed=3", "seeds=[3]"),
    ],
)
def test_both_spellings_are_saved_alike(config, common, own):
    ours, theirs = read(config, common), read(config, own)
    assert ours.model_dump() == theirs.model_dump() != read(config, "").model_dump()
    section = getattr(ours, "task", ours)
    assert section.replace() == section


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        (VLM, "task.tune=lora:16 task.lora=8"),
        (VLM, "task.tune=lora:16 task.lora=null"),
        (VLM, "task.tune=full task.lora=8"),
        (GAN, "task.augment.hflip=0 task.data.hflip=1"),
    ],
)
def test_spellings_that_disagree_are_refused(config, keys):
    with pytest.raises(InputError, match="say different things"):
        modelyard.load_config(config, keys.split())


@pytest.mark.parametrize(
    ("config", "written", "common", "own"),
    [
        (VLM, {"lora": {"rank": 4, "alpha": 2}}, "task.tune=full", "task.lora=null"),
        (VLM, {"lora": {"rank": 4, "alpha": 2}}, "task.tune=lora:16", "task.lora.rank=16"),
        (VLM, {"lora": None}, "task.tune=lora:16", "task.lora.rank=16"),
        (GAN, {"data": {"train": "c", "hflip": 1}}, "task.augment=null", "task.data.hflip=0"),
    ],
)
def test_an_override_beats_the_files_other_spelling(config, written, common, own):
    config = {"task": config["task"] | written}
    assert read(config, common).model_dump() == read(config, own).model_dump()
