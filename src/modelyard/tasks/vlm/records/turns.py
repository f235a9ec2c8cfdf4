"""From a list of messages, as any tool writes them, to turns that alternate."""

from dataclasses import dataclass, field, replace
from typing import Any

from modelyard.errors import SampleError
from modelyard.tasks.vlm.records import meaning, tools
from modelyard.tasks.vlm.records.config import SetConfig, Tag
from modelyard.tasks.vlm.records.content import Attachments, listed, text_of
from modelyard.tasks.vlm.records.record import Message, Purpose

_KEYS: dict[Tag, tuple[str, ...]] = {"role": ("role", "from"), "content": ("content", "value")}
_ROLES: dict[Tag, tuple[str, ...]] = {
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt"),
    "observation": ("tool", "observation"),
    "function": ("function_call",),
    "system": ("system", "developer"),
}
_MORE_ROLES: dict[Tag, tuple[str, ...]] = {
    "assistant": ("bot", "model"),
    "observation": ("tool_response", "function_response", "function", "ipython"),
    "function": ("tool_call",),
}
_OLD_TAGS = _KEYS | _ROLES
_TAGS = {tag: names + _MORE_ROLES.get(tag, ()) for tag, names in _OLD_TAGS.items()}
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")
_READ = {"tool_calls", "function_call", "masked", *_THOUGHTS, *meaning.TURN_WEIGHTS}
_BETWEEN_RESULTS = "\n</tool_response>\n<tool_response>\n"


@dataclass
class TurnReader:
    """Reads the messages of one record."""

    config: SetConfig
    purpose: Purpose
    media: Attachments
    old_rules: bool
    """Read only what release 0.2.0 did."""
    unused: set[str] = field(default_factory=set)
    """The keys of messages that were not read."""

    def conversation(self, messages: list[Any], given: int) -> tuple[str | None, list[Message]]:
        """The system text and the turns. The first `given` messages are the prompt."""
        system = None
        turns: list[Message] = []
        for number, written in enumerate(messages, 1):
            try:
                for raw in self._unpaired(written):
                    if (role := self._role(raw)) != "system":
                        turn = self._message(raw, role)
                        if number <= given and (turn.role, turn.learnt) == ("assistant", "always"):
                            turn = replace(turn, learnt="with_prompt")
                        self._append(turns, turn, "role" in raw)
                    elif number == 1:
                        system = self._message(raw, "user").content
                    else:
                        raise SampleError(
                            "roles out of order: a system message can only come first"
                        )
            except SampleError as error:
                raise SampleError(f"message {number}: {error}") from None
        if not turns:
            raise SampleError("the conversation is empty")
        return system, turns

    def reply(self, value: Any, column: str) -> Message:
        """One side of a ranked pair."""
        replies = listed(value)
        if len(replies) != 1:
            raise SampleError(f"a ranked pair needs one reply as {column}; see columns.{column}")
        if not isinstance(replies[0], dict):
            return Message("assistant", text_of(replies[0], column))
        if (role := self._role(replies[0])) not in ("assistant", "function"):
            raise SampleError(f"roles out of order: {column} is not the assistant's")
        return self._message(replies[0], role)

    def _tag(self, tag: Tag) -> tuple[str | None, ...]:
        if tag in self.config.tags:
            return (self.config.tags[tag],)
        return (_OLD_TAGS if self.old_rules else _TAGS)[tag]

    def _unpaired(self, raw: Any) -> list[Any]:
        """The two messages of an exchange that is written as {user: ..., assistant: ...}."""
        if self.old_rules or not isinstance(raw, dict) or _first(raw, self._tag("role")):
            return [raw]
        sides: tuple[Tag, Tag] = ("user", "assistant")
        names = [name for side in sides for name in self._tag(side) if name in raw]
        rest = {key: value for key, value in raw.items() if key not in names}
        role, content = self._tag("role")[0], self._tag("content")[0]
        return [rest | {role: name, content: raw[name]} for name in names] or [raw]

    def _role(self, raw: Any) -> Tag:
        if not isinstance(raw, dict):
            raise SampleError(f"expected a role and content, got {raw!r:.60}")
        if (name := _first(raw, self._tag("role"))) is None:
            keys = ", ".join(map(str, raw))
            raise SampleError(f"no role among {keys:.60}. Name its key in tags.role")
        # Roles that the config names come first: one may reuse another role's default name.
        for role in sorted(_ROLES, key=lambda role: role not in self.config.tags):
            known = self._tag(role)
            if name in known or (not self.old_rules and str(name).lower() in known):
                return role
        names = ", ".join(name for role in _ROLES for name in self._tag(role) if name)
        raise SampleError(f"the role {name!r:.40} is none of {names}. Name it in tags")

    def _message(self, raw: dict[str, Any], role: Tag) -> Message:
        if self.old_rules:
            if raw.get("weight") not in (None, 1):
                raise SampleError("weights on messages are not supported")
            return self._said(raw, role)
        read = {*_READ, *self._tag("role"), *self._tag("content")}
        self.unused.update(str(key) for key in raw.keys() - read if raw[key] is not None)
        raw = raw | {
            "reasoning_content": _first(raw, _THOUGHTS),
            "tool_calls": raw.get("tool_calls") or raw.get("function_call"),
        }
        message = self._said(raw, role)
        if self.purpose == "predict" or meaning.is_learnt(raw):
            return message
        return replace(message, learnt="never")

    def _said(self, raw: dict[str, Any], role: Tag) -> Message:
        content = _first(raw, self._tag("content"))
        calls = tools.read_calls(raw.get("tool_calls")) if role == "assistant" else ()
        if content is None and not calls:
            keys = ", ".join(str(key) for key in raw if key not in _READ)
            raise SampleError(f"no text among {keys:.60}. Name its key in tags.content")
        if role == "function":
            return Message("assistant", *tools.read_function_turn(content))
        text = "" if content is None else self.media.read(content)
        if self.config.rules == "mindspeed":
            text = text.strip()
            if calls and self.config.formatting == "openai":
                text, calls = "\n\n".join(filter(None, [text, tools.as_xml(calls)])), ()
        if role != "assistant":
            return Message("user" if role == "user" else "tool", text)
        if thought := raw.get("reasoning_content"):
            text = f"<think>\n{text_of(thought, 'reasoning_content')}\n</think>\n\n{text}"
        return Message("assistant", text, calls)

    def _append(self, turns: list[Message], turn: Message, like_openai: bool) -> None:
        formatting = self.config.formatting
        before = turns[-1].role if turns else "assistant"
        # ms-swift writes plain text as a lone reply.
        is_text = not turns and self.purpose == "pretrain" and not self.old_rules
        if is_text or (before == "assistant") != (turn.role == "assistant"):
            turns.append(turn)
            return
        openai = formatting == "openai" or (formatting == "auto" and like_openai)
        if openai and before == turn.role == "tool":
            joint = _BETWEEN_RESULTS
        elif openai and turn.role == "user" and self.config.rules == "mindspeed":
            joint = "\n"
        elif turns and turn.calls and not turn.content and not self.old_rules:
            joint = ""  # ms-swift gives each call a message of its own.
            if turn.learnt != turns[-1].learnt:
                raise SampleError("a reply and its tool calls are learnt together or not at all")
        else:
            place = f"follows {before}" if turns else "comes first"
            raise SampleError(f"roles out of order: {turn.role} {place}")
        last = turns[-1]
        content = last.content + joint + turn.content
        turns[-1] = replace(last, content=content, calls=last.calls + turn.calls)


def _first(row: dict[Any, Any], names: tuple[str | None, ...]) -> Any:
    return next((row[name] for name in names if row.get(name) is not None), None)
