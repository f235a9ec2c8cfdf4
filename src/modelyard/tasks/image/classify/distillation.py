"""Knowledge distillation: what `task.teacher` adds to a classifier's data, loss and records."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from modelyard.console import log
from modelyard.data.dataset.formats import evaluation_sources
from modelyard.data.dataset.image_set import digest_of
from modelyard.data.dataset.load import Splits
from modelyard.data.sources.base import Source
from modelyard.data.stream import Batch, Stream
from modelyard.data.validate import check_each
from modelyard.engine.task import Losses, Term, summed
from modelyard.errors import SampleError, counted
from modelyard.tasks.image.classify import student
from modelyard.tasks.image.classify.config import ClassifyRun, TeacherConfig
from modelyard.tasks.image.classify.model import Classifier, TeacherSpec
from modelyard.tasks.image.classify.teacher import Teacher
from modelyard.tasks.image.classify.unlabelled import UNLABELLED, open_unlabelled
from modelyard.vision import augment
from modelyard.vision.transforms import ImageStream, Transform

_SIMILARITY_TEMPERATURE = 0.2


def soft_loss(logits: Tensor, taught: Tensor, temperature: float) -> Tensor:
    """For each sample, T squared times KL(teacher || student), with both softened by T."""
    ours, theirs = ((each.float() / temperature).log_softmax(1) for each in (logits, taught))
    divergence = functional.kl_div(ours, theirs, reduction="none", log_target=True)
    return divergence.sum(1) * temperature**2


def similarity_loss(features: Tensor, taught: Tensor, group_size: int) -> Tensor:
    """For each sample, KL(teacher || student) over which other sample of its group is nearest.

    It needs no projection between the two models' features, whose widths may differ.
    """

    def logits(rows: Tensor) -> Tensor:
        groups = rows.float().unflatten(0, (-1, group_size))
        groups = functional.normalize(groups - groups.mean(1, keepdim=True), dim=2)
        own = torch.eye(group_size, dtype=torch.bool, device=rows.device)
        return (groups @ groups.mT / _SIMILARITY_TEMPERATURE).masked_fill(own, -1e4).flatten(0, 1)

    with torch.autocast(features.device.type, enabled=False):
        return soft_loss(logits(features), logits(taught), 1)


class Distillation:
    """A teacher, matched to a student's data. `config` has the defaults that it changes."""

    def __init__(
        self, teacher: Teacher, config: ClassifyRun, splits: Splits, class_weights: Tensor
    ) -> None:
        assert config.task.teacher
        self.config, self._teacher, self._splits = config, teacher, splits
        self._order = teacher.order_for(splits.classes).to(teacher.device)
        self._class_weights = class_weights.to(teacher.device)
        sets = {}
        if location := config.task.teacher.unlabelled:
            sets[UNLABELLED] = open_unlabelled(location, config.task.data, splits, self._held_out)
        self._unlabelled, self._count = Splits(("",), sets, None), sum(map(len, sets.values()))
        self.config = student.resolve_defaults(config, len(splits.sets["train"]), self._count)
        self._settings = cast(TeacherConfig, self.config.task.teacher)
        log.info(f"Distilling from {describe(self.spec())}.")
        self._warn_of_leaks()

    @cached_property
    def _held_out(self) -> list[int]:
        """The digests of all images that the student is scored on."""
        digests, data = [], self.config.task.data
        for images in (each for split, each in self._splits.sets.items() if split != "train"):
            if images.digests is None:  # Shards are not scanned, as a rule.
                digests += _digests(images.source, images.rows.tolist())
            else:
                digests += images.digests.tolist()
        for each in self.config.evaluation.sets.values():
            found = evaluation_sources(data.replace(val=each.data), ["val"], self._splits.classes)
            digests += _digests(found["val"], range(len(found["val"])))
        return digests

    def _warn_of_leaks(self) -> None:
        if "privacy" in self._teacher.card:
            log.warning("The teacher is private. The student is not, since it trains on the data.")
        if (trained := self._teacher.trained_on()) is None:
            log.info("The teacher has no data.csv, so overlap with held-out images is not checked.")
        elif count := sum(digest in trained for digest in self._held_out):
            log.warning(
                f"The teacher trained on {count:,} of the {len(self._held_out):,} held-out images, "
                "which flatters the student's scores. Give both runs the same splits."
            )

    def streams(self, make_transform: Callable[..., Transform]) -> dict[str, Stream]:
        transform = make_transform(teacher=self._teacher.view)
        streams: dict[str, Stream] = {}
        for name, images in {"train": self._splits.sets["train"], **self._unlabelled.sets}.items():
            stream = ImageStream(images, transform, self.config.task.data.on_error == "skip")
            stream.group = math.lcm(stream.group, cast(int, self._settings.group_size or 1))
            streams[name] = stream
        return streams

    def terms(self, model: Classifier) -> list[Term]:
        """Each step takes a batch of unlabelled images too, if there are any."""
        return [Term(name, partial(self._unlabelled_loss, model)) for name in self._unlabelled.sets]

    def blend(
        self, hard: Tensor, batch: Batch, features: Tensor, logits: Tensor, targets: Tensor
    ) -> Tensor:
        """Each labelled sample's loss. `hard` is that on its `targets`, which may be mixed."""
        return (1 - self._settings.weight) * hard + self._losses(batch, features, logits, targets)

    def _unlabelled_loss(self, model: Classifier, batch: Batch) -> Losses:
        pixels = model.normalise(batch["image"])
        features = model.features(augment.mix(pixels, batch)[0] if "box" in batch else pixels)
        losses = self._losses(batch, features, model.classify(features), None)
        return summed(batch, unlabelled_loss=losses)

    def _losses(
        self, batch: Batch, features: Tensor, logits: Tensor, targets: Tensor | None
    ) -> Tensor:
        """The teacher's part. Without `targets`, its own answer decides a sample's class weight."""
        settings, weights = self._settings, self._class_weights
        their_features, their_logits = self._teacher(batch)
        their_logits = their_logits.index_select(1, self._order)
        targets = their_logits.softmax(1) if targets is None else targets
        weights = weights[targets] if targets.ndim == 1 else (targets * weights).sum(1)
        losses = settings.weight * weights * soft_loss(logits, their_logits, settings.temperature)
        if isinstance(size := settings.group_size, int):
            losses += float(settings.similarity) * similarity_loss(features, their_features, size)
        return losses

    def fingerprint(self) -> dict[str, Any]:
        return {"teacher": {"digest": self._teacher.digest}, **self._unlabelled.fingerprint()}

    def records(self) -> Iterator[Mapping[str, str]]:
        """The unlabelled images, in the columns that the labelled ones have."""
        blank = dict.fromkeys(next(self._splits.records(), ()), "")
        return (blank | row for row in self._unlabelled.records())

    def spec(self) -> TeacherSpec:
        card = self._teacher.card
        return {
            "name": self._teacher.name,
            "model": card.get("base", {}).get("name") or card["backbone"]["architecture"],
            "temperature": self._settings.temperature,
            "weight": self._settings.weight,
            "similarity": float(self._settings.similarity),
            "unlabelled": self._count,
        }


def describe(spec: TeacherSpec) -> str:
    """For the log and the model card."""
    more = f", with {counted(spec['unlabelled'], 'unlabelled image')}" if spec["unlabelled"] else ""
    return (
        f"{spec['name']} ({spec['model']}), at temperature {spec['temperature']:g}, weight "
        f"{spec['weight']:g} and similarity {spec['similarity']:g}{more}"
    )


def _digests(source: Source, rows: Sequence[int]) -> list[int]:
    found = check_each(
        rows, len(rows), lambda row: digest_of(source.read(row)), "reading held-out images"
    )
    return [each for each in found if not isinstance(each, SampleError)]
