"""A request to OpenAI's chat completions. Whatever is not honoured here is refused."""

import base64
import json
import secrets
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from modelyard.data.media.images import check_header
from modelyard.errors import SampleError
from modelyard.serve.limits import Limits
from modelyard.serve.responses import HttpError
from modelyard.tasks.vlm.records.record import IMAGE, Media, Message, Record
from modelyard.tasks.vlm.runners.generation import Decoding
from modelyard.tasks.vlm.text.templates import PLACEHOLDER

_MOST_VALUES = 200_000  # Parsed, a body of tiny JSON values takes many times its size.


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _as_list(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Text(_Strict):
    type: Literal["text"]
    text: str


class _ImageUrl(_Strict):
    url: str
    detail: Literal["auto"] = "auto"


class _Image(_Strict):
    type: Literal["image_url"]
    image_url: _ImageUrl


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[Annotated[_Text | _Image, Field(discriminator="type")]], BeforeValidator(_as_parts)
    ]


class _StreamOptions(_Strict):
    include_usage: bool = False


class _ResponseFormat(_Strict):
    type: Literal["text"]


class ChatRequest(_Strict):
    """The parameters that are honoured."""

    messages: list[_Message] = Field(min_length=1, max_length=256)
    model: str | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    seed: int | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]], BeforeValidator(_as_list)
    ] = Field([], max_length=4)
    stream: bool = False
    stream_options: _StreamOptions | None = None
    # Clients often send these at the values that ask for nothing.
    n: Literal[1] = 1
    frequency_penalty: float = Field(0, ge=0, le=0)
    presence_penalty: float = Field(0, ge=0, le=0)
    logprobs: Literal[False] = False
    store: Literal[False] = False
    response_format: _ResponseFormat | None = None

    @classmethod
    def parse(cls, body: bytes) -> "ChatRequest":
        if sum(map(body.count, b",[{")) > _MOST_VALUES:
            raise HttpError(413, f"The body has over {_MOST_VALUES:,} commas and brackets.")
        try:
            values = json.loads(body, object_hook=_without_nulls)
        except (ValueError, RecursionError) as error:
            raise HttpError(400, f"The body is not JSON: {error}") from None
        if not isinstance(values, dict):
            raise HttpError(400, "The body must be a JSON object.")
        try:
            request = cls.model_validate(values)
        except ValidationError as error:
            raise _explained(error) from None
        if request.stream_options and not request.stream:
            raise _invalid("stream_options", "it needs stream to be true")
        if request.max_tokens is not None and request.max_completion_tokens is not None:
            raise _invalid("max_tokens", "give this or max_completion_tokens, not both")
        return request

    def decoding(self, max_new_tokens: int) -> Decoding:
        """Greedy, as `predict` is, unless the request asks for sampling."""
        usual = 1 if self.top_p < 1 else 0
        temperature = usual if self.temperature is None else self.temperature
        seed = secrets.randbits(64) if self.seed is None else self.seed % 2**64
        return Decoding(max_new_tokens, temperature, self.top_p, seed, tuple(self.stop))

    def record(self, limits: Limits) -> Record:
        """Not by the readers of record files, which would open the paths that a record names."""
        system, turns, images = None, list[Message](), list[Media]()
        for number, message in enumerate(self.messages):
            where = f"messages.{number}"
            text = _content(message, where, images, limits)
            if number == 0 and message.role in ("system", "developer"):
                system = text
                continue
            role: Literal["user", "assistant"] = "assistant" if len(turns) % 2 else "user"
            if message.role != role:
                reason = "After one optional system message, user and assistant take turns"
                raise _invalid(f"{where}.role", f"expected {role}. {reason}")
            turns.append(Message(role, text))
        if len(turns) % 2 == 0:
            raise _invalid("messages", "the last one must be the user's")
        return Record("the conversation", tuple(turns), system, images=tuple(images))


def _content(message: _Message, where: str, images: list[Media], limits: Limits) -> str:
    """A message's text, with a placeholder for each image, which is added to `images`."""
    text, shown = "", []
    for number, part in enumerate(message.content):
        place = f"{where}.content.{number}"
        if isinstance(part, _Text):
            text += part.text
        elif message.role != "user":
            raise _invalid(place, "only the user's messages may hold images")
        elif len(images) == limits.files:
            raise _invalid(place, f"a request may hold at most {limits.files} images")
        else:
            images.append(_image(part.image_url.url, place, limits))
            text += IMAGE
            shown.append(IMAGE)
    if PLACEHOLDER.findall(text) != shown:
        raise _invalid(f"{where}.content", "its text may not spell <image> or <video>")
    return text


def _image(url: str, where: str, limits: Limits) -> Media:
    header, _, payload = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        reason = "No address is fetched, and no file is read"
        raise _invalid(where, f"give the image itself, as data:image/jpeg;base64,... {reason}")
    try:
        data = base64.b64decode(payload)
    except ValueError:
        raise _invalid(where, "the image is not valid base64") from None
    try:
        check_header(data, where, limits.pixels)
    except SampleError as error:
        raise HttpError(400, str(error), param=where) from None
    return Media(where, data)


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    """For OpenAI, null is the same as leaving a parameter out."""
    return {key: value for key, value in values.items() if value is not None}


def _invalid(param: str, reason: str) -> HttpError:
    return HttpError(400, f"{param}: {reason}.", param=param)


def _explained(error: ValidationError) -> HttpError:
    first = error.errors(include_input=False)[0]
    place = list(first["loc"])
    if place[2:3] == ["content"]:
        del place[4:5]  # pydantic's tag for the type of a part
    param = ".".join(f"{part!s:.60}" for part in place)
    if first["type"] == "extra_forbidden":
        return _invalid(param, "this server does not support it")
    if first["type"] == "model_type":
        return _invalid(param, "expected a JSON object")
    if param.endswith("_penalty"):
        return _invalid(param, "this server supports only 0")
    return _invalid(param, f"{first['msg']:.200}")
