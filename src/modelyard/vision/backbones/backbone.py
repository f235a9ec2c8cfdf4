"""Backbones from timm and transformers, described by JSON that rebuilds them offline."""

import difflib
import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import try_to_load_from_cache
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from modelyard import hub
from modelyard.console import log
from modelyard.errors import InputError, import_extra, listing
from modelyard.supplied import PYTHON
from modelyard.vision.backbones import dinov2, garden, own, positions
from modelyard.vision.backbones.norms import to_group_norm
from modelyard.vision.config import DINOV2_SIZE, ModelConfig
from modelyard.vision.spec import BackboneSpec, BaseModelRef

# A config or a stored card must not make a library open other files or fetch code.
_REFUSED_OPTIONS = ("checkpoint", "pretrained", "cache_dir", "implementation", "auto_map", "remote")
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
_FROM_SCRATCH = "To train from scratch, set task.model.pretrained=false."
_OURS = ("num_classes", "in_chans", "img_size", "features_only")


@dataclass(frozen=True)
class BackboneInfo:
    """What a model's name stands for: its architecture, weights and preprocessing."""

    library: str
    architecture: str
    options: dict[str, Any]
    source: str
    """Where the pretrained weights are."""
    size: int = 224
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD
    fixed_size: bool = False
    least_size: int = 0
    base: dict[str, Any] = field(default_factory=dict)
    """A transformers model's whole config, which `options` then change."""

    def spec(self, size: int, any_size: bool) -> BackboneSpec:
        """The argument of `build`, which is stored with the weights."""
        options = self.base | self.options
        if self.fixed_size:
            options |= {"img_size": size} | ({"dynamic_img_size": True} if any_size else {})
        return {"library": self.library, "architecture": self.architecture, "options": options}


def look_up(config: ModelConfig) -> BackboneInfo:
    found = _look_up(config)
    return replace(found, mean=config.mean or found.mean, std=config.std or found.std)


def _look_up(config: ModelConfig) -> BackboneInfo:
    name, options = config.name, dict(config.options)
    if refused := [key for key in options if key in _OURS or _is_refused(key)]:
        raise InputError(f"task.model.options cannot set {', '.join(refused)}")
    if name.startswith(PYTHON):
        if options:
            raise InputError("task.model.options cannot change a module of your own. Remove them.")
        if config.pretrained:
            log.info(
                "The backbone is taken to be pretrained. To train it from scratch, set "
                "task.model.pretrained=false."
            )
        return BackboneInfo(
            own.LIBRARY, name.removeprefix(PYTHON), {}, name, fixed_size=True, **own.declared()
        )
    if name.startswith(garden.PREFIX):
        architecture = name.removeprefix(garden.PREFIX)
        options = garden.settings(architecture, options)
        if config.pretrained:
            raise InputError(
                f"task.model: {name} has no published weights. Set task.model.pretrained=false."
            )
        return BackboneInfo("garden", architecture, options, name, garden.SIZES[architecture])
    if name in dinov2.ARCHITECTURES:
        architecture = dinov2.ARCHITECTURES[name]
        return BackboneInfo("timm", architecture, options, name, DINOV2_SIZE, fixed_size=True)
    plain = name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("local-dir:")
    if timm.is_model(known := plain.removeprefix("timm/")):
        try:
            found = timm.get_pretrained_cfg(known)
        except RuntimeError as error:
            tags = timm.list_pretrained(known.split(".")[0] + ".*")
            raise InputError(f"task.model: {error} There are:{listing(tags)}") from error
        return _timm(known, options, known, found.to_dict() if found else {})
    if "/" not in plain:
        near = difflib.get_close_matches(name, timm.list_models(), 3)
        hint = f" Did you mean {', '.join(near)}?" if near else ""
        raise InputError(f"task.model: {name!r} is no timm model, hub id or folder.{hint}")
    settings = _json(plain, "config.json")
    if "architecture" in settings and "model_type" not in settings:
        source = ("local-dir:" if Path(plain).is_dir() else "hf-hub:") + plain
        options = {
            k: v for k, v in settings.get("model_args", {}).items() if k != "num_classes"
        } | options
        return _timm(settings["architecture"], options, source, settings.get("pretrained_cfg", {}))
    return _transformers(plain, options, settings)


def _is_refused(key: str) -> bool:
    return any(word in key for word in _REFUSED_OPTIONS) and key != "pretrained_window_sizes"


def refuse_references(description: Mapping[str, Any]) -> None:
    if _names_more(description):
        raise InputError("the model's description names other files or code, which is refused")


def _names_more(value: Any) -> bool:
    """Whether a model's description, at any depth, points at other files, code or models."""
    if isinstance(value, Mapping):
        return any(map(_is_refused, value)) or _names_more(list(value.values()))
    if isinstance(value, list):
        return any(map(_names_more, value))
    return isinstance(value, str) and value.startswith(
        ("hf-hub:", "hf_hub:", "local-dir:", "timm_")
    )


def _timm(name: str, options: dict[str, Any], source: str, cfg: Mapping[str, Any]) -> BackboneInfo:
    return BackboneInfo(
        "timm",
        name,
        options,
        source,
        size=cfg.get("input_size", [224])[-1],
        mean=tuple(cfg.get("mean", IMAGENET_DEFAULT_MEAN)),
        std=tuple(cfg.get("std", IMAGENET_DEFAULT_STD)),
        fixed_size=cfg.get("fixed_input_size", False),
        least_size=(cfg.get("min_input_size") or [0])[-1],
    )


def _transformers(source: str, options: dict[str, Any], settings: dict[str, Any]) -> BackboneInfo:
    transformers = import_extra("transformers", "transformers", f"The model {source}")
    if settings.get("model_type") not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"task.model: transformers has no model type {settings.get('model_type')!r}, and "
            "modelyard runs no code from a model's repository. Choose another model."
        )
    with hub.loading("transformers", f"The model {source}"):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    config = getattr(config, "vision_config", config)  # of CLIP or SigLIP, the image tower
    base = {k: v for k, v in config.to_dict().items() if k[0] != "_" and not _is_refused(k)}
    for key in ("model_type", "id2label", "label2id", "dtype"):
        base.pop(key, None)
    if unknown := options.keys() - base.keys():
        raise InputError(f"task.model.options: {config.model_type} has no {', '.join(unknown)}")
    try:
        processor = _json(source, "preprocessor_config.json")
    except InputError:
        log.warning(f"{source} has no preprocessor_config.json; using ImageNet's mean and std")
        processor = {}
    size = processor.get("crop_size") or processor.get("size") or base.get("image_size", 224)
    return BackboneInfo(
        "transformers",
        config.model_type,
        options,
        source,
        size=min(filter(None, size.values())) if isinstance(size, dict) else size,
        mean=tuple(processor.get("image_mean", IMAGENET_DEFAULT_MEAN)),
        std=tuple(processor.get("image_std", IMAGENET_DEFAULT_STD)),
        base=json.loads(json.dumps(base)),
    )


def _json(source: str, name: str) -> dict[str, Any]:
    with hub.explained("task.model", source, _FROM_SCRATCH):
        return json.loads(hub.fetch_file(source, name).read_bytes())


def build(spec: BackboneSpec, source: str | None) -> tuple[nn.Module, int]:
    """A module from images to pooled features, and their width; pretrained from `source`."""
    model, width = _build(spec, source)
    if spec.get("group_norm"):
        to_group_norm(model)
    if torch.are_deterministic_algorithms_enabled():
        positions.resize_deterministically(model)
    return model, width


def origin(source: str) -> BaseModelRef:
    """For a card, once `build` has downloaded them: the Hub's id and commit of the weights."""
    name = source.removeprefix("hf-hub:").removeprefix("local-dir:")
    if timm.is_model(source):
        name = getattr(timm.get_pretrained_cfg(source), "hf_hub_id", None) or source
    revision = None
    if "/" in name and not Path(name).is_absolute():
        found = (try_to_load_from_cache(name, file) for file in _WEIGHT_FILES)
        revision = next((Path(each).parent.name for each in found if isinstance(each, str)), None)
    # Of a folder, only its name: cards are published, and these weights no longer need it.
    return {"name": Path(name).name if name[0] == "/" else name, "revision": revision}


def patch_size(spec: BackboneSpec) -> int | None:
    named = spec["architecture"].partition("patch")[2].split("_")[0]
    return spec["options"].get("patch_size") or (int(named) if named.isdigit() else None)


def initialise_head(spec: BackboneSpec, head: nn.Linear) -> None:
    """Give a new head the initial weights that its architecture prescribes, if it does."""
    if spec["library"] == "garden":
        garden.initialise_head(spec["architecture"], spec["options"], head)


def _build(spec: BackboneSpec, source: str | None) -> tuple[Any, int]:
    architecture, options = spec["architecture"], spec["options"]
    refuse_references({"architecture": architecture, **options})
    if spec["library"] == own.LIBRARY:
        return own.build(spec)
    try:
        if spec["library"] == "transformers":
            pooled = _Pooled(architecture, options, source)
            return pooled, pooled.width
        if spec["library"] == "garden":
            model: Any = garden.build(architecture, options)
        elif source is None or source in dinov2.ARCHITECTURES:
            model = timm.create_model(architecture, num_classes=0, **options)
            if source:
                dinov2.load_pretrained(model, source)
        else:
            model = timm.create_model(source, pretrained=True, num_classes=0, **options)
    except TypeError as error:
        raise InputError(f"task.model: {architecture} refuses its options: {error}") from error
    except (OSError, RuntimeError, ValueError, AssertionError) as error:
        raise hub.unavailable("task.model", source or architecture, error, _FROM_SCRATCH) from error
    return model, model.head_hidden_size


class _Pooled(nn.Module):
    """A transformers vision model, reduced to one vector for each image."""

    def __init__(self, model_type: str, options: Mapping[str, Any], source: str | None) -> None:
        super().__init__()
        transformers = import_extra("transformers", "transformers", f"A {model_type} model")
        config = transformers.AutoConfig.for_model(model_type, **options)
        kind = transformers.MODEL_MAPPING[type(config)]
        kind = kind[0] if isinstance(kind, tuple) else kind
        if kind.main_input_name != "pixel_values":
            raise InputError(f"task.model: {model_type} is not a vision model")
        # ViT's pooler is a layer that its classification checkpoints leave untrained.
        has_layer = "add_pooling_layer" in inspect.signature(kind).parameters
        extra = {"add_pooling_layer": False} if has_layer and model_type in ("vit", "deit") else {}
        if source:
            self.model = _pretrained(kind, source, config=config, **extra)
        else:
            self.model = kind(config, **extra)
        resizes = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self.arguments = {"interpolate_pos_encoding": True} if resizes else {}
        side = getattr(config, "image_size", 64)
        with torch.no_grad():
            self.width = self.eval()(torch.zeros(1, 3, side, side)).shape[1]

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=images, **self.arguments)
        if (pooled := getattr(output, "pooler_output", None)) is not None:
            return pooled.flatten(1)
        hidden = output.last_hidden_state
        return hidden.mean((2, 3)) if hidden.ndim == 4 else hidden[:, 0]


def _pretrained(kind: Any, source: str, **arguments: Any) -> nn.Module:
    """Unlike `hub.load`, this lets weights be missing: options may add layers."""
    with hub.loading("transformers", f"The model {source}"):
        model, found = kind.from_pretrained(
            source, dtype=torch.float32, output_loading_info=True, use_kernels=False, **arguments
        )
    if missing := sorted(found["missing_keys"]):
        log.warning(f"{source} lacks these weights, which start at random:{listing(missing)}")
    if unused := sorted({key.split(".")[0] for key in found["unexpected_keys"]}):
        log.info(f"Not used from {source}: {', '.join(unused)}")
    return model


def stages(backbone: nn.Module) -> list[list[str]]:
    """Parameter names from input to output: the stem, then each stage or transformer block.

    A final norm or pooling layer belongs to the last stage.
    """
    if isinstance(backbone, own.OwnBackbone):
        return backbone.stages()
    names = [name for name, _ in backbone.named_parameters()]
    if matcher := getattr(backbone, "group_matcher", None):
        groups = timm.models.group_parameters(backbone, matcher(coarse=True))
        return [groups[number] for number in sorted(groups)]
    if not (prefix := block_list(backbone)):
        return [names]
    found: dict[int, list[str]] = {}
    stage = -1
    for name in names:
        if name.startswith(f"{prefix}."):
            stage = int(name[len(prefix) + 1 :].split(".")[0])
        found.setdefault(stage, []).append(name)
    return list(found.values())


def block_list(backbone: nn.Module) -> str | None:
    """The name of the ModuleList with the most parameters, if there is any."""
    sizes = {
        name: sum(parameter.numel() for parameter in module.parameters())
        for name, module in backbone.named_modules()
        if isinstance(module, nn.ModuleList)
    }
    return max(sizes, key=sizes.__getitem__, default=None)
