"""From a row of any layout to a Record."""

from dataclasses import dataclass, field, replace
from typing import Any

from modelyard.data.config import GroupKeys
from modelyard.data.groups import group_in
from modelyard.data.ledger import data_rules
from modelyard.data.splits import split_in
from modelyard.errors import InputError, SampleError
from modelyard.tasks.vlm.records import layouts, meaning, tools
from modelyard.tasks.vlm.records.config import SetConfig
from modelyard.tasks.vlm.records.content import Attachments, listed, text_of
from modelyard.tasks.vlm.records.fields import Fields
from modelyard.tasks.vlm.records.layouts import Parts
from modelyard.tasks.vlm.records.record import Message, Purpose, Record
from modelyard.tasks.vlm.records.turns import TurnReader


@dataclass
class Findings:
    """How a set's rows were read so far. The mappings are sets that keep their order."""

    layouts: dict[str, None] = field(default_factory=dict)
    used: dict[str, None] = field(default_factory=dict)
    unused: dict[str, None] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)
    with_media: set[bool] = field(default_factory=set)


@dataclass(frozen=True)
class Format:
    """How one file's rows are read."""

    config: SetConfig
    purpose: Purpose
    folders: tuple[str, ...] = ()
    """Where relative media paths are looked for, in order."""
    section: str = "task.data.train"
    """The set's place in the config, for messages."""
    groups: GroupKeys | None = None
    streaming: bool = False
    findings: Findings = field(default_factory=Findings)
    old_rules: bool = field(default_factory=lambda: data_rules() < 2)

    def fields(self, row: Any) -> Fields:
        if not isinstance(row, dict):
            raise SampleError(f"expected a mapping of fields, got {row!r:.60}")
        return Fields(row, self.config.columns, self.section)

    def read(self, row: Any, label: str) -> Record:
        """Read one row. An error gives only the cause, and the caller adds the label."""
        fields = self.fields(row)
        if self.purpose != "kto":
            return self._read(fields, label)
        desirable = meaning.take_label(fields)
        record = replace(self, purpose="sft")._read(fields, label, labelled=True)
        return replace(record, desirable=desirable)

    def _read(self, fields: Fields, label: str, labelled: bool = False) -> Record:
        if self.old_rules:
            parts = layouts.arrange_as_before(fields.row, self.config, self.purpose)
        else:
            if self.purpose in ("sft", "pretrain"):
                meaning.require_no_pair(fields)
            parts = layouts.arrange(fields, self.config, self.purpose)
        media = Attachments(parts.media, self.folders, self.old_rules)
        reader = TurnReader(self.config, self.purpose, media, self.old_rules)
        if parts.messages is None:
            system, turns = None, _exchanges(parts, media)
        else:
            system, turns = reader.conversation(parts.messages, parts.given)
        if not self.old_rules:
            meaning.require_plain(fields, self.purpose, turns)
            if self.purpose in ("sft", "pretrain") and not labelled:
                meaning.require_wanted(fields)
            self._require_train(fields)
        record = self._record(label, parts, system, turns, reader)
        if groups := self._groups(fields, media):
            record = replace(record, groups=groups)
        self._note(parts, fields, reader, turns)
        return record

    def _record(
        self, label: str, parts: Parts, system: str | None, turns: list[Message], reader: TurnReader
    ) -> Record:
        media = reader.media
        if self.purpose == "pretrain":
            if media.kinds():
                raise SampleError("the stage pretrain reads text only, but the record has media")
            if turns[0].learnt == "never":
                raise SampleError("its text is marked as not to be learnt")
            return Record(label, (Message("user", turns[0].content),))
        self._check_order(turns)
        replies = []
        if self.purpose == "rm":
            replies = [reader.reply(parts.chosen, "chosen")]
            replies.append(reader.reply(parts.rejected, "rejected"))
        if not self.old_rules and (marks := media.unmarked(turns)):
            self.findings.notes["media without a mark go before the first question"] = None
            turns = [replace(turns[0], content=marks + turns[0].content), *turns[1:]]
        media.check(turns, replies)
        if system is None and parts.system is not None:
            system = text_of(parts.system, "the system text") or None
        if not isinstance(options := parts.template_options or {}, dict):
            raise SampleError(f"chat_template_kwargs must be a mapping, not {options!r:.60}")
        record = Record(
            label,
            tuple(turns),
            system,
            tools.read_tools(parts.tools),
            tuple(media.found["image"]),
            tuple(media.found["video"]),
            chosen=replies[0] if replies else None,
            rejected=replies[1] if replies else None,
            template_options=options,
            answers=parts.answers,
            audios=tuple(media.found["audio"]),
        )
        return _up_to_last_learnt(record) if self.purpose == "sft" else record

    def _check_order(self, turns: list[Message]) -> None:
        answered = turns[-1].role == "assistant"
        if self.purpose == "sft" and not answered:
            raise SampleError("roles out of order: it does not end with the assistant's reply")
        if self.purpose == "rm" and answered:
            raise SampleError("roles out of order: a ranked pair must follow the user's turn")

    def _require_train(self, fields: Fields) -> None:
        split = fields.peek("split", ["split"]) if self.streaming else None
        if split and split_in(str(split)) in ("val", "test"):
            raise InputError(
                f"its split is {split}, but a stream cannot be divided. Turn task.data.streaming "
                f"off, or set {fields.key('columns.split')}=null to train on every record"
            )

    def _groups(self, fields: Fields, media: Attachments) -> tuple[str, ...]:
        if self.groups and (column := self.groups.group_column):
            value = fields.use(name) if (name := fields.spelled(column)) else ""
            if isinstance(value, float) and value.is_integer():
                value = int(value)
            if not str(value).strip():
                raise InputError(
                    f"task.data.group_column is {column}, which is empty or missing here; the "
                    f"record has {', '.join(fields.row):.100}. Every record needs a group"
                )
            return tuple(str(each).strip() for each in listed(value))
        if self.groups and (pattern := self.groups.group_pattern):
            if not media.names:
                raise InputError(
                    "it names no media file in which task.data.group_pattern could find its "
                    "group. Use task.data.group_column"
                )
            return tuple(group_in(name, pattern) for name in media.names)
        return ()

    def _note(self, parts: Parts, fields: Fields, reader: TurnReader, turns: list[Message]) -> None:
        found = self.findings
        found.layouts[parts.layout] = None
        found.used.update(fields.used)
        found.with_media.add(bool(reader.media.kinds()))
        found.unused.update(dict.fromkeys(fields.unused()))
        found.unused.update((f"a message's {key}", None) for key in sorted(reader.unused))
        if any(turn.learnt == "never" and turn.role == "assistant" for turn in turns):
            found.notes["replies whose loss or weight is 0 or false are not learnt"] = None
        if len(parts.answers) > 1 and self.purpose == "sft":
            found.notes["of several answers the most frequent is learnt, and any is right"] = None


def _exchanges(parts: Parts, media: Attachments) -> list[Message]:
    turns = []
    for pair in listed(parts.history):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise SampleError(f"history holds [user, assistant] pairs, not {pair!r:.60}")
        turns += [Message("user", media.read(pair[0])), Message("assistant", media.read(pair[1]))]
    turns.append(Message("user", "\n".join(filter(None, map(media.read, parts.question)))))
    if parts.response is not None:
        turns.append(Message("assistant", media.read(parts.response)))
    return turns


def _up_to_last_learnt(record: Record) -> Record:
    """Later turns teach nothing, and the last reply is the truth that answers are scored by."""
    turns = record.messages
    ends = [end for end in range(2, len(turns) + 1, 2) if turns[end - 1].learnt == "always"]
    if not ends:
        raise SampleError("none of its replies is marked to be learnt")
    return record if ends[-1] == len(turns) else record.turns(0, ends[-1])
