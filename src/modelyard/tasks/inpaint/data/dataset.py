"""Opens a config's data, and infers the settings that the config leaves on auto."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from modelyard.config.signed import unsigned
from modelyard.console import log
from modelyard.data.groups import group_in, require_apart
from modelyard.data.sampler import derive_seed
from modelyard.data.sources.locate import locate
from modelyard.data.splits import hold_out, require_same_split
from modelyard.errors import InputError, SampleError, counted
from modelyard.tasks.inpaint.config import CropDataConfig, InpaintConfig
from modelyard.tasks.inpaint.data import tables
from modelyard.tasks.inpaint.data.sources import (
    Crops,
    CropSubset,
    MaskedCrops,
    crops_root,
    open_crops,
    open_split,
)
from modelyard.tasks.inpaint.data.stream import CropRequirements, CropStream
from modelyard.tasks.inpaint.model.networks import InpaintCard

T = TypeVar("T")

_TRIES = 20
_HINTS = {
    "vertices.npy": "task.generator.embedding and task.discriminator.embedding need vertices",
    "keypoints.npy": "task.generator.keypoints and task.generator.limbs need them",
    "maskrcnn_mask.png": "task.generator.outline needs it",
    "condition.png": "task.data.stored_condition needs it",
}


class CropDataset:
    """The crops of each split as streams. For a new model, it also makes the card."""

    def __init__(self, task: InpaintConfig, card: InpaintCard | None) -> None:
        self.task, data = task, task.data
        self.embed_map: Tensor | None = None
        splits = {} if card and data.val else open_crops(data.train)
        if data.val:
            splits["val"] = open_split(data.val, "val")
        if card is None and "train" not in splits:
            only = ", ".join(splits)
            raise InputError(f"{unsigned(data.train)} has no train split, only {only}.")
        if data.group_pattern:
            require_apart({n: self._groups(crops) for n, crops in splits.items() if n != "test"})
        self.card = card or self._describe(splits["train"])
        if data.val_fraction and "train" in splits and "val" not in splits:
            splits |= self._split(splits["train"], trained=card is not None)
        wanted = ("val",) if card else ("train", "val")
        self.streams = {name: self._stream(name, splits[name]) for name in wanted if name in splits}
        if card is None:
            self.streams["train"] = self._for_training(self.streams["train"])

    def _groups(self, crops: Crops) -> list[str]:
        pattern = self.task.data.group_pattern
        return [group_in(name, pattern) for name in crops.names()] if pattern else []

    def _split(self, crops: Crops, trained: bool) -> dict[str, Crops]:
        data = self.task.data
        if data.val_keypoints:
            raise InputError("task.data.val_keypoints needs a validation split, not val_fraction")
        groups = self._groups(crops)
        draws = np.array([derive_seed("val", each) for each in groups or range(len(crops))])
        held = hold_out(np.zeros(len(crops), int), draws, data.val_fraction)
        if groups:
            chosen, total = len(set(draws[held])), counted(len(set(groups)), "group")
            log.info(f"Held out {chosen:,} of {total} for validation.")
        if not held.any():
            return {}
        val = CropSubset(crops, np.flatnonzero(held))
        if trained:
            require_same_split(val.fingerprint(), self.card.get("held_out"))
        self.card["held_out"] = val.fingerprint()
        return {"train": CropSubset(crops, np.flatnonzero(~held)), "val": val}

    def _describe(self, train: Crops) -> InpaintCard:
        task = self.task
        shape = _first(lambda index: train.read(index)[1]["image"].shape[:2], len(train))
        size = shape if task.image_size == "auto" else task.image_size
        if isinstance(train, MaskedCrops):
            _warn_of_squeezing(train, size)
        if task.generator.embedding or task.discriminator.embedding:
            self.embed_path = _find_embed_map(task.data)
            self.embed_map = tables.read_embed_map(self.embed_path)
        return {
            "size": list(size),
            "subject": train.subject if task.subject == "auto" else task.subject,
            "boxes": train.subject == "faces" or task.data.boxes > 0,
            "embed_map": None if self.embed_map is None else list(self.embed_map.shape),
            "stored_condition": task.data.stored_condition,
            "generator": task.generator.model_dump(mode="json"),
            "discriminator": task.discriminator.model_dump(mode="json"),
        }

    def _stream(self, split: str, crops: Crops) -> CropStream:
        task, needs = self.task, CropRequirements.of(self.card)
        stream = CropStream(crops, needs, task.generator.z_size, task.data.on_error == "skip")
        split = "train" if isinstance(crops, CropSubset) else split
        if needs.keypoints and (path := getattr(task.data, f"{split}_keypoints")):
            stream.keypoints = tables.read_keypoints(Path(locate(path)))
        _first(stream.crop, len(stream))
        return stream

    def _for_training(self, stream: CropStream) -> CropStream:
        data, twins = self.task.data, None
        hflip = data.hflip
        if hflip and self.embed_map is not None:
            path = self.embed_path.with_name("symmetry_smpl_27554.pkl")
            path = Path(locate(data.symmetry)) if data.symmetry else path
            if data.symmetry or path.exists():
                twins = tables.read_symmetry(path, len(self.embed_map))
            else:
                hflip = 0
                log.warning(
                    "Crops are not mirrored: that swaps each vertex for its twin, and there is no "
                    f"{path}. Name that file in task.data.symmetry, or set task.data.hflip=0."
                )
        group = 1 if self.task.discriminator.projected else self.task.discriminator.group
        return replace(stream, group=group, hflip=hflip, twins=twins, boxes=data.boxes)

    def fingerprint(self) -> dict[str, Any]:
        found = {}
        for name, stream in self.streams.items():
            digest = hashlib.sha256(stream.crops.fingerprint().encode())
            arrays = [stream.twins, *(stream.keypoints or {}).values()]
            arrays += [] if self.embed_map is None else [self.embed_map.numpy()]
            for table in arrays:
                digest.update(b"" if table is None else table.tobytes())
            found[name] = {"count": len(stream), "fingerprint": digest.hexdigest()}
        return found


def _first(read: Callable[[int], T], count: int) -> T:
    """The first sample that can be read. If none of the first few can, the data is refused."""
    faults = []
    for index in range(min(count, _TRIES)):
        try:
            return read(index)
        except SampleError as error:
            faults.append(str(error))
    missing = faults[0].partition(" has no ")[2]
    hints = [f" {hint}." for name, hint in _HINTS.items() if name in missing]
    raise InputError(f"{faults[0]}.\nNone of the first samples can be used.{''.join(hints)}")


def _warn_of_squeezing(crops: MaskedCrops, size: tuple[int, ...]) -> None:
    for index in range(0, len(crops), len(crops) // 8 + 1):
        try:
            height, width = crops.person(index)[1].shape
        except SampleError:
            continue  # the run itself reports it
        if not 0.8 < height * size[1] / (width * size[0]) < 1.25:
            log.warning(
                f"{crops.location(index)} is {height}x{width}, and is squeezed to "
                f"{size[0]}x{size[1]}. To cut people out of photos, use modelyard pack --crops."
            )
            return


def _find_embed_map(data: CropDataConfig) -> Path:
    if data.embed_map:
        return Path(locate(data.embed_map))
    root = Path(crops_root(unsigned(data.train)))
    for folder in (root, *root.parents[:2]):
        if os.path.isfile(folder / "embed_map.torch"):  # noqa: PTH113 (Path raises if too long)
            return folder / "embed_map.torch"
    raise InputError(
        f"There is no embed_map.torch near {unsigned(data.train)}. Name it in "
        "task.data.embed_map, or train without the surface embedding: "
        "task.generator.embedding=false."
    )
