"""Reading video files through PyAV, and choosing their frames."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from modelyard.errors import SampleError, import_extra
from modelyard.tasks.vlm.records.record import Media

_TICK = 1e-3  # Matroska rounds times to this.


def spread(frames: int, count: int) -> list[int]:
    """At most `count` frame numbers, evenly from the first to the last."""
    count = min(frames, count)
    return [step * (frames - 1) // max(1, count - 1) for step in range(count)]


def choose(times: Sequence[float], fps: float, most: int) -> list[int]:
    """`fps` frames for each second that the video lasts, its last frame's turn included."""
    seconds = times[-1] * len(times) / max(1, len(times) - 1)
    return spread(len(times), min(most, max(1, math.floor((seconds + _TICK) * fps))))


@contextmanager
def _decoding(video: Media) -> Iterator[tuple[Any, Iterator[Any]]]:
    av = import_extra("av", "vlm", f"Reading {video.path}")
    source = f"file:{video.path}" if video.data is None else io.BytesIO(video.data)
    try:
        # A playlist that poses as a video must not make FFmpeg fetch what it lists.
        with av.open(
            source, options={"protocol_whitelist": "file"}, metadata_errors="ignore"
        ) as container:
            if (stream := container.streams.best("video")) is None:
                raise SampleError(f"{video.path}: it has no video stream")
            yield stream, container.decode(stream)
    except (av.FFmpegError, OSError) as error:
        raise SampleError(f"{video.path}: not a readable video ({error.strerror})") from error


def _upright(frame: Any) -> np.ndarray:
    return np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))


def survey(video: Media) -> tuple[int, int, list[float]]:
    """The upright width and height, and each frame's time from the first. Decodes all of it."""
    times: list[Any] = []
    with _decoding(video) as (stream, frames):
        for frame in frames:
            if not times:
                height, width = _upright(frame).shape[:2]
            times.append(frame.time)
        rate = float(stream.guessed_rate or 25)
    if not times:
        raise SampleError(f"{video.path}: the video has no frames")
    if None in times:  # A bare stream has a rate but no times.
        times = [number / rate for number in range(len(times))]
    times.sort()  # AVI stamps frames in the order of decoding.
    return width, height, [round(time - times[0], 6) for time in times]


def read_frames(video: Media, numbers: Sequence[int]) -> Iterator[np.ndarray]:
    """These frames, upright. The numbers must rise."""
    wanted = set(numbers)
    with _decoding(video) as (_, frames):
        for number, frame in enumerate(frames):
            if number in wanted:
                yield _upright(frame)
            if number == numbers[-1]:
                return
    raise SampleError(f"{video.path}: the video has become shorter")
