"""Work that a signal, a kill, a closed pipe or a failing metric must not cost."""

import json
import os
import signal
from pathlib import Path

import every_task
import pytest
from children import DIE, STEP, before, lose_the_readers, run, send
from every_task import classify, multitask, solved
from operator_helpers import cli
from runs_helpers import assert_identical, checkpoints, info, series, toy, weights

import modelyard
from modelyard.engine.inference import Inference
from modelyard.errors import Stopped
from modelyard.vision import probe

pytestmark = pytest.mark.usefixtures("here")


def written(task, **sections):
    Path("config.json").write_text(json.dumps(every_task.config(task, **sections)))
    return "config.json"


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def test_a_closed_pipe_ends_no_work_and_changes_no_status():
    train, hooks = ["train", written(multitask), "--out", "run"], [lose_the_readers]
    stopped = run(*train, hooks=[*hooks, before(STEP, 1, send(signal.SIGINT))])
    assert (stopped.status, checkpoints("run")) == (130, [1])
    assert run(*train, hooks=hooks).ok().err == ""
    assert info("run")["status"] == "finished"
    run("predict", "run", "data/train/images", "--to", "masks", hooks=hooks).ok()
    assert len(list(Path("masks").rglob("*.png"))) == 18
    assert run("eval", "nothing", hooks=hooks).status == 2


def test_a_signal_stops_the_solver_and_its_finished_rounds_are_kept(monkeypatch):
    monkeypatch.setattr(probe, "_ROUND", 3)
    config, passes, objective = every_task.config(solved), [], probe._Solver._objective

    def counted(solver, *arguments):
        if len(passes) == stop:
            signal.raise_signal(signal.SIGTERM)
        passes.append(None)
        return objective(solver, *arguments)

    monkeypatch.setattr(probe._Solver, "_objective", counted)
    stop = None
    modelyard.train(config, "unbroken")
    whole, stop = len(passes), len(passes) + 12
    monkeypatch.setenv("MODELYARD_CACHE", "empty")
    with pytest.raises(Stopped):
        modelyard.train(config, "run")
    assert len(passes) == stop + 1
    modelyard.train(config, "run")
    assert len(passes) - (stop + 1) <= whole - 6
    assert_identical("run", "unbroken")


@pytest.mark.parametrize("moment", [("modelyard.runs.weights.finish_export", 1), ("os.rename", 2)])
def test_the_same_command_finishes_a_killed_export(moment):
    modelyard.train(every_task.config(classify), "run")
    export = ["export", "run", "--to", "model"]
    assert run(*export, hooks=[before(*moment, DIE)]).status == -signal.SIGKILL
    assert cli(*export) == 0
    assert names("model") == ["README.md", "card.json", "model.safetensors"]
    assert not list(Path().glob(".*"))
    assert cli(*export) == 2


def test_a_failing_final_metric_leaves_the_weights(monkeypatch, caplog):
    config = every_task.config(classify)
    config["task"]["data"]["test"] = "data/val"
    modelyard.train(config, "unbroken")
    evaluate = Inference.evaluate

    def failing(passes, name, evaluation, limit=None):
        return 1 / (name != "test" or bool(limit)) and evaluate(passes, name, evaluation, limit)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Inference, "evaluate", failing)
        modelyard.train(config, "run")
    assert "is whole" in caplog.text
    assert all(each.equal(weights("unbroken")[name]) for name, each in weights("run").items())
    assert modelyard.train(config, "run") == info("unbroken")["results"]


def test_evaluations_share_their_workers(monkeypatch):
    config = every_task.config(classify, evaluation={"every": 1}, runtime={"workers": 1})
    config["task"]["unknown"] = False  # whose one pass at the end has workers of its own
    forks, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: forks.append(None) or fork())
    modelyard.train(config, "run")
    assert len(series("run", "val/loss")) == 4
    assert len(forks) == 2  # for training, and for evaluation


def test_check_refuses_every_folder_that_train_would(monkeypatch, capsys):
    modelyard.train(toy(), "other", ["train.steps=2"])
    Path("foreign").mkdir()
    Path("foreign/notes.txt").touch()
    reasons = {
        "other": "another config",
        "foreign": "is not a run",
        "foreign/notes.txt/run": "cannot be written",
        os.fsdecode(b"caf\xe9"): "UTF-8",
    }
    for folder, reason in reasons.items():
        for command in ("check", "train"):
            assert cli(command, toy(), "--out", folder) == 2
            assert reason in capsys.readouterr().err
    assert names(".") == ["foreign", "other", "sequences.yaml"]

    def read_only(**_):  # Root may write anywhere, so the folder's mode would not do.
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("tempfile.TemporaryFile", read_only)
    assert cli("check", toy(), "--out", "new") == 2
    assert "new cannot be written: Permission denied" in capsys.readouterr().err


@pytest.mark.parametrize("task", every_task.TASKS)
def test_predict_takes_a_device_and_refuses_an_absent_one(task):
    modelyard.train(every_task.config(task, train={"steps": 1}), "run")
    assert every_task.predict(task, "run", device="cpu")
    with pytest.raises(modelyard.InputError, match="cannot find the device cuda"):
        modelyard.load("run", device="cuda", to="out")
