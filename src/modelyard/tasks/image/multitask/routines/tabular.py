"""The routines whose targets come from a table: several labels, and numbers."""

from collections.abc import Collection
from functools import cache
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.nn import functional

from modelyard.console import log
from modelyard.data.fingerprint import serialise
from modelyard.data.sources.table.columns import flag_of
from modelyard.data.sources.table.labels import (
    SEPARATORS,
    find_separators,
    spelling,
    split_labels,
    usual_spellings,
)
from modelyard.data.stream import Batch
from modelyard.engine.task import Workbench
from modelyard.errors import InputError, listing
from modelyard.metrics.multilabel import Multilabel
from modelyard.metrics.regression import Regression
from modelyard.runs.schema import Panel, Result
from modelyard.tasks.image.multitask.model import MultitaskModel, RoutineCard
from modelyard.tasks.image.multitask.routines.base import table
from modelyard.tasks.image.multitask.routines.linear import LinearRoutine
from modelyard.tasks.image.multitask.routines.table import TargetReader, Targets
from modelyard.tasks.image.panels import Explainer
from modelyard.vision.heads.targets import Labels, Numbers


class _TableRoutine(LinearRoutine):
    """A routine whose targets are columns of a CSV."""

    def _read(
        self, card: RoutineCard | None, only: Collection[str]
    ) -> tuple[list[str], dict[str, Targets]]:
        """Open the splits. Returns the columns to learn, and each split's cells in them."""
        data = self.config.data
        wanted = card["columns"] if card else data.label_columns
        reader = TargetReader(data, wanted, numbers=self.config.type == "regress")
        self._open_with(reader, only)
        sources = {split: reader.targets[each.source] for split, each in self.splits.sets.items()}
        columns = card["columns"] if card else sources["train"].columns
        for source in sources.values():
            if source.columns != columns:
                raise InputError(
                    f"{source.table.name} has the columns {', '.join(source.columns)}, and the "
                    f"training data {', '.join(columns)}. Choose some with data.label_columns."
                )
        return columns, sources

    def _rows(self, split: str, values: list[Any], dtype: torch.dtype) -> Tensor:
        """From a value for each row of the table to one for each usable image."""
        return torch.tensor(values, dtype=dtype)[torch.tensor(self.splits.sets[split].rows)]

    def fingerprint(self) -> dict[str, Any]:
        digest = xxhash.xxh3_128(serialise(sorted(self.card.items())).encode())
        for targets in self.targets.values():
            digest.update(targets.numpy().tobytes())
        return super().fingerprint() | {"targets": digest.hexdigest()}


class MultilabelRoutine(_TableRoutine):
    """Several labels for each image."""

    def _open(self, card: RoutineCard | None, only: Collection[str]) -> RoutineCard:
        columns, sources = self._read(card, only)
        listed = card["listed"] if card else len(columns) == 1 and _has_names(sources["train"])
        labels = card["labels"] if card else columns
        if listed and not card:
            labels = self._find_labels(sources["train"])
        if not listed and self.config.separator not in (";", "auto"):
            raise InputError("separator is for one column that lists labels. Remove it.")
        self.targets = {}
        for split, source in sources.items():
            flags = self._listed_flags(source, labels) if listed else _column_flags(source)
            self.targets[split] = self._rows(split, flags, torch.bool)
        threshold = self.config.threshold
        return {"labels": labels, "columns": columns, "listed": listed, "threshold": threshold}

    def _find_labels(self, train: Targets) -> list[str]:
        cells, separators = [row.cells[0] for row in train.rows], [self.config.separator]
        if separators == ["auto"]:
            separators = find_separators(set(cells), train.table.name)
            if separators != [";"]:
                shown = " and ".join(map(repr, separators))
                log.info(f"Labels are parted by {shown}. task.separator sets that.")
        names = (name for cell in cells for name in split_labels(cell, separators))
        return sorted(set(usual_spellings(names).values()))

    def _listed_flags(self, source: Targets, labels: list[str]) -> list[list[bool]]:
        number = {spelling(name): n for n, name in enumerate(labels)}
        number |= {name: n for n, name in enumerate(labels)}
        separator = self.config.separator
        tried = [*SEPARATORS, SEPARATORS, " "] if separator == "auto" else [[separator]]

        @cache
        def flags(cell: str) -> list[bool]:
            """With `auto`, by the first separator that leaves only known labels."""
            readings = [split_labels(cell, separators) for separators in tried]
            for names in readings:
                found = {number.get(name, number.get(spelling(name))) for name in names}
                if None not in found:
                    return [each in found for each in range(len(labels))]
            unknown = [name for name in readings[0] if spelling(name) not in number]
            raise ValueError(f"but the training data has no label {min(unknown)!r}")

        return [cells[0] for cells in source.parse(flags)]

    def errors(self, output: Tensor, targets: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(
            output, targets.float(), reduction="none"
        )

    def to_fit(self, keep: Tensor) -> Labels:
        return Labels(self.targets["train"][keep], self.card["labels"])

    def metric(self, output: Tensor, batch: Batch, split: str) -> Multilabel:
        real, card = batch["weight"] > 0, self.card
        return Multilabel(card["labels"], card["threshold"], output[real], batch[self.key][real])

    def panels(self, title: str, result: Result, split: str, explain: Explainer) -> list[Panel]:
        labels = {"label": self.card["labels"], "images": result["details"]["positives"]}
        return [table(f"Labels ({title})", result, labels, ["ap", "f1"])]


def _has_names(source: Targets) -> bool:
    return any(
        row.cells[0] not in ("", "-1") and flag_of(row.cells[0]) is None for row in source.rows
    )


def _column_flags(source: Targets) -> list[list[bool]]:
    """A table that says only yes may leave the other cells empty, or write -1 as CelebA does."""
    cells = {cell for row in source.rows for cell in row.cells}
    others = {cell for cell in cells if not flag_of(cell)}
    no = others if others in ({""}, {"-1"}) else set()
    return source.parse(lambda cell: cell not in no and _flag(cell))


def _flag(cell: str) -> bool:
    if (flag := flag_of(cell)) is None:
        raise ValueError("not 0 or 1")
    return flag


class RegressRoutine(_TableRoutine):
    """Numbers for each image. The head learns them scaled to unit variance."""

    def _open(self, card: RoutineCard | None, only: Collection[str]) -> RoutineCard:
        columns, sources = self._read(card, only)
        self.values = {
            split: self._rows(split, source.numbers(), torch.float64)
            for split, source in sources.items()
        }
        mean, scale = (card["mean"], card["scale"]) if card else self._scaling(columns)
        shift, unit = (torch.tensor(each, dtype=torch.float64) for each in (mean, scale))
        self.targets = {split: ((v - shift) / unit).float() for split, v in self.values.items()}
        return {"labels": columns, "columns": columns, "mean": mean, "scale": scale}

    def _scaling(self, columns: list[str]) -> tuple[list[float], list[float]]:
        if span := self.config.target_range:
            return [sum(span) / 2] * len(columns), [(span[1] - span[0]) / 2] * len(columns)
        if self.context.private:
            raise InputError(
                "privacy: the targets' mean and spread would be stored without noise. Give "
                "target_range: [lowest, highest], from what is publicly known."
            )
        values = self.values["train"]
        if flat := [
            c for c, each in zip(columns, values.T, strict=True) if each.min() == each.max()
        ]:
            raise InputError(
                f"These never vary. Leave them out of data.label_columns:{listing(flat)}"
            )
        return values.mean(0).tolist(), values.std(0, correction=0).tolist()

    def errors(self, output: Tensor, targets: Tensor) -> Tensor:
        return (output - targets).square()

    def solve(self, model: MultitaskModel, bench: Workbench, l2: float) -> dict[str, Tensor]:
        # Squared errors, unlike cross-entropy, do not flatten out, and so overfit far sooner.
        return super().solve(model, bench, 10 * l2)

    def to_fit(self, keep: Tensor) -> Numbers:
        card = self.card
        return Numbers(self.targets["train"][keep], card["labels"], card["mean"], card["scale"])

    def metric(self, output: Tensor, batch: Batch, split: str) -> Regression:
        real, card = batch["weight"] > 0, self.card
        scale, mean = torch.tensor([card["scale"], card["mean"]], dtype=torch.float64)
        targets = self.values[split][batch["index"][real].cpu()]
        return Regression(card["labels"], card["scale"], output[real].cpu() * scale + mean, targets)

    def panels(self, title: str, result: Result, split: str, explain: Explainer) -> list[Panel]:
        labels = {"target": self.card["labels"]}
        return [table(f"Targets ({title})", result, labels, ["abs_error", "rms_error", "r2"])]
