"""A conversation as text: pairs of a source, which is given, and a target, which is learnt."""

import inspect
import itertools
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import jinja2
import xxhash

from modelyard.errors import InputError, SampleError
from modelyard.tasks.vlm.config import VlmConfig
from modelyard.tasks.vlm.pretrained import PretrainedModel
from modelyard.tasks.vlm.records.record import MARKS, Message, Record

HOLE = "\ufdd0"
"""Stands for a message's text, to find what a template adds. Unicode never assigns it."""

_REPLY = "\ufdd2"  # Stands for a reply, in a text that may have HOLEs.

PLACEHOLDER = re.compile(f"({'|'.join(MARKS.values())})")
# Qwen2-Audio's template knows a clip by the key `audio`, and not by its type.
_PARTS: dict[str, dict[str, str]] = {mark: {"type": kind} for kind, mark in MARKS.items()}
_PARTS[MARKS["audio"]]["audio"] = ""
_THOUGHT = re.compile(r"<think>.*?</think>\n*", re.DOTALL)
_EMPTY_THOUGHT = "<think>\n\n</think>\n\n"

# The start of the text, what comes before and after a role, and the end of a turn.
_CHATML = ("", "<|im_start|>", "\n", "<|im_end|>\n")
_LLAMA3 = ("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>")
_REASONING = ("qwen3", "qwen3_vl", "qwen3_omni", "qwen3_5", "qwen3_6")
_SYSTEM = dict.fromkeys(["qwen2_vl", "qwen2_audio", "qwen2_omni"], "You are a helpful assistant.")

_NAMED = """\
{{- start }}
{%- for message in messages %}
  {%- set text %}
    {%- if message.content is string %}{{ message.content }}
    {%- else %}{% for part in message.content %}{{ slots.get(part.type, part.text) }}{% endfor %}
    {%- endif %}
  {%- endset %}
  {{- before + message.role + after }}
  {%- if message.role == 'assistant' and thought and closed not in text %}{{ thought }}{% endif %}
  {{- text + end }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- before + 'assistant' + after }}
  {%- if enable_thinking is false %}{{ thought }}{% endif %}
{%- endif %}"""

# Put before a template that knows nothing of tools, so that an export writes them as training did.
_TOOLS_AS_TEXT = """\
{%- set listed = tools if lists_tools else none %}
{%- if listed and messages[0].role != 'system' %}
  {%- set messages = [{'role': 'system', 'content': ''}] + messages %}
{%- endif %}
{%- set chat = namespace(messages=[]) %}
{%- for message in messages %}
  {%- set content = message.content or '' %}
  {%- set said = content if content is string else content | map(attribute='text', default='.') | join %}
  {%- set result = writes_calls and message.role == 'tool' %}
  {%- set opening = '<tool_response>\\n' if result else '' %}
  {%- set closing %}
    {%- if result %}{{ '\\n</tool_response>' }}
    {%- elif listed and loop.first %}{{ '\\n\\n' if said }}{{ '<tools>' }}
      {%- for tool in listed %}{{ '\\n' + tool | tojson }}{% endfor %}{{ '\\n</tools>' }}
    {%- elif writes_calls %}
      {%- for call in message.tool_calls or [] %}{{ '\\n' if said or not loop.first }}
        {{- '<tool_call>\\n' + call.function | tojson + '\\n</tool_call>' }}
      {%- endfor %}
    {%- endif %}
  {%- endset %}
  {%- if closing %}
    {%- if content is string %}{% set content = [{'type': 'text', 'text': content}] %}{% endif %}
    {%- set content = [{'type': 'text', 'text': opening}] + content + [{'type': 'text', 'text': closing}] %}
    {%- set content = content if in_parts else content | map(attribute='text') | join %}
    {%- set message = {'role': 'user' if result else message.role, 'content': content} %}
  {%- endif %}
  {%- set chat.messages = chat.messages + [message] %}
{%- endfor %}
{%- set messages = chat.messages %}"""  # noqa: E501

# Put before a template that ends no reply with a token, as LLaVA-1.5's.
_ENDED_REPLIES = """\
{%- set ended = namespace(messages=[]) %}
{%- for message in messages %}
  {%- if message.role == 'assistant' and not message.tool_calls %}
    {%- set content = message.content or '' %}
    {%- if content is string %}{% set content = content + eos_token %}
    {%- elif content[-1].type == 'text' %}
      {%- set content = content[:-1] + [{'type': 'text', 'text': content[-1].text + eos_token}] %}
    {%- endif %}
    {%- set message = dict(message, content=content) %}
  {%- endif %}
  {%- set ended.messages = ended.messages + [message] %}
{%- endfor %}
{%- set messages = ended.messages %}"""


def common_length(one: str, other: str) -> int:
    if other.startswith(one):
        return len(one)
    differing = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, len(other))


def without_thoughts(text: str) -> str:
    return _THOUGHT.sub("", text)


def written(message: Message) -> str:
    """A message's text, followed by its tool calls."""
    calls = (json.dumps(asdict(call), ensure_ascii=False) for call in message.calls)
    blocks = [f"<tool_call>\n{call}\n</tool_call>" for call in calls]
    return "\n".join(filter(None, [message.content, *blocks]))


def _assign(**values: object) -> str:
    return "".join(
        f"{{% set {name} = {json.dumps(value, ensure_ascii=False)} %}}"
        for name, value in values.items()
    )


def _named(name: str, base: PretrainedModel, slots: dict[str, str]) -> str:
    start, before, after, end = _LLAMA3 if name == "llama3" else _CHATML
    if lacking := {before, end.strip()} - base.tokenizer.get_vocab().keys():
        raise InputError(
            f"task.template: {name} needs the token {min(lacking)}, which {base.name} lacks. "
            "Set it to null to use the model's own template."
        )
    thought, closed = (_EMPTY_THOUGHT, "</think>") if name in _REASONING else ("", "")
    turns = _assign(start=start, before=before, after=after, end=end, slots=slots)
    return turns + _assign(thought=thought, closed=closed) + _NAMED


def jinja_source(
    task: VlmConfig, base: PretrainedModel, slots: dict[str, str], own: str | None
) -> str:
    """The run's whole template, settings included, so that an export can carry it."""
    source = _named(task.template, base, slots) if task.template else own
    source = source or base.processor.chat_template or base.tokenizer.chat_template
    if isinstance(source, dict):
        source = source.get("default")
    if not source:
        raise InputError(
            f"{base.name} has no chat template. Name one in task.template, or give a Jinja file "
            "in task.chat_template."
        )
    unknown = {"lists_tools": "tools" not in source, "writes_calls": "tool_calls" not in source}
    if any(unknown.values()):
        source = _assign(**unknown, in_parts=base.multimodal) + _TOOLS_AS_TEXT + source
    system = task.system if task.system is not None else _SYSTEM.get(task.template or "", "")
    if system or task.template == "qwen3_asr":  # whose system turn is there even if it is empty
        content = [{"type": "text", "text": system}] if base.multimodal else system
        source = (
            _assign(first=[{"role": "system", "content": content}])
            + "{% if messages[0].role != 'system' %}{% set messages = first + messages %}"
            + f"{{% endif %}}{source}"
        )
    if not task.enable_thinking:
        source = "{% set enable_thinking = enable_thinking | default(false) %}" + source
    return source


def with_text(record: Record, change: Callable[[str], str]) -> Record:
    """The record with each stretch of its messages' text changed. Placeholders stay."""

    def changed(message: Message) -> Message:
        parts = PLACEHOLDER.split(message.content)
        parts[::2] = [change(part) if part else "" for part in parts[::2]]
        return replace(message, content="".join(parts))

    messages = tuple(map(changed, record.messages))
    return replace(record, messages=messages, system=record.system and change(record.system))


def _split(text: str, sources: list[str]) -> list[tuple[str, str]] | None:
    """Each source with what follows it in the text, if the sources are found in it."""
    pairs, start = [], 0
    for source, following in itertools.pairwise(sources):
        stop = text.find(following, start + len(source))
        pairs.append((source, text[start + len(source) : stop]))
        start = stop
    pairs.append((sources[-1], ""))
    return pairs if "".join(itertools.chain(*pairs)) == text else None


class _Edges(NamedTuple):
    """What a template writes around the text of a reply that another turn follows."""

    opening: str
    """What stands before the text, and is not part of the prompt for that reply."""
    ending: str
    epilogue: str
    """What follows the ending only when the conversation is over, as Phi-3's end of text."""


class Template:
    """Renders a record with a Jinja chat template, and splits the text into pairs."""

    def __init__(self, source: str, base: PretrainedModel, enable_thinking: bool) -> None:
        self.source, self._tokenizer, self._in_parts = source, base.tokenizer, base.multimodal
        self._enable_thinking = enable_thinking
        self._digest = xxhash.xxh3_64_hexdigest(source.encode())
        self._edges, self._writes_questions = _Edges("", "", ""), True
        if not source:
            return
        with suppress(SampleError):  # A template may refuse so plain a conversation.
            self._writes_questions = HOLE in self._probe(HOLE, prompt=True)
            if self._ends_no_reply():
                settings, tools, own = source.rpartition(_TOOLS_AS_TEXT)
                self.source = settings + tools + _ENDED_REPLIES + own
            self._edges = self._find_edges()

    def digest(self) -> str:
        """Stands for the template as it was given."""
        return self._digest

    def _probe(self, *texts: str, prompt: bool = False) -> str:
        roles = itertools.cycle(["user", "assistant"])
        return self._render(list(map(self._message, roles, texts)), {"tools": None}, prompt)

    def _ends_no_reply(self) -> bool:
        _, replied, rest = self._probe("?", _REPLY, HOLE).partition(_REPLY)
        between, tokens = rest.partition(HOLE)[0], self._tokenizer.added_tokens_decoder.values()
        marked = any(token.special and token.content in between for token in tokens)
        return bool(replied and self._tokenizer.eos_token) and not marked

    def _find_edges(self) -> _Edges:
        before, _, after = self._probe("?", _REPLY, "?").partition(_REPLY)
        opening = before[common_length(self._probe("?", prompt=True), before) :]
        last = self._probe("?", _REPLY).partition(_REPLY)[2]
        eos = self._tokenizer.eos_token or ""
        ending = last if after.startswith(last) else last.removesuffix(eos)
        return _Edges(opening, ending, last.removeprefix(ending))

    def has_thoughts(self, record: Record) -> bool:
        said = (each.content for each in record.messages if each.role == "assistant")
        return self._thinks(record) and any("</think>" in text for text in said)

    def pairs(self, record: Record, as_asked: bool = False) -> list[tuple[str, str]]:
        """One pair for each reply. Together they are the text of the whole conversation.

        Some templates rewrite a turn once it is history, to drop its thoughts. With `as_asked`,
        each reply keeps the form that it has when it is the last.
        """
        chat, variables = self._chat(record), self._variables(record)
        asked = "".join(each.content for each in record.messages if each.role == "user")
        if not self._writes_questions and PLACEHOLDER.sub("", asked).strip(f"{HOLE} \n"):
            raise SampleError(
                "the chat template would leave out the user's text. Give it as the system text, "
                "or name another template in task.template"
            )
        ends = [end for end, message in enumerate(chat) if message["role"] == "assistant"]
        pairs, done = [], ""
        for previous, end in itertools.pairwise([0, *ends]):
            prompt, target = self._last_pair(chat[: end + 1], variables)
            if end != ends[-1]:
                target = target.removesuffix(self._edges.epilogue)
            source = prompt.removeprefix(done)
            if not prompt.startswith(done):
                source = self._sources(chat[:end], [previous], prompt, variables)[-1]
            pairs.append((source, target))
            done = prompt + target
        if as_asked or "".join(itertools.chain(*pairs)) == done:
            return pairs
        history = _split(prompt, self._sources(chat[: ends[-1]], ends[:-1], prompt, variables))
        return [*history[:-1], (history[-1][0], target)] if history else pairs

    def _last_pair(self, chat: list[Any], variables: dict[str, Any]) -> tuple[str, str]:
        """All that comes before the last reply, and that reply."""
        prompt = self._render(chat[:-1], variables, prompt=True)
        whole = self._render(chat, variables)
        edge = common_length(prompt, whole)
        if edge < len(prompt):
            hollow = self._render([*chat[:-1], self._message("assistant", _REPLY)], variables)
            head = hollow.partition(_REPLY)[0].removesuffix(self._edges.opening)
            # Mistral's templates write the system text only where the user's turn is the last.
            if len(head) < len(prompt) and prompt.endswith(head[edge:] or HOLE):
                return prompt, whole[common_length(head, whole) :]
        return prompt[:edge], whole[edge:]

    def _sources(
        self, chat: list[Any], replies: list[int], prompt: str, variables: dict[str, Any]
    ) -> list[str]:
        """The stretches of `prompt` around these replies. `_last_pair` may have cut its end."""
        stand_in = self._message("assistant", _REPLY)
        hollow = [stand_in if number in replies else each for number, each in enumerate(chat)]
        first, *rest = self._render(hollow, variables, prompt=True).split(_REPLY)
        *earlier, last = [first, *(each.removeprefix(self._edges.ending) for each in rest)]
        cut = len(self._render(chat, variables, prompt=True)) - len(prompt)
        earlier = [each.removesuffix(self._edges.opening) for each in earlier]
        return [*earlier, last[: len(last) - cut]]

    def _render(self, chat: list[Any], variables: dict[str, Any], prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                chat,
                chat_template=self.source,
                add_generation_prompt=prompt,
                tokenize=False,
                **variables,
            )
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"the chat template, line {error.lineno}: {error.message}") from error
        except (jinja2.TemplateError, TypeError) as error:
            raise SampleError(f"the chat template refuses it: {error}") from error

    def _message(self, role: str, text: str) -> dict[str, Any]:
        if not self._in_parts:
            return {"role": role, "content": text}
        parts = [part for part in PLACEHOLDER.split(text) if part] or [""]
        content = [_PARTS.get(part, {"type": "text", "text": part}) for part in parts]
        return {"role": role, "content": content}

    def _variables(self, record: Record) -> dict[str, Any]:
        """The record's tools and options. A template that cannot think has no switch for it."""
        for name in record.template_options.keys() - {"enable_thinking"}:
            reserved = inspect.signature(self._tokenizer.apply_chat_template).parameters
            if name in reserved or not re.search(rf"\b{re.escape(name)}\b", self.source):
                raise SampleError(
                    f"chat_template_kwargs has {name}, which is no variable of the chat template. "
                    "To leave them unread, set the set's columns.template_options to null"
                )
        return {"tools": list(record.tools) or None, **record.template_options}

    def _thinks(self, record: Record) -> bool:
        return record.template_options.get("enable_thinking", self._enable_thinking)

    def _chat(self, record: Record) -> list[Any]:
        """Messages as the template takes them."""
        drops_thoughts = "</think>" in self.source and not self._thinks(record)
        chat = [self._message("system", record.system)] if record.system else []
        for message in record.messages:
            drops = message.role == "assistant" and drops_thoughts
            text = without_thoughts(message.content) if drops else message.content
            chat.append(self._message(message.role, text))
            if calls := list(map(asdict, message.calls)):
                chat[-1]["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        return chat
