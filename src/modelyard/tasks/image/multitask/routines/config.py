"""The config of each kind of routine: its data, its views and its loss."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from modelyard.config.section import Section
from modelyard.data.config import DataConfig, FilesConfig, TableConfig
from modelyard.vision.config import AugmentConfig, Portion, Probability

_Text = Annotated[str, Field(min_length=1)]
_MaskValue = Annotated[int, Field(ge=0)] | _Text


class ContrastiveAugmentConfig(AugmentConfig):
    """The random changes that make an image's two views. The defaults are SimCLR's."""

    former_defaults: ClassVar = {"color": 1, "blur": 0.5}

    crop_scale: tuple[Portion, Portion] | None = (0.1, 1.0)
    """The range of a random-resized crop's area. With null, crop the image as in evaluation."""
    color: Annotated[float, Field(ge=0, le=2.5)] = 1
    """The strength of SimCLR's colour distortion. 0 is off."""
    blur: Probability = 0.5
    """The chance of a Gaussian blur, with a sigma from 0.1 to 2 pixels."""

    @model_validator(mode="after")
    def _views_show_one_image(self) -> Self:
        if self.mixes:
            raise ValueError("a contrastive view shows one image. Remove mixup and cutmix.")
        return self


class _Supervised(Section):
    """The keys of routines that learn from one view of an image."""

    augment: AugmentConfig | None = None
    """By default a random crop and a flip. Regression gets neither, since they could change its
    targets, and nor do the routines that share a pass with it."""


class _Labelled(Section):
    """The keys of routines whose images have one class each."""

    data: DataConfig
    """The images, in any form that a classifier reads. A location alone is `train`."""
    top_k: Annotated[int, Field(ge=2)] = 5
    """Evaluation also says how often the label is among this many guesses."""
    zero_init: bool = False
    """Start the linear classifier at zero, not at random."""


class ClassifyKeys(_Supervised, _Labelled):
    """One label for each image."""

    former_defaults: ClassVar = {"class_weights": None}

    type: Literal["classify"]
    """The kind of head."""
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0
    """The share of each target that is spread over all classes."""
    class_weights: Literal["balanced"] | dict[str, NonNegativeFloat] | None = None
    """Weights on the training loss by class name (1 if not named), or `balanced`."""


class MultilabelKeys(_Supervised):
    """Any number of labels for each image."""

    former_defaults: ClassVar = {"separator": ";"}

    type: Literal["multilabel"]
    """The kind of head."""
    data: TableConfig
    """A table with a column of 0 and 1 for each label, or with one column that lists labels."""
    separator: Annotated[str, Field(min_length=1)] = "auto"
    """The separator between labels in one cell. `auto` finds a semicolon, a bar, a comma or a
    space, and warns where a comma or a space may instead be part of a name."""
    threshold: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """A label is predicted if its probability is at least this."""


class RegressKeys(_Supervised):
    """Numbers for each image."""

    type: Literal["regress"]
    """The kind of head."""
    data: TableConfig
    """A table with a column for each number."""
    target_range: tuple[float, float] | None = None
    """The lowest and highest value to expect, which then scale the targets in place of the
    training set's mean and standard deviation. A private run needs it."""

    @model_validator(mode="after")
    def _range_rises(self) -> Self:
        if self.target_range and self.target_range[0] >= self.target_range[1]:
            raise ValueError("target_range is [lowest, highest]")
        return self


class SegmentKeys(_Supervised):
    """A class for each pixel."""

    former_defaults: ClassVar = dict.fromkeys(
        ["classes", "image_folder", "mask_folder", "mask_suffix"]
    )

    type: Literal["segment"]
    """The kind of head."""
    data: FilesConfig
    """A folder of images and masks, a VOC or CVAT export, or a COCO file or its folder."""
    image_folder: _Text | None = None
    """The name of the folder of images, if it is not found. For COCO, also a path."""
    mask_folder: _Text | None = None
    """The name of the folder of masks, if it is not found or there are several."""
    mask_suffix: _Text | None = None
    """The end of a mask's name before the extension, such as `_labelIds`. It is needed if an image
    has several masks."""
    classes: dict[_Text, _MaskValue | tuple[_MaskValue, ...]] | None = Field(None, min_length=1)
    """Each class's name with its id, grey level or colour (`"#804080"` or `"128,64,128"`), or a
    list of them, in place of any label map. For COCO, with its categories' names or ids; other
    categories are then background."""
    num_classes: Annotated[int, Field(ge=2, le=32767)] | None = None
    """The number of classes, whose ids count from 0. By default it comes from a label map or from
    the masks."""
    foreground: bool = False
    """Learn two classes: the background, which is the id 0 or black, and everything else."""
    ignore: NonNegativeInt | Literal["auto"] | _Text | None = "auto"
    """The id, colour or class name of pixels that the loss and the scores ignore. `auto` is the id
    255 and VOC's border colour, unless they are classes or `foreground` is set."""

    @field_validator("classes", mode="before")
    @classmethod
    def _colours_are_quoted(cls, classes: Any) -> Any:
        if isinstance(classes, dict) and None in classes.values():
            raise ValueError('a class has no value. Put a colour in quotes: "#804080"')
        return classes

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        if self.foreground and self.num_classes not in (None, 2):
            raise ValueError("foreground makes 2 classes. Remove num_classes.")
        if self.foreground and self.classes:
            raise ValueError("foreground makes its own 2 classes. Remove it or classes.")
        if self.augment and (self.augment.randaugment or self.augment.policy):
            raise ValueError("randaugment and policy shear images, which their masks cannot follow")
        return self


class ContrastiveKeys(_Labelled):
    """SimCLR: the model must match two views of an image among all those in the global batch."""

    type: Literal["contrastive"]
    """The kind of head."""
    data: DataConfig
    """A folder of images, or labelled images in any form that a classifier reads."""
    augment: ContrastiveAugmentConfig = ContrastiveAugmentConfig()
    temperature: PositiveFloat = 0.1
    """The similarities are divided by this."""
    normalize: bool = True
    """Scale the projections to unit length."""
    probe: bool | Literal["auto"] = "auto"
    """Also train a linear classifier on detached features, to see how good they are. `auto`
    does if the data has classes."""
    zero_labels: bool = False
    """Replace each training label by the first class, to show that the backbone needs none."""


class RoutineShareConfig(Section):
    """How much a routine counts among others."""

    weight: NonNegativeFloat = 1
    """Multiplies its loss in joint training, and steers the sampler in interleaved training.
    With 0 it takes no steps, and is only evaluated."""
    batch_size: PositiveInt | None = None
    """Its samples in a step, over all processes, if not `train.batch_size`."""
    eval_batch_size: PositiveInt | None = None
    """Its samples in an evaluation step, if not as many as in training."""
    eval_steps: PositiveInt | None = None
    """Score only this many batches, spread evenly over its validation set."""


class ClassifyRoutineConfig(RoutineShareConfig, ClassifyKeys):
    """One label for each image."""


class MultilabelRoutineConfig(RoutineShareConfig, MultilabelKeys):
    """Any number of labels for each image."""


class RegressRoutineConfig(RoutineShareConfig, RegressKeys):
    """Numbers for each image."""


class SegmentRoutineConfig(RoutineShareConfig, SegmentKeys):
    """A class for each pixel."""


class ContrastiveRoutineConfig(RoutineShareConfig, ContrastiveKeys):
    """SimCLR: the model must match two views of an image among all those in the global batch."""


RoutineConfig = Annotated[
    ClassifyRoutineConfig
    | MultilabelRoutineConfig
    | RegressRoutineConfig
    | SegmentRoutineConfig
    | ContrastiveRoutineConfig,
    Field(discriminator="type"),
]
