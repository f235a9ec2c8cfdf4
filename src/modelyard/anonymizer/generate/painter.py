"""Cuts a crop around each person, has a generator fill their hole, and pastes that back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from modelyard.anonymizer.config import AnonymizeJob
from modelyard.console import log
from modelyard.data.media.crops import crop_window
from modelyard.data.media.regions import Region, Window, area, reframe, slices, stretch
from modelyard.errors import InputError

if TYPE_CHECKING:
    from modelyard.tasks.inpaint.inpainter import Inpainter

GREY = 127
_MIN_CROP = 32 * 32  # pixels that the generator needs around a person
_BILINEAR = Image.Resampling.BILINEAR


@dataclass(frozen=True)
class Plan:
    """What becomes of the regions whose method is `generate`."""

    holes: list[Region]
    too_small: list[Region]
    """These are masked."""
    unpainted: list[Region]
    """These have no generator, and are blurred."""


class Painter:
    """Repaints people with the job's generators."""

    def __init__(self, job: AnonymizeJob) -> None:
        self.job = job
        self.inpainters = _open_inpainters(job)
        self._warned_of_boxes = False

    def plan(self, original: np.ndarray, regions: Sequence[Region]) -> Plan:
        """Call this before any pixel is changed."""
        plan = Plan([], [], [])
        for each in regions:
            if each.detection.subject not in self.inpainters:
                plan.unpainted.append(each)
            elif area(self._crop(original, each)) < _MIN_CROP:
                plan.too_small.append(each)
            else:
                plan.holes.append(each)
        return plan

    def paint(self, pixels: np.ndarray, plan: Plan, seed: Callable[[Region], int]) -> None:
        """Fill the holes in place, in their order."""
        for each in plan.holes:  # Grey out everyone first, so the generator sees no neighbour.
            pixels[each.slices][each.mask] = GREY
        for each in plan.holes:
            patch = self._generate(pixels, each, self._crop(pixels, each), seed(each))
            np.copyto(pixels[each.slices], patch, where=each.mask[..., None])

    def _crop(self, pixels: np.ndarray, person: Region) -> Window:
        size = self.inpainters[person.detection.subject].size
        return crop_window(person, size, pixels.shape[1], pixels.shape[0])

    def _generate(self, pixels: np.ndarray, person: Region, crop: Window, seed: int) -> np.ndarray:
        inpainter, job = self.inpainters[person.detection.subject], self.job
        if person.detection.mask is None and not (inpainter.knows_boxes or self._warned_of_boxes):
            self._warned_of_boxes = True
            log.warning(
                "the generator was trained on outlines and is given boxes. People are hidden, but "
                "it paints no likeness of a person. Train it with task.data.boxes=0.5, or use "
                "detections with masks."
            )
        height, width = inpainter.size
        hole = reframe(person.mask, person.window, crop)
        seen = reframe(pixels, (0, 0, pixels.shape[1], pixels.shape[0]), crop)
        seen[hole] = GREY  # before resizing, which would spread the person beyond the hole
        small = np.array(Image.fromarray(seen).resize((width, height), _BILINEAR))
        holes = stretch(hole, width, height)[None]
        [painted] = inpainter.paint(small[None], holes, [seed], job.truncation, job.multi_modal)
        large = Image.fromarray(painted).resize(hole.shape[::-1], Image.Resampling.BICUBIC)
        return np.asarray(large)[slices(person.window, crop)]


def _open_inpainter(run: Path, device: str) -> "Inpainter":
    from modelyard.tasks.inpaint.inpainter import Inpainter  # which needs torch

    return Inpainter.open(run, device)


def _open_inpainters(job: AnonymizeJob) -> "dict[str, Inpainter]":
    wanted = [subject for subject in job.searches if job.method_for(subject) == "generate"]
    inpainters: dict[str, Inpainter] = {}
    for run in job.runs if wanted else ():
        inpainter = _open_inpainter(Path(run), job.device)
        if inpainters.setdefault(inpainter.subject, inpainter) is not inpainter:
            raise InputError(f"{run} is a second generator for {inpainter.subject}. Give one.")
    for subject in wanted:
        if subject not in inpainters and (subject != "faces" or job.asks_for_faces):
            given = f"The run paints {', '.join(inpainters)}. " if inpainters else ""
            raise InputError(
                f"{given}Generating {subject} needs a generator trained on them, and none is "
                f"shipped. Give --run RUN, or choose blur, pixelate or mask with --method or "
                f"{subject}.method."
            )
    if len(job.runs) > len(wanted):
        log.warning(f"not every run is used: {' and '.join(wanted) or 'nothing'} will be generated")
    return inpainters
