"""A DeepPrivacy2 config's `data` section: loaders, transforms and evaluation functions."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import PositiveInt

from modelyard.dialects.deepprivacy2.calls import made
from modelyard.dialects.python import running
from modelyard.dialects.source_config import SourceConfig
from modelyard.dialects.stand_ins import ARGUMENTS, METRICS, StandIn, instantiate, name_of
from modelyard.errors import InputError

_SHARDS = ("get_dataloader_fdh_wds", "get_dataloader_fdf_wds")
_FOLDERS = ("FDFDataset", "FDF256Dataset")
_METRIC_ARGUMENTS = {"generator", "dataloader", "cache_directory", "data_len", "upsample_size"}
_TRANSFORMS = (
    *("Sequential", "RandomHorizontalFlip", "ToFloat", "Normalize", "Resize"),
    *("CreateEmbedding", "CreateCondition", "InsertJointMap"),
)


def translate(file: SourceConfig) -> dict[str, Any]:
    """Keys of the `task` section, and `limit` for evaluation."""
    file.only("data.im_channels", (3,), "images are RGB")
    file.only("data.semantic_nc", (None,), "there is no conditioning on semantic maps")
    file.ignored("it is taken from the data", "data.cse_nc", "data.n_keypoints")
    file.ignored("DeepPrivacy2 reads no key of this name", "data.load_embeddings")
    data: dict[str, Any] = {}
    for split in ("train", "val"):
        if kind := made(file, f"data.{split}.loader", "get_dataloader", *_SHARDS):
            for key, value in _split(file, split, kind).items():
                if data.setdefault(key, value) != value:
                    file.refuse(f"data.{split}.loader", f"its {key} differs from training's")
    data.setdefault("train", "data")
    size = file.get("data.imsize", tuple[PositiveInt, PositiveInt], "auto")
    return {"data": data, "image_size": size, **_metrics(file)}


def _split(file: SourceConfig, split: str, kind: str) -> dict[str, Any]:
    loader, training = f"data.{split}.loader", split == "train"
    holders = [loader]
    data: dict[str, Any] = {}
    if kind in _SHARDS:
        data[split] = file.get(f"{loader}.path", str)
        data["stored_condition"] = file.get(f"{loader}.read_condition", bool, False)
        if file.get(f"{loader}.load_new_keypoints", bool, False):
            file.note(f"new keypoints are not downloaded: set task.data.{split}_keypoints=FILE")
            data[f"{split}_keypoints"] = f"{split}_keypoints.json"
    elif made(file, f"{loader}.dataset", *_FOLDERS):
        holders.insert(0, f"{loader}.dataset")
        data[split] = file.get(f"{loader}.dataset.dirpath", str)
        file.get(f"data.{split}.dataset", Any)  # the loader's is a reference to it
        file.ignored("the folder's own size is read", f"{loader}.dataset.imsize")
    members = ("load_embedding", "keypoints_split", "dataset.load_keypoints")
    file.ignored("members are read as the networks need", *(f"{loader}.{key}" for key in members))
    tuning = ("num_workers", "prefetch_factor", "tar_shuffle", "sample_shuffle", "pin_memory")
    file.ignored("loading is tuned by runtime.workers", *(f"{loader}.{key}" for key in tuning))
    ends = [f"{loader}.{key}" for key in ("infinite", "drop_last", "partial_batches")]
    if training:
        file.only(f"{loader}.shuffle", (True,), "training samples are always shuffled")
        batch = file.peek("train.batch_size")
        file.only(f"{loader}.batch_size", (batch,), "it differs from train.batch_size")
        file.ignored("epochs of all samples run into each other", *ends)
    else:
        file.ignored(
            "each sample is scored once", *ends, f"{loader}.shuffle", f"{loader}.batch_size"
        )
    keys = [f"{holder}.transform" for holder in holders] + [f"{loader}.gpu_transform"]
    steps = [step for key in keys for step in _steps(file, key)]
    if "Normalize" not in (name for _, name in steps):
        file.refuse(keys[-1], "it has no Normalize, and pixels are scaled to [-1, 1]")
    return data | _transforms(file, steps, training)


def _steps(file: SourceConfig, key: str) -> Iterator[tuple[str, str]]:
    """Each transform's key and name, in order."""
    name = made(file, key, *_TRANSFORMS)
    if name == "Sequential":
        for number in file.names(f"{key}.{ARGUMENTS}"):
            yield from _steps(file, f"{key}.{ARGUMENTS}.{number}")
    elif name:
        yield key, name


def _transforms(file: SourceConfig, steps: list[tuple[str, str]], training: bool) -> dict[str, Any]:
    data: dict[str, Any] = {"hflip": 0} if training else {}
    white = 255
    for key, name in steps:
        file.ignored("it changes no value", f"{key}.inplace", f"{key}.keys")
        if name == "ToFloat" and file.get(f"{key}.norm", bool, True):
            white = 1
        elif name == "Normalize":
            for part in ("mean", "std"):
                file.only(f"{key}.{part}", ([white / 2] * 3,), "pixels are scaled to [-1, 1]")
        elif name == "Resize":
            file.only(f"{key}.size", (file.peek("data.imsize"),), "it differs from data.imsize")
        elif name == "InsertJointMap":  # The generator draws the limbs itself.
            file.only(f"{key}.imsize", (file.peek("data.imsize"),), "it differs from data.imsize")
        elif name == "CreateEmbedding":
            data["embed_map"] = file.get(f"{key}.embed_path", str)
        elif name == "RandomHorizontalFlip" and training:
            data["hflip"] = file.get(f"{key}.p", float, 0.5)
            made(file, f"{key}.flip_map", "get_coco_flipmap", "get_fdf_flipmap")
        elif name == "RandomHorizontalFlip":
            file.refuse(key, "validation images are never flipped")
    return data


def _metrics(file: SourceConfig) -> dict[str, Any]:
    during, final = _calls(file, "data.train_evaluation_fn"), _calls(file, "data.evaluation_fn")
    if not (during or final):
        return {}
    file.note(
        "the metrics' networks are downloaded before step 1. Where that cannot be, set "
        "task.metrics.during=[kid_dinov2] and task.metrics.final=[]"
    )

    def argument(calls: Mapping[str, Any], name: str) -> Any:
        return next((named[name] for named in calls.values() if named.get(name)), None)

    metrics = {"during": list(during), "final": list(final)}
    metrics["final_limit"] = argument(final, "data_len")
    metrics["ppl_size"] = argument(final, "upsample_size") or argument(during, "upsample_size")
    return {"metrics": metrics, "limit": argument(during, "data_len")}


def _calls(file: SourceConfig, key: str) -> dict[str, Any]:
    """Run an evaluation function on the stand-ins: each metric's name, with its arguments."""
    if (recorded := file.get(key, Any)) is None:
        return {}
    function, known = recorded, {name for names in METRICS.values() for name in names}
    try:
        with running(file.path):
            function = instantiate(recorded)
            results = function(generator=StandIn("generator"), dataloader=StandIn("dataloader"))
        if not (isinstance(results, Mapping) and results):
            raise InputError("it returns no metrics")
        if own := [
            n for n, made_by in results.items() if n not in known or type(made_by) is not dict
        ]:
            raise InputError(f"it computes {', '.join(map(str, own))} itself")
        if unknown := {name for named in results.values() for name in named} - _METRIC_ARGUMENTS:
            raise InputError(f"it passes them {', '.join(sorted(unknown))}")
    except InputError as error:
        name = getattr(getattr(function, "func", function), "__name__", name_of(recorded))
        file.refuse(key, f"the function {name} cannot be translated to metrics: {error}")
        return {}
    return dict(results)
