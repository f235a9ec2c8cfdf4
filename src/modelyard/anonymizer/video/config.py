"""The anonymiser's `video` section."""

from typing import Annotated, Any

from pydantic import Field

from modelyard.config.section import Section

ADDED_KEYS: dict[str, Any] = {}


class VideoConfig(Section):
    """What applies to video alone."""

    sound: bool = True
    """Keep the sound, in which voices stay recognisable."""
    bridge: Annotated[float, Field(ge=0, le=60)] = 1.0
    """Seconds for which a person stays hidden before and after the frames they are found in."""
