"""The anonymiser's `generator` section."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from modelyard.config.paths import NameOrPath
from modelyard.config.section import Section
from modelyard.tasks.inpaint.checkpoint.config import CheckpointConfig

ADDED_KEYS: dict[str, Any] = {
    "generator.keypoints": False,
    "generator.pose": "usyd-community/vitpose-base-simple",
    "generator.pose_threshold": 0.3,
    **{
        f"generator.{subject}.{key}": None
        for subject in ("bodies", "faces")
        for key in CheckpointConfig.model_fields
    },
}


class GenerateConfig(Section):
    """Settings for the method `generate`."""

    keypoints: bool = True
    """Give each person's keypoints to a generator that takes them: those in `detections`, or else
    those that `pose` finds. The generated person then keeps the real one's pose."""
    pose: NameOrPath | None = "usyd-community/vitpose-base-simple"
    """A hub id or folder of a transformers ViTPose model, or null for none. If this is not set and
    it cannot be loaded, the keypoints are marked unknown, with a warning."""
    pose_threshold: Annotated[float, Field(ge=0, le=1)] = 0.3
    """The lowest score at which a keypoint from `pose` counts as visible."""
    bodies: CheckpointConfig = CheckpointConfig()
    """The settings of a DeepPrivacy2 checkpoint for bodies."""
    faces: CheckpointConfig = CheckpointConfig()
    """The settings of a DeepPrivacy2 checkpoint for faces."""

    @model_validator(mode="after")
    def _crops_suit(self) -> Self:
        if self.bodies.crop not in (None, "fdh") or self.faces.crop == "fdh":
            raise ValueError("crop is fdh for bodies, and fdf256 or fdf128 for faces")
        return self
