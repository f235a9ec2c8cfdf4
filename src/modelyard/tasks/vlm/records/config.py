"""Where conversations are, how their fields are named, and what to do about bad ones."""

import math
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from modelyard.config.paths import Location
from modelyard.config.section import Section
from modelyard.config.spellings import one_or_more
from modelyard.data.config import GroupKeys

Column = Literal[
    "messages",
    "system",
    "tools",
    "images",
    "videos",
    "audios",
    "prompt",
    "query",
    "response",
    "history",
    "chosen",
    "rejected",
]
"""The columns that other trainers' configs name too."""
AnyColumn = Literal[Column, "context", "choices", "split", "label", "weight", "template_options"]
ChoiceAnswers = Literal["auto", "text", "from_0", "from_1"]
Tag = Literal["role", "content", "user", "assistant", "observation", "function", "system"]
Formatting = Literal["auto", "sharegpt", "alpaca", "openai", "qwen3_asr"]


class SetConfig(Section):
    """One set of records. A location alone is `path`."""

    shorthand: ClassVar[str] = "path"

    former_defaults: ClassVar = {"choice_answers": "auto"}

    path: Location
    """A JSON, JSONL, CSV or Parquet file, a folder or a zip of them, a glob, or a data set on the
    Hub. It may hold val and test splits too."""
    name: str | None = None
    """An entry of the dataset_info.json in the folder `path`. Keys given here override it."""
    formatting: Formatting = "auto"
    """The layout of a record. `auto` detects it from each record's fields. `qwen3_asr` is a clip
    and its transcript, with `prompt` as the system text."""
    columns: dict[AnyColumn, str | None] = Field(default_factory=dict)
    """The names of fields that differ from the usual ones. null leaves a field unread."""
    tags: dict[Tag, str | None] = Field(default_factory=dict)
    """The keys of a message's role and content, and the names of roles, where they differ."""
    choice_answers: ChoiceAnswers = "auto"
    """How an answer names one of several choices: as `text` that is learnt as it is, or by its
    position, `from_0` or `from_1`. `auto` takes the one way that fits the first 1,000 records."""
    rules: Literal["standard", "mindspeed"] = "standard"
    """`mindspeed` strips the space around messages, and in the openai format writes tool calls as
    XML text and merges a user's turn into a user's or tool's turn before it."""
    media_dir: Location | None = None
    """Where relative media paths start. By default the records' folder."""
    num_samples: PositiveInt | None = None
    """Draw this many records at random, repeating the set if it is shorter."""
    max_samples: PositiveInt | None = None
    """Keep only this many records, from the start."""
    probability: PositiveFloat | None = None
    """This set's share of the draws when sets are interleaved. By default all have the same."""


Sets = Annotated[tuple[SetConfig, ...], Field(min_length=1), one_or_more(SetConfig)]


class RecordsConfig(GroupKeys):
    """Conversations. A location alone stands for `train`."""

    shorthand: ClassVar[str] = "train"

    former_defaults: ClassVar = {"val_fraction": 0}

    train: Sets
    """A location, a set with options, or a list of them."""
    val: Sets | None = None
    """Validation records, in the same form, used instead of any found under `train`. Several sets
    are scored as one."""
    val_fraction: Annotated[float, Field(ge=0)] | Literal["auto"] = "auto"
    """The share of `train` to hold out when there is no validation data, or a number of records if
    it is 1 or more. Records that show the same image or video, or share a group, stay together.
    `auto` is a tenth, up to 500 records, but nothing if the data is streamed or has fewer than 20
    records."""
    mix: Literal["concat", "interleave_under", "interleave_over"] = "concat"
    """How the sets of `train` are combined. `concat` takes each whole. The others draw from them by
    `probability`, until one has run out (`interleave_under`) or all have (`interleave_over`)."""
    max_samples: PositiveInt | None = None
    """Keep only this many records, from the start of the mixed training sets."""
    streaming: bool = False
    """Read JSONL or Parquet training files without indexing or checking them first."""
    on_error: Literal["skip", "fail"] = "skip"
    """Whether a bad record is skipped and counted, or stops the run."""

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        given = [one.probability for one in self.train if one.probability]
        if any(one.probability for one in self.val or ()):
            raise ValueError("probability belongs to the sets of train; val is scored whole")
        if given and self.mix == "concat":
            raise ValueError("probability needs mix: interleave_under or interleave_over")
        if given and (
            len(given) < len(self.train) or not math.isclose(sum(given), 1, abs_tol=1e-3)
        ):
            raise ValueError("give every set of train a probability, and make them add up to 1")
        held = 0 if self.val_fraction == "auto" else self.val_fraction
        if held >= 1 and held % 1:
            raise ValueError("val_fraction is a share below 1, or a whole number of records")
        if held and self.streaming and not self.val:
            raise ValueError("a stream cannot be split by val_fraction; give val instead")
        if self.streaming and (self.group_column or self.group_pattern):
            raise ValueError("the groups of a stream cannot be checked; turn streaming off")
        return self


class MediaConfig(Section):
    """Limits on media, applied before the model's own processor sees them."""

    former_defaults: ClassVar = {"audio_sampling_rate": None, "audio_max_seconds": 1200.0}

    image_max_pixels: PositiveInt = 589_824
    """A larger image is scaled down to this area."""
    image_min_pixels: PositiveInt = 1024
    """A smaller image is scaled up to this area."""
    video_max_pixels: PositiveInt = 65_536
    """A larger frame is scaled down to this area."""
    video_min_pixels: PositiveInt = 256
    """A smaller frame is scaled up to this area."""
    video_fps: PositiveFloat = 2.0
    """Frames taken for each second of video. A list of frames is read as having this rate."""
    video_max_frames: PositiveInt = 128
    """The most frames taken from one video. They are spread from its first to its last."""
    audio_sampling_rate: PositiveInt | None = None
    """Clips are resampled to the rate of the model's feature extractor. If this names another
    rate, the run stops."""
    audio_max_seconds: PositiveFloat = 1200.0
    """The longest clip. A record with a longer one cannot be used, nor can one whose clip the
    model's extractor would cut."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        for kind in ("image", "video"):
            if getattr(self, f"{kind}_min_pixels") > getattr(self, f"{kind}_max_pixels"):
                raise ValueError(f"{kind}_min_pixels is above {kind}_max_pixels")
        return self
