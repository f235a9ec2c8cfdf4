"""The networks of an inpainting GAN, and the card that describes them."""

from collections.abc import Mapping
from typing import Any, NotRequired

import torch
from torch import Tensor, nn

from modelyard.data.config import CropRule, Subject
from modelyard.runs.weights import BaseCard
from modelyard.tasks.inpaint.model.conditioning import Conditioning
from modelyard.tasks.inpaint.model.discriminator import Discriminator
from modelyard.tasks.inpaint.model.discriminator_config import DiscriminatorConfig
from modelyard.tasks.inpaint.model.generator_config import GeneratorConfig
from modelyard.tasks.inpaint.model.projected import ProjectedDiscriminator
from modelyard.tasks.inpaint.model.triagan import TriaGenerator
from modelyard.tasks.inpaint.model.unet import Generator


class InpaintCard(BaseCard):
    """What the GAN stores with its weights."""

    size: list[int]
    subject: Subject
    boxes: NotRequired[bool]
    """Whether it was trained on holes that are boxes."""
    crop: NotRequired[CropRule]
    """How DeepPrivacy2 frames people for it, if it is one of its checkpoints."""
    embed_map: list[int] | None
    stored_condition: bool
    generator: dict[str, Any]
    discriminator: dict[str, Any]
    held_out: NotRequired[str]


class Gan(nn.Module):
    """The networks that a card describes. The data's surface embedding is saved with them."""

    embed_map: Tensor | None
    discriminator: Any

    def __init__(self, card: InpaintCard, discriminator: bool = True) -> None:
        super().__init__()
        size, table = (card["size"][0], card["size"][1]), card["embed_map"]
        embedding = table[1] if table else 0
        generator = GeneratorConfig(**card["generator"])
        kind = TriaGenerator if generator.type == "triagan" else Generator
        self.generator = kind(generator, size, embedding)
        if discriminator:
            config = DiscriminatorConfig(**card["discriminator"])
            if config.projected:
                self.discriminator = ProjectedDiscriminator(config.projected, size)
            else:
                self.discriminator = Discriminator(config, size, embedding)
        self.register_buffer("embed_map", torch.zeros(table) if table else None)

    def inputs(self, batch: Mapping[str, Any]) -> Conditioning:
        return Conditioning.of(batch, self.embed_map)
