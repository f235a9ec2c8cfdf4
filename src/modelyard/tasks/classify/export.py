"""A trained classifier as ONNX, or as a folder that plain timm loads."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor

from modelyard.console import log
from modelyard.errors import InputError, ModelyardError
from modelyard.runs.files import write_json
from modelyard.runs.folder import WEIGHTS
from modelyard.runs.weights import ONNX, Weights, load_strictly
from modelyard.tasks.classify.model import Classifier
from modelyard.vision import onnx
from modelyard.vision.geometry import geometry_of

_TOLERANCE = 1e-3  # in probability


def restore(card: Mapping[str, Any], tensors: dict[str, Tensor]) -> Classifier:
    return load_strictly(Classifier(card), tensors).eval()


@torch.no_grad()
def _require_agreement(model: Classifier, images: Tensor, logits: Tensor, what: str) -> None:
    gap = float((model(model.normalise(images)).softmax(1) - logits.softmax(1)).abs().max())
    if not gap <= _TOLERANCE:
        raise ModelyardError(f"the export's probabilities under {what} are off by {gap:.2g}")
    log.info(f"checked under {what}: probabilities agree to {gap:.0e}")


def to_onnx(card: Mapping[str, Any], tensors: dict[str, Tensor], folder: Path) -> None:
    model, images = restore(card, tensors), onnx.noise(card, 3)
    onnx.write(model, card, folder / ONNX, ["logits"], labels=json.dumps(card["classes"]))
    _require_agreement(model, images, open_onnx(card, folder / ONNX)(images), "onnxruntime")


def open_onnx(card: Mapping[str, Any], path: Path) -> Callable[[Tensor], Tensor]:
    """A function from uint8 NHWC images to logits."""
    outputs = onnx.open_onnx(card, path)
    return lambda images: outputs(images)[0]


def to_timm(card: Mapping[str, Any], tensors: dict[str, Tensor], folder: Path) -> None:
    spec, view, classes = card["backbone"], card["input"], card["classes"]
    if spec["library"] != "timm":
        raise InputError("only a timm backbone can be exported as hf. Use safetensors or onnx.")
    if spec.get("group_norm") or card.get("feature_norm") or geometry_of(view) == "garden":
        raise InputError(
            "timm cannot describe this model's private normalisation or Garden's resizing. "
            "Export as safetensors or onnx."
        )
    model = restore(card, tensors)
    theirs = timm.create_model(spec["architecture"], num_classes=len(classes), **spec["options"])
    layer, state = theirs.pretrained_cfg.get("classifier"), theirs.state_dict()
    names = {f"{layer}.{part}": f"head.{part}" for part in ("weight", "bias")}
    names |= {name: f"backbone.{name}" for name in model.backbone.state_dict()}
    if names.keys() != state.keys() or any(
        state[a].shape != tensors[b].shape for a, b in names.items()
    ):
        raise InputError(
            f"timm's {spec['architecture']} ends in more than one linear layer, so it cannot "
            "hold this head. Export as safetensors or onnx."
        )
    renamed = {name: tensors[ours] for name, ours in names.items()}
    Weights({**card, "names": names}, renamed).write(folder / WEIGHTS)
    architecture = spec["architecture"].split(".")[0]
    pretrained_cfg = {
        "input_size": [3, view["size"], view["size"]],
        "crop_pct": view["crop"],
        "num_classes": len(classes),
        **{key: view[key] for key in ("interpolation", "mean", "std")},
        **{key: theirs.pretrained_cfg.get(key) for key in ("classifier", "first_conv")},
    }
    config = {"architecture": architecture, "num_classes": len(classes), "label_names": classes}
    config |= {"model_args": spec["options"], "pretrained_cfg": pretrained_cfg}
    write_json(folder / "config.json", config)
    images = onnx.noise(card, 3)
    loaded = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    _require_agreement(model, images, loaded(model.normalise(images)), "timm")
