"""Loads a record's media within the limits, and caches their sizes."""

import functools
import json
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from PIL import Image

from modelyard.data.cache import shared_cache
from modelyard.data.fingerprint import file_digest
from modelyard.data.ledger import original, remembered
from modelyard.data.media import audio
from modelyard.data.media.images import DECODER, decode
from modelyard.data.sources.files import read_file
from modelyard.errors import SampleError
from modelyard.tasks.vlm.records.config import MediaConfig
from modelyard.tasks.vlm.records.record import Media, Record, Video
from modelyard.tasks.vlm.records.video import choose, read_frames, spread, survey

VERSION = f"2 {DECODER}"
"""For cache keys. Raise the number when a change here alters any pixel."""


class VideoShape(NamedTuple):
    """The size and the times of the frames that are chosen from a video."""

    width: int
    height: int
    times: tuple[float, ...]
    """Seconds from the video's first frame to each chosen one."""


def fit(width: int, height: int, most: int, least: int) -> tuple[int, int]:
    """Scale down to an area of `most`, then up to `least`, rounding the sides down."""

    def scaled(area: int) -> tuple[int, int]:
        return math.isqrt(area * width // height) or 1, math.isqrt(area * height // width) or 1

    if width * height > most:
        width, height = scaled(most)
    return scaled(least) if width * height < least else (width, height)


def identity(media: Video) -> str:
    """A hash of the content, which copies share."""
    if isinstance(media, tuple):
        return xxhash.xxh3_128_hexdigest(" ".join(map(identity, media)).encode())
    if media.data is not None:
        return xxhash.xxh3_128_hexdigest(media.data)
    return original(media.path, functools.partial(_digest_now, media.path))


def _digest_now(path: str) -> str:
    try:
        return file_digest(path)
    except OSError as error:
        raise SampleError(f"{path}: {error.strerror}") from error


def _pixels(image: Media) -> np.ndarray:
    return decode(read_file(image.path) if image.data is None else image.data, image.path)


def _measured(kind: object, media: Media, measure: Callable[[], Sequence[Any]]) -> list[Any]:
    """What `measure` finds by decoding the file, once for each content."""
    name = f"{kind} {identity(media)}"

    def cached() -> list[Any]:
        key, cache = f"media facts {VERSION} {name}", shared_cache()
        if entry := cache.get(key):
            return json.loads(entry)
        facts = list(measure())
        cache.put(key, json.dumps(facts).encode())
        return facts

    return remembered(name, cached)


def _facts(media: Media, is_video: bool = False) -> tuple[int, int, list[float]]:
    """The upright width and height, and the frames' times."""
    width, height, times = _measured(
        is_video, media, lambda: survey(media) if is_video else (*_pixels(media).shape[1::-1], [])
    )
    return width, height, times


def seconds(clip: Media) -> Fraction:
    path = Path(clip.path)
    ratio = _measured("audio", clip, lambda: audio.duration(path, clip.data).as_integer_ratio())
    return Fraction(*ratio)


def load_audio(clip: Media, rate: int) -> np.ndarray:
    return audio.decode(Path(clip.path), clip.data, rate)


def verify(record: Record) -> list[str]:
    """The identities of a record's media. Raises SampleError if one cannot be decoded."""
    frames = [frame for video in record.videos if isinstance(video, tuple) for frame in video]
    try:
        for image in (*record.images, *frames):
            _facts(image)
        for video in record.videos:
            if isinstance(video, Media):
                _facts(video, is_video=True)
        for clip in record.audios:
            seconds(clip)
        return [identity(each) for sources in record.media().values() for each in sources]
    except SampleError as error:
        raise SampleError(f"{record.label}: unreadable media: {error}") from error


def resized(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if pixels.shape[1::-1] == size:
        return pixels
    return np.array(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))


def image_size(image: Media, limits: MediaConfig) -> tuple[int, int]:
    """The width and height of what `load_image` gives."""
    width, height, _ = _facts(image)
    return fit(width, height, limits.image_max_pixels, limits.image_min_pixels)


def load_image(image: Media, limits: MediaConfig) -> np.ndarray:
    """Upright sRGB pixels, uint8 HxWx3."""
    pixels = _pixels(image)
    height, width = pixels.shape[:2]
    return resized(pixels, fit(width, height, limits.image_max_pixels, limits.image_min_pixels))


def _plan(video: Video, limits: MediaConfig) -> tuple[VideoShape, list[int]]:
    if isinstance(video, tuple):
        width, height, _ = _facts(video[0])
        times = [number / limits.video_fps for number in range(len(video))]
        numbers = spread(len(video), limits.video_max_frames)
    else:
        width, height, times = _facts(video, is_video=True)
        numbers = choose(times, limits.video_fps, limits.video_max_frames)
    width, height = fit(width, height, limits.video_max_pixels, limits.video_min_pixels)
    return VideoShape(width, height, tuple(times[number] for number in numbers)), numbers


def video_shape(video: Video, limits: MediaConfig) -> VideoShape:
    """The size and times of the frames that `load_video` gives."""
    return _plan(video, limits)[0]


def load_video(video: Video, limits: MediaConfig) -> np.ndarray:
    """The chosen frames, upright and all of the first one's size, uint8 TxHxWx3."""
    shape, numbers = _plan(video, limits)
    size = (shape.width, shape.height)
    if isinstance(video, tuple):
        return np.stack([resized(_pixels(video[number]), size) for number in numbers])
    key, cache = f"video frames {VERSION} {identity(video)} {size} {numbers}", shared_cache()
    if entry := cache.get(key):
        return np.frombuffer(entry, np.uint8).reshape(-1, shape.height, shape.width, 3)
    frames = np.ascontiguousarray([resized(f, size) for f in read_frames(video, numbers)])
    cache.put(key, frames)
    return frames
