"""Reads run folders into the report. Needs neither torch nor the data."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from modelyard.runs.files import read_json, write_text
from modelyard.runs.folder import RunFolder
from modelyard.runs.log import headline
from modelyard.runs.report import RunView, render


def write_report(
    runs: Sequence[RunFolder], to: Path, ending: Mapping[str, Any] | None = None
) -> None:
    """`ending` holds what is about to be added to run.json."""
    names = [run.path.resolve().name for run in runs]
    if len(set(names)) < len(names):
        names = [str(run.path) for run in runs]
    views = [
        _view(run, name, run.info() | dict(ending or {}))
        for run, name in zip(runs, names, strict=True)
    ]
    write_text(to, render(views))


def flat_config(run: RunFolder) -> dict[str, Any]:
    return _flat(YAML(typ="safe", pure=True).load(run.config))


def _view(run: RunFolder, name: str, info: Mapping[str, Any]) -> RunView:
    config, hardware, spent = flat_config(run), info["hardware"], info.get("privacy_spent")
    facts = {
        "status": info["status"],
        "task": config["task.type"],
        "model": config.get("task.model.name"),
        "steps": f"{info.get('last_step', info['steps']):,}" if info["steps"] else None,
        "final weights": f"step {info['final_step']:,}"
        if info.get("final_step") != info.get("last_step")
        else None,
        "hardware": f"{hardware['processes']} x {hardware['name']}, {hardware['precision']}",
        "privacy": spent and f"epsilon {spent['epsilon']:.3g}, delta {spent['delta']:g}",
        "error": info.get("error"),
    }
    return RunView(
        name=name,
        facts={key: value for key, value in facts.items() if value},
        results={dataset: headline(values) for dataset, values in info.get("results", {}).items()},
        metrics=run.metrics.read(),
        panels=(read_json(run.panels) if run.panels.exists() else []) + run.previews.panels(),
        config=config,
    )


def _flat(mapping: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in mapping.items():
        if isinstance(value, Mapping) and value:
            flat |= _flat(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
