"""Decides whether a folder's run is the one that was asked for, and records each launch."""

import platform
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from modelyard import __version__
from modelyard.config.document import Document
from modelyard.config.dump import changes, differences, outside
from modelyard.console import log
from modelyard.engine.config import Config
from modelyard.engine.hardware import Hardware
from modelyard.engine.task import Task
from modelyard.engine.world import World
from modelyard.errors import InputError, listing
from modelyard.runs.folder import RunFolder
from modelyard.runs.table import read_csv

_PACKAGES = ("torch", "torchvision", "timm", "transformers", "peft", "diffusers", "numpy", "pillow")
_HARMLESS = (
    *("runtime", "checkpoint", "tracking"),
    *("train.log_every", "train.micro_batch_size", "train.recovery"),
)


def environment(config: Config[Any], hardware: Hardware, world: World) -> dict[str, Any]:
    """All that must stay the same for a resume to be bit for bit."""
    versions = {"python": platform.python_version(), "modelyard": __version__}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    parallel = config.runtime.parallel.model_dump(mode="json", exclude={"timeout"})
    return {
        "versions": versions,
        "hardware": {**hardware.describe(), "processes": world.size},
        "execution": {
            "micro_batch_size": config.train.micro_batch_size,
            "compile": config.runtime.compile is True,
            "deterministic": config.runtime.deterministic,
            "parallel": parallel,
        }
        | ({"tf32": True} if config.runtime.tf32 and hardware.device.type == "cuda" else {}),
    }


def has_work(run: RunFolder) -> bool:
    """Whether the folder holds anything that a different run would destroy."""
    return run.exists() and (run.weights.exists() or any(run.checkpoints.path.glob("*-*")))


def _saved(run: RunFolder, config: Config[Any]) -> Config[Any]:
    document = Document.load(run.config)
    if (kind := document.peek("task.type")) != config.task.type:
        raise InputError(f"{run.path} holds a run of the task {kind}. Choose another --out.")
    return document.build(type(config))


def without_source(run: RunFolder, config: Config[Any]) -> Config[Any]:
    """If `init_from` is gone, take what was settled from it out of the run, which outlives it."""
    if not (config.init_from and not Path(config.init_from).exists() and has_work(run)):
        return config
    changed = changes(_saved(run, config), config)
    return config.fill({key: old for key, (old, new) in changed.items() if new == "auto"})


def found_size(run: RunFolder, config: Config[Any], hardware: Hardware, world: World) -> int | None:
    """What the run found for `micro_batch_size: auto`, if that was on the same hardware."""
    if config.train.micro_batch_size != "auto" or not has_work(run):
        return None
    then, now = run.info(), environment(config, hardware, world)
    same = then.get("micro_batch_size_found", False) and then["hardware"] == now["hardware"]
    same &= then["execution"]["parallel"] == now["execution"]["parallel"]
    return then["execution"]["micro_batch_size"] if same else None


def require_same_run(run: RunFolder, task: Task) -> None:
    config = task.config
    saved = _saved(run, config)
    changed = changes(saved, config)
    harmless = [*_HARMLESS, *(f"task.{key}" for key in config.task.data_keys)]
    if saved.evaluation.final == "last" and not saved.evaluation.patience:
        harmless.append("evaluation.every")
    if saved.init_from and config.init_from and not Path(saved.init_from).exists():
        harmless.append("init_from")  # it has moved
    way_on = (
        "\nTo start afresh, choose another --out."
        f"\nTo go on from its weights with the same model, add: "
        f"init_from={run.path} --out NEW_FOLDER"
    )
    if keys := outside(changed, harmless):
        lines = _lines({key: changed[key] for key in keys})
        raise InputError(f"{run.path} holds a run with another config:{listing(lines)}{way_on}")
    if changed := differences(run.info()["data"], task.fingerprint()):
        lines = _lines(changed) + _changed_samples(run, task)
        raise InputError(f"{run.path} holds a run on other data:{listing(lines, 16)}{way_on}")


def report_changes(run: RunFolder, now: Mapping[str, Any]) -> bool:
    """Returns whether the run goes on bit for bit."""
    info = run.info()
    changed = differences({key: info.get(key) for key in now}, now)
    # A package that was absent, or not yet recorded, played no part.
    changed = {k: v for k, v in changed.items() if not (k.startswith("versions.") and None in v)}
    if changed:
        log.warning(
            "the run goes on with the same samples, but not bit for bit, because these changed:"
            + listing(_lines(changed))
        )
    return not changed


def _lines(changed: Mapping[str, tuple[Any, Any]]) -> list[str]:
    return [f"{key}: {old} -> {new}" for key, (old, new) in changed.items()]


def _changed_samples(run: RunFolder, task: Task) -> list[str]:
    if not run.samples.exists():
        return []
    before = {tuple(row.values()) for row in read_csv(run.samples)}
    now = {tuple(row.values()) for row in task.records()}
    lines = [(row, "gone") for row in before - now] + [(row, "new") for row in now - before]
    return [f"{mark}: {', '.join(row)}" for row, mark in sorted(lines)]
