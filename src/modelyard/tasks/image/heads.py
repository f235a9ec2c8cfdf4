"""Fits a task's heads by cross-validation, says what it chose, and puts them in the model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from modelyard.console import log, progress
from modelyard.data.dataset.image_set import ImageSet
from modelyard.engine.task import Workbench
from modelyard.errors import counted
from modelyard.tasks.image.config import ImageTaskConfig
from modelyard.vision.heads.rich import RichHead
from modelyard.vision.heads.search import Candidate, Fitted, Search
from modelyard.vision.heads.targets import Targets
from modelyard.vision.probe import keep_rows
from modelyard.vision.spec import ImageCard
from modelyard.vision.trunk import Trunk


@dataclass(frozen=True)
class Chosen:
    """One head's result."""

    linear: dict[str, Tensor]
    """A linear layer on the backbone's output, which every run keeps."""
    rich: dict[str, Tensor] | None
    """The tensors of the RichHead that predicts instead, if one was chosen."""
    fitted: Fitted
    images: ImageSet
    """Those of the training images that could be read."""
    pooled: Tensor
    """Their pooled features."""

    def weighted(self, class_weights: Tensor | None) -> "Chosen":
        """Weighting a class's loss multiplies its odds, which for calibrated logits is a shift."""
        if class_weights is None:
            return self
        shift = class_weights.cpu().clamp_min(1e-30).log()
        rich = self.rich and self.rich | {"bias": self.rich["bias"] + shift}
        return replace(self, linear=self.linear | {"bias": self.linear["bias"] + shift}, rich=rich)


def candidates(task: ImageTaskConfig, pooled: int, available: int) -> list[Candidate]:
    """The plainest first. A kernel is tried only on the richest features that are allowed."""
    widths = {"pooled": [pooled], "layers": [available]}.get(task.features, [pooled, available])
    linear = [Candidate(width, kernel=False) for width in dict.fromkeys(widths)]
    kernel = [Candidate(widths[-1], kernel=True)]
    return {"ridge": linear, "kernel": kernel}.get(task.head, linear + kernel)


def choose(
    bench: Workbench,
    task: ImageTaskConfig,
    model: Trunk,
    images: ImageSet,
    rows: dict[str, Tensor],
    targets: Callable[[Tensor], Targets],
    routine: str | None = None,
) -> Chosen:
    """`rows` are the encoded `images`, and `targets` gives those of the images in a mask."""
    real = rows["weight"] > 0
    features, images = keep_rows(rows["features"], real), images.select(real.numpy())
    allowed, plain = candidates(task, model.width, features.shape[1]), Candidate(model.width, False)
    wanted, table = targets(real), f"out_of_fold.{routine}" if routine else "out_of_fold"

    def work(check_signals: Callable[[], None]) -> tuple[dict[Candidate, Fitted], Fitted, Tensor]:
        search = Search(features, model.width, wanted, groups_of(images), check_signals)
        fitted, forms = {}, dict.fromkeys([plain, *allowed])
        with progress("cross-validating", len(forms), "heads") as advance:
            for candidate in forms:
                fitted[candidate] = search.fit(candidate)
                advance(1)
        return fitted, search.choose([fitted[each] for each in allowed]), search.folds

    fitted, best, folds = bench.on_main(work)
    losses = [f"{_name(each, model)} {fitted[each].losses.mean():.3f}" for each in allowed]
    log.info(
        f"{f'{routine} ' if routine else ''}head: {_name(best.candidate, model)}, with penalty "
        f"{best.penalty:g}. Cross-validated loss: {', '.join(losses)}."
    )
    if count := int(best.left_out.sum()):
        log.info(
            f"The head does not learn {counted(count, 'training label')} that the other images "
            f"contradict. See left_out in {table}.csv."
        )
    bench._write_table(table, _records(images, wanted, best, folds))
    rich = None if best.candidate == plain else best.tensors
    return Chosen(fitted[plain].tensors, rich, best, images, features[:, : model.width])


def groups_of(images: ImageSet) -> np.ndarray | None:
    if images.groups is None:
        return None
    return np.unique([images.group(n) for n in range(len(images))], return_inverse=True)[1]


def _name(candidate: Candidate, model: Trunk) -> str:
    features = "pooled features" if candidate.inputs == model.width else "layers"
    return f"{'kernel' if candidate.kernel else 'ridge'} on {features}"


def _records(
    images: ImageSet, targets: Targets, best: Fitted, folds: Tensor
) -> Iterator[dict[str, Any]]:
    for row, prediction in enumerate(best.predictions):
        record = targets.record(row, [float(f"{x:.7g}") for x in prediction.tolist()])
        left_out = {"left_out": bool(best.left_out[row])} if "label" in record else {}
        yield {"name": images.name(row), "fold": int(folds[row]), **record, **left_out}


def install(
    bench: Workbench, model: Trunk, card: ImageCard, heads: dict[str, Chosen], prefix: str = ""
) -> None:
    """Change the model and its card. The linear layers are the modules `prefix` + name."""
    tensors, specs = dict[str, Tensor](), {}
    for name, chosen in heads.items():
        tensors |= {f"{prefix}{name}.{key}": value for key, value in chosen.linear.items()}
        if rich := chosen.rich:
            tensors |= {f"rich.{name}.{key}": value for key, value in rich.items()}
            specs[name] = RichHead.spec_of(rich)
    if specs:
        card["rich_heads"] = specs
    if all(spec["inputs"] == model.width for spec in specs.values()):
        card.pop("layers", None)
    model.shape_heads(card)
    bench.assign(tensors)
