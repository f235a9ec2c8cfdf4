"""Where labelled images are, and what to do about bad ones."""

from typing import ClassVar, Literal

from pydantic import Field

from modelyard.config.paths import Location
from modelyard.config.section import Section

MAX_BAD_SHARE = 0.05
"""A larger share of unreadable images stops a run, whatever `on_error` says."""


class DataConfig(Section):
    """Labelled images. A location alone stands for `train`."""

    shorthand: ClassVar[str] = "train"

    train: Location
    """Class folders, a folder with train, val and test splits, a CSV, or tar shards."""

    val: Location | None = None
    """Validation data, used instead of any found under `train`."""

    test: Location | None = None
    """Test data, scored once at the end, used instead of any found under `train`."""

    val_fraction: float = Field(default=0.2, ge=0, lt=1)
    """The share of each class to hold out when there is no validation data. 0 holds none out."""

    on_error: Literal["skip", "fail"] = "skip"
    """Whether an unreadable image is skipped or stops the run. More than 5% always stops it."""

    scan: bool | Literal["auto"] = "auto"
    """Decode every image before training. `auto` scans files, and shards only to split them."""

    path_column: str | None = None
    """The header of a CSV's column of image paths. By default it is found by its name."""

    label_column: str | None = None
    """The header of a CSV's column of labels. By default it is found by its name."""
