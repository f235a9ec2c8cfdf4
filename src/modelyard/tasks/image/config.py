"""The keys that classify and multitask share."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from modelyard.engine.config import Config, TaskConfig
from modelyard.vision.config import (
    GARDEN_CROP,
    Geometry,
    L2Config,
    ModelConfig,
    Pixels,
    Portion,
    Tune,
)

DATA_KEYS = ("data.train", "data.val", "data.test", "data.exclude", "data.on_error")


class ImageTaskConfig(TaskConfig):
    """A backbone, its input, and how much of it is trained."""

    _reading_keys: ClassVar[tuple[str, ...]] = (
        *("data", "separator", "classes", "foreground"),
        *("image_folder", "mask_folder", "mask_suffix"),
    )
    former_defaults: ClassVar = {
        "geometry": "standard",
        "jpeg_draft": "all",
        "window": None,
        "transform": None,
        "head": "logistic",
        "features": "pooled",
        "audit": False,
        "calibrate": False,
        "unknown": False,
    }

    model: ModelConfig = ModelConfig()
    """The backbone. A word alone is its name. If left out with `init_from`, that run's."""
    tune: Tune = "auto"
    """What is trained: the `head`, the `last:N` stages and the head, or the `full` model. Frozen
    stages keep their BatchNorm statistics. `auto` is full, except that `classify` trains only the
    head of a pretrained model on fewer than 100,000 images."""
    solve_head: bool | Literal["auto"] = "auto"
    """Fit each head to frozen features before any gradient step. `auto` does so for a pretrained
    backbone, unless there are over 100,000 images to fine-tune on, or `init_from`, privacy, a
    projection head or `zero_init` decides how the head starts."""
    head: Literal["auto", "best", "logistic", "ridge", "kernel"] = "auto"
    """The kind of head that is fitted to frozen features. `logistic` is a linear probe with the
    penalty `head_l2`. `ridge` is linear and `kernel` is not; both get their penalty from
    cross-validation, and `best` lets it choose between them too. `ridge` and `kernel` need a run
    with no gradient steps, at least 50 images, and 5 for each class on average. In such a run
    `auto` means `best`. In any other, `auto` and `best` mean `logistic`."""
    features: Literal["auto", "best", "pooled", "layers"] = "auto"
    """What that head reads: the backbone's `pooled` output, or also the means of up to four
    `layers` inside it. `best` lets cross-validation choose, and so does `auto` if the head is
    cross-validated. A private head takes layers if the number of images times epsilon is at least
    2,000."""
    head_l2: PositiveFloat = 10
    """The L2 penalty of a logistic probe, which minimises the summed loss plus half this times its
    squared weights. For regression it counts tenfold."""
    audit: bool | Literal["auto"] = "auto"
    """Look for wrong labels, near-duplicates and outliers in a classifier's data, on the frozen
    backbone's features. `auto` does so if the head is cross-validated, since it then costs
    little."""
    calibrate: bool | Literal["auto"] = "auto"
    """Scale a classifier's final head so that its probabilities fit the validation set. `auto`
    needs 50 validation images, and a held-out loss without `l2` or smoothing. A cross-validated
    head is always calibrated, on the training set."""
    unknown: bool | Annotated[float, Field(gt=0, lt=1)] | Literal["auto"] = "auto"
    """The rate of false alarms: the share of ordinary images that a classifier may call `unknown`.
    False turns the check off. `auto` is 0.05 if there are at least 20 training images. The weights
    then hold the features of up to 3,000 of them."""
    freeze_batchnorm: bool | Literal["auto"] = "auto"
    """Train with BatchNorm's stored statistics. `auto` does so after a linear probe, which was
    fitted to those statistics and does badly with a batch's own."""
    image_size: Pixels | Literal["auto"] = "auto"
    """The side of the model's input. `auto` is the model's own, or less for a classifier of small
    images. From scratch it is then their size. If only a head is fitted, it is twice their size,
    and at least 128."""
    geometry: Geometry = "standard"
    """How images are cropped and resized. `garden` is the way of Model Garden's legacy classifier,
    and `garden_vision` that of its experiments: TensorFlow's random crop, and a bilinear resize
    without antialiasing."""
    eval_crop: Portion | Literal["whole", "auto"] = "auto"
    """The share of the short side that the centre crop of evaluation and prediction keeps, or
    the `whole` image stretched to a square. `auto` is whole with segmentation, size / (size + 32)
    with the geometry `garden`, 0.875 with `garden_vision`, and otherwise 1."""
    jpeg_draft: Literal["train", "all"] = "train"
    """Which large JPEGs are decoded at a fraction of their size, which is faster. With `all`,
    held-out and predicted ones are too, so a file may score a little differently from its decoded
    pixels."""
    window: tuple[float, float] | Literal["auto"] | None = "auto"
    """The values of 16-bit and float images that the model sees as black and white. With null
    they are 0 and 65535, or 0 and 1. `auto` takes the training images' own range, if that is
    under half of the usual one or exceeds it."""
    transform: str | None = None
    """A description of the `transform=` that `modelyard.train` was given. That function sets this
    key itself."""
    l2: L2Config | None = None
    """An L2 term on the layers that a step trains, which a classifier's held-out loss includes
    too. A number alone is its weight."""

    @model_validator(mode="after")
    def _window_rises(self) -> Self:
        if isinstance(self.window, tuple) and self.window[0] >= self.window[1]:
            raise ValueError("window is [black, white], with the lower value first")
        return self


def eval_crop(task: ImageTaskConfig, size: int) -> float | Literal["whole"]:
    if task.eval_crop != "auto":
        return task.eval_crop
    return {"garden": size / (size + 32), "garden_vision": GARDEN_CROP}.get(task.geometry, 1.0)


def asks_for_rich_head(task: ImageTaskConfig) -> bool:
    return task.head in ("ridge", "kernel") or task.features == "layers"


def sets_head_l2(task: ImageTaskConfig) -> bool:
    return task.head_l2 != ImageTaskConfig.model_fields["head_l2"].default


def is_pretrained(config: Config[Any]) -> bool:
    """Whether the backbone starts from published weights or from those of `init_from`."""
    return config.task.model.pretrained or config.init_from is not None
