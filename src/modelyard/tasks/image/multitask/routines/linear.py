"""Routines whose head is one linear layer, and the one that classifies."""

from abc import abstractmethod
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from modelyard.console import log
from modelyard.data.dataset.load import open_splits
from modelyard.data.stream import Batch, TensorStream
from modelyard.engine.device.transfer import to_device
from modelyard.engine.features import pixel_key
from modelyard.engine.task import Losses, Workbench
from modelyard.metrics.classification import Classification
from modelyard.runs.schema import Panel, Result
from modelyard.tasks.image.multitask.model import MultitaskModel, RoutineCard
from modelyard.tasks.image.multitask.routines.base import Routine
from modelyard.tasks.image.multitask.routines.streams import RoutineStream
from modelyard.tasks.image.panels import Explainer, panels
from modelyard.tasks.image.recipe import class_weights
from modelyard.vision import probe
from modelyard.vision.augment import partners
from modelyard.vision.heads.targets import Classes, Targets
from modelyard.vision.transforms import Crop


class LinearRoutine(Routine):
    """A routine whose head is one linear layer, and so can be fitted as a linear probe."""

    targets: dict[str, Tensor]
    """By split, a row for each image."""
    class_weights: Tensor | None = None

    @abstractmethod
    def to_fit(self, keep: Tensor) -> Targets:
        """The targets of the training images in a mask, for a head that is cross-validated."""

    @abstractmethod
    def errors(self, output: Tensor, targets: Tensor) -> Tensor:
        """The loss: one for each sample, or one for each of its outputs."""

    def sample(self, split: str, index: int, crop: Crop) -> dict[str, Any]:
        return {self.key: self.targets[split][index]}

    def loss(self, output: Tensor, batch: Batch) -> Losses:
        each = self.errors(output, batch[self.key]).view(len(output), -1).mean(1)
        if "mixed" in batch:
            other = self.errors(output, partners(batch[self.key])).view(len(output), -1).mean(1)
            each = each.lerp(other, batch["mixed"].mean((1, 2)))
        return {"loss": ((each * batch["weight"]).sum(), self.count(batch))}

    def solve(self, model: MultitaskModel, bench: Workbench, l2: float) -> dict[str, Tensor]:
        stream = RoutineStream([self], "train")
        rows = bench.encode(
            f"features of {self.name}",
            stream,
            lambda batch: {"features": model.backbone(model.normalise(batch["image"])).float()},
            module="backbone",
            key=lambda i: f"{self.context.feature_key} {stream.images.content_key(i)}",
        )
        if depth := model.read_layer:
            pooled = rows["features"].float()
            rows["features"] = bench.encode(
                f"projections of {self.name}",
                TensorStream(pooled=pooled),
                lambda batch: {"features": model.project(batch["pooled"], stop=depth)},
                module="projection",
                key=lambda i: f"{self.context.feature_key} {depth} {pixel_key(pooled[i].numpy())}",
            )["features"]
        real = rows["weight"] > 0
        weight, bias = probe.fit(
            bench,
            probe.keep_rows(rows["features"].float(), real),
            self.targets["train"][real],
            len(self.card["labels"]),
            lambda output, targets: self.errors(output, targets).sum(),
            self.config.model_dump_json(include={"type", "label_smoothing", "class_weights"}),
            l2,
        )
        return {"weight": weight, "bias": bias}


class ClassifyRoutine(LinearRoutine):
    """One label for each image."""

    def _open(self, card: RoutineCard | None, only: Collection[str]) -> RoutineCard:
        known, context = card["labels"] if card else None, self.context
        self.splits = open_splits(
            self.config.data,
            context.side,
            known,
            only,
            stratify=context.stratify,
            private=context.private,
            draft=context.draft,
            windows=context.windows,
        )
        sets = self.splits.sets
        self.targets = {split: torch.from_numpy(sets[split].labels).long() for split in sets}
        if self.splits.made and "train" in sets:
            for label in np.setdiff1d(sets["val"].labels, sets["train"].labels):
                name = self.splits.classes[label]
                log.warning(f"Every image of {name!r} was held out. Add more, or set data.val.")
        classes = list(self.splits.classes)
        if (asked := getattr(self.config, "class_weights", None)) and not card:
            self.class_weights = class_weights(
                asked, classes, sets["train"].labels, context.private
            )
        return {"labels": classes}

    def errors(self, output: Tensor, targets: Tensor) -> Tensor:
        smoothing = getattr(self.config, "label_smoothing", 0)
        weights = (
            None if self.class_weights is None else to_device(self.class_weights, output.device)
        )
        return functional.cross_entropy(
            output, targets, weights, reduction="none", label_smoothing=smoothing
        )

    def to_fit(self, keep: Tensor) -> Targets:
        return Classes(self.targets["train"][keep], self.card["labels"])

    def metric(self, output: Tensor, batch: Batch, split: str) -> Classification:
        real, k = batch["weight"] > 0, self.config.top_k
        logits, labels = output[real], batch[self.key][real]
        metric = Classification(self.card["labels"], logits, labels, batch["index"][real])
        hits = logits.topk(min(k, logits.shape[1])).indices == labels[:, None]
        pairs, top = metric.means.pairs, (float(hits.sum()), float(len(labels)))
        metric.means.pairs = {"accuracy": pairs["accuracy"], f"top{k}": top, "loss": pairs["loss"]}
        return metric

    def panels(self, title: str, result: Result, split: str, explain: Explainer) -> list[Panel]:
        return panels(title, result, self.card["labels"], self.splits.sets[split], explain)
