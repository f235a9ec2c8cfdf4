"""The state of a metric over some samples. States add up; division comes last."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self, SupportsFloat


class Metric(ABC):
    """A metric's state over some samples, for scores that are not plain means.

    An `Evaluation` returns one for each batch, and the engine merges them. It must be picklable,
    since it is sent between ranks.
    """

    @abstractmethod
    def merge(self, other: Self) -> None:
        """Add the samples of `other` to this state."""

    @abstractmethod
    def values(self) -> dict[str, float]:
        """The scores. Names with a slash, such as `recall/cat`, stay out of the metric log."""

    def details(self) -> dict[str, Any]:
        """JSON that `Task.panels` and `Task.previews` get beside the scores."""
        return {}


class Means(Metric):
    """Named (sum, count) pairs."""

    def __init__(self, pairs: Mapping[str, tuple[SupportsFloat, SupportsFloat]]) -> None:
        self.pairs = {name: (float(total), float(count)) for name, (total, count) in pairs.items()}

    def merge(self, other: Self) -> None:
        for name, (total, count) in other.pairs.items():
            before = self.pairs.get(name, (0, 0))
            self.pairs[name] = (before[0] + total, before[1] + count)

    def values(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.pairs.items() if count}
