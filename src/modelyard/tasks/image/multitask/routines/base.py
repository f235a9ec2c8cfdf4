"""A routine: its data, and the loss and the scores of its head."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from modelyard.data.config import DataConfig, FilesConfig
from modelyard.data.dataset.load import Splits, check_sources
from modelyard.data.dataset.window import WindowFinder
from modelyard.data.splits import require_same_split
from modelyard.data.stream import Batch
from modelyard.engine.device.transfer import Pending, on_host
from modelyard.engine.task import Losses, Workbench
from modelyard.metrics.metric import Metric
from modelyard.runs.schema import GalleryItem, Panel, Result
from modelyard.tasks.image.multitask.model import MultitaskModel, RoutineCard
from modelyard.tasks.image.multitask.routines.sources import (
    FolderReader,
    Reader,
    find_sources,
    in_folder,
)
from modelyard.tasks.image.multitask.routines.streams import RoutineStream
from modelyard.tasks.image.panels import Explainer
from modelyard.vision.transforms import Crop, EvalTransform


@dataclass(frozen=True)
class RoutineContext:
    """What a routine is told of its run."""

    transform: EvalTransform
    side: int | None
    """The short side that images are decoded to."""
    feature_key: str
    """All that shapes frozen features but the weights and the image, for cache keys."""
    stratify: bool
    """Whether images are held out class by class. Several routines would then differ in them."""
    private: bool
    draft: bool
    """Whether held-out JPEGs are decoded at a fraction of their size."""
    windows: WindowFinder


class Routine(ABC):
    """One head's data, loss and metrics. It holds no module, since loader workers copy it."""

    splits: Splits
    card: RoutineCard

    def __init__(
        self,
        name: str,
        config: Any,
        context: RoutineContext,
        card: RoutineCard | None = None,
        only: Collection[str] = ("train", "val", "test"),
    ) -> None:
        """With a `card`, the head is trained already and the data must fit it."""
        self.name, self.config, self.context = name, config, context
        self.key = f"target/{name}"
        described = self._open(card, only)
        held_out = self.splits.held_out()
        if card:
            require_same_split(held_out, card["held_out"])
        self.card = card or {"name": name, "type": config.type, "held_out": held_out}
        self.card = self.card | described

    @abstractmethod
    def _open(self, card: RoutineCard | None, only: Collection[str]) -> RoutineCard:
        """Set `splits`, check the targets, and return this kind's part of the card."""

    def _open_files(self, read: FolderReader, only: Collection[str]) -> None:
        self._open_with(in_folder(read), only)

    def _open_with(self, read: Reader, only: Collection[str]) -> None:
        """Images are held out by their content alone, whatever their targets."""
        data, context = self.config.data, self.context
        self.splits = check_sources(
            find_sources(data, read, only),
            ("",),
            DataConfig(**data.model_dump(include=set(FilesConfig.model_fields))),
            context.side,
            only,
            stratify=False,
            private=context.private,
            draft=context.draft,
            windows=context.windows,
        )

    @abstractmethod
    def sample(self, split: str, index: int, crop: Crop) -> dict[str, Any]:
        """What a sample needs besides its image."""

    @abstractmethod
    def loss(self, output: Tensor, batch: Batch) -> Losses: ...

    def loss_names(self) -> list[str]:
        return ["loss"]

    def count(self, batch: Batch) -> Tensor:
        return batch["weight"].sum()

    @abstractmethod
    def metric(self, output: Any, batch: Batch, split: str) -> Metric:
        """Runs on the host, with what `output` gave and the batch's index, weight and target."""

    def output(self, model: MultitaskModel, batch: Batch) -> Any:
        """The part of scoring that runs on the device."""
        if "features" in batch:
            return model.logits(batch["features"], self.name)
        return model.run(model.normalise(batch["image"]), [self.name])[1][self.name]

    def score(self, model: MultitaskModel, batch: Batch, split: str) -> Metric | Pending[Metric]:
        columns = {key: batch[key] for key in ("index", "weight", self.key) if key in batch}
        return on_host(self.metric, self.output(model, batch), columns, split)

    def held_out(self, split: str) -> RoutineStream:
        return RoutineStream([self], split)

    @abstractmethod
    def solve(self, model: MultitaskModel, bench: Workbench, l2: float) -> dict[str, Tensor]:
        """The head's tensors, fitted on the frozen features of the training images."""

    def fingerprint(self) -> dict[str, Any]:
        return self.splits.fingerprint()

    @abstractmethod
    def panels(self, title: str, result: Result, split: str, explain: Explainer) -> list[Panel]: ...

    def previews(self, result: Result, split: str) -> list[GalleryItem]:
        return []


def table(title: str, result: Result, labels: Mapping[str, list[Any]], metrics: list[str]) -> Panel:
    """A panel with the columns `labels`, the first of which names the rows, and then scores."""
    rows = [
        [*row, *(result["values"].get(f"{metric}/{row[0]}") for metric in metrics)]
        for row in zip(*labels.values(), strict=True)
    ]
    return {"type": "table", "title": title, "columns": [*labels, *metrics], "rows": rows}
