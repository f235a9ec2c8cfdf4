"""SimCLR as a routine: each view must find its twin among all views of the global batch."""

import math
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from modelyard.data.stream import Batch
from modelyard.engine.task import Losses, Workbench
from modelyard.errors import InputError
from modelyard.metrics.metric import Means
from modelyard.runs.schema import Panel, Result
from modelyard.tasks.image.multitask.model import MultitaskModel, RoutineCard
from modelyard.tasks.image.multitask.routines.linear import ClassifyRoutine
from modelyard.tasks.image.multitask.routines.sources import is_unlabelled, read_unlabelled
from modelyard.tasks.image.multitask.routines.streams import FLIP_ORDER, PairStream
from modelyard.tasks.image.panels import Explainer
from modelyard.vision.augment import TrainTransform
from modelyard.vision.transforms import Crop

ONLY_LOGGED = ("contrast_accuracy", "contrast_entropy", "accuracy")
# Finite, so that a weight of 0 can cancel it.
_NEVER = -1e9


class _Gather(torch.autograd.Function):
    """Each rank's rows get the gradient of every rank's loss."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        parts = [torch.empty_like(rows) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, rows.contiguous())
        return torch.stack(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(gradient)
        return gradient[dist.get_rank()]


@torch.compiler.disable
def _from_all_ranks(views: Tensor, weight: Tensor, batch_size: int) -> tuple[Tensor, Tensor, int]:
    """The views and weights of the global batch, and where this rank's begin."""
    share = math.ceil(batch_size / dist.get_world_size())
    # One message holds both. Ranks with a smaller share fill theirs up with rows of weight 0.
    rows = functional.pad(torch.cat([views, weight[:, None]], 1), (0, 0, 0, 2 * share - len(views)))
    rows = _Gather.apply(rows).flatten(0, 1)
    return rows[:, :-1], rows[:, -1], 2 * share * dist.get_rank()


def contrast(
    views: Tensor, weight: Tensor, temperature: float, batch_size: int | None = None
) -> dict[str, Tensor]:
    """Sums over this rank's images, whose projections are the rows 2i and 2i + 1 of `views`.

    The loss of an image is that of both its views. With the global `batch_size`, the views of
    other ranks are candidates too.
    """
    weight = weight.repeat_interleave(2)
    others, present, start = views, weight, 0
    if batch_size and dist.is_initialized():
        others, present, start = _from_all_ranks(views, weight, batch_size)
    own = start + torch.arange(len(views), device=views.device)
    barred = (present == 0) | (own[:, None] == torch.arange(len(others), device=views.device))
    logs = (views @ others.T / temperature).masked_fill(barred, _NEVER).log_softmax(1)
    twins = own ^ 1
    return {
        "loss": -(logs.gather(1, twins[:, None])[:, 0] * weight).sum(),
        "contrast_accuracy": ((logs.argmax(1) == twins) * weight).sum() / 2,
        "contrast_entropy": -((logs.exp() * logs).detach().sum(1) * weight).sum() / 2,
    }


class ContrastiveRoutine(ClassifyRoutine):
    """SimCLR. Its linear head, if it has one, is a probe that sends no gradient back."""

    def _open(self, card: RoutineCard | None, only: Collection[str]) -> RoutineCard:
        config = self.config
        labelled = bool(card["labels"]) if card else not is_unlabelled(config.data.train)
        self.probe = labelled if config.probe == "auto" else config.probe
        if self.probe and not labelled:
            raise InputError(f"probe needs classes, and {config.data.train} has none. Remove it.")
        if not self.probe and (config.zero_labels or config.zero_init or config.top_k != 5):
            raise InputError("zero_labels, zero_init and top_k are for a probe, and there is none")
        if not labelled:
            self._open_files(read_unlabelled, only)
            return {"labels": [], "probe": False}
        described = super()._open(card, only)
        if config.zero_labels and "train" in self.targets:
            self.targets["train"] = torch.zeros_like(self.targets["train"])
        return described | {"probe": self.probe}

    def sample(self, split: str, index: int, crop: Crop) -> dict[str, Any]:
        return super().sample(split, index, crop) if self.probe else {}

    def loss_names(self) -> list[str]:
        return ["loss", *ONLY_LOGGED[:2], *(("probe_loss", "accuracy") if self.probe else ())]

    def _contrast(
        self, model: MultitaskModel, batch: Batch, batch_size: int | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The features that linear heads read, and the sums of `contrast`."""
        pooled = model.backbone(model.normalise(batch["views"].flatten(0, 1)))
        read = model.project(pooled, stop=model.read_layer)
        views = model.project(read, start=model.read_layer).float()
        with torch.autocast(views.device.type, enabled=False):
            views = functional.normalize(views) if self.config.normalize else views
            return read, contrast(views, batch["weight"], self.config.temperature, batch_size)

    def train(self, model: MultitaskModel, batch: Batch, batch_size: int) -> Losses:
        read, sums = self._contrast(model, batch, batch_size)
        if self.probe:
            logits = model.heads[self.name](model.dropout(read.detach()))
            labels, weight = (batch[key].repeat_interleave(2) for key in (self.key, "weight"))
            sums["probe_loss"] = (self.errors(logits, labels) * weight).sum() / 2
            sums["accuracy"] = ((logits.argmax(1) == labels) * weight).sum() / 2
        return {name: (total, self.count(batch)) for name, total in sums.items()}

    def held_out(self, split: str) -> PairStream:
        config = self.config.augment.replace(start_size=None)
        transform = TrainTransform(self.context.transform, config, flip_order=FLIP_ORDER)
        return PairStream([self], split, transform)

    def output(self, model: MultitaskModel, batch: Batch) -> Any:
        """The negatives are those of this batch alone, so that ranks do not change the score."""
        _, sums = self._contrast(model, batch, None)
        return sums, super().output(model, batch) if self.probe else None

    def metric(self, output: Any, batch: Batch, split: str) -> Any:
        sums, logits = output
        means = Means({name: (total, self.count(batch)) for name, total in sums.items()})
        if not self.probe:
            return means
        metric = super().metric(logits, batch, split)
        metric.means.pairs["probe_loss"] = metric.means.pairs.pop("loss")
        metric.means.merge(means)
        return metric

    def solve(self, model: MultitaskModel, bench: Workbench, l2: float) -> dict[str, Tensor]:
        return super().solve(model, bench, l2) if self.probe else {}

    def panels(self, title: str, result: Result, split: str, explain: Explainer) -> list[Panel]:
        """A probe gets no heat maps."""
        return super().panels(title, result, split, lambda photos: []) if self.probe else []
