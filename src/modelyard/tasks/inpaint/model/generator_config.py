"""The `task.generator` section."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from modelyard.config.section import Section

_TRIAGAN = {
    "middle_blocks": 2, "z_size": 64, "clamp": None, "scale_grad": False, "round_keypoints": True,
}  # fmt: skip
_UNUSED: dict[str, dict[str, Any]] = {
    "stylegan": {"blocks": 2, "layer_scale": True, "noise": True},
    "triagan": {"clamp": None, "legacy_skips": False},
}


class GeneratorConfig(Section):
    """A U-Net with a style. A number alone is `width`."""

    shorthand = "width"
    former_defaults: ClassVar = {
        "type": "stylegan", "outline": False, "limbs": False, "round_keypoints": False,
        **_UNUSED["stylegan"],
    }  # fmt: skip

    type: Literal["stylegan", "triagan"] = "stylegan"
    """DeepPrivacy2's StyleGAN U-Net, or TriA-GAN's. `triagan` changes these defaults:
    `middle_blocks` 2, `z_size` 64, `clamp` null, `scale_grad` false, `round_keypoints` true."""
    width: PositiveInt = 64
    """Channels at full resolution. They double with each level."""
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
    round_keypoints: bool = False
    """Mark the pixel whose corner is nearest to a keypoint, as DeepPrivacy2 does, instead of the
    pixel that it lies in."""
    limbs: bool = False
    """Condition on lines between the 17 keypoints: head, trunk, and each arm and leg."""
    outline: bool = False
    """Condition on the person's own outline within the hole: `maskrcnn_mask.png`."""
    mask_output: bool = True
    """Keep the known pixels, and use the network's output in the hole only."""
    scale_grad: bool = True
    """Divide each sample's gradient by the fraction of its pixels that are in the hole."""
    legacy_skips: bool = False
    """As in the first DeepPrivacy2 models: activated residual skips, and U-Net gain sqrt(1/2)."""
    blocks: PositiveInt = 2
    """`triagan` only: residual blocks at each level."""
    layer_scale: bool = True
    """`triagan` only: scale each residual branch by a learned factor that starts near zero."""
    noise: bool = True
    """`triagan` only: add noise in the decoder. It ties the weights to one image size."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_type(cls, data: Any) -> Any:
        is_triagan = isinstance(data, Mapping) and data.get("type") == "triagan"
        return {**_TRIAGAN, **data} if is_triagan else data

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        for key, default in _UNUSED[self.type].items():
            if getattr(self, key) != default:
                raise ValueError(f"{key} does not apply to a generator of the type {self.type}")
        return self

    @property
    def keypoint_count(self) -> int:
        """How many of COCO's keypoints, from the first, each crop must have."""
        return 17 if self.limbs else max(self.keypoints, default=-1) + 1
