"""The Python API away from a shell: in a thread, without a terminal, and under `spawn`."""

import io
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr
from pathlib import Path

import pytest
from runs_helpers import TINY, assert_identical, photos

import modelyard
from modelyard import console

pytestmark = pytest.mark.usefixtures("here")
SHORT = [*TINY, "train.steps=2", "train.batch_size=4", "task.data.val_fraction=0"]


@pytest.fixture
def spawn():
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


def test_a_thread_with_spawned_workers_trains_the_same(spawn):
    modelyard.train(photos(Path("photos"), 9), "plain", [*SHORT, "runtime.workers=0"])
    with redirect_stderr(io.StringIO()) as messages, ThreadPoolExecutor() as pool:
        pool.submit(modelyard.train, "photos", "spawned", [*SHORT, "runtime.workers=1"]).result()
    assert "done." in messages.getvalue()
    assert_identical("plain", "spawned")


def test_overrides_leave_the_text_of_a_config_object_alone():
    folder = photos(Path("${a} $${b}").absolute(), 9)
    config = modelyard.load_config(folder, SHORT)
    modelyard.train(config, "run", ["seed=3"])
    saved = modelyard.load_config("run/config.yaml")
    assert (saved.seed, saved.task.data.train) == (3, str(folder))


def test_progress_shows_slow_work_and_an_unknown_total(monkeypatch, caplog):
    times = iter([0, 20, 0, 10])
    monkeypatch.setattr(console, "time", type("Clock", (), {"monotonic": times.__next__}))
    with console.progress("slow", 3, "steps") as advance:
        advance(1, "a note")
    with console.progress("open", None, "rows") as advance:
        advance(50)
    assert caplog.messages == [
        "slow: 1/3 steps, 20.0 s each, 0:00:40 left, a note",
        "open: 50 rows, 5.0/s",
    ]
