"""`micro_batch_size: auto`: the most samples that fit on a device at a time.

A CPU process that takes too much is killed, and a rank that fails alone strands the others. So no
size is tried until a smaller one has shown that it fits.
"""

from collections.abc import Callable

from modelyard.console import log
from modelyard.engine import memory
from modelyard.engine.feed import Feed, streams_of
from modelyard.engine.learner import Learner
from modelyard.engine.task import Task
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


def micro_batch_size(task: Task, learner: Learner, feed: Feed, steps: int) -> int:
    world, device = learner.world, feed.hardware.device
    last = max(0, steps - 1)
    kinds = {_kind(task, step): step for step in (*range(min(_PLANS, last)), last)}
    model, checkpoint = learner.sizes()
    # A trial makes neither the optimiser's state nor, on a CPU, the copy that is being saved.
    later = checkpoint - model + checkpoint * (device.type == "cpu")
    later //= world.size if learner.placed.sharded else 1
    before = memory.start_afresh(device)
    room = max(1, int(memory.free(device, world.local_size) * (1 - _SPARED)) - later)

    def cost(size: int) -> float:
        for step in kinds.values():
            plan = task.plan(step)
            # The last draw, since pictures may grow during a run.
            learner.trial(plan, feed.largest(streams_of(plan), size, last))
        return max(world.gather((memory.peak(device) - before) / room))

    wanted = max(-(-order.batch_size // world.size) for order in feed.orders.values())
    group = max(stream.group for stream in feed.streams.values())
    wanted = -(-wanted // group) * group
    size = largest(cost, max(2, group), wanted) // group * group  # BatchNorm needs two
    log.info(f"train.micro_batch_size: {size} of {wanted} samples fit in {megabytes(room)}")
    return size
