"""Tracking people through a video, to hide them in frames where the detector misses them."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

from modelyard.data.media.regions import DOUBTFUL, Box, Detection, hull, iou

_PACE_SECONDS = 0.5  # a person's speed is measured over this long
_MIN_AFFINITY = 0.05
_EPSILON = 1e-6

Sighting = tuple[float, Detection]


@dataclass
class _Track:
    """One person's recent detections, with their times."""

    identity: int
    sightings: deque[Sighting]

    def affinity(self, time: float, expected: Box, detection: Detection) -> float:
        """Above 0 if this could be the same person: by overlap, or else by nearness."""
        seen, last = self.sightings[-1]
        if last.subject != detection.subject:
            return 0
        overlap = max(iou(last.box, detection.box), iou(expected, detection.box))
        # A small face can move by more than its size from one frame to the next.
        small, large = sorted([last.scale, detection.scale])
        distance = math.dist(_centre(expected), _centre(detection.box)) / large
        nearness = 0.2 * (1 - distance / 2) if large < 2 * small else 0
        score = max(overlap, nearness)
        # Prefer a recently seen track to a stale one from a low-scoring detection.
        return score / (1 + time - seen) if score >= _MIN_AFFINITY else 0

    def at(self, time: float, bridge: float) -> list[Detection]:
        if (person := _locate(self.sightings, time, bridge)) is None:
            return []
        if person.score >= DOUBTFUL:
            return [person]
        # A doubtful box often holds just a part of someone, so the frame also counts as missed.
        sure = _locate([each for each in self.sightings if each[1].score >= DOUBTFUL], time, bridge)
        return [person, sure] if sure else [person]


def _locate(sightings: Sequence[Sighting], time: float, bridge: float) -> Detection | None:
    """The sighting at `time`, or else what those within `bridge` seconds imply."""
    before = [each for each in reversed(sightings) if each[0] <= time]
    after = [each for each in sightings if each[0] > time]
    side = min(filter(None, [before, after]), key=lambda each: abs(each[0][0] - time), default=[])
    if not side or abs(side[0][0] - time) > bridge + _EPSILON:
        return None
    seen, nearest = side[0]
    if seen == time:
        return nearest
    if before and after and after[0][0] - before[0][0] <= 2 * bridge + _EPSILON:
        (start, first), (end, second) = before[0], after[0]
        box = _between(first.box, second.box, (time - start) / (end - start))
    else:
        box = _continued(side, time)
    # The person may have stood still or moved on, and an outline would be out of date.
    return replace(nearest, box=hull(nearest.box, box), mask=None, bridged=True)


def follow(
    frames: Iterable[tuple[float, Sequence[Detection]]], bridge: float
) -> Iterator[list[Detection]]:
    """For each frame, yield its detections with track ids, and boxes inferred from nearby frames.

    Times must rise. A person is hidden for `bridge` seconds on both sides of each sighting, so
    `frames` is read little more than twice that far ahead.
    """
    tracks: list[_Track] = []
    waiting: deque[float] = deque()
    identities, reach = count(1), 2 * bridge + _PACE_SECONDS

    def release() -> list[Detection]:
        time = waiting.popleft()
        people = [person for track in tracks for person in track.at(time, bridge)]
        for track in tracks:
            while len(track.sightings) > 1 and track.sightings[1][0] < time - reach:
                track.sightings.popleft()
        tracks[:] = [each for each in tracks if each.sightings[-1][0] >= time - bridge]
        return people

    previous = -math.inf
    for time, detections in frames:
        since = min(previous, time - 2 * bridge - _EPSILON)
        live = [track for track in tracks if track.sightings[-1][0] >= since]
        matches = _match(live, time, detections)
        for index, detection in enumerate(detections):
            if (track := matches.get(index)) is None:
                track = _Track(next(identities), deque())
                tracks.append(track)
            track.sightings.append((time, replace(detection, identity=track.identity)))
        waiting.append(time)
        previous = time
        while time - waiting[0] > reach:
            yield release()
    while waiting:
        yield release()


def _match(
    tracks: Sequence[_Track], time: float, detections: Sequence[Detection]
) -> dict[int, _Track]:
    """Each detection's track, by its index. The likeliest pairs are made first."""
    expected = [_continued(list(reversed(track.sightings)), time) for track in tracks]
    pairs = [
        (affinity, index, position)
        for index, detection in enumerate(detections)
        for position, track in enumerate(tracks)
        if (affinity := track.affinity(time, expected[position], detection))
    ]
    matches: dict[int, _Track] = {}
    taken = set()
    for _, index, position in sorted(pairs, reverse=True):
        if index not in matches and position not in taken:
            matches[index] = tracks[position]
            taken.add(position)
    return matches


def _continued(sightings: Sequence[Sighting], time: float) -> Box:
    """The box of the first sighting, moved on to `time` at the pace that the others show."""
    seen, nearest = sightings[0]
    then, other = [each for each in sightings if abs(each[0] - seen) <= _PACE_SECONDS][-1]
    if then == seen:
        return nearest.box
    # Box jitter looks like speed over a few frames, so limit the extrapolation.
    share = min((time - seen) / (seen - then), 4)
    (x, y), (old_x, old_y) = _centre(nearest.box), _centre(other.box)
    return nearest.moved((x - old_x) * share, (y - old_y) * share).box


def _between(a: Box, b: Box, share: float) -> Box:
    left, top, right, bottom = (
        start + (end - start) * share for start, end in zip(a, b, strict=True)
    )
    return left, top, right, bottom


def _centre(box: Box) -> tuple[float, float]:
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
