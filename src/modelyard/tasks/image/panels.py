"""A classifier's part of the report: scores, the confusion matrix and mistakes."""

from collections import Counter
from collections.abc import Callable, Sequence

from PIL import Image

from modelyard.data.dataset.duplicates import Duplicate
from modelyard.data.dataset.image_set import ImageSet
from modelyard.errors import SampleError
from modelyard.runs.log import intervals
from modelyard.runs.report.thumbnails import side_by_side
from modelyard.runs.schema import GalleryItem, Panel, Result, gallery

_DUPLICATES = 200


Explainer = Callable[[list[Image.Image]], list[Image.Image]]
"""Draws a heat map for each image, or none."""


def panels(
    name: str, result: Result, classes: Sequence[str], images: ImageSet, explain: Explainer
) -> list[Panel]:
    values, details = result["values"], result["details"]
    counts: Counter[int] = Counter()
    for label, _, count in details["confusion"]:
        counts[label] += count
    table: Panel = {
        "type": "table",
        "title": f"Classes ({name})",
        "columns": ["class", "images", "precision", "recall"],
        "rows": [
            [each, counts[label], values.get(f"precision/{each}"), values.get(f"recall/{each}")]
            for label, each in enumerate(classes)
        ],
    }
    matrix: Panel = {
        "type": "matrix",
        "title": f"Confusion matrix ({name})",
        "rows": "true class",
        "columns": "predicted class",
        "labels": list(classes),
        "cells": details["confusion"],
    }
    photos = [image_of(images, index) for _, index, _, _ in details["mistakes"]]
    heat_maps = explain(photos) if photos else []
    items: list[GalleryItem] = [
        {
            "jpeg": side_by_side([photos[number], *heat_maps[number : number + 1]]),
            "caption": [
                f"{classes[guess]} ({confidence:.0%})",
                f"labelled {classes[label]}",
                images.name(index),
            ],
        }
        for number, (confidence, index, label, guess) in enumerate(details["mistakes"])
    ]
    mistakes = gallery(f"Most confident mistakes ({name})", items, pairs=bool(heat_maps))
    return [*_sureness(name, result), table, matrix, *mistakes]


def _sureness(name: str, result: Result) -> list[Panel]:
    """How sure the scores are, and how well the model knows when it is right."""
    values, bins = result["values"], result["details"].get("reliability")
    if not bins:  # The result was stored by release 0.2.0.
        return []
    return [
        {
            "type": "table",
            "title": f"95% intervals ({name})",
            "columns": ["score", "value", "from", "to"],
            "rows": [[score, values[score], *ends] for score, ends in intervals(values).items()],
        },
        {
            "type": "table",
            "title": f"Calibration ({name})",
            "columns": ["images", "mean confidence", "accuracy"],
            "rows": bins[::-1],
        },
    ]


def image_of(images: ImageSet, index: int) -> Image.Image:
    try:
        return Image.fromarray(images.load(index))
    except SampleError:  # damaged since it was scored; the caption still names it
        return Image.new("RGB", (240, 180), "grey")


def duplicate_panels(duplicates: Sequence[Duplicate], routine: str = "") -> list[Panel]:
    if not duplicates:
        return []
    shown = (
        f", the first {_DUPLICATES:,} of {len(duplicates):,}" if duplicates[_DUPLICATES:] else ""
    )
    title = f"Duplicate images{routine and f' ({routine})'}{shown}"
    rows = [list(each) for each in duplicates[:_DUPLICATES]]
    return [
        {
            "type": "table",
            "title": title,
            "columns": ["problem", "image", "the same as"],
            "rows": rows,
        }
    ]
