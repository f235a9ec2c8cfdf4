"""Decides whether a folder's run is the one that was asked for."""

import json
import platform
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from importlib import metadata
from pathlib import Path
from typing import Any

from modelyard import __version__
from modelyard.config.document import Document
from modelyard.config.dump import changes, differences, outside
from modelyard.config.signed import without_signatures
from modelyard.config.stored import as_stored, dotted, with_key_of
from modelyard.console import log
from modelyard.data.cache import Cache
from modelyard.data.ledger import Ledger
from modelyard.data.validate import MAX_BAD_SHARE
from modelyard.engine.config import Config
from modelyard.engine.device.hardware import Hardware
from modelyard.engine.distributed.world import World
from modelyard.engine.task import Task
from modelyard.errors import InputError, listing
from modelyard.runs.files import read_json, require_version, write_text
from modelyard.runs.folder import RunFolder
from modelyard.runs.table import read_csv
from modelyard.runs.trials import Trials

_PACKAGES = ("torch", "torchvision", "timm", "transformers", "peft", "diffusers", "numpy", "pillow")
_HARMLESS = (
    *("runtime", "checkpoint", "tracking"),
    *("train.log_every", "train.micro_batch_size", "train.recovery", "task.fast_path"),
    *("task.teacher.run", "task.teacher.unlabelled"),  # The fingerprint covers what they hold.
)
_LENGTH = ("train.epochs", "train.steps")  # A recipe sets one if the command sets neither.
_LEDGER_FORMAT = 1


def environment(config: Config[Any], hardware: Hardware, world: World) -> dict[str, Any]:
    """All that must stay the same for a resume to be bit for bit."""
    versions = {"python": platform.python_version(), "modelyard": __version__}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    section = config.runtime.parallel
    # Release 0.2.0 recorded none of the newer keys.
    unused = [key for key, old in section.former_defaults.items() if getattr(section, key) == old]
    parallel = section.model_dump(mode="json", exclude={"timeout", *unused})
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


def require_same_kind(run: RunFolder, timed: bool) -> None:
    """A run with `train.time` and one without must not take each other's folder."""
    if timed and has_work(run) and not (run.trials.exists() and Trials.read(run).best()):
        raise InputError(f"{run.path} holds a run without train.time. Choose another --out.")
    if not timed and run.trials.exists() and not run.exists():
        raise InputError(
            f"{run.path} holds an unfinished run with train.time. Repeat its command, or choose "
            "another --out."
        )


def _saved(run: RunFolder, config: Config[Any]) -> Config[Any]:
    document = Document.load(run.config)
    if (kind := document.peek("task.type")) != config.task.type:
        raise InputError(f"{run.path} holds a run of the task {kind}. Choose another --out.")
    return as_stored(document.build(type(config)))


def given(config: Config[Any]) -> dict[str, Any]:
    """What the command chose, rather than left to a default or to the recipe, by dotted key."""
    usual = dict(dotted(config.task.usual(config)))
    return {
        key: {} if isinstance(value, Mapping) else without_signatures(value)
        for key, value in dotted(config.model_dump(mode="json", exclude_unset=True))
        if value not in ("auto", usual.get(key, "auto"))
    }


def with_saved_settings(run: RunFolder, config: Config[Any]) -> Config[Any]:
    """The run's own config, if the command asks for nothing else: defaults may have changed."""
    saved, now, first = _saved(run, config), given(config), run.info().get("given")
    changed, harmless = changes(saved, config), harmless_keys(saved, config)
    differing = {key: changed[key][1] for key in outside(changed, harmless)}
    gaps = [key for key, new in differing.items() if new == "auto" or (key in _LENGTH and not new)]
    if first is None:  # Release 0.2.0 kept no record of its command, so use its defaults.
        newer = config.task._newly_translated
        now = {key: value for key, value in now.items() if key not in newer}
        asked = outside(changes(saved, as_stored(config)), newer)
        asked = [key for key in asked if key in now or key not in gaps]
    else:
        asked = [key for key in changed if now.get(key, "auto") != first.get(key, "auto")]
    kept = [key for key in differing if key not in (*asked, *now, *gaps)]
    if differing.keys() & asked:  # `require_same_run` decides, once each `auto` is resolved.
        config = as_stored(config) if first is None else config
        if config.init_from and not Path(config.init_from).exists():
            config = config.fill({key: changed[key][0] for key in gaps})
        return reduce(lambda merged, key: with_key_of(merged, saved, key), kept, config)
    if named := kept + (gaps if first is None else []):
        lines = [f"{key}: {changed[key][0]}" for key in named]
        log.info(f"{run.path} keeps the settings that it began with:{listing(lines, len(lines))}")
    return reduce(lambda merged, key: with_key_of(merged, config, key), harmless, saved)


def harmless_keys(saved: Config[Any], config: Config[Any]) -> list[str]:
    """The keys that may change between launches."""
    keys = [*_HARMLESS, *(f"task.{key}" for key in config.task.data_keys)]
    if saved.evaluation.final == "last" and not saved.evaluation.patience:
        keys.append("evaluation.every")
    if saved.init_from and config.init_from and not Path(saved.init_from).exists():
        keys.append("init_from")  # it has moved
    return keys


def _ledger_key(run: RunFolder) -> str:
    return f"ledger {_LEDGER_FORMAT} {run.info()['data']}"


def read_ledger(run: RunFolder) -> Ledger:
    if run.ledger.exists():
        stored = read_json(run.ledger)
        require_version(stored.get("format"), _LEDGER_FORMAT, run.ledger)
    else:
        stored = json.loads(Cache(index=True).get(_ledger_key(run)) or "null")
    stored = stored or {"files": {}, "facts": {}}
    return Ledger(stored["files"], stored["facts"], rules=rules_of(run))


def rules_of(run: RunFolder) -> int:
    return run.info().get("data_rules", 1)


def write_ledger(run: RunFolder, ledger: Ledger, in_folder: bool) -> None:
    files = {path: ledger.files[path] for path in sorted(ledger.seen)}
    text = json.dumps({"format": _LEDGER_FORMAT, "files": files, "facts": ledger.facts})
    if not in_folder:  # A private run's folder must not say what was trained on.
        Cache(index=True).put(_ledger_key(run), text.encode())
        run.ledger.unlink(missing_ok=True)  # of another run that died before its first checkpoint
    else:
        write_text(run.ledger, text)


def require_same_run(run: RunFolder, task: Task, ledger: Ledger) -> None:
    config = task.config
    saved = _saved(run, config)
    changed = changes(saved, config)
    way_on = (
        "\nTo start afresh, choose another --out."
        f"\nTo go on from its weights with the same model, add: "
        f"init_from={run.path} --out NEW_FOLDER"
    )
    if keys := outside(changed, harmless_keys(saved, config)):
        lines = change_lines({key: changed[key] for key in keys})
        raise InputError(f"{run.path} holds a run with another config:{listing(lines)}{way_on}")
    changed = differences(run.info()["data"], task.fingerprint())
    # Files that were skipped are no samples, and so may come and go.
    changed = {key: pair for key, pair in changed.items() if not key.endswith(".skipped")}
    files = ledger.changed()
    if changed or len(files) > MAX_BAD_SHARE * len(ledger.seen):
        lines = (
            change_lines(changed) + _changed_samples(run, task) + [f"changed: {f}" for f in files]
        )
        if any(line.startswith("gone: ") for line in lines):
            way_on = f"\nTo go on without a file, leave an empty one in its place.{way_on}"
        raise InputError(f"{run.path} holds a run on other data:{listing(lines, 16)}{way_on}")
    if files:
        log.warning(
            "these files have changed since the run began, and count as unreadable. To train on "
            f"them as they are now, choose another --out.{listing(files)}"
        )


def report_changes(run: RunFolder, now: Mapping[str, Any]) -> bool:
    """Returns whether the run goes on bit for bit."""
    info = run.info()
    changed = differences({key: info.get(key) for key in now}, now)
    # A package that was absent, or not yet recorded, played no part.
    changed = {k: v for k, v in changed.items() if not (k.startswith("versions.") and None in v)}
    if changed:
        log.warning(
            "the run goes on with the same samples, but not bit for bit, because these changed:"
            + listing(change_lines(changed))
        )
    return not changed


def change_lines(changed: Mapping[str, tuple[Any, Any]]) -> list[str]:
    return [f"{key}: {old} -> {new}" for key, (old, new) in changed.items()]


def _changed_samples(run: RunFolder, task: Task) -> list[str]:
    if not run.samples.exists():
        return []
    before = {tuple(row.values()) for row in read_csv(run.samples)}
    now = {tuple(row.values()) for row in task.records()}
    lines = [(row, "gone") for row in before - now] + [(row, "new") for row in now - before]
    return [f"{mark}: {', '.join(row)}" for row, mark in sorted(lines)]
