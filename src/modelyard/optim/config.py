"""The `optimizer`, `schedule` and `train.ema` sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from modelyard.config.interval import Interval
from modelyard.config.section import Section

Share = Annotated[float, Field(ge=0, lt=1)]
Factor = Annotated[float, Field(gt=0, le=1)]

RuleName = Literal[
    "adamw",
    "adam",
    "sgd",
    "rmsprop",
    "adagrad",
    "lamb",
    "lars",
    "lion",
    "muon",
    "adamw_8bit",
    "galore",
    "apollo",
    "keras_sgd",
    "keras_rmsprop",
    "keras_adam",
    "keras_adagrad",
    "keras_adafactor",
    "keras_lamb",
    "keras_lars",
]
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
    "muon": ("momentum", "nesterov", "betas", "eps", "no_adaptation"),
    "adamw_8bit": ("betas", "eps"),
    "galore": ("betas", "eps", "no_adaptation"),
    "apollo": ("betas", "eps", "no_adaptation"),
    "keras_sgd": ("momentum", "nesterov"),
    "keras_rmsprop": ("momentum", "eps"),
    "keras_adam": ("betas", "eps"),
    "keras_adagrad": ("eps",),
    "keras_adafactor": ("eps",),
    "keras_lamb": ("betas", "eps", "no_adaptation"),
    "keras_lars": ("momentum", "nesterov", "no_adaptation"),
}
# What `options` may hold, with the defaults.
RARE_OPTIONS: dict[str, dict[str, bool | float]] = {
    "galore": {"rank": 128, "interval": 200, "scale": 1.0},
    "apollo": {"rank": 128, "interval": 200, "scale": 1.0, "svd": False, "per_tensor": False},
    "keras_sgd": {"lr_decay": 0.0},
    "keras_rmsprop": {"rho": 0.9, "centered": False},
    "keras_adam": {"amsgrad": False},
    "keras_adagrad": {"initial_accumulator": 0.1, "legacy": False},
    "keras_adafactor": {"beta2_power": 0.8, "min_scale": 1e-3, "clip_threshold": 1.0},
    "keras_lars": {"trust": 1e-3, "classic_momentum": True},
}
MATRIX_RULES = ("muon", "galore", "apollo")
"""These leave all but the hidden matrices to AdamW."""
_DECOUPLED = ("adamw", "adamw_8bit", "lamb", "lion", *MATRIX_RULES)
_USUAL_LR = {"sgd": 0.1, "lars": 1.0, "adagrad": 0.01, "lion": 1e-4}


class OptimizerConfig(Section):
    """How gradients become changes of the weights."""

    shorthand = "type"

    type: RuleName = "adamw"
    """The update rule: torch's, timm's or bitsandbytes', GaLore, APOLLO, or with `keras_` that of
    Keras and the TensorFlow Model Garden."""
    lr: PositiveFloat | Literal["auto"] = "auto"
    """The peak learning rate. `auto` is the rule's usual one, lowered for a pretrained model."""
    weight_decay: NonNegativeFloat | Literal["auto"] = "auto"
    """`auto` is 0.05 for adamw, lamb, lion, muon, galore and apollo, 0 for Keras' rules, and 1e-4
    for the rest."""
    no_decay: tuple[str, ...] = ("biases", "norms")
    """Parameters without weight decay: patterns, or `biases`, `norms` and `kernels`."""
    no_adaptation: tuple[str, ...] | None = None
    """Parameters that do not get the rule's special treatment, named as in `no_decay`. keras_lamb
    and keras_lars apply no trust ratio to them; by default they are those of `no_decay`. muon,
    galore and apollo leave them to AdamW; by default they are those with embed or head in the
    name."""
    momentum: Share | None = None
    """For the sgd, rmsprop and lars rules, 0.9 if left out; for muon, 0.95."""
    nesterov: bool | None = None
    """Nesterov momentum, for the sgd and lars rules, and muon."""
    betas: tuple[Share, Share] | None = None
    """Decay of the moment estimates, for the adam and lamb rules, lion, muon, galore and apollo."""
    eps: PositiveFloat | None = None
    """Added to the update's denominator."""
    options: dict[str, bool | NonNegativeFloat] = Field(default_factory=dict)
    """The rarer settings of galore, apollo and Keras' rules, such as `{amsgrad: true}`."""
    clip_value: PositiveFloat | None = None
    """Limit each element of the gradients to this size. It is applied before the other two kinds of
    clipping."""
    clip_tensor_norm: PositiveFloat | None = None
    """Scale each parameter's gradient down so that its own norm is at most this. It is applied
    before `clip_norm`."""
    clip_norm: PositiveFloat | None = None
    """Scale the gradients down so that their joint norm is at most this."""
    lookahead: bool = False
    """Lookahead: after every 6 updates, move the weights halfway back to where those began."""
    lr_scale: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    """Learning-rate multipliers by parameter pattern, as in `{"head.*": 10}`. First match wins."""

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        for key in ("momentum", "nesterov", "betas", "eps", "no_adaptation"):
            if getattr(self, key) is not None and key not in OPTIONS[self.type]:
                raise ValueError(f"{self.type} has no {key}; remove it or choose another type")
        if self.nesterov and self.momentum == 0:
            raise ValueError("nesterov needs a momentum above 0")
        known = RARE_OPTIONS.get(self.type, {})
        for key, value in self.options.items():
            if key not in known:
                raise ValueError(f"{self.type} has no option {key}; it has {[*known] or 'none'}")
            if isinstance(value, bool) != isinstance(known[key], bool):
                raise ValueError(f"options.{key} takes a value such as {str(known[key]).lower()}")
            if type(known[key]) is int and (value < 1 or value % 1):
                raise ValueError(f"options.{key} takes a whole number above 0")
        if self.options.get("rho", 0) >= 1 or self.options.get("clip_threshold") == 0:
            raise ValueError("options.rho must be below 1, and options.clip_threshold above 0")
        return self

    def resolve(self, lr_factor: float = 1) -> Self:
        """Replace each `auto`; the rate becomes the usual one times `lr_factor`."""
        lr = float(f"{_USUAL_LR.get(self.type.removeprefix('keras_'), 1e-3) * lr_factor:.3g}")
        decay = 0.05 if self.type in _DECOUPLED else 1e-4
        if self.type.startswith("keras_"):
            decay = 0
        return self.replace(
            lr=lr if self.lr == "auto" else self.lr,
            weight_decay=decay if self.weight_decay == "auto" else self.weight_decay,
        )


_FALLING = ("cosine", "linear", "polynomial", "exponential", "power")
# The types that use each optional key of a schedule.
_USERS = {
    "start": _FALLING,
    "end": _FALLING,
    "power": ("polynomial", "power"),
    "gamma": ("step", "exponential"),
    "milestones": ("step", "cosine"),
    "values": ("step", "cosine"),
    "staircase": ("exponential",),
    "cycle": ("polynomial",),
    "cooldown": ("power",),
    "ceiling": ("power",),
}


class ScheduleConfig(Section):
    """How the learning rate changes over the run. Rates are fractions of `optimizer.lr`."""

    shorthand = "type"

    type: Literal["cosine", "linear", "polynomial", "exponential", "power", "step", "constant"] = (
        "cosine"
    )
    """The shape after the warm-up."""
    warmup: Share | Interval = 0.1
    """The length of the warm-up: a fraction of the run, or an interval such as `5 epochs`."""
    warmup_from: NonNegativeFloat = 0
    """The rate at which the warm-up starts."""
    warmup_to: Literal["peak", "curve"] = "peak"
    """Whether the warm-up ends at the peak rate, or at the decayed rate for that step."""
    warmup_power: PositiveFloat | None = None
    """Rise as (max(step, 1) / warmup) to this power, instead of in a straight line."""
    start: Share | Interval | None = None
    """Where the decay starts, as a fraction of the run or an interval; by default the end of
    the warm-up."""
    end: Factor | Interval | None = None
    """Where the decay reaches the floor; by default the end of the run. For exponential, where it
    reaches `gamma`, after which it keeps falling."""
    floor: Annotated[float, Field(ge=0, le=1)] = 0
    """The lowest rate after the warm-up."""
    power: PositiveFloat | None = None
    """The exponent. For polynomial it is 2 if left out. For power, where the rate is 1 / steps **
    this, it is 0.5."""
    gamma: Factor | None = None
    """For step, the factor at each milestone; for exponential, the factor from `start` to `end`.
    0.1 if left out."""
    milestones: tuple[Share | Interval, ...] = ()
    """For step: where the rate drops, as fractions of the run or as intervals from its start."""
    values: tuple[NonNegativeFloat, ...] = ()
    """The rate at the start and at each milestone. step jumps to each; cosine interpolates."""
    staircase: bool = False
    """For exponential: drop only after each whole span from `start` to `end`."""
    cycle: bool = False
    """For polynomial: each time that `end` is passed, move it on by the span from `start`."""
    cooldown: Factor | None = None
    """For power: also decay linearly to zero over this last fraction of the steps to `end`."""
    ceiling: PositiveFloat | None = None
    """For power: the highest rate, which also holds until `start`."""

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        for key, types in _USERS.items():
            value = getattr(self, key)
            if value is not None and value is not False and value != () and self.type not in types:
                raise ValueError(f"{key} belongs to the type {' or '.join(types)}")
        if self.type == "step" and not self.milestones:
            raise ValueError("the type step needs milestones, such as [0.5, 0.75]")
        if self.type == "constant" and self.floor:
            raise ValueError("a constant rate has no floor")
        if self.type == "power" and self.end and not self.cooldown:
            raise ValueError("the type power has no end without a cooldown")
        if self.type == "cosine" and self.milestones and not self.values:
            raise ValueError("milestones belong to the type step, or to cosine with values")
        if self.values and (len(self.values) != len(self.milestones) + 1 or not self.milestones):
            raise ValueError("give milestones, and one value more than there are milestones")
        if self.values and (self.gamma or self.floor or self.end):
            raise ValueError("values leave nothing for gamma, floor or end to set")
        return self


class EmaConfig(Section):
    """An exponential moving average of the weights, which is then evaluated and exported."""

    shorthand = "decay"

    decay: Share = 0.999
    """The fraction of the average that each step keeps."""
    warmup: bool = True
    """Cap the decay at (1 + n) / (10 + n) after n steps, so that early weights fade quickly."""
    ramp: PositiveFloat | None = None
    """Use StyleGAN's warm-up instead: the half-life is at most this fraction of the steps so
    far."""
    start: NonNegativeInt = 0
    """The step at which averaging and its warm-up begin. Before it, the average equals the
    weights."""
    modules: tuple[str, ...] = ()
    """Patterns of the modules to average, if not the whole model."""
    buffers: Literal["average", "copy"] = "average"
    """What happens to BatchNorm's statistics and other buffers."""

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        if self.ramp and not self.warmup:
            raise ValueError("ramp is a kind of warm-up; remove it or `warmup: false`")
        return self
