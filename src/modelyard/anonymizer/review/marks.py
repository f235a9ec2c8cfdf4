"""What the page marks on one output: its detections or tracks, and its likely misses.

A mark has a `path`: rows of a first time, a last time and a box. A photo's has one row, at time 0.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from modelyard.data.media.regions import Box, Detection, area, hull, intersection, iou

DRIFT = 0.6
"""A path gets a new row when a track's IoU with the box of its last row falls below this."""

_MAX_MISSES = 40  # for each file
_SAME_PLACE = 0.3  # IoU
_SAME_MISS_SECONDS = 3
_RIVAL_SCORE = 0.5  # A weaker second face on a body is rarely one.
_OWNED_SHARE = 0.8  # of the frames in which a face is seen


def by_identity(detections: Iterable[Detection]) -> dict[int, Detection]:
    """A track may have several boxes in a frame, which count as one."""
    people: dict[int, Detection] = {}
    for each in detections:
        if each.identity is None:
            continue
        if first := people.get(each.identity):
            each = replace(first, box=hull(first.box, each.box), mask=None)
        people[cast(int, each.identity)] = each
    return people


def rounded(people: Mapping[int, Detection]) -> dict[int, Detection]:
    """With the boxes as they are stored."""
    return {identity: replace(each, box=_rounded(each.box)) for identity, each in people.items()}


def _rounded(box: Box) -> Box:
    return cast(Box, tuple(round(float(edge), 1) for edge in box))


def is_head_of(face: Detection, body: Detection) -> bool:
    if (face.subject, body.subject) != ("faces", "bodies"):
        return False
    left, top, right, bottom = body.box
    is_inside = area(intersection(face.box, body.box)) > 0.7 * area(face.box)
    if not is_inside or face.box[1] > top + 0.25 * (bottom - top):
        return False
    if body.mask is None:
        return True
    rows, columns = body.mask.shape
    x, y = (face.box[0] + face.box[2]) / 2, (face.box[1] + face.box[3]) / 2
    row, column = int((y - top) / (bottom - top) * rows), int((x - left) / (right - left) * columns)
    return bool(body.mask[row, column])


class Marks:
    """Collects the marks of a photo, or of a video frame by frame."""

    def __init__(self) -> None:
        self._marks: dict[int, dict[str, Any]] = {}
        self._misses: list[dict[str, Any]] = []
        self._previous: Mapping[int, Detection] = {}
        self._owners: defaultdict[int, Counter[int | None]] = defaultdict(Counter)

    def add(self, detections: Sequence[Detection], time: float = 0) -> None:
        time, people = round(time, 3), rounded(by_identity(detections))
        for identity, each in people.items():
            new = {"id": identity, "subject": each.subject, "score": 0, "path": []}
            mark = self._marks.setdefault(identity, new)
            mark["score"] = max(mark["score"], round(float(each.score), 2))
            if identity in self._previous and iou(mark["path"][-1][2:], each.box) >= DRIFT:
                mark["path"][-1][1] = time
            else:
                mark["path"].append([time, time, *each.box])
        self._previous = people
        self._pair_faces(people)

    def _pair_faces(self, people: Mapping[int, Detection]) -> None:
        """A face belongs to a body if neither could belong to another."""
        faces = {n: each for n, each in people.items() if each.subject == "faces"}
        heads = {n: [f for f in faces if is_head_of(faces[f], people[n])] for n in people}
        claims = Counter(face for each in heads.values() for face in each)
        owners: dict[int, int] = {}
        for body, candidates in heads.items():
            if not candidates:
                continue
            best = max((faces[each] for each in candidates), key=lambda each: each.score)
            # One face may be detected several times.
            same = [each for each in candidates if iou(faces[each].box, best.box) > _SAME_PLACE]
            has_rival = any(faces[e].score >= _RIVAL_SCORE for e in candidates if e not in same)
            if not has_rival and all(claims[each] == 1 for each in same):
                owners |= dict.fromkeys(same, body)
        for identity, face in faces.items():
            if not face.bridged:
                self._owners[identity][owners.get(identity)] += 1

    def add_misses(self, misses: Iterable[Detection], source: str, time: float = 0) -> None:
        """One that stays in place, or that both sources report, is listed once."""
        time = round(time, 3)
        for each in misses:
            box, score = _rounded(each.box), round(float(each.score), 2)
            for miss in self._misses:
                [row] = miss["path"]
                is_recent = time - row[1] <= _SAME_MISS_SECONDS
                is_here = iou(row[2:], box) > _SAME_PLACE
                if is_recent and is_here and miss["subject"] == each.subject:
                    row[1:] = time, *hull(row[2:], box)
                    miss["score"] = max(miss["score"], score)
                    break
            else:
                path = [[time, time, *box]]
                self._misses.append(
                    {"subject": each.subject, "score": score, "source": source, "path": path}
                )
        self._misses.sort(key=lambda miss: -miss["score"])
        del self._misses[_MAX_MISSES:]

    def as_json(self) -> dict[str, Any]:
        for face, votes in self._owners.items():
            [(body, count)] = votes.most_common(1)
            if body is not None and count >= _OWNED_SHARE * votes.total():
                self._marks[face]["body"] = body
        return {"marks": list(self._marks.values()), "misses": self._misses}
