"""Image classification as a Task."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from modelyard.config.interval import Pace
from modelyard.console import log
from modelyard.data.dataset.load import Splits, open_splits
from modelyard.data.splits import require_same_split
from modelyard.data.stream import Batch, Stream, TensorStream
from modelyard.engine.config import Config
from modelyard.engine.device.transfer import Pending, on_host
from modelyard.engine.distributed.layers import batch_norms
from modelyard.engine.features import whole
from modelyard.engine.task import Evaluation, Losses, Term, Update, Workbench, summed
from modelyard.errors import InputError
from modelyard.metrics.classification import Classification
from modelyard.runs.export.model_card import ModelInfo
from modelyard.runs.log import with_ends
from modelyard.runs.schema import Panel, Results
from modelyard.runs.trials import Trials
from modelyard.runs.weights import Weights
from modelyard.tasks.image import heads
from modelyard.tasks.image.base import ImageTask
from modelyard.tasks.image.classify import export, private, recipe, student, trials
from modelyard.tasks.image.classify.config import (
    ClassifyConfig,
    ClassifyRun,
    decode_size,
    fits_only_a_head,
)
from modelyard.tasks.image.classify.distillation import Distillation, describe
from modelyard.tasks.image.classify.model import Classifier, ClassifierCard
from modelyard.tasks.image.classify.predict import ClassPredictor
from modelyard.tasks.image.classify.teacher import Teacher
from modelyard.tasks.image.config import eval_crop, is_pretrained
from modelyard.tasks.image.panels import duplicate_panels, panels
from modelyard.tasks.image.recipe import class_weights, lr_factor
from modelyard.tasks.image.scoring import Imported, ScoredSet, only_val
from modelyard.tasks.image.trust.checks import ClassHead
from modelyard.vision import augment, l2, probe
from modelyard.vision.backbones import garden_weights
from modelyard.vision.heads.targets import Classes
from modelyard.vision.onnx import Outputs
from modelyard.vision.spec import has_draft
from modelyard.vision.transforms import EvalTransform, ImageStream


class ClassifyTask(ImageTask[ClassifierCard]):
    """One label for each image. By default a linear probe on a pretrained backbone."""

    config_class = ClassifyConfig
    _predictor_class = ClassPredictor

    config: ClassifyRun
    model: Classifier
    _distillation: Distillation | None = None

    def _open_for_training(self, config: ClassifyRun, size: int) -> ClassifyRun:
        task, from_scratch = config.task, not is_pretrained(config)
        if self.private:
            private.refuse_leaks(task)
        teacher = Teacher(Path(task.teacher.run), self.runtime) if task.teacher else None
        if teacher:
            self._windows = teacher.windows(task.window)

        def side(count: int) -> int | None:
            largest = max(size, teacher.view.size if teacher else 0)
            return decode_size(task, largest, fits_only_a_head(config, count))

        draft = task.jpeg_draft == "all"
        splits = open_splits(
            task.data, side, private=self.private, draft=draft, windows=self._windows
        )
        train, classes = splits.sets["train"], list(splits.classes)
        self._report_data("data", splits, f" in {len(classes):,} classes", classes)
        weights = class_weights(task.class_weights, classes, train.labels, self.private)
        self.class_weights = weights.to(self.runtime.device)

        if task.image_size == "auto" and from_scratch and not self.private:
            size = min(size, max(32, recipe.typical_side(train, size)))
        elif (
            task.image_size == "auto"
            and fits_only_a_head(config, len(train))
            and not config.init_from
        ):
            size = recipe.size_for_head(self._info, train)
        crop, start_sizes = eval_crop(task, size), [task.augment.start_size]
        shared = self._image_card(config, size, crop, train.side, start_sizes)
        card: ClassifierCard = {**shared, "classes": classes, "held_out": splits.held_out()}
        self._card = card
        self._open_streams(splits, task)
        if teacher:
            self._distillation = Distillation(teacher, config, splits, self.class_weights)
            config, card["teacher"] = self._distillation.config, self._distillation.spec()

        if self.private:
            config = private.resolve_defaults(config, len(train), self._earlier)
            if from_scratch:
                card["backbone"]["group_norm"] = True
            if config.task.tune == "head" and task.transform:
                raise InputError(
                    "privacy: the head trains on cached features, so transform= would do nothing"
                )
            if config.task.tune == "head":
                card["feature_norm"] = private.FEATURE_NORM
        else:
            earlier = self._earlier or garden_weights.card(self._tf_checkpoint, [classes])
            config = recipe.resolve_defaults(
                config, len(train), len(classes), self._head_fits(earlier)
            )
        found = {"image_size": size, "decode_size": train.side or "full", "eval_crop": crop}
        config = config.fill({f"task.{key}": value for key, value in found.items()})
        if config.task.solve_head and "val" in splits.sets:
            config = config.fill({"evaluation.final": "best"})  # in case fine-tuning does worse
        factor = lr_factor(config, card["backbone"])
        factor = student.lr_factor(factor) if teacher else factor
        return config.replace(optimizer=config.optimizer.resolve(factor))

    def _open_for_evaluation(self) -> None:
        task, spec = self.config.task, self._card["input"]
        splits = open_splits(
            task.data,
            spec["decode_size"],
            self._card["classes"],
            only=("val", "test"),
            private=self.private,
            draft=has_draft(spec),
            windows=self._windows,
        )
        require_same_split(splits.held_out(), self._card["held_out"])
        self._open_streams(splits, task)

    def _open_streams(self, splits: Splits, task: ClassifyConfig) -> None:
        self.splits, self.classes = splits, self._card["classes"]
        transform, skip = EvalTransform.of(self._card["input"]), task.data.on_error == "skip"
        self.plain = {
            name: ImageStream(each, transform, skip) for name, each in splits.sets.items()
        }
        self.encoded: dict[str, Stream] = {}

    def build(self, load: bool) -> Classifier:
        task = self.config.task
        model = Classifier(self._card, self.source if load else None, task.model.dropout)
        self._add_layers(model)
        if self.private and model.layers:
            model.add_head(self._card)
        model.freeze(task.tune, statistics=task.freeze_batchnorm is True)
        if self.private and task.tune == "head":
            # A few noisy steps would not outgrow a random start.
            nn.init.zeros_(model.head.weight)
            nn.init.zeros_(model.head.bias)
        return model

    def _head_fits(self, earlier: Mapping[str, Any]) -> bool:
        keys = ["classes", "feature_norm"] + (["layers"] if "feature_norm" in self._card else [])
        return all(earlier.get(key) == self._card.get(key) for key in keys)

    def _adopt_heads(
        self, card: Mapping[str, Any], tensors: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        if self._head_fits(card):
            return tensors
        return {name: tensor for name, tensor in tensors.items() if not name.startswith("head.")}

    def prepare(self, bench: Workbench, fresh: bool) -> None:
        task = self.config.task
        if fresh and task.head != "logistic":
            self._choose_head(bench)
        elif fresh and task.solve_head:
            rows = self._encode(bench, "train")
            weight, bias = probe.solve(
                bench,
                rows["features"],
                rows["label"],
                rows["weight"],
                self.class_weights,
                task.head_l2,
                task.label_smoothing,
            )
            bench.assign({"head.weight": weight, "head.bias": bias})
        if self.private and self._card["backbone"].get("group_norm"):
            log.info("privacy: any BatchNorm is replaced by GroupNorm, which sees one image")
        elif self.private and batch_norms(self.model):
            log.info("privacy: BatchNorm keeps its stored statistics")
        if task.tune == "head":
            for name in self.plain if self.private else self.evaluations():
                self.encoded[name] = TensorStream(**(rows := self._encode(bench, name)))
                if self.model.rich:
                    scores = self._card.setdefault("linear_scores", {})
                    scores[name] = self._linear_scores(rows, bench.device)
        self._trust.audit(bench, fresh)

    def _class_heads(self) -> list[ClassHead]:
        return [
            ClassHead("head", "head", "", self.splits, self.config.task.data.on_error == "skip")
        ]

    def _choose_head(self, bench: Workbench) -> None:
        rows = self._encode(bench, "train")
        chosen = heads.choose(
            bench,
            self.config.task,
            self.model,
            self.plain["train"].images,
            rows,
            lambda real: Classes(rows["label"][real], self.classes),
        )
        self._trust.remember("head", chosen)
        chosen = chosen.weighted(self.class_weights)
        heads.install(bench, self.model, self._card, {"head": chosen})

    def _linear_scores(self, rows: dict[str, Tensor], device: torch.device) -> dict[str, float]:
        head = {name: whole(each, device) for name, each in self.model.head.state_dict().items()}
        logits = functional.linear(rows["features"][:, : self.model.width], **head)
        real = rows["weight"] > 0
        metric = self._metric(logits, rows["label"], rows["index"], real, 0)
        return with_ends({"count": int(real.sum()), **metric.values()})

    def _encode(self, bench: Workbench, name: str) -> dict[str, Tensor]:
        stream = self.plain[name]
        # Held-out features are computed as `predict` will compute them.
        rows = self._encode_images(bench, name, stream, stream.images, fp32=name != "train")
        labels = torch.from_numpy(stream.images.labels).long()
        return rows | {"label": labels, "index": torch.arange(len(labels))}

    def _features(self, batch: Batch) -> Tensor:
        if "features" in batch:
            return batch["features"]
        return self.model.features(self.model.normalise(batch["image"]))

    def streams(self) -> Mapping[str, Stream]:
        plain, train = self.plain["train"], self.config.train
        if self.private and self.config.task.tune == "head":
            return {"train": self.encoded.get("train", plain)}
        steps = train.total_steps(Pace(train.batch_size_of("train"), len(plain)))
        transform = partial(self._train_transform, self.config.task.augment, steps)
        if self._distillation:
            return self._distillation.streams(transform)
        return {"train": ImageStream(plain.images, transform(), plain.skip_errors)}

    def plan(self, step: int) -> Sequence[Update]:
        more = self._distillation.terms(self.model) if self._distillation else []
        weights = {"loss": 1, "accuracy": 0, "top5": 0}
        return [Update("main", [Term("train", self._loss, weights), *more])]

    def _loss(self, batch: Batch) -> Losses:
        task, targets = self.config.task, batch["label"]
        if "box" in batch:
            targets = functional.one_hot(targets, len(self.classes)).float()
            pixels, share = augment.mix(self.model.normalise(batch["image"]), batch)
            targets = targets.lerp(augment.partners(targets), share.mean((1, 2))[:, None])
            features = self.model.features(pixels)
        else:
            features = self._features(batch)
        logits = self.model.classify(features)
        losses = functional.cross_entropy(
            logits,
            targets,
            self.class_weights,
            reduction="none",
            label_smoothing=task.label_smoothing,
        )
        if self._distillation:
            losses = self._distillation.blend(losses, batch, features, logits, targets)
        if task.l2:
            losses = losses + l2.penalty(self.model, task.l2)
        values, labels = {"loss": losses}, targets.argmax(1) if "box" in batch else targets
        if task.log_accuracy:
            values["accuracy"] = logits.argmax(1) == labels
        if task.log_top5:
            values["top5"] = (logits > logits.gather(1, labels[:, None])).sum(1) < 5
        return summed(batch, **values)

    def evaluations(self) -> Mapping[str, Evaluation]:
        return {
            name: Evaluation(self.encoded.get(name, stream), self._score, test=name == "test")
            for name, stream in self.plain.items()
            if name != "train"
        }

    def _score(self, batch: Batch) -> Classification | Pending[Classification]:
        logits, decay = self.model.classify(self._features(batch)), self.config.task.l2
        penalty = l2.penalty(self.model, decay) if decay else 0.0
        columns = batch["label"], batch["index"], batch["weight"] > 0
        return on_host(self._metric, logits, *columns, penalty)

    def _metric(
        self, logits: Tensor, labels: Tensor, ids: Tensor, real: Tensor, penalty: Tensor | float
    ) -> Classification:
        task, logits, labels = self.config.task, logits[real], labels[real]
        metric = Classification(self.classes, logits, labels, ids[real])
        loss, count = metric.means.pairs["loss"]
        if task.smooth_eval_loss:
            smooth = functional.cross_entropy(
                logits.float(), labels, reduction="sum", label_smoothing=task.label_smoothing
            )
            loss = float(smooth)
        metric.means.pairs["loss"] = loss + count * float(penalty), count
        return metric

    def fingerprint(self) -> dict[str, Any]:
        more = self._distillation.fingerprint() if self._distillation else {}
        return self.splits.fingerprint() | more

    def records(self) -> Iterable[Mapping[str, str]]:
        yield from self.splits.records()
        yield from self._distillation.records() if self._distillation else ()

    def panels(self, results: Results) -> list[Panel]:
        sets, explainer = self.splits.sets, self._explainer("head")
        return [
            panel
            for name, result in results.items()
            for panel in panels(name, result, self.classes, sets[name], explainer)
        ] + (self._trust.panels("head") or duplicate_panels(self.splits.duplicates))

    def _scored_set(self, name: str) -> ScoredSet:
        return ScoredSet(self.splits.sets[name], self.config.task.data, self.classes, None)

    @classmethod
    def _scoring_keys(
        cls, card: ClassifierCard, stored: Mapping[str, Any], data: str | None, routine: str | None
    ) -> dict[str, Any]:
        if routine:
            raise InputError("--routine is for a multitask model, and this is a classifier.")
        return {"tune": "full", **stored, "data": only_val(stored.get("data"), data)}

    def _imported(self, path: Path) -> nn.Module:
        return Imported(self._runner(self._card, path, self.config.runtime.device), {})

    @classmethod
    def _next_trial(cls, config: Config[Any], done: Trials, left: float) -> dict[str, Any] | None:
        return trials.next_trial(config, done, left)

    @classmethod
    def _trial_config(cls, config: Config[Any], settings: Mapping[str, Any]) -> Config[Any]:
        return trials.trial_config(config, settings)

    @classmethod
    def _runner(
        cls, card: ClassifierCard, weights: dict[str, Tensor] | Path, device: str
    ) -> Outputs:
        if isinstance(weights, Path) and weights.is_dir():
            return export.open_transformers(card, weights, device)
        return super()._runner(card, weights, device)

    @classmethod
    def _restored(cls, card: ClassifierCard, tensors: dict[str, Tensor]) -> Classifier:
        return export.restore(card, tensors)

    @classmethod
    def export(
        cls, card: ClassifierCard, tensors: dict[str, Tensor], folder: Path, format: str
    ) -> None:
        if format not in ("onnx", "hf"):
            raise InputError("a classifier can be exported as safetensors, onnx or hf")
        {"onnx": export.to_onnx, "hf": export.to_hf}[format](card, tensors, folder)

    @classmethod
    def _exported(cls, trained: Weights, format: str) -> Weights:
        return export.plain_part(trained) if format == "hf" else trained

    @classmethod
    def _outputs(cls, card: ClassifierCard) -> dict[str, list[str]]:
        return {"Classes": card["classes"]}

    @classmethod
    def _model_info(cls, card: ClassifierCard, name: str, folder: Path, format: str) -> ModelInfo:
        info = super()._model_info(card, name, folder, format)
        if "teacher" in card:
            info.facts = {**info.facts, "Distilled from": describe(card["teacher"])}
        if "linear_scores" in card and "rich_heads" not in card:
            info.scores = card["linear_scores"], f"{export.LINEAR_INSTEAD} These are its scores."
        return export.hf_info(info, card, name) if format == "hf" else info
