"""The `task` section of a classifier."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
)

from modelyard.config.paths import Location
from modelyard.config.section import Section
from modelyard.data.config import DataConfig, Images
from modelyard.data.dataset.early import decoding_meanwhile
from modelyard.engine.config import Config
from modelyard.tasks.image.config import DATA_KEYS, ImageTaskConfig
from modelyard.vision.config import (
    DINOV2_SIZE,
    AugmentConfig,
    ModelConfig,
    Pixels,
    Portion,
)


class TeacherConfig(Section):
    """Knowledge distillation: the model learns to give a trained classifier's probabilities."""

    shorthand = "run"

    run: Location
    """The teacher: a run of `classify` with the same classes, or its safetensors export."""
    temperature: PositiveFloat = 4
    """Both models' logits are divided by this before they are compared."""
    weight: Portion = 0.9
    """The teacher's share of the loss on the logits. The labels have the rest."""
    similarity: NonNegativeFloat | Literal["auto"] = "auto"
    """The weight of a further loss, which teaches the backbone to find the same images alike as the
    teacher does. `auto` is 8, or 0 if only the head is trained or batches are too small for
    groups."""
    group_size: Annotated[int, Field(ge=4)] | Literal["auto"] | None = "auto"
    """How many images of a batch that loss compares. `auto` is the largest even number up to 16
    that divides the batch and fits in a micro-batch."""
    unlabelled: Images | None = None
    """More images, which only the teacher labels: a folder or a zip file of them, or data that
    `task.data` could read. Each step takes a batch of them too. Held-out images are left out."""


class ClassifyConfig(ImageTaskConfig):
    """One label for each image."""

    data_keys = DATA_KEYS
    former_defaults: ClassVar = {"teacher": None, "log_top5": False}
    _newly_translated = ("log_top5",)
    _tries_recipes: ClassVar[bool] = True

    type: Literal["classify"] = "classify"
    """The task."""
    data: DataConfig
    """The images. A location alone is `train`."""
    decode_size: Pixels | Literal["auto", "full"] = "auto"
    """Larger images are reduced to this short side as they are read, and are cached at that size.
    `auto` is what `eval_crop` needs, and for gradient steps at least 8/7 of `image_size`. `full`
    reduces and caches nothing, and is `auto` with Garden's geometries."""
    augment: AugmentConfig = AugmentConfig()
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0
    """The share of each target that is spread over all classes."""
    smooth_eval_loss: bool = False
    """Smooth the targets of the held-out loss too, as Keras does."""
    log_accuracy: bool = False
    """Log the accuracy on the training batches, as `train/accuracy`."""
    log_top5: bool = False
    """Log how often the label is among five guesses on the training batches, as `train/top5`."""
    class_weights: Literal["balanced"] | dict[str, NonNegativeFloat] | None = None
    """Weights on the training loss by class name (1 if not named), or `balanced`."""
    teacher: TeacherConfig | None = None
    """Distil a trained classifier into this model. A location alone is its `run`."""

    def usual(self, config: Config[Any]) -> Mapping[str, Any]:
        if not config.privacy:
            return {}
        # The noise is the same for a batch of any size, so batches are large.
        pretrained = self.model.pretrained or config.init_from
        head = self.tune == "head" or (self.tune == "auto" and pretrained)
        return {"train.batch_size": 4096 if head else 256}

    def _head_start(self, config: Config[Any]) -> AbstractContextManager[None]:
        """Decode the images, if this looks like a frozen pass at a size that is known already."""
        is_dinov2 = self.model.name == ModelConfig().name
        size = DINOV2_SIZE if self.image_size == "auto" and is_dinov2 else self.image_size
        takes_steps = config.train.epochs or config.train.steps or config.privacy or self.teacher
        is_frozen = self.model.pretrained and self.tune in ("auto", "head") and not takes_steps
        shaping = self.head, self.decode_size, self.eval_crop, self.data.scan
        is_usual = (
            {*shaping} == {"auto"} and self.geometry == "standard" and self.jpeg_draft != "all"
        )
        if size == "auto" or config.init_from or not (is_frozen and is_usual):
            return nullcontext()
        return decoding_meanwhile(self.data, size)
