"""The part of a card that every image model has: how to build its backbone and its input."""

from typing import Any, Literal, NotRequired, TypedDict

from modelyard.data.media.depth import Window
from modelyard.runs.weights import BaseCard


class BackboneSpec(TypedDict):
    """All that builds a backbone offline."""

    library: str
    architecture: str
    options: dict[str, Any]
    group_norm: NotRequired[bool]


class InputSpec(TypedDict):
    """How an image becomes the model's input, in evaluation and prediction."""

    decode_size: int | None
    jpeg_draft: NotRequired[bool]
    """Absent in the cards of release 0.2.0, which always decoded in draft mode."""
    window: NotRequired[list[float]]
    """The values of 16-bit and float images that become black and white, if not the usual."""
    crop: float | Literal["whole"]
    size: int
    interpolation: str
    mean: list[float]
    std: list[float]


class BaseModelRef(TypedDict):
    """The pretrained weights that a run started from."""

    name: str
    revision: str | None


class Layer(TypedDict):
    """A module inside the backbone, whose mean output a head reads too."""

    module: str
    width: int


class RichHeadSpec(TypedDict):
    """The shape of a head that predicts in place of a linear one on the backbone's output."""

    inputs: int
    outputs: int
    centres: int
    """How many training images' features it holds. A linear head has none."""


class UnknownSpec(TypedDict):
    """What tells a head's unknown images."""

    references: int
    """How many training images' features the weights hold."""
    rate: float
    """The share of ordinary images that may be called unknown."""
    held_out: list[float]
    """The distances of ordinary images, rising."""


class ImageCard(BaseCard):
    """What all image tasks store with their weights."""

    backbone: BackboneSpec
    input: InputSpec
    base: NotRequired[BaseModelRef]
    layers: NotRequired[list[Layer]]
    rich_heads: NotRequired[dict[str, RichHeadSpec]]
    unknown: NotRequired[dict[str, UnknownSpec]]
    temperatures: NotRequired[dict[str, float]]
    """By head, what its weights were divided by after training."""
    audit: NotRequired[dict[str, dict[str, int]]]
    """By head, the number of findings of each kind."""


def has_draft(spec: InputSpec) -> bool:
    return spec.get("jpeg_draft", True)


def window_of(spec: InputSpec) -> Window | None:
    return (window[0], window[1]) if (window := spec.get("window")) else None
