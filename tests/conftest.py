import os

import pytest
from hypothesis import settings

from modelyard.console import log

# Tests run side by side, and OpenMP crawls when its threads outnumber the cores.
os.environ["OMP_NUM_THREADS"] = "1"
# No tracker may report home from a test.
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
os.environ["WANDB_MODE"] = "offline"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MODELYARD_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("MODELYARD_KEYS", str(tmp_path_factory.mktemp("keys")))


@pytest.fixture(autouse=True)
def _visible_log(monkeypatch):
    monkeypatch.setattr(log, "propagate", True)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path
