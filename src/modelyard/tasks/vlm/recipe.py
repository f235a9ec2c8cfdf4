"""The defaults of a vlm run that follow from its other settings and from the size of its data."""

import math
from collections.abc import Mapping
from typing import Any

from modelyard.console import log
from modelyard.engine.config import Config
from modelyard.engine.init_from import source_card
from modelyard.errors import InputError, counted
from modelyard.tasks.vlm.config import VlmConfig

_TEXT_KEYS = ("template", "system", "enable_thinking")
_HOW_IT_RUNS = ("attention", "dtype")
_MICRO_BATCH_TOKENS = 4096
_SMALL_BATCH, _ENOUGH_STEPS, _FEW_STEPS, _MOST_EPOCHS = 8, 100, 10, 10


def _inherited(task: VlmConfig, earlier: Mapping[str, Any]) -> VlmConfig:
    """Unset keys take the `earlier` run's values, so that the run starts from that very model."""
    given = task.model_dump(exclude_unset=True)
    if given.get("model", {}).get("name", earlier["model"]["name"]) != earlier["model"]["name"]:
        return task
    lora = earlier["lora"] and earlier["lora"] | {"dropout": 0}
    if "lora" in given:
        lora = given["lora"] and (lora or {}) | given["lora"]
    keys = {key: earlier[key] for key in _TEXT_KEYS if key not in given}
    keys |= {"template": None} if task.chat_template else {}
    for key in ("model", "media", "freeze") if lora else ("model", "media"):
        kept = {name: value for name, value in earlier[key].items() if name not in _HOW_IT_RUNS}
        keys[key] = kept | given.get(key, {})
    return task.replace(lora=lora, **keys)


def before_data(config: Config[VlmConfig]) -> Config[VlmConfig]:
    if (earlier := source_card(config)).get("task") == "vlm":
        config = config.replace(task=_inherited(config.task, earlier["settings"]))
    task = config.task
    joins = task.stage == "pretrain" and not task.data.streaming
    config = config.fill({"task.packing": "joined" if joins else "none"})
    task = config.task
    grouped = task.group_by_length or task.group_by_image
    if grouped and (task.data.streaming or task.packing != "none"):
        raise InputError("records that are packed or streamed cannot be grouped as well")
    if config.runtime.compile is True:
        raise InputError("runtime.compile: a vlm's rows change shape at every step. Turn it off.")
    lr_factor = (0.1 if task.lora else 0.01) / (10 if task.stage in ("dpo", "kto") else 1)
    return config.replace(optimizer=config.optimizer.resolve(lr_factor))


def for_data(config: Config[VlmConfig], rows: int, tokens_in_row: int) -> Config[VlmConfig]:
    """A set that is too small for a hundred steps gets a smaller batch, and then more epochs."""
    train = config.train
    if "batch_size" not in train.model_fields_set and rows < _ENOUGH_STEPS * train.batch_size:
        train = train.replace(batch_size=min(_SMALL_BATCH, rows))
    if train.steps is None and train.epochs is None:
        steps = rows / train.batch_size
        train = train.replace(epochs=min(_MOST_EPOCHS, math.ceil(_ENOUGH_STEPS / steps)))
        if (total := math.ceil(steps * _MOST_EPOCHS)) < _FEW_STEPS:
            log.warning(
                f"{_MOST_EPOCHS} epochs are only {counted(total, 'step')} of {train.batch_size} "
                "samples, which teaches little. Set train.epochs, or lower train.batch_size."
            )
    config = config.replace(train=train)
    if (micro_batch_size := max(1, _MICRO_BATCH_TOKENS // tokens_in_row)) < train.batch_size:
        config = config.fill({"train.micro_batch_size": micro_batch_size})
    return config
