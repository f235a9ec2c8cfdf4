"""Reads a config from files, a mapping or the place of some data."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from modelyard.arguments import Overrides, StrPath, as_path, as_texts
from modelyard.config.document import Document
from modelyard.config.job import JobConfig
from modelyard.config.references import escape
from modelyard.config.section import Section
from modelyard.dialects.loading import LoadedConfig, read, refuse_flags
from modelyard.engine.config import Config
from modelyard.errors import InputError
from modelyard.tasks import registry
from modelyard.text import holds_json_list

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".py")
_DATA_SUFFIXES = (
    *(".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".parquet", ".pq", ".xml", ".xlsx", ".xls"),
    *(".tar", ".zip", ".gz", ".tfrec", ".tfrecord", ".tfrecords", ".arrow", ".rar", ".7z"),
)


def load_config(
    source: StrPath | Mapping[str, Any], overrides: Overrides = (), dialect: str | None = None
) -> Config[Any]:
    """Read and check a config, without training. Raises `InputError` with all that is wrong.

    - `source`: a config file of modelyard or of another trainer, a mapping with the same keys, or
      the location of labelled images.
    - `overrides`: changes to the config's keys. With another trainer's file, a text may also be one
      of that trainer's flags, as `--flag=value`.
    - `dialect`: which trainer the file is for, as `--dialect` names it. By default it is recognised
      from the file's contents.
    """
    if not isinstance(source, Mapping):
        as_path(source, "A config that is no mapping")
    config, _ = open_config([source], as_texts(overrides), dialect)
    if isinstance(config, JobConfig):
        raise InputError(f"{source} trains nothing. Run it with: {config.command}")
    return config


def open_config(
    sources: Sequence[StrPath | Mapping[str, Any]], arguments: Sequence[str], dialect: str | None
) -> tuple[Config[Any] | JobConfig, LoadedConfig]:
    """Several files are layers of one config."""
    overrides = [each for each in arguments if not each.startswith("--")]
    flags = dict(each[2:].partition("=")[::2] for each in arguments if each.startswith("--"))
    source = sources[0] if sources else None
    if source is not None and not isinstance(source, Mapping) and _is_data(os.fspath(source)):
        if sources[1:]:
            raise InputError(f"give {source} or a config, not both. In a config, set task.data.")
        source = {"task": {"data": escape(os.fspath(source))}}
    if isinstance(source, Mapping):
        refuse_flags(flags)
        reading = LoadedConfig(Document.load(source, overrides))
    else:
        files = [Path(each) for each in sources if not isinstance(each, Mapping)]
        reading = read(files, overrides, flags, dialect)
    document = reading.document
    key = "job" if document.peek("job") else "task.type"
    name = str(document.peek(key) or "classify")
    kind: Any
    try:
        kind = registry.job_class(name) if key == "job" else Config[registry.config_class(name)]  # type: ignore[misc]
    except InputError as error:
        raise document.error(key, str(error)) from None
    config = document.build(kind)
    return config if isinstance(config, JobConfig) else config.as_usual(), reading


def is_config(path: StrPath) -> bool:
    return Path(path).suffix.lower() in _CONFIG_SUFFIXES


def _is_data(location: str) -> bool:
    path = Path(location)
    if (path / "run.json").is_file():
        raise InputError(
            f"{path} is a run. To resume it: train {path / 'config.yaml'} --out {path}"
        )
    if path.is_file():
        is_shard = bool(re.search(r"-\d+-of-\d+$", path.name))
        return path.suffix.lower() in _DATA_SUFFIXES or is_shard or holds_json_list(path)
    return path.is_dir() or not is_config(path) or ".zip/" in location.lower()


def config_or_data(value: Any, function: str) -> tuple[Any, Any]:
    """What `load_config` takes, and the data if the value is data in memory instead."""
    if value is None:
        raise InputError(f"{function} needs a config or data, and got None.")
    is_source = isinstance(value, str | os.PathLike | Mapping) and not _is_split_data(value)
    return (value, None) if is_source else ({}, value)


def _is_split_data(value: Any) -> bool:
    """Whether it is a mapping of data by split, such as a DatasetDict. A config's are mappings."""
    if not isinstance(value, Mapping) or "task" in value:
        return False
    is_setting = Mapping | Section | str | os.PathLike | int | float | None
    return "train" in value and not any(isinstance(each, is_setting) for each in value.values())
