"""Further sets, their intervals, and scoring checkpoints from outside."""

import json
from pathlib import Path

import pytest
from children import Command, run
from runs_helpers import TINY, checkpoints, info, photos, series, toy

import modelyard
from modelyard import InputError, api

pytestmark = pytest.mark.usefixtures("here")


def test_further_sets_have_their_own_intervals_and_can_rank():
    photos(Path("data/train"), 24), photos(Path("data/val"), 6, seed=1)
    photos(Path("hard"), 9, seed=2), photos(Path("rare"), 9, seed=3)
    keys = [
        *("train.steps=7", "train.batch_size=4", "evaluation.every=2", "evaluation.final=best"),
        "evaluation.sets={hard: {data: hard, every: 3}, rare: {data: rare, every: 9, limit: 4}}",
        *("evaluation.metric=hard|loss", "checkpoint={keep: 1, keep_best: 2}"),
    ]
    scores = modelyard.train("data", "run", [*TINY, *keys])
    hard = series("run", "hard/loss")
    assert list(series("run", "val/loss")) == [0, 2, 4, 6, 7]
    assert list(hard) == [0, 3, 6, 7]
    assert series("run", "rare/count") == {0: 4, 7: 4}
    assert {"recall/blue", "recall/green", "recall/red"} <= scores["rare"].keys()
    best = sorted(hard, key=hard.get)[:2]
    assert checkpoints("run") == sorted({*best, 7})
    assert info("run")["final_step"] == best[0]
    assert scores == modelyard.evaluate("run")
    assert scores["hard"] == modelyard.evaluate("run", ["task.data.val=hard"])["val"]

    for key, message in [
        ("evaluation.metric=hard|acuracy", "Choose from .*hard.accuracy"),
        ("evaluation.sets.val=hard", "the name val is taken"),
        ("evaluation.sets.hard.routine=x", "has no routines"),
    ]:
        with pytest.raises(InputError, match=message):
            modelyard.train("data", "other", [*TINY, *keys, key])


def test_watch_scores_each_checkpoint_of_a_run_that_starts_later():
    config = toy(checkpoint={"every": 2}, evaluation={"every": 2})
    watcher = Command("eval", "run", "--watch", "--json")
    run("train", config, "--out", "run").ok()
    seen = [json.loads(line) for line in watcher.wait().ok().out.splitlines()]
    scores = {line["step"]: line["scores"]["val"]["loss"] for line in seen}
    assert scores == pytest.approx(series("run", "val/loss"))


def test_watch_gives_up_at_its_timeout(caplog):
    modelyard.train(toy(checkpoint={"keep": 1}, evaluation={"every": 9}), "run")
    Path("run/run.json").write_text(json.dumps(info("run") | {"status": "running"}))
    assert [step for step, _ in api.watch("run", timeout=0)] == [6]
    assert "no new checkpoint" in caplog.text
