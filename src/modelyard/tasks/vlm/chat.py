"""A conversation with a model, turn by turn."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from modelyard.errors import InputError
from modelyard.tasks.vlm.predict import VlmPredictor, user_turn
from modelyard.tasks.vlm.records.media import verify
from modelyard.tasks.vlm.records.record import Message, Record
from modelyard.tasks.vlm.runners.generation import Generation
from modelyard.tasks.vlm.text.templates import PLACEHOLDER

_LABEL = "the conversation"
_SILENT_STAGES = {"rm": "a reward model scores replies", "pretrain": "it continues plain text"}


class Chat:
    """Keeps the turns so far, and the files that go with the next one."""

    def __init__(
        self, predictor: VlmPredictor, system: str | None, most: int | None = None
    ) -> None:
        """`most` replaces the predictor's limit on an answer's tokens."""
        if reason := _SILENT_STAGES.get(predictor._vlm.task.stage):
            raise InputError(f"This model cannot chat: {reason}. Use predict.")
        self._predictor = predictor._with({"max_new_tokens": most}) if most else predictor
        self._system = system
        self.clear()

    def clear(self) -> None:
        self._history, self._files = Record(_LABEL, (), self._system), list[Path]()

    def attach(self, file: Path) -> None:
        """Check the file now, so that a bad one does not cost the message that follows."""
        record = user_turn(Record(file.name, ()), "", [file])
        verify(record)
        self._predictor._vlm.encoder.encode(record, prompt=True)
        self._files.append(file)

    def ask(self, text: str, show: Callable[[str], None]) -> bool:
        """Show the answer piece by piece. Returns whether it is whole, rather than cut off.

        A turn that fails or is interrupted is forgotten.
        """
        record, answers, shown = user_turn(self._history, text, self._files), list[Generation](), 0

        def listen(answer: Generation) -> bool:
            nonlocal shown
            show((text := answer.text())[shown:])
            answers[:], shown = [answer], len(text)
            return True

        question = self._predictor._question(record, self._predictor._next_decoding(), True)
        self._predictor._generate([question], [listen])
        # An answer that spells <image> stands for no file.
        reply = Message("assistant", PLACEHOLDER.sub("", answers[0].text()))
        self._history, self._files = replace(record, messages=(*record.messages, reply)), []
        return answers[0].finish_reason != "length"
