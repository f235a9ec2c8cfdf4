"""Builds the update rule that a config names."""

from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from modelyard.errors import InputError
from modelyard.optim import keras, low_rank
from modelyard.optim.bitsandbytes import import_bitsandbytes
from modelyard.optim.config import OPTIONS, RARE_OPTIONS, OptimizerConfig


class Muon(torch.optim.Optimizer):
    """torch's Muon for the adapted groups and AdamW for the others, at one rate."""

    def __init__(self, groups: list[dict[str, Any]], lr: float, **settings: Any) -> None:
        adam = {key: settings.pop(key) for key in ("betas", "eps") if key in settings}
        self.parts: list[torch.optim.Optimizer] = []
        if matrices := [group for group in groups if group["adapt"]]:
            muon = torch.optim.Muon(matrices, lr, adjust_lr_fn="match_rms_adamw", **settings)
            self.parts.append(muon)
        if others := [group for group in groups if not group["adapt"]]:
            self.parts.append(torch.optim.AdamW(others, lr, **adam))
        # The parts share these group objects, so they see each change of the learning rate.
        super().__init__(groups, {})
        for part in self.parts:
            part.state = self.state

    def step(self) -> None:  # type: ignore[override]
        for part in self.parts:
            part.step()


def _adamw_8bit(groups: list[dict[str, Any]], **settings: Any) -> Any:
    for parameter in (parameter for group in groups for parameter in group["params"]):
        if isinstance(parameter, DTensor):
            raise InputError("adamw_8bit cannot update shards. Use adamw, or runtime.parallel=ddp.")
        # bitsandbytes does this too, but only after it has laid out its state channels-last.
        parameter.data = parameter.data.contiguous()
    purpose = "optimizer.type adamw_8bit (adamw is the same rule in 32 bits)"
    return import_bitsandbytes(purpose).optim.AdamW8bit(groups, **settings)


def _of_timm(name: str, groups: list[dict[str, Any]], **settings: Any) -> Any:
    import timm.optim  # takes seconds, so it is imported only when needed

    return getattr(timm.optim, name)(groups, **settings)


_RULES: dict[str, Any] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
    "rmsprop": torch.optim.RMSprop,
    "adagrad": torch.optim.Adagrad,
    "lamb": partial(_of_timm, "Lamb"),
    "lars": partial(_of_timm, "Lars"),
    "lion": partial(_of_timm, "Lion"),
    "muon": Muon,
    "adamw_8bit": _adamw_8bit,
    "galore": low_rank.GaLore,
    "apollo": low_rank.Apollo,
    "keras_sgd": keras.Sgd,
    "keras_rmsprop": keras.RmsProp,
    "keras_adam": keras.Adam,
    "keras_adagrad": keras.Adagrad,
    "keras_adafactor": keras.Adafactor,
    "keras_lamb": keras.Lamb,
    "keras_lars": keras.Lars,
}


def build(config: OptimizerConfig, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    keys = set(OPTIONS[config.type]) - {"no_adaptation"}
    settings = config.model_dump(include=keys, exclude_none=True)
    settings |= RARE_OPTIONS.get(config.type, {}) | config.options
    if "momentum" in keys:
        settings.setdefault("momentum", 0.95 if config.type == "muon" else 0.9)
    # Fused SGD is left out: it fails when some parameters get their first gradient late.
    if config.type in ("adamw", "adam"):
        settings["fused"] = True
    rule: torch.optim.Optimizer = _RULES[config.type](groups, lr=config.lr, **settings)
    return rule
