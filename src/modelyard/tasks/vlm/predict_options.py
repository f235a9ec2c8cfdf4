"""The options of a vlm's predictor: its prompt, and how it chooses tokens."""

from collections.abc import Mapping
from typing import Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from modelyard.errors import InputError
from modelyard.tasks.vlm.runners.generation import Decoding


class PredictOptions(BaseModel):
    """What `load` and `predict` take."""

    model_config = ConfigDict(allow_inf_nan=False)

    prompt: str | None = None
    max_new_tokens: PositiveInt | None = None
    temperature: NonNegativeFloat | None = None
    top_p: float = Field(1, ge=0, le=1)
    top_k: PositiveInt | None = None
    repetition_penalty: PositiveFloat = 1
    seed: NonNegativeInt = 0

    @classmethod
    def check(cls, options: Mapping[str, Any]) -> "PredictOptions":
        if isinstance(seeds := options.get("seed"), tuple) and len(seeds) == 1:
            options = {**options, "seed": seeds[0]}  # The flag is repeatable, for other tasks.
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(
                f"{first['loc'][0]}: {first['msg']}, not {first['input']!r}."
            ) from None

    def decoding(self, usual_length: int) -> Decoding:
        """Greedy, unless an option asks for sampling."""
        narrowed = self.top_p < 1 or self.top_k is not None
        return Decoding(
            self.max_new_tokens or usual_length,
            float(narrowed) if self.temperature is None else self.temperature,
            **self.model_dump(include={"top_p", "top_k", "repetition_penalty", "seed"}),
        )
