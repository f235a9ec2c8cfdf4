"""The projected discriminator: patch heads on random projections of frozen backbones' features."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm

from modelyard.errors import InputError
from modelyard.tasks.inpaint.model.augment import diff_augment
from modelyard.tasks.inpaint.model.discriminator_config import BackboneConfig, ProjectedConfig
from modelyard.tasks.inpaint.model.layers import SLOPE
from modelyard.vision.config import ModelConfig

_KEY = "task.discriminator.projected.backbones"


class FrozenBackbone(nn.Module):
    """A timm model's feature maps, from fine to coarse. It stays in evaluation mode."""

    def __init__(self, config: BackboneConfig, size: tuple[int, int]) -> None:
        from timm.models import FeatureListNet  # timm takes seconds to import

        super().__init__()
        self.size, self.pretrained = config.size or size, config.pretrained
        network, self.mean, self.std = _load(config, self.size)
        strides = [stage["reduction"] for stage in network.feature_info]
        self.has_one_scale = len(set(strides)) == 1
        if self.has_one_scale:
            taps = sorted({(len(strides) * quarter - 1) // 4 for quarter in (1, 2, 3, 4)})
        else:
            taps = list(range(len(strides)))[-4:]
        self.taps = taps[: config.stages]
        if not hasattr(network, "forward_intermediates"):  # older families, such as VGG
            network = FeatureListNet(network, self.taps, flatten_sequential=True)
        elif hasattr(network, "prune_intermediate_layers"):
            network.prune_intermediate_layers(self.taps, prune_norm=True)
        self.network = network
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "FrozenBackbone":
        return super().train(False)

    def store_in(self, dtype: torch.dtype) -> None:
        """Autocast would convert frozen weights again at every call."""
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.to(dtype)

    def forward(self, images: Tensor, augment: Sequence[str] = ()) -> list[Tensor]:
        mean, std = images.new_tensor([self.mean, self.std])[..., None, None]
        x = diff_augment(((images + 1) / 2 - mean) / std, augment)
        x = _resized(x, self.size).contiguous(memory_format=torch.channels_last)
        if not hasattr(self.network, "forward_intermediates"):
            return self.network(x)
        return self.network.forward_intermediates(
            x, indices=self.taps, stop_early=True, intermediates_only=True
        )


def _load(config: BackboneConfig, size: tuple[int, int]) -> tuple[Any, Any, Any]:
    """The timm model, and the mean and standard deviation of its input."""
    from modelyard.vision.backbones import backbone

    try:
        info = backbone.look_up(ModelConfig(**config.model_dump(exclude={"size", "stages"})))
        if info.library != "timm":
            raise InputError(f"{_KEY}: {config.name} is not a timm model. Choose one that is.")
        spec = info.spec(max(size), any_size=False)
        patch = backbone.patch_size(spec) or 1
        if size[0] % patch or size[1] % patch:
            raise InputError(
                f"{_KEY}: {config.name} cuts images into patches of {patch} pixels, which do not "
                f"fill {size[0]}x{size[1]}. Give it a `size` whose sides are multiples of that."
            )
        if info.fixed_size:
            spec["options"]["img_size"] = list(size)
        has_weights = config.pretrained and torch.get_default_device().type != "meta"
        network, _ = backbone.build(spec, info.source if has_weights else None)
    except InputError as error:
        message = str(error).partition(" To train from scratch")[0]
        raise InputError(message.replace("task.model", _KEY)) from error
    return network, info.mean, info.std


def _resized(x: Tensor, size: Sequence[int]) -> Tensor:
    if x.shape[2:] == tuple(size):
        return x
    return functional.interpolate(x, tuple(size), mode="bilinear", align_corners=True)


class Projection(nn.Module):
    """Frozen random layers that mix the channels of each map, and then coarse maps into fine."""

    def __init__(self, channels: list[int], width: int, has_one_scale: bool) -> None:
        super().__init__()
        widths = [width << level for level in range(len(channels))]
        self.widths = [width, *widths[:-1]]
        self.channel_mixers = nn.ModuleList(
            _token_mixer(inputs, outputs, level) if has_one_scale else nn.Conv2d(inputs, outputs, 1)
            for level, (inputs, outputs) in enumerate(zip(channels, widths, strict=True))
        )
        self.scale_mixers = nn.ModuleList(
            nn.Conv2d(inputs, outputs, 1)
            for inputs, outputs in zip(widths, self.widths, strict=True)
        )
        self.requires_grad_(False)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        maps: list[Tensor] = []
        for level in reversed(range(len(features))):
            x = self.channel_mixers[level](features[level])
            if maps:  # Where a side is odd, the doubled coarser map is a pixel too large.
                x = x + _resized(maps[0], x.shape[2:])
            doubled = [2 * side for side in x.shape[2:]]
            maps.insert(0, _resized(self.scale_mixers[level](x), doubled))
        return maps


def _token_mixer(inputs: int, outputs: int, level: int) -> nn.Sequential:
    """Gives a transformer's token grid the scale that a CNN's stage has at this level."""
    hidden = max(1, inputs >> max(0, 2 - level))
    layers: list[nn.Module] = [nn.Conv2d(inputs, hidden, 1)]
    if level < 2:
        layers.append(nn.ConvTranspose2d(hidden, hidden, 4 >> level, stride=4 >> level))
    elif level == 3:
        layers.append(nn.Conv2d(hidden, hidden, 3, stride=2, padding=1))
    return nn.Sequential(*layers, nn.Conv2d(hidden, outputs, 1))


def _patch_head(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        spectral_norm(nn.Conv2d(inputs, width, 4, stride=2, padding=1)),
        nn.BatchNorm2d(width),
        nn.LeakyReLU(SLOPE, inplace=True),
        spectral_norm(nn.Conv2d(width, width, 1, bias=False)),
        nn.BatchNorm2d(width),
        nn.LeakyReLU(SLOPE, inplace=True),
        spectral_norm(nn.Conv2d(width, 1, 3, padding=1)),
    )


class Branch(nn.Module):
    """One backbone with its projection, and a trained head for each of its maps."""

    def __init__(
        self, backbone: BackboneConfig, config: ProjectedConfig, size: tuple[int, int]
    ) -> None:
        super().__init__()
        self.augment = config.augment
        self.backbone = FrozenBackbone(backbone, size)
        try:
            features = self.backbone(torch.zeros(1, 3, *size))
            channels = [each.shape[1] for each in features]
            self.projection = Projection(channels, config.width, self.backbone.has_one_scale)
            self.heads = nn.ModuleList(
                _patch_head(inputs, config.head_width) for inputs in self.projection.widths
            )
            with torch.no_grad():
                logits = self.eval()._score(features)
        except (RuntimeError, AssertionError) as error:
            height, width = self.backbone.size
            raise InputError(
                f"{_KEY}: {backbone.name} cannot take {height}x{width} images: {error}\n"
                "Give it another `size`."
            ) from error
        self.grids = [(each.shape[2], each.shape[3]) for each in logits]
        self.train()

    def forward(self, images: Sequence[Tensor]) -> list[Tensor]:
        features = self.backbone(torch.cat(list(images)), self.augment)
        # The heads take one batch at a time, so real and painted images share no statistics.
        batches = zip(*(each.chunk(len(images)) for each in features), strict=True)
        return [torch.cat([x.flatten(1) for x in self._score(each)], 1).float() for each in batches]

    def _score(self, features: Sequence[Tensor]) -> list[Tensor]:
        return [head(x) for head, x in zip(self.heads, self.projection(features), strict=True)]


class ProjectedDiscriminator(nn.Module):
    """Scores the patches of an image through each backbone. It never sees the mask."""

    def __init__(self, config: ProjectedConfig, size: tuple[int, int]) -> None:
        super().__init__()
        self.branches: Any = nn.ModuleList(Branch(each, config, size) for each in config.backbones)

    def forward(self, *images: Tensor) -> list[list[Tensor]]:
        """For each batch in `images` and each backbone, N x cells logits: all its heads' cells."""
        by_backbone = (branch(images) for branch in self.branches)
        return [list(logits) for logits in zip(*by_backbone, strict=True)]

    def features(self, images: Tensor) -> list[Tensor]:
        """The backbones' own feature maps, without augmentation."""
        return [each for branch in self.branches for each in branch.backbone(images)]

    def hole_cells(self, mask: Tensor) -> list[Tensor]:
        """For each backbone, N x cells: 1 where a logit's cell touches the hole, else 0."""
        return [hole_cells(mask, branch.grids) for branch in self.branches]


def hole_cells(mask: Tensor, grids: Sequence[tuple[int, int]]) -> Tensor:
    hole = (~mask).float()
    return torch.cat([functional.adaptive_max_pool2d(hole, grid).flatten(1) for grid in grids], 1)
