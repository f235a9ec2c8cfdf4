"""The keypoints of the people to generate: the user's own, or else a pose model's."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from modelyard.anonymizer.generator_config import GenerateConfig
from modelyard.console import log
from modelyard.data.media.regions import Box, Detection
from modelyard.errors import InputError

if TYPE_CHECKING:
    from modelyard.anonymizer.generate.pose import PoseModel

_UNKNOWN = "People are still hidden, but look worse, since their keypoints are marked unknown."
_COCO_LENGTHS = {"bodies": (17,), "faces": (3, 7, 17)}  # Five points are a face model's own.


class KeypointFinder:
    """Gives COCO's 17 points as rows of x and y in pixels of the image, and 1 if visible."""

    def __init__(self, config: GenerateConfig, device: str) -> None:
        self.config, self.device = config, device
        self._warned: set[str] = set()
        # A model that the user names must load now. The default is loaded once it is needed.
        self._named = self._load() if "pose" in config.model_fields_set else None

    def __call__(self, pixels: np.ndarray, people: Sequence[Detection]) -> list[np.ndarray]:
        found = [self._given(person) for person in people]
        missing = [number for number, points in enumerate(found) if not points[:, 2].any()]
        if missing and not self.config.pose:
            self._warn(f"Some people have no keypoints, and generator.pose is null. {_UNKNOWN}")
        elif missing and self._model:
            boxes = [_with_shoulders(people[number]) for number in missing]
            for number, points in zip(missing, self._model(pixels, boxes), strict=True):
                found[number] = points
        return found

    def _given(self, person: Detection) -> np.ndarray:
        points, given = np.zeros((17, 3)), person.keypoints
        if given is not None and len(given) not in _COCO_LENGTHS[person.subject]:
            self._warn(f"Keypoints of {person.subject} that are not COCO's 17 are not used.")
        elif given is not None:
            left, top, right, bottom = person.box
            points[: len(given)] = given * (right - left, bottom - top, 1) + (left, top, 0)
            # The head's line starts between the eyes even if they are hidden, when COCO has zeros.
            head = points[:5][points[:5, 2] > 0, :2]
            guess = head.mean(0) if len(head) else (points[5:7, 0].mean(), top)
            points[1:3][points[1:3, 2] == 0, :2] = guess
        return points

    @cached_property
    def _model(self) -> "PoseModel | None":
        try:
            return self._named or self._load()
        except InputError as error:
            log.warning(f"{error}\n{_UNKNOWN}")
            return None

    def _load(self) -> "PoseModel | None":
        from modelyard.anonymizer.generate.pose import PoseModel  # which needs torch

        name = self.config.pose
        return PoseModel(name, self.config.pose_threshold, self.device) if name else None

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)


def _with_shoulders(person: Detection) -> Box:
    """A pose model knows people, so it is shown more than a face."""
    if person.subject != "faces":
        return person.box
    (left, top, right, bottom), side = person.box, person.scale
    return left - side, top - side / 2, right + side, bottom + 2 * side
