"""Choosing the frames to search, and following the people found through those between."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np
from scipy import ndimage

from modelyard.anonymizer.detect.finder import Findings
from modelyard.anonymizer.video.changes import Thumbnail
from modelyard.anonymizer.video.covers import EPSILON, reach
from modelyard.anonymizer.video.tracks import Tracks
from modelyard.anonymizer.video_config import VideoConfig

_INTERVAL = 0.5  # seconds between the searches of `auto`, while the tracks explain the picture
_MOST_FRAMES = 30  # or this many, since they wait in memory
_PATCH = np.ones((3, 2), bool)  # the least change that could be someone, in a thumbnail's cells
_CUT = 0.25  # the share of the picture that changes, at the least


@dataclass
class Shot:
    """A frame that may be searched."""

    number: int
    time: float
    pixels: Callable[[], np.ndarray]
    size: tuple[int, int]
    thumbnail: Thumbnail
    scene: int
    findings: Findings | None = None


def shots(frames: Iterable[tuple[int, float, Callable[[], np.ndarray]]]) -> Iterator[Shot]:
    """Frames with their scenes. A cut is a large change that comes all at once."""
    previous, scene, usual = None, 0, 0.0
    for number, time, pixels in frames:
        thumbnail = Thumbnail(shown := pixels())
        change = 1 - thumbnail.seen_in(previous).mean() if previous else 0
        scene += bool(change > _CUT + usual)
        previous, usual = thumbnail, min(change, _CUT + usual / 2)
        yield Shot(number, time, pixels, (shown.shape[1], shown.shape[0]), thumbnail, scene)


class Search:
    """One pass over a video."""

    def __init__(
        self,
        config: VideoConfig,
        sparse: Callable[[Shot], Findings] | None,
        dense: Callable[[Shot], Findings] | None,
        advance: Callable[[], None] = lambda: None,
    ) -> None:
        """`sparse` is asked about some frames, and `dense` about all. `advance` counts them."""
        self._advance = advance
        self._config, self._sparse, self._dense = config, sparse, dense
        self._tracks = Tracks(config)

    def __call__(self, frames: Iterable[Shot]) -> Iterator[tuple[int, Findings]]:
        """Each frame's number and covers. `frames` is read some seconds ahead."""
        waiting: deque[tuple[int, float, Findings]] = deque()

        def release() -> tuple[int, Findings]:
            number, time, findings = waiting.popleft()
            self._tracks = self._tracks.since(time)
            return number, Findings(self._tracks.at(time), findings.weak)

        for shot in self._searched(frames) if self._sparse else frames:
            parts = list(filter(None, [shot.findings, self._dense and self._dense(shot)]))
            if found := [each for part in parts for each in part.found]:
                self._tracks = self._tracks.extended(shot.time, shot.scene, found, shot.pixels())
            weak = [each for part in parts for each in part.weak]
            waiting.append((shot.number, shot.time, Findings([], weak)))
            self._advance()
            while shot.time - waiting[0][1] > reach(self._config):
                yield release()
        while waiting:
            yield release()

    def _searched(self, frames: Iterable[Shot]) -> Iterator[Shot]:
        """All frames, with findings for enough of them, a scene's first and last among those."""
        every, seconds = self._config.every, self._config.bridge
        if every == "auto":
            every, seconds = _MOST_FRAMES, min(seconds, _INTERVAL)
        first, run = None, []
        for shot, following in pairwise(chain(frames, [None])):
            assert shot
            run.append(shot)
            if (
                first is None
                or following is None
                or following.scene != first.scene
                or len(run) == every
                or following.time - first.time > seconds + EPSILON
            ):
                yield from self._bisected(first or shot, run)
                first, run = shot, []

    def _bisected(self, first: Shot, run: Sequence[Shot]) -> Iterator[Shot]:
        """Search the last of a run of frames, and halve the run until the rest is explained."""
        assert self._sparse
        *between, last = run
        last.findings = last.findings or self._sparse(last)
        if not between or self._config.every != "auto" or self._explains(first, between, last):
            yield from run
        else:
            half = len(run) // 2
            yield from self._bisected(first, run[:half])
            yield from self._bisected(run[half - 1], run[half:])

    def _explains(self, first: Shot, between: Sequence[Shot], last: Shot) -> bool:
        """Whether all that would stay visible is in a searched frame too, with nobody there."""
        assert first.findings and last.findings
        before, after = first.findings.found, last.findings.found
        if any(each.mask is not None for each in (*before, *after)):
            return False  # An outline holds for its own frame only.
        tracks = self._tracks.extended(last.time, last.scene, after, last.pixels())
        for shot in between:
            picture = shot.thumbnail
            known = picture.cells(each.box for each in tracks.at(shot.time))
            known |= picture.seen_in(first.thumbnail, [each.box for each in before])
            known |= picture.seen_in(last.thumbnail, [each.box for each in after])
            if ndimage.binary_erosion(~known, _PATCH).any():
                return False
        return True
