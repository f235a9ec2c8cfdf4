"""Searches a video, tracks what is found, and writes each frame with its edit."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from modelyard.anonymizer.destination import MediaFile
from modelyard.anonymizer.detect.finder import Finder, Findings
from modelyard.anonymizer.given.detections import GivenDetections
from modelyard.anonymizer.given.names import Frames
from modelyard.anonymizer.media.span import SpanReader
from modelyard.anonymizer.media.video_writer import VideoWriter
from modelyard.anonymizer.video.covers import reach
from modelyard.anonymizer.video.pace import Pace
from modelyard.anonymizer.video.search import Search, Shot, shots
from modelyard.anonymizer.video_config import VideoConfig
from modelyard.console import log, progress
from modelyard.data.media.regions import Detection
from modelyard.data.media.video import VideoReader
from modelyard.errors import SampleError, listing


@dataclass(frozen=True)
class Frame:
    """One frame that is about to be written, and who is in it."""

    number: int
    """Its place in the input, from 0."""
    time: float
    """Seconds into the input."""
    output_time: float
    """Seconds into the output."""
    size: tuple[int, int]
    people: list[Detection]
    pixels: Callable[[], np.ndarray]
    """Decodes it, as it is shown."""
    weak: list[Detection]
    """What a search of this frame found just under the threshold."""


Edit = Callable[[Frame], tuple[np.ndarray, np.ndarray] | None]
"""Gives a frame's new pixels and the mask of those that changed, or None to keep it."""

Tracked = Generator[tuple[int, Findings], None, None]
"""The covers of each frame, with its number."""


def rewrite(
    item: MediaFile, output: Path, config: VideoConfig, source: Finder | GivenDetections, edit: Edit
) -> None:
    """Write the span of a video that `config` names."""
    # The search decodes ahead on its own, so that only detections wait in memory, not frames.
    with (
        closing(SpanReader(item.source, config.start, config.end)) as reader,
        VideoWriter(output, reader, config.sound) as writer,
        progress(item.name, reader.length, "frames") as advance,
    ):
        pace = Pace(reader.length, advance)
        if isinstance(source, Finder):
            tracked = _found(item, config, source, pace)
        else:
            tracked = _given(item, config, source, pace)
        with closing(tracked):
            for index, frame in enumerate(reader.frames(writer.pass_on)):
                number = reader.skipped + index
                found = next(each for other, each in tracked if other == number)
                times = reader.input_time(frame), reader.output_time(frame)
                size, pixels = reader.shown_size(frame), partial(reader.pixels, frame)
                with pace.writing():
                    shown = Frame(number, *times, size, found.found, pixels, found.weak)
                    writer.write(frame, edit(shown))
            for _ in tracked:  # Given detections are checked at their end.
                pass
    if changes := writer.changes():
        log.warning(f"{item.name}: besides the covers, the output differs:{listing(changes, None)}")


def _found(item: MediaFile, config: VideoConfig, finder: Finder, pace: Pace) -> Tracked:
    def search(subjects: list[str], shot: Shot) -> Findings:
        findings = finder([shot.pixels()], True, subjects)
        pace.show()
        return findings

    # Face detectors are quick, and often miss a face in one frame that they find in the next.
    dense = [each for each in finder.detectors if each == "faces" and config.every == "auto"]
    sparse = [each for each in finder.detectors if each not in dense]
    some, every = (partial(search, each) if each else None for each in (sparse, dense))
    with closing(SpanReader(item.source, config.start, config.end)) as scout:
        yield from Search(config, some, every, pace.searched)(_shots(scout))


def _given(item: MediaFile, config: VideoConfig, given: GivenDetections, pace: Pace) -> Tracked:
    listed, count = given.names.video(item), 0
    _check_span(item, config, listed)

    def look_up(shot: Shot) -> Findings:
        nonlocal count
        count, entries = shot.number + 1, listed.frames.get(shot.number, [])
        return Findings(given.detections(entries, shot.size, scout.turn), [])

    # Someone who is listed just outside the span may be bridged into it.
    start, end = max(config.start - reach(config), 0), config.end and config.end + reach(config)
    with closing(SpanReader(item.source, start, end)) as scout:
        yield from Search(config, None, look_up, pace.searched)(_shots(scout))
    if end and count <= max(listed.frames) + (listed.step or 0):
        with closing(VideoReader(item.source)) as whole:
            count = sum(1 for _ in whole.frames())
    listed.check(item, count)


def _check_span(item: MediaFile, config: VideoConfig, listed: Frames) -> None:
    """Frames that are not listed count as empty, which holds only where they were searched."""
    spans = [e.searched_seconds for each in listed.frames.values() for e in each]
    for start, end in filter(None, spans):
        if config.start < start or (end and (config.end or math.inf) > end):
            span = f"video.start={start}" + (f" and video.end={end}" if end else "")
            raise SampleError(
                f"{item.source}: the given detections are those of a part of it. Set {span}, or "
                "a span within that."
            )


def _shots(reader: SpanReader) -> Iterator[Shot]:
    return shots(
        (reader.skipped + index, reader.input_time(frame), partial(reader.pixels, frame))
        for index, frame in enumerate(reader.frames())
    )
