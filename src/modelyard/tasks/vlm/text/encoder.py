"""Records become tokens, with the ones to learn marked."""

import copy
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from modelyard.errors import SampleError
from modelyard.tasks.vlm.config import VlmConfig
from modelyard.tasks.vlm.pretrained import PretrainedModel, transformers
from modelyard.tasks.vlm.records import media
from modelyard.tasks.vlm.records.record import MARKS, Message, Record, ToolCall
from modelyard.tasks.vlm.text.media_processor import MediaProcessor
from modelyard.tasks.vlm.text.templates import HOLE, Template, jinja_source, with_text
from modelyard.tasks.vlm.text.tokens import Example, Piece, SafeTokenizer, Span, join
from modelyard.tasks.vlm.text.truncation import Size, spend, text_ranges

_VERSION = 2  # Raise it when a change here alters any token.
_TOKEN_CHARACTERS = 64  # A text with more than this for each token is too long without encoding.
_SHAPING = {"stage", "special_tokens", "max_length", "train_on_prompt", "mask_history", "packing"}


class TooLong(SampleError):
    """A conversation does not fit in `task.max_length`, and may not be truncated."""


@dataclass(frozen=True)
class Encoded:
    """The tokens of one record, and what happened while it was encoded."""

    examples: list[Example]
    """One, or the chosen and the rejected one."""
    truncated: bool = False
    spelled: bool = False
    """Whether its text spells a special token."""


class _Pair(NamedTuple):
    """The tokens of one prompt turn, and of each reply to it."""

    source: Piece
    targets: list[Piece]


class RecordEncoder:
    """Applies the chat template to a record, then tokenises, truncates and labels it."""

    def __init__(self, task: VlmConfig, base: PretrainedModel, own_template: str | None) -> None:
        self.task, self.tokenizer = task, base.tokenizer
        self.media_processor = MediaProcessor(base, task.media)
        own = (*task.model.new_tokens, *task.model.new_special_tokens)
        self._safe = SafeTokenizer(base, task.special_tokens, own)
        plain = task.stage == "pretrain"
        source = "" if plain else jinja_source(task, base, self.media_processor.slots, own_template)
        self.template = Template(source, base, task.enable_thinking)
        # transformers adds a start token to a processor's conversations, but not to a tokenizer's.
        self._adds_start = base.multimodal and bool(self._safe.start)

    def unpacked(self) -> "RecordEncoder":
        twin = copy.copy(self)
        twin.task = self.task.replace(packing="none")
        return twin

    def settings(self) -> str:
        """A hash of all the settings that affect the tokens."""
        parts = [_VERSION, transformers.__version__, self.template.source]
        parts += [self.media_processor.settings(), self.task.model_dump_json(include=_SHAPING)]
        parts += [self._safe.vocabulary()]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())

    def stops(self) -> set[int]:
        """The tokens that end an answer."""
        stops = {self.tokenizer.eos_token_id} - {None}
        if self.task.stage == "pretrain":
            return stops
        probe = Record("", (Message("user", HOLE), Message("assistant", HOLE)))
        ending = self._safe.encode(self.template.pairs(probe)[0][1].rpartition(HOLE)[2]).ids
        return stops | set([token for token in ending.tolist() if token in self._safe.ids][:1])

    def encode(self, record: Record, prompt: bool = False, truncate: bool = True) -> Encoded:
        """With `prompt`, the tokens stop where the last reply would start."""
        written = len(record.system or "") + sum(len(each.content) for each in record.messages)
        try:
            if not truncate and written > self.task.max_length * _TOKEN_CHARACTERS:
                raise self._too_long()
            safe = self._guarded(record)
            if self.task.stage == "pretrain":
                encoded = self._plain(safe.messages[0].content, prompt)
            else:
                encoded = self._conversation(safe, prompt, truncate)
        except SampleError as error:
            raise type(error)(f"{record.label}: {error}") from error
        return replace(encoded, spelled=self._safe.met())

    def _too_long(self) -> TooLong:
        return TooLong(f"it is over the model's limit of {self.task.max_length:,} tokens")

    def _guarded(self, record: Record) -> Record:
        guard = self._safe.guard

        def deep(value: Any) -> Any:
            if isinstance(value, dict):
                return {guard(key): deep(each) for key, each in value.items()}
            if isinstance(value, list):
                return list(map(deep, value))
            return guard(value) if isinstance(value, str) else value

        self._safe.met()  # Reset the flag.
        replies = tuple(filter(None, [record.chosen, record.rejected]))
        safe = with_text(replace(record, messages=record.messages + replies), guard)
        messages = tuple(
            replace(
                each, calls=tuple(ToolCall(guard(c.name), deep(c.arguments)) for c in each.calls)
            )
            for each in safe.messages
        )
        count = len(record.messages)
        safe = replace(safe, messages=messages[:count], tools=tuple(map(deep, record.tools)))
        safe = replace(safe, template_options=deep(record.template_options))
        return replace(safe, chosen=messages[-2], rejected=messages[-1]) if replies else safe

    def _plain(self, text: str, prompt: bool) -> Encoded:
        room, end = self.task.max_length, [] if prompt else [self.tokenizer.eos_token_id]
        tokens = self._safe.start + self._safe.encode(text).ids.tolist()
        if not tokens:
            raise SampleError("it has no text")
        whole = prompt or self.task.packing == "joined" or len(tokens) < room
        ids = np.array((tokens if whole else tokens[: room - 1]) + end, np.int32)
        return Encoded([Example(ids, np.arange(len(ids)) > 0)], truncated=not whole)

    def _conversation(self, record: Record, prompt: bool, truncate: bool) -> Encoded:
        task, messages = self.task, record.messages
        if record.chosen and record.rejected:
            replies = [record.chosen, record.rejected]
        elif messages[-1].role == "assistant":
            messages, replies = messages[:-1], [messages[-1]]
        else:
            replies = []
        replies = [Message("assistant", "?")] if prompt else replies
        record = replace(record, messages=messages)
        newest_first = prompt or self._learns_last_only(record) or task.compares

        pairs = self._pairs(record, replies, prompt, measure=False)
        cut = sum(len(s.ids) + max(len(t.ids) for t in ts) for s, ts in pairs) > task.max_length
        if cut and not truncate:
            raise self._too_long()
        if cut:
            pairs = self._fitted(record, replies, prompt, newest_first)
        examples = []
        for choice, reply in enumerate(replies):
            turns = [*messages, reply]
            turns = turns[-2 * len(pairs) :] if newest_first else turns
            pieces = []
            for number, (source, targets) in enumerate(pairs):
                last = number == len(pairs) - 1
                asked, said = turns[2 * number : 2 * number + 2]
                pieces.append((source, task.train_on_prompt and asked.learnt != "never"))
                pieces.append((targets[choice if last else 0], self._learns(said, last)))
            examples.append(join(pieces))
        if not prompt and not all(example.labelled.any() for example in examples):
            if cut and not any(self._learns(said, True) for said in turns[1 : 2 * len(pairs) : 2]):
                raise SampleError("no label is left: its replies to learn lie past task.max_length")
            raise SampleError("no label is left: the template writes nothing for its replies")
        return Encoded(examples, truncated=cut)

    def _learns(self, reply: Message, last: bool) -> bool:
        if self.task.stage in ("dpo", "kto"):
            return last
        if self.task.compares and last:
            return True
        if reply.learnt == "with_prompt":
            return self.task.train_on_prompt
        return reply.learnt == "always" and (last or not self.task.mask_history)

    def _learns_last_only(self, history: Record) -> bool:
        """`history` is a record without its last reply."""
        earlier = history.messages[1::2]
        unlearnt = bool(earlier) and not any(self._learns(reply, False) for reply in earlier)
        return self.task.mask_history or unlearnt

    def _fitted(
        self, record: Record, replies: Sequence[Message], prompt: bool, newest_first: bool
    ) -> list[_Pair]:
        room, step = self.task.max_length, -1 if newest_first else 1
        while True:
            pairs = self._pairs(record, replies, prompt, measure=True)
            sizes = [(s.size(), _largest(targets)) for s, targets in pairs]
            lengths = spend(room, sizes[::step])[::step]
            if newest_first and len(pairs) > max(len(lengths), 1):
                # Render again without the oldest turns, so that the system text stays.
                record = record.turns(2 * (len(pairs) - max(len(lengths), 1)))
            elif not lengths:
                least = sum(size.least for size in sizes[0])
                raise SampleError(
                    f"no label is left: its media and headers need {least:,} tokens. Raise "
                    f"task.max_length from {room:,}, or lower the limits in task.media"
                )
            else:
                return [
                    _Pair(source.cut(given), [target.cut(learnt) for target in targets])
                    for (source, targets), (given, learnt) in zip(pairs, lengths, strict=False)
                ]

    def _pairs(
        self, record: Record, replies: Sequence[Message], prompt: bool, measure: bool
    ) -> list[_Pair]:
        """The last pair has a target for each reply. `measure` finds which tokens may be cut."""
        # A template may drop the thoughts of earlier replies. Those that are learnt must stay.
        last_only = prompt or self._learns_last_only(record)
        as_asked = not last_only and self.template.has_thoughts(record)
        encoded = []
        for reply in replies:
            whole = replace(record, messages=(*record.messages, reply))
            texts = [text for pair in self.template.pairs(whole, as_asked) for text in pair]
            texts[-1] = "" if prompt else texts[-1]
            frames = [""] * len(texts)
            if measure:
                hollow = self.template.pairs(with_text(whole, lambda _: HOLE), as_asked)
                frames = [frame for pair in hollow for frame in pair]
            encoded.append(self._tokens(whole, texts, frames))
        # A token may join the prompt's end to the start of one reply, and not of the other.
        shared = min(edges[-2] for _, edges in encoded)
        first, edges = encoded[0]
        while not all(np.array_equal(each.ids[:shared], first.ids[:shared]) for each, _ in encoded):
            shared -= 1
        pieces = [first.part(*pair) for pair in itertools.pairwise([0, *edges[:-2], shared])]
        pairs = [_Pair(pieces[i], [pieces[i + 1]]) for i in range(0, len(pieces) - 1, 2)]
        targets = [each.part(shared, len(each.ids)) for each, _ in encoded]
        return [*pairs, _Pair(pieces[-1], targets)]

    def _tokens(
        self, record: Record, texts: list[str], frames: list[str]
    ) -> tuple[Piece, list[int]]:
        """The whole text is tokenised at once, since SentencePiece marks the start of each."""
        whole, loose, start = "".join(texts), [], 0
        for text, frame in zip(texts, frames, strict=True):
            loose += [(start + first, start + last) for first, last in text_ranges(text, frame)]
            start += len(text)
        adds_start = self._adds_start and not whole.startswith(self.tokenizer.bos_token)
        return self._safe.encode_parts(texts, self._swaps(record, whole), loose, adds_start)

    def _swaps(self, record: Record, text: str) -> list[tuple[Span, str]]:
        """Each slot of the text, with what the processor writes in its place."""
        slots, waiting = self.media_processor.slots, {}
        self.media_processor.require_readable(record)
        for kind, sources in record.media().items():
            count = sum(message.content.count(MARKS[kind]) for message in record.messages)
            if kind in slots and text.count(slots[kind]) != count:
                raise SampleError(f"the template does not write {slots[kind]} for each {kind}")
            if count:
                waiting[slots[kind]] = (kind, iter(sources))
        swaps = []
        for match in re.finditer("|".join(map(re.escape, waiting)) or "(?!)", text):
            kind, queue = waiting[match.group()]
            source = next(queue)
            span = Span(kind, media.identity(source), *match.span())
            swaps.append((span, self.media_processor.expansion(kind, source)))
        return swaps


def _largest(targets: Sequence[Piece]) -> Size:
    """The size that holds any of the targets, with at least one token of its text."""
    sizes = [target.size() for target in targets]
    whole = max(size.whole for size in sizes)
    return Size(whole, min(whole, max(size.least for size in sizes) + 1))
