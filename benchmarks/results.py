"""What a benchmark found: printed as it comes, saved with its machine, and set out as a table."""

import json
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_PACKAGES = (
    *("modelyard", "torch", "timm", "pillow", "transformers", "peft", "diffusers", "opacus"),
    *("lightning", "fastai", "webdataset", "deface", "scikit-learn", "onnxruntime", "openvino"),
    "cleanlab",
)
_LIST = "import importlib.metadata as m; [print(d.name, d.version) for d in m.distributions()]"

_rows: list[dict[str, Any]] = []


def _cells(row: dict[str, Any]) -> list[str]:
    values = row["values"]
    spread = f"{min(values):.4g} to {max(values):.4g}" if values[1:] else ""
    middle = f"{statistics.median(values):.4g} {row['unit']}"
    return [row["what"], middle, spread, str(len(values)), row.get("target", "")]


def record(what: str, unit: str, *values: float, **more: Any) -> float:
    """Returns the median."""
    _rows.append({"what": what, "unit": unit, "values": values, **more})
    what, middle, spread, _, target = _cells(_rows[-1])
    notes = "; ".join(filter(None, [spread, target and f"target: {target}"]))
    print(f"  {what}: {middle}{notes and f' ({notes})'}", flush=True)
    return statistics.median(values)


def ratio(what: str, value: float, target: str = "") -> None:
    record(what, "times", value, target=target)


def _versions(python: object) -> str:
    listed = subprocess.run([str(python), "-c", _LIST], capture_output=True, text=True).stdout
    found = dict(line.lower().split()[:2] for line in listed.splitlines())
    return ", ".join(f"{name} {found[name]}" for name in _PACKAGES if name in found)


def _commit() -> str:
    """Nothing, in a copy without git."""
    with suppress(OSError):
        command = ["git", "rev-parse", "--short", "HEAD"]
        return subprocess.run(
            command, cwd=Path(__file__).parent, capture_output=True, text=True
        ).stdout.strip()
    return ""


@contextmanager
def saving(path: Path, title: str, hardware: dict[str, Any], peers: Path) -> Iterator[None]:
    """Writes what the block records, unless it fails."""
    _rows.clear()
    commit, began = _commit(), time.perf_counter()
    yield
    setting = [f"{platform.system()}, {os.cpu_count()} cores", f"ours: {_versions(sys.executable)}"]
    setting += [f"peers: {_versions(peers)}"] if peers.exists() else []
    found = {"version": 2, "title": title, "commit": commit, "hardware": hardware}
    found |= {"seconds": round(time.perf_counter() - began), "setting": setting, "rows": _rows}
    path.write_text(json.dumps(found, indent=1) + "\n")


def hardware_of(path: Path) -> dict[str, Any] | None:
    return json.loads(path.read_text()).get("hardware") if path.exists() else None


def table(paths: Sequence[Path]) -> str:
    lines = ["| What | Median | Range | Runs | Target |", "|---|---|---|---|---|"]
    settings: dict[str, None] = {}
    for path in paths:
        found = json.loads(path.read_text())
        settings |= dict.fromkeys(found["setting"])
        machine = "{name}, {precision}".format(**found["hardware"])
        lines.append(f"| **{path.stem}**: {found['title']} | {machine} | | | |")
        lines += [f"| {' | '.join(_cells(row))} |" for row in found["rows"]]
    return "\n".join([*(f"- {line}" for line in settings), "", *lines, ""])
