"""COCO JSON: its records, and their boxes, polygons and run-length masks as detections."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
from PIL import Image, ImageDraw
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from modelyard.console import log
from modelyard.data.media.regions import Detection, area, from_mask, hull, intersection
from modelyard.errors import InputError, listing
from modelyard.text import load_json

Coordinate = Annotated[float, Field(gt=-1e6, lt=1e6)]
_Side = Annotated[float, Field(ge=0, lt=1e6)]
_File = TypeVar("_File", bound=BaseModel)


class CocoImage(BaseModel):
    """An entry of `images`. A video's frames are images with a `frame` number."""

    id: int | str
    file_name: str
    width: int | None = None
    height: int | None = None
    frame: NonNegativeInt | None = None


class _Category(BaseModel):
    """An entry of `categories`."""

    id: int | str
    name: str
    supercategory: Any = None


class Runs(BaseModel):
    """A run-length encoded mask."""

    size: tuple[PositiveInt, PositiveInt]
    counts: list[NonNegativeInt] | str


class Annotation(BaseModel):
    """An entry of `annotations`."""

    image_id: int | str
    category_id: int | str
    bbox: tuple[Coordinate, Coordinate, _Side, _Side] | tuple[()] | None = None
    segmentation: list[list[Coordinate]] | Runs | None = None
    score: float = Field(1, allow_inf_nan=False)


class CocoFile(BaseModel):
    """A whole file."""

    images: list[CocoImage]
    annotations: list[Annotation]
    categories: list[_Category]


def read(path: Path) -> CocoFile:
    return parse(load_json(path), path, CocoFile)


def parse(document: Any, path: Path, model: type[_File]) -> _File:
    try:
        return model.model_validate(document)
    except ValidationError as error:
        found = [
            f"{'.'.join(map(str, e['loc'][:3])) or 'file'}: {e['msg']}" for e in error.errors()
        ]
        raise InputError(
            f"{path} is not a COCO file with images, annotations and categories:{listing(found, 3)}"
        ) from error


def detection(subject: str, given: Annotation, width: int, height: int) -> Detection:
    left, top, across, down = given.bbox or (0, 0, 0, 0)
    box = (left, top, left + across, top + down)
    visible = area(intersection(box, (0, 0, width, height)))
    if shape := given.segmentation:
        mask = (
            _draw(shape, width, height) if isinstance(shape, list) else unpack(shape, width, height)
        )
        if outlined := from_mask(subject, mask, given.score):
            if area(intersection(outlined.box, box)) >= visible / 2:
                return outlined
            log.warning(f"the outline misses most of the bbox {given.bbox}, so both are covered")
            return Detection(subject, hull(box, outlined.box), given.score)
    if not visible:
        raise ValueError(f"the annotation at {list(given.bbox or [])} covers no pixel.")
    if max(left, top, across, down) <= 1:
        raise ValueError(f"the bbox {list(given.bbox or [])} must be in pixels, not shares.")
    return Detection(subject, box, given.score)


def _draw(polygons: Sequence[Sequence[float]], width: int, height: int) -> np.ndarray:
    image = Image.new("1", (width, height))
    longest = max(polygons, key=len)  # COCO itself has a few spare parts of two points.
    for polygon in polygons:
        if len(polygon) % 2 or len(polygon) < 4 or len(longest) < 6:
            raise ValueError(f"a polygon has {len(polygon)} numbers. Give x, y for each corner.")
        ImageDraw.Draw(image).polygon(list(polygon), fill=1)
    if max(longest) <= 1:
        raise ValueError("a polygon must be in pixels, not shares.")
    return np.asarray(image)


def fill(polygons: Sequence[Sequence[float]], width: int, height: int) -> np.ndarray:
    """The pixels whose centres lie inside. `detection` also covers those that an edge touches."""
    mask = np.zeros((height, width), bool)
    for polygon in filter(None, polygons):
        if len(polygon) % 2:
            raise ValueError(f"a polygon has {len(polygon)} numbers. Give x, y for each corner.")
        if 0 < max(polygon) <= 1:
            raise ValueError("a polygon must be in pixels, not shares.")
        x, y = np.reshape(polygon, (-1, 2)).T
        next_x, next_y = np.roll(x, -1), np.roll(y, -1)
        first, stop = np.floor(np.sort([x, next_x], 0) + 0.5).clip(0, width).astype(int)
        # Each column that an edge crosses switches between outside and inside from there down.
        edge = np.repeat(np.arange(len(x)), stop - first)
        if not len(edge):
            continue
        columns = first[edge] + np.arange(len(edge)) - np.searchsorted(edge, edge)
        along = (columns + 0.5 - x[edge]) / (next_x - x)[edge]
        rows = np.ceil(y[edge] + along * (next_y - y)[edge] - 0.5).clip(0, height).astype(int)
        top, left = rows.min(), columns.min()
        switches = np.zeros((rows.max() + 1 - top, columns.max() + 1 - left), bool)
        np.logical_xor.at(switches, (rows - top, columns - left), True)
        inside = np.logical_xor.accumulate(switches)[:-1]
        mask[top : rows.max(), left : columns.max() + 1] |= inside
    return mask


def unpack(runs: Runs, width: int, height: int) -> np.ndarray:
    """Runs go down the columns, and begin with background."""
    counts = _expand(runs.counts) if isinstance(runs.counts, str) else runs.counts
    if runs.size != (height, width) or sum(counts) != height * width or min(counts) < 0:
        raise ValueError(f"a run-length mask does not fill {width}x{height} pixels.")
    return np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(width, height).T


def _expand(text: str) -> list[int]:
    """Signed numbers in groups of 5 bits; from the fourth on, relative to the last but one."""
    counts: list[int] = []
    value = shift = 0
    for code in (ord(letter) - 48 for letter in text):
        value |= (code & 31) << shift
        shift += 5
        if not code & 32:
            value -= 1 << shift if code & 16 else 0
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts
