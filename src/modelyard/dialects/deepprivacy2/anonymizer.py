"""DeepPrivacy2's anonymiser configs, and those of its generators that need no training."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from pydantic import NonNegativeFloat, PositiveInt

from modelyard.config.trust import is_trusted
from modelyard.data.storage.walk import is_run
from modelyard.dialects.deepprivacy2 import generators
from modelyard.dialects.deepprivacy2.calls import DUMMIES, made, run_folder
from modelyard.dialects.python import read_python
from modelyard.dialects.source_config import SourceConfig, Translation
from modelyard.dialects.stand_ins import name_of
from modelyard.tasks.inpaint.checkpoint.config import NO_HINTS

# The target, their models, and the section that says how bodies are cropped.
_DETECTORS = {
    "FaceDetector": ("faces", "DSFD", None),
    "CSEPersonDetector": ("bodies", "Mask R-CNN and DensePose", "cse_post_process_cfg"),
    "CSeMaskFaceDetector": ("both", "Mask R-CNN, DensePose and DSFD", "cse_post_process_cfg"),
    "MaskRCNNVitPose": ("bodies", "Mask R-CNN", "post_process_cfg"),
}
# The first that is set counts. No detector here gives surface embeddings.
_GENERATORS = {
    "bodies": ("person_G_cfg", "cse_person_G_cfg"),
    "faces": ("face_G_cfg",),
    "vehicles": ("car_G_cfg",),
}
_FILLS = {"constant": "grey", "rand": "noise"}
Job = dict[str, Any]


def translate(file: SourceConfig) -> Translation:
    job: Job = {"job": "anonymize", "bodies": {}, "faces": {}, "runs": [], "generator": {}}
    logging = ("logger_backend", "wandb_project", "experiment_name")
    file.ignored("the anonymiser logs no metrics", *(f"common.{key}" for key in logging))
    file.get("common.output_dir", str)
    if name_of(file.peek("generator")) in DUMMIES:
        job["method"] = _dummy(file, job)
    wrapped = made(file, "anonymizer", "Anonymizer")
    detector = "anonymizer.detector" if wrapped else "detector"
    if wrapped:
        file.get("detector", Any)  # the anonymiser's is a reference to it
    if kind := made(file, detector, *_DETECTORS):
        crops = _detector(file, detector, kind, job)
        for subject, crop in crops.items() if wrapped else ():
            _hide(file, subject, crop, job)
        if wrapped and kind == "CSeMaskFaceDetector":
            _vehicles(file, detector, job)
    if wrapped:
        keys = [f"anonymizer.{key}" for keys in _GENERATORS.values() for key in keys]
        file.ignored(
            "another generator hides these, or this detector does not find them",
            *(key for key in keys if not file.is_read(key)),
        )
        file.ignored("detections are always cached", "anonymizer.load_cache")
    return Translation(job)


def _detector(file: SourceConfig, key: str, kind: str, job: Job) -> dict[str, dict[str, Any]]:
    """Fills in how each subject is found. Returns how it is cropped."""
    job["target"], theirs, section = _DETECTORS[kind]
    threshold, crops = file.get(f"{key}.score_threshold", float, 0.3), {}
    if section:
        job["bodies"] = {"threshold": threshold}
        crops["bodies"] = _body_crops(file, f"{key}.{section}", job)
    if job["target"] != "bodies":
        own = f"{key}.face_detector_cfg.confidence_threshold"
        job["faces"] = {"threshold": file.get(own, float, threshold)}
        wide = file.get(f"{key}.face_post_process_cfg.fdf128_expand", bool, False)
        size = _size(file, f"{key}.face_post_process_cfg")
        crops["faces"] = {"crop": "fdf128" if wide else "fdf256", **size}
    ours = " and ".join(f"{subject}.detector" for subject in crops)
    file.note(f"in the place of {theirs}, the native config has {ours}; scores may differ")
    if kind == "MaskRCNNVitPose":
        file.note("generator.pose takes the place of ViTPose-H, if the generator takes keypoints")
    classes = f"{key}.mask_rcnn_cfg.class_filter"
    if section and (labels := file.get(classes, list[str])) and "person" not in labels:
        file.refuse(classes, "people are always searched for. Use target=none to leave them")
    models = ("mask_rcnn_cfg", "cse_cfg", "face_detector_cfg")
    file.ignored("the detector is replaced", *(f"{key}.{model}" for model in models))
    file.ignored("detections are cached with the outputs", f"{key}.cache_directory")
    return crops


def _size(file: SourceConfig, key: str) -> dict[str, Any]:
    size = file.get(f"{key}.target_imsize", tuple[PositiveInt, PositiveInt])
    return {"size": size} if size else {}


def _body_crops(file: SourceConfig, key: str, job: Job) -> dict[str, Any]:
    for name, usual in (("percentage_background", 0.3), ("axis_minimum_expansion", 0.1)):
        file.only(f"{key}.exp_bbox_cfg.{name}", (usual,), f"crops are FDH's, which has {usual}")
    if (margin := file.get(f"{key}.dilation_percentage", NonNegativeFloat, 0.02)) != 0.02:
        job["bodies"]["margin"] = margin
        file.note("dilation_percentage is bodies.margin. A generator's hole has at least 0.02")
    file.ignored("nobody is filtered out, and the smallest are masked", f"{key}.exp_bbox_filter")
    surfaces = (f"{key}.iou_combine_threshold", f"{key}.normalize_embedding")
    file.ignored("no detector here gives surface embeddings", *surfaces)
    file.ignored("generator.pose_threshold decides which keypoints show", f"{key}.kp_vis_thr")
    file.ignored("limbs are drawn for a generator that takes them", f"{key}.insert_joint_map")
    return {"crop": "fdh", **_size(file, key)}


def _hide(file: SourceConfig, subject: str, crop: dict[str, Any], job: Job) -> None:
    keys = (f"anonymizer.{key}" for key in _GENERATORS[subject])
    key = next((key for key in keys if file.peek(key)), None)
    if key is None:
        method = job["bodies"].get("method", "mask")
        fate = "painted with their bodies, or blurred" if method == "generate" else "hidden"
        file.note(f"the file has no generator for {subject}: they are {fate}, not left visible")
        job[subject] |= {} if method == "generate" else {"method": method}
    elif named := _named_config(file, key):
        is_dummy = name_of(named.peek("generator")) in DUMMIES
        job[subject]["method"] = _dummy(named, job) if is_dummy else "generate"
        if not is_dummy:
            job["generator"][subject] = _network(named) | crop
            job["runs"].append(_weights(named, file.get("common.output_dir", str, "outputs")))
        _finish(named, file)


def _vehicles(file: SourceConfig, detector: str, job: Job) -> None:
    key = "anonymizer.car_G_cfg"
    if not file.peek(key) or not (named := _named_config(file, key)):
        return
    if name_of(named.peek("generator")) not in DUMMIES:
        file.refuse(key, "only people can be generated. Name a blur, pixelation or mask-out config")
        return
    listed = file.get(f"{detector}.mask_rcnn_cfg.class_filter", list[str], [])
    labels = [label for label in listed if label != "person"]
    if not labels:
        file.note("vehicles are hidden too. DeepPrivacy2 finds only those in its class_filter")
    search = {"threshold": job["bodies"]["threshold"], "labels": labels}
    job["subjects"] = {"vehicles": search | {"method": _dummy(named, job)}}
    _finish(named, file)


def _named_config(file: SourceConfig, key: str) -> SourceConfig | None:
    named = Path(file.get(key, str, ""))
    if (path := _in_checkout(file, named)) is None:
        file.error(key, f"there is no file {named}, from here or from above the config.")
        return None
    if not (is_trusted() or (file.path and file.path.suffix.lower() == ".py")):
        file.error(key, f"{named} is code, and this config is not. To run it, add --trust-code.")
        return None
    config = SourceConfig([read_python(path)], [], {}, file.problems, path)
    config.resolve_references()
    if config.peek("generator") is None:
        file.error(key, f"{named} has no section generator.")
        return None
    return config


def _in_checkout(file: SourceConfig, named: Path) -> Path | None:
    """A config's paths count from the checkout, which is one of the folders above it."""
    above = file.path.absolute().parents if file.path else ()
    places = (folder / named for folder in (Path(), *above))
    return next(filter(os.path.isfile, places), None)  # Path.is_file raises if a name is too long.


def _finish(named: SourceConfig, file: SourceConfig) -> None:
    """Refuse the keys of a generator that were not understood, and pass its notes on."""
    named.ignored("it is for training", *(name for name in named.names() if name != "generator"))
    named.account()
    file.notes += [note for note in named.notes if note not in file.notes]


def _network(config: SourceConfig) -> dict[str, Any]:
    """What a checkpoint's tensors do not tell of a generator."""
    section = generators.translate(config)
    size = config.validated("data.imsize", tuple[PositiveInt, PositiveInt])
    told = {key: section.get(key, no) for key, no in (NO_HINTS | {"legacy_skips": False}).items()}
    return told | {"clamp": section.get("clamp") or 0, "size": size}


def _weights(config: SourceConfig, root: str) -> str:
    """The run that training the config writes, or else the checkpoint that it names."""
    assert config.path
    run, url = run_folder(config.path, root), config.validated("common.model_url", str)
    if is_run(Path(run)):
        return run
    if not url:
        config.note(f"no generator is shipped: train {config.path} into {run}, or give --run FILE")
        return run
    if local := _in_checkout(config, Path(url)):
        return str(local)
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    home = Path(os.environ.get("TORCH_HOME") or caches / "torch").expanduser()
    cached = home / "hub/checkpoints" / Path(urlparse(url).path).name
    if cached.is_file():
        return str(cached)
    config.note(
        f"nothing is downloaded. Without --run FILE, the generator of {config.path.name} must be "
        f"a run in {run}, or the checkpoint in DeepPrivacy2's cache, {cached}"
    )
    return run


def _dummy(config: SourceConfig, job: Job) -> str:
    method = DUMMIES[str(made(config, "generator", *DUMMIES))]
    if method == "pixelate":
        size = config.validated("generator.pixelation_size", PositiveInt)
        config.ignored("the cells follow the size of what is hidden", "generator.pixelation_size")
        config.note(f"pixelation_size={size} has no effect: cells follow each region's size")
    elif method == "blur":
        config.note("the strength of blur follows each person's size")
    elif (noise := config.get("generator.noise", str, "constant")) not in _FILLS:
        config.refuse("generator.noise", f"it is {' or '.join(_FILLS)}, not {noise!r}")
    elif job.setdefault("fill", _FILLS[noise]) != _FILLS[noise]:
        config.refuse("generator.noise", "all that is masked has one fill")
    return method
