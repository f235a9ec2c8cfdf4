"""Image classification as a Task."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from modelyard.config.interval import Pace
from modelyard.console import log
from modelyard.data.images import DECODER
from modelyard.data.splits import open_splits
from modelyard.data.stream import Batch, Stream, TensorStream
from modelyard.engine.task import Evaluation, Losses, Predictor, Task, Term, Update, Workbench
from modelyard.errors import InputError
from modelyard.metrics.classification import Classification
from modelyard.runs.weights import read_card
from modelyard.tasks.classify import export, recipe
from modelyard.tasks.classify.config import ClassifyConfig
from modelyard.tasks.classify.model import Classifier
from modelyard.tasks.classify.panels import panels
from modelyard.tasks.classify.predict import open_predictor
from modelyard.vision import backbone, head, views


class Classify(Task):
    config_class = ClassifyConfig
    config: recipe.ClassifyRun
    model: Classifier

    def __init__(self, config: recipe.ClassifyRun, card: Mapping[str, Any] | None = None) -> None:
        self.config = config
        self.source: str | None = None
        if card is None:
            self._card = self._open_for_training()
        else:
            self._card = dict(card)
            self._open_for_evaluation()
        self.classes = self._card["classes"]
        size, crop = self._card["input"]["size"], self._card["input"]["crop"]
        self.centres = {
            name: views.Centres(images, size, crop, config.task.data.on_error == "skip")
            for name, images in self.splits.sets.items()
        }
        self.encoded: dict[str, Stream] = {}

    def _open_for_training(self) -> dict[str, Any]:
        config, task = self.config, self.config.task
        blueprint = backbone.look_up(task.model)
        self.source = blueprint.source if task.model.pretrained else None
        # A missing source is the engine's to report: a run that resumes no longer needs it.
        source = Path(config.init_from) if config.init_from else None
        earlier = read_card(source) if source and source.exists() else {}
        size = task.image_size
        if size == "auto":
            size = earlier.get("input", {}).get("size", blueprint.size)
        task = config.fill({"task.eval_crop": 1.0}).task
        decode = recipe.decode_size(task, size)
        self.splits = splits = open_splits(task.data, decode)
        train, classes = splits.sets["train"], list(splits.classes)
        counts = ", ".join(f"{len(images):,} {name}" for name, images in splits.sets.items())
        log.info(f"data: {counts} images in {len(classes):,} classes")
        if task.image_size == "auto" and not (self.source or config.init_from):
            size = min(size, max(32, recipe.typical_side(train)))
        if (task.augment.start_size or 0) > size:
            raise InputError(f"task.augment.start_size must not exceed the image size, {size}")
        log.info(f"model: {task.model.name} at {size} px")

        spec = blueprint.spec(size, any_size=task.augment.start_size is not None)
        config = recipe.settle(config, len(train), has_head=earlier.get("classes") == classes)
        config = config.fill({"task.image_size": size, "task.decode_size": decode})
        if config.task.solve_head and "val" in splits.sets:
            config = config.fill({"evaluation.final": "best"})  # fine-tuning must earn its place
        if config.optimizers:
            raise InputError("a classifier has one optimiser: use optimizer, not optimizers")
        optimizer = config.optimizer.resolve(recipe.lr_factor(config, spec))
        self.config = config.replace(optimizer=optimizer)
        self.class_weights = _class_weights(task, classes, train.labels)
        return {
            "classes": classes,
            "backbone": spec,
            "input": {
                "decode_size": decode,
                "crop": task.eval_crop,
                "size": size,
                "interpolation": "bicubic",
                "mean": list(blueprint.mean),
                "std": list(blueprint.std),
            },
            "held_out": splits.sets["val"].fingerprint() if splits.made else None,
        }

    def _open_for_evaluation(self) -> None:
        card, data = self._card, self.config.task.data
        side = card["input"]["decode_size"]
        self.splits = splits = open_splits(data, side, card["classes"], only=("val", "test"))
        if splits.made and splits.sets["val"].fingerprint() != card["held_out"]:
            raise InputError(
                f"{data.train} is not the data that the run split, so a new split could score "
                "images that it trained on. Name held-out images with task.data.val=DIR."
            )

    def build(self, load: bool) -> Classifier:
        task = self.config.task
        model = Classifier(self._card, self.source if load else None, task.model.dropout)
        model.freeze(task.tune, statistics=task.freeze_batchnorm is True)
        return model

    def adopt(self, card: Mapping[str, Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if not any(name.startswith("backbone.") for name in tensors):  # a plain timm file
            return {f"backbone.{name}": tensor for name, tensor in tensors.items()}
        if card.get("classes") == self.classes:
            return tensors
        return {name: tensor for name, tensor in tensors.items() if not name.startswith("head.")}

    def prepare(self, bench: Workbench, fresh: bool) -> None:
        task = self.config.task
        if fresh and task.solve_head:
            rows = self._encode(bench, "train")
            weight, bias = head.solve(
                rows["features"],
                rows["label"],
                rows["weight"],
                self.class_weights.cpu(),
                task.head_l2,
                task.label_smoothing,
            )
            bench.assign({"head.weight": weight, "head.bias": bias})
        if task.tune == "head":
            for name in self.evaluations():
                self.encoded[name] = TensorStream(**self._encode(bench, name))

    def _encode(self, bench: Workbench, name: str) -> dict[str, Tensor]:
        stream = self.centres[name]
        shaping = f"{DECODER} {self._card['input']} {self._card['backbone']}"
        rows = bench.encode(
            f"features of {name}",
            stream,
            lambda batch: {"features": self._features(batch)},
            module="backbone",
            key=lambda index: f"{shaping} {stream.images.identity(index)}",
        )
        labels = torch.from_numpy(stream.images.labels).long()
        return rows | {"label": labels, "index": torch.arange(len(labels))}

    def _features(self, batch: Batch) -> Tensor:
        if "features" in batch:
            return batch["features"]
        return self.model.backbone(self.model.normalise(batch["image"]))

    def streams(self) -> Mapping[str, Stream]:
        centres, train = self.centres["train"], self.config.train
        steps = train.total_steps(Pace(train.batch_size_of("train"), len(centres)))
        return {"train": views.Augmented(centres, self.config.task.augment, steps, self._patch())}

    def _patch(self) -> int:
        spec = self._card["backbone"]
        named = spec["architecture"].partition("patch")[2].split("_")[0]
        return spec["options"].get("patch_size") or (int(named) if named.isdigit() else 8)

    def plan(self, step: int) -> Sequence[Update]:
        return [Update("main", [Term("train", self._loss)])]

    def _loss(self, batch: Batch) -> Losses:
        pixels = self.model.normalise(batch["image"])
        targets = batch["label"]
        if "box" in batch:
            targets = functional.one_hot(targets, len(self.classes)).float()
            pixels, targets = views.mix(pixels, targets, batch)
        self.class_weights = self.class_weights.to(pixels.device)
        losses = functional.cross_entropy(
            self.model(pixels),
            targets,
            self.class_weights,
            reduction="none",
            label_smoothing=self.config.task.label_smoothing,
        )
        return {"loss": ((losses * batch["weight"]).sum(), batch["weight"].sum())}

    def evaluations(self) -> Mapping[str, Evaluation]:
        return {
            name: Evaluation(self.encoded.get(name, stream), self._score, test=name == "test")
            for name, stream in self.centres.items()
            if name != "train"
        }

    def _score(self, batch: Batch) -> Classification:
        logits, real = self.model.classify(self._features(batch)), batch["weight"] > 0
        return Classification(
            self.classes, logits[real], batch["label"][real], batch["index"][real]
        )

    def fingerprint(self) -> dict[str, Any]:
        return self.splits.fingerprint()

    def records(self) -> Iterable[Mapping[str, str]]:
        return self.splits.records()

    def card(self) -> dict[str, Any]:
        return self._card

    def panels(self, results: Mapping[str, Any]) -> list[dict[str, Any]]:
        return [
            panel
            for name, result in results.items()
            for panel in panels(name, result, self.classes, self.splits.sets[name])
        ]

    @classmethod
    def predictor(cls, card: Mapping[str, Any], weights: dict[str, Tensor] | Path) -> Predictor:
        return open_predictor(card, weights)

    @classmethod
    def export(
        cls, card: Mapping[str, Any], tensors: dict[str, Tensor], folder: Path, format: str
    ) -> None:
        if format not in ("onnx", "hf"):
            raise InputError("a classifier can be exported as safetensors, onnx or hf")
        {"onnx": export.to_onnx, "hf": export.to_timm}[format](card, tensors, folder)


def _class_weights(task: ClassifyConfig, classes: Sequence[str], labels: np.ndarray) -> Tensor:
    """One weight for each class, scaled so that the training images' mean weight is 1."""
    counts = np.bincount(labels, minlength=len(classes))
    if task.class_weights == "balanced":
        weights = 1 / np.maximum(counts, 1)
    else:
        named = task.class_weights or {}
        if unknown := sorted(named.keys() - set(classes)):
            raise InputError(f"task.class_weights: there is no class {', '.join(unknown)}")
        weights = np.array([named.get(name, 1.0) for name in classes])
    if not weights @ counts:
        raise InputError("task.class_weights: at least one class needs a weight above 0")
    return torch.tensor(weights * len(labels) / (weights @ counts), dtype=torch.float32)
