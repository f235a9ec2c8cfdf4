"""Joining a video's detections into tracks, each of one person.

A user may keep a track visible, so where it is unclear who someone is, they get a new id.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np

from modelyard.anonymizer.video.covers import EPSILON, Sighting, centre, covers, hold, reach
from modelyard.anonymizer.video.matching import Estimate, assign
from modelyard.anonymizer.video_config import VideoConfig
from modelyard.data.media.regions import DOUBTFUL, Detection, area, grow, intersection, iou

_LIMIT = 14  # the highest cost of a match
_CLEAR = 0.5  # how much more it must cost to exchange two people
_LOST = 1.0  # seconds unseen, after which only colours tell who someone is
_SAME_COLOURS, _LIKE_COLOURS = 0.18, 0.3  # contrasts
_SHARED = 0.3  # of the smaller of two boxes, from which each holds some of both people
_STILL = 0.5  # the IoU of two boxes in the same place
_REPEAT = 0.4  # the IoU from which a weaker box may be around the same person
_PART = 0.5  # of a box, which lies on the person of whom it holds a part
_WITHIN = 0.95  # the same, for a sure box with colours of its own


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

    @property
    def is_known(self) -> bool:
        """Whether they have been seen apart from others, so that their colours are their own."""
        return self.identity is not None and self.estimate.clear > 1

    def is_lost(self, time: float) -> bool:
        return time - self.estimate.time > _LOST + EPSILON

    def cost(self, expected: Estimate, seen: Estimate, missed: bool) -> float:
        if seen.subject != expected.subject:
            return math.inf
        if missed and not self.is_known and iou(self.last.box, seen.box) < _STILL:
            return math.inf  # It may have been a box around two people, and would take either.
        if self.is_lost(seen.time):
            if abs(seen.centre - expected.centre) > expected.unit:
                return math.inf
            most = _SAME_COLOURS
        elif expected.is_entering or (self.is_known and not seen.clear):
            most = 1
        else:
            most = _LIKE_COLOURS
        return expected.cost(seen) if expected.contrast(seen) <= most else math.inf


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
        tracks, identities = dict(enumerate(self.tracks)), self.identities
        expected = {
            key: track.estimate.at(time)
            for key, track in tracks.items()
            if track.scene == scene and self._is_awaited(track, time)
        }
        present = [key for key in expected if not tracks[key].is_lost(time)]
        known = [expected[key] for key in present if tracks[key].is_known]
        seen = [Estimate.of(time, each, pixels, _is_sure(each, detections)) for each in detections]
        seen = _with_clear(seen, known)
        matches, unclear = self._match(seen, expected)
        lost = [tracks[key] for key in expected if key not in matches.values()]
        people = {key: each for key, each in expected.items() if tracks[key].identity}
        people |= {key: seen[index] for index, key in matches.items() if key in people}
        for index, (detection, sighted) in enumerate(zip(detections, seen, strict=True)):
            if track := tracks.get(key := matches.get(index, len(tracks))):
                earlier, own = track.sightings, track.identity
                estimate = expected[key].updated(sighted)
            else:
                earlier, own, estimate = _predecessor(lost, detection), None, sighted
            around = [(tracks[other], each) for other, each in people.items()]
            identity = own or _host(sighted, around, is_new=track is None)
            if identity is None or index in unclear:
                identities += 1
                identity = own = identities
                people[key] = sighted
            sightings = (*earlier, (time, replace(detection, identity=identity)))
            tracks[key] = _Track(sightings, estimate, own, scene)
        return Tracks(self.config, tuple(tracks.values()), identities)

    def _is_awaited(self, track: _Track, time: float) -> bool:
        """Whoever comes in where someone went out is likely to be another."""
        held = 0 if track.estimate.at_edge else hold(self.config)
        return time - track.estimate.time <= max(2 * self.config.bridge, _LOST, held) + EPSILON

    def _match(
        self, seen: Sequence[Estimate], expected: dict[int, Estimate]
    ) -> tuple[dict[int, int], set[int]]:
        """Each detection's track, and the detections that could as well be each other's."""
        costs = np.full((len(seen), len(self.tracks)), np.inf)
        latest = {t.last.subject: t.estimate.time for t in sorted(self.tracks, key=_last_seen)}
        for key, estimate in expected.items():
            track = self.tracks[key]
            missed = _last_seen(track) < latest[estimate.subject]
            costs[:, key] = [track.cost(estimate, each, missed) for each in seen]
        # Known people choose among the sure detections first, much as in ByteTrack.
        chosen = np.outer([each.sure for each in seen], [each.is_known for each in self.tracks])
        first = assign(np.where(chosen, costs, np.inf), _LIMIT)
        unclear = {
            a
            for (a, p), (b, q) in permutations(first.items(), 2)
            if costs[a, q] + costs[b, p] < costs[a, p] + costs[b, q] + _CLEAR
        }
        costs[list(first)] = costs[:, list(first.values())] = np.inf
        return first | assign(costs, _LIMIT), unclear


def _is_sure(detection: Detection, others: Sequence[Detection]) -> bool:
    """Whether it is likely to be a whole person, and not a second box around one."""
    return detection.score >= DOUBTFUL and not any(
        other.score > detection.score and iou(other.box, detection.box) >= _REPEAT
        for other in others
        if other.subject == detection.subject
    )


def _last_seen(track: _Track) -> float:
    return track.estimate.time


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


def _host(seen: Estimate, people: Iterable[tuple[_Track, Estimate]], is_new: bool) -> int | None:
    """The id of the person of whom this box holds a part, or whom it holds a second time."""
    hosts = []
    for track, person in people:
        if person.subject != seen.subject:
            continue
        overlap = iou(seen.box, person.box)
        inside = area(intersection(seen.box, grow(person.box, person.size.imag / 10)))
        is_alike = seen.contrast(person) <= _LIKE_COLOURS
        is_slight = not seen.sure or seen.size.imag < person.size.imag / 1.5
        # A sure box with colours of its own that sticks out may be a child beside them.
        least = _WITHIN if seen.sure and not is_alike else _PART
        is_part = is_slight and inside >= least * area(seen.box)
        # A second box that is there again in the next search may be a second person.
        is_repeat = is_new and track.estimate.time == seen.time and overlap >= _SHARED
        if is_part or (is_repeat and is_alike):
            hosts.append((overlap, track.identity))
    return max(hosts)[1] if hosts else None


def _with_clear(seen: Sequence[Estimate], known: Sequence[Estimate]) -> list[Estimate]:
    """Mark the sure boxes that hold a fair share of just one person, found or expected."""

    def crowd(place: Estimate, people: Iterable[Estimate]) -> int:
        box = place.box
        return sum(
            area(intersection(box, each.box)) > _SHARED * min(area(box), area(each.box))
            for each in people
            if each.subject == place.subject and each.sure
        )

    return [
        replace(each, clear=int(each.sure and crowd(each, seen) < 2 and crowd(each, known) < 2))
        for each in seen
    ]
