"""The config of a backbone, and of the views that it is shown."""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from modelyard.config.paths import NameOrPath
from modelyard.config.section import Section

Probability = Annotated[float, Field(ge=0, le=1)]
Portion = Annotated[float, Field(gt=0, le=1)]
Pixels = Annotated[int, Field(ge=4, le=8192)]
Geometry = Literal["standard", "garden", "garden_vision"]

GARDEN_CROP = 0.875
"""The share of the short side in the centre crop of Garden's experiments."""
DINOV2_SIZE = 168
"""Not the 518 px of its last training phase: docs/heads.md has what other sizes score."""


def _check_tune(value: str) -> str:
    if not re.fullmatch(r"auto|head|full|last:[1-9]\d{0,3}", value):
        raise ValueError(f"{value!r} is none of auto, head, last:N (such as last:2) and full")
    return value


Tune = Annotated[str, AfterValidator(_check_tune)]


class ModelConfig(Section):
    """The backbone. A linear head is put on its pooled features."""

    shorthand = "name"

    name: NameOrPath = "facebook/dinov2-small"
    """A timm name, the hub id or folder of a timm or transformers vision model, or one of Model
    Garden's: garden/resnet50, garden/vgg16, garden/efficientnet-b0 and their like."""
    pretrained: bool = True
    """Start from the published weights."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    """Dropout before the head."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """Arguments for timm's model, such as `drop_path_rate`, or keys of a transformers config.
    Garden's models take `bn_momentum` (torch's: 1 minus Keras'), `bn_eps`, `activation`,
    `drop_rate` and, except for VGG, `drop_path_rate`. With `variant: vision` they are those of
    Garden's experiments, and take `se_ratio` too, and ResNet-RS's `deep_stem`, `pooled_shortcut`
    and `stem_convolution`."""
    mean: tuple[float, float, float] | None = None
    """Subtracted from red, green and blue, which run from 0 to 1. By default the model's own."""
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    """Each colour is divided by this, after `mean` is subtracted. 1/255 gives back the range 0 to
    255. By default the model's own."""


class L2Config(Section):
    """A term on the loss: `weight` times the sum of the squares of trained kernels."""

    shorthand = "weight"

    weight: PositiveFloat
    """The term's coefficient. The gradient is twice this times each weight."""
    biases: Literal["none", "head", "all"] = "none"
    """Which biases count as well. Those of normalisation layers never do."""
    depthwise: bool = True
    """Whether the kernels of depthwise convolutions count."""


class PolicyConfig(Section):
    """Model Garden's AutoAugment and RandAugment."""

    shorthand = "name"

    name: Literal["v0", "simple", "test", "randaugment"] = "v0"
    """One of AutoAugment's three policies, or RandAugment."""
    operations: PositiveInt | None = None
    """For randaugment: how many are drawn for each image; 2 if left out."""
    magnitude: Annotated[float, Field(ge=0, le=30)] | None = None
    """For randaugment: the level of each; 10 if left out."""
    cutout: NonNegativeInt | None = None
    """Half the side of Cutout's square at level 10, in pixels: 100, or 40 for randaugment."""
    translate: NonNegativeInt | None = None
    """The shift at level 10, in pixels: 250, or 100 for randaugment."""

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        if self.name != "randaugment" and (self.operations or self.magnitude is not None):
            raise ValueError("operations and magnitude belong to randaugment")
        return self


class RandAugmentConfig(Section):
    """timm's RandAugment, with operations that grow stronger with the magnitude."""

    shorthand = "magnitude"

    magnitude: Annotated[int, Field(ge=0, le=10)] = 9
    """From 0 to 10."""
    operations: PositiveInt = 2
    """How many are drawn for each image; each is then applied half of the time."""


class AugmentConfig(Section):
    """Random changes to training images. A mask follows its image."""

    former_defaults: ClassVar = {
        **dict.fromkeys(["randaugment", "policy", "mixup", "cutmix", "start_size"]),
        **{"rotate90": False, "color": 0, "brightness": "multiply", "blur": 0},
    }

    crop_scale: tuple[Portion, Portion] | None = (0.35, 1.0)
    """The range of a random-resized crop's area. With null, crop the image as in evaluation."""
    crop_ratio: tuple[PositiveFloat, PositiveFloat] = (0.75, 4 / 3)
    """The range of that crop's width over its height."""
    hflip: Probability = 0.5
    """The chance of a left-right flip."""
    vflip: Probability = 0
    """The chance of an upside-down flip."""
    rotate90: bool = False
    """Turn by a random multiple of 90 degrees, for images that have no up."""
    randaugment: RandAugmentConfig | None = None
    """RandAugment. A number alone is the magnitude."""
    policy: PolicyConfig | None = None
    """Model Garden's AutoAugment or RandAugment. A word alone is the name."""
    color: Annotated[float, Field(ge=0, le=2.5)] = 0
    """The strength s of SimCLR's colour distortion: 80% of images get brightness, contrast and
    saturation within 1 +- 0.8 s and hue within +- 0.2 s, and 20% turn grey. 0 is off."""
    brightness: Literal["multiply", "add"] = "multiply"
    """How `color` changes brightness: as SimCLR v2 does, or as v1 does."""
    blur: Probability = 0
    """The chance of a Gaussian blur, with a sigma from 0.1 to 2 pixels."""
    mixup: PositiveFloat | None = None
    """Mixup's alpha. Neighbours in the batch are mixed, each with its own ratio."""
    cutmix: PositiveFloat | None = None
    """CutMix's alpha. With Mixup as well, each sample gets one of the two."""
    start_size: Pixels | None = None
    """Progressive resizing: start this small, and reach `image_size` for the last quarter."""

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        for key in ("crop_scale", "crop_ratio"):
            if (pair := getattr(self, key)) and pair[0] > pair[1]:
                raise ValueError(f"{key} is [lowest, highest]")
        # Model Garden's files set 1.33, and an override may turn their crops off.
        if self.crop_scale is None and self.crop_ratio not in ((0.75, 4 / 3), (0.75, 1.33)):
            raise ValueError("crop_ratio needs a crop_scale")
        if self.brightness == "add" and not self.color:
            raise ValueError("brightness needs a color strength")
        if self.policy and self.randaugment:
            raise ValueError("give policy or randaugment, not both")
        return self

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)
