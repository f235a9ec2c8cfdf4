"""Runs the audit before a task's first step, and completes its final weights."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from modelyard.console import log
from modelyard.data.dataset.image_set import ImageSet
from modelyard.data.dataset.load import Splits
from modelyard.data.stream import TensorStream
from modelyard.engine.features import whole
from modelyard.engine.task import Workbench
from modelyard.errors import counted
from modelyard.runs.schema import Panel
from modelyard.tasks.image import heads
from modelyard.tasks.image.recipe import can_cross_validate
from modelyard.tasks.image.scoring import image_batches
from modelyard.tasks.image.trust.audit import ISSUES, Examined, Finding, audit
from modelyard.tasks.image.trust.gallery import audit_panels
from modelyard.vision import unknown
from modelyard.vision.heads.folds import nearest
from modelyard.vision.heads.rich import RichHead
from modelyard.vision.heads.search import Candidate, Fitted, Search
from modelyard.vision.heads.targets import Classes
from modelyard.vision.heads.temperature import fit_temperature
from modelyard.vision.onnx import Outputs
from modelyard.vision.probe import keep_rows
from modelyard.vision.transforms import EvalTransform, ImageStream

if TYPE_CHECKING:
    from modelyard.tasks.image.base import ImageTask

_MOST_REFERENCES, _MOST_HELD_OUT = 3000, 1000


@dataclass(frozen=True)
class ClassHead:
    """A head that gives each image one class."""

    name: str
    """Its key in the card."""
    module: str
    routine: str
    """For messages and file names. Empty if the task has no routines."""
    splits: Splits
    skip_errors: bool

    @property
    def table(self) -> str:
        return f"audit.{self.routine}" if self.routine else "audit"

    @property
    def prefix(self) -> str:
        return self.routine and f"{self.routine}: "


@dataclass(frozen=True)
class _Encoded:
    """Readable images with their features."""

    images: ImageSet
    features: Tensor

    @property
    def labels(self) -> Tensor:
        return torch.from_numpy(self.images.labels).long()


class Trust:
    """Does what `task.audit`, `task.calibrate` and `task.unknown` ask for, for each class head."""

    def __init__(self, task: "ImageTask[Any]") -> None:
        self._task = task
        self._chosen: dict[str, heads.Chosen] = {}
        self._references: dict[str, Tensor] = {}
        self.findings: dict[str, list[Finding]] = {}

    def remember(self, name: str, chosen: heads.Chosen) -> None:
        """Keep what choosing a head has computed. Its backbone stays as it is."""
        self._chosen[name] = chosen

    def audit(self, bench: Workbench, fresh: bool) -> None:
        """Before any step, since a backbone that has learnt a wrong label would vouch for it."""
        for head in self._task._class_heads():
            if chosen := self._chosen.get(head.name):
                wanted = head.splits.sets["train"].rows[_references(head.splits.sets["train"])]
                kept = torch.from_numpy(np.isin(chosen.images.rows, wanted))
                self._references[head.name] = chosen.pooled[kept]
            if self._task.config.task.audit and fresh:
                self._report(bench, head, self._examine(bench, head, chosen))
            elif self._task.config.task.audit:
                self.findings[head.name] = [
                    Finding._make([*(row.get(key, "") for key in Finding._fields[:-1]), math.nan])
                    for row in bench._read_table(head.table)
                ]
        self._chosen.clear()

    def _examine(
        self, bench: Workbench, head: ClassHead, chosen: heads.Chosen | None
    ) -> list[Finding]:
        width, classes = self._task.model.width, head.splits.classes
        sets = {"train": _Encoded(chosen.images, chosen.pooled)} if chosen else {}
        for split, images in head.splits.sets.items():
            if split not in sets and not (split == "test" and self._task._is_trial):
                sets[split] = self._encode(bench, head, split, images)
        train = sets["train"]
        checks_labels = chosen or can_cross_validate(len(train.images), len(classes))
        if not checks_labels:
            log.warning(f"{head.prefix}There are too few images for the audit to check labels.")

        def work(check_signals: Callable[[], None]) -> list[Finding]:
            fitted = chosen.fitted if chosen else None
            if checks_labels and not fitted:
                targets, groups = Classes(train.labels, classes), heads.groups_of(train.images)
                search = Search(train.features, width, targets, groups, check_signals)
                fitted = search.fit(Candidate(width, kernel=False))
            examined = {}
            for split, each in sets.items():
                predictions = None
                if fitted:
                    predictions = fitted.predictions if each is train else _predict(fitted, each)
                examined[split] = Examined(each.images, each.features[:, :width], predictions)
            return audit(examined, classes, check_signals)

        return bench.on_main(work)

    def _report(self, bench: Workbench, head: ClassHead, findings: list[Finding]) -> None:
        self.findings[head.name] = findings
        bench._write_table(head.table, (each._asdict() for each in findings), Finding._fields)
        counts = Counter(each.issue for each in findings)
        self._task._card.setdefault("audit", {})[head.name] = {key: counts[key] for key in ISSUES}
        found = [counted(counts[issue], noun) for issue, noun in ISSUES.items()]
        if crossing := sum(each.issue == "duplicate" and each.score > 1 for each in findings):
            found[1] += f" ({crossing:,} across splits or labels)"
        where = f" See {head.table}.csv." if findings else ""
        log.info(f"{head.prefix}audit: {', '.join(found)}.{where}")
        if counts["duplicate"] > sum(map(len, head.splits.sets.values())) / 2:
            log.warning(
                f"{head.prefix}Most images look like copies. Plain ones, such as digits or icons, "
                "can match without being copies, so look at the pairs before you leave any out."
            )

    def panels(self, name: str, most: int = 24) -> list[Panel]:
        return [
            panel
            for head in self._task._class_heads()
            if head.name == name and name in self.findings
            for panel in audit_panels(self.findings[name], head.splits.sets, head.routine, most)
        ]

    def finalise(self, bench: Workbench) -> dict[str, Tensor]:
        """Calibrate, and learn to tell unknown images. Returns the tensors that this sets."""
        task, tensors = self._task.config.task, dict[str, Tensor]()
        calibrates = task.calibrate and task.head == "logistic"
        for head in self._task._class_heads() if calibrates or task.unknown else ():
            held_out = None
            if (val := head.splits.sets.get("val")) is not None:
                held_out = self._encode(bench, head, "val", val.select(_spread(len(val))))
            if calibrates and held_out:
                tensors |= self._calibrate(bench, head, held_out)
            if task.unknown:
                tensors |= self._learn_unknown(bench, head, held_out, task.unknown)
        if tensors:
            self._task.model.shape_unknown(self._task._card)
            bench.assign(tensors)
        return tensors

    def _calibrate(self, bench: Workbench, head: ClassHead, val: _Encoded) -> dict[str, Tensor]:
        model = self._task.model
        logits = bench.encode(
            "calibrating",
            TensorStream(features=val.features),
            lambda batch: {"logits": model.logits(batch["features"], head.name)},
            module=None,
            key=None,
            fp32=True,
        )["logits"]
        temperature = fit_temperature(logits, val.labels)
        self._task._card.setdefault("temperatures", {})[head.name] = temperature
        log.info(
            f"{head.prefix}Calibrated on {counted(len(logits), 'validation image')}, with a "
            f"temperature of {temperature:.3g}."
        )
        layer = model.get_submodule(head.module).state_dict(prefix=f"{head.module}.")
        return {name: whole(each, bench.device) / temperature for name, each in layer.items()}

    def _learn_unknown(
        self, bench: Workbench, head: ClassHead, val: _Encoded | None, rate: float
    ) -> dict[str, Tensor]:
        width, train = self._task.model.width, head.splits.sets["train"]
        if (references := self._references.get(head.name)) is None:
            references = self._encode(
                bench, head, "train", train.select(_references(train))
            ).features
        references = normalize(references[:, :width])
        if val and unknown.least_rate(len(val.images)) <= rate:
            distances = unknown.distances(val.features[:, :width], references)
        else:
            rows = torch.from_numpy(_spread(len(references))).nonzero()[:, 0]
            count = min(unknown.NEIGHBOURS, len(references) - 1)
            distances = 1 - nearest(references, rows, count)[0].mean(1)
        if rate < (least := unknown.least_rate(len(distances))):
            log.warning(
                f"{head.prefix}With {len(distances):,} images to set its threshold, task.unknown "
                f"comes to about {least:.2g}, not {rate:g}."
            )
        held_out = unknown.held_out(distances)
        spec = {"references": len(references), "rate": rate, "held_out": held_out}
        self._task._card.setdefault("unknown", {})[head.name] = spec
        return {f"unknown.{head.name}.features": references}

    def reset_thresholds(self, exported: Outputs) -> None:
        """Quantising moves the distances, so measure the validation images under the export."""
        specs = self._task._card.get("unknown", {})
        view = EvalTransform.of(self._task._card["input"])
        for head in self._task._class_heads():
            val, spec = head.splits.sets.get("val"), specs.get(head.name)
            if not spec or val is None:
                continue
            is_whole = len(set(val.labels)) == len(head.splits.classes)
            if not is_whole or unknown.least_rate(len(val)) > spec["rate"]:
                log.warning(
                    f"{head.prefix}The threshold for unknown images stays that of fp32. Setting "
                    "it again would take more validation images, of every class."
                )
                continue
            output = sorted(specs).index(head.name) - len(specs)
            batches = image_batches([ImageStream(val, view, True)], _MOST_HELD_OUT)
            spec["held_out"] = unknown.held_out(torch.cat([exported(x)[output] for x in batches]))

    def _encode(self, bench: Workbench, head: ClassHead, split: str, images: ImageSet) -> _Encoded:
        stream = ImageStream(images, EvalTransform.of(self._task._card["input"]), head.skip_errors)
        title = f"{head.routine} {split}".strip()
        rows = self._task._encode_images(bench, title, stream, images, fp32=split != "train")
        real = rows["weight"] > 0
        return _Encoded(images.select(real.numpy()), keep_rows(rows["features"], real))


def _predict(fitted: Fitted, held_out: _Encoded) -> Tensor:
    head = RichHead(RichHead.spec_of(fitted.tensors))
    head.load_state_dict(fitted.tensors)
    targets, parts = Classes(held_out.labels, ()), torch.arange(len(held_out.images)).split(1024)
    found = (targets.predictions(head(held_out.features[p]) * fitted.temperature, p) for p in parts)
    return torch.cat(list(found)).double()


def _spread(count: int) -> np.ndarray:
    """A mask of evenly spaced images."""
    return np.isin(np.arange(count), np.linspace(0, count - 1, _MOST_HELD_OUT).round())


def _references(images: ImageSet) -> np.ndarray:
    """A mask that takes as many of each class as it can, so that rare ones stay known."""
    order = np.random.default_rng(0).permutation(len(images))
    order = order[images.labels[order].argsort(kind="stable")]
    labels = images.labels[order]
    places = np.arange(len(order)) - labels.searchsorted(labels)
    return np.isin(np.arange(len(order)), order[places.argsort(kind="stable")[:_MOST_REFERENCES]])
