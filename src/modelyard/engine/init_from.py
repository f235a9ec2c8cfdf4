"""`init_from`: starting a new run from the weights of another."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from modelyard.console import log
from modelyard.data.loader import seed_host
from modelyard.data.sampler import derive_seed
from modelyard.engine.config import Config
from modelyard.engine.task import Task
from modelyard.errors import InputError, listing
from modelyard.runs.weights import read_card


def source_card(config: Config[Any]) -> dict[str, Any]:
    """The card of `init_from`, or an empty one. A run that has begun no longer needs that source.

    For a new run, `load_initial_weights` reports what is wrong with it.
    """
    with suppress(InputError):
        return read_card(Path(config.init_from)) if config.init_from else {}
    return {}


def starting_model(task: Task, fresh: bool = True) -> nn.Module:
    """The model as it is before step 1. Unless `fresh`, its weights will be overwritten."""
    seed_host(derive_seed(task.config.seed, "build"))
    source = task.config.init_from
    model = task.build(load=fresh and not source)
    if fresh and source:
        load_initial_weights(Path(source), task, model)
    return model


def load_initial_weights(path: Path, task: Task, model: nn.Module) -> None:
    """Put into the model what the task adopts of them, and say what is left out."""
    weights = task._initial_weights(path)
    if earlier := weights.card.get("privacy"):
        log.warning(
            f"init_from has spent epsilon {earlier['epsilon']:.3g}, which this run does not count. "
            "If it was on the same data, add it."
        )
    offered, own = task.adopt(weights.card, weights.tensors), model.state_dict()
    for name in set(task.borrowed(model)) - offered.keys():
        del own[name]
    offered = task._starting_tensors(own, offered)
    known = {name: tensor for name, tensor in offered.items() if name in own}
    if len(known) < len(own) / 2:
        raise InputError(
            f"init_from: only {len(known)} of the model's {len(own)} tensors are in {path}. "
            "Configure the same model as the one trained there."
        )
    if misfits := [
        f"{name}: {list(tensor.shape)} there, {list(own[name].shape)} here"
        for name, tensor in known.items()
        if tensor.shape != own[name].shape
    ]:
        raise InputError(
            f"init_from: configure the same model and input size as in {path}. "
            f"These tensors have other shapes:{listing(misfits)}"
        )
    model.load_state_dict(known, strict=False)
    if fresh := sorted(own.keys() - known.keys()):
        log.warning(f"init_from does not supply these, which start anew:{listing(fresh)}")
    if unused := sorted(offered.keys() - own.keys()):
        log.warning(f"init_from has tensors that the model lacks:{listing(unused)}")
