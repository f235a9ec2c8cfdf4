"""Where labelled images are, and what to do about bad ones."""

import glob
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    TypeAdapter,
    model_validator,
)

from modelyard.config.paths import Location, Written
from modelyard.config.section import Section

MAX_CLASSES = 1_000_000
SYNTHETIC = "synthetic"

Subject = Literal["bodies", "faces"]
CropRule = Literal["fdh", "fdf256", "fdf128"]
"""The data sets of DeepPrivacy2, each of which frames people in its own way."""

LABELS: dict[str, tuple[str, ...]] = {
    "bodies": (
        "person", "people", "human", "human body", "man", "woman", "boy", "girl", "child", "baby",
        "pedestrian", "person_sitting", "rider", "cyclist", "bicyclist", "motorcyclist",
    ),
    "faces": ("face", "human face", "head", "human head"),
    "vehicles": ("vehicle", "car", "van", "truck", "bus", "motorcycle", "motorbike", "taxi"),
    "plates": (
        "plate", "license plate", "licence plate", "number plate", "registration plate",
        "vehicle registration plate",
    ),
}  # fmt: skip
"""What models and COCO files call each subject."""
_PATTERN = re.compile(r"[*?\d]")
_location = TypeAdapter(Location).validate_python


def _locate_all(value: Any) -> Any:
    """Make each of several patterns absolute, and join them as TensorFlow users write them."""
    if isinstance(value, list | tuple):
        if not value:
            raise ValueError("expected at least one file.")
        return ",".join(map(_location, value))
    if not isinstance(value, str):
        return _location(value) if isinstance(value, os.PathLike) else value
    folder = getattr(value, "folder", None)
    if isinstance(value, Written) and folder is None:
        return str(value)
    if not value or "\0" in value:
        raise ValueError(f"expected a path, got {value!r}.")
    if os.path.exists(whole := _location(value)):  # noqa: PTH110 (Path raises if too long)
        return whole
    if value == SYNTHETIC:
        return SYNTHETIC
    if "," not in value or "://" in value or "{" in value or glob.glob(whole):  # noqa: PTH207
        return whole  # Any comma is in a folder's name.
    if not (parts := list(filter(None, map(str.strip, value.split(","))))):
        raise ValueError(f"expected a path, got {value!r}.")
    paths = [_location(Written(part, folder)) for part in parts]
    if value.startswith("/"):  # A saved config must load as it was saved, even without its data.
        several = all(
            part.startswith("/") or (_PATTERN.search(part) and glob.glob(path))  # noqa: PTH207
            for part, path in zip(parts, paths, strict=True)
        )
    else:
        several = len(parts) == 1 or bool(_PATTERN.search(value))
    return (
        ",".join(paths) if several else _location(Written(re.sub(r"(,\s*)+$", "", value), folder))
    )


Images = Annotated[str, BeforeValidator(_locate_all, json_schema_input_type=str | list[str])]
"""A Location, the word `synthetic`, or several TFRecord patterns in a list or between commas."""


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"this is not a regular expression: {error}") from None
    return pattern


Pattern = Annotated[str, Field(min_length=1), AfterValidator(_compiles)]


class PathGroupKeys(Section):
    """How to tell the samples that must stay on one side of every split, by their paths."""

    former_defaults: ClassVar[Mapping[str, Any]] = {"group_pattern": None}

    group_pattern: Pattern | None = None
    """A regular expression that finds each sample's group, such as a patient, camera or video, in
    its path: `(patient\\d+)_`. A group stays on one side of every split."""


class GroupKeys(PathGroupKeys):
    """The same for data that has columns."""

    former_defaults: ClassVar = {"group_column": None}

    group_column: str | None = None
    """The column that holds each sample's group, in place of `group_pattern`."""

    @model_validator(mode="after")
    def _one_way_to_group(self) -> Self:
        if self.group_column and self.group_pattern:
            raise ValueError("give group_column or group_pattern, not both")
        return self


class SubsetKeys(GroupKeys):
    """Which of the images a run uses, and for what."""

    former_defaults: ClassVar = {"exclude": None, "fold": None}

    exclude: Location | None = None
    """A CSV whose column `path` names images to leave out, such as an edited audit.csv. A column
    `split` may say where each is. No other image changes its split."""
    fold: tuple[PositiveInt, PositiveInt] | None = None
    """For cross-validation: [2, 5] validates on the second of five folds of the training data, in
    place of `val_fraction` or a stored val split. `sweep --folds` sets it."""

    @model_validator(mode="after")
    def _fold_exists(self) -> Self:
        if self.fold and self.fold[1] < max(2, self.fold[0]):
            raise ValueError("fold is [number, count], such as [2, 5], with at least 2 folds")
        return self


class FilesConfig(SubsetKeys):
    """Images with their targets. A location alone stands for `train`."""

    shorthand = "train"

    train: Location
    """The training data, which may hold val and test splits too."""
    val: Location | None = None
    """Validation data, used instead of any found under `train`."""
    test: Location | None = None
    """Test data, scored once at the end, used instead of any found under `train`."""
    val_fraction: float = Field(default=0.2, ge=0, lt=1)
    """The share to hold out when there is no validation data. 0 holds none out."""
    on_error: Literal["skip", "fail"] = "skip"
    """Whether an unreadable file is skipped or stops the run."""


class TableKeys(GroupKeys):
    """How a table names its images and its labels."""

    former_defaults: ClassVar = {"images": None, "label_columns": ()}

    path_column: str | None = None
    """The column of images: their paths, file names or ids. By default the one that holds any."""
    images: Location | None = None
    """The folder, or zip file, that holds the images that a table names, at any depth. By default
    paths start at the table, and names and ids are looked for under its folder."""
    label_columns: tuple[str, ...] = ()
    """The columns to learn: one-hot ones for a classifier. By default all that hold labels."""


class TableConfig(TableKeys, FilesConfig):
    """A table with a row for each image, or a folder of such tables. A location alone is
    `train`."""


class DataConfig(TableKeys, SubsetKeys):
    """Labelled images. A location alone stands for `train`."""

    shorthand: ClassVar[str] = "train"
    former_defaults: ClassVar = {"label_pattern": None}

    train: Images
    """Class folders, a table, tar shards, TFRecords (a folder, or patterns in a list or between
    commas) or a prepared TFDS folder; a folder, zip file or hf://datasets/OWNER/NAME with any of
    these, split or not; or `synthetic`."""

    val: Images | None = None
    """Validation data, used instead of any found under `train`."""

    test: Images | None = None
    """Test data, scored once at the end, used instead of any found under `train`."""

    val_fraction: float = Field(default=0.2, ge=0, lt=1)
    """The share of each class to hold out when there is no validation data. 0 holds none out."""

    on_error: Literal["skip", "fail"] = "skip"
    """Whether an unreadable image is skipped or stops the run."""

    scan: bool | Literal["auto"] = "auto"
    """Decode every image before training. `auto` always scans image files, and scans shards only if
    a split must be made."""

    label_column: str | None = None
    """The column of labels. By default it is found by its name, or is the only one left."""

    label_pattern: Pattern | None = None
    """For images that are not in class folders: a regular expression that finds the class in each
    one's path, such as `(cat|dog)`."""

    num_classes: Annotated[int, Field(ge=2, le=MAX_CLASSES)] | None = None
    """The number of classes. Numbered labels must be below it. With named classes, it must equal
    their number."""

    train_count: PositiveInt | None = None
    """The number of training examples that are stored, which is checked before training. For
    `synthetic`, how many to make; 1024 if left out."""

    val_count: PositiveInt | None = None
    """The same for validation examples."""

    label_offset: NonNegativeInt | None = None
    """Subtracted from the labels in TFRecords. By default it is 1 for the feature
    `image/class/label`, as in ImageNet's records, and otherwise 0."""

    train_split: str | None = None
    """The split of a TFDS folder to train on, if not `train`."""

    val_split: str | None = None
    """The split of a TFDS folder to validate on, if not `validation`."""

    @model_validator(mode="after")
    def _one_way_to_label(self) -> Self:
        if sum(map(bool, (self.label_column, self.label_columns, self.label_pattern))) > 1:
            raise ValueError("give only one of label_column, label_columns and label_pattern")
        return self
