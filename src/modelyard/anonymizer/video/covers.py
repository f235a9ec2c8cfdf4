"""Where a person is covered in a frame, given the frames in which they were found."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from operator import itemgetter

from modelyard.anonymizer.video_config import VideoConfig
from modelyard.data.media.regions import DOUBTFUL, Box, Detection, grow, hull, iou

EPSILON = 1e-6
_PACE_SECONDS = 0.5  # a person's speed is measured over this long
_SLACK = 0.25  # of a box's scale, for limbs and detours, a second or more from a sighting

Sighting = tuple[float, Detection]


def reach(config: VideoConfig) -> float:
    """The seconds on both sides of a frame whose sightings can shape its covers."""
    return max(2 * config.bridge, hold(config)) + _PACE_SECONDS


def hold(config: VideoConfig) -> float:
    return config.hold if config.bridge else 0


def covers(sightings: Sequence[Sighting], time: float, config: VideoConfig) -> list[Detection]:
    """What hides one person at `time`. Their sightings are in order of time."""
    found = _along(sightings, time, config)
    if len(sightings) > 1 and sightings[0][1].bridged and time < sightings[1][0]:
        # The track starts with a guess at who they were, and they may be new after all.
        found += _along(sightings[1:], time, config)
    return found


def _along(sightings: Sequence[Sighting], time: float, config: VideoConfig) -> list[Detection]:
    person = _locate(sightings, time, config, held=0)
    if person and person.score >= DOUBTFUL:
        return [person]
    # A doubtful box often holds just a part of someone, so the frame also counts as missed.
    sure = [each for each in sightings if each[1].score >= DOUBTFUL]
    found = list(filter(None, [person, _locate(sure, time, config, hold(config))]))
    return found or list(filter(None, [_locate(sightings, time, config, hold(config))]))


def _locate(
    sightings: Sequence[Sighting], time: float, config: VideoConfig, held: float
) -> Detection | None:
    """The sighting at `time`, or else what those around it imply."""
    split = bisect_right(sightings, time, key=itemgetter(0))
    before, after = sightings[:split][::-1], sightings[split:]
    if not sightings:
        return None
    side = min(filter(None, [before, after]), key=lambda each: abs(each[0][0] - time))
    seen, nearest = side[0]
    if seen == time:
        return nearest
    (start, first), (end, second) = (before or after)[0], (after or before)[0]
    away, slack = abs(time - seen), 0 if config.every == 1 else _SLACK
    if start < end <= start + 2 * config.bridge + EPSILON:
        box = _between(first.box, second.box, (time - start) / (end - start))
    elif away <= config.bridge + EPSILON:
        box = _continued(side, time)
    elif start < end <= start + held + EPSILON and iou(first.box, second.box):
        box, slack = hull(first.box, second.box), _SLACK
    else:
        return None
    # The person may have stood still or moved on, and an outline would miss a limb that moved.
    box = grow(hull(nearest.box, box), slack * nearest.scale * math.sqrt(min(away, 1)))
    return Detection(nearest.subject, box, nearest.score, None, nearest.identity, bridged=True)


def _continued(sightings: Sequence[Sighting], time: float) -> Box:
    """The box of the first sighting, moved on to `time` at the pace that the others show."""
    seen, nearest = sightings[0]
    recent = [each for each in sightings[1:] if abs(each[0] - seen) <= _PACE_SECONDS + EPSILON]
    then, other = (recent or sightings[:2])[-1]
    if then == seen:
        return nearest.box
    # Box jitter looks like speed over a few frames, so limit the extrapolation.
    share = min((time - seen) / (seen - then), 4)
    (x, y), (old_x, old_y) = centre(nearest.box), centre(other.box)
    return nearest.moved((x - old_x) * share, (y - old_y) * share).box


def _between(a: Box, b: Box, share: float) -> Box:
    left, top, right, bottom = (
        start + (end - start) * share for start, end in zip(a, b, strict=True)
    )
    return left, top, right, bottom


def centre(box: Box) -> tuple[float, float]:
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
