"""The settings that shape an output, kept the same for a folder from release to release."""

import json
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, TypeVar, cast

import xxhash

from modelyard.anonymizer import generator_config, video_config
from modelyard.anonymizer.config import AnonymizeJob
from modelyard.anonymizer.destination import digest
from modelyard.config.dump import differences
from modelyard.config.section import Section
from modelyard.console import log
from modelyard.errors import listing
from modelyard.tasks.inpaint.checkpoint.config import is_checkpoint

_S = TypeVar("_S", bound=Section)
_MODEL_FILES = (".safetensors", ".onnx", ".bin", "config.json")

# Release 0.2.0 saved no defaults. Its digests hold these keys in this order, so never edit them.
_FIRST_RELEASE = "0.2.0"
_FIRST_DEFAULTS: dict[str, Any] = {
    "version": 1,
    "job": "anonymize",
    "target": "bodies",
    "method": "auto",
    "fill": "grey",
    "bodies.detector": "facebook/detr-resnet-50",
    "bodies.threshold": 0.3,
    "bodies.margin": 0.02,
    "bodies.size": "auto",
    "bodies.method": None,
    "faces.detector": "opencv/face_detection_yunet",
    "faces.threshold": 0.3,
    "faces.margin": 0.25,
    "faces.size": "auto",
    "faces.method": None,
    "detections": None,
    "tile": 1280,
    "runs": [],
    "truncation": 0.7,
    "multi_modal": False,
    "seed": 0,
    "video.sound": True,
    "video.bridge": 1.0,
    "review_originals": False,
}

ADDED_KEYS: dict[str, Any] = {
    "coco.bodies": [],
    "coco.faces": [],
    "coco.images": None,
    "coco.match": "path",
    "coco.bbox": "auto",
    "coco.units": "auto",
    "coco.angle": None,
    "coco.orientation": "auto",
    "coco.resized": False,
    "subjects": {},
    "bodies.shape": "box",
    "faces.shape": "box",
    "faces.sideways": False,
    "closer": False,
    "segmenter": "facebook/sam2.1-hiera-tiny",
    "feather": 0.0,
    **video_config.ADDED_KEYS,
    **generator_config.ADDED_KEYS,
}
"""Every later key that shapes an output, with the value that gives the behaviour before it."""


def values_of(job: AnonymizeJob) -> dict[str, Any]:
    """The settings that shape an output, by dotted key."""
    values = job.model_dump(mode="json")
    return {key: reduce(getitem, key.split("."), values) for key in _FIRST_DEFAULTS | ADDED_KEYS}


def with_defaults(job: AnonymizeJob, saved: Mapping[str, Any]) -> AnonymizeJob:
    """The job with a folder's saved defaults for the keys that the user did not set."""
    given = job.model_dump(exclude_unset=True)
    if not saved and not any(is_checkpoint(Path(run)) for run in job.runs):
        # A DeepPrivacy2 config describes its generators in full, which release 0.2.0 ignored.
        for subject in ("bodies", "faces"):
            if getattr(job.generator, subject).size:
                del given["generator"][subject]
    filled = _fill(job, given, _nested(_FIRST_DEFAULTS | ADDED_KEYS | dict(saved)))
    if kept := differences(values_of(job), values_of(filled)):
        lines = [f"{key}: {old} (now {new})" for key, (new, old) in kept.items()]
        log.info(f"The folder keeps the defaults that it began with:{listing(lines)}")
    in_crops = filled.generator.faces.crop and filled.method_for("faces") == "generate"
    if in_crops and "margin" not in job.faces.model_fields_set:
        # In DeepPrivacy2's crops, the hole is the detector's box.
        return filled.model_copy(update={"faces": filled.faces.model_copy(update={"margin": 0.0})})
    return filled


def _fill(section: _S, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> _S:
    values = {}
    for name, value in section:
        if isinstance(value, Section):
            values[name] = _fill(value, given.get(name, {}), defaults.get(name, {}))
        elif name in defaults and name not in given:
            values[name] = getattr(section.replace(**{name: defaults[name]}), name)
        else:
            values[name] = value
    # A default stays unset, since only a threshold that the user sets filters given detections.
    return cast(_S, type(section).model_construct(set(given), **values))


def fingerprint(job: AnonymizeJob, corrected: bool = False) -> str:
    """A digest of everything that shapes an output, except its input.

    `corrected` says that release 0.2.0 misread the detections, so that its outputs are redone.
    """
    values = values_of(job)
    parts: list[Any] = [_FIRST_RELEASE, _nested({key: values[key] for key in _FIRST_DEFAULTS})]
    parts += [(key, values[key]) for key, before in ADDED_KEYS.items() if values[key] != before]
    parts += [
        "threshold" in search.model_fields_set for search in job.searches.values() if job.detections
    ]
    if corrected:
        parts.append("corrected")
    detectors = [search.detector for search in job.searches.values()]
    named = [job.detections, job.coco.images, *job.runs, *detectors, job.segmenter]
    named.append(job.generator.pose)
    for path in map(Path, filter(None, named)):
        if path.is_file():
            parts.append(digest(path))
        weights = [each for each in sorted(path.rglob("*")) if each.name.endswith(_MODEL_FILES)]
        parts += [(each.stat().st_size, each.stat().st_mtime_ns) for each in weights]
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


def _nested(dotted: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in dotted.items():
        *sections, name = key.split(".")
        reduce(lambda branch, section: branch.setdefault(section, {}), sections, tree)[name] = value
    return tree
