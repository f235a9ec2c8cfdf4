"""What the benchmarks share: running a command with a clean slate, and printing a result."""

import json
import os
import platform
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
MODELYARD = [sys.executable, "-m", "modelyard"]
PROBE = [sys.executable, str(HERE / "probe.py")]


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
        began = time.perf_counter()
        with subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=errors,
        ) as child:
            assert child.stdout
            output = child.stdout.read().splitlines()
            _, code, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - began
        if os.waitstatus_to_exitcode(code) != status:
            errors.seek(0)
            sys.exit(f"{command} failed:\n{errors.read()}")
        result = None
        if output and output[-1].startswith(b"{"):
            result = json.loads(output[-1])
        elif runs := list(Path(folder).glob("runs/*/run.json")):
            result = json.loads(runs[0].read_text()).get("results")
    return Measured(seconds, usage.ru_maxrss / 1024, result)


def alternate(contestants: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, float]:
    """Take turns, so that a slow minute hits all alike. Prints each one; returns the medians."""
    rounds = [{name: run() for name, run in contestants.items()} for _ in range(repeats)]
    medians = {}
    for name in contestants:
        values = [each[name] for each in rounds]
        medians[name] = statistics.median(values)
        print(f"  {name}: {medians[name]:.4g} ({min(values):.4g} to {max(values):.4g})", flush=True)
    return medians


def step_by_step(
    commands: Mapping[str, list[Any]], warm_up: int, steps: int
) -> dict[str, list[float]]:
    """The seconds of each step of commands that print a line a step.

    Only one runs at a time, loader workers included, and for one step: a shared machine's speed
    drifts by more from minute to minute than the commands differ.
    """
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
                    if not (child.stdout and child.stdout.readline()):
                        sys.exit(f"{command} ended early")
                    os.killpg(child.pid, signal.SIGSTOP)
                    seconds[name].append(time.perf_counter() - began)
        finally:
            for child in children.values():
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()
    return {name: values[warm_up:] for name, values in seconds.items()}


def main(parts: Mapping[str, Callable[[Path], None]]) -> None:
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= parts.keys():
        sys.exit(f"usage: {sys.argv[0]} FLOWERS_FOLDER [{' | '.join(parts)}]...")
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "timm", "pillow"))
    print(f"{platform.platform()}, {os.cpu_count()} cores, {versions}")
    for name in sys.argv[2:] or parts:
        print(f"{name}: {parts[name].__doc__}", flush=True)
        parts[name](Path(sys.argv[1]).resolve())
