"""One set of the config, opened: its files, its splits, and the line that says how it was read."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from modelyard.console import log
from modelyard.data.config import GroupKeys
from modelyard.data.sources.locate import locate
from modelyard.data.sources.memory import given_data
from modelyard.data.splits import SPLITS, choose_split, split_in
from modelyard.data.storage.local import File
from modelyard.errors import InputError, SampleError, counted
from modelyard.tasks.vlm.records import choices, layouts
from modelyard.tasks.vlm.records.catalogue import resolve
from modelyard.tasks.vlm.records.config import SetConfig
from modelyard.tasks.vlm.records.discovery import by_split, find_files
from modelyard.tasks.vlm.records.fields import Fields
from modelyard.tasks.vlm.records.files import MemoryFile, RowFile, open_table, parsed
from modelyard.tasks.vlm.records.formats import Format
from modelyard.tasks.vlm.records.record import Purpose
from modelyard.tasks.vlm.records.views import FileRecords, Joined, Records

_SAMPLED_ROWS = 1000
_MEDIA_FOLDERS = ("", "images", "imgs", "img", "png", "videos", "audio", "audios", "wavs", "clips")
_HELD_OUT = re.compile(r"(?i)test|h[eo]ld.?out")
_CHOICE_NOTES = {
    "from_0": "an answer is the position of a choice, from 0, and is learnt as its letter",
    "from_1": "an answer is the position of a choice, from 1, and is learnt as its letter",
}


class RecordSource:
    """The records at one location. A split's files are opened when it is asked for."""

    def __init__(
        self,
        config: SetConfig,
        purpose: Purpose,
        section: str = "task.data.train",
        groups: GroupKeys | None = None,
    ) -> None:
        self._given = config.path
        self.config = config = resolve(config, purpose)
        self._location = locate(config.path)
        self._media_dir = config.media_dir and locate(config.media_dir)
        self._format = Format(config, purpose, section=section, groups=groups)
        self._supplied = {
            File(f"{Path.cwd()}/the {split} data", 0, split): part
            for split, part in given_data(config.path).items()
        }
        self._all = list(self._supplied) or find_files(self._location)
        self._tables: dict[tuple[File, bool], RowFile] = {}
        self._counts: dict[str, int] = {}

    @cached_property
    def _files(self) -> dict[str, list[File]]:
        if self._supplied:
            return {file.version: [file] for file in self._supplied}
        found = by_split(self._all, self._root)
        # A file or a pattern that the user chose is what they want, whatever its name says.
        if len(found) == 1 and not Path(self._location).is_dir():
            return {"train": next(iter(found.values()))}
        return found

    def splits(self, streaming: bool = False) -> list[str]:
        found = self._files.keys() | (() if streaming else self._rows_by_split.keys())
        return [split for split in SPLITS if split in found]

    def train(self, streaming: bool, strict: bool) -> Records:
        if "train" not in self._files:
            raise InputError(
                f"{self._given} has no train split, only {' and '.join(self._files)}. To train on "
                "one of those, name its files in task.data.train."
            )
        return self.open("train", streaming, strict)

    def val(self) -> Records:
        """The records for a key such as task.data.val: the val split, or the only one."""
        splits = {split: split for split in self.splits()}
        if self._rows_by_split and "val" not in splits:
            raise InputError(
                f"{self._given} has no record whose split is val. To score all of them, set "
                f"{self._format.section}.columns.split=null."
            )
        return self.open(choose_split(splits, "val", self._given))

    def whole(self) -> Records:
        """Every record, whatever its split."""
        files = sorted(file for files in self._files.values() for file in files)
        records = self._joined(files, self._format)
        self._counts[""] = len(records)
        return records

    def open(self, split: str, streaming: bool = False, strict: bool = False) -> Records:
        rows = {} if streaming else self._rows_by_split
        files = self._files["train" if rows else split]
        form = replace(self._format, config=self._with_choice_answers(streaming))
        records = self._joined(files, replace(form, streaming=streaming), strict)
        if rows and split not in rows:
            raise InputError(
                f"{self._given} has no record whose split is {split}. To use all of them, set "
                f"{form.section}.columns.split=null."
            )
        records = records.select(rows[split]) if rows else records
        self._counts[split] = 0 if streaming else len(records)
        return records

    def test_groups(self) -> set[str]:
        """The groups of the test split, whose records may lack their answers."""
        rows = self._rows_by_split
        form = Format(self.config, "predict", groups=self._format.groups)
        records = self._joined(self._files["train" if rows else "test"], form)
        groups: set[str] = set()
        for index in rows.get("test", range(len(records))):
            with suppress(SampleError):
                groups.update(records[index].groups)
        return groups

    def _joined(self, files: list[File], form: Format, strict: bool = False) -> Records:
        records = Joined(
            [
                FileRecords(
                    self._table(file, form.streaming),
                    replace(form, folders=self._folders(file)),
                    form.streaming,
                    strict,
                )
                for file in files
            ]
        )
        if not len(records):
            raise InputError(f"{self._given} holds no records.")
        return records

    def _table(self, file: File, streaming: bool) -> RowFile:
        if file in self._supplied:
            return MemoryFile(file, self._supplied[file])
        if (file, streaming) not in self._tables:
            names = [*layouts.KNOWN, *filter(None, self.config.columns.values())]
            self._tables[file, streaming] = open_table(file, streaming, names)
        return self._tables[file, streaming]

    @cached_property
    def _root(self) -> str:
        is_folder = Path(self._location).is_dir()
        return self._location if is_folder else os.path.commonpath([f.folder for f in self._all])

    def _folders(self, file: File) -> tuple[str, ...]:
        folders = [self._media_dir, file.folder, str(Path.cwd())]
        if not self._format.old_rules:
            homes = (file.folder, self._root)
            near = (Path(home, name) for home in homes for name in _MEDIA_FOLDERS)
            folders += [str(folder) for folder in near if folder.is_dir()]
        return tuple(dict.fromkeys(filter(None, folders)))

    def _fields(self, files: list[File], streaming: bool = False) -> Iterator[tuple[int, Fields]]:
        """Each row that has fields, with its item's number. The checks name the other rows."""
        tables = (self._table(file, streaming) for file in files)
        items = (table.rows(index) for table in tables for index in range(len(table)))
        for number, rows in enumerate(items):
            for _, row in rows:
                with suppress(SampleError):
                    yield number, self._format.fields(parsed(row))

    @cached_property
    def _rows_by_split(self) -> dict[str, list[int]]:
        """The rows of each split, if a field divides data that its files do not."""
        if self._format.old_rules or list(self._files) != ["train"]:
            return {}
        files = self._files["train"]
        heads = (fields for file in files for _, fields in islice(self._fields([file]), 32))
        if not any(fields.find("split", ["split"]) for fields in heads):
            return {}
        rows: dict[str, list[int]] = defaultdict(list)
        unknown: dict[str, None] = {}
        for number, fields in self._fields(files):
            value = str(fields.take("split", ["split"]) or "")
            split = split_in(value)
            rows[split or ""].append(number)
            if split:
                self._format.findings.used.update(fields.used)
            else:
                unknown[value] = None
        if len(rows) == 1 or not (
            rows.keys() & {"val", "test"} or any(map(_HELD_OUT.search, unknown))
        ):
            return {}
        if unknown:
            raise InputError(
                f"{self._given}: some records' split is {next(iter(unknown))!r}. Use train, val or "
                f"test, or set {self._format.section}.columns.split=null to leave it unread."
            )
        # Rows that cannot be read stay with the training rows, whose check names them.
        placed = {number for numbers in rows.values() for number in numbers}
        total = sum(len(self._table(file, False)) for file in files)
        if "train" in rows:
            rows["train"] = sorted({*rows["train"], *set(range(total)) - placed})
        return dict(rows)

    def _with_choice_answers(self, streaming: bool) -> SetConfig:
        """Decide once, from the first split that is opened, how answers name their choices."""
        form, config = self._format, self.config
        if config.choice_answers == "auto" and form.purpose == "sft" and not form.old_rules:
            key = f"{form.section}.choice_answers"
            way = choices.infer(self._answered(streaming), self._given, key)
            self.config = config.replace(choice_answers=way)
        return self.config

    def _answered(self, streaming: bool) -> Iterator[tuple[choices.Choices, Any]]:
        files = self._files.get("train") or self._files.get("val") or self._files["test"]
        for _, fields in islice(self._fields(files, streaming), _SAMPLED_ROWS):
            if fields.find("messages", ("messages", "conversations")):
                return
            with suppress(InputError):
                if (offered := choices.take(fields)) and (
                    name := layouts.answer_field(fields, True)
                ):
                    yield offered, fields.row[name]

    def report(self, streaming: bool = False) -> None:
        """Say how the records were read, once they have been."""
        form, found = self._format, self._format.findings
        if form.old_rules or not self._counts:
            return
        splits = [] if "" in self._counts else self.splits(streaming)
        sizes = []
        for split, count in self._counts.items():
            size = counted(count, "record") if count else "a stream"
            files = self._files.get(split, []) if len(self._all) > 1 else []
            names = [os.path.relpath(file.url, self._root) for file in files]
            if names and not (len(self._files) == 1 and len(splits) > 1):
                size += f" in {names[0] if len(names) == 1 else counted(len(names), 'file')}"
            sizes.append(f"{split} has {size}" if len(splits) > 1 else size)
        if left := [split for split in splits if split not in self._counts]:
            sizes.append(f"{' and '.join(left)} {'is' if len(left) == 1 else 'are'} left out")
        said = [", ".join(sizes), f"fields used: {', '.join(found.used)}"]
        if unused := [name for name in found.unused if name not in found.used]:
            said.append(f"not used: {', '.join(unused):.400}")
        said += filter(None, [*found.notes, _CHOICE_NOTES.get(self.config.choice_answers)])
        if len(found.with_media) > 1:
            said.append("some records have no media")
        layout = " and ".join(found.layouts) or "records"
        log.info(f"Read {self.config.path} as {layout}: {'; '.join(said)}.")
