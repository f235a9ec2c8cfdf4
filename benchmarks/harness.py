"""What the benchmarks share: running commands with a clean slate, and in turns."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from textwrap import dedent
from typing import Any

import results
from results import record

HERE = Path(__file__).parent
SMOKE = os.environ.get("BENCH_SMOKE") == "1"
CONTINUE = os.environ.get("BENCH_CONTINUE") == "1"
PEERS = Path(os.environ.get("BENCH_PEERS", HERE.parent / ".venv/peers/bin/python"))
MODELYARD = [sys.executable, "-m", "modelyard"]
PROBE = [sys.executable, str(HERE / "probe.py")]
# The allocator setting that modelyard gives itself, and so the peers get too.
KEEP_MEMORY = ["MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={2**31 - 1}"]
# A process starts with its parent's peak memory as its own, so each command gets a small parent.
_PARENT = """
import os, sys, time
began = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
with open(sys.argv[1], "w") as file:
    print(time.perf_counter() - began, usage.ru_maxrss, file=file)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass
class Measured:
    seconds: float
    peak_mb: float
    """Of the largest process."""
    result: Any
    """The JSON on the command's last line of output, or else its run's scores."""


def measure(*command: object, cache: Path | None = None, status: int = 0) -> Measured:
    """Run a command in an empty folder, with an empty cache unless one is given."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as errors:
        environment = os.environ | {"MODELYARD_CACHE": str(cache or Path(folder, "cache"))}
        environment["BENCH_BEGAN"] = str(time.time())
        usage = Path(folder, ".usage")
        output = subprocess.run(
            list(map(str, [sys.executable, "-S", "-c", _PARENT, usage, *command])),
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=errors,
        )
        if not usage.exists() or output.returncode != status:
            errors.seek(0)
            sys.exit(f"{command} failed:\n{errors.read()}")
        seconds, kilobytes = map(float, usage.read_text().split())
        return Measured(seconds, kilobytes / 1024, _result(output.stdout.splitlines(), folder))


def _result(output: list[bytes], folder: str) -> Any:
    if output and output[-1].startswith(b"{"):
        return json.loads(output[-1])
    runs = Path(folder).glob("runs/*/run.json")
    return next((json.loads(run.read_text()).get("results") for run in runs), None)


def in_slices(commands: Mapping[str, list[Any]], caches: Path) -> dict[str, Measured]:
    """Whole commands, which take turns of a second, so that the machine's drift hits all alike.

    Each has the cache of its name in `caches`.
    """
    children, found, seconds = {}, {}, dict.fromkeys(commands, 0.0)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            while waiting := [name for name in commands if name not in found]:
                for name in waiting:
                    folder, began = Path(scratch, name), time.perf_counter()
                    if name not in children:
                        folder.mkdir()
                        with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
                            children[name] = subprocess.Popen(
                                list(map(str, commands[name])),
                                cwd=folder,
                                env=os.environ | {"MODELYARD_CACHE": str(caches / name)},
                                stdout=out,
                                stderr=err,
                                start_new_session=True,
                            )
                    child = children[name]
                    os.killpg(child.pid, signal.SIGCONT)
                    with suppress(subprocess.TimeoutExpired):
                        child.wait(1)
                    if child.returncode is None:
                        os.killpg(child.pid, signal.SIGSTOP)
                    seconds[name] += time.perf_counter() - began
                    if child.returncode:
                        sys.exit(f"{commands[name]} failed:\n{(folder / 'err').read_text()}")
                    if child.returncode == 0:
                        output = (folder / "out").read_bytes().splitlines()
                        found[name] = Measured(seconds[name], 0, _result(output, str(folder)))
        finally:
            for child in children.values():
                child.kill()
    return found


def alternate(
    what: str, unit: str, contestants: Mapping[str, Callable[[], float]], repeats: int
) -> dict[str, float]:
    """Take turns, so that a slow minute hits all alike. Records each one; returns the medians."""
    rounds = [
        {name: run() for name, run in contestants.items()} for _ in range(1 if SMOKE else repeats)
    ]
    return {
        name: record(f"{what}: {name}", unit, *(each[name] for each in rounds))
        for name in contestants
    }


def step_by_step(
    commands: Mapping[str, list[Any]], warm_up: int, steps: int
) -> dict[str, list[float]]:
    """The seconds of each step of commands that print a line a step.

    Only one runs at a time, loader workers included, and for one step: a shared machine's speed
    drifts by more from minute to minute than the commands differ.
    """
    warm_up, steps = (1, 1) if SMOKE else (warm_up, steps)
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    children: dict[str, subprocess.Popen[bytes]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for _ in range(warm_up + steps):
                for name, command in commands.items():
                    if name not in children:
                        folder = tempfile.mkdtemp(dir=scratch)
                        children[name] = subprocess.Popen(
                            list(map(str, command)),
                            cwd=folder,
                            env=os.environ | {"MODELYARD_CACHE": folder},
                            stdout=subprocess.PIPE,
                            stderr=subprocess.DEVNULL,
                            start_new_session=True,
                        )
                    child, began = children[name], time.perf_counter()
                    os.killpg(child.pid, signal.SIGCONT)
                    if not (child.stdout and b"step\n" in child.stdout):  # reads up to it
                        sys.exit(f"{command} ended early")
                    os.killpg(child.pid, signal.SIGSTOP)
                    seconds[name].append(time.perf_counter() - began)
        finally:
            for child in children.values():
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()
    return {name: values[warm_up:] for name, values in seconds.items()}


def rates(
    what: str, unit: str, amount: int, seconds: Mapping[str, list[float]]
) -> dict[str, float]:
    """Records the rate of each of `step_by_step`'s steps. Returns the medians."""
    return {
        name: record(f"{what}: {name}", unit, *(amount / each for each in taken))
        for name, taken in seconds.items()
    }


@cache
def hardware() -> dict[str, Any]:
    """What modelyard would take here. In another process, so that this one holds no GPU."""
    code = """
        import json, torch
        from modelyard.engine.config import Config
        from modelyard.engine.device.hardware import name_of
        from modelyard.engine.distributed.startup import start_runtime
        with start_runtime(Config(task={"type": ""})) as (_, found):
            print(json.dumps(found.describe() | {"cpu": name_of(torch.device("cpu"))}))
    """
    return measure(sys.executable, "-c", dedent(code)).result


def results_folder() -> Path:
    """Where results go. Those of a smoke test, and of each kind of device, stay apart."""
    path = HERE / "results" / ("smoke" if SMOKE else hardware()["device"])
    path.mkdir(parents=True, exist_ok=True)
    return path


def peer(script: str, environment: str | None = None) -> list[object]:
    """`environment` names that of a peer which cannot share the others'."""
    python = HERE.parent / ".venv" / environment / "bin/python" if environment else PEERS
    return ["env", *KEEP_MEMORY, python, HERE / "peers" / script]


def main(*functions: Callable[[Path], None]) -> None:
    parts, script = {each.__name__: each for each in functions}, Path(sys.argv[0]).stem
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= parts.keys():
        sys.exit(f"usage: {sys.argv[0]} DATA [{' | '.join(parts)}]...")
    failed = []
    for name in sys.argv[2:] or parts:
        title, path = str(parts[name].__doc__), results_folder() / f"{script}.{name}.json"
        if CONTINUE and results.hardware_of(path) == hardware():
            print(f"{script}.{name}: done already", flush=True)
            continue
        print(f"{script}.{name}: {title}", flush=True)
        path.unlink(missing_ok=True)
        try:
            with results.saving(path, title, hardware(), PEERS):
                parts[name](Path(sys.argv[1]).resolve())
        except (Exception, SystemExit):  # The other parts still run.
            traceback.print_exc()
            failed.append(f"{script}.{name}")
    if failed:
        sys.exit(f"these failed: {', '.join(failed)}")
