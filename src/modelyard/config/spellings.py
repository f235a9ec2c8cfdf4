"""Second ways to write a setting. A config is held, and saved, in the first."""

from collections.abc import Mapping
from typing import Any

from pydantic import BeforeValidator

from modelyard.config.section import Section


def one_or_more(kind: Any) -> BeforeValidator:
    """For a tuple of `kind`: a value alone is a list of one, in the schema too."""
    return BeforeValidator(
        lambda value: value if isinstance(value, list | tuple) else [value],
        json_schema_input_type=kind | list[kind],
    )


def respell(section: Section, alias: str, meaning: Mapping[str, Any]) -> None:
    """Within a validator, turn the field `alias` into values for keys such as `lora.rank`.

    The field must have `exclude=True`, so that a saved config is the same however it was written.
    """
    for key, value in meaning.items():
        name, _, inner = key.partition(".")
        owner, last = (getattr(section, name), inner) if inner else (section, name)
        if owner is None or (last in owner.model_fields_set and getattr(owner, last) != value):
            raise ValueError(f"{alias} and {key} say different things. Keep one of them.")
        vars(section)[name] = owner.replace(**{inner: value}) if inner else value
        section.model_fields_set.add(name)
    vars(section)[alias] = None
    section.model_fields_set.discard(alias)
