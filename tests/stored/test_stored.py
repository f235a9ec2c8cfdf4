"""What each release stored must open, resume and export in every later one.

A failure here is a fault of the code: the stored folders are never changed or made again.
"""

import json
import shutil
from pathlib import Path

import every_task
import pytest
import stored_uses as uses
from huggingface_hub import ModelCard, constants
from operator_helpers import cli
from runs_helpers import assert_identical, crashing, info, weights

import modelyard
from modelyard.config.section import Section
from modelyard.runs.folder import RunFolder
from modelyard.runs.report.build import write_report

STORED = sorted(path.parent for path in Path(__file__).parent.glob("*/*/expected.json"))
SEARCHES = sorted(Path(__file__).parent.glob("*/searches"))


def unpack(stored, monkeypatch):
    """Copies a stored folder into the working directory, with its data and base models."""
    for part in ("data", "hub", stored.name):
        shutil.copytree(stored.with_name(part), part)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(params=STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def name(request, here, monkeypatch):
    unpack(request.param, monkeypatch)
    if (config := request.param.with_suffix(".json")).exists():
        shutil.copy(config, ".")
    return request.param.name


def assert_same(found, stored, where, tolerance=1e-3):
    """A later release may add keys, and another processor rounds differently."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_same(found[key], value, f"{where}: {key}", 1 if key == "pixels" else tolerance)
    else:
        assert found == pytest.approx(stored, abs=tolerance), where


def run_snippet(card):
    """The card's own lines must work, on inputs with the names that they use."""
    for picture in ("photo.jpg", "object.jpg", "texture.jpg"):
        shutil.copy(uses.PHOTO, picture)
    shutil.copytree("data/crops/val", "crops")
    exec(card.text.split("```python")[1].split("```")[0], {})


def expected(name):
    return json.loads(Path(name, "expected.json").read_text())


def original_command(name):
    """The config that made the run, where its release kept one."""
    return Path(f"{name}.json") if Path(f"{name}.json").exists() else None


def test_every_task_is_stored():
    assert {path.name for path in STORED} >= uses.FORMATS.keys()


def test_it_opens(name):
    runs = [Path(name, "stopped"), Path(name, "finished")]
    for path in (*runs, Path(name, "export")):
        assert_same(uses.predict(name, path), expected(name)[path.name], path)
    assert_same(modelyard.evaluate(runs[0]), expected(name)["scores"], "eval")
    for run in runs:
        write_report([RunFolder(run)], run / "report.html")
        assert info(run)["status"] in (run / "report.html").read_text()


@pytest.mark.parametrize("source", ["config.yaml", "the original command"])
def test_it_resumes_and_exports(name, source, caplog):
    stopped, finished = Path(name, "stopped"), Path(name, "finished")
    results = info(finished)["results"]
    config = stopped / source if source == "config.yaml" else original_command(name)
    if not config:
        pytest.skip("its release kept no command")
    scores = modelyard.train(config, stopped)
    assert "from step 2 of 4" in caplog.text
    if name == "private":  # its secret key stayed on its own machine, so the noise differs
        assert_same(info(stopped)["privacy_spent"], info(finished)["privacy_spent"], name, 0.02)
    else:
        assert_same(scores, results, "resumed")
        ours, theirs = weights(stopped), weights(finished)
        assert max((ours[key] - theirs[key]).abs().max() for key in theirs) < 1e-3

    # Tracing an ONNX graph takes seconds.
    modelyard.export(finished, "out", uses.FORMATS[name].replace("onnx", "safetensors"))
    assert_same(uses.predict(name, "out"), expected(name)["finished"], "exported")
    card = ModelCard.load("out/README.md")
    published = card.data.eval_results or []
    for each in published:
        assert each.metric_value == results[each.dataset_name][each.metric_type]
    assert {each.dataset_name for each in published} == set(() if name == "private" else results)
    assert str(Path.cwd()) not in card.content
    if name in ("vlm", "preferred", "operator"):
        (snapshot,) = Path("hub").glob(f"*{card.data.base_model.replace('/', '--')}/snapshots/*")
        assert f"| Revision | {snapshot.name} |" in card.text
    run_snippet(card)
    if name == "operator":  # a `pops` export serves `predict` as well as `compose`
        (result,) = modelyard.load("out").predict("data/pairs/a0.png", "data/pairs/b1.png")
        assert_same([*map(float, result["embedding"])], expected(name)["export"]["embedding"], name)


@pytest.mark.parametrize("stored", SEARCHES, ids=lambda path: path.parent.name)
def test_searches_are_found_done_and_a_sweep_goes_on(stored, here, monkeypatch):
    unpack(stored, monkeypatch)
    predictions = json.loads((stored / "predictions.json").read_text())
    before = {run: Path(run, "model.safetensors").read_bytes() for run in predictions}
    for line in (stored / "commands.txt").read_text().splitlines():
        assert cli(*line.replace("--trials 2", "--trials 3").split()[1:]) == 0, line
    assert info("searches/sweep/trial-3")["status"] == "finished"
    for run, prediction in predictions.items():
        assert Path(run, "model.safetensors").read_bytes() == before[run]
        assert_same(uses.predict("searches", run), prediction, run)


def test_every_key_that_a_stored_config_lacks_has_a_former_default(name):
    """So a later change of its default cannot change what the run means."""

    def lacking(value):
        if isinstance(value, Section):
            for key, each in value:
                if key in value.model_fields_set:
                    yield from lacking(each)
                elif key not in value.former_defaults and not type(value).model_fields[key].exclude:
                    yield f"{type(value).__name__}.{key}"
        elif isinstance(value, dict | tuple):
            for each in value.values() if isinstance(value, dict) else value:
                yield from lacking(each)

    if original_command(name):
        assert not list(lacking(modelyard.load_config(Path(name, "stopped/config.yaml"))))


def test_a_changed_default_does_not_change_a_run(here, monkeypatch, caplog):
    caplog.set_level("INFO", "modelyard")
    config = every_task.config(every_task.classify)
    modelyard.train(config, "unbroken")
    with crashing(3):
        modelyard.train(config, "run")
    now = modelyard.load_config(config)
    later = now.replace(seed=5, task=now.task.replace(label_smoothing=0.3))
    for section, key in ((later, "seed"), (later.task, "label_smoothing")):
        section.model_fields_set.discard(key)
    modelyard.train(later, "run")
    assert "keeps the settings that it began with" in caplog.text
    assert_identical("run", "unbroken")
    with pytest.raises(modelyard.InputError, match="seed: 0 -> 5"):
        modelyard.train(config, "run", ["seed=5"])


@pytest.mark.parametrize("recorded", [True, False], ids=["now", "0.2.0"])
def test_a_command_that_asks_for_something_else_is_refused(here, recorded):
    config = every_task.config(every_task.private, train={"batch_size": 64})  # which is capped
    config["task"]["augment"] = {"crop_scale": [0.5, 1]}
    with crashing(3):
        modelyard.train(config, "run")
    if not recorded:
        RunFolder(Path("run")).update(given=None)
        stored = Path("run/config.yaml")
        stored.write_text(stored.read_text().replace("  jpeg_draft: train\n", ""))
    with pytest.raises(modelyard.InputError, match=r"crop_scale: \[0.5, 1.0\] -> None"):
        modelyard.train(config, "run", ["task.augment.crop_scale=null"])
    with pytest.raises(modelyard.InputError, match=r"privacy: \{.*-> None"):
        modelyard.train({key: each for key, each in config.items() if key != "privacy"}, "run")
    modelyard.train(config, "run")
    assert info("run")["status"] == "finished" and not Path("run/files.json").exists()


def test_overrides_of_a_loaded_config_leave_its_other_values_alone(here):
    config = modelyard.load_config({**every_task.classify(), "train": {"steps": 1}})
    every_task.photos(Path("data/train"), 45)
    modelyard.train(config, "run", ["privacy.noise_multiplier=2", "task.model.name=test_vit"])
    assert modelyard.load_config("run/config.yaml").train.batch_size == config.train.batch_size
