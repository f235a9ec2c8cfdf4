"""`train.time`. The planner is given its costs, so that no test depends on a machine's speed."""

import json
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
from runs_helpers import FP32, assert_identical, crashing, info, photos, pretrained

import modelyard
from modelyard.engine import time_budget
from modelyard.engine.trainer import Trainer
from modelyard.errors import InputError, Stopped
from modelyard.runs.folder import RunFolder
from modelyard.runs.trials import Trial, Trials
from modelyard.tasks.image.classify import trials

HEAD, BASE = {"task.tune": "head"}, {"task.model": "facebook/dinov2-base"}
TUNED = {"task.tune": "full", "train.epochs": 2}
RECIPES = [HEAD, HEAD | {"task.image_size": 48}, TUNED]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("time")
    for seed, (split, count) in enumerate({"train": 30, "val": 9, "test": 6}.items()):
        photos(folder / "data" / split, count, seed=seed)
    pretrained(folder / "model")
    return folder


def train(home, out, *overrides, recipes=RECIPES, data="data"):
    def scripted(config, done, left):
        return next(iter(recipes[len(done.trials) :]), None)

    overrides = [f"task.model={home / 'model'}", FP32, "train.time=1h", *overrides]
    with mock.patch.object(trials, "next_trial", scripted):
        return modelyard.train(home / data, out, overrides)


def record(run):
    return json.loads(Path(run, "trials.json").read_text())["trials"]


@pytest.fixture(scope="module")
def whole(home):
    train(home, home / "whole")
    return home / "whole"


def test_the_best_trial_is_the_run_and_its_config_repeats_it_without_a_clock(whole, here):
    scores = [(each["scores"]["accuracy"], -each["scores"]["loss"]) for each in record(whole)]
    results = info(whole)["results"]
    assert len(scores) == 3 and (results["val"]["accuracy"], -results["val"]["loss"]) == max(scores)
    assert not list(whole.glob("trial-*")) and RunFolder(whole).settings()["train.time"] is None
    assert modelyard.train(whole / "config.yaml", "again") == results
    assert_identical("again", whole)


def test_only_the_winner_sees_the_test_set_and_more_time_goes_on(home, here, caplog):
    scores = train(home, "run", recipes=RECIPES[:2])
    assert caplog.text.count("test (6 samples)") == 1
    assert train(home, "run") == scores and len(record("run")) == 2
    train(home, "run", "train.time=2h")
    assert len(record("run")) == 3


def test_a_stopped_search_has_a_model_and_replays_its_decisions(home, whole, here):
    with pytest.raises(Stopped), crashing(2, lambda: os.kill(os.getpid(), signal.SIGTERM)):
        train(home, "run")
    assert modelyard.load("run").predict(home / "data/val/red")[0]["label"] == "red"
    train(home, "run", recipes=[])
    assert [each["settings"] for each in record("run")] == RECIPES
    assert_identical("run", whole)


@pytest.mark.parametrize("moved", [0, 3])
def test_a_crash_while_the_winner_is_moved_loses_nothing(home, whole, here, moved):
    rename, calls = Path.rename, iter(range(99))

    def failing(path, target):
        if target.parent.name == "run" and next(calls) == moved:
            raise ZeroDivisionError
        return rename(path, target)

    with mock.patch.object(Path, "rename", failing), pytest.raises(ZeroDivisionError):
        train(home, "run")
    train(home, "run")
    assert_identical("run", whole)


def test_a_trial_that_is_late_or_fails_is_dropped(home, here, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(time_budget._Search, "_left", lambda _: -1)
        train(home, "run", recipes=[HEAD, TUNED])
    train(home, "run", "train.time=2h", recipes=[HEAD, TUNED, TUNED | {"task.tune": "last:99"}])
    assert [each["status"] for each in record("run")] == ["best so far", "out of time", "failed"]
    assert info("run")["last_step"] == 0 and "test" in info("run")["results"]


def test_another_config_or_other_data_is_refused(home, whole, here):
    with pytest.raises(InputError, match="seed: None -> 1"):
        train(home, whole, "seed=1")
    shutil.copytree(home / "data", "data")
    shutil.copytree(whole, "run")
    photos(here / "data/train", 33, seed=9)
    for more in ([], ["train.time=2h"]):
        with pytest.raises(InputError, match="other data"):
            train(home, "run", *more, recipes=[*RECIPES, HEAD], data=here / "data")
    assert len(record("run")) == 3


def test_runs_with_and_without_a_time_do_not_take_each_others_folder(home, here):
    plain = [f"task.model={home / 'model'}"]
    modelyard.train(home / "data", "plain", plain)
    with pytest.raises(InputError, match="a run without"):
        train(home, "plain")
    with pytest.raises(ZeroDivisionError), mock.patch.object(Trainer, "_finish", lambda *_: 1 / 0):
        train(home, "timed")
    with pytest.raises(InputError, match="an unfinished run"):
        modelyard.train(home / "data", "timed", plain)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.time=10"], "with its unit"),
        (["train.epochs=2"], "Leave out epochs"),
        (["privacy=1"], "privacy budget"),
        (["task.type=regress"], "for the task classify"),
        (["task.data.val_fraction=0"], "validation data"),
    ],
)
def test_what_cannot_be_timed_is_refused_and_leaves_nothing(home, here, overrides, message):
    with pytest.raises(InputError, match=message):
        train(home, "run", *overrides, data="data/train")
    assert not (here / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "done", "left", "expected"),
    [
        ([], [], 15, None),
        ([], [], 30, HEAD | {"task.image_size": 224}),
        ([], [], 90, HEAD | BASE),
        ([], [(HEAD | BASE, "best so far")], 90, HEAD | BASE | {"task.image_size": 224}),
        ([], [(HEAD | BASE, "no better")], 90, HEAD | {"task.image_size": 224}),
        (["task.model=resnet18"], [], 900, HEAD | {"task.image_size": 224}),
        (["task.model=resnet18", "task.image_size=168"], [], 100, TUNED | {"task.image_size": 168}),
        (["task.model=resnet18", "task.image_size=168", "task.tune=head"], [], 900, None),
        (["optimizer.lr=0.1"], [], 100, TUNED | {"task.image_size": 168}),
        ([], [(TUNED, "no better")], 900, None),
    ],
)
def test_the_planner_takes_what_fits_and_keeps_what_the_user_set(
    monkeypatch, overrides, done, left, expected
):
    monkeypatch.setattr(trials, "_can_be_had", lambda _: True)
    costs = {"train": 8, "validation": 1, "final validation": 2}
    tried = [Trial(*each) for each in [(HEAD, "best so far"), *done]]
    history = Trials(None, {}, tried, costs, {"task.image_size": 168})
    config = modelyard.load_config("data", ["train.time=1m", *overrides])
    assert trials.next_trial(config, history, left) == expected


def test_keys_for_steps_wait_for_the_trial_that_takes_steps():
    config = modelyard.load_config("data", ["train.time=1m", "optimizer.lr=0.1"])
    assert trials.trial_config(config, HEAD).optimizer.lr != 0.1
    assert trials.trial_config(config, TUNED).optimizer.lr == 0.1
