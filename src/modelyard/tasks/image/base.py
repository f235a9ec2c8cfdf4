"""What classify and multitask share: a backbone, its input, its frozen features and its card."""

import json
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from modelyard.config.paths import Written
from modelyard.console import log
from modelyard.data.dataset.image_set import ImageSet
from modelyard.data.dataset.load import Splits
from modelyard.data.dataset.window import WindowFinder
from modelyard.data.stream import Stream
from modelyard.engine.config import Config
from modelyard.engine.device.hardware import DTYPES
from modelyard.engine.init_from import source_card
from modelyard.engine.scorer import Scorer
from modelyard.engine.task import Predictor, Task, Workbench
from modelyard.errors import InputError
from modelyard.runs.export import snippets
from modelyard.runs.export.model_card import ModelInfo, Quantized
from modelyard.runs.schema import Panel, Results
from modelyard.runs.weights import Weights
from modelyard.supplied import NO_DATA, PYTHON, supplied
from modelyard.tasks.image.panels import Explainer
from modelyard.tasks.image.scoring import ScoredSet, sample_rows
from modelyard.tasks.image.trust.checks import ClassHead, Trust
from modelyard.tasks.image.trust.facts import facts_of
from modelyard.tasks.image.trust.recipe import resolve_trust
from modelyard.vision import explain
from modelyard.vision.augment import TrainTransform
from modelyard.vision.backbones import backbone, dinov2, garden, garden_weights, own, readout
from modelyard.vision.backbones.backbone import BackboneInfo
from modelyard.vision.backbones.tf_checkpoint import TfCheckpoint
from modelyard.vision.config import AugmentConfig, ModelConfig
from modelyard.vision.geometry import INTERPOLATIONS
from modelyard.vision.onnx import Outputs, open_onnx
from modelyard.vision.own_transform import OwnTransform, without_changes
from modelyard.vision.predictor import TorchOutputs
from modelyard.vision.snippet import onnx_snippet
from modelyard.vision.spec import ImageCard, window_of
from modelyard.vision.transforms import EvalTransform, Transform
from modelyard.vision.trunk import Trunk, frozen_in

CardT = TypeVar("CardT", bound=ImageCard)

_NAMED = 20
_CHOSEN = ("layers", "rich_heads", "linear_scores", "audit")
"""The keys of a card that are known only once the heads are fitted."""
_PIPELINES = {
    **dict.fromkeys(["classify", "multilabel"], "image-classification"),
    **{"segment": "image-segmentation", "contrastive": "image-feature-extraction"},
}


class ImageTask(Task[CardT]):
    """Heads on one backbone. A subclass opens the data, adds the heads and defines the losses."""

    supports_privacy = True
    predicts_in_fp32 = True

    _predictor_class: ClassVar[type[Any]]
    _card: CardT
    _info: BackboneInfo
    _earlier: Mapping[str, Any]
    """The card of `init_from`, or an empty one."""
    source: str | None = None
    """Where the pretrained weights are."""

    def __init__(self, config: Config[Any], card: CardT | None = None) -> None:
        self.private, self._trained = config.privacy is not None, card is not None
        self._trust = Trust(self)
        self.config = config
        if card is not None:
            self._card = card
            self._windows = WindowFinder(window_of(card["input"]))
            self._open_for_evaluation()
            return
        if config.optimizers:
            raise InputError("this task has one optimiser: use optimizer, not optimizers")
        self._earlier = source_card(config)
        if "name" not in config.task.model.model_fields_set and "backbone" in self._earlier:
            model = _inherited(config.task.model, self._earlier)
            config = config.replace(task=config.task.replace(model=model))
        elif self._earlier.get("backbone", {}).get("library") == "garden":
            model = _in_variant_of(config.task.model, self._earlier["backbone"])
            config = config.replace(task=config.task.replace(model=model))
        self._info = backbone.look_up(config.task.model)
        self.source = self._info.source if config.task.model.pretrained else None
        size = config.task.image_size
        if size == "auto":
            size = self._earlier.get("input", {}).get("size", self._info.size)
        if config.task.transform and not supplied().transform:
            raise InputError(
                "task.transform describes a Python object, which is not stored. Give "
                f"modelyard.train that transform= again: {config.task.transform}"
            )
        window = config.task.window
        if window == "auto" and "input" in self._earlier:
            window = window_of(self._earlier["input"]) or "auto"
        self._windows = (
            WindowFinder(None, False, self.private) if window == "auto" else WindowFinder(window)
        )
        config = self._open_for_training(config, size)
        config = resolve_trust(config, [head.splits for head in self._class_heads()])
        if window := self._windows.window:
            self._card["input"]["window"] = list(window)
        self.config = config.fill({"task.window": window})

    @abstractmethod
    def _open_for_training(self, config: Config[Any], size: int) -> Config[Any]:
        """Open the data and make the card. Returns the config with its defaults resolved."""

    @abstractmethod
    def _open_for_evaluation(self) -> None:
        """Open the held-out data, as the card says."""

    @abstractmethod
    def _class_heads(self) -> list[ClassHead]:
        """The heads that give each image one class."""

    def _finalise(self, bench: Workbench) -> dict[str, Tensor]:
        return self._trust.finalise(bench)

    def _audit_panels(self, most: int) -> list[Panel]:
        heads = self._class_heads()
        return [panel for head in heads for panel in self._trust.panels(head.name, most)]

    @abstractmethod
    def _scored_set(self, name: str) -> ScoredSet:
        """One of `evaluations`."""

    def _sample_rows(self, sets: Results, weights: Weights | Path) -> Iterator[dict[str, Any]]:
        stored = weights if isinstance(weights, Path) else weights.tensors
        predictor = self.predictor(self._card, stored, device=self.config.runtime.device)
        for name in sets:
            if self.private and self._scored_set(name).keys.train != NO_DATA:
                log.info(f"privacy: {name} gets no rows, which would name images. Give it as DATA.")
            else:
                yield from sample_rows(predictor, name, self._scored_set(name))

    def _quantize(self, scorer: Scorer, folder: Path, kind: str, max_drop: float) -> Quantized:
        from modelyard.tasks.image.quantized import replace_with_quantized  # needs the extra

        return replace_with_quantized(scorer, self._trust, folder, kind, max_drop)

    def _explainer(self, head: str) -> Explainer:
        """It builds the model anew, since the one that trained may be sharded or compiled."""

        def draw(photos: list[Image.Image]) -> list[Image.Image]:
            if self.private or not self._final or self._card["backbone"]["library"] == own.LIBRARY:
                return []
            model, view = self._final_model, EvalTransform.of(self._card["input"])
            if (layer := explain.layer_of(model, view.size)) is None:
                return []
            images = torch.stack([view(np.array(photo))[1]["image"] for photo in photos])
            heat = torch.cat([explain.heat_maps(model, layer, head, x) for x in images.split(8)])
            return list(map(explain.overlay, images, heat))

        return draw

    @cached_property
    def _final_model(self) -> Trunk:
        assert self._final
        final = self._final()
        return self._restored(cast(CardT, final.card), final.tensors).to(self.runtime.device)

    @classmethod
    def predictor(
        cls,
        card: CardT,
        weights: dict[str, Tensor] | Path,
        device: str = "auto",
        to: Path | None = None,
        explain: bool = False,
        unknown_rate: float | None = None,
    ) -> Predictor:
        outputs = cls._runner(card, weights, device)
        return cls._predictor_class(
            card, outputs, to=to, explain=explain, unknown_rate=unknown_rate
        )

    @classmethod
    @abstractmethod
    def _restored(cls, card: CardT, tensors: dict[str, Tensor]) -> Trunk:
        """A trained model, in evaluation mode."""

    @classmethod
    def _runner(cls, card: CardT, weights: dict[str, Tensor] | Path, device: str) -> Outputs:
        if isinstance(weights, Path):
            return open_onnx(card, weights, device)
        return TorchOutputs(card, cls._restored(card, weights), device)

    def _image_card(
        self,
        config: Config[Any],
        size: int,
        crop: float | Literal["whole"],
        decode_size: int | None,
        start_sizes: list[int | None],
    ) -> ImageCard:
        if max(filter(None, start_sizes), default=0) > size:
            raise InputError(f"augment.start_size must not exceed the image size, {size}")
        log.info(f"model: {config.task.model.name} at {size} px")
        spec = self._info.spec(size, any_size=any(start_sizes))
        if spec["library"] == own.LIBRARY:
            own.describe(spec, self._info.mean, self._info.std)
        if self._earlier.get("backbone", {}).get("group_norm"):
            spec["group_norm"] = True
        return {
            "backbone": spec,
            "input": {
                "decode_size": decode_size,
                "jpeg_draft": config.task.jpeg_draft == "all",
                "crop": crop,
                "size": size,
                "interpolation": INTERPOLATIONS[config.task.geometry],
                "mean": list(self._info.mean),
                "std": list(self._info.std),
            },
        }

    def _report_data(self, title: str, splits: Splits, outputs: str, names: Sequence[str]) -> None:
        counts = ", ".join(f"{len(images):,} {name}" for name, images in splits.sets.items())
        shown = ", ".join([*names[:_NAMED], "..."] if names[_NAMED:] else names)
        log.info(f"{title}: {counts} images{outputs}{shown and ': '}{shown}")
        if self.private and splits.made:
            log.warning(
                f"privacy does not protect the images held out of {title}, which are scored "
                "without noise. Name public ones with data.val, or set data.val_fraction=0."
            )

    @cached_property
    def _feature_key(self) -> str:
        """All that shapes frozen features, but the weights and the image's pixels."""
        spec = self._card["backbone"]
        code = own.behaviour(spec) if spec["library"] == own.LIBRARY else ""
        return json.dumps([self._card["input"], spec, code], sort_keys=True)

    def _add_layers(self, model: Trunk) -> None:
        """For `build`: let a new model read the layers that its heads may choose."""
        if self._trained or self.config.task.features == "pooled":
            return
        if layers := readout.choose(model.backbone, self._card["input"]["size"]):
            self._card["layers"] = layers
            model.shape_heads(self._card)
        elif self.config.task.features == "layers":
            log.warning("This backbone has no layers that can be read, so only its output is.")

    def _restore(self, card: Mapping[str, Any]) -> None:
        ours = cast(dict[str, Any], self._card)
        for key in _CHOSEN:
            ours.pop(key, None)
        ours |= {key: card[key] for key in _CHOSEN if key in card}
        self.model.shape_heads(self._card)

    def _encode_images(
        self, bench: Workbench, title: str, stream: Stream, images: ImageSet, fp32: bool = False
    ) -> dict[str, Tensor]:
        """What the heads read of each image in a stream, as `features`."""
        model, key = self.model, f"{self._feature_key} {self.model.layers or ''}"
        # The logistic probe may be trained further, and so gets the features that steps will see.
        is_final = self.config.task.head != "logistic"
        with ExitStack() as stack:
            if is_final and self._card["backbone"]["library"] == "timm":
                dtype = torch.float32 if fp32 else DTYPES[self.runtime.precision]
                key += stack.enter_context(frozen_in(model.backbone, dtype))
            return bench.encode(
                f"features of {title}",
                stream,
                lambda batch: {"features": model.features(model.normalise(batch["image"])).float()},
                module="backbone",
                key=lambda index: f"{key} {images.content_key(index)}",
                fp32=fp32,
            )

    def _train_transform(self, config: AugmentConfig, draws: int, **options: Any) -> Transform:
        patch = backbone.patch_size(self._card["backbone"]) or 8
        base = EvalTransform.of(self._card["input"])
        if not self.config.task.transform:
            return TrainTransform(base, config, draws, patch, **options)
        then = TrainTransform(base, without_changes(config), draws, patch, **options)
        return OwnTransform(supplied().transform, then)

    @cached_property
    def _tf_checkpoint(self) -> TfCheckpoint | None:
        """What `init_from` names, if TensorFlow wrote it."""
        return TfCheckpoint.find(Path(self.config.init_from)) if self.config.init_from else None

    def _initial_weights(self, path: Path) -> Weights:
        if not (checkpoint := self._tf_checkpoint):
            return super()._initial_weights(path)
        spec, view = self._card["backbone"], self._card["input"]
        tensors = garden_weights.read(checkpoint, spec)
        log.info(
            "init_from: a TensorFlow checkpoint holds only weights. Assumed: the activation "
            f"{spec['options']['activation']}, bn_eps {spec['options']['bn_eps']:g}, the mean "
            f"{view['mean']} and std {view['std']}, and any head's classes in the data's order."
        )
        classes = [head.splits.classes for head in self._class_heads()]
        return Weights(garden_weights.card(checkpoint, classes), tensors)

    def adopt(self, card: Mapping[str, Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if not any(name.startswith("backbone.") for name in tensors):  # a plain timm file
            return {f"backbone.{name}": tensor for name, tensor in tensors.items()}
        if "rich_heads" in card and not self.config.task.solve_head:
            log.info("init_from: of its heads, only the linear ones on pooled features are taken.")
        solved = ("rich.", "unknown.")
        kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(solved)}
        return self._adopt_heads(card, kept)

    @abstractmethod
    def _adopt_heads(
        self, card: Mapping[str, Any], tensors: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """An image task's backbone, and those of its heads that mean the same here."""

    def card(self) -> CardT:
        if self.source and not (self.config.init_from or self.source.startswith(PYTHON)):
            self._card["base"] = backbone.origin(self.source)
        return self._card

    @classmethod
    def _model_info(cls, card: CardT, name: str, folder: Path, format: str) -> ModelInfo:
        kept, window = "the centre square of `crop` times the short side", ""
        if card["input"]["crop"] == "whole":
            kept = "all of it"
        if "window" in card["input"]:
            window = "Scale a 16-bit or float image so that `window` runs from 0 to 255. "
        info = ModelInfo(
            snippets.with_modelyard(name, "photo.jpg"),
            library="onnx" if format == "onnx" else "modelyard",
            pipeline=_PIPELINES.get(card["task"]),
            base=cast(ImageCard, card).get("base"),
            facts={"Architecture": card["backbone"]["architecture"], **cls._outputs(card)},
            preprocessing=["input"],
            steps=f"{window}Turn the image upright, make it RGB, and reduce its short side to at "
            f"most `decode_size`. Resize {kept} "
            "to `size`. Divide by 255, subtract `mean`, and divide by `std`.",
        )
        if card["backbone"]["library"] == own.LIBRARY and format != "onnx":
            info.remark = own.needed(card["backbone"])
        if format == "onnx":
            info.snippet, info.remark = onnx_snippet(card, name)
        info.facts = {**info.facts, **facts_of(card)}
        return info

    @classmethod
    @abstractmethod
    def _outputs(cls, card: CardT) -> dict[str, list[str]]:
        """For the model card: the names of each head's outputs, under a title."""


def _inherited(model: ModelConfig, card: Mapping[str, Any]) -> ModelConfig:
    """The backbone that a card describes, with whatever else `task.model` sets."""
    spec, view = card["backbone"], card["input"]
    options = {key: value for key, value in spec["options"].items() if "img_size" not in key}
    options.pop("in_chans", None)  # which a timm folder states
    name = spec["architecture"]
    if spec["library"] == "garden":
        name = garden.PREFIX + name
    elif spec["library"] == "transformers":  # which is known by its Hub id, if it has one
        name, options = card.get("base", {}).get("name", ""), {}
    if name == dinov2.ARCHITECTURES[model.name] or not ("/" in name or spec["library"] == "timm"):
        return model
    log.info(f"task.model: {name}, as in init_from")
    found = {"name": Written(name), "options": options, "mean": view["mean"], "std": view["std"]}
    return model.replace(**found | {"pretrained": False} | model.model_dump(exclude_unset=True))


def _in_variant_of(model: ModelConfig, spec: Mapping[str, Any]) -> ModelConfig:
    """Weights of one of Garden's two variants would load into the other, and compute wrongly."""
    options = garden.as_variant_of(model.options, spec["options"])
    if model.name != garden.PREFIX + spec["architecture"] or options == model.options:
        return model
    log.info(f"task.model: the {options.get('variant', 'legacy')} variant, as in init_from")
    return model.replace(options=options)
