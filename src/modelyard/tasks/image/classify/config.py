"""The `task` section of a classifier."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from modelyard.config.dump import changes, outside
from modelyard.config.paths import Location
from modelyard.config.section import Section
from modelyard.data.config import DataConfig, Images
from modelyard.data.dataset.early import decoding_meanwhile
from modelyard.engine.config import Config
from modelyard.tasks.image.config import (
    DATA_KEYS,
    ImageTaskConfig,
    asks_for_rich_head,
    eval_crop,
    is_pretrained,
)
from modelyard.vision.config import DINOV2_SIZE, AugmentConfig, ModelConfig, Pixels, Portion

HEAD_BELOW = 100_000
# What only gradient steps read.
STEP_KEYS = (
    *("optimizer", "optimizers", "schedule", "task.augment", "task.model.dropout", "task.l2"),
    *("task.log_accuracy", "task.transform", "train.ema", "train.recovery", "evaluation.patience"),
    *("task.teacher", "task.log_top5"),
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
    _newly_translated = ("task.log_top5",)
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
        head = self.tune == "head" or (self.tune == "auto" and is_pretrained(config))
        return {"train.batch_size": 4096 if head else 256}

    def _head_start(self, config: Config[Any]) -> AbstractContextManager[None]:
        """Decode the images, if this looks like a frozen pass at a size that is known already."""
        is_dinov2 = self.model.name == ModelConfig().name
        size = DINOV2_SIZE if self.image_size == "auto" and is_dinov2 else self.image_size
        is_usual = self.data.scan == "auto" and self.jpeg_draft != "all" and not config.init_from
        # The images are not counted yet, so they are taken to be few.
        if size == "auto" or not (is_usual and fits_only_a_head(config, count=0)):
            return nullcontext()
        side = decode_size(self, size, stepless=True)
        return decoding_meanwhile(self.data, side) if side else nullcontext()


ClassifyRun = Config[ClassifyConfig]


def decode_size(task: ClassifyConfig, size: int, stepless: bool) -> int | None:
    """None leaves images as large as they are."""
    if task.decode_size == "full" or (task.decode_size == "auto" and task.geometry != "standard"):
        return None
    if task.decode_size != "auto":
        return task.decode_size
    crop = eval_crop(task, size)
    needed = size if crop == "whole" else round(size / crop)
    return needed if stepless else max(round(size * 8 / 7), needed)


def fits_only_a_head(config: ClassifyRun, count: int) -> bool:
    """Whether a pretrained model will take no gradient steps on `count` images.

    Not with the logistic probe, whose runs keep the sizes that release 0.2.0 gave them.
    """
    task, train = config.task, config.train
    if config.privacy or train.epochs or train.steps or step_keys_of(config):
        return False
    if task.head == "logistic" or not is_pretrained(config):
        return False
    chosen = asks_for_rich_head(task) or task.head == "best" or count < HEAD_BELOW
    return task.tune == "head" or (task.tune == "auto" and chosen)


def step_keys_of(config: ClassifyRun) -> list[str]:
    """The keys that only gradient steps read, and that have another value than their default."""
    plain = type(config)(task=ClassifyConfig(data=config.task.data))
    # A saved config has the optimiser's defaults spelled out.
    if config.optimizer == plain.optimizer.resolve():
        plain = plain.replace(optimizer=config.optimizer)
    changed = changes(plain, config)
    return sorted(set(changed) - set(outside(changed, STEP_KEYS)))
