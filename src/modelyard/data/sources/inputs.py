"""What `predict` is given: files, folders, JSONL files of records, and images in memory."""

import io
import json
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from modelyard.data.media.arrays import from_array
from modelyard.data.media.images import find_images
from modelyard.data.sources.files import read_file
from modelyard.errors import InputError, SampleError
from modelyard.text import read_text

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")
_STORED_AS = {"HSV": "RGB", "RGBX": "RGB", "RGBa": "RGBA", "PA": "RGBA", "La": "LA", "I;16N": "I"}

_BYTES = bytes | bytearray | memoryview

_reading = threading.Lock()  # Threads may be given the same opened image.


def expand(inputs: Iterable[Any], field: str, lists: bool = True) -> Iterator[Any]:
    """One item for each image: a Path, or whatever else the caller passed.

    A record's `field` is a path, relative to its JSONL file. Without `lists`, that is an item.
    """
    for item in inputs:
        if hasattr(item, "columns") and hasattr(item, "iloc"):
            raise InputError(f"Give one column of the DataFrame, as in frame[{field!r}].")
        if isinstance(item, Mapping) and field in item:  # a row of a data set
            yield from expand([item[field]], field, lists)
        elif _is_batch(item):
            yield from expand(item, field, lists)
        elif not isinstance(item, str | os.PathLike):
            yield item
        elif (path := Path(item)).is_dir():
            if not (images := find_images(path)):
                raise InputError(f"{path} holds no images")
            yield from images
        elif lists and path.suffix.lower() == ".jsonl" and path.is_file():
            yield from (image for image, _ in records(path, field))
        else:
            yield path


def is_pixels(item: Any) -> bool:
    """Whether it is an image in memory or in an open file, rather than a path or a collection."""
    if isinstance(item, Mapping):
        return "bytes" in item  # as a Hugging Face data set stores one
    is_array = hasattr(item, "__array__") and getattr(item, "ndim", 0) > 1
    return is_array or isinstance(item, _BYTES | Image.Image) or hasattr(item, "read")


def _is_batch(item: Any) -> bool:
    if shape := tuple(getattr(item, "shape", ())) if is_pixels(item) else ():
        return len(shape) > 3 or (len(shape) == 3 and min(shape[0], shape[2]) > 4)
    is_one = isinstance(item, str | os.PathLike | Mapping) or is_pixels(item)
    return isinstance(item, Iterable) and not is_one and getattr(item, "ndim", 1) > 0


def json_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """The objects of a JSONL file, each with its line number."""
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{path} holds no records")
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            try:
                yield number, {**json.loads(line)}
            except (ValueError, TypeError, RecursionError) as error:
                raise InputError(f"{path}:{number}: expected one JSON object a line") from error


def records(file: Path, field: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Each record of a JSONL file, after the file that its `field` names."""
    for number, record in json_lines(file):
        if not isinstance(name := record.get(field), str):
            example = json.dumps({field: "photo.jpg"})
            raise InputError(f"{file}:{number}: expected a record like {example}")
        yield file.parent / name, record


def name_of(item: Any) -> str:
    if isinstance(item, io.IOBase) and isinstance(name := getattr(item, "name", None), str):
        return name
    return str(item) if isinstance(item, Path) else f"<{type(item).__name__}>"


def _unread_jpeg(image: Image.Image) -> bytes | None:
    """The file of a JPEG that is opened and still unread, and so cannot have been edited."""
    with _reading, suppress(OSError, ValueError):
        if (
            isinstance(image, JpegImageFile)
            and image.fp
            and not (image.decoderconfig or image.tell())
        ):
            image.fp.seek(0)
            return image.fp.read()
    return None


def _content(file: Any) -> bytes:
    """All of an open file, which is left where it stood, so that it can be given again."""
    try:
        with _reading:
            place = file.tell() if getattr(file, "seekable", bool)() else None
            if place:
                file.seek(0)
            data = file.read()
            if place is not None:
                file.seek(place)
    except (OSError, ValueError) as error:
        raise SampleError(f"{name_of(file)}: cannot be read as bytes ({error})") from error
    if not isinstance(data, bytes):
        raise SampleError(f"{name_of(file)}: open the file in binary mode")
    return data


def encoded(item: Any, deep: bool = False) -> bytes:
    """An image in any form, as the bytes of a file. `deep` is as in `from_array`."""
    if isinstance(item, Mapping) and "bytes" in item:
        item = item["bytes"] or Path(item.get("path") or "")
    if isinstance(item, _BYTES):
        return bytes(item)
    if hasattr(item, "read"):
        return _content(item)
    if is_pixels(item) and not isinstance(item, Image.Image):
        item = from_array(item, name_of(item), deep)
    if isinstance(item, Image.Image):
        if (file := _unread_jpeg(item)) is not None:
            return file
        with _reading, suppress(OSError, ValueError):  # Saving it fails in the same way.
            item.load()
        # Through a lossless file, so that orientation and colour take the one path of all images.
        buffer = io.BytesIO()
        kind = "PNG" if item.mode in _PNG_MODES else "TIFF"
        try:
            item = item.convert(_STORED_AS[item.mode]) if item.mode in _STORED_AS else item
            item.save(buffer, kind, exif=item.getexif(), compress_level=0)
        except (OSError, ValueError) as error:  # Pillow reads an opened file only now.
            raise SampleError(f"{name_of(item)}: unusable image ({error})") from error
        return buffer.getvalue()
    if not isinstance(item, Path):
        raise SampleError(
            f"{name_of(item)}: give a path, bytes, a file, a Pillow image, an array or a tensor"
        )
    return read_file(item)
