"""Text as tokens, with the places of its images. A record's own text can forge neither."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from modelyard.errors import InputError, SampleError
from modelyard.tasks.vlm.pretrained import PretrainedModel
from modelyard.tasks.vlm.records.record import Kind
from modelyard.tasks.vlm.text.truncation import Size

_BREAK = "\ufdd1"  # No token reaches across it. Unicode never assigns it.
_NOT_TEXT = re.compile("[\ufdd0-\ufdd2\ud800-\udfff]")
_OF_MEDIA = re.compile("image|img|video|vision|audio|<row_", re.IGNORECASE)


class Span(NamedTuple):
    """Where an image, a video or a clip is, with the marks around it."""

    kind: Kind
    identity: str
    start: int
    stop: int

    def moved(self, distance: int) -> "Span":
        return self._replace(start=self.start + distance, stop=self.stop + distance)


@dataclass(frozen=True)
class Example:
    """A token sequence with its labels and the spans of its media."""

    ids: np.ndarray
    labelled: np.ndarray
    """Which tokens are learnt, each from those before it."""
    spans: tuple[Span, ...] = ()

    def __len__(self) -> int:
        return len(self.ids)

    def dumps(self) -> str:
        return json.dumps([np.where(self.labelled, self.ids, ~self.ids).tolist(), self.spans])

    @classmethod
    def loads(cls, text: str | bytes | bytearray) -> Self:
        signed, spans = json.loads(text)
        ids = np.array(signed, np.int32)
        return cls(np.where(ids < 0, ~ids, ids), ids >= 0, tuple(Span(*each) for each in spans))


@dataclass(frozen=True)
class Piece:
    """The tokens of a conversation, or of one source or target in it."""

    ids: np.ndarray
    loose: np.ndarray
    """Which tokens truncation may remove."""
    spans: tuple[Span, ...]

    def size(self) -> Size:
        return Size(len(self.ids), int((~self.loose).sum()))

    def part(self, start: int, stop: int) -> "Piece":
        spans = tuple(span.moved(-start) for span in self.spans if start <= span.start < stop)
        return Piece(self.ids[start:stop], self.loose[start:stop], spans)

    def cut(self, length: int) -> "Piece":
        """Shorten to `length` by removing loose tokens from the end."""
        kept = ~self.loose | (self.loose.cumsum() <= length - self.size().least)
        spans = tuple(span.moved(-int((~kept[: span.start]).sum())) for span in self.spans)
        return Piece(self.ids[kept], self.loose[kept], spans)


def join(pieces: Sequence[tuple[Piece, bool]]) -> Example:
    """One example from pieces, each learnt or not. Images and the first token never are."""
    ids = np.concatenate([piece.ids for piece, _ in pieces])
    labelled = np.zeros(len(ids), bool)
    spans: list[Span] = []
    start = 0
    for piece, learnt in pieces:
        labelled[start : start + len(piece.ids)] = learnt
        spans += [span.moved(start) for span in piece.spans]
        start += len(piece.ids)
    for span in spans:
        labelled[span.start : span.stop] = False
    labelled[:1] = False
    return Example(ids, labelled, tuple(spans))


class SafeTokenizer:
    """A tokenizer that keeps a record's text from injecting special tokens."""

    def __init__(self, base: PretrainedModel, rule: str, own: Collection[str] = ()) -> None:
        """Records may spell the tokens in `own`, which the run has added for them."""
        self._tokenizer, self._rule, self._met = base.tokenizer, rule, False
        if not getattr(base.tokenizer, "is_fast", False):
            raise InputError(f"task.model: {base.name} needs a tokenizer.json, for token offsets")
        special = {
            number: token.content
            for number, token in base.tokenizer.added_tokens_decoder.items()
            if token.special or (base.multimodal and _OF_MEDIA.search(token.content))
        }
        self.ids = set(special)
        added = base.tokenizer("")["input_ids"]
        self.start = [token for token in added if token == base.tokenizer.bos_token_id][:1]
        """The start token, if the tokenizer puts one before every text."""
        longest_first = sorted({*special.values()} - {*own}, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def vocabulary(self) -> str:
        return f"{self._tokenizer.backend_tokenizer.to_str()} {self._tokenizer.special_tokens_map}"

    def guard(self, text: str) -> str:
        """A record's text, once the rule for special tokens has been applied."""
        if found := _NOT_TEXT.search(text):
            raise SampleError(
                f"its text holds U+{ord(found.group()):04X}, which is not a character"
            )
        return self._special.sub(self._disarm, text)

    def _disarm(self, match: re.Match[str]) -> str:
        token, self._met = match.group(), True
        if self._rule == "split":
            return token[0] + _BREAK + token[1:]
        if self._rule == "keep" and not _OF_MEDIA.search(token):
            return token
        raise SampleError(
            f"its text spells the special token {token}. To read that as ordinary text, set "
            "task.special_tokens to split"
        )

    def met(self) -> bool:
        """Whether `guard` has met a special token since the last call."""
        met, self._met = self._met, False
        return met

    def encode(self, text: str) -> Piece:
        return self.encode_parts([text])[0]

    def encode_parts(
        self,
        texts: Sequence[str],
        swaps: Sequence[tuple[Span, str]] = (),
        loose: Sequence[tuple[int, int]] = (),
        start_token: bool = False,
    ) -> tuple[Piece, list[int]]:
        """The tokens of the joined texts, and how many of them end before each text's end.

        `swaps` expand slots, and `loose` is what may be cut. Both count characters of the whole.
        """
        text, ends = "".join(texts), np.cumsum(list(map(len, texts)))
        cuttable = np.zeros(len(text) + 1, bool)
        for start, stop in loose:
            cuttable[start:stop] = True
        places, grown = [], 0
        for slot, expansion in swaps:
            start, stop = slot.start + grown, slot.stop + grown
            text = text[:start] + expansion + text[stop:]
            cuttable = np.r_[cuttable[:start], np.zeros(len(expansion), bool), cuttable[stop:]]
            places.append(slot._replace(start=start, stop=start + len(expansion)))
            ends[ends >= stop] += len(expansion) - (stop - start)
            grown += len(expansion) - (stop - start)

        tokens = list(self.start if start_token else ())
        offsets, start = [np.zeros((len(tokens), 2), np.int64)], 0
        for part in text.split(_BREAK):
            encoded = self._tokenizer(
                part,
                add_special_tokens=False,
                split_special_tokens=False,
                return_offsets_mapping=True,
                verbose=False,
            )
            tokens += encoded["input_ids"]
            offsets.append(np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2) + start)
            start += len(part) + 1
        starts, stops = np.concatenate(offsets).T
        spans = tuple(
            place._replace(
                start=int(np.searchsorted(stops, place.start, "right")),
                stop=int(np.searchsorted(starts, place.stop)),
            )
            for place in places
        )
        free = cuttable[np.maximum(starts, stops - 1)]
        free[: len(offsets[0])] = False
        for span in spans:
            free[span.start : span.stop] = False
        edges = np.searchsorted(stops, ends, "right").tolist()
        return Piece(np.array(tokens, np.int32), free, spans), edges
