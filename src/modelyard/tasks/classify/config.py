"""The `task` section of a classifier."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
)

from modelyard.data.config import DataConfig
from modelyard.engine.config import TaskConfig
from modelyard.vision.config import AugmentConfig, ModelConfig, Pixels, Portion, Tune


class ClassifyConfig(TaskConfig):
    """One label for each image."""

    data_keys = ("data.train", "data.val", "data.test", "data.on_error")

    type: Literal["classify"] = "classify"
    """The task."""
    data: DataConfig
    """The images. A location alone is `train`."""
    model: ModelConfig = ModelConfig()
    """The backbone. A word alone is its name."""
    tune: Tune = "auto"
    """What is trained: `head`, `last:N` stages and the head, `full`, or `auto`."""
    solve_head: bool | Literal["auto"] = "auto"
    """Fit the head on frozen features before any step. `auto`: for a pretrained backbone, unless
    `init_from` brings a head, or more than 100,000 images are about to be fine-tuned on."""
    head_l2: PositiveFloat = 10
    """The solved head minimises the summed loss plus half this times its squared weights."""
    freeze_batchnorm: bool | Literal["auto"] = "auto"
    """Train with BatchNorm's stored statistics. `auto` does after a solved head, which was fitted
    to them and fails on a batch's own."""
    image_size: Pixels | Literal["auto"] = "auto"
    """The side of the model's input. `auto` is the model's own, or from scratch the images' if
    they are smaller."""
    eval_crop: Portion = 1.0
    """The share of the short side that the centre crop of evaluation and prediction keeps."""
    decode_size: Pixels | Literal["auto"] = "auto"
    """Larger images are reduced to this short side as they are read, and cached so. `auto` is
    8/7 of `image_size`, or more if `eval_crop` needs it."""
    augment: AugmentConfig = AugmentConfig()
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0
    """The share of each target that is spread over all classes."""
    class_weights: Literal["balanced"] | dict[str, NonNegativeFloat] | None = None
    """Weights on the training loss by class name (1 if not named), or `balanced`."""
