"""What `predict` is given: files, folders of images, and JSONL files of records."""

import io
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from modelyard.data.images import find_images
from modelyard.errors import InputError, SampleError


def expand(inputs: Iterable[Any], field: str) -> Iterator[Any]:
    """One item for each image: a Path, or whatever else the caller passed.

    A record's `field` is a path, relative to its JSONL file.
    """
    for item in inputs:
        if isinstance(item, list | tuple):
            yield from expand(item, field)
        elif not isinstance(item, str | os.PathLike):
            yield item
        elif (path := Path(item)).is_dir():
            if not (images := find_images(path)):
                raise InputError(f"{path} holds no images")
            yield from images
        elif path.suffix.lower() == ".jsonl" and path.is_file():
            yield from _records(path, field)
        else:
            yield path


def _records(path: Path, field: str) -> Iterator[Path]:
    data = path.read_bytes()
    text = data.decode(json.detect_encoding(data), errors="surrogateescape")
    if not text.strip():
        raise InputError(f"{path} holds no records")
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            try:
                yield path.parent / json.loads(line)[field]
            except (ValueError, KeyError, TypeError, RecursionError) as error:
                example = json.dumps({field: "photo.jpg"})
                raise InputError(f"{path}:{number}: expected a record like {example}") from error


def name_of(item: Any) -> str:
    return str(item) if isinstance(item, Path) else f"<{type(item).__name__}>"


def encoded(item: Any) -> bytes:
    if isinstance(item, bytes):
        return item
    if isinstance(item, Image.Image):
        # Through a lossless file, so that orientation and colour take the one path of all images.
        buffer = io.BytesIO()
        kind = "TIFF" if item.mode in ("CMYK", "F", "I", "LAB", "YCbCr") else "PNG"
        item.save(buffer, kind, exif=item.getexif(), compress_level=0)
        return buffer.getvalue()
    if not isinstance(item, Path):
        raise SampleError(f"{name_of(item)}: give a path, bytes or a Pillow image")
    try:
        return item.read_bytes()
    except OSError as error:
        raise SampleError(f"{item}: {error.strerror}") from error
