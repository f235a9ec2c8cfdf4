"""Expert parallelism, by the plan that a model of transformers brings with it."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from modelyard.errors import InputError
from modelyard.tasks.vlm.pretrained import transformers

_KEY = "runtime.parallel.expert_size"
_DISPATCH = "ep_dispatch_experts"


def _plan(model: Any) -> dict[str, str]:
    """transformers' way to divide each of the decoder's parameters and modules, by its name."""
    decoder = model.get_decoder()
    patterns = getattr(decoder.config, "base_model_ep_plan", None) or {}
    names = [name for name, _ in (*decoder.named_parameters(), *decoder.named_modules())]
    return {n: way for n in names for pattern, way in patterns.items() if fnmatchcase(n, pattern)}


def _modules(model: Any, plan: dict[str, str]) -> dict[str, Any]:
    decoder = model.get_decoder()
    return {name: decoder.get_submodule(name) for name, way in plan.items() if way == _DISPATCH}


def check(model: Any, size: int) -> None:
    """Refuse a model whose experts so many ranks cannot divide."""
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27):
        raise InputError(f"{_KEY} needs transformers 5.27 or later. Upgrade, or leave it out.")
    plan = _plan(model)
    if not (modules := _modules(model, plan)):
        raise InputError(
            f"{_KEY}: this {model.config.model_type} model has no experts that transformers can "
            "divide among ranks. Leave it out."
        )
    for prefix, module in modules.items():
        if any(n not in plan or each.ndim != 3 for n, each in module.named_parameters(prefix)):
            raise InputError(
                f"{_KEY}: experts cannot be divided if they have adapters or biases, or are among "
                "task.lora.train_modules. Leave it out."
            )
        if module.num_experts % size:
            raise InputError(
                f"{_KEY}: {size} must divide the model's {module.num_experts} experts."
            )


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient * ctx.factor, None


def _averaged(forward: Callable[..., Tensor], ranks: int, x: Tensor, *routing: Tensor) -> Tensor:
    """Give the weights the mean of the gradients that the ranks send, as FSDP does for the rest.

    FSDP's own divide factor would do, but what it does differs by backend and by version of torch.
    """
    return _ScaleGradient.apply(forward(_ScaleGradient.apply(x, ranks), *routing), 1 / ranks)


def split(model: Any, mesh: DeviceMesh) -> list[Any]:
    """Keep this rank's experts. `mesh` has the axes `expert` and `tensor`. Returns the modules."""
    plan = _plan(model)
    modules = list(_modules(model, plan).values())
    for module in modules:
        module.forward = partial(_averaged, module.forward, mesh["expert"].size())
    import_module("transformers.distributed.expert_parallel").apply_expert_parallelism(
        model.get_decoder(), mesh["expert"], mesh["tensor"], plan, "all_to_all"
    )
    return modules
