"""The network: one backbone, perhaps a projection head, and a head for each routine."""

from collections.abc import Collection
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from modelyard.engine.distributed.layers import batch_norms
from modelyard.errors import InputError
from modelyard.tasks.image.multitask.segmentation_head import SegmentationHead, pooled_and_maps
from modelyard.vision.backbones import backbone
from modelyard.vision.spec import ImageCard
from modelyard.vision.trunk import Trunk

EMBEDDING = "backbone.embedding"


class RoutineCard(TypedDict, total=False):
    """What is stored of one routine. After `labels` come the keys of each kind."""

    name: str
    type: str
    held_out: str | None
    labels: list[str]
    probe: bool
    columns: list[str]
    listed: bool
    threshold: float
    mean: list[float]
    scale: list[float]
    ignore: int | None
    never_predicted: int | None
    label_map: dict[str, Any]


class MultitaskCard(ImageCard):
    """What a multitask model stores with its weights."""

    projection: dict[str, int] | None
    routines: list[RoutineCard]


class Head(nn.Linear):
    """A linear head that always computes in fp32."""

    def forward(self, features: Tensor) -> Tensor:
        # In fp32 whatever the backbone ran in: a linear probe's weights can be large.
        with torch.autocast(features.device.type, enabled=False):
            return nn.functional.linear(features.float(), self.weight.float(), self.bias.float())


class MultitaskModel(Trunk):
    """One backbone, perhaps a projection head, and a head for each routine."""

    def __init__(self, card: MultitaskCard, source: str | None = None, dropout: float = 0):
        super().__init__(card, source)
        self.cards = {each["name"]: each for each in card["routines"]}
        self.dropout = nn.Dropout(dropout)
        self.projection = nn.Sequential()
        self.read_layer, read_width = 0, self.width
        if shape := card["projection"]:
            self.projection.extend(self._projection(shape["layers"], shape["size"]))
            self.read_layer = shape["read_layer"]
            read_width = shape["size"] if self.read_layer == shape["layers"] > 0 else self.width
        self.heads = nn.ModuleDict()
        for name, each in self.cards.items():
            if hasattr(self.heads, name):
                raise InputError(f"task.routines: torch uses the name {name} itself. Rename it.")
            if each["type"] == "segment":
                widths = self._map_widths(card["input"]["size"])
                self.heads[name] = SegmentationHead(widths, len(each["labels"]), dropout)
            elif each.get("probe", True):
                self.heads[name] = head = Head(read_width, len(each["labels"]))
                backbone.initialise_head(card["backbone"], head)

    def _projection(self, layers: int, size: int) -> list[nn.Module]:
        like: Any = next(iter(batch_norms(self.backbone)), nn.BatchNorm1d(1))
        blocks: list[nn.Module] = []
        for number in range(1, layers + 1):
            width = size if number == layers else self.width
            norm = nn.BatchNorm1d(width, like.eps, like.momentum)
            block = nn.Sequential(nn.Linear(self.width, width, bias=False), norm)
            if number == layers:
                norm.register_parameter("bias", None)
            else:
                block.append(nn.ReLU())
            blocks.append(block)
        return blocks

    @torch.no_grad()
    def _map_widths(self, size: int) -> list[int]:
        _, maps = pooled_and_maps(self.backbone.eval(), torch.zeros(1, 3, size, size))
        return [each.shape[1] for each in maps]

    def fix_projection_statistics(self) -> None:
        self._frozen += batch_norms(self.projection)

    def project(self, features: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
        """From the output of one layer of the projection head to that of a later one."""
        for block in list(self.projection)[start:stop]:
            features = block(features)
        return features

    def run(self, pixels: Tensor, names: Collection[str]) -> tuple[Tensor, dict[str, Tensor]]:
        """From one pass: the pooled features, and the output of each named head."""
        dense = [name for name in names if isinstance(self.heads[name], SegmentationHead)]
        features, maps = (
            pooled_and_maps(self.backbone, pixels) if dense else (self.features(pixels), [])
        )
        pooled = features[:, : self.width] if self.layers else features
        outputs = {name: self.heads[name](maps, pixels.shape[-2:]) for name in dense}
        return pooled, outputs | self._linear(features, [n for n in names if n not in dense])

    def _linear(self, features: Tensor, names: Collection[str]) -> dict[str, Tensor]:
        outputs = {name: self.rich[name](features) for name in names if name in self.rich}
        if linear := [name for name in names if name not in outputs]:
            pooled = features[:, : self.width] if self.layers else features
            read = self.dropout(self.project(pooled, stop=self.read_layer))
            outputs |= {name: self.heads[name](read) for name in linear}
        return outputs

    def logits(self, features: Tensor, head: str) -> Tensor:
        return self._linear(features, [head])[head]

    def pooled_and_outputs(self, pixels: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        pooled, outputs = self.run(pixels, list(self.heads))
        for name, each in self.cards.items():
            if each["type"] == "regress":
                scale, mean = outputs[name].new_tensor([each["scale"], each["mean"]])
                outputs[name] = outputs[name] * scale + mean
        outputs[EMBEDDING] = pooled
        return pooled, tuple(outputs[name] for name in output_names(self.cards.values()))

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """What `output_names` lists. Regression comes in the targets' own units."""
        return self.pooled_and_outputs(pixels)[1]

    def used_by(self, names: Collection[str]) -> nn.Module:
        """The parts that these routines train, with their heads under `head`."""
        kinds = {self.cards[name]["type"] for name in names}
        depth = None if "contrastive" in kinds else 0 if kinds == {"segment"} else self.read_layer
        heads = nn.ModuleList(self.heads[name] for name in names if name in self.heads)
        projection = nn.ModuleList(list(self.projection)[:depth])
        return nn.ModuleDict({"backbone": self.backbone, "projection": projection, "head": heads})


def output_names(cards: Collection[RoutineCard]) -> list[str]:
    """Each routine that has a head, and after contrastive training the pooled features."""
    names = [each["name"] for each in cards if each.get("probe", True)]
    return [*names, EMBEDDING] if any(each["type"] == "contrastive" for each in cards) else names
