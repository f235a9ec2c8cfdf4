"""`micro_batch_size: auto`: the most samples that fit on a device at a time.

A CPU process that takes too much is killed, and a rank that fails alone strands the others. So no
size is tried until a smaller one has shown that it fits.
"""

import math
from collections.abc import Callable

from modelyard.console import log
from modelyard.engine.device import memory
from modelyard.engine.distributed.layers import batch_norms
from modelyard.engine.learner import Learner
from modelyard.engine.task import Task
from modelyard.engine.train_loaders import TrainLoaders, streams_of
from modelyard.runs.files import megabytes

_SPARED = 0.15  # of the free memory: for fragmentation, the loader, and larger samples
_PLANS = 64  # steps that are looked at, since not every step has every stream


def largest(cost: Callable[[int], float], smallest: int, wanted: int) -> int:
    """The largest size up to `wanted` whose cost is sure to be at most 1, or else the smallest.

    A cost is a fixed part and a part for each sample, so scaling one up never understates it.
    """
    size = smallest
    while size < wanted:
        sure = int(size / max(cost(size), 1e-9))
        if sure >= wanted or sure <= size * 1.05:
            return min(wanted, max(smallest, sure))
        size = min(sure, 4 * size)
    return wanted


def _kind(task: Task, step: int) -> tuple[object, ...]:
    """Steps of one kind take about the same memory."""
    streams = [term.stream for update in task.plan(step) for term in update.terms]
    return *streams, sum(parameter.requires_grad for parameter in task.model.parameters())


def find_micro_batch_size(task: Task, learner: Learner, loaders: TrainLoaders, steps: int) -> int:
    world, device = learner.world, loaders.hardware.device
    last = max(0, steps - 1)
    kinds = {_kind(task, step): step for step in (*range(min(_PLANS, last)), last)}
    model, checkpoint = learner.sizes()
    # A trial makes neither the optimiser's state nor, on a CPU, the copy that is being saved.
    later = checkpoint - model + (checkpoint if device.type == "cpu" else 0)
    later //= world.size if learner.distributed.sharded else 1
    gradients = sum(p.nbytes for p in task.model.parameters() if p.requires_grad)
    before = memory.start_afresh(device)
    room = max(1, int(memory.free(device, world.local_size) * (1 - _SPARED)) - later - gradients)
    costs: dict[int, float] = {}

    def cost(size: int) -> float:
        for step in kinds.values():
            plan = task.plan(step)
            # The last draw, since images may grow during a run.
            batches = loaders.largest(streams_of(plan), size, last)
            # Twice, since from the second micro-batch on, all gradients are held too.
            learner.trial(plan, {name: parts * 2 for name, parts in batches.items()})
        taken = memory.peak(device) - before
        # Gradients do not grow with the size. A step may make only some of them.
        costs[size] = max(world.gather(max(taken - gradients, taken / 4) / room))
        return costs[size]

    wanted = max(math.ceil(each.batch_size / world.data_size) for each in loaders.samplers.values())
    group = max(stream.group for stream in loaders.streams.values())
    wanted = math.ceil(wanted / group) * group
    smallest = max(group, 2 if batch_norms(task.model) else 1)
    size = largest(cost, smallest, wanted) // group * group
    log.info(f"train.micro_batch_size: {size} of {wanted} samples, with {megabytes(room)} of room")
    if costs.get(smallest, 0) > 1:
        log.warning("even that may run out of memory. runtime.parallel.recompute=true saves some.")
    return size
