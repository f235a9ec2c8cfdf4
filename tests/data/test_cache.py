import errno
import multiprocessing
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from modelyard.data.cache import Cache
from modelyard.errors import InputError

VALUE = bytes(range(256)) * 380  # Ten of these fit in a megabyte.


@pytest.fixture
def megabyte(monkeypatch):
    monkeypatch.setenv("MODELYARD_CACHE_GB", "0.001")


def entries(cache):
    return list(cache.folder.glob("v1/??/*"))


def fill(cache, prefix, count):
    for index in range(count):
        cache.put(f"{prefix}{index}", VALUE)


def present(cache, prefix, count):
    return [index for index in range(count) if cache.get(f"{prefix}{index}") == VALUE]


@pytest.mark.parametrize("value", [b"", VALUE, np.arange(12.0).reshape(3, 4)], ids=type)
def test_a_value_comes_back_writable_under_any_key(value):
    key = "../caf\udce9 \0" * 100
    cache = Cache()
    assert cache.get(key) is None
    cache.put(key, value)
    stored = pickle.loads(pickle.dumps(cache)).get(key)
    assert stored == bytes(value)
    assert not memoryview(stored).readonly


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b"x" + b[1:]])
def test_a_damaged_entry_is_a_miss_and_is_rebuilt(damage, caplog):
    cache = Cache()
    cache.put("a", VALUE)
    (entry,) = entries(cache)
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.get("a") is None
    assert "damaged" in caplog.text
    cache.put("a", VALUE)
    assert cache.get("a") == VALUE


def test_data_larger_than_the_bound_keeps_what_fits(megabyte, caplog):
    cache = Cache()
    fill(cache, "a", 30)
    assert present(cache, "a", 30) == list(range(10))
    assert caplog.text.count("is full") == 1


def test_a_later_run_evicts_the_least_recently_used(megabyte):
    fill(Cache(), "old", 10)
    cache = Cache()
    cache.get("old0")
    fill(cache, "new", 4)
    assert present(cache, "old", 10) == [0, 5, 6, 7, 8, 9]
    assert present(cache, "new", 4) == [0, 1, 2, 3]


def test_a_lost_ledger_is_recounted(megabyte):
    cache = Cache()
    fill(cache, "a", 8)
    (cache.folder / "v1" / "ledger").unlink()
    fill(cache, "b", 8)
    assert len(entries(cache)) == 10


def test_processes_share_the_bound(megabyte):
    cache = Cache()
    context = multiprocessing.get_context("fork")
    workers = [context.Process(target=fill, args=(cache, prefix, 20)) for prefix in "ab"]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0]
    # Each writer may have one entry under way when the other takes the last place.
    assert 10 <= len(present(cache, "a", 20) + present(cache, "b", 20)) <= 12


def test_threads_never_see_half_an_entry():
    cache = Cache()

    def rewrite(_):
        cache.put("a", VALUE)
        return cache.get("a") == VALUE

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(rewrite, range(100)))


def test_zero_switches_it_off(monkeypatch, caplog):
    monkeypatch.setenv("MODELYARD_CACHE_GB", "0")
    cache = Cache()
    cache.put("a", VALUE)
    assert cache.get("a") is None
    assert not list(cache.folder.iterdir())
    assert not caplog.text


@pytest.mark.parametrize("text", ["lots", "-1", "nan", "inf"])
def test_a_bad_bound_is_refused(monkeypatch, text):
    monkeypatch.setenv("MODELYARD_CACHE_GB", text)
    with pytest.raises(InputError, match="MODELYARD_CACHE_GB"):
        Cache()


def test_the_disk_keeps_a_margin(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9))
    cache = Cache()
    cache.put("a", VALUE)
    assert not entries(cache)


def test_a_failed_write_warns_once_and_leaves_nothing(monkeypatch, caplog):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "replace", no_space)
    cache = Cache()
    fill(cache, "a", 3)
    assert caplog.text.count("No space left") == 1
    assert not list(cache.folder.glob("v1/*/*"))


def test_an_unusable_folder_only_warns(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MODELYARD_CACHE", str(tmp_path / "file"))
    cache = Cache()
    fill(cache, "a", 3)
    assert cache.get("a0") is None
    assert caplog.text.count("Cannot write") == 1


def test_a_deleted_folder_comes_back():
    cache = Cache()
    fill(cache, "a", 1)
    shutil.rmtree(cache.folder)
    fill(cache, "b", 1)
    assert (present(cache, "a", 1), present(cache, "b", 1)) == ([], [0])


def test_what_a_killed_writer_left_is_removed():
    fill(Cache(), "a", 1)
    old, live = (Cache().folder / "v1" / "tmp" / name for name in ("0" * 24, "1" * 24))
    old.touch()
    live.touch()
    os.utime(old, (0, 0))
    fill(Cache(), "b", 1)
    assert (old.exists(), live.exists()) == (False, True)
