"""Runs the real command in child processes, forked from a server that has torch imported."""

import ctypes
import json
import multiprocessing
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from multiprocessing import forkserver
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["warm"])


@cache
def _start_server():
    # Before Python 3.13, the server does not take its parent's path.
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        forkserver.ensure_running()


@dataclass
class Ended:
    statuses: list
    out: str
    errors: list

    @property
    def err(self):
        return "".join(self.errors)

    @property
    def status(self):
        assert len(set(self.statuses)) == 1, (self.statuses, self.errors)
        return self.statuses[0]

    def ok(self):
        assert set(self.statuses) == {0}, self.err
        return self


def _main(environment, cwd, log, hooks, arguments):
    from modelyard.cli.main import main

    os.setsid()
    multiprocessing.set_start_method("fork", force=True)  # as for a command started from a shell
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    for stream, suffix in ((sys.stdout, "out"), (sys.stderr, "err")):
        os.dup2(os.open(f"{log}.{suffix}", os.O_WRONLY | os.O_CREAT), stream.fileno())
    for hook in hooks:
        hook()
    main(arguments)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Command:
    """`hooks` run in each child first. With several ranks, there is no launcher to end them."""

    def __init__(self, *arguments, ranks=1, hooks=()):
        _start_server()
        self.logs = tempfile.TemporaryDirectory()
        environment = dict(os.environ)
        if ranks > 1:
            environment |= {
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(free_port()),
                "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
                "WORLD_SIZE": str(ranks),
                "LOCAL_WORLD_SIZE": str(ranks),
            }
        self.children = []
        for rank in range(ranks):
            own = environment | ({"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {})
            log = f"{self.logs.name}/{rank}"
            setting = (own, Path.cwd(), log, hooks, list(map(str, arguments)))
            self.children.append(_context.Process(target=_main, args=setting))
            self.children[-1].start()

    def wait(self, timeout=180):
        try:
            for child in self.children:
                child.join(timeout)
                assert child.exitcode is not None, f"a rank hangs: {self._read('err')}"
        finally:
            self.kill()
        return Ended(
            [c.exitcode for c in self.children], "".join(self._read("out")), self._read("err")
        )

    def kill(self):
        for child in self.children:
            if child.is_alive():
                child.kill()
                child.join()

    def _read(self, suffix):
        return [path.read_text() for path in sorted(Path(self.logs.name).glob(f"*.{suffix}"))]


def run(*arguments, **options):
    return Command(*arguments, **options).wait()


def _patch(target, call, action, rank):
    owner, _, name = target.rpartition(".")
    owner = resolve_name(owner)
    original, calls = getattr(owner, name), iter(range(1, 10**9))

    def patched(*args, **kwargs):
        if next(calls) == call:
            action()
        return original(*args, **kwargs)

    if rank is None or os.environ.get("RANK", "0") == str(rank):
        setattr(owner, name, patched)


def before(target, call, action, rank=None):
    """A hook that does something just before a function's nth call."""
    return partial(_patch, target, call, action, rank)


def send(number):
    """To the child and its loader workers, as a terminal or a scheduler would."""
    return partial(os.killpg, 0, number)


def lose_the_readers():
    """A hook that leaves the output as `2>&1 | head` does."""
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)
    os.dup2(writer, 2)


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _raise(error):
    raise error


def fail(error):
    return partial(_raise, error)


def _await_save():
    for thread in threading.enumerate():
        if thread.name == "checkpoint":
            thread.join()


def print_encoded_samples():
    from modelyard.engine.inference import Inference

    original = Inference.run

    def run(self, *arguments):
        for chunk, loaded, result in original(self, *arguments):
            print(json.dumps(list(chunk)), flush=True)
            yield chunk, loaded, result

    Inference.run = run


def torchrun_on(host, options, arguments):
    """A hook that becomes torchrun in a network namespace. It forks the command's ranks."""
    from torch.distributed.run import main

    with Path("/run/netns", host).open() as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    script = find_spec("modelyard.__main__").origin
    main([*options, "--start-method=fork", "--run-path", script, *map(str, arguments)])
    sys.exit()


KEY = b"a fixed key, for comparing runs!"


def fixed_key():
    """A hook that gives private runs the same samples and noise."""
    secrets.token_bytes = lambda count: KEY[:count]


DIE, AWAIT_SAVE = _die, _await_save
STEP = "modelyard.engine.learner.Learner.step"
