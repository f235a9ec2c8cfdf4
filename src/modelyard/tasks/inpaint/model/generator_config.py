"""The `task.generator` section."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from modelyard.config.section import Section


class GeneratorConfig(Section):
    """A StyleGAN U-Net. A number alone is `width`."""

    shorthand = "width"

    width: PositiveInt = 64
    """Channels at full resolution. They double with each block."""
    max_multiplier: PositiveInt = 8
    """No block has more than this many times `width` channels."""
    min_size: PositiveInt = 8
    """The image is halved while its long side stays at least this."""
    middle_blocks: NonNegativeInt = 0
    """Extra residual blocks between encoder and decoder."""
    z_size: PositiveInt = 512
    """The length of the random latent."""
    w_size: PositiveInt = 512
    """The length of the style vector that the latent is mapped to."""
    clamp: PositiveFloat | None = 256
    """Activations are limited to plus or minus this."""
    embedding: bool = False
    """Condition on the body's surface embedding (CSE). The data needs vertices."""
    keypoints: tuple[Annotated[int, Field(ge=0, le=16)], ...] = ()
    """Condition on these keypoints, by their COCO index."""
    mask_output: bool = True
    """Keep the known pixels, and use the network's output in the hole only."""
    scale_grad: bool = True
    """Divide each sample's gradient by the fraction of its pixels that are in the hole."""
    legacy_skips: bool = False
    """As in the first DeepPrivacy2 models: activated residual skips, and U-Net gain sqrt(1/2)."""
