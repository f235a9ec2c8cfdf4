"""Training an operator, as a Task."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from modelyard.console import log
from modelyard.data.fingerprint import serialise
from modelyard.data.stream import Batch, Stream
from modelyard.engine.device.hardware import choose_device
from modelyard.engine.device.transfer import Pending, on_host
from modelyard.engine.task import (
    Evaluation,
    Losses,
    Predictor,
    Task,
    Term,
    Update,
    Workbench,
    summed,
)
from modelyard.errors import InputError, counted
from modelyard.runs.export import snippets
from modelyard.runs.export.model_card import ModelInfo
from modelyard.runs.schema import GalleryItem, Panel, Results
from modelyard.tasks.operator import panels, recipe
from modelyard.tasks.operator.compose.composer import job_of
from modelyard.tasks.operator.config import OperatorConfig
from modelyard.tasks.operator.data.dataset import OperatorDataset, OperatorExample
from modelyard.tasks.operator.data.streams import (
    EmbeddingTable,
    EvalSample,
    EvalStream,
    TrainStream,
    ViewStream,
)
from modelyard.tasks.operator.data.views import VERSION, View
from modelyard.tasks.operator.model import diffusion, files
from modelyard.tasks.operator.model.encoder import FrozenEncoder
from modelyard.tasks.operator.model.prior import STATISTICS, Prior, PriorShape, merged
from modelyard.tasks.operator.model.trained import ModelCache, OperatorCard, base_of, emphasis_of
from modelyard.tasks.operator.modes import TEXT
from modelyard.tasks.operator.predict import OperatorPredictor
from modelyard.tasks.operator.render import ImageDecoder
from modelyard.tasks.operator.scores import Retrieval

_FITTED = 2048  # the most examples that a new prior's statistics and shortcut come from
_TRAIN_SAMPLE, _SAMPLED = "train_sample", 64
_HOST = torch.device("cpu")


def _views_of(examples: Iterable[OperatorExample]) -> list[View]:
    return [each for example in examples for each in (*example.inputs, example.target) if each]


class OperatorTask(Task[OperatorCard]):
    """Trains a diffusion prior to turn the embeddings of inputs into that of a target."""

    config_class = OperatorConfig
    predicts_in_fp32 = True
    host_keys = ("guidance",)
    config: recipe.OperatorRun
    model: Prior

    def __init__(self, config: recipe.OperatorRun, card: OperatorCard | None = None) -> None:
        self.config = config = recipe.resolve_defaults(config)
        self.examples = examples = OperatorDataset(config.task, training=card is None)
        if card:
            self.encoder = FrozenEncoder.of(card["encoder"])
        else:
            self.encoder = FrozenEncoder(config.task.encoder)
        self.has_goals, self.table = examples.has_goals(), EmbeddingTable(self.encoder.width)
        self.exact = EmbeddingTable(self.encoder.width)
        """In a half-precision run, the held-out images' embeddings as `predict` makes them."""
        self._card = card or recipe.card(config, examples, self.encoder)
        if card:
            recipe.require_comparable(card, examples)
        else:
            sets = {"train": examples.train, **examples.held}
            counts = ", ".join(f"{len(items):,} {name}" for name, items in sets.items())
            log.info(f"data: {counts} targets from {', '.join(examples.slots)}")
        sampling, previews = config.task.sampling, config.task.previews
        guidance = float(sampling.guidance)
        self.samples = {
            name: [EvalSample(examples.fixed(item), guidance) for item in items]
            for name, items in examples.held.items()
        }
        self.decoder: ImageDecoder | None = None
        if card:
            return
        shown = {"val": examples.previews()}
        if previews.every and "val" in self.samples:
            items = examples.train[:: math.ceil(len(examples.train) / _SAMPLED)]
            self.samples[_TRAIN_SAMPLE] = [EvalSample(examples.fixed(e), guidance) for e in items]
            shown[_TRAIN_SAMPLE] = [examples.fixed(items[0])]
        seeds = (0, 1) if sampling.steps > 1 else (0,)
        scales = (1, guidance if guidance > 1 else 4)
        for name in filter(shown.get, shown):
            self.samples[name] += [
                EvalSample(e, g, s) for e in shown[name] for g in scales for s in seeds
            ]
        if previews.decoder and any(shown.values()):
            self.decoder = ImageDecoder(previews.decoder, self.encoder, self.runtime.device)

    def build(self, load: bool) -> Prior:
        card, task = self._card, self.config.task
        model = Prior(PriorShape(**card["prior"]))
        if card["base"] and (load or card["borrowed"]) and not model.clip_mean.is_meta:
            tensors = files.read_base(base_of(card))
            if task.model.weights:
                tensors = files.read_learned(Path(task.model.weights), tensors, model.shape)
            model.load_state_dict(tensors, strict=False)  # all but new adapters
        model.freeze(task.tune)
        return model

    def borrowed(self, model: torch.nn.Module) -> Collection[str]:
        frozen = [name for name, each in model.named_parameters() if not each.requires_grad]
        return frozen if self._card["borrowed"] else ()

    def adopt(self, card: Mapping[str, Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if card.get("task") != "operator":
            raise InputError("init_from: that is not an operator. Name a prior with task.model.")
        if card["encoder"]["identity"] != self.encoder.identity:
            theirs = card["encoder"]["config"]["name"]
            raise InputError(f"init_from: that operator has another encoder, {theirs}")
        return merged(ModelCache(_HOST).whole(cast(OperatorCard, card), tensors))

    def prepare(self, bench: Workbench, fresh: bool) -> None:
        config, examples = self.config, self.examples
        # Statistics come with starting weights. A shortcut is solved for each run's own data.
        anew = not (self._card["base"] or config.init_from)
        estimates = fresh and (anew or self.model.shortcut)
        items = examples.train[:: math.ceil(len(examples.train) / _FITTED)] if estimates else []
        fitted = [*map(examples.fixed, items)]
        held = [sample.example for samples in self.samples.values() for sample in samples]
        wanted = [*examples.views(config.task.views)] if config.task.views else []
        if held and self.runtime.precision != "fp32":
            self._encode(bench, self.exact, [*dict.fromkeys(_views_of(held))], fp32=True)
            self.encoder.release()
        if distinct := [*dict.fromkeys(wanted + _views_of(held + fitted))]:
            log.info(f"embeddings: {counted(len(distinct), 'distinct view')}")
            self._encode(bench, self.table, distinct)
        if config.task.views:
            self.encoder.release()
        if fitted:
            rows = [self.table.embeddings(example) for example in fitted]
            bench.assign(recipe.starting_point(self.model, torch.stack(rows), items, anew))

    def _encode(
        self, bench: Workbench, table: EmbeddingTable, distinct: list[View], fp32: bool = False
    ) -> None:
        device = self.runtime.device
        setting = f"{VERSION} {self.encoder.describe()}"
        table.vectors = bench.encode(
            "encoding",
            ViewStream(distinct),
            lambda batch: {"embedding": self.encoder.images(batch["pixels"], device)},
            module=None,
            key=lambda index: f"{setting} {serialise(distinct[index])}",
            fp32=fp32,
        )["embedding"]
        table.rows = {view: row for row, view in enumerate(distinct)}

    def streams(self) -> Mapping[str, Stream]:
        return {"train": TrainStream(self.examples, self.table)}

    def plan(self, step: int) -> Sequence[Update]:
        weights = {"loss": 1.0, "text_loss": self.config.task.text_weight}
        return [Update("main", [Term("train", self._loss, weights)])]

    @torch.compiler.disable  # The encoder reads the cache.
    def _embedded(self, batch: Batch) -> Tensor:
        """(B, inputs + 1, D), with the images that came as pixels filled in."""
        embeddings = batch["embeddings"]
        if places := [(row, slot) for row, each in enumerate(batch["pixels"]) for slot in each]:
            pixels, recurs = ([batch[key][r][s] for r, s in places] for key in ("pixels", "recurs"))
            rows, slots = map(list, zip(*places, strict=True))
            embeddings[rows, slots] = self.encoder.images(pixels, embeddings.device, recurs)
        return embeddings

    def _conditions(self, batch: Batch, embeddings: Tensor) -> tuple[Tensor, Tensor | None]:
        inputs = self.model.standardise(embeddings[:, :-1]) + batch.get("jitter", 0)
        texts = batch["text"] if TEXT in self.examples.slots else []
        states = [self.encoder.text(text, inputs.device)[0] for text in texts]
        return self.model.conditions(inputs, batch["kept"], states)

    def _denoise(
        self, batch: Batch, embeddings: Tensor, conditions: tuple[Tensor, Tensor | None]
    ) -> tuple[Tensor, Tensor]:
        """The prediction of the clean target, and each sample's squared error."""
        clean = self.model.standardise(embeddings[:, -1])
        noisy = diffusion.noised(clean, batch["noise"], batch["timestep"])
        predicted = self.model(noisy, batch["timestep"], *conditions).float()
        return predicted, (predicted - clean).square().mean(1)

    def _goals(self, batch: Batch) -> Tensor:
        device = batch["noise"].device
        none = torch.zeros(self.encoder.width, device=device)
        return torch.stack([self.encoder.text(g, device)[1] if g else none for g in batch["goal"]])

    def _loss(self, batch: Batch) -> Losses:
        embeddings = self._embedded(batch)
        predicted, errors = self._denoise(batch, embeddings, self._conditions(batch, embeddings))
        losses = {"loss": errors}
        if self.has_goals:
            result = self.model.restore(predicted)
            losses["text_loss"] = 1 - torch.cosine_similarity(result, self._goals(batch))
        return summed(batch, **losses)

    def evaluations(self) -> Mapping[str, Evaluation]:
        steps, every = self.config.task.sampling.steps, self.config.task.previews.every
        return {
            name: Evaluation(
                EvalStream(samples, self.table, self.exact, steps),
                self._score,
                test=name == "test",
                every=every if name == _TRAIN_SAMPLE else None,
            )
            for name, samples in self.samples.items()
        }

    def _score(self, batch: Batch) -> Retrieval | Pending[Retrieval]:
        exact = "exact" in batch and not torch.is_autocast_enabled(batch["noise"].device.type)
        embeddings = batch["exact"] if exact else self._embedded(batch)
        conditions = self._conditions(batch, embeddings)
        scales = batch["guidance"], emphasis_of(self._card)
        result = diffusion.sample(self.model, *conditions, batch["path"], *scales)
        columns = {
            "index": batch["index"],
            "preview": batch["preview"],
            "result": self.model.restore(result),
            "inputs": embeddings[:, :-1],
            "target": embeddings[:, -1],
            "loss": self._denoise(batch, embeddings, conditions)[1],
        }
        if self.model.shortcut:
            alone = diffusion.sample(self.model.shortcut_alone, *conditions, batch["path"], *scales)
            columns["shortcut"] = self.model.restore(alone)
        columns |= {"goal": self._goals(batch)} if self.has_goals else {}
        return on_host(self._metric, columns, (batch["weight"] > 0) | batch["preview"])

    def _metric(self, columns: Mapping[str, Tensor], real: Tensor) -> Retrieval:
        rows = {name: each[real] for name, each in columns.items()}
        return Retrieval(rows, self.examples.slots, bool(self.decoder))

    def fingerprint(self) -> dict[str, Any]:
        base = self._card["base"]
        models = {"encoder": self.encoder.identity, "base": base and base["digest"]}
        return {**self.examples.fingerprint(), "models": models}

    def records(self) -> Iterable[Mapping[str, str]]:
        return self.examples.records()

    def card(self) -> OperatorCard:
        return self._card

    def previews(self, results: Results) -> list[GalleryItem]:
        how = self.examples.slots, self.config.task.previews.size, self.decoder
        return [
            item
            for name, remark in (("val", None), (_TRAIN_SAMPLE, "A training example."))
            if name in results
            for item in panels.sheets(
                results[name]["details"]["previews"], self.samples[name], *how, remark
            )
        ]

    def panels(self, results: Results) -> list[Panel]:
        return [panels.baselines(name, each) for name, each in results.items()]

    @classmethod
    def predictor(
        cls,
        card: OperatorCard,
        weights: dict[str, Tensor] | Path,
        to: Path | str | None = None,
        prompt: str | None = None,
        seed: Sequence[int] | int = 0,
        guidance: Sequence[float] | float = (),
        steps: int | None = None,
        drop: Sequence[str] | str = (),
        gallery: Path | str | None = None,
        decoder: str | None = None,
        ip_adapter: str | None = None,
        device: str = "auto",
    ) -> Predictor:
        sampling = {"seed": seed, "guidance": guidance, "steps": steps}
        showing = {"to": to, "gallery": gallery, "decoder": decoder, "ip_adapter": ip_adapter}
        settings = job_of("", {}, **sampling, **showing)  # type: ignore[arg-type]
        operator = ModelCache(choose_device(device)).reopen(card, weights)
        dropped = [drop] if isinstance(drop, str) else drop
        return OperatorPredictor(operator, settings, prompt, dropped)

    @classmethod
    def export(
        cls, card: OperatorCard, tensors: dict[str, Tensor], folder: Path, format: str
    ) -> None:
        if format != "pops":
            raise InputError("an operator can be exported as safetensors or pops")
        shape = PriorShape(**card["prior"])
        if shape.shortcut:
            raise InputError(
                "pOps' prior has no linear shortcut. Export as safetensors, or train with "
                "task.model.shortcut=false."
            )
        whole = ModelCache(_HOST).whole(card, tensors)
        base = files.read_base(base_of(card)) if card["base"] else {}
        same = base and all(torch.equal(base[name], whole[name]) for name in STATISTICS)
        files.write_pops(whole, shape, folder, base=not same)

    @classmethod
    def _model_info(cls, card: OperatorCard, name: str, folder: Path, format: str) -> ModelInfo:
        inputs = ", ".join("'some words'" if x == TEXT else f"{x}.jpg" for x in card["slots"])
        return ModelInfo(
            snippets.TREE.format(path=snippets.quoted(name), inputs=inputs),
            base=card["base"],
            facts={"Encoder": card["encoder"]["config"]["name"]},
            preprocessing=["slots", "encoder.config", "encoder.revisions", "sampling"],
        )
