"""Searching a whole image with the job's detectors."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from modelyard.anonymizer.config import AnonymizeJob
from modelyard.anonymizer.detect import detectors, windows
from modelyard.console import log
from modelyard.data.media.regions import (
    DOUBTFUL,
    Detection,
    Turn,
    Window,
    area,
    hull,
    intersection,
    iou,
    outline,
    outward,
    reframe,
    slices,
)
from modelyard.data.media.video import CONTAINERS
from modelyard.errors import InputError

_WEAK = 0.5  # of a threshold: the lowest score that is shown for review
_CLOSER_STEPS = 2
_LARGEST_CLOSER = 1 / 4  # of a closer window's scale. Anything larger was seen whole before.
_TURNS = Turn(True, 1, -1), Turn(False, -1, -1), Turn(True, -1, 1)


@dataclass(frozen=True)
class Findings:
    """The result of searching one image."""

    found: list[Detection]
    """What is hidden."""
    weak: list[Detection]
    """What scored just under its threshold and is not hidden, for the review page."""


class Finder:
    """Runs the job's detectors over an image and its parts, and outlines and merges the results."""

    def __init__(self, job: AnonymizeJob) -> None:
        if not job.searches:
            raise InputError("--target none hides no people. Name what to hide with --also.")
        self.job = job
        """The job, without the default models that could not be loaded."""
        self.missing: list[str] = []
        """A warning for each of those."""
        self.detectors = {name: d for name in job.searches if (d := self._open_detector(name))}
        self._segmenter = self._open_segmenter()

    def _open_detector(self, subject: str) -> detectors.Detector | None:
        search = self.job.searches[subject]
        try:
            lenient = search.model_copy(update={"threshold": search.threshold * _WEAK})
            return detectors.open_detector(subject, lenient, self.job.device)
        except InputError as error:
            if subject != "faces" or self.job.asks_for_faces:
                raise
            self._go_without(
                "FACES ARE NOT SEARCHED FOR. A face stays visible wherever its body is missed, as "
                f"in crowds and at windows. --target bodies accepts that.\n{error}",
                target="bodies",
            )
            return None

    def _open_segmenter(self) -> detectors.Outliner | None:
        job = self.job
        video = Path(job.input or "").suffix.lower() in CONTAINERS
        outlined = {
            name: search
            for name, search in job.searches.items()
            if job.shape_of(name, video) == "outline"
            and not getattr(self.detectors[name], "segments", False)
        }
        if not outlined:
            return None
        try:
            return detectors.open_segmenter(job.segmenter, job.device)
        except InputError as error:
            asked = any(search.shape == "outline" for search in outlined.values())
            if asked or "segmenter" in job.model_fields_set:
                raise
            boxed = {n: s.model_copy(update={"shape": "box"}) for n, s in outlined.items()}
            self._go_without(
                f"Boxes are covered instead of outlines, which hides more background.\n{error}",
                bodies=boxed.pop("bodies", job.bodies),
                subjects=job.subjects | boxed,
            )
            return None

    def _go_without(self, warning: str, **changes: object) -> None:
        log.warning(warning)
        self.missing.append(warning)
        self.job = self.job.model_copy(update=changes)  # which keeps a folder's saved defaults

    def __call__(
        self, views: Iterable[np.ndarray], video: bool, subjects: Collection[str] | None = None
    ) -> Findings:
        """The subjects, by default all, in any of several renderings of one image."""
        found: list[Detection] = []
        weak: list[Detection] = []
        for pixels in views:
            to_outline: list[Detection] = []
            for subject in self.detectors if subjects is None else subjects:
                threshold = self.job.searches[subject].threshold
                outlined = self.job.shape_of(subject, video) == "outline"
                for each in self._search(subject, pixels, video):
                    sure = to_outline if outlined else found
                    (sure if each.score >= threshold else weak).append(each)
            # Merging comes last, since a child's box may lie within an adult's but not the outline.
            found += self._segmenter(pixels, to_outline) if self._segmenter else to_outline
        found = merge(found)
        return Findings(found, [e for e in merge(weak) if not any(_repeats(e, f) for f in found)])

    def _search(self, subject: str, pixels: np.ndarray, video: bool) -> Iterator[Detection]:
        *coarse, finest = windows.tiles(pixels.shape[1], pixels.shape[0], self.job.tile)
        for level in coarse:
            for window in level:
                yield from self._detect(subject, pixels, window, video)[0]
        steps = _CLOSER_STEPS if _is_on(self.job.closer, video) else 0
        for window in finest:
            yield from self._approach(subject, pixels, window, video, steps)

    def _approach(
        self, subject: str, pixels: np.ndarray, start: Window, video: bool, steps: int
    ) -> Iterator[Detection]:
        """Search a window, then some of its quarters at its size, and then some of theirs."""
        pending = [(start, 0)]
        for window, step in pending:
            zoom = (start[2] - start[0]) / (window[2] - window[0])
            found, saturated = self._detect(subject, pixels, window, video, zoom)
            largest = _LARGEST_CLOSER * math.sqrt(area(window)) if step else math.inf
            yield from (each for each in found if each.scale <= largest)
            if step < steps:
                sure = [e for e in found if e.score >= self.job.searches[subject].threshold]
                quarters = windows.closer(window, sure, saturated, small=step == 0)
                pending += [(quarter, step + 1) for quarter in quarters]

    def _detect(
        self, subject: str, pixels: np.ndarray, window: Window, video: bool, zoom: float = 1
    ) -> tuple[list[Detection], bool]:
        """What is found in one window, and whether the detector is saturated by it."""
        part = pixels[slices(window)]
        height, width = part.shape[:2]
        if zoom != 1:
            size = round(width * zoom), round(height * zoom)
            part = np.asarray(Image.fromarray(part).resize(size, Image.Resampling.BICUBIC))
        detect = self.detectors[subject]
        found = detect(part, video)
        saturated = isinstance(found, detectors.Saturated)
        if subject == "faces" and zoom == 1 and _is_on(self.job.faces.sideways, video):
            found = [*found, *_sideways(detect, part, video, found)]
        across, down = width / part.shape[1], height / part.shape[0]
        return [each.moved(*window[:2], across, down) for each in found], saturated


def _sideways(
    detect: detectors.Detector, pixels: np.ndarray, video: bool, upright: Sequence[Detection]
) -> Iterator[Detection]:
    """The faces in the turned image. Most doubtful ones are false, unless it all lies that way."""
    to_beat = max([DOUBTFUL, *(each.score for each in upright)])
    for turn in _TURNS:
        found = detect(turn.stored(pixels), video)
        lowest = 0 if any(each.score > to_beat for each in found) else DOUBTFUL
        yield from (turn.detection(e, *pixels.shape[1::-1]) for e in found if e.score >= lowest)


def _is_on(setting: bool | str, video: bool) -> bool:
    return not video if setting == "auto" else bool(setting)


def merge(detections: Iterable[Detection]) -> list[Detection]:
    """Merge the detections of each person into one that includes all their areas."""
    people: list[Detection] = []
    for detection in sorted(detections, key=lambda each: -each.score):
        if not area(detection.box):
            continue
        for index, person in enumerate(people):
            if _repeats(detection, person):
                people[index] = _unite(person, detection)
                break
        else:
            people.append(detection)
    return people


def _repeats(weaker: Detection, stronger: Detection) -> bool:
    if weaker.subject != stronger.subject:
        return False
    inside = area(intersection(weaker.box, stronger.box)) >= 0.95 * area(weaker.box)
    return iou(weaker.box, stronger.box) >= 0.7 or (inside and stronger.mask is None)


def _unite(a: Detection, b: Detection) -> Detection:
    box = hull(a.box, b.box)
    if a.mask is None or b.mask is None:
        return replace(a, box=box, mask=None)
    window = outward(box)
    first, second = (reframe(mask, place, window) for place, mask in map(outline, (a, b)))
    return replace(a, box=window, mask=first | second)
