"""What a task gives the engine. The engine owns the loop; a task has none."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from modelyard.data.stream import Batch, Stream
from modelyard.engine.config import Config, ParallelConfig, TaskConfig
from modelyard.engine.device.transfer import Pending
from modelyard.engine.runtime import Runtime, current_runtime
from modelyard.errors import InputError
from modelyard.metrics.metric import Metric
from modelyard.runs.export import snippets
from modelyard.runs.export.model_card import ModelInfo, Quantized
from modelyard.runs.folder import WEIGHTS
from modelyard.runs.schema import GalleryItem, Panel, Results
from modelyard.runs.trials import Trials
from modelyard.runs.weights import Weights, read_weights

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

    from modelyard.engine.scorer import Scorer

T = TypeVar("T")
CardT = TypeVar("CardT", bound=Mapping[str, Any])

Losses = Mapping[str, tuple[Tensor, Tensor | float]]
"""For each loss's name, its sum over a micro-batch and the number of things that were summed. The
engine divides by the count of the whole step."""


def summed(batch: Batch, **losses: Tensor) -> Losses:
    """From a loss for each sample to its sum and count, without the samples of weight 0."""
    weight = batch["weight"]
    return {name: ((each * weight).sum(), weight.sum()) for name, each in losses.items()}


def _count_samples(batch: Batch) -> Tensor:
    return batch["weight"].sum()


@dataclass(frozen=True)
class Term:
    """One or more losses on the batches of one stream."""

    stream: str
    """The stream's name in `Task.streams`."""
    loss: Callable[[Batch], Losses]
    """Runs the forward pass. It must multiply each sample's loss by `batch["weight"]`."""
    weight: float | Mapping[str, float] = 1.0
    """One weight for all the losses, or one for each name. A loss of weight 0 is only logged."""
    count: Callable[[Batch], Tensor | float | Mapping[str, Tensor | float]] = _count_samples
    """Returns the counts that `loss` will return, without a forward pass: one for all the losses,
    or one for each name. By default it counts the batch's real samples."""


@dataclass(frozen=True, kw_only=True)
class SurveyedTerm(Term):
    """A term whose loss depends on means over the whole step, however that is divided."""

    survey: Callable[[Batch], Losses]
    """Runs first, without gradients. `loss` then finds its means in the batch, by name."""


@dataclass(frozen=True)
class Update:
    """One step of one optimiser."""

    optimizer: str
    """The optimiser's name in `Task.optimizers`."""
    terms: Sequence[Term]
    """The step minimises the weighted sum of these terms' mean losses."""
    total: str | None = None
    """A name under which the weighted sum is logged too."""


@dataclass(frozen=True)
class Evaluation:
    """A held-out set, and how to score one batch of it."""

    stream: Stream
    """The samples."""
    score: Callable[[Batch], Metric | Losses | Pending[Any]]
    """Scores one batch. Sums and counts are averaged over the set, and `Metric`s are merged."""
    test: bool = False
    """Whether it is a test set, which is scored once, on the final weights, and chooses nothing."""
    before: bool = False
    """Whether it is also scored before step 1. The final result holds that one under `before`."""
    limit: int | None = None
    """Score only this many samples, which `Stream.some` picks."""
    batch_size: int | None = None
    """The samples on a device at a time. By default as many as in training."""
    every: int | str | None = None
    """How often it is scored. By default as `evaluation.every` says."""


class Workbench(Protocol):
    """The services that the engine offers to `Task.prepare`."""

    device: torch.device
    """The device that holds the model."""

    @property
    def arithmetic(self) -> str:
        """A text for cache keys. It names all that can change how this machine rounds."""

    def encode(
        self,
        title: str,
        stream: Stream,
        encoder: Callable[[Batch], Mapping[str, Tensor]],
        *,
        module: str | None,
        key: Callable[[int], str] | None,
        fp32: bool = False,
    ) -> dict[str, Tensor]:
        """Run a frozen encoder over a whole stream, and return its outputs and `weight`.

        The ranks share the work, and each gets a row for every sample.

        - `title`: the label of the progress bar.
        - `module`: the name of the submodule whose weights the encoder uses. For an encoder outside
          the model it is None, and `key` must name the encoder.
        - `key`: gives a sample's cache key from its index. A row may depend only on that key and on
          the weights under `module`. With None, nothing is cached.
        - `fp32`: compute in fp32, even if the run uses half precision.
        """

    def on_main(self, work: Callable[[Callable[[], None]], T]) -> T:
        """Run `work` on rank 0, and return its result on every rank.

        `work` is given a function that it should call often, so that Ctrl-C can stop it.
        """

    def assign(self, tensors: Mapping[str, Tensor]) -> None:
        """Overwrite some of the model's weights, by name, with rank 0's values."""

    def _write_table(
        self, name: str, rows: Iterable[Mapping[str, Any]], header: Sequence[str] = ()
    ) -> None:
        """Keep rank 0's rows in the run's folder, as NAME.csv."""

    def _read_table(self, name: str) -> list[dict[str, str]]:
        """The rows that an earlier launch kept."""


class Splitter(Protocol):
    """Divides a model's experts, or its samples' tokens, among ranks."""

    def check_split(self, parallel: ParallelConfig) -> None:
        """Refuse an `expert_size` or a `sequence_size` that does not fit the model."""

    def split_experts(self, mesh: "DeviceMesh") -> list[nn.Module]:
        """Shard the experts' weights on the axis `expert`, and return the modules that hold them.

        Their gradients must be means over that axis. The mesh's axis `tensor` has one rank.
        """

    def split_sequences(self, group: "ProcessGroup") -> None:
        """Divide the tokens of passes with gradients. Each rank must still get the whole losses."""


class Predictor(ABC):
    """A trained model that is ready for inputs, as `load` returns it."""

    @abstractmethod
    def stream(self, inputs: Iterable[Any]) -> Iterator[dict[str, Any]]:
        """Yield one result for each input as it is ready. An unreadable input gets an `error`."""

    def predict(self, *inputs: Any, **options: Any) -> list[dict[str, Any]]:
        """Return one result for each input. Raises `InputError` if one cannot be read.

        A `vlm` and an operator take `options`, such as a `prompt`, which replace those that `load`
        was given, for this call only.
        """
        results = list((self._with(options) if options else self).stream(inputs))
        if errors := [result["error"] for result in results if "error" in result]:
            raise InputError("\n".join(errors))
        return results

    def _with(self, options: Mapping[str, Any]) -> "Predictor":
        """A predictor with the same model and other options."""
        raise InputError(
            f"This model's predict takes no {' with '.join(options)}. Options go to modelyard.load."
        )

    def embed(self, *inputs: Any) -> np.ndarray:
        """For the image tasks: the backbone's features, with a row for each image."""
        raise InputError("Only the models of image tasks, such as classify, can embed images.")

    @cached_property
    def module(self) -> nn.Module:
        """The torch module that makes the predictions, in evaluation mode."""
        raise InputError("This predictor gives no torch module.")


class Task(ABC, Generic[CardT]):
    """A model with its data and losses, which the engine trains.

    Pass a subclass to `train` or `register`, or name it in an entry point of your package.
    """

    config_class: ClassVar[type[TaskConfig]] = TaskConfig
    """The class of the config's `task` section."""

    supports_privacy: ClassVar[bool] = False
    """Whether the task can train with `privacy`. It must then learn from the training data only
    through its terms, and each loss must be a sum over samples that do not influence each other."""

    predicts_in_fp32: ClassVar[bool] = False
    """Whether the predictor and the exports compute in fp32, whatever the run's precision. The
    final weights are then scored in fp32 too, so that the run's scores are theirs."""

    host_keys: ClassVar[Collection[str]] = ()
    """The tensors of a batch that stay on the host, so that reading them never waits for a GPU."""

    _is_trial = False
    """Whether `train.time` may discard this model, which must then be scored on no test set."""

    _final: Callable[[], Weights] | None = None
    """For `panels`: reads the weights that were scored, if they are in our format."""

    model: Any
    """What `build` returned. The engine sets it, and may move or shard it."""

    def __init__(self, config: Config[Any], card: CardT | None = None) -> None:
        """Open the data. A task may replace `self.config` once, to resolve its defaults.

        With a `card`, trained weights are about to be evaluated, and no training follows.
        """
        self.config = config

    @cached_property
    def runtime(self) -> Runtime:
        """The device, the precision and the ranks. It can be read in `__init__` already."""
        return current_runtime(self)

    @abstractmethod
    def build(self, load: bool) -> nn.Module:
        """Return one module that holds all the others. The engine stores it as `model`.

        If `load` is false, the weights will be overwritten, so pretrained ones need not be loaded.
        """

    @abstractmethod
    def streams(self) -> Mapping[str, Stream]:
        """The training data by name. An epoch is one pass over the first."""

    @abstractmethod
    def plan(self, step: int) -> Sequence[Update]:
        """The updates to make after `step` finished steps. They must depend on `step` alone.

        Each stream that the plan names gives one batch, which all the terms on that stream share.
        """

    def optimizers(self) -> Mapping[str, Iterable[nn.Parameter]]:
        """The parameters of each optimiser, by name. By default `main` has them all."""
        return {"main": self.model.parameters()}

    def evaluations(self) -> Mapping[str, Evaluation]:
        """The held-out sets by name. By default there are none."""
        return {}

    def evaluation_on(self, data: str, routine: str | None) -> Evaluation:
        """The held-out set for an entry of `evaluation.sets`, which is at the location `data`.

        By default it is read as if `task.data.val` named it.
        """
        if routine or "data.val" not in self.config.task.data_keys:
            wanted = "routines" if routine else "validation data to replace"
            raise InputError(f"evaluation.sets: the task {self.config.task.type} has no {wanted}")
        section = self.config.task
        section = section.replace(data=section.data.replace(val=data))
        twin = type(self)(self.config.replace(task=section), self.card())
        twin.model = self.model
        return twin.evaluations()["val"]

    def prepare(self, bench: Workbench, fresh: bool) -> None:
        """Work with the model before the first step, such as caching frozen features.

        `fresh` is false when the run resumes from a checkpoint.
        """

    def _needs_start(self, run: Path) -> bool:
        """Whether `eval` of this run must first call `prepare` on the model that it began with."""
        return False

    def _restore(self, card: Mapping[str, Any]) -> None:
        """A checkpoint with this card is about to be loaded. Redo what `prepare` did to shapes."""

    def _finalise(self, bench: Workbench) -> dict[str, Tensor]:
        """The model has its final weights. Returns those that this changes or adds to them."""
        return {}

    def _initial_weights(self, path: Path) -> Weights:
        """Read `init_from`. A task may know other trainers' files."""
        return read_weights(path)

    def adopt(self, card: Mapping[str, Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Choose which of `init_from`'s tensors are loaded, given its card. By default all are."""
        return tensors

    def _starting_tensors(
        self, own: dict[str, Tensor], adopted: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """For a model that may differ from `init_from`'s: its tensors, with those that it takes."""
        return adopted

    def borrowed(self, model: nn.Module) -> Collection[str]:
        """The names of frozen tensors that checkpoints leave out, such as a base model's.

        `build` must always load them from their source.
        """
        return ()

    def unsharded(self) -> Collection[str]:
        """The names of frozen modules that FSDP leaves whole, so that a rank may skip them."""
        return ()

    def _splitter(self) -> Splitter | None:
        """For a model that is built, if it takes expert or sequence parallelism."""
        return None

    def shard_units(self) -> list[str]:
        """The names of the blocks that FSDP gathers one at a time.

        By default they are the children of each outermost `ModuleList` or `Sequential`.
        """
        units: list[str] = []
        for name, module in self.model.named_modules():
            if isinstance(module, nn.ModuleList | nn.Sequential) and not any(
                f"{name}.".startswith(f"{unit}.") for unit in units
            ):
                units += [
                    f"{name}.{index}".lstrip(".")
                    for index, block in module.named_children()
                    if any(block.children()) and not isinstance(block, nn.ModuleList)
                ]
        return units

    def fingerprint(self) -> dict[str, Any]:
        """JSON that identifies the data. A run refuses to resume if it has changed.

        By default it holds only the length of each stream.
        """
        return {name: {"count": len(stream)} for name, stream in self.streams().items()}

    def records(self) -> Iterable[Mapping[str, str]]:
        """The rows of the run's `data.csv`. A refused resume uses them to name changed samples."""
        return ()

    def card(self) -> CardT:
        """JSON that is stored with the weights. It holds all else that `predictor` needs.

        If it names the `precision` that the predictor computes in, `eval` uses that too.
        """
        return cast(CardT, {})

    def share_samples(self, a: str, b: str) -> bool:
        """Whether the streams `a` and `b` may share a sample, so that privacy costs add up."""
        return True

    def describe(self) -> str:
        """Text about the data that `check` prints, beyond what opening the data has logged."""
        return ""

    def previews(self, results: Results) -> Sequence[GalleryItem | dict[str, Any]]:
        """Images from one evaluation's results. The report shows how they change over the run."""
        return []

    def panels(self, results: Results) -> Sequence[Panel | dict[str, Any]]:
        """Tables, charts and galleries for the report, made from the final results."""
        return []

    def _audit_panels(self, most: int) -> list[Panel]:
        """For `modelyard audit`: up to `most` of each kind of finding that `prepare` made."""
        return []

    def _sample_rows(
        self, sets: Results, weights: Weights | Path
    ) -> Iterable[dict[str, Any]] | None:
        """For `eval --to`: a prediction for each sample of some sets, if the task offers them."""
        return None

    @classmethod
    def _scoring_keys(
        cls, card: CardT, stored: Mapping[str, Any], data: str | None, routine: str | None
    ) -> dict[str, Any]:
        """The `task` section that scores `data`. `stored` is the run's, and empty for an export."""
        if not stored:
            raise InputError(
                f"An export of the task {card['task']} cannot be scored. Give its run."
            )
        keys = getattr(cls.config_class, "data_keys", ())
        if routine or "data.val" not in keys:
            named = ", ".join(f"task.{key}" for key in keys) or "no other data"
            raise InputError(f"For the task {card['task']}, eval takes {named}.")
        return {**stored, "data": {**stored["data"], "val": data}}

    @classmethod
    def _read_export(cls, section: Any, card: CardT, path: Path) -> tuple[Any, Weights] | None:
        """If `build` can read another library's format: the `task` section that names `path`."""
        return None

    def _imported(self, path: Path) -> nn.Module:
        """In place of `build`: what scores an export in another library's format."""
        raise InputError(f"{path} is in another library's format. Evaluate its run instead.")

    @classmethod
    def _next_trial(cls, config: Config[Any], done: Trials, left: float) -> dict[str, Any] | None:
        """For `train.time`: the keys of the recipe to try in the seconds that are left, if any."""
        return None

    @classmethod
    def _trial_config(cls, config: Config[Any], settings: Mapping[str, Any]) -> Config[Any]:
        """The config, without `train.time`, of what `_next_trial` gave."""
        return config

    @classmethod
    def predictor(cls, card: CardT, weights: dict[str, Tensor] | Path) -> Predictor:
        """Make the predictor that `load` returns.

        `weights` holds the tensors, or is a path if the export is in a format that `export` wrote.
        Keyword arguments that a task adds, such as `prompt`, become options of `predict` and
        `load`. One named `to` gets the folder for files that come with the results.
        """
        raise InputError(f"the task {card['task']} makes no predictions")

    @classmethod
    def export(cls, card: CardT, tensors: dict[str, Tensor], folder: Path, format: str) -> None:
        """Write the model into `folder`, in a format other than plain safetensors.

        Keyword arguments that a task adds become options of `modelyard.export`.
        """
        raise InputError(f"the task {card['task']} can be exported as safetensors only")

    def _quantize(self, scorer: "Scorer", folder: Path, kind: str, max_drop: float) -> Quantized:
        """Replace the ONNX export in a folder. `scorer` holds this task."""
        raise InputError(f"the task {self.config.task.type} does not take --quantize")

    @classmethod
    def _exported(cls, trained: Weights, format: str) -> Weights:
        """The part of a trained model that a format can hold."""
        return trained

    @classmethod
    def _model_info(cls, card: CardT, name: str, folder: Path, format: str) -> ModelInfo:
        """For the model card of an export in `folder`, which its user knows as `name`."""
        if inspect.getattr_static(cls, "predictor") is vars(Task)["predictor"]:
            return ModelInfo(snippets.TENSORS.format(file=snippets.quoted(f"{name}/{WEIGHTS}")))
        return ModelInfo(snippets.with_modelyard(name))
