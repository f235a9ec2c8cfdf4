"""The types of what a run stores as JSON. At run time, each is a plain dictionary."""

from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict

Checkpoint = Literal["best", "last"] | int | None
"""One of a run's checkpoints: the best, the newest, or that of a step. None means the final
weights, or the newest checkpoint if the run has no final weights yet."""
Variant = Literal["ema", "raw"] | None
"""For a run with `train.ema`: the averaged weights, or those that the optimiser updated."""


class Result(TypedDict):
    """The scores of one held-out set."""

    values: dict[str, float]
    """`count`, each metric, and `metric/class` for single classes."""
    details: dict[str, Any]
    """What `Metric.details` returned."""
    before: NotRequired["Result"]
    """The same set before step 1, if it was scored then."""


Results = dict[str, Result]
"""Each held-out set's result, by the set's name."""
Scores = dict[str, dict[str, float]]
"""Each held-out set's scores by name, as in `scores["val"]["accuracy"]`."""


def scores_of(results: Results) -> Scores:
    return {name: result["values"] for name, result in results.items()}


class ScoredStep(TypedDict):
    """The evaluation of one step."""

    step: int
    results: Results
    value: NotRequired[float]
    """The value of the metric that ranks steps."""


class GalleryItem(TypedDict):
    """An image in the report."""

    jpeg: str
    """The bytes of a JPEG file, in base64."""
    caption: list[str]
    """The lines of text under the image."""
    wide: NotRequired[bool]
    """Whether the image is a wide sheet of several, which needs more room."""


class GalleryPanel(TypedDict):
    """Images with captions."""

    type: Literal["gallery"]
    title: str
    items: list[GalleryItem]
    large: NotRequired[bool]
    pairs: NotRequired[bool]
    """Whether each image is two, side by side."""


class TablePanel(TypedDict):
    """Rows under named columns."""

    type: Literal["table"]
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


class MatrixPanel(TypedDict):
    """A confusion matrix. `rows` and `columns` name its axes. A cell is [row, column, count]."""

    type: Literal["matrix"]
    title: str
    rows: str
    columns: str
    labels: list[str]
    cells: list[list[int]]


class CurvePanel(TypedDict):
    """Named lines of [x, y] points."""

    type: Literal["curve"]
    title: str
    x: str
    series: dict[str, list[list[float]]]


Panel = GalleryPanel | TablePanel | MatrixPanel | CurvePanel
"""One view in the report. It is a plain dictionary, whose `type` says which kind."""


def gallery(title: str, items: list[GalleryItem], pairs: bool = False) -> list[Panel]:
    """A gallery, unless there is nothing to show."""
    panel: GalleryPanel = {"type": "gallery", "title": title, "items": items}
    if pairs:
        panel["pairs"] = True
    return [panel] if items else []
