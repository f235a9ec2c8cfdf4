"""The whole config, and the sections that the engine reads."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Any, ClassVar, Generic, Literal, Self, TypeVar

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from modelyard.config.interval import Duration, Interval, Pace, TimedInterval
from modelyard.config.paths import Location
from modelyard.config.section import Section
from modelyard.optim.config import EmaConfig, OptimizerConfig, ScheduleConfig
from modelyard.runs.config import TrackingConfig

Device = Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d{1,4})?)$", examples=["cuda:1"])]
Precision = Literal["fp32", "bf16", "fp16"]
"""The floating-point type that a run computes in."""
Name = Annotated[str, Field(pattern=r"^\w[\w-]*$")]


class TaskConfig(Section):
    """The `task` section of a config. Each task has a subclass with its own keys.

    It is a frozen pydantic model that refuses unknown keys. A field's docstring becomes the key's
    description in the schema.
    """

    data_keys: ClassVar[tuple[str, ...]] = ()
    """The keys that only say where the data is, such as `data.val`. They may change when a run
    resumes, and in `eval`."""

    _newly_translated: ClassVar[tuple[str, ...]] = ()
    """Dotted keys that a dialect sets but did not in release 0.2.0, whose runs keep their own."""

    _reading_keys: ClassVar[tuple[str, ...]] = ()
    """Keys, beside each `data` section, that say how to read it. `eval` takes them for new data."""

    _scoring_options: ClassVar[tuple[str, ...]] = ()
    """Keys that only say how a model is scored. `eval` takes them too."""

    _tries_recipes: ClassVar[bool] = False
    """Whether the task can spend a `train.time`."""

    type: str
    """The name under which the task is registered."""

    def usual(self, config: "Config[Any]") -> Mapping[str, Any]:
        """This task's defaults for keys of other sections, as in `{"evaluation.every": 500}`."""
        return {}

    def precision_on(self, device: str) -> "Precision | None":
        """What `runtime.precision: auto` means on this kind of device. None keeps the default."""
        return None

    def _head_start(self, config: "Config[Any]") -> AbstractContextManager[None]:
        """Work for a new run that needs no torch, and so can go on while that is imported."""
        return nullcontext()


class RecoveryConfig(Section):
    """After a NaN or a spike, reload the last checkpoint and skip the batch at fault."""

    shorthand = "attempts"

    former_defaults: ClassVar = {"max_loss": None, "max_loss_from": 0}

    attempts: NonNegativeInt = 3
    """How many batches may be skipped before the run stops."""
    spike: Annotated[float, Field(gt=1)] | None = None
    """Also recover when a step's loss is this many times the recent mean, from step 21 on."""
    max_loss: PositiveFloat | None = None
    """Also recover when a step's loss is above this."""
    max_loss_from: NonNegativeInt = 0
    """The step from which `max_loss` holds."""

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        if self.max_loss_from and not self.max_loss:
            raise ValueError("max_loss_from needs a max_loss")
        return self


class TrainConfig(Section):
    """How long to train, and on how much at a time."""

    former_defaults: ClassVar = {"time": None}

    epochs: PositiveFloat | None = None
    """Passes over the training data, or over the first stream of a task that has several. If
    neither this nor `steps` is set, the task chooses."""
    steps: NonNegativeInt | None = None
    """Optimiser steps, instead of `epochs`."""
    time: Duration | None = None
    """For `classify`: a time budget such as 10m, instead of `epochs` or `steps`. The run trains a
    quick model first, spends the rest of the time on slower ones, and keeps the one that validates
    best."""
    batch_size: PositiveInt = 32
    """The global batch: the samples in one step, over all processes. If it is not set, a `vlm`
    takes 8 for a small data set."""
    batch_sizes: dict[str, PositiveInt] = Field(default_factory=dict)
    """Batch sizes by stream name, for tasks with several streams."""
    micro_batch_size: PositiveInt | Literal["auto"] | None = None
    """The most samples on one device at a time. Gradients are accumulated until the whole batch is
    done. `auto` finds the most that fit in memory, once, and saves the number with the run."""
    log_every: Interval = 10
    """How often the mean training loss goes to metrics.jsonl."""
    ema: EmaConfig | None = None
    """Weight averaging. A number alone is the decay."""
    recovery: RecoveryConfig | None = None
    """Recovery from a NaN loss, which otherwise stops the run. A number alone is `attempts`."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.epochs is not None and self.steps is not None:
            raise ValueError("give epochs or steps, not both; set the other to null")
        if self.time and (self.epochs or self.steps is not None):
            raise ValueError("time chooses the length of training. Leave out epochs and steps.")
        return self

    @property
    def micro_limit(self) -> int | None:
        """`micro_batch_size`, once it is a number."""
        return None if self.micro_batch_size == "auto" else self.micro_batch_size

    def batch_size_of(self, stream: str) -> int:
        return self.batch_sizes.get(stream, self.batch_size)

    def total_steps(self, pace: Pace) -> int:
        if self.steps is not None:
            return self.steps
        return pace.steps(f"{self.epochs or 1:.12f} epochs")


class EvaluationSetConfig(Section):
    """Further held-out data. A location alone is `data`."""

    shorthand = "data"

    data: Location
    """Where it is, in the form that the task's validation data has."""
    every: Interval | None = None
    """How often it is scored, if not as often as the rest."""
    limit: PositiveInt | None = None
    """Score only this many of its samples, spread evenly."""
    routine: str | None = None
    """In a multitask run, the routine whose head is scored."""


class EvaluationConfig(Section):
    """When held-out data is scored, and what follows from the scores."""

    every: Interval = "1 epoch"
    """How often to evaluate. The last step is always evaluated."""
    limit: PositiveInt | None = None
    """Score only this many samples of each of the task's validation sets, spread evenly."""
    sets: dict[Name, EvaluationSetConfig] = Field(default_factory=dict)
    """Further sets by name, each with its own interval."""
    metric: str | None = None
    """The metric that ranks checkpoints, such as `accuracy`, or `val|accuracy` to name the set too.
    By default the first metric of the first set."""
    goal: Literal["auto", "max", "min"] = "auto"
    """Whether a higher or a lower metric is better. `auto` minimises `cer`, `wer`, a metric with
    `loss` or `error` in its name, and a generator's metrics except diversity."""
    patience: PositiveInt | None = None
    """Stop early after this many evaluations without a new best."""
    final: Literal["auto", "best", "last"] = "auto"
    """Which weights become model.safetensors. With `best`, the starting weights compete too.
    `auto` is best with `patience` or after a linear probe, otherwise last."""


class CheckpointConfig(Section):
    """When the run's state is saved. The last step and each new best are always saved."""

    every: TimedInterval = "10m"
    """How often to save: in steps, epochs or samples, or as a time such as 30s, 10m or 2h."""
    keep: PositiveInt = 3
    """How many of the newest checkpoints stay."""
    keep_best: PositiveInt = 1
    """How many of the best checkpoints stay as well."""


class PrivacyConfig(Section):
    """Differentially private training, by DP-SGD. A number alone is epsilon."""

    shorthand = "epsilon"

    epsilon: PositiveFloat | None = None
    """The privacy budget. The noise is chosen so that the whole run spends it. If
    `noise_multiplier` is set too, the run stops when the budget is spent."""
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    """The chance that the guarantee fails. Keep it below one over the number of samples."""
    clip: PositiveFloat = 1.0
    """Each sample's gradient is scaled down to at most this norm."""
    noise_multiplier: PositiveFloat | None = None
    """The noise's standard deviation, divided by `clip`."""

    @model_validator(mode="after")
    def _has_noise(self) -> Self:
        if self.epsilon is None and self.noise_multiplier is None:
            raise ValueError("give an epsilon, a noise_multiplier, or both")
        return self


class ProfileConfig(Section):
    """A torch profiler trace of some steps, in the run's profile folder."""

    shorthand = "steps"

    start: NonNegativeInt = 3
    """Steps to run before recording starts."""
    steps: PositiveInt = 3
    """Steps to record."""
    memory: bool = False
    """Record allocations too."""
    shapes: bool = False
    """Record the shapes of each operation's inputs."""
    stacks: bool = False
    """Record Python's call stacks."""


class ParallelConfig(Section):
    """How several processes share the model."""

    shorthand = "type"

    former_defaults: ClassVar = {"expert_size": 1, "sequence_size": 1, "offload_activations": False}

    type: Literal["ddp", "fsdp", "hybrid"] = "ddp"
    """`ddp` copies the model, `fsdp` shards it, and `hybrid` shards it within copies."""
    shard_size: PositiveInt | None = None
    """For hybrid: the ranks that share one copy. By default those of one machine."""
    expert_size: PositiveInt = 1
    """Expert parallelism: the number of ranks that divide each layer's experts among them."""
    sequence_size: PositiveInt = 1
    """Ulysses sequence parallelism: the number of ranks that read the same samples and divide their
    tokens."""
    units: tuple[str, ...] = ()
    """Patterns of the modules whose shards FSDP gathers one at a time. By default they are the
    model's repeated blocks."""
    param_dtype: Precision | None = None
    """The type in which sharded parameters are gathered and used. They are stored in fp32."""
    reduce_dtype: Precision = "fp32"
    """The type in which gradients travel between ranks."""
    reduce_every: Literal["step", "micro_batch"] = "step"
    """When gradients are reduced across ranks. With `micro_batch`, a sharded model never holds
    unsharded gradients, at the cost of more communication."""
    cpu_offload: bool = False
    """Keep sharded parameters, gradients and optimiser state in host memory."""
    meta_init: bool = False
    """Build the whole model on rank 0's host alone; other ranks only ever hold their shards."""
    recompute: bool | tuple[str, ...] = False
    """Gradient checkpointing: compute activations again in the backward pass. True applies it to
    the `units`, and a list of patterns to those modules."""
    offload_activations: bool = False
    """Keep the inputs of recomputed modules in host memory. It turns `recompute` on if that is
    off."""
    sync_batchnorm: bool = False
    """Take BatchNorm's statistics over the micro-batches of all ranks."""
    timeout: PositiveInt = 15
    """Seconds without a heartbeat after which a rank counts as dead, and all ranks end."""

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        if self.shard_size and self.type != "hybrid":
            raise ValueError("shard_size belongs to the type hybrid")
        for key in ("units", "param_dtype", "cpu_offload", "meta_init"):
            if getattr(self, key) and self.type == "ddp":
                raise ValueError(f"{key} needs the type fsdp or hybrid")
        if self.expert_size > 1 and self.type == "ddp":
            raise ValueError("expert_size needs the type fsdp or hybrid")
        if self.shard_size and self.shard_size % self.expert_size:
            raise ValueError("expert_size must divide shard_size")
        return self


class RuntimeConfig(Section):
    """How the hardware is used. None of this changes which samples a step sees."""

    device: Device = "auto"
    """`auto` takes CUDA, then Apple's MPS, then the CPU. With `cuda:N`, a machine's processes take
    the GPUs from that one on."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 where the hardware has it, fp16 with loss scaling on older GPUs, else fp32."""
    workers: NonNegativeInt | Literal["auto"] = "auto"
    """Loader processes for each rank and stream."""
    threads: PositiveInt | Literal["auto"] = "auto"
    """Compute threads for each rank. `auto` divides the cores among a machine's ranks, and
    takes at most 4 beside a GPU."""
    compile: bool | Literal["auto"] = "auto"
    """Use torch.compile for training. `auto` is off: it has not been measured to help."""
    convolution: Literal["auto", "direct", "winograd"] = "auto"
    """How a CPU computes 3x3 convolutions in fp32. `winograd` needs fewer multiplications, and
    rounds differently by a few parts in a million. `auto` takes it on CPUs with AVX2 and no
    AVX-512. In bf16 with AMX, `auto` computes some weight gradients as matrix products, and
    `direct` does not."""
    deterministic: bool = False
    """Use only kernels that repeat bit for bit. CPU kernels do so anyway."""
    tf32: bool = False
    """Let CUDA round the inputs of fp32 matrix products to TensorFloat-32."""
    profile: ProfileConfig | None = None
    """Record a profiler trace. A number alone is `steps`."""
    parallel: ParallelConfig = ParallelConfig()
    """How several processes share the model. A word alone is the type."""

    @model_validator(mode="after")
    def _types_agree(self) -> Self:
        gathered = self.parallel.param_dtype
        if gathered not in (None, "fp32") and self.precision not in ("auto", gathered):
            raise ValueError(f"parallel.param_dtype {gathered} needs precision {gathered} or auto")
        if self.convolution == "winograd" and self.compile is True:
            raise ValueError("convolution winograd cannot be compiled; leave out one of the two")
        return self


TaskConfigT = TypeVar("TaskConfigT", bound=TaskConfig)


class Config(Section, Generic[TaskConfigT]):
    """A run's whole config, as `load_config` returns it.

    It is frozen. Its keys are attributes, as in `config.train.batch_size`.
    """

    former_defaults: ClassVar = {"schedule": ScheduleConfig()}  # A recipe may now choose another.

    version: Literal[1] = 1
    """The version of the config format."""
    seed: NonNegativeInt = 0
    """Decides the initial weights, the order of samples, their augmentation and dropout."""
    init_from: Location | None = None
    """A run, export or safetensors file whose weights a new run starts from."""
    task: TaskConfigT
    """What to train."""
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    optimizers: dict[str, OptimizerConfig] = Field(default_factory=dict)
    """Whole `optimizer` sections by name, for tasks with several optimisers."""
    schedule: ScheduleConfig = ScheduleConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    privacy: PrivacyConfig | None = None
    """Differential privacy. A number alone is epsilon."""
    checkpoint: CheckpointConfig = CheckpointConfig()
    tracking: TrackingConfig = TrackingConfig()
    runtime: RuntimeConfig = RuntimeConfig()

    @model_validator(mode="after")
    def _privacy_holds(self) -> Self:
        runtime, parallel = self.runtime, self.runtime.parallel
        obstacles = {
            "train.recovery": self.train.recovery,
            "runtime.compile": runtime.compile is True,
            "runtime.convolution": runtime.convolution == "winograd",
            "runtime.precision fp16": runtime.precision == "fp16",
            "runtime.parallel.type": parallel.type != "ddp",
            "runtime.parallel.recompute": parallel.recompute,
            "runtime.parallel.offload_activations": parallel.offload_activations,
            "runtime.parallel.sequence_size": parallel.sequence_size > 1,
            "runtime.parallel.sync_batchnorm": parallel.sync_batchnorm,
            "runtime.parallel.reduce_dtype": parallel.reduce_dtype != "fp32",
        }
        if self.privacy and (found := [key for key, value in obstacles.items() if value]):
            raise ValueError(
                "privacy clips each sample's exact gradient on one device, and takes every step "
                f"whatever its loss. Leave out {', '.join(found)}."
            )
        return self

    @model_validator(mode="after")
    def _experts_can_be_updated(self) -> Self:
        if self.runtime.parallel.expert_size > 1 and self.optimizer.type == "lamb":
            raise ValueError(
                "optimizer.type lamb cannot take its norm over divided experts. Use keras_lamb, or "
                "leave out runtime.parallel.expert_size."
            )
        return self

    @model_validator(mode="after")
    def _time_applies(self) -> Self:
        if self.train.time and not self.task._tries_recipes:
            raise ValueError("train.time is for the task classify. Give train.epochs or steps.")
        if self.train.time and self.privacy:
            raise ValueError(
                "train.time trains several models, each of which would spend the privacy budget"
            )
        return self

    def fill(self, defaults: Mapping[str, Any]) -> Self:
        """A copy in which each dotted key that is `auto` or None takes the given value."""
        config = self
        for key, value in defaults.items():
            config = _fill(config, key.split("."), value)
        return config

    def with_micro_batch_size(self, size: int) -> Self:
        return self.replace(train=self.train.replace(micro_batch_size=size))

    def as_usual(self) -> Self:
        """A copy in which each key that was not written has the task's own default."""
        config = self
        for key, value in self.task.usual(self).items():
            config = _fill(config, key.split("."), value, unwritten=True)
        return config


def _fill(section: Any, path: list[str], value: Any, unwritten: bool = False) -> Any:
    current = getattr(section, path[0])
    if path[1:]:
        return section.replace(**{path[0]: _fill(current, path[1:], value, unwritten)})
    # An `auto` that is not the key's default was asked for, and is no gap for a task to fill.
    asked = current == "auto" and type(section).model_fields[path[0]].default is None
    gap = current in ("auto", None) and not asked
    is_open = path[0] not in section.model_fields_set if unwritten else gap
    return section.replace(**{path[0]: value}) if is_open else section
