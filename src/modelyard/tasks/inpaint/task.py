"""The inpainting GAN as a Task."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from modelyard.console import log
from modelyard.data.stream import Batch, Stream
from modelyard.engine.task import Evaluation, Losses, Predictor, Task, Term, Update, summed
from modelyard.errors import InputError
from modelyard.runs.export import snippets
from modelyard.runs.export.model_card import ModelInfo
from modelyard.runs.schema import GalleryItem, Panel, Results, gallery
from modelyard.tasks.inpaint import recipe
from modelyard.tasks.inpaint.config import InpaintConfig
from modelyard.tasks.inpaint.data.dataset import CropDataset
from modelyard.tasks.inpaint.metrics.scoring import GanScorer, hole_error
from modelyard.tasks.inpaint.model.conditioning import normalise
from modelyard.tasks.inpaint.model.networks import Gan, InpaintCard

_ROWS = "Rows: the crop, what the generator saw, and two repaintings"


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
            with torch.device("meta"):
                Gan(data.card)  # a size that does not fit is refused before any download
        self.config = config
        if "val" in data.streams:
            self.scorer = GanScorer(config.task.metrics, size)
        else:
            log.warning("there is no validation data, so there will be no scores and no samples")

    def build(self, load: bool) -> Gan:
        model = Gan(self.data.card)
        if self.data.embed_map is not None and load:
            model.embed_map = self.data.embed_map.clone()
        return model

    def adopt(self, card: Mapping[str, Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        table = self.data.embed_map
        return tensors if table is None else tensors | {"embed_map": table}

    def optimizers(self) -> Mapping[str, Iterable[nn.Parameter]]:
        return {name: network.parameters() for name, network in self.model.named_children()}

    def streams(self) -> Mapping[str, Stream]:
        return {"train": self.data.streams["train"]}

    def plan(self, step: int) -> Sequence[Update]:
        loss = self.config.task.loss
        weights = {"d_loss": 1, "drift": loss.drift, "real_score": 0, "fake_score": 0}
        d_terms = [Term("train", self._discriminator_loss, weights)]
        if loss.r1.weight and step % loss.r1.every == 0:
            # Compiled graphs cannot be differentiated twice.
            compiled = self.config.runtime.compile is True
            r1 = torch.compiler.disable(self._r1) if compiled else self._r1
            d_terms.append(Term("train", r1, loss.r1.weight * loss.r1.every / 2))
        weights = {"g_loss": 1, "reconstruction": loss.reconstruction}
        weights["feature_matching"] = loss.feature_matching
        g_term = Term("train", self._generator_loss, weights)
        return [Update("discriminator", d_terms), Update("generator", [g_term])]

    def _discriminator_loss(self, batch: Batch) -> Losses:
        inputs = self.model.inputs(batch)
        with torch.no_grad():
            painted = self.model.generator(inputs, batch["z"][:, 0])
        (real, fake), _ = self.model.discriminator(inputs, normalise(batch["image"]), painted)
        loss = softplus(-real) + softplus(fake)
        return summed(batch, d_loss=loss, drift=real.square(), real_score=real, fake_score=fake)

    def _r1(self, batch: Batch) -> Losses:
        config, inputs = self.config.task.loss.r1, self.model.inputs(batch)
        real = normalise(batch["image"]).requires_grad_()
        scores, _ = self.model.discriminator(inputs, real)
        (gradient,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
        if config.hole_only:
            gradient = gradient * ~inputs.mask
        penalty = gradient.square().sum((1, 2, 3))
        if config.per_pixel:
            penalty = penalty / (~inputs.mask).sum((1, 2, 3)).clamp(min=1)
        return summed(batch, r1=penalty)

    def _generator_loss(self, batch: Batch) -> Losses:
        config, inputs = self.config.task.loss, self.model.inputs(batch)
        real, painted = normalise(batch["image"]), self.model.generator(inputs, batch["z"][:, 1])
        scores, features = self.model.discriminator(inputs, painted)
        losses = {"g_loss": softplus(-scores[0])}
        if config.reconstruction:
            losses["reconstruction"] = hole_error(inputs, painted, real)
        if config.feature_matching:
            with torch.no_grad():
                _, targets = self.model.discriminator(inputs, real)
            pairs = zip(features, targets, strict=True)
            gaps = [(ours - theirs).float().abs().mean((1, 2, 3)) for ours, theirs in pairs]
            losses["feature_matching"] = torch.stack(gaps).mean(0)
        return summed(batch, **losses)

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
