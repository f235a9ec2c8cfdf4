"""Repaints existing crops, which are read in the same way as validation crops."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor, nn

from modelyard.console import log
from modelyard.data.media.images import is_image
from modelyard.data.sources.inputs import expand
from modelyard.engine.task import Predictor
from modelyard.errors import InputError, SampleError
from modelyard.runs.files import replacing
from modelyard.tasks.inpaint.data.sources import Crops, MaskedCrops, open_crops
from modelyard.tasks.inpaint.data.stream import CropRequirements, CropStream, as_tensors
from modelyard.tasks.inpaint.inpainter import Inpainter
from modelyard.tasks.inpaint.model.networks import InpaintCard


class CropPredictor(Predictor):
    """Takes crops in any form of `task.data`, and JSONL files of `image` and `mask` paths."""

    def __init__(
        self,
        card: InpaintCard,
        tensors: Mapping[str, Tensor],
        to: Path | str | None,
        seed: Sequence[int] | int,
        truncation: float,
        multi_modal: bool,
        device: str,
    ) -> None:
        if to is None:
            raise InputError("a generator's results are images. Name their folder with --to.")
        if not 0 <= truncation <= 2:
            raise InputError(f"truncation must be from 0 to 2, not {truncation}")
        if multi_modal and truncation == 1:
            raise InputError("multi-modal truncation needs a truncation other than 1")
        self.to, self.seeds = Path(to), [seed] if isinstance(seed, int) else list(seed or [0])
        self.painter, self._needs = Inpainter(card, tensors, device), CropRequirements.of(card)
        if "crop" in card and self._needs.vertices == 1:
            self._needs = replace(self._needs, vertices=0)
            log.warning(
                "The checkpoint takes body surfaces, but does not hold their embedding, so it "
                "paints with all of them marked unknown. Give its training config with --config."
            )
        self._styles = self.painter.styles(self.seeds, truncation, multi_modal)
        self._numbers = itertools.count()

    @cached_property
    def module(self) -> nn.Module:
        return self.painter.generator

    def stream(self, inputs: Iterable[Any]) -> Iterator[dict[str, Any]]:
        for item in inputs:
            try:
                sets = _open(item)
            except SampleError as error:
                yield {"input": str(item), "error": str(error)}
                continue
            for crops in sets:
                stream = CropStream(crops, self._needs, z_size=0)
                yield from (self._repaint(stream, index) for index in range(len(stream)))

    def _repaint(self, stream: CropStream, index: int) -> dict[str, Any]:
        name, number = stream.crops.location(index), next(self._numbers)
        try:
            batch = {key: value[None] for key, value in as_tensors(stream.crop(index)).items()}
        except SampleError as error:
            return {"input": name, "error": str(error)}
        self.to.mkdir(parents=True, exist_ok=True)
        paths = [self.to / f"{number:06}-seed{seed}.png" for seed in self.seeds]
        for path, pixels in zip(paths, self.painter.render(batch, self._styles), strict=True):
            with replacing(path) as partial:
                Image.fromarray(pixels).save(partial, "PNG")
        return {"input": name, "files": [str(path) for path in paths]}


def _open(item: Any) -> list[Crops]:
    if isinstance(item, list | tuple):
        return [crops for each in item for crops in _open(each)]
    if not isinstance(item, str | os.PathLike):
        raise SampleError(f"<{type(item).__name__}>: give a path; for arrays, use `painter.paint`")
    path = Path(item)
    if path.suffix.lower() == ".jsonl" and path.is_file():
        pairs = zip(expand([path], "image"), expand([path], "mask"), strict=True)
        return [MaskedCrops(list(pairs))]
    if path.is_dir() or not is_image(str(path)):
        return list(open_crops(os.fspath(item)).values())
    folder = path.absolute().parent.parent / "masks"
    masks = sorted(each for each in folder.glob("*") if each.stem == path.stem)
    if not masks:
        raise SampleError(
            f"{path} has no mask of its name in {folder}. To find and repaint the people in a "
            "photo, use modelyard anonymize --method generate."
        )
    return [MaskedCrops([(path, masks[0])])]
