"""The anonymiser's `video` section."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from modelyard.config.section import Section

ADDED_KEYS: dict[str, Any] = {
    "video.start": 0.0,
    "video.end": None,
    "video.every": 1,
    "video.hold": 0.0,
}

_NUMBER = r"\d+(?:\.\d+)?"
_CLOCK = re.compile(r"(?:(\d+):(?=[0-5]?\d:))?(\d+):([0-5]\d(?:\.\d+)?)")
_UNITS = re.compile(rf"(?:({_NUMBER})h)?(?:({_NUMBER})m(?:in)?)?(?:({_NUMBER})(?:s|sec)?)?")


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = re.sub(r"(?<=[a-z]) | (?=[a-z])", "", value.strip().lower())
    text = text.replace(",", ".") if ":" in text else text  # as in subtitle files
    match = _CLOCK.fullmatch(text) or _UNITS.fullmatch(text)
    # 1h30 could mean minutes or seconds.
    if not text or not match or re.search(r"h[\d.]+$", text):
        raise ValueError(f"{value!r} is not a time. Write it as 90, 1:30, 0:01:30.5 or 1m30s.")
    hours, minutes, seconds = (float(each or 0) for each in match.groups())
    return 3600 * hours + 60 * minutes + seconds


Time = Annotated[float, Field(ge=0), BeforeValidator(_seconds, json_schema_input_type=float | str)]


class VideoConfig(Section):
    """Settings for video."""

    start: Time = 0.0
    """Where the output begins: seconds into the input, or a time such as 1:30 or 1m30s."""
    end: Time | None = None
    """Where the output ends, as a time in the input. By default at the input's end."""
    every: PositiveInt | Literal["auto"] = "auto"
    """Search every Nth frame, and at least one in `bridge` seconds. `auto` searches one in 0.5
    seconds, and more wherever the picture changes outside the covers. It searches every frame for
    faces."""
    sound: bool = True
    """Keep the sound, in which voices stay recognisable."""
    bridge: Annotated[float, Field(ge=0, le=60)] = 1.0
    """Seconds for which a person stays hidden before and after the frames they are found in."""
    hold: Annotated[float, Field(ge=0, le=60)] = 5.0
    """For how many seconds a cover stays if a person is lost inside the picture and then found
    there again, as behind a sign. `bridge: 0` turns this off too."""

    @model_validator(mode="after")
    def _ends_after_start(self) -> Self:
        if self.end is not None and self.end <= self.start:
            raise ValueError(f"end ({self.end:g} s) must be after start ({self.start:g} s)")
        return self

    @property
    def is_cut(self) -> bool:
        return self.start > 0 or self.end is not None
