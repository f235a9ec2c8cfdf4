"""The inpainting GAN as a Task."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from modelyard.console import log
from modelyard.data.stream import Stream
from modelyard.engine.device.hardware import DTYPES
from modelyard.engine.task import Evaluation, Predictor, Task, Update
from modelyard.errors import InputError
from modelyard.runs.export import snippets
from modelyard.runs.export.model_card import ModelInfo
from modelyard.runs.schema import GalleryItem, Panel, Results, gallery
from modelyard.runs.weights import Weights
from modelyard.tasks.inpaint import growing, recipe
from modelyard.tasks.inpaint.checkpoint.config import is_checkpoint
from modelyard.tasks.inpaint.checkpoint.weights import read_for_training
from modelyard.tasks.inpaint.config import InpaintConfig
from modelyard.tasks.inpaint.data.dataset import CropDataset
from modelyard.tasks.inpaint.metrics.scoring import GanScorer
from modelyard.tasks.inpaint.model.networks import Gan, InpaintCard
from modelyard.tasks.inpaint.model.projected import FrozenBackbone
from modelyard.tasks.inpaint.objective import Objective

_ROWS = "Rows: the crop, what the generator saw, and two repaintings"


def _backbones(model: nn.Module) -> dict[str, FrozenBackbone]:
    return {name: each for name, each in model.named_modules() if isinstance(each, FrozenBackbone)}


def _pretrained(model: nn.Module) -> dict[str, FrozenBackbone]:
    return {name: each for name, each in _backbones(model).items() if each.pretrained}


class InpaintTask(Task[InpaintCard]):
    """Trains a generator to fill the holes of crops, against a discriminator."""

    config_class = InpaintConfig
    predicts_in_fp32 = True
    config: recipe.InpaintRun
    model: Gan

    def __init__(self, config: recipe.InpaintRun, card: InpaintCard | None = None) -> None:
        self.data = data = CropDataset(config.task, card)
        height, width = data.card["size"]
        size = height, width
        if card is None:
            counts = ", ".join(f"{len(stream):,} {name}" for name, stream in data.streams.items())
            log.info(f"data: {counts} crops of {data.card['subject']}, at {height}x{width}")
            found = {"task.image_size": size, "task.subject": data.card["subject"]}
            config = recipe.resolve_defaults(config).fill(found)
            with torch.device("meta"):  # a size that does not fit is refused before any download
                Gan(data.card, discriminator=not config.task.discriminator.projected)
        self.config = config
        if "val" in data.streams:
            self.scorer = GanScorer(config.task.metrics, size)
        else:
            log.warning("there is no validation data, so there will be no scores and no samples")

    def build(self, load: bool) -> Gan:
        model = Gan(self.data.card)
        if self.data.embed_map is not None and load:
            model.embed_map = self.data.embed_map.clone()
        for backbone in _pretrained(model).values():
            backbone.store_in(DTYPES[self.runtime.precision])
        return model

    def borrowed(self, model: nn.Module) -> Collection[str]:
        """Pretrained backbones are not saved. Random ones are, since they have no source."""
        backbones = _pretrained(model).items()
        return [f"{name}.{key}" for name, each in backbones for key in each.state_dict()]

    def unsharded(self) -> Collection[str]:
        return list(_backbones(self.model))

    def _initial_weights(self, path: Path) -> Weights:
        if is_checkpoint(path):
            return read_for_training(path, self.config.task.generator)
        return super()._initial_weights(path)

    def adopt(self, card: Mapping[str, Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if card and _backbone_sources(card) != _backbone_sources(self.data.card):
            # Its heads were trained on other features, and its backbones must not replace ours.
            tensors = {k: v for k, v in tensors.items() if not k.startswith("discriminator.")}
        table = self.data.embed_map
        return tensors if table is None else tensors | {"embed_map": table}

    def _starting_tensors(
        self, own: dict[str, Tensor], adopted: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        return growing.starting_tensors(own, adopted)

    def optimizers(self) -> Mapping[str, Iterable[nn.Parameter]]:
        return {name: network.parameters() for name, network in self.model.named_children()}

    def streams(self) -> Mapping[str, Stream]:
        return {"train": self.data.streams["train"]}

    def plan(self, step: int) -> Sequence[Update]:
        return Objective(self.config, self.model).plan(step)

    def evaluations(self) -> Mapping[str, Evaluation]:
        if "val" not in self.data.streams:
            return {}
        val, metrics = self.data.streams["val"], self.config.task.metrics
        score = partial(self.scorer.score, self.model)
        sets = {"val": Evaluation(val, partial(score, metrics.during, False))}
        if metrics.final:
            limit = metrics.final_limit or self.config.evaluation.limit
            final = partial(score, metrics.final, True)
            sets["final"] = Evaluation(val, final, test=True, limit=limit)
        return sets

    def fingerprint(self) -> dict[str, Any]:
        return self.data.fingerprint()

    def card(self) -> InpaintCard:
        return self.data.card

    def describe(self) -> str:
        return ", ".join(
            f"{name}: {sum(each.numel() for each in network.parameters()):,} parameters"
            for name, network in self.model.named_children()
        )

    def previews(self, results: Results) -> list[GalleryItem]:
        return [
            {"jpeg": result["details"]["grid"], "caption": [name], "wide": True}
            for name, result in results.items()
            if name != "final" and "grid" in result["details"]
        ]

    def panels(self, results: Results) -> list[Panel]:
        return gallery(_ROWS, self.previews(results))

    @classmethod
    def predictor(
        cls,
        card: InpaintCard,
        weights: dict[str, Tensor] | Path,
        to: Path | str | None = None,
        seed: Sequence[int] | int = (0,),
        truncation: float = 1,
        multi_modal: bool = False,
        device: str = "auto",
    ) -> Predictor:
        from modelyard.tasks.inpaint.predict import CropPredictor

        if isinstance(weights, Path):
            raise InputError(f"{weights} is neither a run nor a safetensors export")
        return CropPredictor(card, weights, to, seed, truncation, multi_modal, device)

    @classmethod
    def _model_info(cls, card: InpaintCard, name: str, folder: Path, format: str) -> ModelInfo:
        snippet = snippets.with_modelyard(name, "crops", ', to="painted"')
        return ModelInfo(snippet, pipeline="image-to-image", preprocessing=["size", "subject"])


def _backbone_sources(card: Mapping[str, Any]) -> list[tuple[str, bool]]:
    projected = card.get("discriminator", {}).get("projected") or {"backbones": []}
    return [(each["name"], each["pretrained"]) for each in projected["backbones"]]
