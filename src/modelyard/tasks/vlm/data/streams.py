"""Rows of examples with the images that they need, as the loader serves them."""

import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from modelyard.console import log
from modelyard.data.sampler import Sampler
from modelyard.data.stream import LEFT_OUT, Batch, Stream
from modelyard.errors import InputError, SampleError
from modelyard.tasks.vlm.data import packing
from modelyard.tasks.vlm.data.corpus import Corpus
from modelyard.tasks.vlm.data.media_loader import MediaLoader
from modelyard.tasks.vlm.data.packing import GroupedSampler
from modelyard.tasks.vlm.records.record import Record
from modelyard.tasks.vlm.records.sets import Records
from modelyard.tasks.vlm.text.encoder import RecordEncoder
from modelyard.tasks.vlm.text.templates import PLACEHOLDER, written
from modelyard.tasks.vlm.text.tokens import Example

_MEASURED_WINDOWS = 32


def real_rows(batch: Batch) -> list[list[Example]]:
    """A batch's rows, without padding and without those that are empty."""
    return [row for row, real in zip(batch["rows"], batch["weight"], strict=True) if real and row]


class RowStream(Stream):
    """Serves batches of `rows`, each a list of examples, with their `index` and `media` by key."""

    def __init__(self, encoder: RecordEncoder, media_loader: MediaLoader) -> None:
        self.encoder, self.media_loader, self.task = encoder, media_loader, encoder.task
        self.skip_errors = self.task.data.on_error == "skip"
        self._media: dict[str, Any] = {}  # of the micro-batch that is being loaded

    def _with_media(self, examples: list[Example], record: Record) -> list[Example]:
        try:
            for example in examples:
                self.media_loader.load(example, record, self._media)
        except SampleError as error:
            raise SampleError(f"{record.label}: {error}") from error
        return examples

    def collate(self, samples: list[Mapping[str, Any]]) -> Batch:
        media, self._media = self._media, {}
        columns = {name: [sample[name] for sample in samples] for name in samples[0]}
        tokens = sum(len(example) for row in columns["rows"] for example in row)
        return {**columns, "media": media, "token_count": tokens}

    def _arrangement(self) -> packing.Arrangement | None:
        return None if self.task.shuffle else packing.in_order

    def arrange(self, order: Sampler) -> Sampler:
        arrangement = self._arrangement()
        return GroupedSampler(**vars(order), arrangement=arrangement) if arrangement else order


class TokenisedStream(RowStream):
    """Serves a tokenised corpus: one record in each row, or those that `plan` packs together."""

    def __init__(
        self,
        encoder: RecordEncoder,
        media_loader: MediaLoader,
        corpus: Corpus,
        plan: Sequence[Sequence[int]] | None = None,
    ) -> None:
        super().__init__(encoder, media_loader)
        self.corpus, self._plan = corpus, plan

    def __len__(self) -> int:
        return len(self._plan or self.corpus)

    def examples(self, number: int) -> list[Example]:
        """Those of one record."""
        return self.corpus.examples(number)

    def load(self, index: int, draw: int) -> Mapping[str, Any]:
        row = []
        for number in self._plan[index] if self._plan else [index]:
            examples = self.examples(number)
            if any(example.spans for example in examples):
                self._with_media(examples, self.corpus.records[number])
            row += examples
        return {"rows": row, "index": index}

    def largest(self, count: int) -> Sequence[int]:
        lengths = self.corpus.lengths
        if self._plan:
            lengths = np.array([lengths[list(row)].sum() for row in self._plan])
        return np.argsort(-lengths, kind="stable")[:count].tolist()

    def _arrangement(self) -> packing.Arrangement | None:
        if self.task.group_by_length:
            return partial(packing.by_length, self.corpus.lengths)
        if self.task.group_by_image:
            return partial(packing.by_subject, self.corpus.subjects)
        return super()._arrangement()


class LabelledStream(TokenisedStream):
    """For KTO: each row also has the record's prompt with the previous record's reply."""

    def examples(self, number: int) -> list[Example]:
        records, own = self.corpus.records, super().examples(number)
        record, other = records[number], records[(number - 1) % len(records)].messages[-1]
        other = replace(other, content=PLACEHOLDER.sub("", other.content))
        try:
            mismatched = replace(record, messages=(*record.messages[:-1], other))
            return own + self.encoder.encode(mismatched).examples
        except SampleError:  # That reply does not fit here, which is no fault of this record.
            return own * 2

    def load(self, index: int, draw: int) -> Mapping[str, Any]:
        return {**super().load(index, draw), "desirable": self.corpus.records[index].desirable}


class BlockStream(RowStream):
    """Joins all texts, and cuts them into rows of `max_length`."""

    def __init__(self, encoder: RecordEncoder, media_loader: MediaLoader, corpus: Corpus) -> None:
        super().__init__(encoder, media_loader)
        self.corpus, self._ends = corpus, corpus.lengths.cumsum()
        self._count, rest = divmod(int(self._ends[-1]), self.task.max_length)
        if not self._count:
            raise InputError(
                f"the training texts have {rest:,} tokens, too few for one row. Lower "
                "task.max_length, set task.packing to none, or lower task.data.val_fraction."
            )
        if rest:
            log.info(f"the last {rest:,} tokens fill no row, and are left out")

    def __len__(self) -> int:
        return self._count

    def load(self, index: int, draw: int) -> Mapping[str, Any]:
        size = self.task.max_length
        first, last = np.searchsorted(self._ends, [index * size, (index + 1) * size - 1], "right")
        ids = np.concatenate([self.corpus.examples(n)[0].ids for n in range(first, last + 1)])
        skip = index * size - (self._ends[first] - self.corpus.lengths[first])
        return {"rows": [_block(ids[skip : skip + size])], "index": index}


class _Untokenised(RowStream):
    """A stream that tokenises its records as it loads them."""

    def __init__(self, encoder: RecordEncoder, media_loader: MediaLoader, records: Records) -> None:
        super().__init__(encoder, media_loader)
        self.records = records

    def __len__(self) -> int:
        return len(self.records)


class LazyStream(_Untokenised):
    """Checks and tokenises streamed records as it reads them. A row may have none, or several."""

    def load(self, index: int, draw: int) -> Mapping[str, Any]:
        row, problems = self._read(index)
        return {"rows": row, "index": index, LEFT_OUT: "; ".join(problems)}

    def _read(self, index: int) -> tuple[list[Example], list[str]]:
        row = []
        records, problems = self.records.window(index)
        for record in records:
            try:
                encoded = self.encoder.encode(record)
                row += self._with_media(encoded.examples, record)
            except SampleError as error:
                if not self.skip_errors:
                    raise
                problems.append(str(error))
                continue
            if encoded.truncated:
                _warn(f"{record.label} is truncated to task.max_length")
            if encoded.spelled:
                _warn(f"{record.label} spells a special token")
        return row, problems


class PackedLazyStream(LazyStream):
    """A sample is as many neighbouring windows as fill `max_length` at the start of the stream."""

    def __init__(self, encoder: RecordEncoder, media_loader: MediaLoader, records: Records) -> None:
        super().__init__(encoder, media_loader, records)
        tokens, head = 0, range(min(len(records), _MEASURED_WINDOWS))
        for record in (record for window in head for record in records.window(window)[0]):
            with suppress(SampleError):
                tokens += len(encoder.encode(record).examples[0])
        self._windows = max(1, self.task.max_length * len(head) // max(tokens, len(head)))

    def __len__(self) -> int:
        return math.ceil(len(self.records) / self._windows)

    def _read(self, index: int) -> tuple[list[Example], list[str]]:
        row, problems = list[Example](), list[str]()
        for window in range(len(self.records))[index * self._windows :][: self._windows]:
            examples, found = super()._read(window)
            row, problems = row + examples, problems + found
        if row and self.task.stage == "pretrain" and self.task.packing == "joined":
            ids, size = np.concatenate([example.ids for example in row]), self.task.max_length
            # A last token that is left alone has nothing to be learnt from.
            row = [_block(ids[start : start + size]) for start in range(0, len(ids) - 1, size)]
        return row, problems


def _block(ids: np.ndarray) -> Example:
    return Example(ids, np.arange(len(ids)) > 0)


def _warn(message: str) -> None:
    # Only rank 0 writes the log, and only this process sees this record, so print directly.
    print(f"warning: {message}", file=sys.stderr, flush=True)


class QuestionStream(_Untokenised):
    """Serves each record as a prompt, with its right answers."""

    def load(self, index: int, draw: int) -> Mapping[str, Any]:
        record = self.records[index]
        row = self._with_media(self.encoder.encode(record, prompt=True).examples, record)
        return {"rows": row, "index": index, "truths": truths_of(record)}


def truths_of(record: Record) -> list[str]:
    """The right answers, of which its last or chosen reply is the first."""
    return [written(record.chosen or record.messages[-1]), *record.answers]
