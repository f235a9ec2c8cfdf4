"""Answers, or rewards, for new images and conversations."""

import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from modelyard.console import log
from modelyard.data.sources.hub_data import HUB
from modelyard.data.sources.inputs import encoded, expand, name_of
from modelyard.data.storage.walk import walk
from modelyard.engine.device.hardware import Hardware
from modelyard.engine.task import Predictor
from modelyard.errors import InputError, SampleError
from modelyard.tasks.vlm.config import AnswersConfig
from modelyard.tasks.vlm.model import VlmModel
from modelyard.tasks.vlm.records.content import VIDEO_SUFFIXES
from modelyard.tasks.vlm.records.discovery import is_record_file
from modelyard.tasks.vlm.records.media import verify
from modelyard.tasks.vlm.records.record import IMAGE, VIDEO, Media, Message, Purpose, Record
from modelyard.tasks.vlm.records.sets import open_inputs
from modelyard.tasks.vlm.runners.generation import Decoding, Generation
from modelyard.tasks.vlm.text.media_processor import Inputs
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
        self,
        vlm: VlmModel,
        hardware: Hardware,
        layout: Mapping[str, Any],
        prompt: str | None,
        max_new_tokens: int | None,
    ) -> None:
        self._vlm, self._hardware, self._prompt = vlm, hardware, prompt
        self._layout = layout
        self._most = max_new_tokens or (vlm.task.answers or AnswersConfig()).max_new_tokens
        self._rewarding = vlm.task.stage == "rm"
        self._encoding = threading.Lock()  # A tokenizer changes its own settings as it is called.
        if self._rewarding and (prompt or max_new_tokens):
            raise InputError("a reward model scores records that end with a reply; it writes none")

    def _with(self, options: Mapping[str, Any]) -> "VlmPredictor":
        if options.keys() - {"prompt", "max_new_tokens"}:
            super()._with(options)  # refuses them
        prompt = options.get("prompt", self._prompt)
        most = options.get("max_new_tokens", None if self._rewarding else self._most)
        if not (isinstance(prompt, str | None) and isinstance(most, int | None)):
            raise InputError("prompt is a text, and max_new_tokens a whole number")
        return VlmPredictor(self._vlm, self._hardware, self._layout, prompt, most)

    @cached_property
    def module(self) -> nn.Module:
        return self._vlm.runner.model

    def stream(self, inputs: Iterable[Any]) -> Iterator[dict[str, Any]]:
        records = self._records(list(inputs))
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
        tokens = self._vlm.encoder.encode(record, prompt=not self._rewarding)
        if tokens.truncated:
            log.warning(f"{record.label} is truncated to {self._vlm.task.max_length:,} tokens")
        self._vlm.media_loader.load(tokens.examples[0], record, media)
        return tokens.examples[0]

    def _run(self, examples: list[Example], media: dict[str, Inputs]) -> list[dict[str, Any]]:
        with torch.no_grad(), self._hardware.autocast():
            if self._rewarding:
                return [{"reward": each} for each in self._vlm.rewards(examples, media).tolist()]
            return [{"answer": each} for each in self._vlm.answer(examples, media, self._most)]

    def _question(self, record: Record, decoding: Decoding) -> Question:
        """Check and encode a conversation, in any thread. It is refused rather than truncated."""
        verify(record)
        with self._encoding:
            (prompt,) = self._vlm.encoder.encode(record, prompt=True, truncate=False).examples
        return Question(record, prompt, decoding)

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
            Generation(question.decoding, vlm.base.tokenizer, stops, listener)
            for question, listener in zip(questions, listeners, strict=True)
        ]
        with torch.no_grad(), self._hardware.autocast():
            vlm.runner.generate([question.prompt for question in questions], media, answers)

    def _records(self, inputs: list[Any]) -> Iterator[tuple[str, Record | SampleError]]:
        if not inputs:
            yield str(self._prompt), self._asked("the prompt")
        for item in inputs:
            if isinstance(item, str | os.PathLike) and self._holds_records(os.fspath(item)):
                yield from self._listed(os.fspath(item))
                continue
            for source in expand([item], "image"):
                name = name_of(source)
                try:
                    yield name, self._asked(name, source)
                except SampleError as error:
                    yield name, error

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
        if self._prompt is None:
            raise InputError("give a question with --prompt, or a file of records")
        if source is not None and self._vlm.task.stage == "pretrain":
            raise InputError("a run of the stage pretrain continues text, and takes no image")
        is_video = isinstance(source, Path) and source.suffix.lower() in VIDEO_SUFFIXES
        mark = "" if source is None else VIDEO if is_video else IMAGE
        text = self._prompt if mark in self._prompt else mark + self._prompt
        if text.count(IMAGE) + text.count(VIDEO) != (1 if mark else 0):
            raise InputError("the prompt may mark only the place of the one image that it is given")
        shown = () if source is None else (_medium(source, name),)
        images, videos = ((), shown) if is_video else (shown, ())
        return Record(name, (Message("user", text),), images=images, videos=videos)


def _medium(source: Any, name: str) -> Media:
    if isinstance(source, Path):
        return Media(str(source.absolute()))
    return Media(name, encoded(source))
