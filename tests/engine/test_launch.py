"""Real launchers, two hosts, and ranks that die."""

import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from children import DIE, STEP, Command, before, fail, free_port, run, send, torchrun_on
from runs_helpers import assert_close, info, lines, toy

import modelyard

pytestmark = pytest.mark.usefixtures("here")
ENDLESS = ["train.steps=1000000", "evaluation.every=1000000"]


@pytest.fixture
def start(monkeypatch):
    """Starts commands that can import the toy tasks, and ends whatever is left of them."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "plugin"))
    started = []

    def popen(*command):
        started.append(subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True))
        return started[-1]

    yield popen
    for process in started:
        process.kill()
        process.wait()


def has_steps(run_folder):
    return Path(run_folder, "metrics.jsonl").exists() and len(lines(run_folder)) > 1


def await_steps(run_folder, process):
    while not has_steps(run_folder):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.1)


def test_nproc_saves_on_sigterm_and_names_a_killed_rank(start):
    command = [sys.executable, "-m", "modelyard", "train", toy(), *ENDLESS, "--nproc", 2]
    launcher = start(*command, "--out", "run")
    await_steps("run", launcher)
    launcher.terminate()
    errors = launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 128 + signal.SIGTERM
    assert "is saved" in errors
    assert info("run")["hardware"]["processes"] == 2

    launcher = start(*command, "--out", "run")
    while "Device:" not in launcher.stderr.readline():
        assert launcher.poll() is None
    children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
    os.kill(int(children[-1]), signal.SIGKILL)
    errors = launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 1
    assert "rank 1 was killed by SIGKILL" in errors
    assert "Traceback" not in errors


def test_a_rank_that_fails_ends_all_with_its_cause():
    ended = run("train", toy(), ranks=3, hooks=[before(STEP, 3, fail(KeyError("oops")), rank=2)])
    assert ended.status == 1
    assert ended.err.count("error:") == 1
    assert "rank 2 on" in ended.err
    assert "oops" in ended.err


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_dies_ends_the_other(rank):
    ended = run("train", toy(), ranks=2, hooks=[before(STEP, 3, DIE, rank=rank)])
    assert (ended.statuses[rank], ended.statuses[1 - rank]) == (-signal.SIGKILL, 1)
    assert "another rank died" in ended.err


def test_a_loader_worker_that_dies_ends_all_ranks():
    hooks = [before("toys.Tokens.load", 12, DIE, rank=1)]
    ended = run("train", toy(), *ENDLESS, "runtime.workers=1", ranks=2, hooks=hooks)
    assert ended.status == 1
    assert "a loader process died" in ended.err


LEAVING = """
import atexit, pathlib, sys
names = pathlib.Path("/proc/self/task").glob
atexit.register(lambda: print(*(name.read_text() for name in names("*/comm")), file=sys.stderr))
import torch
from modelyard.engine.distributed.world import joined
with joined(torch.device("cpu"), 60) as world:
    assert world.sum([1.0]) == [2.0]
if sys.argv[1] == "script":
    torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the threads' names in /proc")
@pytest.mark.parametrize("destroyer", ["modelyard", pytest.param("script", marks=pytest.mark.slow)])
def test_no_thread_of_gloo_is_left_when_the_interpreter_shuts_down(start, destroyer):
    place = ["MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free_port()}", "GLOO_SOCKET_IFNAME=lo"]
    command = ["WORLD_SIZE=2", sys.executable, "-c", LEAVING, destroyer]
    for rank in [start("env", *place, f"RANK={number}", *command) for number in (0, 1)]:
        threads = rank.communicate(timeout=120)[1]
        assert rank.returncode == 0, threads
        assert "python" in threads
        assert "gloo" not in threads
        assert "Traceback" not in threads


def ip(*arguments):
    return subprocess.run(["ip", *arguments], capture_output=True, text=True, check=True)


@pytest.fixture
def hosts():
    """Two network namespaces, joined by a virtual cable."""
    if not shutil.which("ip"):
        pytest.skip("making test hosts needs iproute2")
    names = [f"modelyard-{os.getpid()}-{number}" for number in (0, 1)]
    try:
        for name in names:
            ip("netns", "add", name)
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"10.77.0.{number}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
    except subprocess.CalledProcessError as error:
        pytest.skip(f"this user may not make network namespaces: {error.stderr.strip()}")
    else:
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def node(number):
    return ["--nnodes=2", f"--node-rank={number}", "--master-addr=10.77.0.1"]


def test_two_hosts_train_as_one_process_does(start, hosts, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "wire")
    config = toy(optimizer="sgd", runtime={"parallel": "fsdp"})
    launchers = [
        start(
            *("ip", "netns", "exec", host, sys.executable, "-m", "torch.distributed.run"),
            *(*node(number), "-m", "modelyard", "train", config, "--out", "run"),
        )
        for number, host in enumerate(hosts)
    ]
    modelyard.train(config, "one")
    for launcher in launchers:
        errors = launcher.communicate(timeout=180)[1]
        assert launcher.returncode == 0, errors
    assert_close("run", "one")


@pytest.mark.slow
def test_a_cut_cable_ends_both_hosts_with_the_cause(hosts, monkeypatch, request):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "wire")
    command = ["train", toy(), *ENDLESS, "runtime.parallel.timeout=4", "--out", "run"]
    launchers = []
    for number, host in enumerate(hosts):
        launchers.append(Command(hooks=[partial(torchrun_on, host, node(number), command)]))
        request.addfinalizer(launchers[-1].kill)
    while not has_steps("run"):
        for launcher in launchers:
            assert launcher.children[0].is_alive(), launcher.wait().err
        time.sleep(0.1)
    ip("-n", hosts[1], "link", "set", "wire", "down")
    for launcher in launchers:
        ended = launcher.wait(120)
        assert "has been silent for 4 s" in ended.err
        assert ended.status != 0


def test_an_error_in_a_loader_worker_ends_the_process(start):
    # The trial batch passes; the stream then fails to read a number, inside a worker.
    config = toy(task={"poison": {"3": "no number"}}, runtime={"workers": 2})
    code = f"import modelyard; modelyard.train('{config}', 'run')"
    process = start(sys.executable, "-c", code)
    assert "no number" in process.communicate(timeout=90)[1]
    assert process.returncode == 1


def test_a_signal_before_the_loop_is_no_failure():
    hooks = [before("toys.Sequences.build", 1, send(signal.SIGTERM), rank=1)]
    assert run("train", toy(), ranks=2, hooks=hooks).status == 128 + signal.SIGTERM
