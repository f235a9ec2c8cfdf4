"""What the generators share: their inputs, the mapping network, and keeping the known pixels."""

import torch
from torch import Tensor, nn

from modelyard.errors import InputError
from modelyard.tasks.inpaint.model.conditioning import Conditioning
from modelyard.tasks.inpaint.model.generator_config import GeneratorConfig
from modelyard.tasks.inpaint.model.layers import Dense, widths
from modelyard.tasks.inpaint.model.pose import PARTS, keypoint_maps, limb_maps


class MappingNetwork(nn.Module):
    """Maps a random latent z to a style w."""

    def __init__(self, z_size: int, w_size: int) -> None:
        super().__init__()
        self.first = Dense(z_size, w_size, active=True, rate=0.01)
        self.second = Dense(w_size, w_size, active=True, rate=0.01)

    def forward(self, z: Tensor) -> Tensor:
        # Run in fp32: the step that path length takes along w is too small for half precision.
        with torch.autocast(z.device.type, enabled=False):
            return self.second(self.first(z * (z.square().mean(1, keepdim=True) + 1e-8).rsqrt()))


class BaseGenerator(nn.Module):
    """A U-Net that fills the hole of a crop, in a style that is mapped from a latent."""

    def __init__(self, config: GeneratorConfig, size: tuple[int, int], embedding: int) -> None:
        """`embedding` is the width of the data's surface embedding."""
        super().__init__()
        self.config = config
        self.channels = widths(config.width, config.max_multiplier, config.min_size, size)
        halvings = len(self.channels) - 2
        step = 2**halvings
        if size[0] % step or size[1] % step or size[0] * size[1] < 2 * step**2:
            raise InputError(
                f"the generator halves {size[0]}x{size[1]} crops {halvings} times, so both sides "
                f"must be multiples of {step}, with more than one pixel left. Change "
                "task.image_size, or raise task.generator.min_size."
            )
        self.hint_channels = [
            2 if config.outline else 0,
            embedding + 1 if config.embedding else 0,
            len(config.keypoints),
            PARTS if config.limbs else 0,
        ]
        self.mapping = MappingNetwork(config.z_size, config.w_size)

    def forward(self, inputs: Conditioning, z: Tensor) -> Tensor:
        return self.decode(inputs, self.encode(inputs), self.mapping(z))

    def encode(self, inputs: Conditioning) -> list[Tensor]:
        """The features that do not depend on the style. `decode` can reuse them."""
        raise NotImplementedError

    def decode(self, inputs: Conditioning, encoded: list[Tensor], w: Tensor) -> Tensor:
        raise NotImplementedError

    def hints(self, inputs: Conditioning) -> list[Tensor]:
        """The maps that tell of the hidden person, in the order of `hint_channels`."""
        config, (height, width), maps = self.config, inputs.mask.shape[2:], []
        if config.outline:
            outline = inputs.mask if inputs.outline is None else inputs.outline
            maps += [outline, ~outline]
        if config.embedding:
            assert inputs.surface is not None
            maps.append(inputs.surface)
        if config.keypoints:
            assert inputs.keypoints is not None
            chosen = inputs.keypoints[:, list(config.keypoints)]
            maps.append(keypoint_maps(chosen, height, width, config.round_keypoints))
        if config.limbs:
            assert inputs.keypoints is not None
            maps.append(limb_maps(inputs.keypoints, height, width))
        return maps

    def compose(self, inputs: Conditioning, painted: Tensor) -> Tensor:
        """The network's output as the finished crop."""
        x = painted.float()
        if self.config.scale_grad and x.requires_grad:
            holes = (~inputs.mask).sum((1, 2, 3), keepdim=True).clamp(min=1)
            x = x.detach() + (x - x.detach()) * (inputs.mask[0].numel() / holes)
        return torch.where(inputs.mask, inputs.condition, x) if self.config.mask_output else x
