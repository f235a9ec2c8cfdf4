"""The `task.discriminator` section."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, JsonValue, PositiveFloat, PositiveInt, model_validator

from modelyard.config.paths import NameOrPath
from modelyard.config.section import Section
from modelyard.vision.config import Pixels


class BackboneConfig(Section):
    """A frozen network whose features a projected discriminator reads. A name alone is `name`."""

    shorthand = "name"

    name: NameOrPath
    """A timm name, or the hub id or folder of a timm model: a CNN or a vision transformer."""
    size: tuple[Pixels, Pixels] | None = None
    """Images are resized to this for it. By default it sees them at `task.image_size`."""
    stages: Annotated[int, Field(ge=1, le=4)] = 4
    """How many of its four feature maps are scored, from the finest. Later layers are not run."""
    pretrained: bool = True
    """Use the published weights. Otherwise they are random."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """Arguments for timm's model."""
    mean: tuple[float, float, float] | None = None
    """Subtracted from red, green and blue, which run from 0 to 1. By default the model's own."""
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    """Each colour is divided by this, after `mean` is subtracted. By default the model's own."""


class BlurConfig(Section):
    """A blur of the discriminator's input that fades out. A number alone is `images`."""

    shorthand = "images"

    images: PositiveInt
    """The blur falls linearly to nothing over this many training images."""
    sigma: PositiveFloat = 4
    """Its width at the start, in pixels."""


class ProjectedConfig(Section):
    """Patch heads on random projections of frozen backbones' features, as in TriA-GAN."""

    backbones: Annotated[tuple[BackboneConfig, ...], Field(min_length=1)]
    """Each has heads of its own, and their losses are added."""
    width: PositiveInt = 64
    """Channels of the finest projected map. They double with each stage."""
    head_width: PositiveInt = 512
    """Channels of each trained head."""
    augment: tuple[Literal["color", "cutout"], ...] = ("color", "cutout")
    """DiffAugment's changes to real and painted images."""
    blur: BlurConfig | None = None
    """A blur at the start of training."""


class DiscriminatorConfig(Section):
    """StyleGAN2's discriminator, or with `projected` TriA-GAN's. A number alone is `width`."""

    shorthand = "width"

    former_defaults: ClassVar = {"strided_groups": False, "projected": None}

    width: PositiveInt = 80
    """Channels at full resolution. They double with each block."""
    max_multiplier: PositiveInt = 8
    """No block has more than this many times `width` channels."""
    min_size: PositiveInt = 4
    """The image is halved until its long side is below twice this."""
    clamp: PositiveFloat | None = 256
    """Activations are limited to plus or minus this."""
    condition: bool = True
    """Also give the discriminator the masked image and the mask."""
    embedding: bool = False
    """Also give the discriminator the body's surface embedding (CSE)."""
    legacy_skips: bool = True
    """Activate the residual skips, as DeepPrivacy2's configs do."""
    group: PositiveInt = 4
    """How many neighbouring samples the minibatch standard deviation is taken over."""
    strided_groups: bool = False
    """Group samples that are evenly spaced in a device's batch, as DeepPrivacy2 does, instead of
    neighbours. The result then depends on how a step is split."""
    projected: ProjectedConfig | None = None
    """Use a projected discriminator instead. It takes none of the keys above."""

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        changed = self.model_dump(exclude_defaults=True, exclude={"projected"})
        if self.projected and changed:
            raise ValueError(f"a projected discriminator does not use {', '.join(changed)}")
        return self
