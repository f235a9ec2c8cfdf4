"""Keeps a padded convolution's input at least as wide as its stride.

On a narrower one, oneDNN's weight gradient in bf16 holds uninitialised memory. A ResNet's last
stage gets such an input from images of 16 pixels or fewer.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional


def _widen(layer: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> Any:
    """The added zeros lie where the layer's own padding does, so its output stays the same."""
    x, *others = *args, *kwargs.values()
    missing = layer.stride[1] - x.shape[-1]
    return ((functional.pad(x, (0, missing)),), {}) if missing > 0 and not others else None


def guard(model: nn.Module) -> None:
    for layer in model.modules():
        # With more padding than this, a wider input would give a wider output.
        if (
            isinstance(layer, nn.Conv2d)
            and layer.stride[1] > 1
            and layer.padding_mode == "zeros"
            and not isinstance(layer.padding, str)  # which with a stride can only be `valid`
            and 0 < 2 * layer.padding[1] <= layer.dilation[1] * (layer.kernel_size[1] - 1)
        ):
            layer.register_forward_pre_hook(_widen, with_kwargs=True)
