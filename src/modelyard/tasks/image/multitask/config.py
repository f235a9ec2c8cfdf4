"""The `task` section of a multitask run, and of each kind of routine alone."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from modelyard.config.paths import Written
from modelyard.config.section import Section
from modelyard.engine.config import Name
from modelyard.tasks.image.config import DATA_KEYS, ImageTaskConfig
from modelyard.tasks.image.multitask.routines.config import (
    ContrastiveKeys,
    MultilabelKeys,
    RegressKeys,
    RoutineConfig,
    SegmentKeys,
)
from modelyard.vision.config import Pixels

# The log and the predictions use these beside the names of routines.
_RESERVED = ("train", "input", "error", "scores")


class SamplerConfig(Section):
    """Which routine an interleaved step trains. A word alone is the type."""

    shorthand = "type"

    type: Literal["uniform", "proportional", "annealing", "size"] = "proportional"
    """How a routine's chance is set. `uniform` makes all equal. `proportional` follows weight **
    alpha, and `annealing` does so with alpha falling towards 0.2. `size` follows (weight * training
    images) ** alpha."""
    alpha: float = 1
    """The exponent of `proportional` and `size`."""
    steps_per_epoch: PositiveInt | None = None
    """For annealing: the steps between changes of alpha. By default a tenth of `total_steps`."""
    total_steps: PositiveInt | None = None
    """For annealing: the step from which alpha stays constant. By default the run's last."""

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        if self.alpha != 1 and self.type not in ("proportional", "size"):
            raise ValueError("alpha belongs to the types proportional and size")
        if (self.steps_per_epoch or self.total_steps) and self.type != "annealing":
            raise ValueError("steps_per_epoch and total_steps belong to the type annealing")
        if self.total_steps and self.total_steps <= (self.steps_per_epoch or 1):
            raise ValueError("annealing needs more total_steps than steps_per_epoch")
        return self


class ProjectionConfig(Section):
    """SimCLR's projection head, which all routines share: Linear, BatchNorm and ReLU layers."""

    layers: NonNegativeInt = 3
    """The number of layers. All but the last keep the backbone's width; the last has no bias or
    ReLU."""
    size: PositiveInt = 128
    """The width of the last layer."""
    read_layer: NonNegativeInt = 0
    """Linear heads read the output of this layer. 0 is the backbone's pooled features."""

    @model_validator(mode="after")
    def _layer_exists(self) -> Self:
        if self.read_layer > self.layers:
            raise ValueError(f"read_layer is at most layers, {self.layers}")
        return self


class TrunkConfig(ImageTaskConfig):
    """What all routines share."""

    decode_size: Pixels | Literal["auto", "full"] = "auto"
    """Larger images are reduced to this short side as they are read, and are cached at that size.
    `auto` is 8/7 of `image_size`, or more if `eval_crop` needs it; twice with a contrastive
    routine. `full` reduces and caches nothing, and is `auto` with Garden's geometries."""


class _Projected(TrunkConfig):
    """The keys of tasks that may have a projection head."""

    projection: ProjectionConfig | None = None
    """The projection head. A contrastive routine gets the default one."""
    init_modules: Literal["all", "backbone_projection", "backbone"] = "all"
    """What is taken from `init_from`. `all` includes each head that has the same outputs there."""


class MultitaskConfig(_Projected):
    """One backbone, and named routines that each have a head and data."""

    _newly_translated = (
        *("task.model.options.variant", "task.model.options.se_ratio", "task.l2.depthwise"),
        "optimizer.options.legacy",
    )

    type: Literal["multitask"] = "multitask"
    """The task."""
    routines: dict[Name, RoutineConfig] = Field(min_length=1)
    """The routines by name. An epoch is as many steps as one pass over the first takes."""
    training: Literal["interleaved", "joint"] = "interleaved"
    """A step trains one routine that the sampler draws, or all on their weighted sum."""
    sampler: SamplerConfig = SamplerConfig()

    @property
    def data_keys(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(f"routines.{name}.{key}" for name in self.routines for key in DATA_KEYS)

    @model_validator(mode="after")
    def _names_are_free(self) -> Self:
        taken = [*_RESERVED, *(f"{name}_test" for name in self.routines)]
        if clashes := [name for name in self.routines if name in taken]:
            raise ValueError(f"a run uses the name {clashes[0]} itself. Rename that routine.")
        return self

    @model_validator(mode="after")
    def _weights_apply(self) -> Self:
        weights = {routine.weight for routine in self.routines.values()} - {0}
        if not weights:
            raise ValueError("every routine has weight 0. Give at least one a weight above 0.")
        if self.training == "joint" and self.sampler != SamplerConfig():
            raise ValueError("joint training draws no routine. Remove sampler.")
        if self.sampler.type == "uniform" and len(weights) > 1:
            raise ValueError("the uniform sampler reads no weights. Make them equal, or 0.")
        return self


class MultilabelConfig(MultilabelKeys, TrunkConfig):
    """Any number of labels for each image."""

    data_keys = DATA_KEYS


class RegressConfig(RegressKeys, TrunkConfig):
    """Numbers for each image."""

    data_keys = DATA_KEYS


class SegmentConfig(SegmentKeys, TrunkConfig):
    """A class for each pixel."""

    data_keys = DATA_KEYS


class ContrastiveConfig(ContrastiveKeys, _Projected):
    """SimCLR: the model must match two views of an image among all those in the global batch."""

    data_keys = DATA_KEYS


def as_multitask(task: TrunkConfig) -> MultitaskConfig:
    """A flat config as one routine, which is named after its type."""
    if isinstance(task, MultitaskConfig):
        return task
    # Text that is marked as validated stays as it is: a model's name must not become a path.
    values = {key: Written(value) if type(value) is str else value for key, value in task}
    shared = {key: values.pop(key) for key in _Projected.model_fields if key in values}
    routine = values | {"type": task.type}
    return MultitaskConfig.model_validate(
        shared | {"type": "multitask", "routines": {task.type: routine}}
    )
