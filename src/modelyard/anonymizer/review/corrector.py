"""Applying one file's corrections to its detections. In doubt, a person stays hidden."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from modelyard.anonymizer.review.corrections import Correction, FileCorrections, as_json
from modelyard.anonymizer.review.marks import DRIFT, by_identity, rounded
from modelyard.data.media.regions import Box, Detection, area, intersection, iou
from modelyard.errors import counted

# The IoU with the reviewed box at which a detection is the same, nearly so, or could be meant too.
_SAME, _NEAR, _RIVAL = 0.98, 0.9, 0.5


@dataclass
class _Reveal:
    """A `keep` or `remove`, and the detection that it stands for at present."""

    correction: Correction
    stretch: int = -1
    identity: int | None = None
    revealed: list[int] = field(default_factory=list)
    has_failed: bool = False

    def match(self, people: Mapping[int, Detection], time: float) -> int | None:
        wanted = self.correction
        path = wanted.path or ((0, 0, *cast(Box, wanted.box)),)
        stretch = bisect_right(path, time, key=lambda row: row[0]) - 1
        if stretch < 0 or time > path[stretch][1]:
            return None
        box = cast(Box, path[stretch][2:])
        overlaps = {n: iou(box, e.box) for n, e in people.items() if e.subject == wanted.subject}
        if stretch != self.stretch:
            self.stretch, self.identity = stretch, _only_match(overlaps)
        if wanted.start is not None and not wanted.start <= time <= cast(float, wanted.end):
            return None
        if self.identity is None or overlaps.get(self.identity, 0) < DRIFT:
            self.has_failed = True
            return None
        if self.identity not in self.revealed:
            self.revealed.append(self.identity)
        return self.identity


def _only_match(overlaps: Mapping[int, float]) -> int | None:
    same = [identity for identity, overlap in overlaps.items() if overlap >= _SAME]
    rivals = same or [identity for identity, overlap in overlaps.items() if overlap >= _RIVAL]
    return rivals[0] if len(rivals) == 1 and overlaps[rivals[0]] >= _NEAR else None


class Corrector:
    """Corrects a photo's detections, or a video's frame by frame."""

    def __init__(self, entry: FileCorrections, content: str) -> None:
        """`content` is the digest of the input as it is now."""
        self._entry = entry
        self._is_other_input = bool(entry.corrections) and entry.input not in ("", content)
        self._drawn = [each for each in entry.corrections if each.action == "hide"]
        self.used: set[Correction] = set()
        """The drawn boxes that have hidden something."""
        self._reveals = [
            _Reveal(each) for each in entry.corrections if each.reveals and not self._is_other_input
        ]
        self._previous = math.inf

    def __call__(
        self, detections: Sequence[Detection], size: tuple[int, int], time: float = 0
    ) -> tuple[list[Detection], list[Detection]]:
        """What to hide, drawn boxes included, and what the user has uncovered."""
        time = round(time, 3)
        people = rounded(by_identity(detections)) if self._reveals else {}
        shown = {each.match(people, time) for each in self._reveals}
        hidden = [each for each in detections if each.identity not in shown]
        # A frame stays on the screen until the next, so a range that starts in between includes it.
        until, self._previous = time + max(time - self._previous - 0.002, 0), time
        for each in self._drawn:
            box = cast(Box, each.box)
            is_now = each.start is None or (each.start <= until and time <= cast(float, each.end))
            if is_now and area(intersection(box, (0, 0, *size))):
                hidden.append(Detection(each.subject, box))
                self.used.add(each)
        return hidden, [each for each in detections if each.identity in shown]

    def applied(self) -> dict[str, Any]:
        """The corrections for the page to start from, with the ids that they have now."""
        shown = [e.correction.replace(id=e.revealed[0]) for e in self._reveals if e.revealed]
        entry = as_json(self._entry.model_copy(update={"corrections": (*self._drawn, *shown)}))
        return {"saved": entry.get("saved"), "corrections": entry["corrections"]}

    def warnings(self) -> list[str]:
        """What was not done as the user asked."""
        found = []
        if self._is_other_input:
            found.append(
                "The input has changed since it was corrected. The drawn boxes are hidden where "
                "they were, and nobody is kept visible. Check that the boxes still fit."
            )
        if doubts := sum(each.has_failed or not each.revealed for each in self._reveals):
            found.append(
                f"{counted(doubts, 'kept or removed box', 'kept or removed boxes')} no longer "
                "matched exactly one detection. Where that is so, nobody is uncovered."
            )
        if unused := set(self._drawn) - self.used:
            boxes = counted(len(unused), "drawn box lies", "drawn boxes lie")
            found.append(f"{boxes} outside the picture or the video's time, so hid nothing.")
        return found
