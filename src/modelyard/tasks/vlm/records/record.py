"""The common form of a conversation, which every format is read into."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

IMAGE, VIDEO, AUDIO = "<image>", "<video>", "<audio>"

Kind = Literal["image", "video", "audio"]
MARKS: dict[Kind, str] = {"image": IMAGE, "video": VIDEO, "audio": AUDIO}

Purpose = Literal["sft", "pretrain", "rm", "kto", "predict"]
"""What records are read for. `rm` is any stage that takes ranked pairs, `kto` is `sft` with a
label, and `predict` is `sft` with the last reply optional."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A function that the assistant calls."""

    serialised_as = "ToolCall(name={name}, arguments={arguments})"

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Message:
    """One turn. Each `<image>`, `<video>` and `<audio>` stands for the record's next one."""

    serialised_as = "Message(role={role}, content={content}, calls={calls})"

    role: Literal["user", "assistant", "tool"]
    content: str
    calls: tuple[ToolCall, ...] = ()
    learnt: Literal["always", "with_prompt", "never"] = "always"
    """What the record says of a reply. Other turns are learnt only with `task.train_on_prompt`."""


@dataclass(frozen=True, slots=True)
class Media:
    """An image, video or sound file, or the bytes of one that a record holds itself."""

    path: str
    """Absolute, or with `data` just a name for messages."""
    data: bytes | None = field(default=None, repr=False)


Video = Media | tuple[Media, ...]
"""A video file, or its frames as images."""


@dataclass(frozen=True, slots=True)
class Record:
    """A conversation with its media. User or tool turns alternate with assistant turns.

    For `sft` they end on the assistant. For `rm` they end before it, and `chosen` and `rejected`
    are the two replies. For `pretrain` there is one message, the text, and no media.
    """

    label: str
    """The file and the record's number, for messages."""
    messages: tuple[Message, ...]
    system: str | None = None
    tools: tuple[dict[str, Any], ...] = ()
    """As chat templates take them: `{"type": "function", "function": {...}}`."""
    images: tuple[Media, ...] = ()
    videos: tuple[Video, ...] = ()
    chosen: Message | None = None
    rejected: Message | None = None
    template_options: dict[str, Any] = field(default_factory=dict)
    """Variables for the chat template."""
    answers: tuple[str, ...] = ()
    """Every right form of the last reply, if the record gives several."""
    groups: tuple[str, ...] = ()
    """What must stay on one side of every split, such as its patient."""
    desirable: bool | None = None
    """For `kto`, whether the last reply is a good one."""
    audios: tuple[Media, ...] = ()

    def media(self) -> dict[Kind, tuple[Video, ...]]:
        return {"image": self.images, "video": self.videos, "audio": self.audios}

    def turns(self, start: int, stop: int | None = None) -> "Record":
        """The record with only these messages, and the media that they mark."""

        def marked(mark: str) -> slice:
            counts = [message.content.count(mark) for message in self.messages]
            return slice(sum(counts[:start]), sum(counts[:stop]))

        return replace(
            self,
            messages=self.messages[start:stop],
            images=self.images[marked(IMAGE)],
            videos=self.videos[marked(VIDEO)],
            audios=self.audios[marked(AUDIO)],
        )
