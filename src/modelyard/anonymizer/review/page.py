"""The review page: the command's warnings, and the data for the scripts in editor/."""

import json
import os
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import quote

from modelyard.anonymizer.config import AnonymizeJob
from modelyard.anonymizer.destination import Destination, OutputRecord
from modelyard.anonymizer.review import corrections
from modelyard.anonymizer.review.previews import preview
from modelyard.anonymizer.summary import Outcome
from modelyard.runs.files import write_text
from modelyard.runs.report.markup import (
    Html,
    page,
    pairs,
    panel_box,
    script_data,
    section,
    table,
    tag,
)

_STALE = (
    "Out of date: its input, settings or corrections have changed, and it has not been made again."
)
_NOT_GIVEN = "Not checked: its input was not among the latest command's."
_DRAWN_SUBJECTS = ("faces", "bodies", "plates")


def write(job: AnonymizeJob, destination: Destination, outcome: Outcome) -> None:
    """The folder may also hold outputs of earlier commands, which are shown too."""
    inputs = {destination.name(item): item.source for item in destination.items}
    entries, earlier, videos = [], [], []
    written, nobody, too_small = 0, 0, 0
    for record, detections in destination.records():
        state = _STALE if record.name in outcome.stale else ""
        state = state if record.name in inputs else _NOT_GIVEN
        if state:
            earlier.append((_link(record.name), state))
        else:
            written, too_small = written + 1, too_small + record.too_small
        nobody += not record.people and not record.corrections
        if record.frames:
            videos.append(_video_row(record))
        original = inputs.get(record.name) if job.review_originals else None
        entries.append(_entry(record, detections, destination.folder, original) | {"state": state})
    counts = {
        "written": written,
        "with likely misses": sum(bool(each["misses"]) for each in entries),
        "with nobody found": nobody,
        "not written": len(outcome.failures),
        "out of date": len(outcome.stale) or None,
        "too small to generate, masked": too_small or None,
    }
    data = {
        "format": corrections.FORMAT,
        "subjects": list(dict.fromkeys([*_DRAWN_SUBJECTS, *job.subjects, "other"])),
        "files": sorted(entries, key=_urgency),
    }
    failures, left_out = outcome.failures, destination.left_out
    text = page(
        "anonymize",
        "Review",
        *(tag("p", warning, class_="error", role="alert") for warning in outcome.missing),
        tag(
            "div", pairs(counts, "facts results"), pairs(_settings(job), "facts"), class_="summary"
        ),
        _section("Not written", failures, table(["error"], zip(failures))),
        Html(_editor("editor.html") if entries else ""),
        _section("Kept from earlier commands", earlier, table(["file", "state"], sorted(earlier))),
        _section(
            "Videos",
            videos,
            table(["file", "frames", "tracks", "nothing hidden (s)"], sorted(videos)),
        ),
        _section(
            "Left out", left_out, table(["hidden, or not an image or a video"], zip(left_out))
        ),
        script_data("review", data),
        css=_editor("editor.css"),
        js=_editor("state.js", "view.js", "edit.js", "controls.js") if entries else "",
        shows_files=True,
    )
    write_text(destination.review, text)


def _editor(*names: str) -> str:
    return "\n".join(files(__package__).joinpath("editor", n).read_text("utf-8") for n in names)


def _entry(
    record: OutputRecord, detections: Path, folder: Path, original: Path | None
) -> dict[str, Any]:
    return {
        "name": record.name,
        "input": record.input_digest,
        "video": bool(record.frames),
        "hidden": record.people,
        "warnings": record.warnings,
        "output": preview(folder / record.name, _url(record.name)),
        # An absolute address, which a browser does not load into a page that is served.
        "original": original and preview(original, original.absolute().as_uri()),
        **(record.review or _review_of_earlier_format(record, detections)),
    }


def _review_of_earlier_format(record: OutputRecord, detections: Path) -> dict[str, Any]:
    """From its COCO images. These do not hold whole tracks, so only a photo gets marks."""
    image: dict[str, Any] = {}
    if detections.is_file():
        with detections.open() as lines:
            image = json.loads(next(lines))
    marks = []
    for each in [] if record.frames else image.get("people", []):
        left, top, width, height = each["bbox"]
        subject = "bodies" if each["category_id"] == 1 else "faces"
        path = [[0, 0, *(round(edge, 1) for edge in (left, top, left + width, top + height))]]
        marks.append(
            {"id": each["track_id"], "subject": subject, "score": each["score"], "path": path}
        )
    size = [image["width"], image["height"]] if image else None
    return {"size": size, "marks": marks, "misses": [], "corrections": []}


def _urgency(entry: dict[str, Any]) -> tuple[Any, ...]:
    """Warnings first, then likely misses, files with nobody found, and the lowest scores."""
    lowest = min((mark["score"] for mark in entry["marks"]), default=1)
    risk = max((miss["score"] for miss in entry["misses"]), default=0)
    return not entry["warnings"], -risk, bool(entry["hidden"]), lowest, entry["name"]


def _settings(job: AnonymizeJob) -> dict[str, str]:
    settings = {}
    for subject, search in job.searches.items():
        found = f"found by {search.detector} at a score of {search.threshold:g} or more"
        source = f"listed in {Path(job.detections).name}" if job.detections else found
        settings[f"{subject}, in the latest command"] = f"{job.method_for(subject)}; {source}"
    return settings


def _section(title: str, entries: Sequence[object], *content: Html) -> Html:
    return section(title, [panel_box(f"{len(entries):,} listed", *content)] if entries else [])


def _url(name: str) -> str:
    return quote(os.fsencode(name))


def _link(name: str) -> Html:
    return tag("a", name, href=_url(name))


def _video_row(record: OutputRecord) -> list[object]:
    stretches = ", ".join(f"{start:.1f} to {end:.1f}" for start, end in record.empty)
    return [_link(record.name), record.frames, record.people, stretches or None]
