"""A trained classifier as ONNX, or as a folder that plain timm or transformers loads."""

import copy
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from modelyard import hub
from modelyard.console import log
from modelyard.engine.device.hardware import choose_device, without_tf32
from modelyard.errors import InputError, ModelyardError, counted
from modelyard.runs.export import snippets
from modelyard.runs.export.model_card import ModelInfo
from modelyard.runs.files import read_json, write_json
from modelyard.runs.folder import WEIGHTS
from modelyard.runs.log import with_interval
from modelyard.runs.weights import ONNX, Weights, load_strictly
from modelyard.tasks.image.classify.model import Classifier, ClassifierCard
from modelyard.vision import onnx
from modelyard.vision.backbones import backbone, own, towers
from modelyard.vision.transforms import EvalTransform

_OTHERS = "Export as safetensors or onnx."
LINEAR_INSTEAD = (
    "The hf format cannot hold the head that the run chose, so this is the run's linear probe."
)


def restore(card: ClassifierCard, tensors: dict[str, Tensor]) -> Classifier:
    return load_strictly(Classifier(card), tensors).eval()


def to_onnx(card: ClassifierCard, tensors: dict[str, Tensor], folder: Path) -> None:
    model = restore(card, tensors)
    onnx.write(model, card, folder / ONNX, ["logits"], labels=json.dumps(card["classes"]))
    _require_agreement(model, card, onnx.open_onnx(card, folder / ONNX), "onnxruntime")


def plain_part(trained: Weights) -> Weights:
    """What timm and transformers can hold: of a rich head, the linear probe fitted beside it."""
    if "unknown" in trained.card:
        log.info("The hf format cannot tell unknown images. safetensors and onnx can.")
        trained = replace(
            trained,
            card={k: v for k, v in trained.card.items() if k != "unknown"},
            tensors={k: v for k, v in trained.tensors.items() if not k.startswith("unknown.")},
        )
    if "rich_heads" not in trained.card:
        return trained
    log.warning(f"{LINEAR_INSTEAD} safetensors and onnx keep the run's own head.")
    for name, values in trained.card.get("linear_scores", {}).items():
        shown = with_interval(values)
        log.info(f"the exported model on {name} ({counted(values['count'], 'sample')}): {shown}")
    return replace(
        trained,
        card={"linear_scores": {}}
        | {k: v for k, v in trained.card.items() if k not in ("rich_heads", "layers")},
        tensors={k: v for k, v in trained.tensors.items() if not k.startswith("rich.")},
    )


def to_hf(card: ClassifierCard, tensors: dict[str, Tensor], folder: Path) -> None:
    spec, view = card["backbone"], card["input"]
    obstacles = {
        "Model Garden's network": spec["library"] == "garden",
        "Model Garden's resizing": EvalTransform.of(view).geometry != "standard",
        "a backbone that was given in Python": spec["library"] == own.LIBRARY,
        "the window for 16-bit and float images": view.get("window"),
        "the GroupNorm of a private run": spec.get("group_norm"),
        "a private head, which scales its features to one length": card.get("feature_norm"),
    }
    if found := [what for what, present in obstacles.items() if present]:
        raise InputError(f"transformers and timm cannot describe {found[0]}. {_OTHERS}")
    model = restore(card, tensors)
    if _for_transformers(card):
        with hub.loading("transformers", "This export") as transformers:
            _write_transformers(transformers, model, card, folder)
        _require_agreement(model, card, open_transformers(card, folder), "transformers")
        return
    if spec["library"] == "transformers":
        spec, converted = towers.as_timm(model.backbone.model, view["size"])
        tensors = {f"backbone.{name}": tensor for name, tensor in converted.items()}
        tensors |= model.head.state_dict(prefix="head.")
    _write_timm({**card, "backbone": spec}, tensors, folder)
    loaded = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    _require_agreement(model, card, lambda images: [loaded(model.normalise(images))], "timm")


def _for_transformers(card: ClassifierCard) -> bool:
    spec = card["backbone"]
    return spec["library"] == "transformers" and spec["architecture"] not in towers.ARCHITECTURES


def hf_info(info: ModelInfo, card: ClassifierCard, name: str) -> ModelInfo:
    info.library, info.snippet = (
        "timm",
        snippets.TIMM.format(source=snippets.quoted(f"local-dir:{name}")),
    )
    if _for_transformers(card):
        info.library, info.snippet = (
            "transformers",
            snippets.PIPELINE.format(path=snippets.quoted(name)),
        )
    info.remark = (
        "This library resamples a photo in other steps than the run did, which moves the scores a "
        "little. `modelyard predict` on this folder resamples as the run did."
    )
    return info


def open_transformers(card: ClassifierCard, path: Path, device: str = "auto") -> onnx.Outputs:
    backbone.refuse_references(read_json(path / "config.json"))
    with hub.loading("transformers", f"The export {path}") as transformers:
        kind = transformers.AutoModelForImageClassification
        try:
            model = hub.load(kind, path, trust_remote_code=False, use_safetensors=True)
        except Exception as error:  # transformers fails in many ways on a damaged folder
            raise InputError(
                f"{path} cannot be loaded: {hub.cause_of(error)}\nExport the run again."
            ) from error
    model.to(place := choose_device(device))

    @torch.no_grad()
    @without_tf32()
    def outputs(images: Tensor) -> list[Tensor]:
        return [model(onnx.normalise(card, images).to(place)).logits.cpu()]

    return outputs


@torch.no_grad()
def _require_agreement(
    model: Classifier, card: ClassifierCard, exported: onnx.Outputs, library: str
) -> None:
    images = onnx.noise(card, 3)
    gap = onnx.gap(model(model.normalise(images)), exported(images)[0])
    if not gap <= onnx.TOLERANCE:
        raise ModelyardError(
            f"under {library}, {card['backbone']['architecture']} computes other logits: they are "
            f"off by {gap:.2g} of the largest. Choose another format."
        )
    log.info(f"checked under {library}: the logits agree to {gap:.0e} of the largest")


def _write_timm(card: ClassifierCard, tensors: dict[str, Tensor], folder: Path) -> None:
    spec, view, classes = card["backbone"], card["input"], card["classes"]
    theirs = timm.create_model(spec["architecture"], num_classes=len(classes), **spec["options"])
    state, layers = theirs.state_dict(), theirs.pretrained_cfg.get("classifier")
    names = {
        name.removeprefix("backbone."): name for name in tensors if name.startswith("backbone")
    }
    # A distilled model has two heads, and averages them.
    for layer in layers if isinstance(layers, tuple | list) else [layers]:
        names |= {f"{layer}.{part}": f"head.{part}" for part in ("weight", "bias")}
    if names.keys() != state.keys() or any(
        state[name].shape != tensors[ours].shape for name, ours in names.items()
    ):
        raise InputError(f"timm's {spec['architecture']} has no plain linear head. {_OTHERS}")
    renamed = {name: tensors[ours].clone() for name, ours in names.items()}
    Weights({**card, "names": names}, renamed).write(folder / WEIGHTS)
    pretrained_cfg = {
        "input_size": [3, view["size"], view["size"]],
        "fixed_input_size": "img_size" in spec["options"],
        "crop_pct": 1.0 if view["crop"] == "whole" else view["crop"],
        "crop_mode": "squash" if view["crop"] == "whole" else "center",
        "num_classes": len(classes),
        **{key: value for key, value in view.items() if key in ("interpolation", "mean", "std")},
        **{key: theirs.pretrained_cfg.get(key) for key in ("classifier", "first_conv")},
    }
    config = {
        "architecture": spec["architecture"].split(".")[0],
        "model_args": spec["options"],
        "num_classes": len(classes),
        "label_names": classes,
        "pretrained_cfg": pretrained_cfg,
    }
    write_json(folder / "config.json", config)


def _write_transformers(
    transformers: Any, model: Classifier, card: ClassifierCard, folder: Path
) -> None:
    ours: Any = model.backbone.model
    view, config, state = card["input"], copy.deepcopy(ours.config), ours.state_dict()
    config.id2label = dict(enumerate(card["classes"]))
    config.label2id = {name: number for number, name in config.id2label.items()}
    config.problem_type = None  # the base's may have been multi-label
    # Their classifiers take only the size that the position embeddings are for.
    stored = state.get(key := "embeddings.position_embeddings")
    if stored is not None and hasattr(ours.embeddings, "interpolate_pos_encoding"):
        state[key] = towers.positions(ours, stored.shape[1], view["size"])
        config.image_size = view["size"]
    refusal = InputError(
        f"transformers has no {config.model_type} classifier with a plain linear head. {_OTHERS}"
    )
    kind = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING.get(type(config), None)
    if kind is None:
        raise refusal
    theirs = (kind[0] if isinstance(kind, tuple) else kind)(config)
    inside = set(theirs.base_model.modules())
    added = [m for m in theirs.modules() if m not in inside and [*m.parameters(recurse=False)]]
    fits = theirs.base_model.state_dict().keys() == state.keys()
    if not fits or len(added) != 1 or not isinstance(head := added[0], nn.Linear):
        raise refusal
    theirs.base_model.load_state_dict(state)
    # DINOv2's head reads the mean of the patches too, after the class token.
    weight = nn.functional.pad(model.head.weight, (0, head.in_features - model.width))
    head.load_state_dict({"weight": weight, "bias": model.head.bias})
    theirs.save_pretrained(folder)
    # Of transformers' processors, BiT's is the plain one: resize the short side, crop the centre.
    square, crop = {"height": view["size"], "width": view["size"]}, view["crop"]
    transformers.BitImageProcessor(
        size=square if crop == "whole" else {"shortest_edge": round(view["size"] / crop)},
        crop_size=square,
        image_mean=view["mean"],
        image_std=view["std"],
    ).save_pretrained(folder)
