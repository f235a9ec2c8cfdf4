"""Builds texture, scene and union examples from cut-outs, masks and backgrounds.

Objects and partners are divided into blocks, and every pair within a block is made. So each target
shares its first input with some targets and its second with others, and retrieval needs both.
"""

import json
import math
import random
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from modelyard.console import progress
from modelyard.data.media.images import decode, find_images, large_images
from modelyard.data.media.masks import stored_values
from modelyard.data.sources.files import read_file
from modelyard.data.sources.locate import locate, not_found, unwrap
from modelyard.data.splits import find_splits
from modelyard.data.storage.new_folder import new_folder, require_empty
from modelyard.errors import InputError
from modelyard.runs.table import write_csv

SIDE = 256
_OPAQUE = 250
_COLUMNS = {"texture": "texture", "scene": "background", "union": "other", "mixed": "material"}
_INSTRUCTIONS = {"texture": "paint it", "scene": "put it in front"}  # of mixed pairs


@dataclass(frozen=True)
class _Source:
    """A cut-out or a background, or a photo with the mask of an object in it."""

    path: Path
    mask: Path | None = None

    @property
    def name(self) -> str:
        return (self.mask or self.path).stem

    def background(self) -> Image.Image:
        return ImageOps.fit(_read(self.path), (SIDE, SIDE), Image.Resampling.BICUBIC)

    def cutout(self) -> Image.Image:
        image = _read(self.path)
        if self.mask:
            alpha = _alpha(self.mask)
            if alpha.size != image.size:
                raise InputError(
                    f"{self.mask} is {alpha.width}x{alpha.height}, and its photo {self.path} is "
                    f"{image.width}x{image.height}. Give a mask of the photo's size."
                )
            image.putalpha(alpha)
        else:
            with Image.open(self.path) as file:
                if not file.has_transparency_data:
                    raise InputError(
                        f"{self.path} has no transparency, so its mask is missing. Give RGBA "
                        "cut-outs, or photos in scenes/ with their masks in masks/."
                    )
                image = ImageOps.exif_transpose(file).convert("RGBA")
        if not (box := image.getchannel("A").getbbox()):
            raise InputError(f"{self.mask or self.path} marks no object: it is empty")
        return image.crop(box)


@large_images()
def build_pairs(
    mode: str,
    objects: Path,
    backgrounds: Path | None,
    to: Path,
    *,
    per_object: int = 3,
    held_out: int = 36,
    grid: int = 6,
    seed: int = 0,
) -> dict[str, int]:
    """Write each split in pOps' layout, and as a table. Returns the number of pairs of each."""
    require_empty(to)
    if mode in ("texture", "mixed") and backgrounds is None:
        raise InputError(f"{mode} pairs need a folder of textures, after that of the objects")
    with ExitStack() as stack:
        objects = _unpacked(objects, stack)
        things = _split([_objects(each) for each in _halves(objects)], held_out, seed)
        if backgrounds:
            folders = _halves(_unpacked(backgrounds, stack))
        else:
            folders = [each / "scenes" for each in _halves(objects)]
        grounds = _split([[*map(_Source, _images(each))] for each in folders], held_out, seed)
        unseen = {each.path for split in ("val", "test") for each in things[split]}
        grounds["train"] = [each for each in grounds["train"] if each.path not in unseen]
        scratch = stack.enter_context(new_folder(to))
        counts = {}
        for split in filter(things.get, things):
            if not grounds[split]:
                raise InputError(f"there are too few backgrounds to have some for {split}")
            size = per_object if split == "train" else grid
            writer = _Writer(scratch, split, random.Random(f"{seed} {split}"))
            rows = []
            with progress(f"building {split}", None, "pairs") as advance:
                for row in writer.rows(mode, things[split], grounds[split], size):
                    rows.append(row)
                    advance(1)
            if rows:
                write_csv(Path(scratch, f"{split}.csv"), rows)
                counts[split] = len(rows)
        if "train" not in counts:
            raise InputError(f"{objects} holds too few objects. Add some, or lower --held-out.")
    return counts


def _unpacked(path: Path, stack: ExitStack) -> Path:
    if (located := Path(locate(str(path)))).is_dir():
        return unwrap(located)
    if not located.exists():
        raise not_found(path, "folder or archive")
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    try:
        with tarfile.open(located) as archive:
            archive.extractall(folder, filter="data")
    except (OSError, tarfile.TarError) as error:
        raise InputError(f"{path} is no folder, zip file or tar file that can be read") from error
    return unwrap(folder)


def _halves(folder: Path) -> list[Path]:
    return [each for split, each in find_splits(folder, need_train=True).items() if split != "test"]


def _images(folder: Path) -> list[Path]:
    if not folder.is_dir() or not (images := find_images(folder)):
        raise InputError(f"{folder} holds no images")
    return images


def _objects(folder: Path) -> list[_Source]:
    if (folder / "cutouts").is_dir():
        return [*map(_Source, _images(folder / "cutouts"))]
    if not (folder / "masks").is_dir():
        return [*map(_Source, _images(folder))]
    photos = {path.stem: path for path in _images(folder / "scenes")}
    sources = []
    for mask in _images(folder / "masks"):
        if not (photo := photos.get(mask.stem) or photos.get(mask.stem.rpartition("_")[0])):
            raise InputError(f"{mask} has no photo of its name in {folder / 'scenes'}")
        sources.append(_Source(photo, mask))
    return sources


def _split(halves: list[list[_Source]], held_out: int, seed: int) -> dict[str, list[_Source]]:
    """Split the sources. A third of the held-out ones are for validation, the rest for testing."""
    for half in halves:
        random.Random(seed).shuffle(half)
    train, held = halves[0], halves[-1][:held_out]
    if len(halves) == 1:
        photos = {each.path for each in held[: len(train) // 3]}  # a photo's objects stay together
        held = [each for each in train if each.path in photos]
        train = [each for each in train if each.path not in photos]
    third = math.ceil(len(held) / 3)
    return {"train": train, "val": held[:third], "test": held[third:]}


class _Writer:
    """Composes one split's images and saves them."""

    def __init__(self, root: Path, split: str, rng: random.Random) -> None:
        self.root, self.split, self.rng = root, split, rng
        self._inputs: dict[tuple[_Source, bool], str] = {}

    def rows(
        self, mode: str, things: Sequence[_Source], grounds: Sequence[_Source], size: int
    ) -> Iterator[dict[str, str]]:
        queue, stride = list(grounds), 2 * size if mode == "union" else size
        for start in range(0, len(things), stride):
            block = things[start : start + stride]
            # An object's own photo would show it twice.
            usable = [g for g in queue if not any(t.name.startswith(f"{g.name}_") for t in block)]
            partners = (usable or queue)[:size]
            queue = [each for each in queue if each not in partners] + partners
            ground = partners[0]
            if mode == "union":
                block, partners = block[: len(block) // 2], list(block[len(block) // 2 :])
            for number, thing in enumerate(block, start):
                for turn, partner in enumerate(partners):
                    for kind in _INSTRUCTIONS if mode == "mixed" else [mode]:
                        name = f"{self.split}/{number:05}"
                        name = name if kind == mode else f"{kind}/{name}"
                        if kind == "texture":
                            target = self._texture(f"{name}/{turn}", thing, partner)
                        elif kind == "scene":
                            target = self._scene(f"{name}_{turn}", thing, partner)
                        else:
                            target = self._union(f"{name}_{turn}", thing, partner, ground)
                        second = self._input(partner, is_object=mode == "union")
                        row = {"object": self._input(thing, is_object=True), _COLUMNS[mode]: second}
                        text = {} if kind == mode else {"text": _INSTRUCTIONS[kind]}
                        yield row | text | {"target": target}

    def _input(self, source: _Source, is_object: bool) -> str:
        if (source, is_object) not in self._inputs:
            image = _on_white(_centred(source.cutout())) if is_object else source.background()
            name = f"inputs/{self.split}/{len(self._inputs):05}_{source.name}.jpg"
            self._inputs[source, is_object] = self._save(name, image)
        return self._inputs[source, is_object]

    def _texture(self, name: str, thing: _Source, texture: _Source) -> str:
        """The object's outline and shading, in the texture's material."""
        layer = _centred(thing.cutout())
        alpha, light = layer.getchannel("A"), np.asarray(layer.convert("L"), np.float32)
        inside = light[np.asarray(alpha) > 0]
        shade = (1 + 0.35 * (light - inside.mean()) / max(inside.std(), 8)).clip(0.2, 1.8)
        pixels = np.asarray(texture.background()) * shade[..., None]
        painted = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        painted.putalpha(alpha)
        folder, box = name.rpartition("/")[0], alpha.getbbox() or (0, 0, SIDE, SIDE)
        self._save(f"{folder}/base.jpg", _on_white(layer))
        self._save(f"{folder}/mask.png", alpha.crop(box))
        corners = dict(zip(("x1", "y1", "x2", "y2"), box, strict=True))
        (self.root / folder / "box.json").write_text(json.dumps(corners))
        return self._save(f"{name}.jpg", _on_white(painted))

    def _scene(self, name: str, thing: _Source, ground: _Source) -> str:
        layer = self._placed(thing.cutout(), self.rng.uniform(0.5, 0.7), 0, SIDE)
        image = ground.background()
        self._save(f"{name}_inpainted.jpg", image)
        np.save(self.root / f"{name}.npy", np.asarray(layer.getchannel("A")))
        image.paste(layer, mask=layer)
        return self._save(f"{name}.jpg", image)

    def _union(self, name: str, first: _Source, second: _Source, ground: _Source) -> str:
        image, half = ground.background(), SIDE // 2
        edges = self.rng.sample([0, half], 2)
        for number, (thing, left) in enumerate(zip((first, second), edges, strict=True)):
            cutout = thing.cutout()
            self._save(f"{name}_OBJ_{number}.png", cutout)
            layer = self._placed(cutout, self.rng.uniform(0.85, 1), left, half)
            image.paste(layer, mask=layer)
        return self._save(f"{name}.jpg", image)

    def _placed(self, cutout: Image.Image, scale: float, left: int, width: int) -> Image.Image:
        """A transparent canvas with the cut-out somewhere in a vertical strip."""
        cutout = _scaled(cutout, scale * min(width / cutout.width, SIDE / cutout.height))
        layer = Image.new("RGBA", (SIDE, SIDE))
        x, y = self.rng.randint(0, width - cutout.width), self.rng.randint(0, SIDE - cutout.height)
        layer.paste(cutout, (left + x, y))
        return layer

    def _save(self, name: str, image: Image.Image) -> str:
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(self.root / name, quality=95)
        return name


def _read(path: Path) -> Image.Image:
    return Image.fromarray(decode(read_file(path), path))


def _alpha(mask: Path) -> Image.Image:
    """A matte is used unchanged. In a mask of classes or colours, all but black is opaque."""
    shown = _read(mask).convert("L")
    if np.asarray(shown).max() >= _OPAQUE:
        return shown
    values, _ = stored_values(read_file(mask), mask, formats=None)
    return Image.fromarray(values.any(2) * np.uint8(255))


def _scaled(image: Image.Image, factor: float) -> Image.Image:
    width, height = (max(1, int(side * factor)) for side in image.size)
    return image.resize((width, height), Image.Resampling.BICUBIC)


def _centred(cutout: Image.Image) -> Image.Image:
    cutout = _scaled(cutout, 0.9 * SIDE / max(cutout.size))
    layer = Image.new("RGBA", (SIDE, SIDE))
    layer.paste(cutout, ((SIDE - cutout.width) // 2, (SIDE - cutout.height) // 2))
    return layer


def _on_white(layer: Image.Image) -> Image.Image:
    image = Image.new("RGB", layer.size, "white")
    image.paste(layer, mask=layer)
    return image
