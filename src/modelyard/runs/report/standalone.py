"""The page of `eval --to` and of `audit`, which have findings but no run."""

from collections.abc import Mapping, Sequence
from typing import Any

from modelyard.runs.log import worth_showing
from modelyard.runs.report.markup import note, page, section
from modelyard.runs.report.page import result_boxes
from modelyard.runs.report.panels import render_panels
from modelyard.runs.schema import Scores


def findings_page(
    command: str,
    title: str,
    panels: Sequence[Mapping[str, Any]],
    scores: Scores | None = None,
    advice: str = "",
) -> str:
    shown = {name: worth_showing(values) for name, values in (scores or {}).items()}
    return page(
        command,
        title,
        *([note(advice)] if advice else []),
        section("Results", result_boxes(shown)),
        section("Details", render_panels(panels, {})),
    )
