"""Runs whose heads cross-validation chooses: what they store, export and refuse."""

import json
import re
import shutil

import numpy as np
import pytest
from huggingface_hub import ModelCard
from PIL import Image
from runs_helpers import FP32, assert_identical, info, photos, pretrained, weights

import modelyard
from modelyard.errors import InputError
from modelyard.runs.table import read_csv
from modelyard.runs.weights import read_card
from modelyard.tasks.image.classify import recipe
from modelyard.vision.backbones import backbone


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    for seed, (split, count) in enumerate({"train": 90, "val": 21, "test": 9}.items()):
        photos(folder / "data" / split, count, seed=seed)
    pretrained(folder / "model")
    return folder


def train(home, out, *overrides, data="data"):
    return modelyard.train(home / data, out, [f"task.model={home / 'model'}", FP32, *overrides])


@pytest.fixture(scope="module")
def kernel(home):
    train(home, home / "kernel", "task.head=kernel")
    return home / "kernel"


def loss_of(model, folder):
    results = modelyard.load(model).predict(folder)
    return -np.mean([np.log(each["scores"][each["input"].split("/")[-2]]) for each in results])


def test_a_default_run_cross_validates_and_keeps_its_out_of_fold_predictions(home, here, caplog):
    shutil.copytree(home / "data", "data")
    shutil.move("data/train/red/002.jpg", "data/train/blue/002.jpg")
    assert train(home, "run", data=here / "data")["val"]["accuracy"] == 1
    assert "ridge on pooled features" in caplog.text and "kernel on layers" in caplog.text
    rows = list(read_csv(here / "run/out_of_fold.csv"))
    assert len(rows) == 90 and {row["fold"] for row in rows} == set("01234")
    (wrong,) = (row for row in rows if row["left_out"] == "True")
    assert (wrong["name"], wrong["label"], wrong["prediction"]) == ("blue/002.jpg", "blue", "red")
    assert modelyard.load("run").predict("data/train/blue/002.jpg")[0]["label"] == "red"


def test_a_plain_winner_is_stored_as_release_0_2_stored_it(home, here):
    train(home, "run", "task.head=ridge", "task.features=pooled", "task.unknown=false")
    assert not {"layers", "rich_heads", "linear_scores"} & read_card(here / "run").keys()
    assert {name.split(".")[0] for name in weights("run")} == {"backbone", "head"}


@pytest.mark.parametrize("format", ["safetensors", "onnx"])
def test_a_kernel_head_has_one_score_and_its_card_says_what_it_holds(home, kernel, here, format):
    expected = pytest.approx(info(kernel)["results"]["val"]["loss"], rel=2e-3)
    assert modelyard.evaluate(kernel)["val"]["loss"] == expected
    modelyard.export(kernel, "export", format)
    assert loss_of("export", home / "data/val") == expected
    assert "the features of 90 training images" in (here / "export/README.md").read_text()


def test_hf_gets_the_linear_probe_with_its_own_scores(home, kernel, here, caplog):
    modelyard.export(kernel, "export", "hf")
    card = ModelCard.load("export/README.md")
    for split in ("val", "test"):
        (stated,) = (
            each.metric_value
            for each in card.data.eval_results
            if (each.dataset_name, each.metric_type) == (split, "loss")
        )
        assert stated == pytest.approx(loss_of("export", home / "data" / split), rel=2e-3)
        assert stated != pytest.approx(info(kernel)["results"][split]["loss"], rel=2e-3)
        assert re.search(f"the exported model on {split} .*loss {stated:.4g}", caplog.text)
    assert "linear probe" in card.text and "training images" not in card.text


def test_a_run_killed_after_its_checkpoint_resumes_with_the_same_head(home, kernel, here):
    shutil.copytree(kernel, "run")
    (here / "run/model.safetensors").unlink()
    (here / "run/run.json").write_text(json.dumps(info("run") | {"status": "running"}))
    train(home, "run", "task.head=kernel")
    assert_identical("run", kernel)


def test_the_saved_config_repeats_the_run_and_init_from_takes_its_linear_head(home, kernel, here):
    modelyard.train(kernel / "config.yaml", "again")
    assert_identical("again", kernel)
    overrides = [f"init_from={kernel}", "train.steps=0", "task.solve_head=false"]
    modelyard.train(home / "data", "next", overrides)
    assert weights("next")["head.weight"].equal(weights(kernel)["head.weight"])


def test_class_weights_multiply_the_odds(home, kernel, here):
    train(home, "run", "task.head=kernel", "task.class_weights={red: 5}")
    photo = home / "data/val/red/002.jpg"
    before, after = (modelyard.load(run).predict(photo)[0]["scores"] for run in (kernel, "run"))
    assert after["red"] / after["blue"] == pytest.approx(5 * before["red"] / before["blue"], 1e-3)


def test_bf16_weights_are_only_lent_to_the_pass(home, kernel, here):
    assert train(home, "run", "runtime.precision=bf16")["val"]["accuracy"] == 1
    ours, theirs = weights("run"), weights(kernel)
    assert all(ours[name].equal(theirs[name]) for name in ours if name.startswith("backbone"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task.head=kernel", "train.epochs=1"], "takes gradient steps"),
        (["task.head=ridge", "task.head_l2=3"], "logistic probe's penalty"),
        (["task.features=layers", "task.label_smoothing=0.1"], "label_smoothing"),
        (["task.head=kernel", "privacy=1"], "without noise"),
        (["task.features=best", "privacy=1"], "without noise"),
    ],
)
def test_a_head_that_cannot_be_had_is_refused(home, here, overrides, message):
    with pytest.raises(InputError, match=message):
        train(home, "run", *overrides)


@pytest.mark.parametrize(
    ("overrides", "count", "head"),
    [([], 50, "best"), ([], 49, "logistic"), (["task.head_l2=3"], 500, "logistic")],
)
def test_few_images_or_a_given_penalty_mean_the_logistic_probe(overrides, count, head):
    config = recipe.resolve_defaults(modelyard.load_config("data", overrides), count, 5, False)
    assert config.task.head == head


@pytest.mark.parametrize(
    ("model", "side", "size"),
    [
        ("facebook/dinov2-small", 64, 140),
        ("facebook/dinov2-small", 100, 168),
        ("resnet18", 28, 128),
        ("resnet18", 90, 192),
        ("eca_halonext26ts", 40, 256),
        ("swin_tiny_patch4_window7_224", 64, 224),
    ],
)
def test_small_images_are_not_blown_up_to_the_models_size(monkeypatch, model, side, size):
    monkeypatch.setattr(recipe, "typical_side", lambda *_: side)
    found = backbone.look_up(modelyard.load_config("data", [f"task.model={model}"]).task.model)
    assert recipe.size_for_head(found, None) == size


def test_a_private_head_on_layers_stores_only_its_noised_weights(home, here):
    scores = train(home, "run", "privacy=30", "train.epochs=6")
    card = read_card(here / "run")
    width = 96 + sum(layer["width"] for layer in card["layers"])
    ours = {name: t.shape for name, t in weights("run").items() if not name.startswith("backbone")}
    assert ours == {"head.weight": (3, width), "head.bias": (3,)}
    assert not list((here / "run").glob("out_of_fold*"))
    assert "type: constant" in (here / "run/config.yaml").read_text()
    assert train(home, "run", "privacy=30", "train.epochs=6") == scores
    assert loss_of("run", home / "data/val") == pytest.approx(scores["val"]["loss"], rel=1e-3)


def test_an_override_of_a_loaded_config_leaves_the_private_schedule_to_the_recipe(home, here):
    task = {"data": str(home / "data"), "model": str(home / "model")}
    config = modelyard.load_config({"task": task, "privacy": 30}, [FP32])
    modelyard.train(config, "run", ["train.epochs=1"])
    assert "type: constant" in (here / "run/config.yaml").read_text()


def test_a_private_run_of_release_0_2_keeps_its_pooled_features_and_its_schedule(home, here):
    as_then = ["task.head=logistic", "task.features=pooled", "task.jpeg_draft=all"]
    scores = train(home, "run", "privacy=30", "train.epochs=2", *as_then)
    config = (here / "run/config.yaml").read_text()
    assert "type: cosine" in config
    (here / "run/config.yaml").write_text(re.sub(r"(?m)^  (head|features): .*\n", "", config))
    (here / "run/run.json").write_text(json.dumps(info("run") | {"given": None}))
    assert train(home, "run", "privacy=30", "train.epochs=2") == scores


def test_regression_and_multilabel_routines_get_heads_of_their_own(home, here):
    rng, lines = np.random.default_rng(0), ["image,red,bright,green"]
    for number, colour in enumerate(rng.integers(0, 256, (120, 3), dtype=np.uint8)):
        Image.fromarray(np.tile(colour, (32, 32, 1))).save(f"{number}.png")
        lines.append(f"{number}.png,{colour[0]},{int(colour.mean() > 128)},{int(colour[1] > 128)}")
    (here / "all.csv").write_text("\n".join(lines))
    routines = {
        "level": {"type": "regress", "data": {"train": "all.csv", "label_columns": ["red"]}},
        "tags": {"type": "multilabel", "data": {"train": "all.csv"}},
    }
    routines["tags"]["data"]["label_columns"] = ["bright", "green"]
    task = {"type": "multitask", "model": str(home / "model"), "routines": routines}
    scores = modelyard.train({"task": task | {"head": "kernel"}}, "run", [FP32])
    assert info("run")["last_step"] == 0
    assert read_card(here / "run")["rich_heads"].keys() == routines.keys()
    assert scores["level"]["r2"] > 0.9 and scores["tags"]["mean_ap"] > 0.95
    assert modelyard.evaluate("run")["level"] == pytest.approx(scores["level"], rel=1e-3)
    truth = {line.split(",")[0]: int(line.split(",")[1]) for line in lines[1:]}
    rows = read_csv(here / "run/out_of_fold.level.csv")
    assert np.mean([abs(float(row["predicted red"]) - truth[row["name"]]) for row in rows]) < 25
