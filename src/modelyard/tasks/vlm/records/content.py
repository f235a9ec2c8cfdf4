"""The text of a message, and the media that its placeholders stand for."""

import base64
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import numpy as np

from modelyard.data.media import audio, images
from modelyard.errors import SampleError
from modelyard.tasks.vlm.records.record import AUDIO, MARKS, Kind, Media, Message, Video

NO_AUDIO = "a run of release 0.2.0 reads no audio"
VIDEO_SUFFIXES = (".mp4", ".mkv", ".mov", ".avi", ".webm")

_SUFFIXES: dict[str, Kind] = {
    **dict.fromkeys(images.SUFFIXES, "image"),
    **dict.fromkeys(VIDEO_SUFFIXES, "video"),
    **dict.fromkeys(audio.SUFFIXES, "audio"),
}
# JPEG, PNG, GIF, RIFF (which holds WebP or WAV), FLAC, Ogg and MP3.
_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR|ZkxhQ|T2dnUw|SUQz)[A-Za-z0-9+/=\s]{40,}")
_BASE64_AUDIO = re.compile(r"UklGR.{7}QVZF|ZkxhQ|T2dnUw|SUQz")
_ID_SUFFIXES = (".jpg", ".png", ".jpeg", ".webp", ".JPG", ".PNG")


def listed(value: Any) -> list[Any]:
    """A bare value is a list of one."""
    if value is None or value == "":
        return []
    return value if isinstance(value, list) else [value]


def text_of(value: Any, what: str) -> str:
    if type(value) in (int, float) and value == value:  # an unquoted number, but not NaN
        return str(value)
    if not isinstance(value, str):
        raise SampleError(f"{what} must be text, not {value!r:.60}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise SampleError(f"{what} holds half of a surrogate pair, which is not text") from None
    return value


def kind_of(value: Any) -> Kind | None:
    """The kind of media that a field's value looks like, or the first in a list."""
    if isinstance(value, list):
        return next(filter(None, map(kind_of, value)), None)
    if isinstance(value, dict):
        if "sampling_rate" in value:
            return "audio"
        return kind_of(value.get("path")) or kind_of(value.get("bytes"))
    if isinstance(value, bytes):
        return "audio" if audio.is_audio(value) else "image"
    if not isinstance(value, str):
        return None
    if value.startswith(("data:image/", "data:audio/")) or _BASE64.fullmatch(value):
        return "audio" if value.startswith("data:audio/") or _BASE64_AUDIO.match(value) else "image"
    return _SUFFIXES.get("." + value.rpartition(".")[2].lower()) if "." in value else None


def _from_samples(clip: dict[str, Any]) -> bytes:
    """The `{array, sampling_rate}` that `datasets` decodes a clip to, as a file."""
    try:
        samples, rate = np.asarray(clip["array"], np.float32), int(clip["sampling_rate"])
    except (KeyError, TypeError, ValueError, OverflowError):
        samples, rate = np.zeros(0, np.float32), 0
    if samples.ndim != 1 or not 0 < rate < 2**24:
        raise SampleError("a clip's array must be one channel of numbers, with a sampling_rate")
    return audio.as_wav(samples, rate)


class Attachments:
    """One record's media: those of its columns, or those in the parts of its messages."""

    def __init__(
        self, columns: Mapping[Kind, Any], folders: tuple[str, ...], old_rules: bool
    ) -> None:
        """By release 0.2.0's `old_rules`, bare ids and bare base64 name no image."""
        self._folders, self._old_rules = folders, old_rules
        self.names: list[str] = []
        """The paths as the record writes them."""
        self.found: dict[Kind, list[Any]] = {
            kind: [self._entry(kind, each) for each in listed(columns.get(kind))] for kind in MARKS
        }
        self._in_column = self.kinds()

    def kinds(self) -> set[Kind]:
        return {kind for kind, given in self.found.items() if given}

    def read(self, content: Any) -> str:
        """The text of a string, or of a list of parts."""
        if isinstance(content, list):
            return "".join(map(self._part, content))
        return text_of(content, "the content")

    def _part(self, part: Any) -> str:
        if not isinstance(part, dict):
            return text_of(part, "a part of the content")
        # Qwen's own examples leave the type out.
        name = str(part.get("type") or next(iter(part), ""))
        kind = name.removeprefix("input_").removeprefix("output_").removesuffix("_url")
        if kind == "text":
            return text_of(part.get("text"), "a text part")
        if kind not in MARKS:
            raise SampleError(f"a part of the type {name!r:.40} is not text, image, video or audio")
        keys = (kind, f"{kind}_url", "url", "path")
        source = next(filter(None, map(part.get, keys)), None)
        if isinstance(sent := part.get("input_audio"), dict):  # OpenAI's {data, format}
            source = f"data:,{sent.get('data')}"
        if source:
            if kind in self._in_column:
                raise SampleError(f"{kind}s are given both in a column and in the messages")
            self.found[kind].append(self._entry(kind, source))
        return MARKS[kind]

    def _entry(self, kind: Kind, source: Any) -> Video:
        if kind == "video" and isinstance(source, list) and source:
            return tuple(map(self._media, source))
        if kind == "audio" and isinstance(source, dict) and source.get("array") is not None:
            source = {"bytes": _from_samples(source), "path": source.get("path")}
        return self._media(source)

    def _media(self, source: Any) -> Media:
        if type(source) is int and not self._old_rules:
            source = str(source)
        if isinstance(source, dict):  # OpenAI's {url}, or the {bytes, path} of `datasets`
            if source.get("bytes") and isinstance(source.get("path"), str):
                self.names.append(source["path"])
            source = source.get("bytes") or source.get("path") or source.get("url") or source
        if isinstance(source, bytes):
            return Media("embedded media", source)
        if not isinstance(source, str) or not source or "\0" in source:
            raise SampleError(f"expected the path of an image, video or clip, got {source!r:.60}")
        if not self._old_rules and _BASE64.fullmatch(source):
            source = f"data:,{source}"
        if source.startswith("data:"):
            try:
                return Media("embedded media", base64.b64decode(source.partition(",")[2]))
            except ValueError:
                raise SampleError("the embedded media is not valid base64") from None
        if source.startswith("file://"):
            source = unquote(source.removeprefix("file://"))
        elif "://" in source:
            raise SampleError(f"{source:.100} is not fetched; download it and give its path")
        self.names.append(source.replace("\\", "/"))
        return Media(self._find(text_of(source, "a path")))

    def _find(self, name: str) -> str:
        names = dict.fromkeys([name, name.replace("\\", "/")])
        if not self._old_rules and not kind_of(name):
            names |= dict.fromkeys(name + suffix for suffix in _ID_SUFFIXES)
        places = [os.path.join(folder, n) for folder in self._folders for n in names]  # noqa: PTH118
        for path in places:
            if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on overlong names)
                return path
        raise SampleError(
            f"missing media: there is no file {places[0]:.300}. If it lies elsewhere, give the "
            "set a folder, as in task.data.train.media_dir=DIR"
        )

    def unmarked(self, turns: list[Message]) -> str:
        """The placeholders for each kind of media of which the text has none."""
        return "".join(
            mark * len(self.found[kind])
            for kind, mark in MARKS.items()
            if not any(mark in turn.content for turn in turns)
        )

    def check(self, turns: list[Message], replies: list[Message]) -> None:
        """Each placeholder needs its image, video or clip, and the other way round."""
        if self._old_rules and any(AUDIO in turn.content for turn in turns + replies):
            raise SampleError(NO_AUDIO)
        for kind, mark in MARKS.items():
            given = len(self.found[kind])
            if any(mark in reply.content for reply in replies):
                raise SampleError(f"placeholder count: {mark} cannot be in chosen or rejected")
            count = sum(turn.content.count(mark) for turn in turns)
            if count != given:
                column = f"{kind}s"
                hint = "" if given else f"; is columns.{column} set?"
                raise SampleError(
                    f"placeholder count: {count} {mark} in the text, {given} in {column}{hint}"
                )
