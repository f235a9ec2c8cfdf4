"""A head that reads several layers, or compares an image with training images, or both."""

import torch
from torch import Tensor, nn

from modelyard.vision.spec import RichHeadSpec


def gaussian(rows: Tensor, centres: Tensor) -> Tensor:
    """exp(-|a - b|^2 / 2D) for each pair of standardised rows of D numbers."""
    lengths = rows.square().sum(1, keepdim=True) + centres.square().sum(1)
    return ((rows @ centres.T - lengths / 2) / rows.shape[1]).exp()


class RichHead(nn.Module):
    """It is solved and never trained, so all its tensors are buffers."""

    weight: Tensor
    bias: Tensor
    mean: Tensor
    std: Tensor
    centres: Tensor

    def __init__(self, spec: RichHeadSpec) -> None:
        super().__init__()
        self.spec, inputs, centres = spec, spec["inputs"], spec["centres"]
        shapes = {"weight": (spec["outputs"], centres or inputs), "bias": (spec["outputs"],)}
        if centres:
            shapes |= {"mean": (inputs,), "std": (inputs,), "centres": (centres, inputs)}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape))

    @staticmethod
    def spec_of(tensors: dict[str, Tensor]) -> RichHeadSpec:
        outputs, inputs = tensors["weight"].shape
        centres, inputs = tensors["centres"].shape if "centres" in tensors else (0, inputs)
        return {"inputs": inputs, "outputs": outputs, "centres": centres}

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            features = features[:, : self.spec["inputs"]].float()
            if self.spec["centres"]:
                features = gaussian((features - self.mean) / self.std, self.centres)
            return nn.functional.linear(features, self.weight, self.bias)
