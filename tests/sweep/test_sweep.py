"""The sweep command, on toy tasks and tiny classifiers."""

import json
import os
import signal
import statistics
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import shapes
import toys
from runs_helpers import TINY, assert_identical, crashing, info, photos, toy

import modelyard
from modelyard.cli.main import _run
from modelyard.engine import trainer
from modelyard.runs.table import read_csv

pytestmark = pytest.mark.usefixtures("here")
BRIEF = [*TINY, "train.steps=1", "train.batch_size=4", "runtime.workers=0"]


def sweep(*arguments, out="s"):
    return _run(["sweep", *map(str, arguments), "--out", out])


def rows(out="s"):
    """In the order of the trials."""
    return sorted(read_csv(Path(out, "trials.csv")), key=lambda row: int(row["trial"]))


def column(name, out="s"):
    return [row[name] for row in rows(out)]


def sgd(**sections):
    return toy(optimizer={"type": "sgd"}, evaluation={"every": 2}, **sections)


def test_a_grid_with_a_failed_and_a_pruned_trial(capsys):
    arguments = [sgd(), "optimizer.lr=0.03,1e30,0.1,0.05,1e-9"]
    assert sweep(*arguments) == 0
    assert column("status") == ["finished", "failed", "finished", "finished", "pruned"]
    assert "step" in rows()[1]["error"] and info("s/trial-5")["last_step"] == 2
    losses = {n: info(f"s/trial-{n}")["results"]["val"]["loss"] for n in (1, 3, 4)}
    order = sorted(losses, key=losses.get)
    shown = capsys.readouterr().out
    assert [int(line.split()[1]) for line in shown.splitlines()[1:6]] == [*order, 5, 2]
    assert f"Best run: s/trial-{order[0]}, with optimizer.lr=" in shown
    page = Path("s/report.html").read_text()
    assert f'trial-{order[0]}</span> <span class="status finished">best<' in page
    assert "optimizer.lr" in page.partition("Keys that differ")[2] and "sets differ" not in page

    modelyard.train(arguments[0], "alone", ["optimizer.lr=0.1"])
    assert_identical("alone", "s/trial-3")
    with mock.patch.object(trainer.Trainer, "train", side_effect=AssertionError):
        assert sweep(*arguments, "--trials", 9) == 0
    assert capsys.readouterr().out == shown
    assert sweep(arguments[0], "optimizer.lr=0.03,0.1,0.05,1e-9", "--no-prune", out="all") == 0
    assert column("status", "all") == ["finished"] * 4


def die():
    raise KeyboardInterrupt  # which, like a kill, saves no checkpoint


def test_an_interrupted_and_extended_sweep_equals_a_whole_one(capsys):
    arguments = [sgd(checkpoint={"every": 2}), "optimizer.lr=1e-3..1e-1", "--trials"]
    assert sweep(*arguments, 3, out="whole") == 0
    assert sweep(*arguments, 1) == 0
    with crashing(4, die):
        assert sweep(*arguments, 2) == 130
    with crashing(5, lambda: os.kill(os.getpid(), signal.SIGINT)):
        assert sweep(*arguments, 2) == 130
    assert "resuming s/trial-2 from step 2" in capsys.readouterr().err
    # A signal that comes after a run's last step stops the sweep too.
    finish = trainer.Trainer._finish
    late = lambda *given: (finish(*given), os.kill(os.getpid(), signal.SIGINT))  # noqa: E731
    with mock.patch.object(trainer.Trainer, "_finish", late):
        assert sweep(*arguments, 3) == 130
    assert not Path("s/trial-3").exists()
    assert sweep(*arguments, 3) == 0
    assert len(set(column("optimizer.lr"))) == 3
    for number in (1, 2, 3):
        assert_identical(f"s/trial-{number}", f"whole/trial-{number}")

    for changed, message in [
        (["optimizer.lr=1e-3..1"], "another search space"),
        ([arguments[1], "seed=1,2"], "another search space"),
        ([arguments[1], "train.steps=7"], "train.steps: 6 -> 7"),
    ]:
        assert sweep(arguments[0], *changed, "--trials", 4) == 2
        assert message in capsys.readouterr().err


def test_an_invalid_combination_fails_alone_and_other_validation_sets_are_noticed(capsys):
    lengths = ["train.steps=null,2", "train.epochs=null,1"]
    assert sweep(toy(), *lengths) == 0
    assert column("status") == ["finished", "finished", "finished", "failed"]
    assert capsys.readouterr().err.index("points are invalid") < 20
    assert sweep(toy(), "task.val_size=4,8", out="sizes") == 0
    assert "validation sets differ" in capsys.readouterr().out
    assert "validation sets differ" in Path("sizes/report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("photos", "nothing is swept"),
        ("photos optimizer.lr=0.1..1", "needs --trials"),
        ("photos optimizer.rl=1,2", "optimizer.rl"),
        ("photos train.batch_size=4,8,x", "train.batch_size=x"),
        ("photos task.label_smoothing=0..1.5 --trials 2", "task.label_smoothing=1.5"),
        ("photos privacy=null,8", "a private run is not swept"),
        ("photos seed=1,2 train.time=1m", "train.time"),
        ("photos evaluation.metric=loss,accuracy", "cannot be swept"),
        ("photos task.data.val=other --folds 3", "task.data.val=null"),
        ("photos task.data.val_fraction=0.1,0.3 --folds 3", "Remove task.data.val_fraction"),
        ("sequences.yaml --folds 3", "cannot divide its data"),
    ],
)
def test_what_is_refused_before_anything_is_written(arguments, message, capsys):
    toy()
    assert sweep(*arguments.split()) == 2
    assert message in capsys.readouterr().err and not Path("s").exists()


def test_it_needs_its_extra_and_its_own_folder(capsys):
    with mock.patch.dict(sys.modules, optuna=None):
        assert sweep(toy(), "seed=1,2") == 2
    assert "[sweep]" in capsys.readouterr().err
    assert sweep(toy(), "seed=1,2", out=".") == 2
    assert "is not a sweep" in capsys.readouterr().err


def test_mended_data_and_the_test_split_and_changed_data(capsys):
    arguments = ["data", *BRIEF, "task.data.val_fraction=0.2,0.4"]
    assert sweep(*arguments) == 2
    assert "every trial failed" in capsys.readouterr().err
    photos(Path("data/train"), 15), photos(Path("data/test"), 3, seed=1)
    assert sweep(*arguments) == 0
    for row in rows():
        run = Path("s", row["run"])
        is_scored = "test/" in (run / "metrics.jsonl").read_text()
        assert is_scored == ("test" in info(run)["results"]) == (row["rank"] == "1")
    assert "\n  test: accuracy" in capsys.readouterr().out
    assert _run(["report", "s/trial-1", "s/trial-2"]) == 0
    assert "validation sets differ" in capsys.readouterr().err
    Path("data/train/red/002.jpg").unlink()
    assert sweep(*arguments) == 2
    assert "on other data" in capsys.readouterr().err


def test_folds_give_a_mean_and_a_spread(capsys):
    photos(Path("data"), 12)
    assert sweep("data", *BRIEF, "--folds", 3) == 0
    runs = [Path(f"s/trial-1/fold-{n}") for n in (1, 2, 3)]
    held = [r["name"] for run in runs for r in read_csv(run / "data.csv") if r["split"] == "val"]
    assert len(held) == len(set(held)) == 12
    losses = [info(run)["results"]["val"]["loss"] for run in runs]
    (row,) = rows()
    assert float(row["val/loss"]) == statistics.fmean(losses)
    assert float(row["val/loss_std"]) == statistics.stdev(losses)
    assert "\N{PLUS-MINUS SIGN}" in capsys.readouterr().out
    assert "sets differ" not in Path("s/report.html").read_text()
    assert modelyard.evaluate(runs[1])["val"]["count"] == 4


def test_routines_share_their_folds_and_hide_their_tests():
    shapes.write(Path("data"), 9, 3)
    data = {"train": "data/train/images", "test": "data/val/images"}
    routines = {name: {"type": "classify", "data": data} for name in "ab"}
    config = shapes.config({"routines": routines}, train={"steps": 1})
    assert sweep(config, "seed=0,1", "--folds", 2) == 0
    for row in rows():
        for run in (Path("s", row["run"], f"fold-{n}") for n in (1, 2)):
            a, b = info(run)["data"]["routines"].values()
            assert a == b and ("a_test" in info(run)["results"]) == (row["rank"] == "1")
    assert json.loads(Path("s/sweep.json").read_text())["format"] == 1


def test_a_task_that_needs_its_model_to_name_its_sets():
    def evaluations(task):
        assert task.model
        return {"val": (val := own(task)["val"]), "final": replace(val, test=True)}

    own = toys.Sequences.evaluations
    with mock.patch.object(toys.Sequences, "evaluations", evaluations):
        assert sweep(toy(), "seed=0,1") == 0
    for row in rows():
        assert ("final" in info(f"s/{row['run']}")["results"]) == (row["rank"] == "1")
