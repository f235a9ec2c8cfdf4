"""One named optimiser with its loss scaling and clipping, and its state by parameter name."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from modelyard.optim import groups, keras, rules
from modelyard.optim.config import OptimizerConfig
from modelyard.optim.tensors import by_mesh, norm, whole

_LOOKAHEAD_STEPS = 6
_ONE_SLOT = ("sgd", "adagrad", "lars", "lion", "adafactor")


class Optimizer:
    """Wraps a torch optimiser with loss scaling, gradient clipping and Lookahead."""

    def __init__(
        self, config: OptimizerConfig, parameters: Mapping[str, nn.Parameter], scale_loss: bool
    ) -> None:
        self.config = config = config.resolve()
        self.parameters = dict(parameters)
        device = next(iter(parameters.values())).device
        self.rule = rules.build(config, groups.group(config, self.parameters))
        self.scaler = torch.amp.GradScaler(device.type, enabled=scale_loss)
        self._steps = 0
        self._slow: dict[str, Tensor] = {}

    def step(self, lr_multiplier: float, measure: bool = False) -> Tensor | None:
        """Apply the gradients. Returns their norm, if it was clipped or `measure` is set."""
        for group in self.rule.param_groups:
            group["lr"] = float(self.config.lr) * lr_multiplier * group["lr_scale"]
        self.scaler.unscale_(self.rule)
        total = self._clip(measure)
        if self.config.lookahead and not self._slow:
            self._slow = {name: p.detach().clone() for name, p in self.parameters.items()}
        self.scaler.step(self.rule)
        self.scaler.update()
        self._steps += 1
        if self._slow and self._steps % _LOOKAHEAD_STEPS == 0:
            for name, slow in self._slow.items():
                fast = self.parameters[name].detach()
                fast.copy_(slow.lerp_(fast, 0.5))
        return total

    def _clip(self, measure: bool) -> Tensor | None:
        config = self.config
        if not (measure or config.clip_norm or config.clip_value or config.clip_tensor_norm):
            return None
        parts = by_mesh(p for p in self.parameters.values() if p.grad is not None)
        grads = [[p.grad for p in part if p.grad is not None] for part in parts]
        if config.clip_value:
            for part in parts:
                nn.utils.clip_grad_value_(part, config.clip_value)
        if limit := config.clip_tensor_norm:
            for grad in itertools.chain(*grads):
                grad.mul_(limit / norm(grad).clamp(min=limit))
        if not (measure or config.clip_norm):
            return None
        norms = [whole(nn.utils.get_total_norm(each)) for each in grads or [[]]]
        total = functools.reduce(torch.hypot, norms)
        if config.clip_norm:
            for part in parts:
                nn.utils.clip_grads_with_norm_(part, config.clip_norm, total)
        return total

    def tensors(self) -> dict[str, Tensor]:
        """The state, as `parameter.slot`. A parameter that never had a gradient has none."""
        return {
            f"{name}.{slot}": value
            for name, parameter in self.parameters.items()
            for slot, value in self.rule.state.get(parameter, {}).items()
            if isinstance(value, Tensor)
        } | {f"{name}.slow": slow for name, slow in self._slow.items()}

    def counters(self) -> dict[str, Any]:
        """The rest of the state, as JSON."""
        steps = {group["number"]: float(group.get("step", 0)) for group in self.rule.param_groups}
        return {
            "scaler": self.scaler.state_dict(),
            "steps": self._steps,
            "group_steps": list(steps.values()),
            # bitsandbytes and GaLore count each parameter's steps in a plain integer.
            "parameter_steps": {
                name: step
                for name, parameter in self.parameters.items()
                if isinstance(step := self.rule.state.get(parameter, {}).get("step"), int)
            },
        }

    def restore(self, saved: Mapping[str, Tensor], counters: Mapping[str, Any]) -> None:
        """Load the counters, and allocate empty state like `saved` for `tensors()` to return."""
        self._slow = {}
        self.rule.state.clear()
        for key, shaped in saved.items():
            name, slot = key.rsplit(".", 1)
            parameter = self.parameters[name]
            room = self._room(parameter, slot, shaped)
            if slot == "slow":
                self._slow[name] = room
            else:
                self.rule.state[parameter][slot] = room
        for name, step in counters.get("parameter_steps", {}).items():
            self.rule.state[self.parameters[name]]["step"] = step
        if self.config.type == "lamb" or isinstance(self.rule, keras.Rule):
            for group in self.rule.param_groups:
                step = counters["group_steps"][group["number"]]
                group["step"] = torch.tensor(step) if self.config.type == "lamb" else int(step)
        self._steps = counters.get("steps", 0)
        if counters["scaler"]:
            self.scaler.load_state_dict(counters["scaler"])

    def _room(self, parameter: Tensor, slot: str, shaped: Tensor) -> Tensor:
        if slot == "step" and not self.rule.defaults.get("fused"):
            return torch.empty_like(shaped, device="cpu")
        if slot == "step" or shaped.shape != parameter.shape:
            return torch.empty_like(shaped, device=parameter.device)
        # Same shards and strides as the parameter: fused kernels assume both.
        return torch.empty_like(parameter, dtype=shaped.dtype)

    def state_bytes(self) -> int:
        """An upper bound on the state's size once every parameter has had a gradient."""
        config = self.config
        slots = 1 if config.type.removeprefix("keras_") in _ONE_SLOT else 2
        slots += config.lookahead + any(config.options.get(key) for key in ("amsgrad", "centered"))
        return slots * sum(p.numel() * p.element_size() for p in self.parameters.values())
