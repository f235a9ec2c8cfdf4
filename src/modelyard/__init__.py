"""Train vision and multimodal models from one config file.

The names in `__all__` are the public Python interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

if TYPE_CHECKING:
    from modelyard.api import audit, compose, evaluate, export, load, load_config, register, train
    from modelyard.data.sampler import Sampler, Slot
    from modelyard.data.stream import Batch, Stream, TensorStream
    from modelyard.engine.config import Config, TaskConfig
    from modelyard.engine.runtime import Runtime
    from modelyard.engine.task import Evaluation, Losses, Predictor, Task, Term, Update, Workbench
    from modelyard.errors import InputError, ModelyardError, SampleError
    from modelyard.metrics.metric import Metric
    from modelyard.runs.schema import GalleryItem, Panel, Results

__all__ = [
    "Batch",
    "Config",
    "Evaluation",
    "GalleryItem",
    "InputError",
    "Losses",
    "Metric",
    "ModelyardError",
    "Panel",
    "Predictor",
    "Results",
    "Runtime",
    "SampleError",
    "Sampler",
    "Slot",
    "Stream",
    "Task",
    "TaskConfig",
    "TensorStream",
    "Term",
    "Update",
    "Workbench",
    "audit",
    "compose",
    "evaluate",
    "export",
    "load",
    "load_config",
    "register",
    "train",
]

# Searched in order, the modules that need no torch first.
_HOMES = (
    "errors",
    "api",
    "engine.config",
    "runs.schema",
    "data.sampler",
    "data.stream",
    "engine.task",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _HOMES:
            if value := getattr(import_module(f"modelyard.{home}"), name, None):
                globals()[name] = value  # so that the next access does not come here
                return value
    raise AttributeError(f"module 'modelyard' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
