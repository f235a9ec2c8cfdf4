"""A conversation as text: pairs of a source, which is given, and a target, which is learnt."""

import inspect
import itertools
import json
import re
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import jinja2
import xxhash

from modelyard.errors import InputError, SampleError
from modelyard.tasks.vlm.config import VlmConfig
from modelyard.tasks.vlm.pretrained import PretrainedModel
from modelyard.tasks.vlm.records.record import IMAGE, VIDEO, Message, Record

HOLE = "\ufdd0"
"""Stands for a message's text, to find what a template adds. Unicode never assigns it."""

PLACEHOLDER = re.compile(f"({IMAGE}|{VIDEO})")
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
        source = _assign(**unknown, in_parts=base.has_vision) + _TOOLS_AS_TEXT + source
    if system := task.system if task.system is not None else _SYSTEM.get(task.template or ""):
        content = [{"type": "text", "text": system}] if base.has_vision else system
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


def _as_history(pairs: list[tuple[str, str]], whole: str) -> list[tuple[str, str]]:
    """The same sources, with what lies between them in the whole conversation's text."""
    found, start = [], 0
    for (source, _), (following, _) in itertools.pairwise(pairs):
        stop = whole.find(following, start + len(source))
        found.append((source, whole[start + len(source) : stop]))
        start = stop
    found.append(pairs[-1])
    return found if "".join(itertools.chain(*found)) == whole else pairs


class Template:
    """Renders a record with a Jinja chat template, and splits the text into pairs."""

    def __init__(self, source: str, base: PretrainedModel, enable_thinking: bool) -> None:
        self.source, self._tokenizer, self._in_parts = source, base.tokenizer, base.has_vision
        self._enable_thinking = enable_thinking

    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.source.encode())

    def pairs(self, record: Record, last_only: bool = False) -> list[tuple[str, str]]:
        """One pair for each reply.

        Some templates rewrite a reply once it is history, to drop its thoughts. Here it keeps its
        original form, unless only the last reply is learnt or asked for.
        """
        chat, variables = self._chat(record), self._variables(record)
        pairs, done, previous = [], "", 0
        for end, message in enumerate(chat):
            if message["role"] != "assistant":
                continue
            prompt = self._render(chat[:end], variables, prompt=True)
            whole = self._render(chat[: end + 1], variables)
            if not prompt.startswith(done):
                done = prompt[: len(prompt) - self._added(chat[:end], previous, variables)]
            edge = common_length(prompt, whole)
            pairs.append((prompt[len(done) : edge], whole[edge:]))
            done, previous = whole, end
        return _as_history(pairs, done) if last_only else pairs

    def _added(self, chat: list[Any], reply: int, variables: dict[str, Any]) -> int:
        """The length of the source after a reply that the template rewrites once it is history."""
        chat = [*chat[:reply], self._message("assistant", HOLE), *chat[reply + 1 :]]
        ending = self._render(chat[: reply + 1], variables).rpartition(HOLE)[2]
        rest = self._render(chat, variables, prompt=True).split(
            HOLE, self._holes(chat[: reply + 1])
        )
        return len(rest[-1].removeprefix(ending))

    @staticmethod
    def _holes(chat: list[Any]) -> int:
        return json.dumps(chat, ensure_ascii=False).count(HOLE)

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
        kinds = {IMAGE: {"type": "image"}, VIDEO: {"type": "video"}}
        parts = [part for part in PLACEHOLDER.split(text) if part] or [""]
        content = [kinds.get(part, {"type": "text", "text": part}) for part in parts]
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

    def _chat(self, record: Record) -> list[Any]:
        """Messages as the template takes them."""
        thinks = record.template_options.get("enable_thinking", self._enable_thinking)
        drops_thoughts = "</think>" in self.source and not thinks
        chat = [self._message("system", record.system)] if record.system else []
        for message in record.messages:
            drops = message.role == "assistant" and drops_thoughts
            text = without_thoughts(message.content) if drops else message.content
            chat.append(self._message(message.role, text))
            if calls := list(map(asdict, message.calls)):
                chat[-1]["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        return chat
