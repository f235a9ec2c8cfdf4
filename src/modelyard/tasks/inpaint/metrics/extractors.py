"""The pretrained networks through which images are compared."""

import importlib.util
import io
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from modelyard import hub
from modelyard.errors import InputError, import_extra
from modelyard.tasks.inpaint.config import NetworksConfig
from modelyard.tasks.inpaint.model.conditioning import quantise
from modelyard.vision.config import ModelConfig

_CLIP_COLOURS = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_IMAGENET_COLOURS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_VGG_TAPS = (3, 8, 15, 22, 29)  # the last ReLU at each resolution


class Extractor(nn.Module):
    """Maps each image in [-1, 1] to a feature vector."""

    def distance(self, first: Tensor, second: Tensor) -> Tensor:
        """One minus the cosine, in a form that is exact for tiny angles."""
        return (functional.normalize(first) - functional.normalize(second)).square().sum(1) / 2


def _standardise(images: Tensor, colours: Sequence[Sequence[float]]) -> Tensor:
    mean, std = images.new_tensor(colours)[..., None, None]
    return ((images + 1) / 2 - mean) / std


class Pooled(Extractor):
    """A backbone's pooled features of images that are resized to `size`."""

    def __init__(self, network: nn.Module, size: Sequence[int], colours: Any) -> None:
        super().__init__()
        self.network, self.size, self.colours = network, tuple(size), colours

    def forward(self, images: Tensor) -> Tensor:
        images = functional.interpolate(images, self.size, mode="bicubic", antialias=True)
        output = self.network(_standardise(images, self.colours))
        return getattr(output, "image_embeds", output)


class Inception(Extractor):
    """torch-fidelity's port of the network that FID is defined on. It resizes by itself."""

    def __init__(self, weights: str | None) -> None:
        super().__init__()
        module = import_extra("torch_fidelity.feature_extractor_inceptionv3", "fid", "Inception")
        # The library would unpickle the file unsafely, so it gets a checked copy.
        if weights:
            state = torch.load(weights, map_location="cpu", weights_only=True)
        else:
            state = torch.hub.load_state_dict_from_url(module.URL_INCEPTION_V3, weights_only=True)
        checked = io.BytesIO()
        torch.save(state, checked)
        checked.seek(0)
        self.network = module.FeatureExtractorInceptionV3("inception", ["2048"], checked)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(quantise(images).contiguous())[0]


class Lpips(Extractor):
    """VGG16's activations, weighted so that LPIPS is their squared distance."""

    def __init__(self, features: nn.Sequential) -> None:
        super().__init__()
        self.features = features[: _VGG_TAPS[-1] + 1]
        # torchmetrics ships the learned weights of the channels, and is slow to import.
        found = importlib.util.find_spec("torchmetrics")
        origin = found.origin if found else import_extra("torchmetrics", "fid", "LPIPS").__file__
        path = Path(str(origin)).parent / "functional/image/lpips_models/vgg.pth"
        heads = torch.load(path, map_location="cpu", weights_only=True)
        self.heads = nn.ParameterList(heads[f"lin{n}.model.1.weight"].sqrt() for n in range(5))

    def forward(self, images: Tensor) -> Tensor:
        if min(images.shape[2:]) < 16:
            raise InputError("LPIPS needs a task.image_size of at least 16 pixels each way.")
        x, parts = _standardise(images, _IMAGENET_COLOURS), list[Tensor]()
        for number, layer in enumerate(self.features):
            x = layer(x)
            if number in _VGG_TAPS:
                weights = self.heads[len(parts)] / math.sqrt(x.shape[2] * x.shape[3])
                parts.append((functional.normalize(x, eps=1e-10) * weights).flatten(1))
        return torch.cat(parts, 1)

    def distance(self, first: Tensor, second: Tensor) -> Tensor:
        return (first - second).square().sum(1)


def _backbone(name: str, size: tuple[int, int]) -> Pooled:
    from modelyard.vision.backbones import backbone  # timm takes seconds to import

    info = backbone.look_up(ModelConfig(name=name))
    side = info.size
    spec, shape = info.spec(side, any_size=False), [side, side]
    if info.fixed_size and "dinov2" in info.architecture:
        # DINOv2 handles any shape, so keep the crop's aspect ratio.
        shape = [14 * max(1, round(each / max(size) * side / 14)) for each in size]
        spec["options"]["img_size"] = shape
    network, _ = backbone.build(spec, info.source)
    return Pooled(network, shape, (info.mean, info.std))


def _clip(name: str) -> Pooled:
    with hub.loading("transformers", "CLIP") as library:
        kind = library.CLIPVisionModelWithProjection
        network = hub.load(kind, name, part=True, dtype=torch.float32)
    return Pooled(network, [network.config.image_size] * 2, _CLIP_COLOURS)


def _lpips(name: str) -> Lpips:
    network: Any = _backbone(name, (224, 224)).network
    if type(network).__name__ != "VGG" or len(network.features) != _VGG_TAPS[-1] + 2:
        raise InputError(f"{name} is not timm's VGG16")
    return Lpips(network.features)


def load(network: str, config: NetworksConfig, size: tuple[int, int]) -> Extractor:
    """The network of that key in the config. Raises InputError with the first line of the cause."""
    source = getattr(config, network)
    special: dict[str, Callable[[Any], Extractor]]
    special = {"inception": Inception, "clip": _clip, "vgg": _lpips}
    try:
        extractor = special[network](source) if network in special else _backbone(source, size)
    except Exception as error:  # each library has its own errors for a failed download
        raise InputError(hub.cause_of(error).removeprefix("task.model: ")) from error
    return extractor.eval().requires_grad_(False)
