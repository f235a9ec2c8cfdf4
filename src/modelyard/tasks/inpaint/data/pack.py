"""Cuts people out of photos, into shards of FDH's format."""

import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydantic import AliasChoices, AliasPath, BaseModel, Field, FiniteFloat, ValidationError

from modelyard.console import log
from modelyard.data.config import LABELS
from modelyard.data.media.crops import crop_window
from modelyard.data.media.images import decode
from modelyard.data.media.regions import Detection, from_mask, reframe, region, stretch
from modelyard.data.sources import coco
from modelyard.data.sources.files import read_file
from modelyard.data.sources.locate import locate, not_found, unwrap
from modelyard.data.sources.paired import has_pairs, paired_files
from modelyard.data.sources.tar.writer import tar_member, write_shards
from modelyard.data.splits import find_splits, split_in
from modelyard.data.storage.new_folder import new_folder, require_empty
from modelyard.data.validate import check_each, report_bad
from modelyard.errors import InputError, ModelyardError, SampleError
from modelyard.tasks.inpaint.data import members
from modelyard.tasks.inpaint.data.sources import MaskedCrops, hole_around
from modelyard.text import load_json

_MIN_SCALE = 32  # in pixels: the square root of the area of a person's box


@dataclass(frozen=True)
class _Person:
    """One annotated person, or a crowd, in a photo."""

    detection: Detection | None
    keypoints: np.ndarray | None = None
    """17x3, in the photo's pixels."""
    crowd: bool = False


class _Pose(BaseModel):
    """The fields of a COCO annotation that the shared reader leaves out."""

    keypoints: list[FiniteFloat] | None = None
    iscrowd: bool | None = None
    rotation: Any = Field(
        None, validation_alias=AliasChoices(AliasPath("attributes", "rotation"), "rotation")
    )
    bbox_mode: Any = None

    @property
    def is_plain_box(self) -> bool:
        """Whether the bbox is COCO's: upright, and a corner with a size."""
        turned = isinstance(self.rotation, int | float) and self.rotation % 360 != 0
        return not turned and self.bbox_mode in (None, 1, "XYWH_ABS", "BoxMode.XYWH_ABS")


class _Poses(BaseModel):
    """The keypoints and crowd flags of a COCO file."""

    annotations: list[_Pose]


_Photo = Callable[[], tuple[str, np.ndarray, list[_Person]]]
"""Reads a photo: its name, its pixels and its people."""


def pack_crops(source: str, to: Path, size: tuple[int, int], shard_size: int) -> dict[str, int]:
    """Write a crop of `size` for each person as `to/SPLIT/out-N.tar`, and count them by split."""
    require_empty(to)
    if not (root := Path(locate(source))).exists():
        raise not_found(source, "folder or COCO file")
    layouts: set[str] = set()
    splits = _find_photos(unwrap(root) if root.is_dir() else root, layouts)
    found = ", ".join(f"{len(photos):,} {split}" for split, photos in splits.items())
    log.info(f"Read {source} as {' and '.join(sorted(layouts))}: {found} photos with people.")
    try:
        with new_folder(to) as scratch:
            counts = {}
            for split, photos in sorted(splits.items()):
                crops = enumerate(_samples(split, photos, size))
                samples = (_as_members(number, *each) for number, each in crops)
                shards = write_shards(scratch / split, "out", samples, shard_size)
                counts[split] = sum(shards.values())
            facts = {"format": 1, "size": size, "counts": counts}
            Path(scratch, "metadata.json").write_text(json.dumps(facts) + "\n")
    except OSError as error:
        raise ModelyardError(f"Cannot write the shards to {to}: {error.strerror}.") from error
    return counts


def _find_photos(
    source: Path, layouts: set[str], split: str | None = None
) -> dict[str, list[_Photo]]:
    """The photos of each split. The forms that they came in are added to `layouts`."""
    if has_pairs(source):
        masked = MaskedCrops(paired_files(source), source / "images")
        layouts.add(masked.layout)
        return {split or "train": [partial(_masked, masked, *e) for e in enumerate(masked.names())]}
    files = [source] if source.is_file() else _annotation_files(source)
    # Beside split folders, a file such as labels.json describes no photos.
    if source.is_dir() and not any(split_in(each.stem) == "train" for each in files):
        places = find_splits(source, beside=["annotations"], need_train=True)
        if places["train"] != source:
            if test := places.pop("test", None):
                log.info(f"{test} is not used, since a generator has no test split.")
            return {n: _find_photos(unwrap(place), layouts, n)[n] for n, place in places.items()}
    if not files:
        raise InputError(
            f"{source} has no folders images and masks, and no COCO JSON. Check the path."
        )
    splits: dict[str, list[_Photo]] = defaultdict(list)
    named = {file: split or _split_of(file) for file in files}
    for file, name in named.items():
        splits[name] += _annotated(file)
    layouts.add(f"COCO JSON ({', '.join(f'{f.name} for {name}' for f, name in named.items())})")
    return splits


def _split_of(file: Path) -> str:
    """A name that is no one split's, such as test-dev, is still not trained on."""
    held = re.search(r"(?<![a-z])(val|test)", file.stem.lower())
    return split_in(file.stem) or (held[1] if held else "train")


def _annotation_files(folder: Path) -> list[Path]:
    """COCO has several annotation files for the same photos. Those with keypoints are preferred."""
    for place in (folder / "annotations", folder):
        for pattern in ("person_keypoints*.json", "instances*.json", "*.json"):
            if found := sorted(place.glob(pattern)):
                return found
    return []


def _masked(photos: MaskedCrops, index: int, name: str) -> tuple[str, np.ndarray, list[_Person]]:
    image, mask = photos.person(index)
    return name, image, [_Person(from_mask("bodies", mask, 1))]


def _annotated(path: Path) -> list[_Photo]:
    file = coco.read(path)
    try:
        poses = _Poses.model_validate(load_json(path)).annotations
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(f"{path}: {place} must be a number. Repair the file.") from error
    kinds = {each.id for each in file.categories if each.name.lower() in LABELS["bodies"]}
    people = defaultdict(list)
    for index, (each, pose) in enumerate(zip(file.annotations, poses, strict=True)):
        if each.category_id not in kinds:
            continue
        if not pose.is_plain_box:
            if not each.segmentation:
                raise InputError(
                    f"{path}: annotations.{index} is a turned box, or has a bbox_mode other than "
                    "COCO's, so its crop would miss the person. Export outlines or upright boxes."
                )
            each.bbox = None
        people[each.image_id].append((each, pose))
    images = [image for image in file.images if image.id in people]
    if not images:
        raise InputError(f"{path} annotates nobody. Name the people's category 'person'.")
    subset, above = path.stem.rpartition("_")[2], path.absolute().parent.parent
    roots = [root / part for root in (path.parent, above) for part in (".", "images")]
    roots = [root / subset for root in roots] + roots
    found = (root for root in roots for image in images[:20] if (root / image.file_name).is_file())
    if (root := next(found, None)) is None:
        raise InputError(
            f"{path} lists {images[0].file_name}, which is not beside it or in {above / subset}. "
            "Move the photos there."
        )
    posed = any(pose.keypoints for pose in poses)
    return [partial(_photo, root, image, people[image.id], posed) for image in images]


def _photo(
    root: Path,
    entry: coco.CocoImage,
    annotations: Sequence[tuple[coco.Annotation, _Pose]],
    posed: bool,
) -> tuple[str, np.ndarray, list[_Person]]:
    path = root / entry.file_name
    image = decode(read_file(path), path)
    height, width = image.shape[:2]
    if (entry.height or height, entry.width or width) != (height, width):
        raise SampleError(f"{path} is {height}x{width} when upright, unlike its annotations")
    people = []
    for each, pose in annotations:
        if len(pose.keypoints or ()) not in (0, 51):
            raise SampleError(f"{path}: a person does not have COCO's 17 keypoints of 3 numbers")
        points = np.reshape(pose.keypoints or [0.0] * 51, (17, 3)) if posed else None
        try:
            detection = coco.detection("bodies", each, width, height)
        except ValueError as error:
            raise SampleError(f"{path}: {error}") from error
        people.append(_Person(detection, points, bool(pose.iscrowd)))
    return entry.file_name, image, people


def _samples(
    split: str, photos: Sequence[_Photo], size: tuple[int, int]
) -> Iterator[tuple[str, members.Crop]]:
    bad, left_out, count = [], Counter[str](), 0
    for photo in check_each(photos, len(photos), lambda read: read(), f"cutting {split}", ahead=8):
        if isinstance(photo, SampleError):
            bad.append(str(photo))
            continue
        name, image, people = photo
        for person in people:
            if person.crowd:
                left_out["crowds"] += 1
            elif person.detection is None or person.detection.scale < _MIN_SCALE:
                left_out[f"people smaller than {_MIN_SCALE}x{_MIN_SCALE} pixels"] += 1
            else:
                count += 1
                yield name, cut(image, person.detection, person.keypoints, size)
    report_bad(bad, len(photos), f"{split} photos")
    reasons = " and ".join(f"{number:,} {reason}" for reason, number in left_out.items())
    if not count:
        raise InputError(f"The {split} photos give no crop. They show only {reasons}.")
    if reasons:
        log.warning(f"Left out of {split}: {reasons}.")


def cut(
    image: np.ndarray, person: Detection, keypoints: np.ndarray | None, size: tuple[int, int]
) -> members.Crop:
    """Crop a person in the same way as the anonymiser does."""
    height, width = image.shape[:2]
    body = region(person, 0, width, height)
    assert body is not None
    window = left, top, right, bottom = crop_window(body, size, width, height)
    pixels = Image.fromarray(reframe(image, (0, 0, width, height), window))
    inside = stretch(reframe(body.mask, body.window, window), size[1], size[0])
    crop = {"image": np.asarray(pixels.resize(size[::-1], Image.Resampling.BILINEAR))}
    crop |= {"mask": ~hole_around(inside), "maskrcnn_mask": ~inside}
    if keypoints is not None:
        points = (keypoints - (left, top, 0)) / (right - left, bottom - top, 1)
        crop["keypoints"] = members.keypoints(points, "keypoints")
    return crop


def _as_members(number: int, photo: str, crop: members.Crop) -> bytes:
    parts = []
    for key, array in crop.items():
        data = io.BytesIO()
        if key == "keypoints":
            np.save(data, array)
        else:
            pixels = array if key == "image" else array * np.uint8(255)
            Image.fromarray(pixels).save(data, "PNG", compress_level=3)
        origin = {"comment": photo} if key == "image" else None
        parts.append(tar_member(f"{number:09}.{members.SUFFIXES[key]}", data.getvalue(), origin))
    return b"".join(parts)
