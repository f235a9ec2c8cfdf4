"""The losses of training and validation, for the stages that learn text or a reward."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from torch import Tensor
from torch.nn import functional

from modelyard.data.stream import Batch, Stream
from modelyard.engine.device.transfer import to_device
from modelyard.engine.task import Losses, Term, Workbench
from modelyard.tasks.vlm.data import packing
from modelyard.tasks.vlm.data.streams import TokenisedStream, real_rows
from modelyard.tasks.vlm.model import VlmModel
from modelyard.tasks.vlm.runners.base import NOTHING, Chain


class Objective(ABC):
    """What one stage learns, and how it scores held-out records."""

    def __init__(self, vlm_model: VlmModel) -> None:
        self.vlm_model, self.task = vlm_model, vlm_model.task

    def prepare(  # noqa: B027
        self, bench: Workbench, streams: Mapping[str, Stream], fresh: bool
    ) -> None:
        """Work before step 1, on all the streams that will be trained on or scored."""

    def starts_from(self, tensors: Mapping[str, Tensor]) -> None:  # noqa: B027
        """These weights of `init_from` are about to be loaded."""

    def recall(self, run: Path, streams: Iterable[TokenisedStream]) -> bool:
        """For `eval`: read what `prepare` left in a run. Returns whether it covers these sets."""
        return True

    @abstractmethod
    def term(self) -> Term: ...

    @abstractmethod
    def score(self, batch: Batch) -> Losses: ...


def _scales(chains: list[Chain], mean: str) -> tuple[np.ndarray, float]:
    """Each labelled token's factor, and the count to divide the sum of their losses by."""
    labels = np.array([example.labelled.sum() for chain in chains for example in chain], int)
    total = int(labels.sum())
    if mean == "per_sample":
        return 1 / labels.repeat(labels), len(labels)
    if mean == "per_micro_batch":
        return np.ones(total) / (total or 1), float(total > 0)
    return np.ones(total), total


class TextObjective(Objective):
    """The stages sft and pretrain: the cross entropy of the labelled tokens."""

    def term(self) -> Term:
        weights = {"loss": 1, "router_loss": self.task.router_loss}
        return Term("train", self._loss, weights, self._count)

    def _chains(self, batch: Batch, joined: bool = False) -> list[Chain]:
        chains: list[Chain] = []
        room = self.task.max_length
        for row in real_rows(batch):
            if not joined:
                chains += [[example] for example in row]
            elif sum(map(len, row)) <= room:
                chains.append(row)
            else:  # A stream's sample fills a row only on average.
                plan = packing.pack(list(map(len, row)), room, len(row))
                chains += [[row[number] for number in numbers] for numbers in plan]
        return chains

    def _count(self, batch: Batch) -> dict[str, float]:
        _, count = _scales(self._chains(batch), self.task.loss)
        return {"loss": count, "router_loss": float(count > 0)}

    def _loss(self, batch: Batch) -> Losses:
        task = self.task
        chains = self._chains(batch, task.packing == "joined")
        by_token, router = self.vlm_model.runner.token_losses(chains or [[NOTHING]], batch["media"])
        if task.token_loss == "dft":
            by_token = by_token * (-by_token.detach()).exp()
        scales, count = _scales(chains, task.loss)
        total = (by_token * to_device(scales, by_token.device, by_token.dtype)).sum()
        losses: dict[str, tuple[Tensor, float]] = {"loss": (total, count)}
        if router is not None:
            losses["router_loss"] = (router, 1.0) if count > 0 else (router * 0, 0.0)
        return losses

    def score(self, batch: Batch) -> Losses:
        chains = self._chains(batch) or [[NOTHING]]
        by_token, _ = self.vlm_model.runner.token_losses(chains, batch["media"])
        return {"loss": (by_token.sum(), len(by_token))}


def _count_pairs(batch: Batch) -> float:
    return sum(map(len, real_rows(batch))) // 2


class RewardObjective(Objective):
    """The stage rm: a head learns to give the chosen reply the higher reward."""

    def term(self) -> Term:
        return Term("train", self.score, {"loss": 1, "accuracy": 0}, _count_pairs)

    def score(self, batch: Batch) -> Losses:
        examples = [example for row in real_rows(batch) for example in row]
        rewards = self.vlm_model.rewards(examples or [NOTHING], batch["media"])
        chosen, rejected = rewards[: len(examples)].view(-1, 2).T
        return {
            "loss": (functional.softplus(rejected - chosen).sum(), len(chosen)),
            "accuracy": ((chosen > rejected).float().sum(), len(chosen)),
        }
