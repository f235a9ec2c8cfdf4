"""Finding images and their mask files under a folder, with their splits and label maps."""

import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from modelyard.console import log
from modelyard.data.media.images import is_image
from modelyard.data.sources.folder_roles import has_images
from modelyard.data.sources.masked.label_map import LabelMap, find_label_map, read_label_map
from modelyard.data.sources.masked.names import match, role, side_by_side, stem
from modelyard.data.splits import named_splits, split_in
from modelyard.data.storage.walk import children, walk
from modelyard.errors import InputError, listing
from modelyard.text import read_text

_DEPTH = 5
_PREFERRED = ("masks", "images", "segmentationclass", "jpegimages")
_VOC_CLASSES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse "
    "motorbike person pottedplant sheep sofa train tvmonitor"
)


@dataclass(frozen=True)
class Group:
    """A folder of images and that of their masks, which may be the same, in one split."""

    parent: Path
    images: Path
    masks: Path
    split: str | None
    pairs: dict[str, str]
    """The names of each image and its mask, within their folders."""
    alone: Sequence[Path] = ()


class FolderSearch:
    """Looks for groups at any depth. The arguments are the config's keys."""

    def __init__(
        self, root: Path, image_folder: str | None, mask_folder: str | None, mask_suffix: str | None
    ) -> None:
        self._root, self._suffix = root, mask_suffix
        self._given = {"images": image_folder, "masks": mask_folder}
        self.unused: list[Path] = []
        self.unmatched: list[str] = []
        """For folders that look like a pair, why they are none."""
        self.groups = list(self._visit(root, None, _DEPTH))

    def _visit(self, folder: Path, split: str | None, depth: int) -> Iterator[Group]:
        folders, files = children(folder)
        groups = [
            group
            for images, masks, named in self._partners(folder, folders)
            for group in self._pair(folder, images, masks, split or named)
        ]
        if not groups and not any(self._given.values()):
            names = [name for name in files if is_image(f"{folder}/{name}")]
            images, masks = side_by_side(names, self._suffix)
            if masks and (group := self._group(folder, folder, folder, split, images, masks)):
                groups = [group]
        used = [path for group in groups for path in (group.images, group.masks)]
        splits = named_splits(folders) or named_splits(folders, lenient=len(folders) > 1)
        yield from groups
        for name in folders if depth else ():
            if name == "ImageSets" or any(path.is_relative_to(folder / name) for path in used):
                continue
            before, below = len(self.unused), []
            if not groups or name in splits:  # Beside a pair, only a split is of the same set.
                own = splits.get(name, split) if split in (None, "train") else split
                below = list(self._visit(folder / name, own, depth - 1))
            if not below:
                self.unused[before:] = [folder / name]
            yield from below

    def _partners(self, folder: Path, names: list[str]) -> Iterator[tuple[Path, Path, str | None]]:
        """Each folder of images among `names`, that of its masks, and the split that they name."""
        roles = {name: role(name) for name in names}
        for kind, given in self._given.items():
            if given:
                roles = {n: each for n, each in roles.items() if each.kind != kind}
                if (folder / given).is_dir() and not Path(given).is_absolute():
                    roles[given] = role(given)._replace(kind=kind)
                    continue
                return
        if not any(each.kind == "masks" for each in roles.values()):
            return
        roles = {name: each for name, each in roles.items() if has_images(folder / name)}
        for split in dict.fromkeys(each.split for each in roles.values()):
            here = {name: each for name, each in roles.items() if each.split == split}
            if here.keys() >= {"images", "masks"}:  # Others are copies, such as images_old.
                here = {name: here[name] for name in ("images", "masks")}
            masks = [name for name, each in here.items() if each.kind == "masks"]
            images = [name for name, each in here.items() if each.kind == "images"]
            images = images or [name for name, each in here.items() if not each.kind]
            alike = [(i, m) for i in images for m in masks if here[i].rest == here[m].rest]
            if len(alike) == len(masks) == len(dict(alike)) == len({m for _, m in alike}):
                yield from ((folder / i, folder / m, split) for i, m in alike)
            elif len(images) == 1 or any(here[name].kind for name in images):
                chosen = _one(folder, images, "image_folder"), _one(folder, masks, "mask_folder")
                yield *chosen, split

    def _pair(self, parent: Path, images: Path, masks: Path, split: str | None) -> list[Group]:
        """One group, or one for each split that lies below both folders."""
        folders, files = children(images)
        loose = [name for name in files if is_image(f"{images}/{name}")]
        ours, theirs = named_splits(folders), named_splits(children(masks)[0])
        shared = [(i, m) for i in ours for m in theirs if i == m]
        shared = shared or [(i, m) for i in ours for m in theirs if ours[i] == theirs[m]]
        # Among other folders, one that is named train holds pictures of trains.
        if not split and shared and (len(ours) > 1 or len(folders) == 1):
            self.unused += [images / n for n in folders if n not in dict(shared)]
            beside = [name for name in children(masks)[1] if is_image(f"{masks}/{name}")]
            rest = self._group(parent, images, masks, None, loose, beside)
            return ([rest] if rest else []) + [
                g for i, m in shared for g in self._pair(parent, images / i, masks / m, ours[i])
            ]
        wrapper = folders[0] if len(folders) == 1 and not loose else None
        if wrapper and (masks / wrapper).is_dir() and named_splits(children(images / wrapper)[0]):
            return self._pair(parent, images / wrapper, masks / wrapper, split)
        found = [_images_in(images), _images_in(masks)]
        group = self._group(parent, images, masks, split, *found)
        if not group:  # One side may be wrapped, as in annotations/trimaps/.
            inner = [
                Path(os.path.commonpath([Path(n).parent for n in f] or [Path()])) for f in found
            ]
            images, masks = images / inner[0], masks / inner[1]
            group = self._group(parent, images, masks, split, _images_in(images), _images_in(masks))
        if not group and all(found):
            self.unmatched.append(
                f"No image in {images}, such as {found[0][0]}, has a mask of its name in {masks}, "
                f"which has {found[1][0]}."
            )
        return [group] if group else []

    def _group(
        self,
        parent: Path,
        images: Path,
        masks: Path,
        split: str | None,
        image_names: Sequence[str],
        mask_names: Sequence[str],
    ) -> Group | None:
        try:
            pairs = match(image_names, mask_names, self._suffix)
        except InputError as error:
            raise InputError(f"{masks}: {error}") from error
        taken = set(pairs.values())
        alone = [images / name for name in image_names if name not in pairs]
        alone += [
            masks / name
            for name in mask_names
            if name not in taken and stem(name).endswith(self._suffix or "")
        ]
        return Group(parent, images, masks, split, pairs, alone) if pairs else None


def _images_in(folder: Path) -> list[str]:
    names = [name for name in walk(folder) if is_image(f"{folder}/{name}")]
    return sorted(names, key=lambda name: name.split("/"))


def _one(folder: Path, names: Sequence[str], key: str) -> Path:
    usual = [name for name in names if name.lower() in _PREFERRED] or names
    if len(usual) > 1:
        raise InputError(f"Set {key} to one of these folders of {folder}:{listing(usual)}")
    return folder / usual[0]


def split_by_lists(group: Group) -> list[Group]:
    """Divide a group as text files such as ImageSets/Segmentation/train.txt list its images."""
    places = [group.parent / name for name in ("ImageSets/Segmentation", "ImageSets", "splits", "")]
    lists = next(filter(None, map(_lists, places)), {})
    if group.split or "train" not in lists:
        return [group]
    by_stem = {stem(name): name for name in group.pairs}
    listed = {split: _read_list(file, by_stem) for split, file in lists.items()}
    members = {split: set(filter(None, found.values())) for split, found in listed.items()}
    if not any(members.values()) and lists["train"].stem.lower() != "train":  # train_log.txt
        return [group]
    for split, file in lists.items():
        if missing := [line for line, name in listed[split].items() if not name]:
            log.warning(f"{file} lists these, which lack an image or a mask:{listing(missing)}")
    if lists["train"].stem.lower() == "trainval":
        members["train"] -= members.get("val", set())
    if unlisted := sorted(set(group.pairs).difference(*members.values())):
        log.warning(
            f"These images are in none of {', '.join(file.name for file in lists.values())}, "
            f"and are left out:{listing(unlisted)}"
        )
    return [
        replace(
            group, split=split, pairs={i: m for i, m in group.pairs.items() if i in names}, alone=()
        )
        for split, names in members.items()
        if names
    ]


def _lists(folder: Path) -> dict[str, Path]:
    files = children(folder)[1] if folder.is_dir() else []
    stems = {name[:-4]: folder / name for name in files if name.lower().endswith(".txt")}
    lists = {}
    # The shortest name comes last, and so train.txt is taken over train_aug.txt.
    for name in sorted(stems, key=len, reverse=True):
        if name.lower() in ("trainval", "default"):
            lists["train"] = stems[name]
        elif split := split_in(name):
            lists[split] = stems[name]
    return lists


def _read_list(file: Path, by_stem: dict[str, str]) -> dict[str, str | None]:
    lines = filter(None, map(str.strip, read_text(file).splitlines()))
    return {line: _listed(line, by_stem) for line in lines}


def _listed(line: str, by_stem: dict[str, str]) -> str | None:
    """The image of a line, which is a name or a path, perhaps followed by its mask's."""
    line = line.replace("\\", "/")
    for text in (line, line.strip('"'), line.split()[0]):
        parts = text.split("/")
        for end in ("/".join(parts[start:]) for start in range(len(parts))):
            if name := by_stem.get(end) or by_stem.get(stem(end)):
                return name
    return None


def label_map_of(groups: Sequence[Group], root: Path) -> LabelMap | None:
    """The one that lies nearest to the groups' masks. A split's may be in the folder above it."""
    find = functools.cache(find_label_map)
    above = [root.absolute().parent] if split_in(root.absolute().name) else []

    def nearest(folder: Path) -> Path | None:
        places = [place for place in (folder, *folder.parents) if place.is_relative_to(root)]
        return next(filter(None, map(find, [*places, *above])), None)

    files = list(dict.fromkeys(filter(None, (nearest(group.masks) for group in groups))))
    maps = [read_label_map(file) for file in files]
    if any(each != maps[0] for each in maps):
        names = listing([str(file) for file in files])
        raise InputError(f"These label maps differ. Make them agree, or set classes:{names}")
    if not maps and (groups[0].parent / "ImageSets/Main/aeroplane_trainval.txt").is_file():
        return LabelMap.numbered(_VOC_CLASSES.split(), "Pascal VOC")
    return maps[0] if maps else None
