"""The `optimizer`, `schedule` and `train.ema` sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from modelyard.config.interval import Interval
from modelyard.config.section import Section

Share = Annotated[float, Field(ge=0, lt=1)]

# The optional keys that each optimiser takes.
OPTIONS = {
    "adamw": ("betas", "eps"),
    "adam": ("betas", "eps"),
    "sgd": ("momentum", "nesterov"),
    "rmsprop": ("momentum", "eps"),
    "adagrad": ("eps",),
    "lamb": ("betas", "eps"),
    "lars": ("momentum", "nesterov", "eps"),
    "lion": ("betas",),
}
_USUAL_LR = {"sgd": 0.1, "lars": 1.0, "adagrad": 0.01, "lion": 1e-4}


class OptimizerConfig(Section):
    """How gradients become changes of the weights."""

    shorthand = "type"

    type: Literal["adamw", "adam", "sgd", "rmsprop", "adagrad", "lamb", "lars", "lion"] = "adamw"
    """The update rule, as torch or timm implements it."""
    lr: PositiveFloat | Literal["auto"] = "auto"
    """The peak learning rate. `auto` is the rule's usual one, lowered for a pretrained model."""
    weight_decay: NonNegativeFloat | Literal["auto"] = "auto"
    """Applies to matrices and kernels, not to biases and norms. `auto` is 0.05 for adamw, lamb
    and lion, and 1e-4 for the rest."""
    momentum: Share | None = None
    """For sgd, rmsprop and lars; 0.9 if left out."""
    nesterov: bool | None = None
    """Nesterov momentum, for sgd and lars."""
    betas: tuple[Share, Share] | None = None
    """Decay of the moment estimates, for adamw, adam, lamb and lion."""
    eps: PositiveFloat | None = None
    """Added to the update's denominator."""
    clip_norm: PositiveFloat | None = None
    """Scale the gradients down so that their joint norm is at most this."""
    lr_scale: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    """Factors on the rate by parameter pattern, such as `{"head.*": 10}`. The first match wins."""

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        for key in ("momentum", "nesterov", "betas", "eps"):
            if getattr(self, key) is not None and key not in OPTIONS[self.type]:
                raise ValueError(f"{self.type} has no {key}; remove it or choose another type")
        if self.nesterov and self.momentum == 0:
            raise ValueError("nesterov needs a momentum above 0")
        return self

    def resolve(self, lr_factor: float = 1) -> Self:
        """Replace each `auto`; the rate becomes the usual one times `lr_factor`."""
        lr = float(f"{_USUAL_LR.get(self.type, 1e-3) * lr_factor:.3g}")
        decay = 0.05 if self.type in ("adamw", "lamb", "lion") else 1e-4
        return self.replace(
            lr=lr if self.lr == "auto" else self.lr,
            weight_decay=decay if self.weight_decay == "auto" else self.weight_decay,
        )


class ScheduleConfig(Section):
    """How the learning rate changes over the run."""

    shorthand = "type"

    type: Literal["cosine", "linear", "polynomial", "exponential", "step", "constant"] = "cosine"
    """The shape after the warm-up."""
    warmup: Share | Interval = 0.1
    """A linear rise from zero: a share of the run below 1, or an interval such as `5 epochs`."""
    floor: Share = 0
    """The lowest rate after the warm-up, as a share of the peak."""
    power: PositiveFloat | None = None
    """For polynomial; 2 if left out."""
    gamma: Annotated[float, Field(gt=0, le=1)] | None = None
    """For step, the factor at each milestone; for exponential, the factor over the whole run.
    0.1 if left out."""
    milestones: tuple[Share | Interval, ...] = ()
    """For step: where the rate drops, as shares of the run or as intervals from its start."""

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        users = {"power": ["polynomial"], "gamma": ["step", "exponential"], "milestones": ["step"]}
        for key, types in users.items():
            if getattr(self, key) and self.type not in types:
                raise ValueError(f"{key} belongs to the type {' or '.join(types)}")
        if self.type == "step" and not self.milestones:
            raise ValueError("the type step needs milestones, such as [0.5, 0.75]")
        if self.type == "constant" and self.floor:
            raise ValueError("a constant rate has no floor")
        return self


class EmaConfig(Section):
    """An exponential moving average of the weights, which is then evaluated and exported."""

    shorthand = "decay"

    decay: Share = 0.999
    """The share of the average that each step keeps."""
    warmup: bool = True
    """Cap the decay at (1 + n) / (10 + n) after n steps, so that early weights fade quickly."""
