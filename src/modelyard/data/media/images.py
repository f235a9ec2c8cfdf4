"""The one way to read an image: as a viewer shows it."""

import functools
import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import PIL
from PIL import ExifTags, Image, ImageCms

from modelyard.console import log
from modelyard.data.media.depth import Window, deep_values, value_range, windowed
from modelyard.data.media.resize import resize
from modelyard.data.storage.walk import walk
from modelyard.errors import SampleError, import_extra, listing

MAX_PIXELS = 256_000_000

DECODER = f"2 pillow-{PIL.__version__}"
"""For cache keys. Raise the number when a change here alters any pixel."""

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".gif"}
    | {".tif", ".tiff", ".bmp", ".heic", ".heif", ".hif"}
)

_MAX_SIDE = 65_535  # JPEG's own. Resizing takes memory for each row, however narrow it is.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "AVIF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_limit_lock = threading.Lock()
_host_limits: list[int | None] = []


@contextmanager
def large_images() -> Iterator[None]:
    """Pillow's limit is global, and below what phones take. It is raised only inside this block."""
    with _limit_lock:
        _host_limits.append(limit := Image.MAX_IMAGE_PIXELS)
        Image.MAX_IMAGE_PIXELS = limit and max(limit, MAX_PIXELS)
    try:
        yield
    finally:
        with _limit_lock:  # The last thread to leave restores what the first one found.
            Image.MAX_IMAGE_PIXELS = _host_limits.pop()


@large_images()
def decode(
    data: bytes,
    name: object,
    side: int | None = None,
    draft: bool = True,
    window: Window | None = None,
) -> np.ndarray:
    """Upright sRGB pixels, uint8 HxWx3, with the short side reduced to `side` if it is longer.

    With `draft`, a large JPEG is decoded at a fraction of its size. That is faster, but the result
    differs a little from that of the same image in any other form, such as a Pillow image.
    `window` is for 16-bit and float images, and leaves others as they are.
    """
    with _opened(data, name, MAX_PIXELS) as image:
        if window and (values := deep_values(image, data)) is not None:
            shown, turn = windowed(values, window), _orientation(image)
            return _render(shown if turn is None else shown.transpose(turn), side, draft)
        return _render(image, side, draft)


@large_images()
def check_header(data: bytes, name: object, max_pixels: int) -> None:
    """Refuse what is no image, or is too large, without decoding it."""
    with _opened(data, name, min(max_pixels, MAX_PIXELS)) as image:
        side = max(image.size)
    if side > _MAX_SIDE:
        raise SampleError(f"{name}: a side is over the limit of {_MAX_SIDE:,} pixels")


@contextmanager
def _opened(data: bytes, name: object, max_pixels: int) -> Iterator[Image.Image]:
    """Any failure to read it, inside the block too, becomes a SampleError."""
    if not data:
        raise SampleError(f"{name}: the file is empty")
    formats = _formats(data, name)
    try:
        with Image.open(io.BytesIO(data), formats=formats) as image:
            if image.width * image.height > max_pixels:
                raise Image.DecompressionBombError
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise SampleError(f"{name}: over the limit of {max_pixels:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise SampleError(
            f"{name}: not a JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP or GIF image"
        ) from error
    except MemoryError:
        raise
    except Exception as error:  # Decoders raise nearly every type on damaged data.
        raise SampleError(f"{name}: damaged image ({str(error).strip()})") from error


@large_images()
def upright_shape(data: bytes, name: object) -> tuple[int, int]:
    """The height and width that `decode` gives without `side`, for an image that it can read."""
    with Image.open(io.BytesIO(data), formats=_formats(data, name)) as image:
        if image.format not in ("JPEG", "MPO"):  # Other formats may turn as they load.
            image.load()
        swapped = _orientation(image) in [_UPRIGHT[tag] for tag in (5, 6, 7, 8)]
        return image.size if swapped else (image.height, image.width)


@large_images()
def stored_range(data: bytes) -> tuple[Window, float] | None:
    """Where a 16-bit or float image's values lie, and which is usually white. None for others."""
    with suppress(Exception), Image.open(io.BytesIO(data), formats=("PNG", "TIFF")) as image:
        if image.width * image.height <= MAX_PIXELS:
            values = deep_values(image, data)
            if values is not None and (found := value_range(values)):
                return found, 1 if image.mode == "F" else 65535
    return None


def is_image(path: str) -> bool:
    """Whether a file is meant as an image: by its suffix, or else by its first bytes."""
    if path[path.rfind(".") :].lower() in SUFFIXES:
        return True
    try:
        if not Path(path).is_file():
            return False
        with Path(path).open("rb") as file:
            start = file.read(12)
    except OSError:
        return False
    # Not TIFF's signature, which camera raw files share.
    return start.startswith((b"\xff\xd8\xff", b"\x89PNG", b"GIF8")) or start[8:] == b"WEBP"


def find_images(folder: Path) -> list[Path]:
    """The images at any depth, sorted. Hidden files are ignored and other files reported."""
    images: list[Path] = []
    others: list[Path] = []
    for name in walk(folder):
        (images if is_image(f"{folder}/{name}") else others).append(folder / name)
    if others:
        log.warning(f"Left out files that are not images:{listing([str(p) for p in others])}")
    return sorted(images)


def _formats(data: bytes, name: object) -> tuple[str, ...]:
    if data[4:8] != b"ftyp" or data[8:12] not in _HEIF_BRANDS or b"avif" in data[12:40]:
        return _FORMATS
    heif = import_extra("pillow_heif", "heic", f"Reading {name}")
    if "HEIF" not in Image.OPEN:
        heif.register_heif_opener()
    return ("HEIF",)


def _render(image: Image.Image, side: int | None, draft: bool) -> np.ndarray:
    size, box = image.size, None
    if side is not None and side < min(size):
        scale = side / min(size)
        size = (round(image.width * scale), round(image.height * scale))
        if draft and (drafted := image.draft(None, size)):
            box = drafted[1]
    image.load()  # Before reading the orientation, which some formats apply as they load.
    turn, profile = _orientation(image), image.info.get("icc_profile")
    image = _flatten(image)
    transform = _to_srgb(profile, image.mode) if isinstance(profile, bytes) else None
    if image.size != size and image.mode == "RGB" and image.width < 3 * size[0]:
        pixels = resize(np.array(image), size[1], size[0])
        if transform is None and turn is None:
            return np.ascontiguousarray(pixels)
        image = Image.fromarray(pixels)
    elif image.size != size:  # Pillow shrinks a huge image without a second copy of it.
        image = image.resize(size, Image.Resampling.BICUBIC, box, reducing_gap=3)
    if transform:
        image = transform.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    return np.array(image if turn is None else image.transpose(turn))


def _orientation(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show an image whose metadata is damaged.
        return None


def _flatten(image: Image.Image) -> Image.Image:
    """Opaque 8-bit L, RGB or CMYK, still in the file's own colour space."""
    if image.mode.startswith(("I", "F")):
        return _eight_bit(image)
    if image.has_transparency_data:
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        layer = image.convert(mode + "A")
        image = Image.new(mode, image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")


def _eight_bit(image: Image.Image) -> Image.Image:
    """White is 65535, or 1.0 for floats. Values outside the range widen it instead of clipping."""
    values = np.nan_to_num(np.array(image, np.float32), copy=False, posinf=0, neginf=0)
    black = min(values.min(), 0)
    white = max(values.max(), 1 if image.mode == "F" else 65535)
    if "transparency" in image.info:
        values[values == image.info["transparency"]] = white
    return Image.fromarray(np.rint((values - black) * (255 / (white - black))).astype(np.uint8))


@functools.lru_cache(maxsize=128)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is unusable, which viewers ignore, or that is sRGB in effect."""
    try:
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    # sRGB profiles come under many names, so try it on a grid of colours.
    grid = (np.indices((6, 6, 6)).reshape(3, 1, -1).T * 51).astype(np.uint8)
    probe = Image.fromarray(grid).convert(mode)
    change = np.array(transform.apply(probe), int) - np.array(probe.convert("RGB"))
    return transform if np.abs(change).max() > 2 else None
