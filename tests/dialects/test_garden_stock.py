"""Garden's stock classification task, its recovery keys and its further modes."""

import json
from pathlib import Path

import pytest
import torch
from garden_cases import choice
from operator_helpers import cli
from record_helpers import imagenet
from runs_helpers import info, weights

import modelyard
from modelyard.api import open_config
from modelyard.errors import InputError, ModelyardError

pytestmark = pytest.mark.usefixtures("here")
RECIPE = {"optimizer": choice("sgd"), "learning_rate": choice("constant", learning_rate=0.01)}


def task(name="a", **more):
    data = {"input_path": f"{name}/train*", "global_batch_size": 4}
    model = {"num_classes": 3, "input_size": [32, 32, 3], "backbone": choice("resnet", model_id=10)}
    held_out = data | {"input_path": f"{name}/valid*"}
    return {
        "model": model,
        "losses": {"one_hot": True},
        "train_data": data,
        "validation_data": held_out,
    } | more


def write(section=None):
    trainer = {"train_steps": 2, "checkpoint_interval": 1, "optimizer_config": RECIPE}
    Path("file.yaml").write_text(json.dumps({"task": section or task(), "trainer": trainer}))
    return "file.yaml"


def load(*arguments):
    return modelyard.load_config(write(), arguments)


@pytest.fixture
def records():
    for seed, name in enumerate(["a/train", "a/valid", "b/train", "b/valid"]):
        imagenet(Path(f"{name}-0"), [0, 1, 2] * 2, 10 * seed)


def test_an_experiment_alone_has_gardens_defaults():
    config, _ = open_config([], ["--experiment=resnet_imagenet"], None)
    routine, options = config.task.routines["main"], config.task.model.options
    assert (config.train.steps, routine.batch_size, routine.data.num_classes) == (28080, 4096, 1001)
    assert (config.optimizer.lr, config.schedule.milestones[0]) == (1.6, 9361)
    assert (options["bn_momentum"], options["bn_eps"], config.task.l2.weight) == (0.1, 1e-5, 5e-5)
    options = load().task.model.options
    assert (options["bn_momentum"], options["bn_eps"], options["variant"]) == (0.01, 1e-3, "vision")
    rs = load("--experiment=resnet_rs_imagenet").task
    assert rs.model.dropout == 0.25 and rs.routines["main"].augment.policy.translate == 10


def test_the_keys_of_the_data_and_the_loss():
    mixed = ["task.losses.one_hot=false", "task.losses.soft_labels=true"]
    mixed += ["task.train_data.mixup_and_cutmix.label_smoothing=0.2", "task.freeze_backbone=true"]
    mixed += [f"task.{split}_data.aug_crop=false" for split in ("train", "validation")]
    mixed += ["task.train_data.aug_type.type=autoaug", "task.train_data.label_field_key=kind"]
    found = load(*mixed).task
    routine, views = found.routines["main"], found.routines["main"].augment
    assert (views.mixup, views.cutmix, views.crop_scale, views.policy.name) == (0.8, 1, None, "v0")
    assert (routine.label_smoothing, routine.data.label_column) == (0.2, "kind")
    assert (found.eval_crop, found.tune, found.geometry) == ("whole", "head", "garden_vision")


@pytest.mark.parametrize(
    "key",
    [
        "train_data.color_jitter=0.4",
        "train_data.random_erasing.probability=0.25",
        "train_data.is_multilabel=true",
        "train_data.aug_crop=false",
        "losses.use_binary_cross_entropy=true",
        "model.add_head_batch_norm=true",
        "model.backbone.type=mobilenet",
        "model.backbone.resnet.depth_multiplier=2",
    ],
)
def test_what_would_change_the_result_is_refused(key):
    with pytest.raises(InputError, match="refused"):
        load(f"task.{key}")


def test_as_routines_the_tasks_share_one_backbone(records):
    other = task("b", losses={"label_smoothing": 0.1})
    routines = [{"task_name": n, "task_config": t} for n, t in (("a", task()), ("b", other))]
    scores = modelyard.train(write({"task_routines": routines}), "run", ["runtime.threads=1"])
    assert scores["a"]["count"] == scores["b"]["count"] == 6
    with pytest.raises(InputError, match="all tasks share a model"):
        modelyard.load_config(
            "file.yaml", ["task.task_routines.1.task_config.model.backbone.resnet.model_id=18"]
        )


def test_a_loss_above_the_bound_is_recovered_from_or_stops_the_run(records):
    bound = ["trainer.loss_upper_bound=1e-9", "trainer.recovery_begin_steps=2"]
    assert load(*bound, "trainer.recovery_max_trials=-1").train.recovery is None
    assert load(*bound, "privacy=8").train.recovery is None
    with pytest.raises(ModelyardError, match=r"step 2: the loss is .* above its limit of 1e-09"):
        modelyard.train(load(*bound), "stopped")
    modelyard.train(load(*bound, "trainer.recovery_max_trials=1"), "run")
    assert list(info("run")["recoveries"]) == ["2"]


def test_continuous_training_starts_from_each_checkpoint_of_another_run(records):
    assert cli("train", write(), "--mode=train_and_post_eval", "--model_dir=first") == 0
    follow = ["train", write(), "--mode=continuous_train_and_eval", "--model_dir=tuned"]
    assert cli(*follow) == 2
    assert cli(*follow, "task.init_checkpoint=first", "task.freeze_backbone=true") == 0
    early, late, source = (
        weights(each)["backbone.conv1.weight"] for each in ("tuned/step-1", "tuned/step-2", "first")
    )
    assert torch.equal(late, source) and not torch.equal(early, source)
    assert info("tuned/step-1")["results"]["main"]["count"] == 6


@pytest.mark.parametrize(
    ("metrics", "logged"),
    [
        ("{accuracy: true, top_5: true}", (True, True)),
        ("{accuracy: false, top_5: true}", (False, True)),
        ("[acc]", (True, False)),
    ],
)
def test_the_classifiers_metrics_are_a_list_or_a_mapping(metrics, logged):
    flags = ["--model_type=resnet", f"--params_override={{train: {{metrics: {metrics}}}}}"]
    found = open_config([], flags, None)[0].task
    assert (found.log_accuracy, found.log_top5) == logged


def test_top5_in_training_is_that_of_evaluation_on_the_same_images():
    imagenet(Path("train-0"), [*range(1, 9)] * 2)
    model = {"name": "test_vit", "pretrained": False}
    section = {"data": {"train": "train-0", "val": "train-0"}, "model": model, "image_size": 32}
    section |= {"log_top5": True, "augment": {"crop_scale": None, "hflip": 0}, "calibrate": False}
    train = {"steps": 1, "batch_size": 16}
    scores = modelyard.train(
        {
            "task": section,
            "train": train,
            "optimizer": {"lr": 1e-12},
            "runtime": {"precision": "fp32"},
        },
        "run",
    )
    line = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])
    assert 0 < line["train/top5"] == scores["val"]["top5"] < 1


def test_overrides_may_turn_off_or_replace_what_an_experiment_sets():
    plain = load("--experiment=resnet_rs_imagenet", "task.train_data.aug_type=null")
    assert plain.task.routines["main"].augment.policy is None
    assert "variant" not in load("task.model.name=garden/vgg16").task.model.options
    assert load("task.data.num_classes=7").task.routines["main"].data.num_classes == 7
    whole = load("task.train_data.aug_crop=false", "task.validation_data.input_path=''")
    assert whole.task.eval_crop == "whole"
    flags = ["--experiment=resnet_imagenet", "--params_override=task.train_data.tfds_name=flowers"]
    assert open_config([], flags, None)[0].task.routines["main"].data.train.endswith("flowers")


def test_a_run_that_starts_from_another_keeps_its_variant(records):
    section = {"model": {"name": "garden/resnet10", "pretrained": False}}
    section |= {"data": {"train": "a/train*", "label_offset": 0}, "image_size": 32}
    modelyard.train({"task": section, "train": {"steps": 1, "batch_size": 2}}, "legacy")
    for _ in range(2):  # The same command finds its run again.
        modelyard.train(load("task.init_checkpoint=legacy"), "run")
    layers = [{k for k in weights(run) if k.startswith("backbone.")} for run in ("legacy", "run")]
    assert layers[0] == layers[1]
