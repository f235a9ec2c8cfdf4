"""Tells a row's layout from its fields, and finds the parts of a conversation among them."""

import re
from dataclasses import dataclass, field
from typing import Any

from modelyard.errors import SampleError
from modelyard.tasks.vlm.records import choices
from modelyard.tasks.vlm.records.config import AnyColumn, Column, SetConfig, Tag
from modelyard.tasks.vlm.records.content import NO_AUDIO, kind_of, listed, text_of
from modelyard.tasks.vlm.records.fields import Fields, structured
from modelyard.tasks.vlm.records.record import MARKS, Kind, Purpose
from modelyard.text import folded

_MESSAGES = ("messages", "conversations")
_OTHER_MESSAGES = ("conversation", "texts", "dialogue", "dialog", "chat")
_QUESTIONS = ("question", "query", "prompt", "problem", "instruction", "prefix", "user", "human")
_CONTEXTS = ("context", "passage", "hint")
_ANSWERS = ("completion", "response", "answer", "suffix", "assistant")
_OTHER_ANSWERS = (
    *("answers", "multiple_choice_answer", "correct_choice_idx", "answer_idx", "answer_index"),
    *("answer_key", "correct_answer", "ground_truth", "gt_answer", "target", "targets", "solution"),
)
_TRANSCRIPTS = ("text", "transcription", "transcript", "sentence")
_CAPTIONS = ("caption", "captions", "text")
_TRANSCRIPT_TAGS: tuple[Tag, ...] = ("role", "content", "system", "assistant")
REJECTED = ("rejected", "rejected_response", "rejected_messages")
KNOWN = (
    *(*_MESSAGES, *_OTHER_MESSAGES, *_QUESTIONS, *_ANSWERS, *_OTHER_ANSWERS, *_CAPTIONS),
    *("input", "output", "chosen", "rejected", "image", "images", "image_path", "file_name"),
    *("audio", "audios", "audio_path", *_TRANSCRIPTS),
)
"""Names by which a table's header is known."""

_MEDIA_NAME = re.compile(r".*(image|img|picture|photo|video|file).*|paths?")
_AUDIO_NAME = re.compile(r".*(audio|speech|sound|wav|file).*|paths?")
_IMAGE_IDS = ("image_id", "img_id", "image_name", "image_path", "image_url", "img")
_NUMBERED = re.compile(r"(\D+)(\d+)\D*")


@dataclass
class Parts:
    """What a row holds, as it is written. It has `messages`, or else a `question`."""

    layout: str
    messages: list[Any] | None = None
    given: int = 0
    """How many of the messages belong to the prompt, even if they are replies."""
    history: Any = None
    question: tuple[Any, ...] = ()
    """Its pieces, which go on a line each."""
    response: Any = None
    answers: tuple[str, ...] = ()
    """All the right answers, if there are several."""
    chosen: Any = None
    rejected: Any = None
    system: Any = None
    tools: Any = None
    media: dict[Kind, Any] = field(default_factory=dict)
    template_options: Any = None


def arrange(fields: Fields, config: SetConfig, purpose: Purpose) -> Parts:
    if config.formatting == "qwen3_asr":
        return _transcript(fields, config, purpose)
    parts = _conversation(fields, config, purpose) or _flat(fields, config, purpose)
    if purpose == "rm":
        _add_pair(parts, fields)
    parts.system = fields.take("system", ("system", "system_prompt"))
    parts.tools = fields.take("tools", ("tools", "functions"))
    parts.template_options = structured(fields.take("template_options", ["chat_template_kwargs"]))
    _add_media(parts, fields, purpose)
    return parts


def arrange_as_before(row: dict[str, Any], config: SetConfig, purpose: Purpose) -> Parts:
    """The layouts of release 0.2.0, so that its runs resume on the same records."""

    def get(column: Column, *usual: str) -> Any:
        names = [config.columns[column]] if column in config.columns else usual or [column]
        return next((row[name] for name in names if name and row.get(name) is not None), None)

    if get("audios", "audios", "audio"):
        raise SampleError(NO_AUDIO)
    parts = Parts("conversations", system=get("system"), tools=get("tools"))
    parts.media["image"] = get("images", "images", "image")
    parts.media["video"] = get("videos", "videos", "video")
    parts.chosen, parts.rejected = get("chosen"), get("rejected")
    messages = get("messages", *_MESSAGES)
    if messages is not None and config.formatting != "alpaca":
        parts.messages = listed(messages)
        return parts
    prompts = ("instruction", "text") if purpose == "pretrain" else ("instruction",)
    parts.question = _present(get("prompt", *prompts), get("query", "input"))
    if not parts.question or config.formatting not in ("alpaca", "auto"):
        raise SampleError(f"no field holds the text; it has {', '.join(row):.100}")
    parts.history = get("history")
    parts.response = None if purpose == "rm" else get("response", "output")
    return parts


def _transcript(fields: Fields, config: SetConfig, purpose: Purpose) -> Parts:
    """As MindSpeed-MM reads Qwen3-ASR's records. Of `messages`, the user's text is not read."""
    if purpose not in ("sft", "predict"):
        raise SampleError("the formatting qwen3_asr has transcripts, which only sft and kto learn")
    parts = Parts("clips and transcripts, each asked for by its clip alone", question=("",))
    parts.system = fields.take("prompt", ["prompt"]) or None
    parts.response = fields.take("response", ("text", "target"))
    role, content, system, assistant = (config.tags.get(tag) or tag for tag in _TRANSCRIPT_TAGS)
    for message in _as_messages(fields.take("messages", ["messages"])):
        if not isinstance(message, dict):
            raise SampleError(f"expected a role and content, got {message!r:.60}")
        if message.get(role) == system:
            parts.system = parts.system or message.get(content)
        elif message.get(role) == assistant:
            parts.response = message.get(content)
    if not (clips := _paths(fields.take("audios", ("audio", "audios")))):
        raise _no_field(fields, "audios", "the clip")
    if purpose == "sft" and parts.response is None:
        raise _no_field(fields, "response", "the transcript")
    parts.media["audio"] = clips
    return parts


def _present(*values: Any) -> tuple[Any, ...]:
    return tuple(value for value in values if value is not None)


def _as_messages(value: Any) -> list[Any]:
    value = structured(value)
    if isinstance(value, dict) and all(isinstance(each, list) for each in value.values()):
        # `datasets` stores a sequence of mappings as a mapping of lists.
        rows = zip(*value.values(), strict=False)
        return [dict(zip(value, row, strict=True)) for row in rows]
    return list(map(structured, listed(value)))


def _holds_messages(value: Any) -> bool:
    """Whether it is messages, rather than text or the typed parts of one message."""
    first = next(iter(_as_messages(value)), None)
    return isinstance(first, dict) and bool(first.keys() & {"role", "from", "user", "human"})


def _conversation(fields: Fields, config: SetConfig, purpose: Purpose) -> Parts | None:
    if config.formatting == "alpaca":
        return None
    others = fields.find("messages", _OTHER_MESSAGES)
    names = fields.find("messages", _MESSAGES) or [
        name for name in others if _holds_messages(fields.row[name])
    ]
    if purpose == "rm" and is_whole(fields.peek("chosen", ["chosen"])):
        return Parts("ranked pairs", _as_messages(fields.peek("chosen", ["chosen"]))[:-1])
    if names:
        messages = _as_messages(fields.use(names[0]))
        if purpose != "rm" and folded(config.columns.get("response") or "") == "chosen":
            messages += _as_reply(fields.take("response", ()))
        return Parts("conversations", messages)
    if not _holds_messages(fields.peek("prompt", ["prompt"])):
        return None
    prompt = _as_messages(fields.take("prompt", ["prompt"]))
    reply = _as_reply(fields.take("response", (*_ANSWERS, "output")))
    return Parts("prompts and completions", prompt + reply, len(prompt))


def _as_reply(value: Any) -> list[Any]:
    if value is None or _holds_messages(value):
        return _as_messages(value)
    return [{"role": "assistant", "content": value}]


def is_whole(reply: Any) -> bool:
    """Whether one side of a pair repeats the conversation before its reply."""
    return _holds_messages(reply) and len(_as_messages(reply)) > 1


def _add_pair(parts: Parts, fields: Fields) -> None:
    chosen, rejected = fields.take("chosen", ["chosen"]), fields.take("rejected", REJECTED)
    if chosen is None and rejected is not None:  # ms-swift leaves the better reply in its place.
        if parts.messages:
            chosen, parts.messages = parts.messages[-1], parts.messages[:-1]
        else:
            chosen = fields.take("response", ("output", *_ANSWERS))
    replies = []
    for reply in (chosen, rejected):
        *before, last = _as_messages(reply) if _holds_messages(reply) else [reply]
        if before and before != parts.messages:
            raise SampleError("chosen and rejected may differ only in their last reply")
        replies.append(last)
    parts.layout, (parts.chosen, parts.rejected) = "ranked pairs", replies


def _flat(fields: Fields, config: SetConfig, purpose: Purpose) -> Parts:
    if config.formatting not in ("alpaca", "auto"):
        raise _no_field(fields, "messages", "the messages")
    if purpose == "pretrain":
        return _plain_text(fields)
    name = _question_field(fields)
    question = _present(name and fields.use(name), fields.take("query", ["input"]))
    if not question:
        return _caption(fields, purpose)
    is_alpaca = fields.spelled("output") or "response" in fields.columns
    if not is_alpaca and all(piece == "" for piece in question):
        raise SampleError("its question is empty")
    parts = Parts("questions and answers", history=structured(fields.take("history", ["history"])))
    parts.question = (*_present(fields.take("context", _CONTEXTS)), *question)
    offered = choices.take(fields)
    answer = None if purpose == "rm" else answer_field(fields, bool(offered))
    if not answer and purpose != "rm" and _clip_fields(fields, any_name=True):
        answer = next(iter(fields.find("response", _TRANSCRIPTS)), None)
    if answer:
        parts.response, parts.answers = _answers(fields, answer)
    if purpose == "sft" and parts.response is None:
        raise _no_field(fields, "response", "the answer")
    if offered:
        parts.layout, parts.question = "multiple-choice questions", (*parts.question, offered.text)
        if purpose == "sft":
            parts.response = offered.answer(parts.response, config.choice_answers, fields)
    elif answer and folded(answer) == "completion":
        parts.layout = "prompts and completions, in the model's chat template"
    return parts


def _question_field(fields: Fields) -> str | None:
    names = fields.find("prompt", _QUESTIONS)
    answered = fields.find("response", _ANSWERS + _OTHER_ANSWERS)
    alpaca = fields.find("prompt", ["instruction"])
    if alpaca and (fields.spelled("output") or not answered):
        return alpaca[0]
    # LLaVA's question files call the question `text`.
    if not names and not fields.spelled("input") and (answered or fields.spelled("question_id")):
        names = fields.find("prompt", ["text"])
    return fields.only("prompt", names, "question")


def answer_field(fields: Fields, has_choices: bool) -> str | None:
    if names := fields.find("response", ["output"]):
        return names[0]
    if name := fields.only("response", fields.find("response", _ANSWERS), "answer"):
        return name
    # A label that is a number or a flag stands for something that the record does not spell out.
    labels = fields.find("response", ["label"])
    labels = [name for name in labels if has_choices or isinstance(fields.row[name], str | list)]
    return next(iter(fields.find("response", _OTHER_ANSWERS) + labels), None)


def _answers(fields: Fields, name: str) -> tuple[Any, tuple[str, ...]]:
    """The answer to learn, which of several is the most frequent, and all of them."""
    value, plural = fields.use(name), folded(name) in ("answers", "targets", "captions")
    if plural or folded(name) == "label":
        value = structured(value)
        if isinstance(value, str) and value.startswith("['"):
            raise SampleError(f"{name} is not a list that can be read. Write it as JSON")
    if plural and isinstance(value, dict):  # SQuAD's {text, answer_start}
        value = value.get("text", value)
    if value in ("", []) and folded(name) != "output":
        return None, ()
    if isinstance(value, bool):
        return str(value).lower(), ()
    if not isinstance(value, list) or folded(name) == "output":
        return value, ()
    if any(isinstance(each, dict) and "type" in each for each in value):
        return value, ()
    if not plural and len(value) > 1 and not all(isinstance(each, str) for each in value):
        raise SampleError(f"{name} is the list {value!r:.60}. Write it as the text to learn")
    given = [
        each.get("answer", each.get("text")) if isinstance(each, dict) else each for each in value
    ]
    texts = [text_of(each, "an answer") for each in given]
    return max(texts, key=texts.count, default=None), tuple(dict.fromkeys(texts))


def _caption(fields: Fields, purpose: Purpose) -> Parts:
    heard = _clip_fields(fields, any_name=True)
    names = fields.find("response", _CAPTIONS + _TRANSCRIPTS if heard else _CAPTIONS)
    shown = heard or fields.find("images", ("images", "image")) or _visual_fields(fields, True)
    asks = "prompt" in fields.columns or any(map(fields.spelled, _ANSWERS))
    if (names or (heard and purpose == "predict")) and shown and purpose != "rm" and not asks:
        response, answers = _answers(fields, names[0]) if names else (None, ())
        layout = "transcripts, each asked for by its clip alone"
        layout = layout if heard else "captions, each asked for by its image alone"
        return Parts(layout, question=("",), response=response, answers=answers)
    if fields.spelled("text") and not shown:
        raise SampleError(
            "it is plain text, with no question. To learn it, set task.stage=pretrain"
        )
    raise _no_field(fields, "prompt", "the question")


def _plain_text(fields: Fields) -> Parts:
    text = _present(fields.take("prompt", ("instruction", "text")), fields.take("query", ["input"]))
    if not text and fields.find("prompt", ["prompt"]):
        halves = _present(
            fields.take("prompt", ["prompt"]), fields.take("response", ["completion"])
        )
        text = ("".join(text_of(half, "the text") for half in halves),)
    if not text:
        raise _no_field(fields, "prompt", "the text")
    return Parts("plain text", question=text)


def _no_field(fields: Fields, column: AnyColumn, what: str) -> SampleError:
    fix = f"Name the right one in {fields.key(f'columns.{column}')}"
    if column == "prompt":
        fix += ", or a list of messages in columns.messages"
    return SampleError(f"no field holds {what}; it has {', '.join(fields.row):.100}. {fix}")


def _add_media(parts: Parts, fields: Fields, purpose: Purpose) -> None:
    """Fields of other names are read by what they hold, unless the messages name such media."""
    media, plain = parts.media, purpose == "pretrain"
    flat = parts.messages is None and not fields.spelled("output")
    media["image"] = _paths(fields.take("images", ("images", "image")))
    media["video"] = _paths(fields.take("videos", ("videos", "video")))
    media["audio"] = _paths(fields.take("audios", ("audios", "audio"))) or None
    named = {kind for message in parts.messages or () for kind in _kinds_named(message)}
    if not (media["audio"] or plain or "audio" in named):
        media["audio"] = _sources(fields, "audios", _clip_fields(fields, flat), "clip")
    if media["image"] or media["video"] or "images" in fields.columns or plain or named - {"audio"}:
        return
    names = _visual_fields(fields, flat)
    if not names and flat:
        names = fields.find("images", _IMAGE_IDS)[:1]
    sources = _sources(fields, "images", names, "image")
    media["video"] = [each for each in sources if kind_of(each) == "video"]
    media["image"] = [each for each in sources if kind_of(each) != "video"]


def _sources(fields: Fields, column: Column, names: list[str], what: str) -> list[Any]:
    """The entries of one field, or of several that are numbered."""
    numbered = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    if len(numbered) == len(names) and len({match[1] for match in numbered}) == 1:
        names = [match[0] for match in sorted(numbered, key=lambda match: int(match[2]))]
    elif len(names) > 1:
        names = [str(fields.only(column, names, what))]
    return [each for name in names for each in listed(_paths(fields.use(name)))]


def _kinds_named(message: Any) -> set[str]:
    """The kinds of media that the parts of its content name themselves."""
    content = message.get("content") if isinstance(message, dict) else None
    found: set[str] = set()
    for part in (part for part in listed(content) if isinstance(part, dict)):
        found |= {kind for kind in MARKS if part.get(kind) or part.get(f"{kind}_url")}
        if part.get("url") or part.get("path") or part.get("input_audio"):
            found.add("audio" if "audio" in str(part.get("type")) else "image")
    return found


def _visual_fields(fields: Fields, any_name: bool) -> list[str]:
    return _holding(fields, ("image", "video"), None if any_name else _MEDIA_NAME)


def _clip_fields(fields: Fields, any_name: bool) -> list[str]:
    named = fields.find("audios", ("audios", "audio"))
    if named or "audios" in fields.columns:
        return [name for name in named if fields.row[name]]
    return _holding(fields, ("audio",), None if any_name else _AUDIO_NAME)


def _holding(fields: Fields, kinds: tuple[Kind, ...], usual: re.Pattern[str] | None) -> list[str]:
    names = [name for name in fields.unused() if not usual or usual.fullmatch(folded(name))]
    names = [name for name in names if name not in fields.columns.values()]
    return [name for name in names if kind_of(_paths(fields.row[name])) in kinds]


def _paths(value: Any) -> Any:
    return structured(value.strip()) if isinstance(value, str) else value
