"""An operator's defaults, its card, and the initial statistics of a new prior."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, cast

import torch
from torch import Tensor

from modelyard import hub
from modelyard.console import log
from modelyard.data.splits import require_same_split
from modelyard.engine.config import Config
from modelyard.engine.init_from import source_card
from modelyard.errors import InputError
from modelyard.tasks.operator.config import KANDINSKY_PRIOR, NEW, SIGLIP, OperatorConfig
from modelyard.tasks.operator.data.dataset import OperatorDataset
from modelyard.tasks.operator.data.layouts import Item
from modelyard.tasks.operator.model import files, shortcut
from modelyard.tasks.operator.model.encoder import FrozenEncoder
from modelyard.tasks.operator.model.prior import Prior, PriorShape
from modelyard.tasks.operator.model.trained import OperatorCard, require_same_width
from modelyard.tasks.operator.modes import MODES, TEXT

OperatorRun = Config[OperatorConfig]


def resolve_defaults(config: OperatorRun) -> OperatorRun:
    earlier = source_card(config)
    if earlier.get("task") == "operator" and "model" not in config.task.model_fields_set:
        config = _with_model_of(config, cast(OperatorCard, earlier))
    task = config.task
    rules, new = MODES[task.mode], task.model.name == NEW
    if config.optimizers:
        raise InputError("an operator has one optimiser: use optimizer, not optimizers")
    if config.init_from and task.model.weights:
        raise InputError("init_from and task.model.weights both give the starting weights")
    if new and task.tune != "full" and not config.init_from:
        raise InputError(f"task.tune={task.tune} would leave a new prior's weights random")
    defaults: dict[str, Any] = {
        "task.encoder.name": SIGLIP if new else task.model.name,
        "task.condition_dropout": rules.dropout,
        "task.sampling.guidance": 1 if new else rules.guidance,
    }
    if new:
        size = {"layers": 2, "width": 128, "heads": 4, "shortcut": True}
        defaults |= {f"task.model.{key}": value for key, value in size.items()}
    if config.train.epochs is None:
        defaults["train.steps"] = 2000
    factor = 1 if new else 0.1 if task.tune.startswith("lora") else 0.01
    return config.fill(defaults).replace(optimizer=config.optimizer.resolve(factor))


def _with_model_of(config: OperatorRun, card: OperatorCard) -> OperatorRun:
    shape, encoder = card["prior"], card["encoder"]["config"]
    size = {key: shape[key] for key in ("layers", "width", "heads")}
    model = card["base"]["name"] if card["base"] else size | {"shortcut": bool(shape["shortcut"])}
    encoder |= config.task.encoder.model_dump(exclude_unset=True)
    return config.replace(task=config.task.replace(model=model, encoder=encoder))


def card(config: OperatorRun, examples: OperatorDataset, encoder: FrozenEncoder) -> OperatorCard:
    task, model, base = config.task, config.task.model, None
    images = sum(slot != TEXT for slot in examples.slots)
    if model.name == NEW:
        size = model.model_dump(include={"layers", "width", "heads"})
        slots = images if model.shortcut else 0
        shape = PriorShape(**size, embedding=encoder.width, shortcut=slots)
    else:
        part = hub.find(model.name, "prior")
        shape = files.shape_of(part)
        require_same_width(shape, encoder)
        base = {"name": model.name, "revision": part.revision, "digest": part.digest()}
    kind, _, number = task.tune.partition(":")
    if kind == "first" and int(number) > shape.layers:
        raise InputError(f"task.tune is {task.tune}, and the prior has {shape.layers} layers")
    names = examples.slots[:images]
    if unknown := task.sampling.emphasis.keys() - names:
        raise InputError(f"task.sampling.emphasis names {sorted(unknown)}; the images are {names}")
    if images > shape.positions:
        raise InputError(f"there are {images} inputs, and the prior takes {shape.positions}")
    if TEXT in examples.slots:
        if encoder.text_width() != encoder.width:
            raise InputError(
                f"the text encoder's tokens have {encoder.text_width()} numbers, and the image "
                f"embeddings {encoder.width}. Name an encoder in which they are equally wide."
            )
        encoder.require_short(examples.instructions(), shape.positions - images)
    log.info(f"prior: {model.name}, {shape.layers} layers of {shape.width}, on {task.encoder.name}")
    if not (encoder.decoder or task.previews.decoder):
        log.info(
            f"No decoder is known for {task.encoder.name}, so this operator cannot draw new "
            "images. --gallery shows its results as the nearest images of a folder. To draw them, "
            f"tune Kandinsky's prior instead: task.model={KANDINSKY_PRIOR}"
        )
    return {
        "mode": task.mode,
        "slots": list(examples.slots),
        "encoder": encoder.card(),
        "prior": asdict(replace(shape, rank=int(number) if kind == "lora" else 0)),
        "base": base,
        # Frozen weights that came from elsewhere than the base must be saved.
        "borrowed": bool(base and kind != "full" and not (model.weights or config.init_from)),
        "sampling": task.sampling.model_dump(),
        "held_out": examples.held_out() if examples.splits_itself else None,
    }


def require_comparable(card: OperatorCard, examples: OperatorDataset) -> None:
    """Refuse data on which trained weights cannot be scored fairly."""
    if examples.held and list(examples.slots) != card["slots"]:
        raise InputError(f"the data has the inputs {examples.slots}, the operator {card['slots']}")
    if examples.splits_itself:
        require_same_split(examples.held_out(), card["held_out"])


def starting_point(
    model: Prior, rows: Tensor, items: Sequence[Item], anew: bool
) -> dict[str, Tensor]:
    """A new prior's statistics and shortcut, from its examples' embeddings (N, inputs + 1, D)."""
    targets = rows[:, -1]
    mean, std = targets.mean(0, keepdim=True), targets.std(0, correction=0, keepdim=True)
    if not std.any():
        raise InputError("all training targets are the same image, so there is nothing to learn")
    # A dimension that hardly varies among a few targets must not blow up in the inputs.
    std = std.clamp(min=0.1 * std.mean().item())
    if not anew:
        mean, std = model.clip_mean.cpu(), model.clip_std.cpu()
    tensors = {"clip_mean": mean, "clip_std": std}
    if model.shortcut:
        standard = (rows - mean) / std
        numbers: dict[str, int] = {}
        objects = torch.tensor([numbers.setdefault(item.held_by, len(numbers)) for item in items])
        solved = shortcut.solve(standard[:, :-1], standard[:, -1], objects)
        tensors |= {f"shortcut.{name}": tensor for name, tensor in solved.items()}
    return tensors
