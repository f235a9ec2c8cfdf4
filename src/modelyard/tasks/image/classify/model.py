"""The classifier: a backbone and a linear head."""

from typing import NotRequired, TypedDict

import torch
from torch import Tensor, nn

from modelyard.runs.schema import Scores
from modelyard.vision.backbones import backbone
from modelyard.vision.spec import ImageCard
from modelyard.vision.trunk import Trunk


class TeacherSpec(TypedDict):
    """What a model was distilled from, and how."""

    name: str
    model: str
    temperature: float
    weight: float
    similarity: float
    unlabelled: int


class ClassifierCard(ImageCard):
    """What a classifier stores with its weights."""

    classes: list[str]
    held_out: str | None
    feature_norm: NotRequired[float]
    teacher: NotRequired[TeacherSpec]
    linear_scores: NotRequired[Scores]
    """What the linear head scores, where a rich head predicts in its place."""


class Classifier(Trunk):
    """A backbone, dropout and one linear layer."""

    def __init__(self, card: ClassifierCard, source: str | None = None, dropout: float = 0):
        super().__init__(card, source)
        self.feature_norm: float | None = card.get("feature_norm")
        self.dropout = nn.Dropout(dropout)
        self.add_head(card)

    def add_head(self, card: ClassifierCard) -> None:
        """A private head reads the layers itself. Any other leaves them to a rich head."""
        layers = self.layers if self.feature_norm else []
        self._widths = [self.width, *(layer["width"] for layer in layers)]
        self.head = nn.Linear(sum(self._widths), len(card["classes"]))
        backbone.initialise_head(card["backbone"], self.head)

    def classify(self, features: Tensor) -> Tensor:
        return self.rich["head"](features) if self.rich else self.linear(features)

    def linear(self, features: Tensor) -> Tensor:
        # In fp32 whatever the backbone ran in: a linear probe's weights can be large.
        with torch.autocast(features.device.type, enabled=False):
            features = features.float()
            if self.feature_norm:
                features = self._unit_length(features) * self.feature_norm
            elif self.layers:
                features = features[:, : self.width]
            features = self.dropout(features)
            return nn.functional.linear(features, self.head.weight.float(), self.head.bias.float())

    def _unit_length(self, features: Tensor) -> Tensor:
        """Uses no statistic of the training images, which a private run must not keep."""
        pooled, *layers = map(nn.functional.normalize, features.split(self._widths, 1))
        if not layers:
            return pooled
        return torch.cat([pooled, torch.cat(layers, 1) / len(layers) ** 0.5], 1) / 2**0.5

    def logits(self, features: Tensor, head: str) -> Tensor:
        return self.classify(features)

    def pooled_and_outputs(self, pixels: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        features = self.features(pixels)
        return features[:, : self.width], (self.classify(features),)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.classify(self.features(pixels))
