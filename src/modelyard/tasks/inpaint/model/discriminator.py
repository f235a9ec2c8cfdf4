"""StyleGAN2's discriminator."""

from typing import Any

import torch
from torch import Tensor, nn

from modelyard.errors import InputError
from modelyard.tasks.inpaint.model.conditioning import Conditioning, stack
from modelyard.tasks.inpaint.model.discriminator_config import DiscriminatorConfig
from modelyard.tasks.inpaint.model.layers import Conv, Dense, encoder, widths


class Discriminator(nn.Module):
    """StyleGAN2's discriminator, which can also see the generator's conditioning."""

    def __init__(self, config: DiscriminatorConfig, size: tuple[int, int], embedding: int) -> None:
        super().__init__()
        self.config = config
        channels = widths(config.width, config.max_multiplier, config.min_size, size)
        halvings, clamp, last = len(channels) - 2, config.clamp, channels[-1]
        area = (size[0] >> halvings) * (size[1] >> halvings)
        if not area:
            raise InputError(
                f"the discriminator halves {size[0]}x{size[1]} crops {halvings} times, which "
                "leaves nothing. Raise task.discriminator.min_size."
            )
        inputs = 3 + (4 if config.condition else 0) + (embedding + 1 if config.embedding else 0)
        self.stem = nn.Sequential(
            Conv(inputs, config.width, clamp=clamp), Conv(config.width, config.width, clamp=clamp)
        )
        self.blocks = encoder(channels, clamp, config.legacy_skips)
        self.mix = Conv(last + 1, last, clamp=clamp)
        self.hidden, self.score = Dense(last * area, last, active=True), Dense(last, 1)

    def forward(self, inputs: Conditioning, *images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """A row of scores for each batch in `images`, and the output of each block."""
        context: list[Any] = [inputs.condition, inputs.mask] if self.config.condition else []
        context += [inputs.surface] if self.config.embedding else []
        x, features = self.stem(torch.cat([stack([each, *context]) for each in images])), []
        for block in self.blocks:
            x = block(x)
            features.append(x)
        x = self.mix(stack([x, self._minibatch_std(x, len(images))]))
        return self.score(self.hidden(x.flatten(1))).float().view(len(images), -1), features

    def _minibatch_std(self, x: Tensor, batches: int) -> Tensor:
        """The spread within each group of samples. The engine never splits `group` neighbours."""
        group = self.config.group
        shape = (batches, group, -1) if self.config.strided_groups else (-1, group, 1)
        groups = x.float().unflatten(0, shape)
        variance = (groups - groups.mean(1, keepdim=True)).square().mean(1, keepdim=True)
        spread = (variance + 1e-8).sqrt().mean((3, 4, 5), keepdim=True).to(x.dtype)
        return spread.expand_as(groups[:, :, :, :1]).flatten(0, 2)
