"""Finds a task by its name: a built-in one, or one that a package or the program registers."""

from importlib import import_module, metadata
from types import ModuleType
from typing import TYPE_CHECKING, Literal, get_args

from modelyard.errors import InputError

if TYPE_CHECKING:
    from modelyard.config.job import JobConfig
    from modelyard.engine.config import TaskConfig
    from modelyard.engine.task import Task

ENTRY_POINTS = "modelyard.tasks"

Format = Literal["safetensors", "onnx", "hf", "pops"]
"""The formats of an export. Each task writes some of them."""
FORMATS: tuple[Format, ...] = get_args(Format)
"""What a run can be exported as. Each task writes some of them."""

# The package, its config class and its task class. Configs load alone, and so without torch.
BUILT_IN = {
    "classify": ("image.classify", "ClassifyConfig", "ClassifyTask"),
    "multitask": ("image.multitask", "MultitaskConfig", "MultitaskTask"),
    "multilabel": ("image.multitask", "MultilabelConfig", "SingleRoutineTask"),
    "regress": ("image.multitask", "RegressConfig", "SingleRoutineTask"),
    "segment": ("image.multitask", "SegmentConfig", "SingleRoutineTask"),
    "contrastive": ("image.multitask", "ContrastiveConfig", "SingleRoutineTask"),
    "vlm": ("vlm", "VlmConfig", "VlmTask"),
    "operator": ("operator", "OperatorConfig", "OperatorTask"),
    "anonymize": ("inpaint", "InpaintConfig", "InpaintTask"),
}
# The module of its config, its config class, and the module that runs it.
JOBS = {
    "anonymize": ("anonymizer.config", "AnonymizeJob", "anonymizer.job"),
    "compose": ("tasks.operator.config", "ComposeJob", "tasks.operator.compose.composer"),
}


_registered: "dict[str, type[Task]]" = {}


def names() -> list[str]:
    return [*BUILT_IN, *sorted({*metadata.entry_points(group=ENTRY_POINTS).names, *_registered})]


def register(kind: "type[Task]") -> str:
    """Returns its name: the default of its config's `type`, or else the class's in lower case."""
    default = kind.config_class.model_fields["type"].default
    name = default if isinstance(default, str) else kind.__name__.lower()
    if name in BUILT_IN:
        raise InputError(
            f"{name} is a built-in task. Give {kind.__name__}'s config another `type`."
        )
    _registered[name] = kind
    return name


def task_class(name: str) -> "type[Task]":
    if name in BUILT_IN:
        package, _, task = BUILT_IN[name]
        return getattr(import_module(f"modelyard.tasks.{package}.task"), task)
    if name in _registered:
        return _registered[name]
    registered = metadata.entry_points(group=ENTRY_POINTS)
    if name not in registered.names:
        raise InputError(f"there is no task {name!r}. Choose from: {', '.join(names())}.")
    return registered[name].load()


def config_class(name: str) -> "type[TaskConfig]":
    if name in BUILT_IN:
        package, config, _ = BUILT_IN[name]
        return getattr(import_module(f"modelyard.tasks.{package}.config"), config)
    return task_class(name).config_class


def job_class(name: str) -> "type[JobConfig]":
    if name not in JOBS:
        raise InputError(f"there is no job {name!r}. Choose from: {', '.join(JOBS)}.")
    module, config, _ = JOBS[name]
    return getattr(import_module(f"modelyard.{module}"), config)


def job_runner(job: "JobConfig") -> ModuleType:
    """The module whose functions `check` and `run` take this job."""
    return import_module(f"modelyard.{JOBS[job.job][2]}")
