"""One file's part in the review: its corrections, its marks and its likely misses."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from modelyard.anonymizer.destination import OutputRecord
from modelyard.anonymizer.review.corrections import FileCorrections
from modelyard.anonymizer.review.corrector import Corrector
from modelyard.anonymizer.review.marks import Marks, is_head_of
from modelyard.anonymizer.review.second_detector import SecondDetector
from modelyard.data.media.regions import Detection, area, intersection, iou, outward, slices

# The share of a box that is covered if its subject is. A body fills much less of its box.
_COVERED_FACE, _COVERED_OTHER = 0.6, 0.35


class FileReview:
    """Call `correct` and then `look_for_misses` for a photo or each frame, and `finish` last."""

    def __init__(
        self, record: OutputRecord, corrections: FileCorrections, second: SecondDetector | None
    ) -> None:
        self.record, self._second = record, second
        self._corrector, self._marks = Corrector(corrections, record.input_digest), Marks()
        self._hidden: dict[int, str] = {}
        self._revealed: list[Detection] = []
        self._time: float | None = None
        self._searched_at = -math.inf

    def correct(
        self, detections: Sequence[Detection], size: tuple[int, int], time: float | None = None
    ) -> list[Detection]:
        """What to hide. The detections have ids, and only a video's have a `time`."""
        self._time, self.record.review["size"] = time, size
        self._marks.add(detections, time or 0)
        hidden, self._revealed = self._corrector(detections, size, time or 0)
        self._hidden |= {e.identity: e.subject for e in hidden if e.identity is not None}
        return hidden

    def look_for_misses(
        self,
        weak: Sequence[Detection],
        output: Callable[[], np.ndarray],
        changed: np.ndarray | None = None,
    ) -> None:
        """`output` gives the redacted pixels, and `changed` is the mask of the covers."""
        candidates, time = {"weak": weak}, self._time or 0
        if self._second and time - self._searched_at >= self._second.every - 1e-6:
            self._searched_at = time
            candidates = {"second": self._second(output(), self._time is not None)} | candidates
        for source, found in candidates.items():
            misses = [
                each
                for each in found
                # This also leaves out a blur or a generated person that is taken for a real one.
                if not (changed is not None and _is_covered(each, changed))
                and not any(_is_same(each, other) for other in self._revealed)
            ]
            self._marks.add_misses(misses, source, time)

    def finish(self) -> None:
        record, corrector = self.record, self._corrector
        subjects = [*self._hidden.values(), *sorted(each.subject for each in corrector.used)]
        record.people, record.subjects = len(subjects), dict(Counter(subjects))
        record.warnings = corrector.warnings()
        record.review |= self._marks.as_json() | corrector.applied()


def _is_covered(detection: Detection, changed: np.ndarray) -> bool:
    window = outward(intersection(detection.box, (0, 0, changed.shape[1], changed.shape[0])))
    enough = _COVERED_FACE if detection.subject == "faces" else _COVERED_OTHER
    return not area(window) or changed[slices(window)].mean() >= enough


def _is_same(candidate: Detection, other: Detection) -> bool:
    if candidate.subject == other.subject:
        return iou(candidate.box, other.box) >= 0.5
    return is_head_of(candidate, other)
