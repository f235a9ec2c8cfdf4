"""One named optimiser with its loss scaling and clipping, and its state by parameter name."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import timm.optim
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from modelyard.config.patterns import select
from modelyard.optim.config import OPTIONS, OptimizerConfig

_RULES: dict[str, type[torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
    "rmsprop": torch.optim.RMSprop,
    "adagrad": torch.optim.Adagrad,
    "lamb": timm.optim.Lamb,
    "lars": timm.optim.Lars,
    "lion": timm.optim.Lion,
}


class Optimizer:
    def __init__(
        self, config: OptimizerConfig, parameters: Mapping[str, nn.Parameter], scale_loss: bool
    ) -> None:
        self.config = config = config.resolve()
        self.parameters = dict(parameters)
        device = next(iter(parameters.values())).device
        options: dict[str, Any] = config.model_dump(
            include=set(OPTIONS[config.type]), exclude_none=True
        )
        if "momentum" in OPTIONS[config.type]:
            options.setdefault("momentum", 0.9)
        # Fused SGD is left out: it fails when some parameters get their first gradient late.
        if config.type in ("adamw", "adam"):
            options["fused"] = True
        self.rule = _RULES[config.type](self._groups(), lr=config.lr, **options)  # type: ignore[call-arg]
        self.scaler = torch.amp.GradScaler(device.type, enabled=scale_loss)

    def _groups(self) -> list[dict[str, Any]]:
        scales: dict[str, float] = {}
        for pattern, scale in self.config.lr_scale.items():
            for name in select(self.parameters, pattern, "optimizer.lr_scale"):
                scales.setdefault(name, scale)
        groups = defaultdict(list)
        for name, parameter in self.parameters.items():
            decay = self.config.weight_decay if parameter.ndim > 1 else 0.0
            groups[scales.get(name, 1.0), decay].append(parameter)
        return [
            {"params": parameters, "lr_scale": scale, "weight_decay": decay}
            for (scale, decay), parameters in groups.items()
        ]

    def step(self, lr_share: float, measure: bool = False) -> Tensor | None:
        """Apply the gradients. Returns their norm, if it was clipped or `measure` is set."""
        for group in self.rule.param_groups:
            group["lr"] = float(self.config.lr) * lr_share * group["lr_scale"]
        self.scaler.unscale_(self.rule)
        norm = None
        if measure or self.config.clip_norm:
            parameters = [p for p in self.parameters.values() if p.grad is not None]
            norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
            norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
            if self.config.clip_norm:
                nn.utils.clip_grads_with_norm_(parameters, self.config.clip_norm, norm)
        self.scaler.step(self.rule)
        self.scaler.update()
        return norm

    def tensors(self) -> dict[str, Tensor]:
        """The state, as `parameter.slot`. A parameter that never had a gradient has none."""
        return {
            f"{name}.{slot}": value
            for name, parameter in self.parameters.items()
            for slot, value in self.rule.state.get(parameter, {}).items()
            if value is not None
        }

    def counters(self) -> dict[str, Any]:
        """The rest of the state, as JSON."""
        steps = [float(group.get("step", 0)) for group in self.rule.param_groups]
        return {"scaler": self.scaler.state_dict(), "group_steps": steps}

    def restore(self, saved: Mapping[str, Tensor], counters: Mapping[str, Any]) -> None:
        """Take the counters, and make room in `tensors()` for state shaped like `saved`."""
        for key, shaped in saved.items():
            name, slot = key.rsplit(".", 1)
            parameter = self.parameters[name]
            if slot == "step":
                device = parameter.device if self.rule.defaults.get("fused") else "cpu"
                room = torch.empty_like(shaped, device=device)
            else:
                # Same shards and strides as the parameter: fused kernels assume both.
                room = torch.empty_like(parameter)
            self.rule.state[parameter][slot] = room
        for name, parameter in self.parameters.items():
            state = self.rule.state.get(parameter, {})
            for slot in [slot for slot in state if f"{name}.{slot}" not in saved]:
                del state[slot]
        if self.config.type == "lamb":  # the one rule that counts steps by group
            for group, step in zip(self.rule.param_groups, counters["group_steps"], strict=True):
                group["step"] = torch.tensor(step)
        if counters["scaler"]:
            self.scaler.load_state_dict(counters["scaler"])

    def state_bytes(self) -> int:
        """An upper bound on the state's size once every parameter has had a gradient."""
        slots = 1 if self.config.type in ("sgd", "adagrad", "lars", "lion") else 2
        return slots * sum(p.numel() * p.element_size() for p in self.parameters.values())
