import gc
import os
import re
import tempfile
from contextlib import suppress

import auto_precision
import pytest

from modelyard.console import log

# Tests run side by side, and OpenMP crawls when its threads outnumber the cores.
os.environ["OMP_NUM_THREADS"] = "1"
# No tracker may report home from a test.
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
os.environ |= {"WANDB_MODE": "offline", "NO_ALBUMENTATIONS_UPDATE": "1"}

with suppress(ImportError):  # The GPU tests do without it.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="Run the tests that are marked slow too.")
    parser.addoption(
        "--auto", choices=["fp32", "bf16"], help="What `precision: auto` means on this CPU."
    )


def _wants_gpu(config):
    return re.search(r"(?<!not )\bgpu\b", config.option.markexpr)


def pytest_configure(config):
    # CUDA reads both once. With its devices hidden, `auto` is the CPU here and in every child.
    if _wants_gpu(config):
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if config.option.auto:
        os.environ[auto_precision.VARIABLE] = config.option.auto
        auto_precision.force()


@pytest.fixture(params=["fp32", "bf16"])
def auto(request, monkeypatch):
    """Runs a test as on a CPU without bf16 instructions, and as on one with them."""
    monkeypatch.setenv(auto_precision.VARIABLE, request.param)
    auto_precision.force()
    return request.param


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.option.slow:
        pytest.skip("slow; `make test-all` runs it")
    if item.get_closest_marker("gpu"):
        import torch

        if not _wants_gpu(item.config):
            pytest.skip("needs a CUDA device, which only `pytest -m gpu` shows to the tests")
        if not torch.cuda.is_available():
            pytest.skip("torch finds no CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports leave a million objects that never die, and each full collection would walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A worker cannot send a captured log that names a file whose name is not UTF-8."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report


@pytest.fixture(scope="session", autouse=True)
def _homes(tmp_path_factory):
    """Keeps fixtures that outlive a test out of the user's own cache."""
    homes = tmp_path_factory.mktemp("homes")
    os.environ |= {"MODELYARD_CACHE": str(homes / "cache"), "MODELYARD_KEYS": str(homes / "keys")}
    # Killed children leave temporary files. The path must be short, since sockets go there too.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as os.environ["TMPDIR"]:
        yield homes


@pytest.fixture(autouse=True)
def _private_cache(_homes, monkeypatch):
    # Not `mktemp`, which lists all earlier folders to number the next.
    monkeypatch.setenv("MODELYARD_CACHE", tempfile.mkdtemp(prefix="cache", dir=_homes))
    monkeypatch.setenv("MODELYARD_KEYS", tempfile.mkdtemp(prefix="keys", dir=_homes))


@pytest.fixture(autouse=True)
def _visible_log(monkeypatch):
    monkeypatch.setattr(log, "propagate", True)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path
