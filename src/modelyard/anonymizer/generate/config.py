"""The anonymiser's `generator` section."""

from typing import Any

from modelyard.config.section import Section

ADDED_KEYS: dict[str, Any] = {}


class GenerateConfig(Section):
    """What applies to `generate` alone."""
