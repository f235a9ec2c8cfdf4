"""Serves a vision-language model. Questions about an image and chats share its batches."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from modelyard.errors import InputError
from modelyard.serve.batcher import Job
from modelyard.serve.limits import Limits
from modelyard.serve.responses import HttpError
from modelyard.serve.service import Service, Upload
from modelyard.tasks.vlm.predict import Question, VlmPredictor
from modelyard.tasks.vlm.records.record import Record
from modelyard.tasks.vlm.runners.generation import Decoding, Generation


class Reply(NamedTuple):
    """An answer so far."""

    text: str
    tokens: int
    finish_reason: str | None


class VlmService(Service):
    """Its jobs are `Question`s, which report a `Reply` after each token."""

    parameters = ("prompt", "max_new_tokens")
    _predictor: VlmPredictor

    def __init__(self, predictor: VlmPredictor, name: str, limits: Limits) -> None:
        super().__init__(predictor, name, limits)
        self._longest = max(predictor._decoding.max_new_tokens, predictor._vlm.task.max_length)

    def check(self) -> None:
        if self._predictor._prompt is not None:
            self._predictor._asked("an image", b"")

    def answer_length(self, wanted: int | None, param: str) -> int:
        """The most tokens to generate for a request."""
        if wanted is not None and not 1 <= wanted <= self._longest:
            raise _bad_length(param, self._longest)
        return wanted or self._predictor._decoding.max_new_tokens

    def question(self, record: Record, decoding: Decoding) -> Question:
        return self._predictor._question(record, decoding)

    def _prepare(self, upload: Upload, options: Mapping[str, str]) -> Question:
        if (prompt := options.get("prompt", self._predictor._prompt)) is None:
            raise InputError(
                "Give a question as the parameter prompt, or start the server with --prompt."
            )
        try:
            wanted = int(options["max_new_tokens"]) if "max_new_tokens" in options else None
        except ValueError:
            raise _bad_length("max_new_tokens", self._longest) from None
        record = self._predictor._with({"prompt": prompt})._asked(upload.name, upload)
        return self.question(record, Decoding(self.answer_length(wanted, "max_new_tokens")))

    def _run(self, jobs: Sequence[Job]) -> None:
        self._predictor._generate([job.item for job in jobs], [partial(_tell, job) for job in jobs])

    def _row(self, result: Reply) -> Mapping[str, Any]:
        return {"answer": result.text}


def _bad_length(param: str, longest: int) -> HttpError:
    return HttpError(400, f"{param} must be a whole number from 1 to {longest:,}.", param=param)


def _tell(job: Job, answer: Generation) -> bool:
    reply = Reply(answer.text(), len(answer.tokens), answer.finish_reason)
    job.report(reply, final=answer.finish_reason is not None)
    return job.wanted
