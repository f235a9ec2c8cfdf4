"""Where the page finds a picture. It links to files and holds no pixels, so it leaks none.

A format that browsers do not show is converted into the user's cache, outside the output folder.
"""

import io
import os
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from modelyard.data.cache import shared_cache
from modelyard.data.media.images import decode
from modelyard.data.media.video import CONTAINERS, VideoReader
from modelyard.data.sources.files import read_file
from modelyard.errors import InputError

_SHOWN_PHOTOS = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".avif")
_PLAYED_CONTAINERS = (".mp4", ".m4v", ".mov", ".webm")
_PLAYED_CODECS = ("h264", "vp8", "vp9", "av1")
_PLAYED_PIXELS = ("yuv420p", "yuvj420p")
_LATE_START = 0.05  # seconds; browsers disagree on the times of a video that starts later
_LONGEST = 1920  # pixels, of a converted video


def preview(path: Path, url: str) -> dict[str, Any] | None:
    """The `url` to show, which is the given one if that will do. None if there is none.

    For a video, `period` is the length of a frame. The first frame comes `start` seconds into the
    file, and at the player's time `lead`.
    """
    try:
        if path.suffix.lower() in CONTAINERS:
            return _video(path, url)
        is_shown = path.suffix.lower() in _SHOWN_PHOTOS
        return {"url": url if is_shown else _converted(path, lambda: _jpeg(path))}
    except (InputError, OSError):
        return None


def _converted(path: Path, convert: Callable[[], bytes | np.ndarray]) -> str:
    cache, status = shared_cache(), path.stat()
    key = f"preview {os.path.realpath(path)} {status.st_size} {status.st_mtime_ns}"
    if cache.bound and not cache.file(key):
        cache.put(key, convert())
    if not (file := cache.file(key)):
        raise OSError("the cache has no room")
    return file.as_uri()


def _jpeg(path: Path) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(decode(read_file(path), path)).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def _video(path: Path, url: str) -> dict[str, Any]:
    with closing(VideoReader(path)) as reader:
        stream = reader.stream
        lead = float((stream.start_time or 0) * stream.time_base)
        is_played = (
            path.suffix.lower() in _PLAYED_CONTAINERS
            and stream.codec_context.codec.canonical_name in _PLAYED_CODECS
            and stream.codec_context.pix_fmt in _PLAYED_PIXELS
            and lead < _LATE_START
        )
        start = lead - max(reader.container.start_time or 0, 0) / reader.av.time_base
        times = {"period": float(1 / reader.rate), "start": start}
        if is_played:
            return {"url": url, "lead": lead, **times}
        try:
            url = _converted(path, lambda: _h264(reader))
        except reader.av.FFmpegError as error:
            raise OSError(error) from error
        return {"url": url, "lead": 0, **times}


def _h264(reader: VideoReader) -> np.ndarray:
    """The bytes of a silent MP4 file, mapped from the disk since it may be long."""
    av, source = reader.av, reader.stream
    with tempfile.TemporaryFile() as file:
        with av.open(file, "w", "mp4") as container:
            options = {"preset": "ultrafast", "crf": "23", "g": "30"}
            stream = container.add_stream("libx264", reader.rate, options)
            stream.time_base = stream.codec_context.time_base = source.time_base
            for number, frame in enumerate(reader.frames()):
                pixels = np.ascontiguousarray(reader.pixels(frame))
                if not number:
                    zoom = min(1, _LONGEST / max(pixels.shape))
                    sides = (2 * max(1, round(side * zoom / 2)) for side in pixels.shape[:2])
                    stream.height, stream.width = sides
                copy = av.VideoFrame.from_ndarray(pixels, "rgb24")
                copy.pts, copy.time_base = frame.pts - (source.start_time or 0), source.time_base
                container.mux(stream.encode(copy))
            container.mux(stream.encode(None))
        file.flush()
        return np.memmap(file, np.uint8, "r")
