"""One task of a Model Garden experiment: SimCLR pretraining, or classification."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from modelyard.dialects.garden.places import Place, data_section, find_split, place_of, tfds_home
from modelyard.dialects.garden.shared import SHUFFLED, TUNING
from modelyard.dialects.keys import Keys, Positive, agreed, given
from modelyard.optim.config import Share

Mode = Literal["pretrain", "finetune"]

_DATA_TUNING = (
    *("cache", "sharding", "deterministic", "ram_budget", "prefetch_buffer_size", "trainer_id"),
    *("autotune_algorithm", "enable_tf_data_service", "tf_data_service_address"),
    *("tf_data_service_job_name", "enable_shared_tf_data_service_between_parallel_trainers"),
    *("apply_tf_data_service_before_batching", "tfds_skip_decoding_feature", "tfds_as_supervised"),
)
_TFDS = ("tfds_name", "tfds_split", "tfds_data_dir")
_COLOUR = ("aug_color_distort", "aug_color_jitter_strength", "aug_color_jitter_impl")
_CROPS = ("aug_rand_crop", "aug_rand_hflip")


def plain_name(name: str) -> str:
    return re.sub(r"[^\w-]|^-", "_", name)


def read_routine(
    task: Keys, head: Keys | None, usual_mode: Mode, usual_classes: int | None, folder: str | None
) -> dict[str, Any]:
    """`head` is the task's entry in the shared model's `heads`; `folder` is --data_dir."""
    file, train, val = task.file, task / "train_data", task / "validation_data"
    models = [*([head] if head else []), task / "model"]
    places = [*models, train / "parser", val / "parser"]
    mode = agreed(file, [each.key("mode") for each in places], Mode, usual_mode)
    task.ignored("the loss is the same either way", "loss.one_hot", "evaluation.one_hot")
    counts = [each.key("supervised_head.num_classes") for each in models]
    routine = read_data(task, [*counts, task.key("model.num_classes")], usual_classes, folder)
    zeros = [each.key("supervised_head.zero_init") for each in models]
    routine["zero_init"] = agreed(file, zeros, bool, False)
    routine["augment"] = _views(train / "parser", mode)
    decoded = train.get("decoder.decode_label", bool, True)
    labelled = train.get("parser.parse_label", bool, True) and decoded
    zero_labels = train.get("input_set_label_to_zero", bool, False)
    if mode == "pretrain":
        return routine | {
            "type": "contrastive",
            "temperature": task.get("loss.temperature", Positive, 0.1),
            "normalize": task.get("loss.projection_norm", bool, True),
            "probe": "auto" if labelled else False,
            "zero_labels": zero_labels and labelled,
        }
    if zero_labels or not labelled:
        task.refuse("train_data", "a classifier cannot learn without its labels.")
    return routine | {
        "type": "classify",
        "label_smoothing": task.get("loss.label_smoothing", Share, 0),
    }


def read_data(
    task: Keys, counts: Sequence[str], usual_classes: int | None, folder: str | None
) -> dict[str, Any]:
    """What every kind of task has. `counts` are the keys that may hold the number of classes."""
    train, val = task / "train_data", task / "validation_data"
    task.ignored("report.html shows the images", "allow_image_summary")
    source, held_out = read_place(train, True, folder), read_place(val, False, folder)
    if source is None:
        train.error("input_path", "give an input_path or a tfds_name.")
        source = Place("", "other")
    data = data_section(source, held_out)
    if not (val.peek("input_path") or val.peek("tfds_name")):
        data["val_fraction"] = 0
    if source.kind == "records" or (held_out and held_out.kind == "records"):
        data["label_offset"] = 0
    usual_classes = None if source.kind == "other" else usual_classes
    count = agreed(task.file, counts, PositiveInt, usual_classes)
    data["num_classes"] = task.file.get("task.data.num_classes", PositiveInt, count)
    return given(
        data=data,
        batch_size=train.need("global_batch_size", PositiveInt, 1),
        eval_batch_size=val.get("global_batch_size", Annotated[int, Field(ge=0)]) or None,
        top_k=task.get("evaluation.top_k", Annotated[int, Field(ge=2)], 5),
    )


def read_place(data: Keys, training: bool, folder: str | None) -> Place | None:
    """Read the keys that `train_data` and `validation_data` share, and locate the data."""
    data.ignored(TUNING, *_DATA_TUNING)
    data.ignored(SHUFFLED, "shuffle_buffer_size", "cycle_length", "block_length")
    data.ignored("the run's seed decides the order of samples", "seed")
    data.ignored("training batches are full, and each validation image counts", "drop_remainder")
    data.ignored("runtime.mixed_precision_dtype sets the precision", "dtype")
    data.only("is_training", training, "train_data, and nothing else, is shuffled and augmented.")
    if training:
        data.ignored("training crops at random", "parser.test_crop")
    else:
        views = (f"parser.{name}" for name in (*_CROPS, *_COLOUR, "aug_rand_blur"))
        data.ignored("validation images are not augmented", *views)
        labels = ("decoder.decode_label", "parser.parse_label", "input_set_label_to_zero")
        data.ignored("validation uses the labels if training does", *labels)

    usual = "train" if training else "validation"
    patterns = data.get("input_path", list[str] | str, "")
    patterns = patterns if isinstance(patterns, str) else ",".join(patterns)
    if patterns:
        data.ignored("input_path is set", *_TFDS)
        if folder is None:
            return place_of(patterns)
        return find_split(folder, usual, None, Path(patterns.split(",")[0]).name)
    name, split, home = (data.get(key, str) for key in _TFDS)
    if folder:
        data.ignored("--data_dir is given", "tfds_data_dir")
    return find_split(folder or home or tfds_home(), split or usual, name, "") if name else None


def _views(parser: Keys, mode: Mode) -> dict[str, Any]:
    crop, flip = (parser.get(name, bool, True) for name in _CROPS)
    views = {"crop_scale": [0.1, 1] if crop else None, "hflip": 0.5 if flip else 0.0}
    if mode == "finetune":
        parser.ignored("only pretraining distorts and blurs", *_COLOUR, "aug_rand_blur")
        return views
    strength = parser.get("aug_color_jitter_strength", Annotated[float, Field(ge=0, le=2.5)], 1)
    if not parser.get("aug_color_distort", bool, True):
        strength = 0.0
    version = parser.get("aug_color_jitter_impl", Literal["simclrv1", "simclrv2"])
    return views | {
        "color": strength,
        "brightness": "add" if strength and version == "simclrv1" else "multiply",
        "blur": 0.5 if parser.get("aug_rand_blur", bool, True) else 0.0,
    }
