"""Which weights are trained: frozen parts, adapters, and the reward head."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from modelyard import hub
from modelyard.config.patterns import select
from modelyard.console import log
from modelyard.errors import InputError, import_extra, listing
from modelyard.tasks.vlm.model_config import FreezeConfig, LoraConfig
from modelyard.tasks.vlm.parts import ModelParts, within
from modelyard.tasks.vlm.pretrained import loading

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
REWARD_HEAD = "reward_head"
_BEYOND_LORA = ("trainable_token_indices", "layer_replication", "alora_invocation_tokens")
_MERGE_FIRST = "Merge it with peft first, and name the result in task.model."


def _peft() -> Any:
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


def _targets(model: Any, lora: LoraConfig) -> list[str]:
    parts = ModelParts(model)
    free = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
        if module.weight.requires_grad and name != parts.head
    ]
    if lora.targets == "all":
        return [name for name in free if parts.of(name) != "projector"]
    chosen: set[str] = set()
    for target in lora.targets:
        ending = [name for name in free if name.endswith(f".{target}")]
        chosen.update(ending or select(free, target, "task.lora.targets (of unfrozen layers)"))
    return sorted(chosen)


def new_adapter(model: Any, lora: LoraConfig) -> dict[str, Any]:
    """peft's config of adapters for what is not frozen, as JSON."""
    if not (targets := _targets(model, lora)):
        raise InputError("task.freeze leaves no linear layer for task.lora. Freeze less.")
    return {
        "peft_type": "LORA",
        "r": lora.rank,
        "lora_alpha": lora.alpha or 2 * lora.rank,
        "lora_dropout": float(lora.dropout),  # as a resumed run reads it, so their cards are equal
        "init_lora_weights": lora.init,
        "target_modules": targets,
    }


def read_adapter(name: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config and the weights of an adapter that peft saved."""
    with loading("task.lora.adapter", name):
        folder = hub.fetch(name, [ADAPTER_WEIGHTS], [ADAPTER_CONFIG, ADAPTER_WEIGHTS])
        adapter = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        tensors = load_file(folder / ADAPTER_WEIGHTS)
    if adapter.get("peft_type") != "LORA" or adapter.get("modules_to_save"):
        raise InputError(f"task.lora.adapter: {name} holds more than LoRA. {_MERGE_FIRST}")
    return adapter | {"inference_mode": False}, tensors


def require_lora_alone(adapter: Mapping[str, Any], model: Any) -> None:
    """A run saves adapters and nothing of its base, so whatever else it trained would be lost."""
    more = [key for key in _BEYOND_LORA if adapter.get(key) is not None]
    more += [name for name, p in model.named_parameters() if p.requires_grad and not is_added(name)]
    if more:
        raise InputError(
            f"task.lora.adapter holds more than LoRA ({', '.join(more[:3])}). {_MERGE_FIRST}"
        )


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
            f"exports will lack. {_MERGE_FIRST}{listing(changed, 4)}"
        )


def add_adapter(model: Any, adapter: Mapping[str, Any], weights: dict[str, Tensor] | None) -> None:
    """Inject the adapters and freeze all else. The model's modules keep their names."""
    peft = _peft()
    if adapter.get("megatron_config"):  # peft would import the module that it names
        raise InputError("adapters for Megatron layers are not supported")
    with loading("task.lora", "the adapter"):
        peft.inject_adapter_in_model(peft.LoraConfig.from_peft_type(**adapter), model)
    if hasattr(model.get_output_embeddings(), "base_layer"):
        raise InputError("task.lora.adapter: an adapter on the output head is not supported")
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    for parameter in trained.values():
        parameter.data = parameter.data.float()
    if weights is None or next(iter(trained.values())).is_meta:
        return
    weights = {name.removeprefix("base_model.model."): each for name, each in weights.items()}
    _warn_of_base_weights(model, weights)
    with loading("task.lora.adapter", "the adapter"):
        outcome = peft.set_peft_model_state_dict(model, weights)
    if odd := sorted({*outcome.unexpected_keys, *(trained.keys() & outcome.missing_keys)}):
        raise InputError(f"task.lora.adapter was made for another model:{listing(odd, 4)}")


def halve_frozen_layers(model: Any) -> None:
    """Hold frozen linear layers in fp16, to which autocast would round them at every call.

    Embeddings and norms stay in fp32, and with them the residual stream, which overflows fp16 in
    many models that were trained in bf16.
    """
    tied = model.get_input_embeddings().weight
    for layer in model.modules():
        for each in layer.parameters() if isinstance(layer, nn.Linear) else ():
            if not each.requires_grad and each is not tied:
                each.data = each.data.half()


def add_reward_head(model: Any) -> None:
    size = model.get_output_embeddings().in_features
    setattr(model, REWARD_HEAD, nn.Linear(size, 1, bias=False, dtype=torch.float32))


def is_added(name: str) -> bool:
    """Whether a tensor belongs to an adapter or the reward head, rather than to the base."""
    return ".lora_" in name or within(name, REWARD_HEAD)
