"""A trained classifier that a student learns from. It stays outside the model that is trained."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import cast

import torch
import xxhash
from torch import Tensor

from modelyard.data.dataset.window import WindowFinder
from modelyard.data.media.depth import Window
from modelyard.data.stream import Batch
from modelyard.engine.device.hardware import DTYPES
from modelyard.engine.features import digest_tensors
from modelyard.engine.runtime import Runtime
from modelyard.errors import InputError, listing
from modelyard.runs.folder import WEIGHTS, RunFolder
from modelyard.runs.table import read_csv
from modelyard.runs.weights import Weights, other_format, read_weights
from modelyard.tasks.image.classify.export import restore
from modelyard.tasks.image.classify.model import ClassifierCard
from modelyard.vision import augment
from modelyard.vision.backbones import own
from modelyard.vision.spec import window_of
from modelyard.vision.transforms import EvalTransform
from modelyard.vision.trunk import frozen_in


class Teacher:
    """Whole on every rank, and in no checkpoint, average or optimiser."""

    def __init__(self, path: Path, runtime: Runtime) -> None:
        weights = _read(path)
        self.path, self.device, self.card = path, runtime.device, cast(ClassifierCard, weights.card)
        self.name = path.parent.name if path.name == WEIGHTS else path.name
        self.view = EvalTransform.of(self.card["input"])
        described = json.dumps([self.card["input"], self.card["classes"]], sort_keys=True)
        tensors = digest_tensors(dict(sorted(weights.tensors.items())))
        self.digest = xxhash.xxh3_128_hexdigest(f"{described} {tensors}".encode())
        """The same for a run and for its export."""

        self._model = restore(self.card, weights.tensors).requires_grad_(False).to(runtime.device)
        self._frozen = ExitStack()  # Never left, so that the weights are packed only once.
        if self.card["backbone"]["library"] == "timm":
            self._frozen.enter_context(frozen_in(self._model.backbone, DTYPES[runtime.precision]))

    def order_for(self, classes: Sequence[str]) -> Tensor:
        """For each of the student's classes, its place among the teacher's."""
        theirs = {name: place for place, name in enumerate(self.card["classes"])}
        lines = [f"only in the teacher: {name}" for name in sorted(theirs.keys() - set(classes))]
        lines += [f"only in task.data: {name}" for name in classes if name not in theirs]
        if lines:
            raise InputError(
                f"task.teacher: {self.path} has other classes than the data. Rename them, or train "
                f"a teacher on this data:{listing(lines)}"
            )
        return torch.tensor([theirs[name] for name in classes])

    def windows(self, asked: Window | str | None) -> WindowFinder:
        """An image is decoded once for both models, so they share the teacher's window."""
        window = window_of(self.card["input"])
        if isinstance(asked, str) or asked == window:
            return WindowFinder(window)
        raise InputError(
            f"task.window must be the teacher's, which is {json.dumps(window)}. Remove the key, or "
            "train a teacher with this window."
        )

    def trained_on(self) -> set[int] | None:
        """The digests of its training images. None if they are not recorded, as in an export."""
        samples = RunFolder(self.path).samples
        if not samples.exists():
            return None
        return {int(row["digest"], 16) for row in read_csv(samples) if row["split"] == "train"}

    @torch.compiler.disable
    @torch.no_grad()
    def __call__(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Pooled features and logits for its own view of a batch, mixed as the student's is."""
        pixels = self._model.normalise(batch["teacher_image"])
        if "box" in batch:
            box = (batch["box"] * (self.view.size / batch["image"].shape[1])).round()
            pixels, _ = augment.mix(pixels, batch | {"box": box})
        features, (logits,) = self._model.pooled_and_outputs(pixels)
        return features, logits


def _read(path: Path) -> Weights:
    if other_format(path):
        raise InputError(
            f"task.teacher: {path} is in another library's format. Give its run, or an export as "
            "safetensors."
        )
    try:
        weights = read_weights(path)
    except InputError as error:
        raise InputError(f"task.teacher: {error}") from error
    if (task := weights.card.get("task")) != "classify":
        found = f"is of the task {task}" if task else "was not written by modelyard"
        raise InputError(f"task.teacher: {path} {found}. Give a run or an export of classify.")
    if weights.card["backbone"]["library"] == own.LIBRARY:
        raise InputError(
            f"task.teacher: the backbone of {path} was given in Python, and its code is not "
            "stored. Train a teacher whose backbone task.model names."
        )
    return weights
