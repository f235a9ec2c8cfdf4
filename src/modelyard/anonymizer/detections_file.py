"""Writing detections as COCO JSON. A video's frames are images with a `frame` number."""

import json
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from modelyard.data.media.regions import Detection, area, outline, reframe

INFO = {"version": "1"}
_PEOPLE = {"bodies": 1, "faces": 2}


def annotation(person: Detection, width: int, height: int) -> dict[str, Any]:
    """A COCO annotation, without its ids. `joined` numbers the subjects other than people."""
    left, top, right, bottom = person.box
    result: dict[str, Any] = {
        "category_id": _PEOPLE.get(person.subject, person.subject),
        "bbox": [left, top, right - left, bottom - top],
        "area": area(person.box),
        "iscrowd": 0,
        "score": person.score,
        "track_id": person.identity,
    }
    if person.mask is not None:
        place, mask = outline(person)
        flat = reframe(mask, place, (0, 0, width, height)).ravel("F")
        edges = np.flatnonzero(np.diff(flat, prepend=False))
        counts = np.diff(edges, prepend=0, append=flat.size).tolist()
        result |= {
            "area": int(flat.sum()),
            "segmentation": {"size": [height, width], "counts": counts},
        }
    return result


def joined(files: Sequence[Path]) -> Iterator[str]:
    """Yield the text of one COCO file from JSONL files that hold one image per line."""
    ids, categories = count(1), {"person": 1, "face": 2}

    def numbered(found: dict[str, Any]) -> dict[str, Any]:
        if isinstance(name := found["category_id"], str):
            found["category_id"] = categories.setdefault(name, len(categories) + 1)
        return found

    def images() -> Iterator[dict[str, Any]]:
        numbers = count(1)
        for path in files:
            with path.open() as lines:
                yield from ({"id": next(numbers), **json.loads(line)} for line in lines)

    def named() -> Iterator[dict[str, Any]]:
        yield from ({"id": number, "name": name} for name, number in categories.items())

    lists = {
        "images": ({k: v for k, v in each.items() if k != "people"} for each in images()),
        "annotations": (
            {"id": next(ids), "image_id": image["id"], **numbered(person)}
            for image in images()
            for person in image["people"]
        ),
        "categories": named(),
    }
    yield f'{{"info": {json.dumps(INFO)}'
    for key, entries in lists.items():
        yield f',\n"{key}": ['
        for index, entry in enumerate(entries):
            yield (",\n" if index else "\n") + json.dumps(entry)
        yield "\n]"
    yield "}\n"
