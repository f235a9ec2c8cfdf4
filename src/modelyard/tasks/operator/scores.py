"""Cosine to the target and retrieval of it, for the operator and for baselines without one."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from modelyard.metrics.intervals import wilson
from modelyard.metrics.metric import Metric
from modelyard.runs.log import FORMER_NAMES

_ROWS = 1024
SCORES = tuple(FORMER_NAMES)
"""The first that a run has ranks its steps."""


class Retrieval(Metric):
    """Scores the operator and the baselines by retrieval among all targets of the set.

    Columns: `index`, `result`, `inputs`, `target`, `loss`, perhaps `goal` and `shortcut`, and
    `preview`, which marks the rows that are shown but not scored.
    """

    def __init__(
        self, columns: Mapping[str, Tensor], slots: Sequence[str], with_embeddings: bool = False
    ) -> None:
        self.parts, self.slots, self.with_embeddings = [columns], slots, with_embeddings

    def merge(self, other: Self) -> None:
        self.parts += other.parts

    def _rows(self, preview: bool) -> dict[str, Tensor]:
        columns = {name: torch.cat([part[name] for part in self.parts]) for name in self.parts[0]}
        order = columns["index"].argsort()
        order = order[columns["preview"][order] == preview]
        return {name: column[order] for name, column in columns.items()}

    def values(self) -> dict[str, float]:
        rows = self._rows(preview=False)
        if not len(rows["index"]):
            return {}
        inputs = rows["inputs"]
        # The suffix of each guess's scores, that of release 0.2.0, and the guess.
        guesses: list[tuple[str, str | None, Tensor]] = [("", "", rows["result"])]
        if "shortcut" in rows:
            guesses.append(("_of_linear_shortcut", None, rows["shortcut"]))
        for slot, letter, embeddings in zip(self.slots, "ab", inputs.unbind(1), strict=False):
            guesses.append((f"_of_{slot.replace('/', '_')}_alone", f"_{letter}", embeddings))
        if inputs.shape[1] > 1:
            guesses.append(("_of_mean_input", "_mean", inputs.mean(1)))
        values, former = dict[str, float](), dict[str, float]()
        for suffix, old, guess in guesses:
            scores = {"goal_cosine": _cosine(guess, rows["goal"])} if "goal" in rows else {}
            scores["retrieval_accuracy"] = _recall(guess, rows["target"])
            scores["target_cosine"] = _cosine(guess, rows["target"])
            values |= {name + suffix: value for name, value in scores.items()}
            if old is not None:
                former |= {FORMER_NAMES[name] + old: value for name, value in scores.items()}
        _, low, high = wilson(values["retrieval_accuracy"], len(inputs))
        values |= {"retrieval_accuracy_low": low, "retrieval_accuracy_high": high}
        return values | {"loss": rows["loss"].double().mean().item()} | former

    def details(self) -> dict[str, Any]:
        """For each preview, the nearest scored target to its result and to its inputs' mean."""
        pool, rows = self._rows(preview=False), self._rows(preview=True)
        previews = []
        for number, index in enumerate(rows["index"].tolist()):
            shown = {"result": rows["result"][number], "mean": rows["inputs"][number].mean(0)}
            entry: dict[str, Any] = {"index": index}
            for name, embedding in (shown | {"target": rows["target"][number]}).items():
                nearest = (normalize(pool["target"]) @ embedding).argmax()
                entry[name] = {"nearest": int(pool["index"][nearest])}
                if self.with_embeddings:
                    entry[name]["embedding"] = embedding.tolist()
            previews.append(entry)
        return {"previews": previews}


def _cosine(guesses: Tensor, targets: Tensor) -> float:
    return torch.cosine_similarity(guesses.double(), targets.double()).mean().item()


def _recall(guesses: Tensor, targets: Tensor) -> float:
    """The share of the guesses whose nearest target is their own, or a copy of it."""
    pool, own = targets.unique(dim=0, return_inverse=True)
    pool = normalize(pool.double())
    nearest = torch.cat([(part.double() @ pool.T).argmax(1) for part in guesses.split(_ROWS)])
    return (nearest == own).double().mean().item()
