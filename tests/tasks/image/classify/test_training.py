import shutil
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from children import STEP, before, run, send
from runs_helpers import (
    FP32,
    TINY,
    assert_close,
    assert_identical,
    info,
    lines,
    photos,
    series,
    weights,
)
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import modelyard
from modelyard import api
from modelyard.data.dataset.pack import pack
from modelyard.runs.table import read_csv
from modelyard.runs.weights import read_weights
from modelyard.tasks.image.classify import recipe
from modelyard.tasks.image.classify.model import Classifier
from modelyard.tasks.image.classify.task import ClassifyTask
from modelyard.vision import probe

HEAD = [*TINY, "task.tune=head"]
STEPS = [*TINY, "train={steps: 2, batch_size: 8}"]
FLOWERS = Path(__file__).parents[5] / "shared/data/flowers.tar"


@pytest.fixture(autouse=True)
def data(here):
    photos(here / "data/train", 24)
    photos(here / "data/val", 6, seed=1)
    return here / "data"


def test_the_solved_head_equals_scikit_learn():
    torch.manual_seed(0)
    labels = torch.randint(4, (150,))
    features = (torch.randn(150, 12) + torch.randn(4, 12)[labels]) * torch.arange(1, 13) + 7
    counted, class_weights = torch.arange(150) >= 10, torch.tensor([1, 2, 0.5, 1])
    bench = SimpleNamespace(device=features.device, arithmetic="", on_main=lambda work: work(int))
    weight, bias = probe.solve(bench, features.clone(), labels, counted, class_weights, l2=5)

    scaled = StandardScaler().fit(features[10:]).transform(features)
    reference = LogisticRegression(C=1 / 5, tol=1e-10, max_iter=1000)
    reference.fit(scaled[10:], labels[10:], sample_weight=class_weights[labels[10:]])
    ours = (features @ weight.T + bias).softmax(1)
    np.testing.assert_allclose(ours, reference.predict_proba(scaled), atol=2e-3)


def test_frozen_features_are_computed_once_and_the_cache_changes_nothing(monkeypatch):
    images = []
    original = Classifier.normalise
    monkeypatch.setattr(
        Classifier, "normalise", lambda m, x: images.append(len(x.unique(dim=0))) or original(m, x)
    )
    assert modelyard.train("data", "miss", HEAD)["val"]["accuracy"] == 1
    assert images == [2, 24, 6]  # the trial, then each image once
    modelyard.train("data", "hit", HEAD)
    assert images[3:] == [2]
    assert_identical("hit", "miss")
    modelyard.train("data", "other", [*HEAD, "seed=1"])  # other weights, so other features
    assert images[4:] == [2, 24, 6]


@pytest.mark.parametrize(
    ("tune", "moving"),
    [
        ("head", {"head"}),
        ("last:2", {"layer3", "layer4", "head"}),
        ("full", {"conv1", "bn1", "layer1", "layer2", "layer3", "layer4", "head"}),
    ],
)
def test_only_the_tuned_stages_move_statistics_included(tune, moving):
    modelyard.train("data", "start", HEAD)
    modelyard.train("data", "run", [*STEPS, f"task.tune={tune}", "evaluation.final=last"])
    start = weights("start")
    moved = [
        name for name, tensor in weights("run").items() if not torch.equal(tensor, start[name])
    ]
    assert {name.removeprefix("backbone.").split(".")[0] for name in moved} - {"unknown"} == moving


def test_fine_tuning_that_does_not_help_is_not_kept(caplog):
    options = [*STEPS, "task.solve_head=true", "optimizer.lr=1", "schedule.warmup=0"]
    assert modelyard.train("data", "run", options)["val"]["accuracy"] == 1
    assert info("run")["final_step"] == 0
    assert "keeping the weights of step 0" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "count", "tune", "steps", "solved"),
    [
        ([], 788, "head", 0, True),
        ([], 20_000, "head", 0, True),
        ([], 200_000, "full", None, False),
        (["train.epochs=2"], 788, "full", None, True),
        (["optimizer.lr=0.01"], 788, "full", None, True),
        (["task.model.pretrained=false"], 788, "full", None, False),
        (["runtime.precision=bf16", "runtime.device=cuda"], 788, "head", 0, True),
    ],
)
def test_auto_chooses_from_the_data_and_says_so(overrides, count, tune, steps, solved, caplog):
    config = recipe.resolve_defaults(
        modelyard.load_config("data", overrides), count, classes=5, has_head=False
    )
    assert (config.task.tune, config.train.steps, config.task.solve_head) == (tune, steps, solved)
    assert ("only the head" if tune == "head" else "the whole model") in caplog.text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task.tune=head", "optimizer.lr=0.1"], r"(?s)would do nothing.*optimizer\.lr"),
        (["task.tune=head", "task.augment.mixup=1"], r"(?s)would do nothing.*augment\.mixup"),
        (["task.tune=last:9"], "has 4 stages"),
        (["task.model.name=resnet81"], "Did you mean resnet"),
        (["task.model.name=resnet18.nope"], r"resnet18\.a1_in1k"),
        (["task.model.options={colour: 1}"], "refuses its options"),
        (["task.model.options={checkpoint_path: x.pth}"], "cannot set checkpoint_path"),
        (["task.class_weights={pink: 2}"], "no class pink"),
        (["task.augment.start_size=64"], "must not exceed"),
        (["task.model.name=test_vit", "task.image_size=8"], "Change task.image_size"),
        (["train.micro_batch_size=1"], "BatchNorm got a single value"),
    ],
)
def test_bad_recipes_are_refused(overrides, message):
    with pytest.raises(modelyard.InputError, match=message):
        api.check(modelyard.load_config("data", [*TINY, *overrides]))


def test_the_saved_config_is_resolved_and_gives_the_same_run():
    for name, options in {"head": HEAD, "steps": [*STEPS[:1], *STEPS[2:]]}.items():
        modelyard.train("data", name, options)
        modelyard.train(f"{name}/config.yaml", f"{name}-again")
        assert_identical(f"{name}-again", name)
    assert modelyard.load_config("steps/config.yaml").task.image_size == 40  # the photos' own


def test_the_test_split_is_scored_once_and_chooses_nothing(data):
    modelyard.train("data", "without", [*STEPS, "evaluation.every=1"])
    photos(data / "test", 9, seed=2)
    scores = modelyard.train("data", "run", [*STEPS, "evaluation.every=1"])
    assert lines("run")[:-1] == lines("without")
    assert lines("run")[-1]["test/count"] == 9
    assert modelyard.evaluate("run") == scores
    assert list(modelyard.evaluate("run", checkpoint="last")) == ["val"]
    with pytest.raises(modelyard.InputError, match="Choose from val"):
        modelyard.train("data", "bad", [*STEPS, "evaluation.metric=test|accuracy"])


def test_the_class_list_travels_with_the_weights(here):
    modelyard.train("data", "run", HEAD)
    shutil.rmtree("data")
    photos(here / "two", 4, ["green", "red"], seed=3)
    assert modelyard.evaluate("run", ["task.data.val=two"])["val"]["accuracy"] == 1
    photos(here / "two", 1, ["pink"])
    with pytest.raises(modelyard.InputError, match="'pink'"):
        modelyard.evaluate("run", ["task.data.val=two"])
    with pytest.raises(modelyard.InputError, match=r"eval cannot change task\.image_size"):
        modelyard.evaluate("run", ["task.image_size=64"])


def test_a_made_split_is_recorded_and_never_made_anew_for_eval(data):
    scores = modelyard.train("data/train", "run", HEAD)
    held = [row for row in read_csv(Path("run/data.csv")) if row["split"] == "val"]
    assert sorted(row["label"] for row in held) == ["blue", "blue", "green", "green", "red", "red"]
    assert modelyard.evaluate("run")["val"] == pytest.approx(scores["val"])
    (data / "train" / held[0]["name"]).unlink()
    with pytest.raises(modelyard.InputError, match="not the data that the run split"):
        modelyard.evaluate("run")


def test_mixing_does_not_depend_on_micro_batches():
    options = [*STEPS, "task.model.name=test_vit", "optimizer=sgd", "task.label_smoothing=0.1"]
    options += ["task.augment={mixup: 1, cutmix: 1}", "task.class_weights={red: 3}", FP32]
    modelyard.train("data", "whole", options)
    modelyard.train("data", "parts", [*options, "train.micro_batch_size=3"])
    assert_close("parts", "whole")


def test_the_loss_equals_torchs_with_balanced_class_weights(data):
    photos(data / "train", 8, ["red"], seed=4)
    options = [*TINY, "task.class_weights=balanced", "task.label_smoothing=0.2"]
    task = ClassifyTask(modelyard.load_config("data", options))
    task.model = task.build(load=True).eval()
    counts = np.bincount(task.splits.sets["train"].labels)
    balanced = torch.tensor(counts.sum() / (3 * counts)).float()  # scikit-learn's formula
    images, labels = (
        torch.randint(256, (4, 32, 32, 3), dtype=torch.uint8),
        torch.tensor([0, 2, 2, 1]),
    )
    batch = {"image": images, "label": labels, "weight": torch.tensor([1.0, 1, 1, 0])}
    total, count = task._loss(batch)["loss"]
    logits = task.model(task.model.normalise(images[:3]))
    expected = torch.nn.CrossEntropyLoss(balanced, reduction="sum", label_smoothing=0.2)
    assert (total.item(), count) == (pytest.approx(expected(logits, labels[:3]).item()), 3)


def test_a_vit_trains_at_growing_sizes():
    options = [*STEPS, "task.model.name=test_vit", "task.image_size=64", "train.steps=8"]
    task = ClassifyTask(modelyard.load_config("data", [*options, "task.augment.start_size=16"]))
    sides = [len(task.streams()["train"].load(0, draw)["image"]) for draw in range(8)]
    assert sides == [16, 16, 32, 32, 48, 48, 64, 64]
    assert modelyard.train(task.config, "run")["val"]["count"] == 6


def test_init_from_keeps_the_head_for_the_same_classes_only(here, caplog):
    modelyard.train("data", "first", [*HEAD, "task.unknown=false"])
    same = ["init_from=first", "task.solve_head=false", "task.unknown=false"]
    modelyard.train("data", "same", [*HEAD, *same])
    torch.testing.assert_close(weights("same"), weights("first"))
    photos(here / "other", 12, ["grey", "green", "red"])
    modelyard.train("other", "new", [*HEAD, "init_from=first", "seed=1"])
    assert "start anew:\n  head.bias\n  head.weight" in caplog.text
    assert torch.equal(
        weights("new")["backbone.bn1.weight"], weights("first")["backbone.bn1.weight"]
    )


def spoil_shard(data, here):
    """Shards are not scanned, so their bad images are found midway."""
    photos(data / "train", 48)
    pack("data", here / "shards")
    path = here / "shards/train-000000.tar"
    with tarfile.open(path) as tar:
        member = [m for m in tar if m.name.endswith(".jpg")][5]
    with path.open("r+b") as file:
        file.seek(member.offset_data)
        file.write(bytes(member.size))
    return [*TINY, "train={epochs: 2, batch_size: 8}"]


def test_two_ranks_skip_a_corrupt_image_in_step_and_resume_exactly(data, here):
    command = ["train", "shards", *spoil_shard(data, here)]
    assert run(*command, "--out", "unbroken", ranks=2).ok().err.count("skipped") == 1
    assert info("unbroken")["unreadable"] == {"train": 1}
    assert run(*command, "--out", "run", ranks=2, hooks=[before(STEP, 7, send(15))]).status == 143
    run(*command, "--out", "run", ranks=2).ok()
    assert_identical("run", "unbroken")


def test_strict_mode_ends_both_ranks_and_names_the_image(data, here):
    options = [*spoil_shard(data, here), "task.data.on_error=fail", "runtime.workers=1"]
    ended = run("train", "shards", *options, "--out", "run", ranks=2)
    assert ended.status == 2
    assert ended.err.count("train-000000.tar") == 1
    assert "Traceback" not in ended.err


def test_names_stay_text_in_the_report_and_in_csv(here):
    names = ["<script>alert(1)", "=1+1", "no"]
    photos(here / "odd", 18, names)
    modelyard.train("odd", "run", HEAD)
    report = Path("run/report.html").read_text()
    assert "<script>alert" not in report
    assert "&lt;script&gt;alert(1)" in report
    assert "data:image/jpeg;base64" in report  # these classes look alike, so there are mistakes
    assert ",=1+1" not in Path("run/data.csv").read_text()
    assert {row["label"] for row in read_csv(Path("run/data.csv"))} == set(names)
    assert read_weights(here / "run").card["classes"] == names


@pytest.mark.skipif(not FLOWERS.exists(), reason="the flowers data set is not beside the checkout")
def test_the_defaults_learn_real_photos(here):
    with tarfile.open(FLOWERS) as tar:
        tar.extractall(here, filter="data")
    for folder in here.glob("flowers/*/*"):
        for photo in sorted(folder.iterdir())[10 if folder.parent.name == "train" else 6 :]:
            photo.unlink()
    assert modelyard.train("flowers", "run")["val"]["accuracy"] >= 0.85


def test_fine_tuning_from_a_solved_head_keeps_the_statistics_it_was_fitted_to():
    options = [*STEPS, "task.solve_head=true", "evaluation.final=last", "train.log_every=1"]
    options += ["task.augment={crop_scale: null, hflip: 0}"]
    modelyard.train("data", "run", options)
    assert weights("run")["backbone.bn1.num_batches_tracked"] == 0
    assert series("run", "train/loss")[1] < 0.3
    modelyard.train("data", "thawed", [*options, "task.freeze_batchnorm=false"])
    assert weights("thawed")["backbone.bn1.num_batches_tracked"] == 2


def test_init_from_never_resets_a_position_embedding():
    options = [*HEAD, "task.model.name=test_vit"]
    modelyard.train("data", "first", options)
    with pytest.raises(modelyard.InputError, match=r"backbone\.pos_embed: \[1, 5, 64\] there"):
        modelyard.train("data", "run", [*options, "init_from=first", "task.image_size=64"])


def test_a_head_solved_in_bf16_is_fine_tuned_and_predicts_in_fp32():
    options = [*STEPS, "task.solve_head=true", "runtime.precision=bf16"]
    assert modelyard.train("data", "run", options)["val"]["accuracy"] == 1
    results = modelyard.load("run").predict("data/val/red")
    assert [result["label"] for result in results] == ["red", "red"]


def test_eval_says_when_it_scores_training_images_or_gets_a_bare_path(caplog):
    modelyard.train(photos(Path("own"), 15), "run", [*TINY, "train.steps=1"])
    modelyard.evaluate("run")
    assert "too good" not in caplog.text
    modelyard.evaluate("run", ["task.data.val=own"])
    assert "the run trained on 12 of these samples" in caplog.text
    with pytest.raises(modelyard.InputError, match=r"write task\.data\.val=own"):
        modelyard.evaluate("run", ["own"])
