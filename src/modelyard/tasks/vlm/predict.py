"""Answers, or rewards, for new images and conversations."""

import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from modelyard.config.paths import HUB
from modelyard.console import log
from modelyard.data.sources.inputs import encoded, expand, name_of
from modelyard.data.storage.walk import walk
from modelyard.engine.device.hardware import Hardware, without_cudnn_attention
from modelyard.engine.task import Predictor
from modelyard.errors import InputError, SampleError
from modelyard.tasks.vlm.config import AnswersConfig
from modelyard.tasks.vlm.model import VlmModel
from modelyard.tasks.vlm.predict_options import PredictOptions
from modelyard.tasks.vlm.records.content import kind_of
from modelyard.tasks.vlm.records.discovery import is_record_file
from modelyard.tasks.vlm.records.media import verify
from modelyard.tasks.vlm.records.record import (
    AUDIO,
    IMAGE,
    MARKS,
    VIDEO,
    Media,
    Message,
    Purpose,
    Record,
)
from modelyard.tasks.vlm.records.sets import open_inputs
from modelyard.tasks.vlm.runners.generation import Decoding, Generation
from modelyard.tasks.vlm.text.media_processor import Inputs
from modelyard.tasks.vlm.text.templates import PLACEHOLDER
from modelyard.tasks.vlm.text.tokens import Example


class Question(NamedTuple):
    """A conversation that is ready to be answered."""

    record: Record
    prompt: Example
    decoding: Decoding


class VlmPredictor(Predictor):
    """Takes files of records; or, with a prompt, images, videos, folders of images, or nothing."""

    _batch_size = 8

    def __init__(
        self, vlm: VlmModel, hardware: Hardware, layout: Mapping[str, Any], **options: Any
    ) -> None:
        """`options` are the fields of `PredictOptions`."""
        self._vlm, self._hardware, self._layout = vlm, hardware, layout
        self._options = {name: value for name, value in options.items() if value is not None}
        self._rewarding = vlm.task.stage == "rm"
        if self._rewarding and self._options:
            raise InputError("a reward model scores records that end with a reply; it writes none")
        checked = PredictOptions.check(self._options)
        self._prompt = checked.prompt
        self._decoding = checked.decoding((vlm.task.answers or AnswersConfig()).max_new_tokens)
        self._seeds = itertools.count(self._decoding.seed)
        self._encoding = threading.Lock()  # A tokenizer changes its own settings as it is called.

    def _with(self, options: Mapping[str, Any]) -> "VlmPredictor":
        if options.keys() - PredictOptions.model_fields.keys():
            super()._with(options)  # refuses them
        return VlmPredictor(self._vlm, self._hardware, self._layout, **{**self._options, **options})

    def _next_decoding(self) -> Decoding:
        """Each answer has a seed of its own, so that equal questions can get different ones."""
        return replace(self._decoding, seed=next(self._seeds) % 2**64)

    @cached_property
    def module(self) -> nn.Module:
        return self._vlm.runner.model

    def stream(self, inputs: Iterable[Any]) -> Iterator[dict[str, Any]]:
        records, self._seeds = self._records(list(inputs)), itertools.count(self._decoding.seed)
        while group := list(itertools.islice(records, self._batch_size)):
            media: dict[str, Inputs] = {}
            results, examples = [], []
            for name, record in group:
                try:
                    if isinstance(record, SampleError):
                        raise record
                    examples.append(self._example(record, media))
                    results.append({"input": name})
                except SampleError as error:
                    results.append({"input": name, "error": str(error)})
            outputs = iter(self._run(examples, media) if examples else ())
            for result in results:
                yield result if "error" in result else result | next(outputs)

    def _example(self, record: Record, media: dict[str, Inputs]) -> Example:
        if self._rewarding and record.messages[-1].role != "assistant":
            raise SampleError(f"{record.label}: it has no last reply to score")
        example = self._encode(record, prompt=not self._rewarding, truncate=True)
        self._vlm.media_loader.load(example, record, media)
        return example

    def _encode(self, record: Record, prompt: bool, truncate: bool) -> Example:
        with self._encoding:
            encoded = self._vlm.encoder.encode(record, prompt, truncate)
        if encoded.truncated:
            log.warning(f"{record.label} is truncated to {self._vlm.task.max_length:,} tokens")
        return encoded.examples[0]

    def _run(self, examples: list[Example], media: dict[str, Inputs]) -> list[dict[str, Any]]:
        with torch.no_grad(), self._hardware.autocast(), without_cudnn_attention():
            if self._rewarding:
                return [{"reward": each} for each in self._vlm.rewards(examples, media).tolist()]
            decodings = [self._next_decoding() for _ in examples]
            return [{"answer": each} for each in self._vlm.answer(examples, media, decodings)]

    def _question(self, record: Record, decoding: Decoding, truncate: bool = False) -> Question:
        """Check and encode a conversation, in any thread."""
        verify(record)
        return Question(record, self._encode(record, prompt=True, truncate=truncate), decoding)

    def _generate(
        self, questions: Sequence[Question], listeners: Sequence[Callable[[Generation], bool]]
    ) -> None:
        """Answer questions together. Each has a listener, as `Generation` describes."""
        vlm, media = self._vlm, dict[str, Inputs]()
        with self._encoding:
            stops = vlm.encoder.stops()
            for question in questions:
                vlm.media_loader.load(question.prompt, question.record, media)
        answers = [
            Generation(decoding, vlm.base.tokenizer, stops, listener, prompt.ids.tolist())
            for (_, prompt, decoding), listener in zip(questions, listeners, strict=True)
        ]
        with torch.no_grad(), self._hardware.autocast(), without_cudnn_attention():
            vlm.runner.generate([question.prompt for question in questions], media, answers)

    def _records(self, inputs: list[Any]) -> Iterator[tuple[str, Record | SampleError]]:
        if not inputs:
            yield str(self._prompt), self._asked("the prompt")
        for item in inputs:
            if isinstance(item, str | os.PathLike) and self._holds_records(os.fspath(item)):
                yield from self._listed(os.fspath(item))
                continue
            for source in self._with_clips(item) or expand([item], "image"):
                name = name_of(source)
                try:
                    yield name, self._asked(name, source)
                except SampleError as error:
                    yield name, error

    def _with_clips(self, item: Any) -> list[Path]:
        """For a model that reads audio, a folder stands for its clips as well as its images."""
        base, is_path = self._vlm.base, isinstance(item, str | os.PathLike)
        if not (base.has_audio and is_path and Path(item).is_dir()):
            return []
        kinds = ("audio", "image") if base.has_vision else ("audio",)
        return [Path(item, name) for name in sorted(walk(Path(item))) if kind_of(name) in kinds]

    def _holds_records(self, location: str) -> bool:
        """With a prompt, a folder stands for its images."""
        if is_record_file(location) or self._prompt is not None:
            return is_record_file(location)
        if Path(location).is_dir():
            return any(map(is_record_file, walk(Path(location))))
        return location.startswith(HUB) or location.lower().endswith(".zip")

    def _listed(self, path: str) -> Iterator[tuple[str, Record | SampleError]]:
        if self._prompt is not None:
            raise InputError(f"{path} has questions of its own. Leave out --prompt.")
        purpose: Purpose = "pretrain" if self._vlm.task.stage == "pretrain" else "predict"
        records = open_inputs(path, purpose, self._layout)
        for index in range(len(records)):
            try:
                record = records[index]
                yield record.label, record
            except SampleError as error:
                yield path, error

    def _asked(self, name: str, source: Any = None) -> Record:
        # A transcript is asked for by its clip alone. Qwen3-ASR's prompt is its system text.
        is_asr = self._layout.get("formatting") == "qwen3_asr"
        if _mark_of(source) == AUDIO and (is_asr or self._prompt is None):
            return user_turn(Record(name, (), self._prompt), "", [source])
        if self._prompt is None:
            raise InputError("give a question with --prompt, or a file of records")
        if source is not None and self._vlm.task.stage == "pretrain":
            raise InputError("a run of the stage pretrain continues text, and takes no image")
        return user_turn(Record(name, ()), self._prompt, [] if source is None else [source])


def user_turn(record: Record, text: str, sources: Sequence[Any]) -> Record:
    """Add the user's text and media. Those that the text does not mark go before it."""
    marks = [_mark_of(source) for source in sources]
    if not (written := PLACEHOLDER.findall(text)):
        text = "".join(marks) + text
    elif sorted(written) != sorted(marks):
        raise InputError("the prompt may mark only the places of the media that it is given")

    def marked(mark: str) -> tuple[Media, ...]:
        return tuple(_medium(each, record.label) for each in sources if _mark_of(each) == mark)

    return replace(
        record,
        messages=(*record.messages, Message("user", text)),
        images=record.images + marked(IMAGE),
        videos=record.videos + marked(VIDEO),
        audios=record.audios + marked(AUDIO),
    )


def _mark_of(source: Any) -> str:
    return MARKS[kind_of(str(source) if isinstance(source, Path) else source) or "image"]


def _medium(source: Any, name: str) -> Media:
    if isinstance(source, Path):
        return Media(str(source.absolute()))
    return Media(name, encoded(source))
