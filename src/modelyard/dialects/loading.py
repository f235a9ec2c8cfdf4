"""From files, overrides and flags, in any dialect, to a native document."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from modelyard.config.document import Document
from modelyard.config.layers import read_file
from modelyard.config.references import escape_all
from modelyard.config.tree import Node, Origin, Problems, from_python
from modelyard.console import log
from modelyard.dialects.python import read_python
from modelyard.dialects.source_config import SourceConfig, Translation
from modelyard.engine.config import Config
from modelyard.errors import InputError
from modelyard.tasks import registry

NATIVE = "native"
# Each module has `recognises(file: SourceConfig) -> bool` and `translate(file) -> Translation`.
DIALECTS = {
    "garden": "garden.classifier.dialect",
    "garden_multitask": "garden.multitask.dialect",
    "mindspeed": "mindspeed.dialect",
    "llamafactory": "llamafactory.dialect",
    "pops": "pops",
    "deepprivacy2": "deepprivacy2.dialect",
}


@dataclass(frozen=True)
class LoadedConfig:
    """A config as a native document, with the dialect that it was translated from."""

    document: Document
    dialect: str = NATIVE
    translation: Translation = field(default_factory=lambda: Translation({}))
    honoured: Sequence[str] = ()


def read(
    files: Sequence[Path], overrides: Sequence[str], flags: Mapping[str, str], dialect: str | None
) -> LoadedConfig:
    """Load a config. Later files override earlier ones; with no file, the flags are the config."""
    problems = Problems()
    layers = [_read_file(path, problems) for path in files]
    layers = layers or [Node({}, Origin("the flags", Path.cwd()))]
    first = files[0] if files else None
    if dialect is None:
        dialect = _detect(SourceConfig(layers, (), flags, Problems(), first))
    if dialect == NATIVE:
        refuse_flags(flags)
        return LoadedConfig(Document.of(layers, overrides, problems))
    if dialect not in DIALECTS:
        raise InputError(f"there is no dialect {dialect!r}. Choose from: {', '.join(DIALECTS)}.")
    file = SourceConfig(layers, overrides, flags, problems, first)
    return translated(dialect, _module(dialect).translate, file)


def _read_file(path: Path, problems: Problems) -> Node:
    return read_python(path) if path.suffix.lower() == ".py" else read_file(path, problems)


def _module(dialect: str) -> Any:
    return import_module(f"modelyard.dialects.{DIALECTS[dialect]}")


def _detect(file: SourceConfig) -> str:
    if file.peek("task.type") or file.peek("job") or file.peek("extends"):
        return NATIVE
    found = [name for name in DIALECTS if _module(name).recognises(file)]
    if len(found) > 1:
        raise InputError(f"{file.path} could be {' or '.join(found)}. Choose with --dialect.")
    return found[0] if found else NATIVE


def refuse_flags(flags: Mapping[str, str]) -> None:
    if flags:
        raise InputError(
            f"No such option: {', '.join(f'--{name}' for name in flags)}. "
            "Config keys are set as KEY=VALUE, such as train.epochs=3."
        )


def translated(
    dialect: str, translate: Callable[[SourceConfig], Translation], file: SourceConfig
) -> LoadedConfig:
    """Translate a file, and account for each of its keys."""
    try:
        translation = translate(file)
    except OverflowError as error:
        where = file.path or dialect
        raise InputError(f"{where}: a number is infinite or far too large. Correct it.") from error
    job = translation.config.get("job")
    file.native_names = set((registry.job_class(job) if job else Config).model_fields)
    states = file.account()
    if file.problems:
        raise file.problems.report()
    refuse_flags(file.flags)
    honoured = states.pop(None, [])
    for reason, keys in states.items():
        log.info(f"no effect here: {', '.join(keys)} ({reason})")
    for note in dict.fromkeys(file.notes):
        log.info(f"note: {note}")
    origin = Origin(f"{file.path or dialect}, as translated", Path.cwd())
    root = from_python(escape_all(translation.config), origin)
    document = Document.of([root], file.native_overrides(), Problems())
    return LoadedConfig(document, dialect, translation, honoured)
