"""Cuts a crop around each person, has a generator fill their hole, and pastes that back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from modelyard.anonymizer.config import AnonymizeJob
from modelyard.anonymizer.generate.generators import open_inpainters
from modelyard.anonymizer.generate.holes import Hole, body_under, hole_for
from modelyard.anonymizer.generate.keypoints import KeypointFinder
from modelyard.console import log
from modelyard.data.media.regions import Region, Window, area, reframe, slices, stretch

GREY = 127
_MIN_CROP = 32 * 32  # pixels that the generator needs around a person
_BILINEAR = Image.Resampling.BILINEAR


@dataclass(frozen=True)
class Plan:
    """What becomes of the regions whose method is `generate`."""

    holes: list[Hole]
    """These hold all the other regions, and may be larger."""
    too_small: list[Region]
    """These are masked."""
    unpainted: list[Region]
    """These have no generator, and are blurred."""


class Painter:
    """Repaints people with the job's generators."""

    def __init__(self, job: AnonymizeJob) -> None:
        self.job = job
        self.inpainters = open_inpainters(job)
        self._warned_of_boxes = False
        self._posed = [name for name, each in self.inpainters.items() if each.keypoint_count]
        if self._posed and not job.generator.keypoints:
            self._posed = []
            log.warning(
                "The generator takes keypoints, but generator.keypoints is false, so all are "
                "marked unknown. People are still hidden, but look worse."
            )
        if self._posed:
            self._keypoints = KeypointFinder(job.generator, job.device)
        if "faces" in self.inpainters and self.inpainters["faces"].crop and job.faces.margin:
            log.info(
                "Generated faces fill faces.margin too, so they are larger than the real ones. "
                "DeepPrivacy2 has faces.margin=0."
            )

    def plan(self, original: np.ndarray, regions: Sequence[Region]) -> Plan:
        """Call this before any pixel is changed."""
        height, width = original.shape[:2]

        def hole(each: Region, faces: Sequence[Region] = ()) -> Hole:
            return hole_for(each, faces, self.inpainters[each.detection.subject], width, height)

        holes = {each: hole(each) for each in regions if each.detection.subject in self.inpainters}
        holes = {each: own for each, own in holes.items() if area(own.crop) >= _MIN_CROP}
        rest = [each for each in regions if each not in holes]
        for body, faces in self._faces_on_bodies(regions, list(holes)).items():
            holes = {each: own for each, own in holes.items() if each not in faces}
            holes[body], rest = hole(body, faces), [each for each in rest if each not in faces]
        return Plan(
            self._with_keypoints(original, list(holes.values())),
            [each for each in rest if each.detection.subject in self.inpainters],
            [each for each in rest if each.detection.subject not in self.inpainters],
        )

    def _faces_on_bodies(
        self, regions: Sequence[Region], generated: Sequence[Region]
    ) -> dict[Region, list[Region]]:
        """The faces that are painted with a body. DeepPrivacy2 does so for all that it can."""
        bodies = [each for each in generated if each.detection.subject == "bodies"]
        joined: dict[Region, list[Region]] = {}
        if bodies and ("faces" not in self.inpainters or self.inpainters["bodies"].crop):
            for face in regions:
                if face.detection.subject == "faces" and (body := body_under(face, bodies)):
                    joined.setdefault(body, []).append(face)
        return joined

    def _with_keypoints(self, original: np.ndarray, holes: list[Hole]) -> list[Hole]:
        posed = [each for each in holes if each.detection.subject in self._posed]
        found = self._keypoints(original, [each.detection for each in posed]) if posed else []
        points = dict(zip(posed, found, strict=True))
        return [replace(each, keypoints=points.get(each)) for each in holes]

    def paint(self, pixels: np.ndarray, plan: Plan, seed: Callable[[Region], int]) -> None:
        """Fill the holes in place, in their order."""
        for each in plan.holes:  # Grey out everyone first, so the generator sees no neighbour.
            pixels[each.slices][each.mask] = GREY
        for each in plan.holes:
            patch = self._generate(pixels, each, seed(each))
            np.copyto(pixels[each.slices], patch, where=each.mask[..., None])

    def _generate(self, pixels: np.ndarray, hole: Hole, seed: int) -> np.ndarray:
        inpainter, job = self.inpainters[hole.detection.subject], self.job
        if hole.detection.mask is None and not (inpainter.knows_boxes or self._warned_of_boxes):
            self._warned_of_boxes = True
            log.warning(
                "the generator was trained on outlines and is given boxes. People are hidden, but "
                "it paints no likeness of a person. Set bodies.shape=outline, use detections with "
                "masks, or train it with task.data.boxes=0.5."
            )
        (height, width), crop = inpainter.size, hole.crop
        hidden = reframe(hole.mask, hole.window, crop)
        seen = reframe(pixels, (0, 0, pixels.shape[1], pixels.shape[0]), crop)
        seen[hidden] = GREY  # before resizing, which would spread the person beyond the hole
        small = np.array(Image.fromarray(seen).resize((width, height), _BILINEAR))
        person = Image.fromarray(reframe(hole.person.mask, hole.person.window, crop))
        [painted] = inpainter.paint(
            small[None],
            stretch(hidden, width, height)[None],
            [seed],
            job.truncation,
            job.multi_modal,
            keypoints=None if hole.keypoints is None else _within(hole.keypoints, crop)[None],
            outlines=np.asarray(person.resize((width, height), Image.Resampling.NEAREST))[None],
        )
        large = Image.fromarray(painted).resize(hidden.shape[::-1], Image.Resampling.BICUBIC)
        return np.asarray(large)[slices(hole.window, crop)]


def _within(keypoints: np.ndarray, crop: Window) -> np.ndarray:
    """Keypoints as fractions of a crop. Those outside it are not visible."""
    places = (keypoints[:, :2] - crop[:2]) / np.subtract(crop[2:], crop[:2])
    inside = ((places >= 0) & (places <= 1)).all(1)
    return np.column_stack([places, inside & (keypoints[:, 2] > 0)])
