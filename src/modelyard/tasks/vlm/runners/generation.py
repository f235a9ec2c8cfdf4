"""One answer while it is generated: how its tokens are chosen, and where it ends."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

_OPENED = re.compile(r"<think>\s*\Z")
_EMPTY_THOUGHT = re.compile(r"\A<think>\s*</think>\s*")


@dataclass(frozen=True)
class Decoding:
    """How an answer is generated. At a temperature of 0, that is greedy."""

    max_new_tokens: int
    temperature: float = 0
    top_p: float = 1
    seed: int = 0
    stop: tuple[str, ...] = ()
    """Texts that end the answer, and are left out of it."""
    top_k: int | None = None
    repetition_penalty: float = 1
    """Weakens the tokens of the prompt and of the answer so far, as in transformers."""


class Generation:
    """The state of one answer. A runner calls `choose` and `add` until it has a `finish_reason`."""

    def __init__(
        self,
        decoding: Decoding,
        tokenizer: Any,
        stops: Collection[int],
        listener: "Callable[[Generation], bool] | None" = None,
        prompt: Iterable[int] = (),
    ) -> None:
        """`listener` is called after each token, the last too. False cancels the answer."""
        self.decoding, self.stops = decoding, stops
        self._tokenizer, self._listener = tokenizer, listener
        self._random = torch.Generator().manual_seed(decoding.seed)
        self._prompt = list(prompt)
        end = tokenizer.decode(self._prompt[-16:], skip_special_tokens=True) if self._prompt else ""
        opened = _OPENED.search(end)
        self._opening = opened[0] if opened else ""
        """Qwen3.5's prompt opens a thought, which the answer continues."""
        self.tokens: list[int] = []
        """Without the stop token."""
        self.finish_reason: Literal["stop", "length", "cancelled"] | None = None

    def choose(self, logits: Tensor) -> Tensor:
        """The next token, on the logits' device."""
        temperature, top_p = self.decoding.temperature, self.decoding.top_p
        if (penalty := self.decoding.repetition_penalty) != 1:
            seen = torch.tensor([*{*self._prompt, *self.tokens}], device=logits.device).long()
            own = logits.float()[seen]
            weakened = torch.where(own < 0, own * penalty, own / penalty)
            logits = logits.float().index_put((seen,), weakened)
        if not temperature or self.finish_reason:
            return logits.argmax()
        scores, order = logits.cpu().double().sort(descending=True, stable=True)
        shares = ((scores - scores[0]) / temperature)[: self.decoding.top_k].softmax(0)
        kept = 1 + int((shares.cumsum(0) < top_p).sum())
        drawn = torch.multinomial(shares[:kept], 1, generator=self._random)
        return order[drawn[0]].to(logits.device)

    def add(self, token: int) -> None:
        """A finished answer takes no more, although its batch may go on."""
        if self.finish_reason:
            return
        if token in self.stops:
            self.finish_reason = "stop"
        else:
            self.tokens.append(token)
            if self.decoding.stop and self._stop_in(self._decoded()) is not None:
                self.finish_reason = "stop"
            elif len(self.tokens) >= self.decoding.max_new_tokens:
                self.finish_reason = "length"
        if self._listener and not self._listener(self):
            self.finish_reason = self.finish_reason or "cancelled"

    def text(self) -> str:
        """The answer without whitespace around it. Until it is finished, the part that is sure."""
        text = self._decoded()
        if self.finish_reason:
            return text[: self._stop_in(text)].rstrip()
        if "<think></think>".startswith("".join(text.split())):
            return ""  # It may yet be an empty thought.
        text = text.rstrip("\N{REPLACEMENT CHARACTER}")  # which may be a character's first bytes
        begun = (
            length
            for stop in self.decoding.stop
            for length in range(1, len(stop))
            if text.endswith(stop[:length])
        )
        return text[: len(text) - max(begun, default=0)].rstrip()

    def _decoded(self) -> str:
        text = self._opening + self._tokenizer.decode(self.tokens, skip_special_tokens=True)
        return _EMPTY_THOUGHT.sub("", text.lstrip())

    def _stop_in(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self.decoding.stop if stop in text), default=None)
