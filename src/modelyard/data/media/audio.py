"""Reading a sound file as one channel of samples."""

import io
import itertools
import math
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from modelyard.errors import SampleError, import_extra

SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac"),
    *(".aif", ".aiff", ".au", ".caf", ".amr", ".wma", ".mka", ".sph"),
)
# Playlists are not among these: they would open other files and addresses.
_FORMATS = "wav,w64,flac,mp3,ogg,mp4,aac,aiff,au,caf,amr,asf,matroska,nistsphere,avi,mpegts"
_SIGNATURE = re.compile(rb"RIFF....WAVE|fLaC|OggS|ID3|\xff[\xe0-\xfe]|....ftypM4A", re.DOTALL)
_UNKNOWN_SIZE = 0x7F000000  # A program that writes to a pipe states a size of about 2 GB.
_PADDING = 0.25  # seconds that an encoder may add, and a decoder remove


def is_audio(data: bytes) -> bool:
    """Whether it starts as the usual sound files do."""
    return bool(_SIGNATURE.match(data))


def as_wav(samples: np.ndarray, rate: int) -> bytes:
    """One channel of samples between -1 and 1, as a file that keeps them in fp32."""
    data = samples.astype("<f4").tobytes()
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, 1, rate, 4 * rate, 4, 32)
    body = b"WAVE" + form + struct.pack("<4sI", b"data", len(data)) + data
    return struct.pack("<4sI", b"RIFF", len(body)) + body


def duration(path: Path, data: bytes | None = None) -> Fraction:
    """In seconds. It decodes the whole file, and keeps none of it."""
    return sum((Fraction(len(part), rate) for part, rate in _parts(path, data)), Fraction(0))


def decode(path: Path, data: bytes | None, rate: int) -> np.ndarray:
    """The mean of the channels at `rate`, in fp32. The length is `duration` times it, rounded up.

    With `data`, the path only names the clip in messages.
    """
    stretches, seconds = [], Fraction(0)
    for own, parts in itertools.groupby(_parts(path, data), lambda part: part[1]):
        samples = np.concatenate([part for part, _ in parts])
        stretches.append(samples if own == rate else _resampled(samples, own, rate))
        seconds += Fraction(len(samples), own)
    length = math.ceil(seconds * rate)
    samples = np.concatenate(stretches)[:length]
    return np.pad(samples, (0, length - len(samples)))


def _av() -> Any:
    return import_extra("av", "vlm", "Reading audio")


def _resampled(samples: np.ndarray, rate: int, target: int) -> np.ndarray:
    frame = _av().AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = rate
    resampler = _av().AudioResampler(rate=target)
    frames = [*resampler.resample(frame), *resampler.resample(None)]
    return np.concatenate([samples[:0], *(each.to_ndarray()[0] for each in frames)])


def _parts(path: Path, data: bytes | None) -> Iterator[tuple[np.ndarray, int]]:
    """The samples of each frame of the main sound track, with their rate."""
    av = _av()
    try:
        with path.open("rb") if data is None else io.BytesIO(data) as file:
            if not (size := file.seek(0, io.SEEK_END)):
                raise SampleError(f"{path}: the file is empty")
            if size < _stated_size(file, size):
                raise SampleError(f"{path}: cut short")
            file.seek(0)
            options = {"format_whitelist": _FORMATS}
            with av.open(file, "r", container_options=options, metadata_errors="ignore") as opened:
                yield from _decoded(opened, path)
    except (av.FFmpegError, OSError) as error:
        raise SampleError(f"{path}: unreadable audio ({error.strerror})") from error


def _stated_size(file: BinaryIO, size: int) -> int:
    """The bytes that a WAV, AIFF or Ogg file should have at least. FFmpeg reads what is there."""
    file.seek(0)
    name, count = file.read(4), file.read(4)
    if name in (b"RIFF", b"FORM"):  # Programs differ in whether they count these 8 bytes.
        stated = int.from_bytes(count, "little" if name == b"RIFF" else "big")
        return stated if stated < _UNKNOWN_SIZE else 0
    if name != b"OggS":
        return 0
    file.seek(max(0, size - 2**16))
    _, _, page = file.read().rpartition(b"OggS\0")
    segments = page[21] if len(page) > 21 else 0
    return size - len(page) + 22 + segments + sum(page[22 : 22 + segments])


def _frames(container: Any, stream: Any) -> Iterator[Any]:
    """Players skip what is no sound in an MP3, such as a tag between two files that were joined."""
    junk = [_av().InvalidDataError] if container.format.name == "mp3" else []
    for packet in container.demux(stream):
        with suppress(*junk):
            yield from packet.decode()


def _decoded(container: Any, path: Path) -> Iterator[tuple[np.ndarray, int]]:
    stream, seconds = container.streams.best("audio"), 0.0
    if stream is None or stream.codec_context is None:
        raise SampleError(f"{path}: holds no sound that can be decoded")
    for _, frames in itertools.groupby(_frames(container, stream), _form):
        to_float = _av().AudioResampler(format="flt")
        for frame in (each for given in frames for each in to_float.resample(given)):
            samples = frame.to_ndarray().reshape(frame.samples, -1).mean(1)
            if not np.isfinite(samples).all():
                raise SampleError(f"{path}: some of its samples are not numbers")
            seconds += len(samples) / frame.sample_rate
            yield samples, frame.sample_rate
    if not seconds:
        raise SampleError(f"{path}: holds no sound")
    # Only some formats state their length. An MP3 does so in a header that also sets its start.
    name = container.format.name
    stated = name == "flac" or "mp4" in name or (name == "mp3" and stream.start_time)
    promised = (stream.duration or 0) * stream.time_base if stated else 0
    if "matroska" in name and len(container.streams) == 1:
        promised = (container.duration or 0) / _av().time_base
    if promised > seconds + _PADDING:
        raise SampleError(f"{path}: cut short")


def _form(frame: Any) -> tuple[str, str, int]:
    """It changes midway in files that were joined."""
    return frame.format.name, frame.layout.name, frame.sample_rate
