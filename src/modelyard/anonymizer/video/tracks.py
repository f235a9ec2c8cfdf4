"""Joining a video's detections into tracks, each of one person.

A user may keep a track visible, so where it is unclear who someone is, they get a new id.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np

from modelyard.anonymizer.video.config import VideoConfig
from modelyard.anonymizer.video.covers import EPSILON, Sighting, centre, covers, grown, hold, reach
from modelyard.anonymizer.video.matching import Estimate, assign
from modelyard.data.media.regions import DOUBTFUL, Box, Detection, area, hull, intersection, iou

_LIMIT = 14  # the highest cost of a match
_CLEAR = 0.5  # how much more it must cost to exchange two people
_ESTABLISHED = 2
_SMALL = 1.5
_REPEAT = 0.3
_OTHER = 0.35
_NEAR = 1
_YOUNG = 1
_CLEAN = 0.25
_LOST = 1.0  # seconds unseen, after which the colours must agree well
_SAME_COLOURS = 0.2
_ALONE = 0.25  # the share of a box that another may overlap
_PART = 0.7  # the share of a box that lies in the person whom it is a part of
_AROUND = 0.1  # or within this share of their height


@dataclass(frozen=True)
class _Track:
    """One person's recent detections."""

    sightings: tuple[Sighting, ...]
    estimate: Estimate
    identity: int | None
    """None for boxes around a part of someone, which take that person's id."""
    scene: int

    @property
    def last(self) -> Detection:
        return self.sightings[-1][1]


@dataclass(frozen=True)
class Tracks:
    """The people of the last few seconds. Immutable, so that a search can be tried out."""

    config: VideoConfig
    tracks: tuple[_Track, ...] = ()
    identities: int = 0

    def at(self, time: float) -> list[Detection]:
        """The detections at this time with their ids, and boxes inferred from other frames."""
        return [each for t in self.tracks for each in covers(t.sightings, time, self.config)]

    def since(self, time: float) -> "Tracks":
        """Without what no frame from this time on needs."""
        oldest = time - reach(self.config)
        tracks = (
            replace(t, sightings=t.sightings[1:]) if t.sightings[0][0] < oldest else t
            for t in self.tracks
            if t.sightings[-1][0] >= oldest
        )
        return replace(self, tracks=tuple(tracks))

    def extended(
        self, time: float, scene: int, detections: Sequence[Detection], pixels: np.ndarray
    ) -> "Tracks":
        """With a later frame's detections. No track goes on into another scene."""
        # Whole people come before their parts.
        detections = sorted(detections, key=lambda each: (each.score < DOUBTFUL, -each.scale))
        seen = [Estimate.of(time, each, pixels) for each in detections]
        expected = {
            position: track.estimate.at(time)
            for position, track in enumerate(self.tracks)
            if track.scene == scene and self._is_awaited(track, time)
        }
        known = [each for p, each in expected.items() if each.sure > _YOUNG and time - self.tracks[p].estimate.time <= _LOST]
        alone = [bool(each.sure) and _crowd(each, seen) <= 1 and _crowd(each, known) <= 1 for each in seen]
        matches, unclear = self._match(detections, seen, alone, expected)
        lost = [self.tracks[each] for each in expected if each not in matches.values()]
        people = {p: expected[p] for p in expected if self.tracks[p].identity}
        people |= {p: seen[index] for index, p in matches.items() if p in people}
        tracks, identities = dict(enumerate(self.tracks)), self.identities
        for index, (detection, estimate) in enumerate(zip(detections, seen, strict=True)):
            position = matches.get(index, len(tracks))
            others = {p: each for p, each in people.items() if p != position}
            if track := tracks.get(position):
                earlier, own = track.sightings, track.identity
                estimate = expected[position].updated(estimate, alone[index])
            else:
                earlier, own = _predecessor(lost, detection), None
            identity = own
            if own is None:
                hosts = [
                    (iou(detection.box, each.box), tracks[p].identity)
                    for p, each in others.items()
                    if _is_part(seen[index], each)
                    or (tracks[p].estimate.time == time and estimate.sure <= _ESTABLISHED and _repeats(seen[index], each))
                ]
                identity = max(hosts)[1] if hosts else None
            if identity is None or index in unclear:
                identities += 1
                identity = own = identities
                people[position] = seen[index]
            sightings = (*earlier, (time, replace(detection, identity=identity)))
            tracks[position] = _Track(sightings, estimate, own, scene)
        return Tracks(self.config, tuple(tracks.values()), identities)

    def _is_awaited(self, track: _Track, time: float) -> bool:
        """Whoever comes in where someone went out is likely to be another."""
        held = 0 if track.estimate.at_edge else hold(self.config)
        return time - track.estimate.time <= max(2 * self.config.bridge, _LOST, held) + EPSILON

    def _match(
        self,
        detections: Sequence[Detection],
        seen: Sequence[Estimate],
        alone: Sequence[bool],
        expected: dict[int, Estimate],
    ) -> tuple[dict[int, int], set[int]]:
        """Each detection's track, and the detections that could as well be each other's."""
        costs = np.full((len(detections), len(self.tracks)), np.inf)
        for position, estimate in expected.items():
            unseen = estimate.time - self.tracks[position].estimate.time
            for index, each in enumerate(seen):
                if each.subject != estimate.subject:
                    continue
                if unseen > _LOST + EPSILON:
                    near = abs(each.centre - estimate.centre) < _NEAR * estimate.unit
                    most = _SAME_COLOURS if near and estimate.sure > _YOUNG else -1
                else:
                    most = 1 if estimate._is_entering else _CLEAN if alone[index] else _OTHER
                if estimate.contrast(each) <= most:
                    costs[index, position] = estimate.cost(each)
        # As in ByteTrack, doubtful detections get only the tracks that the sure ones leave.
        sure = [each.score >= DOUBTFUL for each in detections]
        whole = [bool(each.identity and each.estimate.sure) for each in self.tracks]
        first = dict(assign(np.where(np.outer(sure, whole), costs, np.inf), _LIMIT))
        unclear = {
            a
            for (a, p), (b, q) in permutations(first.items(), 2)
            if costs[a, q] + costs[b, p] < costs[a, p] + costs[b, q] + _CLEAR
        }
        costs[list(first)] = costs[:, list(first.values())] = np.inf
        return first | dict(assign(costs, _LIMIT)), unclear


def _predecessor(lost: Sequence[_Track], new: Detection) -> tuple[Sighting, ...]:
    """The last sighting of someone lost nearby, so that the way from there is covered too."""

    def distance(track: _Track) -> float:
        small, large = sorted([track.last.scale, new.scale])
        alike = track.last.subject == new.subject and large < 2 * small
        return math.dist(centre(track.last.box), centre(new.box)) / large if alike else math.inf

    nearest = min(lost, key=distance, default=None)
    if nearest is None or distance(nearest) > 1.5:
        return ()
    return ((nearest.estimate.time, replace(nearest.last, mask=None, bridged=True)),)


def _is_part(part: Estimate, person: Estimate) -> bool:
    """Whether a box lies on someone, and is too doubtful or too small to be another."""
    box = grown(person.box, _AROUND * person.size.imag)
    return (
        part.subject == person.subject
        and (not part.sure or _SMALL * part.size.imag < person.size.imag)
        and area(intersection(part.box, box)) >= _PART * area(part.box)
    )


def _repeats(second: Estimate, person: Estimate) -> bool:
    return (
        second.subject == person.subject
        and iou(second.box, person.box) >= _REPEAT
        and second.contrast(person) <= _SAME_COLOURS
    )


def _crowd(place: Estimate, people: Iterable[Estimate]) -> int:
    """How many people fill a fair share of a box."""
    return sum(
        area(intersection(place.box, each.box)) > _ALONE * area(place.box)
        for each in people
        if each.subject == place.subject and each.sure
    )
