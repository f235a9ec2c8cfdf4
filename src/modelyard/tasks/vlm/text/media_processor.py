"""Images, videos and clips as the model's processor turns them into tokens and tensors."""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
from PIL import Image
from torch import Tensor

from modelyard.errors import InputError, SampleError
from modelyard.tasks.vlm.pretrained import PretrainedModel
from modelyard.tasks.vlm.records import media
from modelyard.tasks.vlm.records.config import MediaConfig
from modelyard.tasks.vlm.records.record import Kind, Media, Record, Video

Inputs = dict[str, Tensor]

_REMEMBERED = 4096
_LENGTHS = ("image_seq_len", "image_seq_length", "patch_size", "num_additional_image_tokens")
_TICKS = 1000  # Processors want frame numbers and a rate, so times are given in milliseconds.
_SHORTEST_CLIP = 0.1  # seconds; a shorter one may get no token


class LoadedMedia(NamedTuple):
    """Pixels, HxWx3 for an image and TxHxWx3 for a video, with each frame's time; or samples."""

    values: np.ndarray
    times: tuple[float, ...] = ()

    @property
    def kind(self) -> Kind:
        return "audio" if self.values.ndim == 1 else "video" if self.times else "image"


def _silence(length: int) -> LoadedMedia:
    return LoadedMedia(np.zeros(length, np.float32))


WHITE = LoadedMedia(np.full((64, 64, 3), 255, np.uint8))
"""A dummy image for micro-batches without one, so that a trained tower always runs."""
SILENCE = _silence(8000)
"""A dummy clip, for the same."""


def qwen_size(width: int, height: int) -> tuple[int, int]:
    """Qwen's processors refuse a side below 28, and a side over 200 times the other."""
    width, height = max(width, 28), max(height, 28)
    if max(width, height) > 200 * min(width, height):
        return min(width, 180 * height), min(height, 180 * width)
    return width, height


class MediaProcessor:
    """Wraps the model's processor: loads media, expands their slots and makes their tensors."""

    def __init__(self, base: PretrainedModel, limits: MediaConfig) -> None:
        self.processor, self.limits = base.processor, limits
        self._images = getattr(base.processor, "image_processor", None)
        image_token = getattr(base.processor, "image_token", None)
        self._qwen = image_token in ("<|image_pad|>", "<|IMAGE|>")
        self._tiled, self._one_clip = base.tiled, base.config.model_type == "qwen3_asr"
        self._expansions: dict[Hashable, str] = {}
        self.slots: dict[str, str] = {}
        """By kind, the text that a template writes and the processor expands."""
        for kind in ("image",) if self._tiled else ("image", "video") if base.has_vision else ():
            if token := getattr(base.processor, f"{kind}_token", None):
                start = getattr(base.processor, "vision_bos_token", "<|vision_start|>")
                end = getattr(base.processor, "vision_eos_token", "<|vision_end|>")
                self.slots[kind] = f"{start}{token}{end}" if self._qwen else str(token)
        self._sound: Any = base.processor.feature_extractor if base.has_audio else None
        if self._sound:
            names = ("audio_bos_token", "audio_token", "audio_eos_token")
            self.slots["audio"] = "".join(getattr(base.processor, name) for name in names)
            if limits.audio_sampling_rate not in (None, rate := self._sound.sampling_rate):
                raise InputError(
                    f"task.media.audio_sampling_rate: {base.name} takes {rate:,} samples a second, "
                    "to which every clip is resampled. Leave the key out."
                )

    def settings(self) -> str:
        """The settings that affect the tokens and tensors, for cache keys."""
        parts = [getattr(self.processor, f"{kind}_processor", None) for kind in ("image", "video")]
        lengths = [getattr(self.processor, name, None) for name in _LENGTHS]
        described = [part and part.to_json_string() for part in (*parts, self._sound)]
        return f"{media.VERSION} {self.limits!r} {self.slots} {lengths} {described}"

    def require_readable(self, record: Record) -> None:
        for kind, sources in record.media().items():
            if sources and kind not in self.slots:
                named = "audio" if kind == "audio" else f"{kind}s"
                raise SampleError(f"it has {named}, which this model does not read")
        if self._one_clip and len(record.audios) > 1:
            raise SampleError(f"it has {len(record.audios)} clips, and this model reads one")

    def expansion(self, kind: Kind, source: Video) -> str:
        """The text that replaces a slot. It depends on sizes only, so nothing is decoded."""
        if kind == "audio":
            return self._clip_expansion(cast(Media, source))
        if kind == "image":
            width, height, times = *media.image_size(cast(Media, source), self.limits), ()
        else:
            width, height, times = media.video_shape(source, self.limits)  # type: ignore[assignment]
        width, height = qwen_size(width, height) if self._qwen else (width, height)
        key: Hashable = (width, height, times)
        if kind == "image" and self._images and (self._qwen or self._counts_tiles()):
            key = self._images.get_number_of_image_patches(height, width, {})
        shape = (len(times), height, width, 3) if times else (height, width, 3)
        return self._expanded(key, LoadedMedia(np.zeros(shape, np.uint8), times))

    def _expanded(self, key: Hashable, blank: LoadedMedia) -> str:
        if key not in self._expansions:
            if len(self._expansions) >= _REMEMBERED:
                self._expansions.clear()
            self._expansions[key] = self._spelled(self.process([blank])["input_ids"][0].tolist())
        return self._expansions[key]

    def _spelled(self, ids: list[int]) -> str:
        tokenizer = self.processor.tokenizer
        text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        if tokenizer.encode(text, add_special_tokens=False, verbose=False) == ids:
            return text
        return text.replace("> ", ">")  # Older SentencePiece puts a space after each added token.

    def _clip_expansion(self, clip: Media) -> str:
        seconds, rate = media.seconds(clip), self._sound.sampling_rate
        length, lasts = math.ceil(seconds * rate), f"{clip.path} lasts {float(seconds):.2f} seconds"
        if seconds < _SHORTEST_CLIP:
            raise SampleError(f"{lasts}, and a clip needs {_SHORTEST_CLIP}")
        if length > self._sound.n_samples and self._cuts_clips:
            most = self._sound.n_samples / rate
            raise SampleError(f"{lasts}, of which this model would hear {most:g}. Split it")
        if seconds > (most := self.limits.audio_max_seconds):
            raise SampleError(
                f"{lasts}. Split it, or raise task.media.audio_max_seconds from {most:g}"
            )
        frames, rest = divmod(length, self._sound.hop_length)
        return self._expanded(("audio", frames, rest > 0), _silence(length))

    @cached_property
    def _cuts_clips(self) -> bool:
        """Whether the processor drops what lies past its extractor's window."""
        window, rate = self._sound.n_samples, self._sound.sampling_rate
        whole, longer = (self.process([_silence(n)])["input_ids"] for n in (window, window + rate))
        return whole.shape == longer.shape

    def _counts_tiles(self) -> bool:
        """The processor's count is right only if it scales images to whole tiles."""
        images: Any = self._images
        return self._tiled and not (
            images.size["longest_edge"] % images.max_image_size["longest_edge"]
        )

    def load(self, kind: Kind, source: Video) -> LoadedMedia:
        if kind == "audio":
            return LoadedMedia(media.load_audio(cast(Media, source), self._sound.sampling_rate))
        if kind == "image":
            return LoadedMedia(self._fitted(media.load_image(cast(Media, source), self.limits)))
        frames = np.stack([self._fitted(each) for each in media.load_video(source, self.limits)])
        return LoadedMedia(frames, media.video_shape(source, self.limits).times)

    def _fitted(self, pixels: np.ndarray) -> np.ndarray:
        height, width = pixels.shape[:2]
        return media.resized(pixels, qwen_size(width, height)) if self._qwen else pixels

    def process(self, loaded: Sequence[LoadedMedia]) -> Inputs:
        """What the processor makes of these media, and of their slots as the only text."""
        text = "".join(self.slots[each.kind] for each in loaded)
        arguments: dict[str, Any] = {}
        if clips := [each.values for each in loaded if each.kind == "audio"]:
            arguments |= {
                "audio": self._as_if_alone(clips),
                "sampling_rate": self._sound.sampling_rate,
            }
        if images := [Image.fromarray(each.values) for each in loaded if each.kind == "image"]:
            arguments["images"] = [images]
        if videos := [self._video(each) for each in loaded if each.times]:
            arguments["videos"], arguments["video_metadata"] = map(list, zip(*videos, strict=True))
            arguments |= {"do_sample_frames": False, "input_data_format": "channels_last"}
        try:
            output = self.processor(
                text=[text], add_special_tokens=False, return_tensors="pt", **arguments
            )
        except ValueError as error:
            raise SampleError(f"the model's processor refuses its media: {error}") from error
        return {name: value for name, value in output.items() if isinstance(value, Tensor)}

    def _as_if_alone(self, clips: list[np.ndarray]) -> list[np.ndarray]:
        """Padding to the longest clip would complete a last frame that is otherwise dropped."""
        if len(clips) == 1 or not self._drops_partial_frames:
            return clips
        longest, hop = max(map(len, clips)), self._sound.hop_length
        return [each if len(each) == longest else each[: len(each) // hop * hop] for each in clips]

    @cached_property
    def _drops_partial_frames(self) -> bool:
        mask = self.process([_silence(50 * self._sound.hop_length + 1)])["feature_attention_mask"]
        return int(mask.sum()) == 50

    def _video(self, video: LoadedMedia) -> tuple[np.ndarray, Mapping[str, Any]]:
        frames, times = video
        span = times[-1] - times[0]
        rate = (len(times) - 1) / span if span else self.limits.video_fps
        if self._qwen and len(frames) % 2:
            frames, times = np.concatenate([frames, frames[-1:]]), (*times, times[-1])
        return frames, {
            "fps": _TICKS,
            "frames_indices": [round(time * _TICKS) for time in times],
            "total_num_frames": math.ceil(round(len(times) / rate * _TICKS, 3)),
        }
