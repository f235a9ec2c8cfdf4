"""The data summary that `check` prints, and the answers in the report."""

import itertools
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from modelyard.errors import SampleError, counted
from modelyard.runs.report.thumbnails import thumbnail
from modelyard.runs.schema import GalleryItem, Panel, Result
from modelyard.tasks.vlm.answers import is_near
from modelyard.tasks.vlm.data.corpus import Corpus
from modelyard.tasks.vlm.records.record import Record
from modelyard.tasks.vlm.records.views import Records
from modelyard.tasks.vlm.text.media_processor import MediaProcessor
from modelyard.tasks.vlm.text.templates import PLACEHOLDER
from modelyard.tasks.vlm.text.tokens import Example

_SHOWN = 24
_COLUMNS = ("question", "before", "after", "truth")


def marked(example: Example, tokenizer: Any) -> str:
    """The example's text, with what is learnt in [[ ]] and each image's tokens counted."""
    kinds = example.labelled.astype(int)
    for number, span in enumerate(example.spans, 2):
        kinds[span.start : span.stop] = number
    parts = []
    tokens = zip(kinds, example.ids.tolist(), strict=True)
    for kind, group in itertools.groupby(tokens, lambda pair: pair[0]):
        ids = [token for _, token in group]
        if kind > 1:
            parts.append(f"({example.spans[kind - 2].kind}: {len(ids)} tokens)")
        else:
            parts.append(f"[[{tokenizer.decode(ids)}]]" if kind else tokenizer.decode(ids))
    return "".join(parts)


def lengths(corpus: Corpus) -> str:
    shares = {"least": 0, "median": 50, "90%": 90, "99%": 99, "most": 100}
    found = np.percentile(corpus.lengths, list(shares.values()), method="nearest")
    spread = ", ".join(f"{name} {value:,}" for name, value in zip(shares, found, strict=True))
    return (
        f"{corpus.name}: {counted(len(corpus), 'record')}, {corpus.truncated:,} truncated, "
        f"{corpus.dropped:,} dropped; {corpus.labels:,} tokens to learn\n"
        f"  tokens in a record: {spread}"
    )


def _thumbnail(record: Record, media_processor: MediaProcessor) -> str:
    try:
        if record.images:
            pixels = media_processor.load("image", record.images[-1]).values
        else:
            pixels = media_processor.load("video", record.videos[-1]).values[0]
    except SampleError:  # damaged since it was scored; the caption still names it
        pixels = np.full((180, 240, 3), 128, np.uint8)
    return thumbnail(Image.fromarray(pixels), (480, 360))


def _short(text: str) -> str:
    return text if len(text) <= 240 else textwrap.wrap(text, 240)[0] + " ..."


def panels(result: Result, records: Records, media_processor: MediaProcessor) -> list[Panel]:
    """A gallery of the answers about images, and a table of the others."""
    earlier = result["before"]["details"].get("answers", []) if "before" in result else []
    before = {index: answer for index, answer, _ in earlier}
    items: list[GalleryItem] = []
    rows: list[list[str]] = []
    for index, answer, truth in result["details"].get("answers", []):
        record = records[index]
        given = {"before": before[index]} if index in before else {}
        asked = record.messages[-1 if record.chosen else -2].content
        asked += "".join(f" ({Path(clip.path).name})" for clip in record.audios)
        cells = {"question": _short(PLACEHOLDER.sub("", asked).strip())}
        for name, text in (given | {"after": answer}).items():
            cells[name] = f"{_short(text)} ({'right' if is_near(text, truth) else 'wrong'})"
        cells["truth"] = _short(truth)
        if not record.images and not record.videos:
            rows += [[cells.get(name, "") for name in _COLUMNS]] if len(rows) < _SHOWN else []
        elif len(items) < _SHOWN:
            caption = [cells.pop("question"), *(f"{name}: {text}" for name, text in cells.items())]
            items.append({"jpeg": _thumbnail(record, media_processor), "caption": caption})
    title = "Answers about images"
    images: Panel = {"type": "gallery", "title": title, "items": items, "large": True}
    title = "Answers to text and audio" if "audio" in media_processor.slots else "Answers to text"
    table: Panel = {"type": "table", "title": title, "columns": _COLUMNS, "rows": rows}
    return [panel for panel, content in ((images, items), (table, rows)) if content]
