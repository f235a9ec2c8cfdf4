"""Each demo with tiny models, and what a worker that is started by `spawn` needs of its task."""

import csv
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from operator_helpers import cli, kandinsky
from PIL import Image
from runs_helpers import info, series
from vlm_helpers import tiny

import modelyard
from modelyard.data.loader import load
from modelyard.data.sampler import Request, Slot
from modelyard.tasks.registry import task_class

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture
def demo(capsys):
    def run(task, *overrides, folder="run"):
        assert cli("demo", *([task, *overrides, "runtime.workers=0"] if task else [])) == 0
        shown, folder = capsys.readouterr(), Path("demo", task, folder)
        assert shown.err.endswith(f"{(folder / 'report.html').resolve().as_uri()}\n")
        assert_streams_pickle(folder)
        return [line.split("\t") for line in shown.out.splitlines()], shown.err

    return run


def assert_streams_pickle(run):
    config = modelyard.load_config(run / "config.yaml")
    task = task_class(config.task.type)(config)
    task.model = task.build(load=True)
    for stream in (*task.streams().values(), *(e.stream for e in task.evaluations().values())):
        ours, copy = (
            next(load(each, [Request([Slot(0, 7)])])).batch
            for each in (stream, pickle.loads(pickle.dumps(stream)))
        )
        assert ours.keys() == copy.keys()
        assert all(torch.equal(v, copy[k]) for k, v in ours.items() if torch.is_tensor(v))


def test_the_default_learns_digits_and_reads_some(demo):
    rows, said = demo("")
    assert info("demo/run")["results"]["val"]["accuracy"] > 0.95
    assert sum(Path(name).stem == label for name, label, _ in rows) >= 8
    assert "input\tlabel\tprobability\n" in said
    assert "demo/digits.yaml" in said


def test_multitask_uses_three_heads_and_keeps_an_edited_config(demo):
    small = ["task.model={name: test_resnet, pretrained: false}", "task.image_size=32"]
    demo("multitask", *small, "train.steps=2")
    with Path("demo/multitask/predicted/predictions.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 4
    assert {"shape.label", "size.pixels"} <= rows[0].keys()
    assert Image.open(rows[0]["outline.mask"]).size == (64, 64)

    Path("demo/multitask/shapes.yaml").write_text("task: {type: nonsense}")
    assert cli("demo", "multitask") == 2


def test_vlm_answers_about_pairs_that_it_was_not_trained_on(demo):
    model = [f"task.model={tiny('idefics3')}", "task.answers.max_new_tokens=2"]
    size = "task.model.processor_options.max_image_size.longest_edge=16"
    demo("vlm", *model, size, "train.steps=4", "optimizer.lr=0.01")
    first, last = series("demo/vlm/run", "train/loss").values()
    assert last < first
    lines = Path("demo/vlm/shapes/train.jsonl").read_text().splitlines()
    trained = {Path(json.loads(line)["images"][0]).name for line in lines}
    assert len(trained) == 12
    assert not trained & {path.name for path in Path("demo/vlm/shapes/val").iterdir()}


def test_anonymize_repaints_the_figures_and_leaves_the_street(demo):
    demo("anonymize", "train.steps=2")
    before = np.asarray(Image.open("demo/anonymize/street-0.png"))
    changed = (before != Image.open("demo/anonymize/covered/street-0.png")).any(2)
    hair = (before == (0x2A, 0x1C, 0x12)).all(2)
    assert hair.any()
    assert changed[hair].all()
    assert changed.mean() < 0.4

    arguments = ["anonymize", "demo/anonymize/street-0.png", "--run", "demo/anonymize/run"]
    arguments += ["--detections", "demo/anonymize/street.json", "--to"]
    assert cli(*arguments, "a", "--seed", 3, "--truncation", 0.2, "--multi-modal") == 0
    assert cli(*arguments, "b", "seed=3", "truncation=0.2", "multi_modal=true") == 0
    flags, keys, plain = (
        Path(folder, "street-0.png").read_bytes() for folder in ("a", "b", "demo/anonymize/covered")
    )
    assert flags == keys != plain


def test_operators_are_composed(demo):
    small = [f"task.encoder={kandinsky()}", "task.model.width=16", "train.steps=2"]
    (row,), said = demo("operator", *small, "task.previews=0", folder="place")
    assert "input\tseed\tguidance\tnearest" in said
    assert row[0].startswith("place(paint(")
    assert row[-1] == str(Path.cwd() / "demo/operator/composed/place_star_yellow_night.jpg")
    assert Path(row[-1]).is_file()
    for name in ("paint", "place"):
        assert "yellow-star" not in Path(f"demo/operator/pictures/{name}-train.csv").read_text()
