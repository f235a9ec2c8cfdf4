"""Trackers, each against its own reader, and the run's account of its time."""

import json
import time
from pathlib import Path

import pytest
import toys
from runs_helpers import assert_identical, info, series, toy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import modelyard
from modelyard.engine import clock
from modelyard.engine.learner import Learner
from modelyard.runs import trackers

pytestmark = pytest.mark.usefixtures("here")


def train_with_a_crash(config, monkeypatch):
    """Steps 3 and 4 are logged twice."""
    original = Learner.step
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", lambda *a: 1 / 0 if a[1] == 4 else original(*a))
        with pytest.raises(ZeroDivisionError):
            modelyard.train(config, "run", ["checkpoint.every=3", "evaluation.every=9"])
    modelyard.train(config, "run", ["checkpoint.every=3", "evaluation.every=9"])


def test_tensorboard_reads_each_step_once(monkeypatch):
    train_with_a_crash(toy(tracking={"to": "tensorboard", "weight_images": True}), monkeypatch)
    events = EventAccumulator("run/tensorboard").Reload()
    for name in ("train/loss", "train/lr", "val/loss"):
        scalars, logged = events.Scalars(name), series("run", name)
        assert [event.step for event in scalars] == list(logged)
        assert [event.value for event in scalars] == pytest.approx(list(logged.values()))
    assert events.Scalars("speed/samples_per_second")[-1].value > 0
    picture = events.Images("weights/0.weight")[-1]
    assert (picture.height, picture.width) == (7, 4)


def test_mlflow_keeps_one_run_over_a_resume(here, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", (here / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    train_with_a_crash(toy(tracking={"to": ["mlflow"], "project": "toys"}), monkeypatch)
    client = mlflow.MlflowClient()
    (found,) = client.search_runs([client.get_experiment_by_name("toys").experiment_id])
    assert (found.info.status, found.data.params["train.steps"]) == ("FINISHED", "6")
    history = client.get_metric_history(found.info.run_id, "train/loss")
    assert {metric.step: metric.value for metric in history} == series("run", "train/loss")


def test_weights_and_biases_offline(here, monkeypatch):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(here / "home"))
    modelyard.train(toy(tracking="wandb"), "run")
    (stored,) = Path("run/wandb").glob(f"offline-*/run-{info('run')['wandb_run']}.wandb")
    assert repr(series("run", "train/loss")[6]).encode() in stored.read_bytes()


def test_a_failing_tracker_changes_nothing(monkeypatch, caplog):
    modelyard.train(toy(), "plain")
    monkeypatch.setattr(trackers._TensorBoard, "log", lambda *_: 1 / 0)
    modelyard.train(toy(tracking="tensorboard"), "run")
    assert caplog.text.count("going on without the tracker tensorboard") == 1
    assert_identical("plain", "run")


def test_a_starved_run_says_so_and_can_be_profiled(monkeypatch, caplog):
    load = toys.Tokens.load
    monkeypatch.setattr(toys.Tokens, "load", lambda *a: time.sleep(0.01) or load(*a))
    monkeypatch.setattr(clock, "_STARVED_SECONDS", 0)
    monkeypatch.setattr(clock, "_STARVED_SHARE", 0)
    modelyard.train(toy(task={"val_size": 1}), "run", ["runtime.profile={start: 1, steps: 2}"])
    assert caplog.text.count("waiting for data") == 1
    speed = info("run")["speed"]
    assert speed["seconds"]["data"] >= 24 * 0.01
    busy = speed["seconds"]["data"] + speed["seconds"]["step"]
    assert speed["samples_per_second"] == pytest.approx(24 / busy)
    events = json.loads(Path("run/profile/rank-0.json").read_text())["traceEvents"]
    assert sum(event["name"].startswith("ProfilerStep") for event in events) == 2
