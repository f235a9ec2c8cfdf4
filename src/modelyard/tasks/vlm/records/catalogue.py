"""LLaMA-Factory's dataset_info.json, which gives sets their names."""

from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from modelyard.config.paths import HUB
from modelyard.data.sources.locate import locate
from modelyard.errors import InputError
from modelyard.tasks.vlm.records.config import Column, SetConfig, Tag
from modelyard.tasks.vlm.records.discovery import INFO
from modelyard.tasks.vlm.records.record import Purpose
from modelyard.text import load_json

# An entry with no `columns` reads these fields and no others.
_COLUMNS = {
    "messages": "conversations",
    "prompt": "instruction",
    "query": "input",
    "response": "output",
}
_REMOTE = ("hf_hub_url", "ms_hub_url", "om_hub_url", "script_url", "cloud_file_name")
_KEYS = {"file_name", "formatting", "ranking", "num_samples", "columns", "tags", "file_sha1"}
_HUB_KEYS = {"subset", "split", "folder", *_REMOTE}


def resolve(config: SetConfig, purpose: Purpose) -> SetConfig:
    """The set that `name` stands for, with the config's own keys laid over the entry's."""
    if config.name is None:
        return config
    given = Path(locate(config.path))
    path = given if given.is_file() else given / INFO
    entry, where = _entry(path, config.name), f"{path}, entry {config.name}"
    if unknown := entry.keys() - _KEYS - _HUB_KEYS:
        raise InputError(f"{where}: unknown key {', '.join(sorted(unknown))}. Remove it.")
    location = _location(entry, path.parent, where)
    if bool(entry.get("ranking")) != (purpose == "rm"):
        raise InputError(
            f"{where}: the stages rm and dpo take the sets with ranking: true, and no others."
        )
    try:
        tags = {key.removesuffix("_tag"): name for key, name in entry.get("tags", {}).items()}
        columns = dict.fromkeys(get_args(Column)) | entry.get("columns", _COLUMNS)
        if "kto_tag" in columns:
            columns["label"] = columns.pop("kto_tag")
        formatting = entry.get("formatting", "alpaca")
        return config.replace(
            path=location,
            name=None,
            formatting=formatting if config.formatting == "auto" else config.formatting,
            columns=columns | config.columns,
            tags=(dict.fromkeys(get_args(Tag)) | tags if tags else {}) | config.tags,
            media_dir=config.media_dir or (None if location.startswith(HUB) else str(path.parent)),
            num_samples=config.num_samples or entry.get("num_samples"),
        )
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"][:2]))
        raise InputError(f"{where}: {key}: {first['msg']}.") from None
    except (AttributeError, TypeError):
        raise InputError(f"{where}: columns and tags must be mappings.") from None


def _location(entry: dict[str, Any], folder: Path, where: str) -> str:
    """An entry's file, or its set on the Hub, where a subset is taken to be a folder."""
    inner = entry.get("folder") or entry.get("subset")
    if entry.get("split", "train") != "train":
        raise InputError(f"{where}: only the split train is read. Name the files with file_name.")
    if isinstance(entry.get("file_name"), str):
        if inner:
            raise InputError(f"{where}: subset and folder choose within a hub's set. Remove them.")
        return str(folder / entry["file_name"])
    if not isinstance(entry.get("hf_hub_url"), str):
        raise InputError(f"{where}: give hf_hub_url, or download the set and give its file_name.")
    return f"{HUB}{entry['hf_hub_url']}/{inner or ''}".rstrip("/")


def _entry(path: Path, name: str) -> dict[str, Any]:
    entries = load_json(path)
    if not isinstance(entries, dict) or not entries:
        raise InputError(f"{path} must map the names of sets to their entries.")
    if not isinstance(entries.get(name), dict):
        near = get_close_matches(name, entries, 5, 0)
        raise InputError(f"{path} has no entry {name!r}. The nearest are: {', '.join(near)}.")
    return entries[name]
