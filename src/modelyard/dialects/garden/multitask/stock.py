"""Model Garden's stock classification task, `image_classification` of official/vision."""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from modelyard.config.tree import Origin, from_python
from modelyard.dialects.garden.multitask.routines import read_data
from modelyard.dialects.garden.multitask.trunk import l2_term, read_backbone, read_size
from modelyard.dialects.keys import Amount, Keys, agreed, given
from modelyard.optim.config import Factor, Share

_EPOCH = 1_281_167 // 4096  # steps, on ImageNet


def _imagenet(model: Any, losses: Any, augmentation: Any, epochs: int, **recipe: Any) -> Any:
    data = {"input_path": "imagenet-2012-tfrecord/train*", "global_batch_size": 4096}
    intervals = ("steps_per_loop", "checkpoint_interval", "validation_interval")
    recipe["optimizer"] = {"type": "sgd", "sgd": {"momentum": 0.9}}
    recipe["warmup"] = {"type": "linear", "linear": {"warmup_steps": 5 * _EPOCH}}
    return {
        "task": {
            "model": model,
            "losses": losses,
            "train_data": data | augmentation,
            "validation_data": data | {"input_path": "imagenet-2012-tfrecord/valid*"},
        },
        "trainer": {
            "train_steps": epochs * _EPOCH,
            "optimizer_config": recipe,
            **dict.fromkeys(intervals, _EPOCH),
        },
    }


_STEPS = {"boundaries": [n * _EPOCH for n in (30, 60, 80)], "values": [1.6, 0.16, 0.016, 0.0016]}
_COSINE = {"initial_learning_rate": 1.6, "decay_steps": 350 * _EPOCH}
_RS = {"stem_type": "v1", "resnetd_shortcut": True, "replace_stem_max_pool": True, "se_ratio": 0.25}
# What each experiment sets, beyond the defaults of the task's keys.
EXPERIMENTS = {
    "image_classification": {},
    "resnet_imagenet": _imagenet(
        {"norm_activation": {"norm_momentum": 0.9, "norm_epsilon": 1e-5}},
        {"l2_weight_decay": 1e-4},
        {},
        epochs=90,
        learning_rate={"type": "stepwise", "stepwise": _STEPS},
    ),
    "resnet_rs_imagenet": _imagenet(
        {
            "input_size": [160, 160, 3],
            "backbone": {"resnet": _RS},
            "dropout_rate": 0.25,
            "norm_activation": {"norm_momentum": 0, "norm_epsilon": 1e-5, "activation": "swish"},
        },
        {"l2_weight_decay": 4e-5, "label_smoothing": 0.1},
        {"aug_type": {"type": "randaug"}},
        epochs=350,
        learning_rate={"type": "cosine", "cosine": _COSINE},
        ema={"average_decay": 0.9999, "trainable_weights_only": False},
    ),
}
_AUGMENTATIONS = (
    *("aug_rand_hflip", "crop_area_range", "aug_type", "three_augment", "color_jitter"),
    *("random_erasing", "mixup_and_cutmix", "repeated_augment"),
)
_DATA_KEYS = (
    *_AUGMENTATIONS,
    *("aug_crop", "aug_policy", "center_crop_fraction", "tf_resize_method", "decode_jpeg_only"),
    *("image_field_key", "label_field_key", "file_type", "is_multilabel"),
)
# Keys that SimCLR's tasks do not have.
_SIGNS = (
    *("losses", "freeze_backbone", "model.dropout_rate", "model.kernel_initializer"),
    *("model.add_head_batch_norm", "model.output_softmax"),
    *(f"{split}_data.{key}" for split in ("train", "validation") for key in _DATA_KEYS),
)


def is_stock(task: Keys) -> bool:
    return any(task.peek(sign) is not None for sign in _SIGNS)


def lay_defaults(root: Keys, experiment: str) -> None:
    origin = Origin(f"--experiment={experiment}", Path.cwd())
    defaults: dict[str, Any] = deepcopy(EXPERIMENTS[experiment])
    for split in ("train_data", "validation_data"):
        if defaults and root.peek(f"task.{split}.tfds_name"):
            del defaults["task"][split]["input_path"]
    root.file.lay_under(from_python(defaults, origin))


def read_routine(task: Keys, usual_classes: int | None, folder: str | None) -> dict[str, Any]:
    train, val, losses = task / "train_data", task / "validation_data", task / "losses"
    routine = read_data(task, [task.key("model.num_classes")], usual_classes, folder)
    for ours, theirs in (("path_column", "image_field_key"), ("label_column", "label_field_key")):
        routine["data"] |= given(**{ours: train.get(theirs, str)})
        val.ignored("Garden takes that of train_data", theirs, "is_multilabel")
    for data in (train, val):
        data.get("file_type", Literal["tfrecord", "tfrecord_compressed"])
        data.only("tf_resize_method", "bilinear", "Garden's resizing is bilinear here.")
        task.file.off("several inputs cannot be weighted.", data.key("weights"))
        data.ignored("images of any format are read", "decode_jpeg_only")
        data.ignored("Garden never reads them", "aug_policy", "randaug_magnitude", "decoder")
    val.ignored("validation images are not augmented", *_AUGMENTATIONS)
    train.ignored("training crops at random", "center_crop_fraction")
    train.only(
        "is_multilabel", False, "several labels are read from a table, by task.type=multilabel."
    )
    losses.only("use_binary_cross_entropy", False, "the loss is the softmax cross-entropy.")
    losses.only("loss_weight", 1.0, "scale the learning rate instead, or set task_weight.")
    task.ignored(
        "the report has each class's precision and recall",
        "evaluation.precision_and_recall_thresholds",
        "evaluation.report_per_class_precision_and_recall",
    )
    task.ignored("there are no TPUs", "train_input_partition_dims", "eval_input_partition_dims")
    task.ignored("predict gives probabilities", "model.output_softmax", "model_output_keys")
    return routine | {
        "type": "classify",
        "augment": _views(train),
        "label_smoothing": _smoothing(task),
    }


def _smoothing(task: Keys) -> float:
    losses, mixing = task / "losses", task / "train_data.mixup_and_cutmix"
    one_hot, soft = losses.get("one_hot", bool, True), losses.get("soft_labels", bool, False)
    smoothing: float
    if mixing.peek() is not None:
        if one_hot or not soft:
            losses.error("one_hot", "mixing needs one_hot false and soft_labels true.")
        smoothing = mixing.get("label_smoothing", Share, 0.1)
    else:
        smoothing = losses.get("label_smoothing", Share, 0) if one_hot else 0
    if not one_hot:
        losses.ignored("Garden smooths only one-hot labels", "label_smoothing")
    return smoothing


def _views(train: Keys) -> dict[str, Any]:
    lacking = ("three_augment", "color_jitter", "random_erasing", "repeated_augment")
    train.file.off("this augmentation is not built.", *map(train.key, lacking))
    for section in ("aug_type", "mixup_and_cutmix"):
        if train.peek(section) is None:  # perhaps turned off by an override
            train.get(section, dict)
    area = train.get("crop_area_range", tuple[Factor, Factor])
    if area and area != (0.08, 1):
        train.file.note("crops follow crop_area_range, which Garden accepts and ignores.")
    views = {
        "crop_scale": (area or (0.08, 1)) if train.get("aug_crop", bool, True) else None,
        "hflip": 0.5 if train.get("aug_rand_hflip", bool, True) else 0.0,
        "policy": _policy(train / "aug_type"),
    }
    if (mixing := train / "mixup_and_cutmix").peek() is not None:
        mixing.only("prob", 1.0, "every batch is mixed here.")
        mixing.ignored("Garden never reads it", "switch_prob")
        views["mixup"] = mixing.get("mixup_alpha", Amount, 0.8) or None
        views["cutmix"] = mixing.get("cutmix_alpha", Amount, 1) or None
    return views


def _policy(choice: Keys) -> dict[str, Any] | None:
    if (kind := choice.one_of(("randaug", "autoaug"))) is None:
        return None
    keys, automatic = choice / kind, kind == "autoaug"
    sizes = {
        "cutout": keys.get("cutout_const", NonNegativeInt, 100 if automatic else 40),
        "translate": keys.get("translate_const", NonNegativeInt, 250 if automatic else 10),
    }
    if automatic:
        return sizes | {
            "name": keys.get("augmentation_name", Literal["v0", "simple", "test"], "v0")
        }
    keys.only("prob_to_apply", 1.0, "each operation that is drawn is applied.")
    keys.file.off("all operations are drawn from.", keys.key("exclude_ops"))
    keys.ignored("Garden never reads it", "magnitude_std")
    return sizes | {
        "name": "randaugment",
        "operations": keys.get("num_layers", PositiveInt, 2),
        "magnitude": keys.get("magnitude", Annotated[float, Field(ge=0, le=30)], 10),
    }


def read_trunk(task: Keys, routines: Sequence[Keys]) -> dict[str, Any]:
    """The shared keys of the native `task`. Each routine may describe the one model again."""
    file, holders = task.file, list(dict.fromkeys([task, *routines]))

    def shared(name: str, kind: Any, default: Any) -> Any:
        return agreed(file, [each.key(name) for each in holders], kind, default)

    models = [each / "model" for each in holders]
    for model in models:
        model.only("add_head_batch_norm", False, "the head is one linear layer.")
        model.only("kernel_initializer", "random_uniform", "the head starts as Garden's default.")
    backbone = read_backbone(models, momentum=0.99, epsilon=1e-3)
    sets = [each / f"{split}_data" for each in routines for split in ("train", "validation")]
    flags = {data: data.get("aug_crop", bool, True) for data in sets}
    crops = {flags[data] for data in sets if data.peek("input_path") or data.peek("tfds_name")}
    if len(crops) > 1:
        routines[0].refuse("train_data.aug_crop", "give aug_crop the same value for all data.")
    crop = shared("validation_data.center_crop_fraction", Factor, 0.875)
    decay = shared("losses.l2_weight_decay", Amount, 0)
    return {
        "model": backbone
        | {"pretrained": False, "dropout": shared("model.dropout_rate", Share, 0)},
        "tune": "head" if shared("freeze_backbone", bool, False) else "full",
        "solve_head": False,
        "freeze_batchnorm": False,
        "image_size": read_size(models),
        "geometry": "garden_vision",
        "eval_crop": "whole" if crops == {False} else crop,
        "l2": l2_term(decay),
    }
