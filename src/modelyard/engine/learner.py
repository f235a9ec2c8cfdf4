"""The model with its optimisers and average: one step of learning, and its state as tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from modelyard.data.loader import MicroBatch
from modelyard.data.sampler import derive_seed
from modelyard.data.stream import Batch
from modelyard.engine.config import Config
from modelyard.engine.distributed.model import DistributedModel
from modelyard.engine.task import Losses, SurveyedTerm, Task, Term, Update
from modelyard.errors import InputError, ModelyardError, listing
from modelyard.optim.config import OptimizerConfig
from modelyard.optim.ema import EMA
from modelyard.optim.optimizer import Optimizer
from modelyard.runs import shards
from modelyard.runs.weights import require_same_tensors

_DEFAULT_OPTIMIZER = OptimizerConfig().resolve()

Counts = Mapping[str | None, float]
"""A term's counts by loss name, or under None if one holds for all its losses."""


@dataclass
class StepOutput:
    """What one step did on this rank. Tensors stay on the device until they are logged."""

    sums: dict[str, Any] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)
    """Over all ranks."""
    norms: dict[str, Any] = field(default_factory=dict)


def _declared(term: Term, batch: Batch) -> Counts:
    counts = term.count(batch)
    if isinstance(counts, Mapping):
        return {name: float(count) for name, count in counts.items()}
    return {None: float(counts)}


def _count(counts: Counts, name: str) -> float:
    return counts[None] if None in counts else counts[name]


class Learner:
    """Runs a step's forward and backward passes, its optimisers and the EMA."""

    def __init__(self, config: Config[Any], task: Task, distributed: DistributedModel) -> None:
        self.config, self.distributed, self.world = config, distributed, distributed.world
        self.model = distributed.model
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        owned = task.optimizers()
        if unknown := config.optimizers.keys() - owned.keys():
            raise InputError(f"optimizers names {sorted(unknown)}; the task has {[*owned]}")
        if owned.keys() <= config.optimizers.keys() and config.optimizer != _DEFAULT_OPTIMIZER:
            raise InputError("optimizer is not used, since optimizers has a section for each")
        self._borrowed = set(task.borrowed(self.model))
        self._frozen = {name: p for p, name in names.items() if not p.requires_grad}
        self.optimizers = {
            name: Optimizer(
                config.optimizers.get(name, config.optimizer),
                {names[parameter]: parameter for parameter in group if parameter.requires_grad},
                scale_loss=distributed.hardware.precision == "fp16",
            )
            for name, group in owned.items()
        }
        self.ema = EMA(config.train.ema, self.model) if config.train.ema else None
        self.measure = config.train.recovery is not None
        self._verified: set[str] = set()
        self._apply: Callable[[Any, Batch], Losses] = lambda loss, batch: loss(batch)
        if distributed.compile:
            self._apply = torch.compile(self._apply)

    def step(
        self,
        step: int,
        plan: Sequence[Update],
        batches: Mapping[str, Sequence[MicroBatch]],
        lr_multiplier: float,
    ) -> StepOutput:
        if thawed := [name for name, p in self._frozen.items() if p.requires_grad]:
            raise ModelyardError(
                "no optimiser holds these, since they were frozen when the model was built. To "
                f"thaw parameters later, freeze them in `plan`:{listing(thawed, 3)}"
            )
        output = StepOutput()
        for number, update in enumerate(plan):
            self._accumulate(update, batches, output, seed=(step, number))
            optimizer = self.optimizers[update.optimizer]
            norm = optimizer.step(lr_multiplier, measure=self.measure)
            # With loss scaling, an infinite norm is routine: the scaler skips that update.
            if norm is not None and not optimizer.scaler.is_enabled():
                output.norms[update.optimizer] = norm
            self._drop_gradients()
        if self.ema:
            self.ema.update(step + 1)
        return output

    def learning_rates(self, lr_multiplier: float) -> dict[str, float]:
        several = len(self.optimizers) > 1
        return {
            f"{name}_lr" if several else "lr": float(optimizer.config.lr) * lr_multiplier
            for name, optimizer in self.optimizers.items()
        }

    def trial(self, plan: Sequence[Update], batches: Mapping[str, Sequence[MicroBatch]]) -> None:
        """Run the forward and backward passes of a step, and leave no trace of them."""
        self.model.train()
        buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        for number, update in enumerate(plan):
            self._accumulate(update, batches, StepOutput(), seed=(0, number))
            self._drop_gradients()
        for name, buffer in self.model.named_buffers():
            buffer.copy_(buffers[name])

    def _drop_gradients(self) -> None:
        for optimizer in self.optimizers.values():
            for parameter in optimizer.parameters.values():
                parameter.grad = None

    def _accumulate(
        self,
        update: Update,
        batches: Mapping[str, Sequence[MicroBatch]],
        output: StepOutput,
        seed: tuple[int, int],
    ) -> None:
        """Leave in `.grad` the gradient of the update's loss over the whole, global batch."""
        optimizer = self.optimizers[update.optimizer]
        parameters = [p for p in optimizer.parameters.values() if p.requires_grad]
        # Naming the inputs spares a GAN the other network's weight gradients; FSDP's are hidden.
        inputs = parameters if len(self.optimizers) > 1 and not self.distributed.sharded else None
        work = []
        for term in update.terms:
            parts = batches[term.stream]
            counts, means = self._global_counts(term, parts), self._surveyed(term, parts)
            work += [
                (term, counts, n == 0, {**part.batch, **means}) for n, part in enumerate(parts)
            ]
        for number, (term, counts, first, batch) in enumerate(work, 1):
            self.distributed.seed(derive_seed(self.config.seed, *seed, self.world.rank, number))
            root, context = self.distributed.for_update(
                update.optimizer, optimizer.parameters.values(), number == len(work)
            )
            sums: dict[str, Tensor] = {}
            with context:
                with self.distributed.hardware.autocast():
                    loss = root(partial(self._loss, term, counts, batch, sums))
                optimizer.scaler.scale(loss).backward(inputs=inputs)
            for name, total in sums.items():
                output.sums[name] = output.sums[name] + total if name in output.sums else total
                count = _count(counts, name) if first else 0  # It is that of the whole step.
                output.counts[name] = output.counts.get(name, 0) + count
            if update.total:
                share = loss.detach().float() / self.world.size
                output.sums[update.total] = output.sums.get(update.total, 0) + share
                output.counts[update.total] = 1

    def _global_counts(self, term: Term, parts: Sequence[MicroBatch]) -> Counts:
        counts = [_declared(term, part.batch) for part in parts]
        totals = self.world.sum([sum(each[name] for each in counts) for name in counts[0]])
        return dict(zip(counts[0], totals, strict=True))

    def _surveyed(self, term: Term, parts: Sequence[MicroBatch]) -> dict[str, float]:
        if not isinstance(term, SurveyedTerm):
            return {}
        found = [self.distributed.infer(term.survey, part.batch) for part in parts]
        self.distributed.release()
        means = {}
        for name in found[0]:
            total, count = self.world.sum(
                [sum(float(each[name][side]) for each in found) for side in (0, 1)]
            )
            means[name] = total / (count or 1)
        return means

    def _loss(self, term: Term, counts: Counts, batch: Batch, sums: dict[str, Tensor]) -> Tensor:
        """This micro-batch's share of the step's loss. Its plain sums go into `sums`."""
        shares = []
        for name, (total, count) in self._apply(
            term.loss, self.distributed.to_device(batch)
        ).items():
            if name not in self._verified:
                self._verify(name, float(count), _count(_declared(term, batch), name))
            sums[name] = total.detach().float()
            weight = term.weight[name] if isinstance(term.weight, Mapping) else term.weight
            # Times the ranks, because DDP and FSDP take the mean of their gradients. Ranks that
            # divide the same samples' tokens each have their whole loss, and each count it.
            shares.append(total * (weight * self.world.size / (_count(counts, name) or 1)))
        return sum(shares[1:], shares[0])

    def _verify(self, name: str, returned: float, declared: float) -> None:
        if not math.isclose(returned, declared, rel_tol=1e-5):
            raise ModelyardError(
                f"the loss {name} counted {returned:g} things, but its Term's `count` "
                f"announced {declared:g}. Give the Term a `count` that agrees."
            )
        self._verified.add(name)

    def averaged(self) -> AbstractContextManager[None]:
        """Inside, the model has the weights that are evaluated and exported."""
        return self.ema.applied() if self.ema else nullcontext()

    def _own(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in state.items() if name not in self._borrowed}

    def tensors(self) -> dict[str, Tensor]:
        tensors = shards.prefixed(self._own(self.model.state_dict()), "model")
        if self.ema:
            tensors |= shards.prefixed(self._own(self.ema.state()), "ema")
        for name, optimizer in self.optimizers.items():
            tensors |= shards.prefixed(optimizer.tensors(), f"optimizer.{name}")
        return tensors

    def counters(self) -> dict[str, Any]:
        return {name: optimizer.counters() for name, optimizer in self.optimizers.items()}

    def restore(self, folder: Path, counters: Mapping[str, Any]) -> None:
        saved = shards.shapes(folder)
        ours = self._own(self.model.state_dict())
        require_same_tensors(ours, shards.section(saved, "model"), folder)
        for name, optimizer in self.optimizers.items():
            optimizer.restore(shards.section(saved, f"optimizer.{name}"), counters[name])
        shards.read_into(folder, self.tensors())

    def sizes(self) -> tuple[int, int]:
        """The bytes of the model, and at most those of a checkpoint."""
        model = sum(t.nbytes for t in self._own(self.model.state_dict()).values())
        slots = sum(optimizer.state_bytes() for optimizer in self.optimizers.values())
        average = self._own(self.ema.state()).values() if self.ema else ()
        return model, model + sum(t.nbytes for t in average) + slots
