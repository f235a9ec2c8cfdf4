"""An audit's findings as panels, for a run's report and for the audit's own page."""

from collections.abc import Mapping, Sequence

from modelyard.data.dataset.image_set import ImageSet
from modelyard.runs.report.thumbnails import side_by_side
from modelyard.runs.schema import GalleryItem, Panel, gallery
from modelyard.tasks.image.panels import image_of
from modelyard.tasks.image.trust.audit import ISSUES, Finding

_MEANINGS = {
    "label": "A head that did not learn the image is confident of another class.",
    "duplicate": "A copy of another image. Across splits, it flatters the scores.",
    "outlier": "Far from all other images.",
}


def audit_panels(
    findings: Sequence[Finding], sets: Mapping[str, ImageSet], title: str, most: int
) -> list[Panel]:
    """A table of counts, and the first `most` findings of each issue."""
    by_issue = {issue: [each for each in findings if each.issue == issue] for issue in ISSUES}
    within = title and f" ({title})"
    rows = [[f"{ISSUES[k]}s", len(found), _MEANINGS[k]] for k, found in by_issue.items()]
    columns = ["finding", "images", "meaning"]
    panels: list[Panel] = [
        {"type": "table", "title": f"Audit{within}", "columns": columns, "rows": rows}
    ]
    places = {
        f"{split}/{images.name(index)}": (images, index)
        for split, images in (sets.items() if findings else ())
        for index in range(len(images))
    }

    def item(finding: Finding) -> GalleryItem:
        name = f"{finding.split}/{finding.path}"
        shown = [places[each] for each in (name, finding.other) if each in places]
        caption = [f"labelled {finding.label}", name]
        if finding.issue == "label":
            caption.insert(0, f"{finding.suggestion}?")
        elif finding.issue == "duplicate":
            caption = [name, f"a copy of {finding.other}"]
        return {"jpeg": side_by_side([image_of(*each) for each in shown]), "caption": caption}

    for issue, found in by_issue.items():
        # The run's audit.csv, which a resumed run reads, may have been edited.
        items = [item(each) for each in found[:most] if f"{each.split}/{each.path}" in places]
        part = f", the first {most:,} of {len(found):,}" if found[most:] else ""
        heading = f"{ISSUES[issue].capitalize()}s{within}{part}"
        panels += gallery(heading, items, pairs=issue == "duplicate")
    return panels
