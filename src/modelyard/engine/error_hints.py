"""Clear messages for the well-known failures of torch."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from modelyard.engine.config import Config
from modelyard.engine.distributed.world import World
from modelyard.engine.task import Task
from modelyard.errors import InputError, ModelyardError

_WRONG_SIZE = ("Kernel size can't be greater", "Output size is too small", "Input height (")


@contextmanager
def with_hints(task: Task, world: World) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError, ValueError, AssertionError) as error:
        if advice := _hint(error, task.config, world):
            raise advice from error
        raise


def _hint(error: Exception, config: Config[Any], world: World) -> ModelyardError | None:
    text = str(error)
    size = config.train.micro_limit or math.ceil(config.train.batch_size / world.data_size)
    if isinstance(error, MemoryError) or "out of memory" in text or "allocate memory" in text:
        return ModelyardError(
            f"out of memory with {size} samples on a device. Lower train.micro_batch_size, say "
            f"to {max(1, size // 2)}, or set it to auto: the batch stays the same and is "
            "accumulated. runtime.parallel.recompute=true saves memory too."
        )
    if text.startswith("DataLoader worker"):
        return ModelyardError(
            f"a loader process died: {text.strip()}\n"
            "If memory or /dev/shm ran out, lower runtime.workers. The same command resumes."
        )
    if "more than 1 value per channel" in text:
        return InputError(
            "BatchNorm got a single value. Raise train.batch_size or train.micro_batch_size, "
            "so that every device has at least two samples at a time."
        )
    if any(sign in text for sign in _WRONG_SIZE):
        key = " Change task.image_size." if "image_size" in type(config.task).model_fields else ""
        return InputError(f"the model cannot take this size.{key}\n{text}")
    return None
