"""The Python API, on which the commands are built. torch is imported only once it is needed."""

from modelyard.api.auditing import audit
from modelyard.api.configs import is_config, load_config, open_config
from modelyard.api.evaluation import eval_overrides, evaluate, watch
from modelyard.api.exporting import export
from modelyard.api.loading import compose, load
from modelyard.api.training import check, register, train

__all__ = [
    "audit",
    "check",
    "compose",
    "eval_overrides",
    "evaluate",
    "export",
    "is_config",
    "load",
    "load_config",
    "open_config",
    "register",
    "train",
    "watch",
]
