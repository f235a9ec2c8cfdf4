"""Which weights are trained: frozen parts, adapters, and the reward head."""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from modelyard.config.patterns import select
from modelyard.console import log
from modelyard.errors import InputError, import_extra, listing
from modelyard.optim.bitsandbytes import import_bitsandbytes
from modelyard.tasks.vlm.model_config import FreezeConfig, LoraConfig
from modelyard.tasks.vlm.parts import ModelParts, within
from modelyard.tasks.vlm.pretrained import loading

REWARD_HEAD = "reward_head"
PISSA_START = "start"
"""The name of a second, frozen adapter, which subtracts what a PiSSA adapter starts from."""
MERGE_FIRST = "Merge it with peft first, and name the result in task.model."
_ADDED = re.compile(r"\.(lora_|oft_R\.|modules_to_save\.|trainable_tokens_delta\.)")


def _peft() -> Any:
    if find_spec("bitsandbytes"):
        import_bitsandbytes("peft")  # which would import it without that function's care
    return import_extra("peft", "vlm", "LoRA")


def _chosen_layers(model: Any, parts: ModelParts, freeze: FreezeConfig) -> list[str]:
    count, total = freeze.train_layers or 0, model.config.get_text_config().num_hidden_layers
    if abs(count) > total or (freeze.spread_layers and total % count):
        must = "divide" if freeze.spread_layers else "not exceed"
        raise InputError(f"task.freeze.train_layers must {must} the model's {total} layers")
    stacks = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == total
        if parts.of(name) == "language"
    ]
    numbers = range(total)[-count:] if count > 0 else range(-count)
    if freeze.spread_layers:
        numbers = range(total // count - 1, total, total // count)
    return [f"{stacks[0]}.{number}" for number in numbers]


def freeze_parts(model: Any, freeze: FreezeConfig) -> None:
    parts = ModelParts(model)
    if freeze.vision and not parts.tower and getattr(model.config, "vision_config", None):
        raise InputError(
            "task.freeze: this model's vision tower cannot be found by its name. Set vision and "
            "projector to false, and name the frozen parts in modules."
        )
    names = [name for name, _ in model.named_modules()]
    names += [name for name, _ in model.named_parameters()]
    named = {name for each in freeze.modules for name in select(names, each, "task.freeze.modules")}
    layers = _chosen_layers(model, parts, freeze) if freeze.train_layers else None
    for name, parameter in model.named_parameters(remove_duplicate=False):
        part, steps = parts.of(name), name.split(".")
        ancestors = {".".join(steps[:end]) for end in range(len(steps) + 1)}
        unchosen = layers is not None and part == "language" and ancestors.isdisjoint(layers)
        if getattr(freeze, part) or unchosen or ancestors & named:
            parameter.requires_grad_(False)


def lies_in(name: str, modules: Collection[str]) -> bool:
    """Whether `name` is or lies within one of `modules`, which peft names by their ends."""
    return any(f".{module}." in f".{name}." for module in modules)


def embedding_layers(model: Any) -> list[str]:
    """The names of the token embeddings and of the head."""
    names = {module: name for name, module in model.named_modules()}
    return [names[model.get_input_embeddings()], names[model.get_output_embeddings()]]


def _named(names: Sequence[str], wanted: Sequence[str], key: str) -> list[str]:
    chosen: set[str] = set()
    for each in wanted:
        ending = [name for name in names if name.endswith(f".{each}")]
        chosen.update(ending or select(names, each, key))
    return sorted(chosen)


def _targets(model: Any, lora: LoraConfig, whole: Collection[str]) -> list[str]:
    parts = ModelParts(model)
    free = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
        if module.weight.requires_grad and name != parts.head and not lies_in(name, whole)
    ]
    if lora.targets == "all":
        return [name for name in free if parts.of(name) != "projector"]
    return _named(free, lora.targets, "task.lora.targets (of unfrozen layers)")


def _whole_modules(model: Any, lora: LoraConfig) -> list[str]:
    """`train_modules`, by their full names. Lists cannot be called, so their members stand in."""
    modules = {
        name: module
        for name, module in model.named_modules()
        if name and next(module.parameters(), None) is not None
    }
    named = _named(list(modules), lora.train_modules, "task.lora.train_modules")
    whole: list[str] = []
    for name, module in modules.items():
        inside = any(within(name, each) for each in named) and not lies_in(name, whole)
        if inside and not isinstance(module, nn.ModuleList):
            whole.append(name)
    return whole


def new_adapter(model: Any, lora: LoraConfig, new_rows: Sequence[int]) -> dict[str, Any]:
    """peft's config of adapters for what is not frozen, and for these tokens' rows, as JSON."""
    whole, layers, rows = _whole_modules(model, lora), embedding_layers(model), None
    if new_rows and (lora.method == "oft" or any(lies_in(name, whole) for name in layers)):
        whole += [name for name in layers if not lies_in(name, whole)]  # peft has no other way
    elif new_rows:
        tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
        rows = {name: list(new_rows) for name in (layers[:1] if tied else layers)}
    if not (targets := _targets(model, lora, whole)):
        raise InputError("task.freeze leaves no linear layer for task.lora. Freeze less.")
    if lora.method == "oft":
        adapter = {"peft_type": "OFT", "oft_block_size": lora.block_size, "init_weights": lora.init}
    else:
        adapter = {
            "peft_type": "LORA",
            "r": lora.rank,
            "lora_alpha": lora.alpha or 2 * lora.rank,
            "lora_dropout": float(lora.dropout),  # as a resumed run reads it, so cards are equal
            "init_lora_weights": lora.pissa or lora.init,
        }
    options = {
        "target_modules": targets,
        "use_dora": lora.method == "dora",
        "use_rslora": lora.rank_stabilized,
        "modules_to_save": whole,
        "trainable_token_indices": rows,
    }
    return adapter | {key: value for key, value in options.items() if value}


def require_lora_alone(adapter: Mapping[str, Any], model: Any) -> None:
    """A run saves adapters and nothing of its base, so whatever else it trained would be lost."""
    more = [key for key in ("layer_replication", "alora_invocation_tokens") if adapter.get(key)]
    more += [name for name, p in model.named_parameters() if p.requires_grad and not is_added(name)]
    if more:
        raise InputError(
            f"task.lora.adapter holds more than LoRA ({', '.join(more[:3])}). {MERGE_FIRST}"
        )


def _inject(model: Any, adapter: Mapping[str, Any], name: str) -> None:
    peft = _peft()
    with loading("task.lora", "the adapter"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Already found a `peft_config`|Invalid `oft_block_size`")
        warnings.filterwarnings("ignore", "Model has `tie_word_embeddings=True`")
        peft.inject_adapter_in_model(peft.PeftConfig.from_peft_type(**adapter), model, name)


def add_adapter(model: Any, adapter: Mapping[str, Any], pissa: bool) -> None:
    """Inject the adapters and freeze all else. The model's modules keep their names.

    PiSSA, as peft has it, subtracts the adapters' start from the base. Here a frozen adapter does
    so. The base then stays as it is published, quantised or not, and the run stores its own SVD.
    """
    if adapter.get("megatron_config"):  # peft would import the module that it names
        raise InputError("adapters for Megatron layers are not supported")
    _inject(model, adapter, "default")
    if hasattr(model.get_output_embeddings(), "base_layer"):
        raise InputError("task.lora.adapter: an adapter on the output head is not supported")
    trained = {each for each in model.parameters() if each.requires_grad}
    if pissa:
        keys = adapter.keys() - {"lora_dropout", "modules_to_save", "trainable_token_indices"}
        _inject(model, {key: adapter[key] for key in keys}, PISSA_START)
        for layer in _lora_layers(model):
            layer.set_adapter(["default", PISSA_START])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter in trained)
        if parameter in trained or is_added(name):
            parameter.data = parameter.data.float()
    for module in model.modules():
        if "modules_to_save" in module._modules:
            _share_configs(module.original_module, module.modules_to_save.default)
            # peft 0.19's own takes no module that is called with keywords alone, as attention is.
            module.forward = module.modules_to_save.default.__call__
    if size := adapter.get("oft_block_size"):
        _warn_of_other_blocks(model, size)


def _warn_of_other_blocks(model: Any, size: int) -> None:
    layers = [module for module in model.modules() if "oft_R" in module._modules]
    if other := {layer.oft_block_size["default"] for layer in layers} - {size}:
        log.warning(
            "task.lora.block_size does not divide the inputs of some layers, which get blocks of "
            f"{', '.join(map(str, sorted(other)))}"
        )


def _share_configs(original: nn.Module, copy: nn.Module) -> None:
    """peft copies a module with its config, through which runners choose the attention kernel."""
    for source, target in zip(original.modules(), copy.modules(), strict=True):
        if "config" in vars(source):
            target.config = source.config


def _lora_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if "lora_A" in module._modules]


@torch.no_grad()
def start_pissa(model: nn.Module, init: str) -> None:
    """Start each adapter from its layer's largest singular vectors. The model stays the same."""
    iterations = init.partition("_niter_")[2]
    for layer in _lora_layers(model):
        weight, rank = layer.base_layer.weight.float(), layer.r["default"]
        weight = weight.T if layer.fan_in_fan_out else weight
        if rank > min(weight.shape):
            raise InputError(f"task.lora.rank: for PiSSA, it must not exceed {min(weight.shape)}")
        if iterations:
            left, values, right = torch.svd_lowrank(weight, rank, int(iterations))
            right = right.T
        else:
            left, values, right = torch.linalg.svd(weight, full_matrices=False)
        roots = (values[:rank] / layer.scaling["default"]).sqrt()
        for name, sign in (("default", 1), (PISSA_START, -1)):
            layer.lora_A[name].weight.copy_(roots[:, None] * right[:rank])
            layer.lora_B[name].weight.copy_(sign * left[:, :rank] * roots)


def load_adapter(model: Any, weights: Mapping[str, Tensor], warn: bool) -> None:
    """Load what peft saved. With `warn`, say if that changes the base, which no run stores."""
    wrappers = {
        name: {f"{name}.{key}" for key in module.adapter_state_dict_load_map("default")}
        for name, module in model.named_modules()
        if hasattr(module, "adapter_state_dict_load_map")
    }
    wrapped = set().union(*wrappers.values())
    # After a resize, peft also saves the frozen layers that a trained copy or trained rows replace.
    weights = {
        name: tensor
        for name, tensor in weights.items()
        if name in wrapped or not any(within(name, each) for each in wrappers)
    }
    if warn:
        _warn_of_base_weights(model, {k: v for k, v in weights.items() if k not in wrapped})
    with loading("task.lora.adapter", "the adapter"):
        outcome = _peft().set_peft_model_state_dict(model, weights)
    trained = {name for name, each in model.named_parameters() if each.requires_grad}
    if odd := sorted({*outcome.unexpected_keys, *trained.intersection(outcome.missing_keys)}):
        raise InputError(f"task.lora.adapter was made for another model:{listing(odd, 4)}")


def _warn_of_base_weights(model: Any, weights: Mapping[str, Tensor]) -> None:
    """peft may save embeddings beside an adapter. That is harmless if they are the base's own."""
    own = model.state_dict()
    if changed := [
        name
        for name, tensor in weights.items()
        if not is_added(name)
        if name not in own or not torch.equal(own[name].bfloat16().cpu(), tensor.bfloat16())
    ]:
        log.warning(
            "task.lora.adapter replaces weights of the base, which the run's predictions and "
            f"exports will lack. {MERGE_FIRST}{listing(changed, 4)}"
        )


@torch.no_grad()
def merge_adapters(model: Any, dtype: torch.dtype) -> float:
    """Leave the stock model. Each sum is taken in fp32, and rounded to `dtype` once.

    Returns the norm of the rounding error, as a share of the adapters' update.
    """
    error = update = 0.0
    for name, module in list(model.named_modules()):
        if "modules_to_save" in module._modules:
            merged = module.modules_to_save.default
        elif "token_adapter" in module._modules:
            merged = module.unload_and_optionally_merge_module(True, False, None)
        elif "base_layer" in module._modules and not name.endswith(".token_adapter"):
            merged = module.float().base_layer
            before = merged.weight.clone()
            module.merge()
            update += float((merged.weight - before).square().sum())
            error += float((merged.weight - merged.weight.to(dtype)).square().sum())
        else:
            continue
        model.set_submodule(name, merged.to(dtype))
    if model.get_input_embeddings().weight is not model.get_output_embeddings().weight:
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False
    for added in ("peft_config", REWARD_HEAD):
        if hasattr(model, added):
            delattr(model, added)
    return (error / update) ** 0.5 if update else 0.0


def halve_frozen_layers(model: Any) -> None:
    """Hold frozen linear layers in fp16, to which autocast would round them at every call.

    Embeddings and norms stay in fp32, and with them the residual stream, which overflows fp16 in
    many models that were trained in bf16.
    """
    tied = set(model.get_input_embeddings().parameters())
    for name, layer in model.named_modules():
        for each in layer.parameters() if isinstance(layer, nn.Linear) else ():
            kept = each.requires_grad or each in tied or is_added(name)
            if each.is_floating_point() and not kept:
                each.data = each.data.half()


def add_reward_head(model: Any) -> None:
    size = model.get_output_embeddings().weight.shape[1]
    setattr(model, REWARD_HEAD, nn.Linear(size, 1, bias=False, dtype=torch.float32))


def is_added(name: str) -> bool:
    """Whether a tensor belongs to an adapter or the reward head, rather than to the base."""
    return bool(_ADDED.search(name)) or within(name, REWARD_HEAD)
