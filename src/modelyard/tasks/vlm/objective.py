"""The losses of training and validation, and the scoring of answers."""

import numpy as np
from torch import Tensor
from torch.nn import functional

from modelyard.data.stream import Batch
from modelyard.engine.device.transfer import to_device
from modelyard.engine.task import Losses, Term
from modelyard.tasks.vlm.answers import Answers, closest
from modelyard.tasks.vlm.model import VlmModel
from modelyard.tasks.vlm.runners.base import NOTHING


def _weights(batch: Batch) -> list[float]:
    """Each example's weight: 1, or 0 for padding."""
    weights = zip(batch["rows"], batch["weight"].tolist(), strict=True)
    return [weight for row, weight in weights for _ in row]


def _count_pairs(batch: Batch) -> float:
    return sum(_weights(batch)) / 2


def _scales(batch: Batch, mean: str) -> tuple[list[float], float]:
    """Each example's factor for its token losses, and the count to divide their sum by."""
    weights = _weights(batch)
    labels = [int(example.labelled.sum()) for row in batch["rows"] for example in row]
    total = sum(weight * count for weight, count in zip(weights, labels, strict=True))
    if mean == "per_sample":
        return [weight / count for weight, count in zip(weights, labels, strict=True)], sum(weights)
    if mean == "per_micro_batch":
        return [weight / (total or 1) for weight in weights], float(total > 0)
    return weights, total


class VlmObjective:
    """Computes a batch's losses, or generates and scores its answers."""

    def __init__(self, vlm_model: VlmModel) -> None:
        self.vlm_model, self.task = vlm_model, vlm_model.task

    def term(self) -> Term:
        if self.task.stage == "rm":
            return Term("train", self._rank, {"loss": 1, "accuracy": 0}, _count_pairs)
        weights = {"loss": 1, "router_loss": self.task.router_loss}
        return Term("train", self._loss, weights, self._count)

    def _count(self, batch: Batch) -> dict[str, float]:
        _, count = _scales(batch, self.task.loss)
        return {"loss": count, "router_loss": float(count > 0)}

    def _loss(self, batch: Batch) -> Losses:
        task = self.task
        scales, count = _scales(batch, task.loss)
        total, router = self._summed(batch, scales, joined=task.packing == "joined")
        losses = {"loss": (total, count)}
        if router is not None:
            losses["router_loss"] = (router, 1.0) if count > 0 else (router * 0, 0.0)
        return losses

    def _summed(
        self, batch: Batch, scales: list[float], joined: bool
    ) -> tuple[Tensor, Tensor | None]:
        rows = [row for row, real in zip(batch["rows"], batch["weight"], strict=True) if real]
        examples = [example for row in rows for example in row]
        chains = [row for row in rows if row] if joined else [[example] for example in examples]
        losses, router = self.vlm_model.runner.token_losses(chains or [[NOTHING]], batch["media"])
        counts = [int(example.labelled.sum()) for example in examples]
        by_token = np.repeat([scale for scale in scales if scale], counts)
        return (losses * to_device(by_token, losses.device, losses.dtype)).sum(), router

    def _rank(self, batch: Batch) -> Losses:
        examples = [example for row in batch["rows"] for example in row] or [NOTHING] * 2
        chosen, rejected = self.vlm_model.rewards(examples, batch["media"]).view(-1, 2).T
        weights = to_device(_weights(batch)[::2] or [0], chosen.device, chosen.dtype)
        count = _count_pairs(batch)
        return {
            "loss": ((functional.softplus(rejected - chosen) * weights).sum(), count),
            "accuracy": (((chosen > rejected) * weights).sum(), count),
        }

    def score(self, batch: Batch) -> Losses:
        if self.task.stage == "rm":
            return self._rank(batch)
        scales, count = _scales(batch, "per_token")
        return {"loss": (self._summed(batch, scales, joined=False)[0], count)}

    def answer(self, batch: Batch) -> Answers:
        assert self.task.answers
        prompts, most = [prompt for (prompt,) in batch["rows"]], self.task.answers.max_new_tokens
        answers = self.vlm_model.answer(prompts, batch["media"], most)
        truths = map(closest, answers, batch["truths"])
        answered = zip(batch["index"], answers, truths, strict=True)
        return Answers(each for each, real in zip(answered, batch["weight"], strict=True) if real)
