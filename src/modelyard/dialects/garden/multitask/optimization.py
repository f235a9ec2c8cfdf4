"""`trainer.optimizer_config` of Model Garden's experiments."""

import re
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from modelyard.dialects.garden.shared import TUNING
from modelyard.dialects.keys import Amount, Keys, Positive, given
from modelyard.optim.config import Factor, Share

_RULES = (
    *("sgd", "rmsprop", "adam", "adamw", "adagrad", "lamb", "lars", "adafactor_keras"),
    *("sgd_experimental", "adam_experimental", "adamw_experimental", "slide", "adafactor"),
)
_SHAPES = (
    *("constant", "stepwise", "exponential", "polynomial", "cosine", "power", "power_linear"),
    *("power_with_offset", "step_cosine_with_offset"),
)
_LABEL = "it is only a label"
# Keras' names for each kind of weight, on which a file's regular expressions are tried.
_KERAS_NAMES = {
    "kernels": ("conv2d_7/kernel:0", "dense_2/kernel:0"),
    "biases": ("conv2d_7/bias:0", "dense_2/bias:0"),
    "norms": ("batch_normalization_7/gamma:0", "sync_batch_normalization_7/beta:0"),
}
_ABSENT = "LayerNorm layer_normalization embeddings"


def read_optimization(keys: Keys) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any] | None]:
    """The optimiser, the schedule and the average."""
    for name in ("optimizer", "learning_rate"):
        keys.need(f"{name}.type", str, "")
    lr, schedule = _schedule(keys / "learning_rate")
    schedule |= _warmup(keys / "warmup", lr)
    return _optimizer(keys / "optimizer") | {"lr": lr}, schedule, _average(keys / "ema")


def _optimizer(choice: Keys) -> dict[str, Any]:
    if (name := choice.one_of(_RULES)) is None:
        return {}
    if name in ("slide", "adafactor"):
        choice.refuse("type", f"Garden declares {name} but has none. Try adafactor_keras.")
        choice.ignored("refused", name)
        return {}
    keys, rule = choice / name, name.removesuffix("_experimental").removesuffix("_keras")
    keys.ignored(_LABEL, "name")
    if name.endswith("_experimental"):
        keys.ignored(TUNING, "jit_compile")
    limits = [keys.get("global_clipnorm", Positive, 1 if name == "adamw_experimental" else None)]
    if name == "adamw":
        limits.append(keys.get("gradient_clip_norm", Amount, 1))
    return given(
        type=f"keras_{'adam' if rule == 'adamw' else rule}",
        clip_value=keys.get("clipvalue", Positive),
        clip_tensor_norm=keys.get("clipnorm", Positive),
        clip_norm=min(filter(None, limits), default=None),
        **_settings(keys, name, rule),
        **_decay(keys, name),
    )


def _settings(keys: Keys, name: str, rule: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    section: dict[str, Any] = {"options": options}
    if rule in ("sgd", "rmsprop", "lars"):
        section["momentum"] = keys.get("momentum", Share, 0.9 if rule == "lars" else 0)
    if rule in ("sgd", "lars"):
        section["nesterov"] = keys.get("nesterov", bool, False) and section["momentum"] > 0
    if rule in ("rmsprop", "adam", "adamw", "adagrad", "lamb"):
        section["eps"] = keys.get("epsilon", Positive, 1e-6 if rule == "lamb" else 1e-7)
    if rule in ("adam", "adamw", "lamb"):
        section["betas"] = [keys.get("beta_1", Share, 0.9), keys.get("beta_2", Share, 0.999)]
    if name == "sgd":
        options["lr_decay"] = keys.get("decay", Amount, 0)
    elif rule == "rmsprop":
        options["rho"] = keys.get("rho", Share, 0.9)
        options["centered"] = keys.get("centered", bool, False)
    elif rule in ("adam", "adamw"):
        options["amsgrad"] = keys.get("amsgrad", bool, False)
    elif rule == "adagrad":
        options["initial_accumulator"] = keys.get("initial_accumulator_value", Amount, 0.1)
        options["legacy"] = True
    elif rule == "lars":
        options["trust"] = keys.get("eeta", Positive, 0.001)
        options["classic_momentum"] = keys.get("classic_momentum", bool, True)
    elif rule == "adafactor":
        keys.ignored("the schedule sets the rate", "learning_rate")
        keys.ignored("the rate is at most 1/sqrt(step) either way, as in Keras", "relative_step")
        section["eps"] = keys.get("epsilon_1", Positive, 1e-30)
        options["beta2_power"] = _falling(keys, "beta_2_decay", -0.8)
        options["min_scale"] = keys.get("epsilon_2", Amount, 0.001)
        options["clip_threshold"] = keys.get("clip_threshold", Positive, 1)
    return section


def _decay(keys: Keys, name: str) -> dict[str, Any]:
    if name == "adamw_experimental":
        return {"weight_decay": keys.get("weight_decay", Amount, 0), "no_decay": []}
    if name not in ("adamw", "lamb", "lars"):
        return {"weight_decay": 0}
    spared = _kinds(keys, "exclude_from_weight_decay") or []
    section = {"weight_decay": keys.get("weight_decay_rate", Amount, 0), "no_decay": spared}
    if name == "adamw":
        included = _kinds(keys, "include_in_weight_decay") or []
        return section | {"no_decay": [kind for kind in spared if kind not in included]}
    return section | {"no_adaptation": _kinds(keys, "exclude_from_layer_adaptation") or None}


def _kinds(keys: Keys, name: str) -> list[str] | None:
    """The kinds of weight that a list of regular expressions picks in a Keras model."""
    if (patterns := keys.get(name, list[re.Pattern[str]])) is None:
        return None
    hits = {
        kind: [any(pattern.search(each) for pattern in patterns) for each in names]
        for kind, names in _KERAS_NAMES.items()
    }
    known = [_ABSENT, *(each for names in _KERAS_NAMES.values() for each in names)]
    if any(any(found) != all(found) for found in hits.values()) or not all(
        any(map(pattern.search, known)) for pattern in patterns
    ):
        keys.refuse(
            name,
            "layers have other names here, so only all kernels, biases or norms can be picked. "
            "Use optimizer.no_decay and optimizer.no_adaptation, which take patterns.",
        )
    return [kind for kind, found in hits.items() if all(found)]


def _falling(keys: Keys, name: str, default: float) -> float:
    """The size of an exponent that must be negative."""
    exponent: float = keys.get(name, float, default)
    if not exponent < 0:
        keys.error(name, f"expected a number below 0, got {exponent}.")
    return -exponent


def _schedule(choice: Keys) -> tuple[float, dict[str, Any]]:
    if (name := choice.one_of(_SHAPES)) is None:
        return 1, {}
    keys = choice / name
    keys.ignored(_LABEL, "name")
    if name == "constant":
        return keys.get("learning_rate", Positive, 0.1), {"type": "constant"}
    start = 0 if name == "power" else keys.get("offset", NonNegativeInt, 0)
    if name in ("stepwise", "step_cosine_with_offset"):
        return _through_values(keys, name, start)
    lr = keys.need("initial_learning_rate", Positive, 1)
    if name.startswith("power"):
        return lr, _power(keys, name, lr, start)
    steps = keys.need("decay_steps", PositiveInt, 1)
    section: dict[str, Any] = {"type": name, "start": start, "end": f"{start + steps} steps"}
    if name == "exponential":
        section["gamma"] = keys.need("decay_rate", Factor, 1)
        section["staircase"] = keys.get("staircase", bool, False)
    elif name == "cosine":
        section["floor"] = keys.get("alpha", Amount, 0)
    else:
        section["floor"] = keys.get("end_learning_rate", Amount, 1e-4) / lr
        section["power"] = keys.get("power", Positive, 1)
        section["cycle"] = keys.get("cycle", bool, False)
    if section.get("floor", 0) > 1:
        key = "alpha" if name == "cosine" else "end_learning_rate"
        keys.refuse(key, f"the rate would rise, to {section['floor'] * lr:g}. Set this lower.")
    return lr, section


def _power(keys: Keys, name: str, lr: float, start: int) -> dict[str, Any]:
    section = {"type": "power", "start": start, "power": _falling(keys, "power", -0.5)}
    if name == "power_with_offset":
        section["ceiling"] = keys.get("pre_offset_learning_rate", Positive, 1e6) / lr
    elif name == "power_linear":
        steps = keys.need("total_decay_steps", PositiveInt, 1)
        if share := keys.get("linear_decay_fraction", Share | Factor, 0.1):
            section |= {"end": f"{start + steps} steps", "cooldown": share}
    return section


def _through_values(keys: Keys, name: str, start: int) -> tuple[float, dict[str, Any]]:
    boundaries = keys.need("boundaries", list[NonNegativeInt], [])
    values = keys.need("values", list[Amount], [])
    section: dict[str, Any]
    if name == "stepwise":
        # Garden's rate drops one step after a boundary.
        section = {"type": "step", "milestones": [start + each + 1 for each in boundaries]}
    else:
        if boundaries[:1] != [0]:
            keys.error("boundaries", "the first boundary must be 0.")
        milestones = [start + each for each in boundaries[1:]]
        section = {"type": "cosine", "start": start, "milestones": milestones}
    wanted = len(section["milestones"]) + 1
    if wanted == 1 or boundaries != sorted(boundaries):
        keys.error("boundaries", "expected steps in rising order, with at least one after 0.")
    elif len(values) != wanted or not any(values):
        keys.error("values", f"expected {wanted} rates, not all of them 0.")
    lr = max(values, default=1) or 1
    return lr, section | {"values": [value / lr for value in values]}


def _warmup(choice: Keys, lr: float) -> dict[str, Any]:
    if (name := choice.one_of(("linear", "polynomial"))) is None:
        return {"warmup": 0}
    keys = choice / name
    keys.ignored(_LABEL, "name")
    section = {"warmup": keys.need("warmup_steps", NonNegativeInt, 0), "warmup_to": "curve"}
    if name == "linear":
        return section | {"warmup_from": keys.get("warmup_learning_rate", Amount, 0) / lr}
    return section | {"warmup_power": keys.get("power", Positive, 1)}


def _average(keys: Keys) -> dict[str, Any] | None:
    keys.ignored(_LABEL, "name")
    section = {
        "decay": keys.get("average_decay", Share, 0.99),
        "start": keys.get("start_step", NonNegativeInt, 0),
        "warmup": keys.get("dynamic_decay", bool, True),
        "buffers": "copy" if keys.get("trainable_weights_only", bool, True) else "average",
    }
    if keys.peek() is None:
        return None
    keys.file.note("the moving average is what is evaluated and exported.")
    return section
