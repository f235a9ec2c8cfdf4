"""Searches a video, tracks what is found, and writes each frame with its edit."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from modelyard.anonymizer.destination import MediaFile
from modelyard.anonymizer.detect.finder import Finder
from modelyard.anonymizer.given.detections import GivenDetections
from modelyard.anonymizer.media.video_writer import VideoWriter
from modelyard.anonymizer.video.config import VideoConfig
from modelyard.anonymizer.video.tracks import follow
from modelyard.console import advancing, log, progress
from modelyard.data.media.regions import Detection
from modelyard.data.media.video import VideoReader
from modelyard.errors import listing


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


Edit = Callable[[Frame], tuple[np.ndarray, np.ndarray] | None]
"""Gives a frame's new pixels and the mask of those that changed, or None to keep it."""


def rewrite(
    item: MediaFile, output: Path, config: VideoConfig, source: Finder | GivenDetections, edit: Edit
) -> None:
    # The search decodes ahead on its own, so that only detections wait in memory, not frames.
    with (
        closing(VideoReader(item.source)) as scout,
        closing(VideoReader(item.source)) as reader,
        VideoWriter(output, reader, config.sound) as writer,
        progress(item.name, reader.length, "frames") as advance,
    ):
        # Detection takes the time, and runs ahead of the frames that are written.
        tracked = follow(advancing(_sightings(item, scout, source), advance), config.bridge)
        frames = zip(reader.frames(writer.pass_on), tracked, strict=True)
        for number, (frame, people) in enumerate(frames):
            size, pixels = reader.shown_size(frame), partial(reader.pixels, frame)
            writer.write(frame, edit(Frame(number, frame.time, frame.time, size, people, pixels)))
    if changes := writer.changes():
        log.warning(f"{item.name}: besides the covers, the output differs:{listing(changes, None)}")


def _sightings(
    item: MediaFile, reader: VideoReader, source: Finder | GivenDetections
) -> Iterator[tuple[float, list[Detection]]]:
    if isinstance(source, Finder):
        for frame in reader.frames():
            yield frame.time, source([reader.pixels(frame)], video=True).found
        return
    listed, count = source.names.video(item), 0
    for frame in reader.frames():
        entries, size = listed.frames.get(count, []), reader.shown_size(frame)
        yield frame.time, source.detections(entries, size, reader.turn)
        count += 1
    listed.check(item, count)
