"""An operator's part of the report: its scores beside the baselines', and preview sheets."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image

from modelyard.errors import counted
from modelyard.runs.report.thumbnails import thumbnail
from modelyard.runs.schema import GalleryItem, Panel, Result
from modelyard.tasks.operator.data.streams import EvalSample
from modelyard.tasks.operator.data.views import View
from modelyard.tasks.operator.render import ImageDecoder, Tile, sheet
from modelyard.tasks.operator.scores import SCORES


def baselines(name: str, result: Result) -> Panel:
    values = result["values"]
    metrics = [each for each in SCORES if each in values]
    suffixes = [
        key.removeprefix("target_cosine") for key in values if key.startswith("target_cosine")
    ]
    rows = [
        [
            suffix.removeprefix("_of_").replace("_", " ") or "the operator",
            *(values[metric + suffix] for metric in metrics),
        ]
        for suffix in suffixes
    ]
    title = f"Against the baselines ({name}, {counted(int(values['count']), 'target')})"
    return {"type": "table", "title": title, "columns": ["", *metrics], "rows": rows}


def sheets(
    previews: Sequence[Mapping[str, Any]],
    samples: Sequence[EvalSample],
    slots: Sequence[str],
    side: int,
    decoder: ImageDecoder | None,
    remark: str | None = None,
) -> list[GalleryItem]:
    """One gallery item for each example among `Retrieval.details`' previews."""

    def rendered(source: View | None) -> Image.Image | None:
        return source.render() if source else None

    def shown(entry: Mapping[str, Any], first: Image.Image | None) -> Image.Image | None:
        if decoder:
            return decoder.render(torch.tensor(entry["embedding"]), 0, first)
        return rendered(samples[entry["nearest"]].example.target)

    items: list[GalleryItem] = []
    for example, group in itertools.groupby(previews, lambda x: samples[x["index"]].example):
        entries = list(group)
        tiles: list[Tile] = [*zip(slots, map(rendered, example.inputs), strict=False)]
        first = tiles[0][1]
        if example.target:
            tiles.append(("target", example.target.render()))
            tiles += [("decoded target", shown(entries[0]["target"], first))] if decoder else []
        if len(example.inputs) > 1:
            tiles.append(("inputs' mean", shown(entries[0]["mean"], first)))
        for entry in entries:
            sample = samples[entry["index"]]
            title = f"seed {sample.seed}, guidance {sample.guidance:g}"
            tiles.append((title, shown(entry["result"], first)))
        how = "Results are decoded." if decoder else "Each result is shown as its nearest target."
        page = sheet([tiles], side)
        caption = [*filter(None, [remark, example.text]), how]
        items.append({"jpeg": thumbnail(page, page.size), "caption": caption, "wide": True})
    return items
