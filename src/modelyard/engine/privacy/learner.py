"""A Learner whose gradients are clipped by sample and noised, and that reports no loss."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from modelyard.console import log
from modelyard.data.loader import MicroBatch
from modelyard.data.sampler import Sampler
from modelyard.data.stream import Batch
from modelyard.engine.distributed.model import DistributedModel
from modelyard.engine.learner import Learner, StepOutput
from modelyard.engine.privacy import clipping
from modelyard.engine.privacy.noise import Draw, Noise
from modelyard.engine.privacy.terms import plan_budget
from modelyard.engine.task import Task, Term, Update
from modelyard.errors import InputError, ModelyardError


class PrivateLearner(Learner):
    """Takes DP-SGD steps."""

    def __init__(
        self, task: Task, distributed: DistributedModel, samplers: Mapping[str, Sampler], steps: int
    ) -> None:
        super().__init__(task.config, task, distributed)
        self.budget = plan_budget(task, samplers, steps)
        self.clip = self.budget.config.clip
        self.measure = True  # No loss is reported, so only the gradient's norm shows divergence.
        self._sizes = {name: sampler.size for name, sampler in samplers.items()}
        self._batched: dict[str, bool] = {}
        self._reached: dict[str, set[Tensor]] = {}
        self._noise = Noise(distributed.hardware)

    def step(
        self,
        step: int,
        plan: Sequence[Update],
        batches: Mapping[str, Sequence[MicroBatch]],
        lr_multiplier: float,
    ) -> StepOutput:
        output = super().step(step, plan, batches, lr_multiplier)
        for number, update in enumerate(plan):
            for term in update.terms:
                later = self.budget.turns_after(term.stream, step)
                self._noise.draw_ahead(self._draw(term, (step, number)), later)
        return output

    def _draw(self, term: Term, seed: tuple[int, int]) -> Draw:
        size = sum(parameter.numel() for parameter in self._reached[term.stream])
        return Draw(self.budget.secret, term.stream, *seed, size)

    def trial(self, plan: Sequence[Update], batches: Mapping[str, Sequence[MicroBatch]]) -> None:
        super().trial(plan, batches)
        self._batched, self._reached = {}, {}  # `prepare` may yet change the streams

    def _accumulate(
        self,
        update: Update,
        batches: Mapping[str, Sequence[MicroBatch]],
        output: StepOutput,
        seed: tuple[int, int],
    ) -> None:
        owned = self.optimizers[update.optimizer].parameters.values()
        parameters: list[Tensor] = [parameter for parameter in owned if parameter.requires_grad]
        means: clipping.Gradients = {}
        for term in update.terms:
            sums: clipping.Gradients = {}
            for number, part in enumerate(batches[term.stream]):
                batch = self.distributed.to_device(part.batch)
                if term.stream not in self._batched:
                    self._batched[term.stream] = self._probe(term, batch, parameters)
                # The seed is secret, since a sample's dropout depends on its place in the batch.
                place = (term.stream, *seed, self.world.rank, number)
                self.distributed.seed(
                    int(self.budget.secret.generator("masks", *place).integers(2**63))
                )
                for gradients in self._clipped(term, batch, parameters):
                    self._require_same_parameters(term, set(gradients))
                    _add(sums, gradients)
            _add(means, self._release(term, sums, seed))
        for parameter, mean in means.items():
            # Fused optimisers assume the parameter's own strides.
            parameter.grad = torch.empty_like(parameter).copy_(mean)

    def _total(self, term: Term, batch: Batch) -> Tensor:
        with self.distributed.hardware.autocast():
            losses = term.loss(batch)
        weights = term.weight if isinstance(term.weight, Mapping) else dict.fromkeys(losses, 1)
        largest = max(weights.values()) or 1
        return sum(total * (weights[name] / largest) for name, (total, _) in losses.items())  # type: ignore[return-value]

    def _probe(self, term: Term, batch: Batch, parameters: list[Tensor]) -> bool:
        """Whether all samples can be clipped at once. Two sizes tell the batch axis from others."""
        buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        try:
            for count in (2, 3):
                loss = partial(self._total, term, _repeated(batch, 0, count))
                clipping.all_at_once(loss, parameters, count, self.clip)
            batched = True
        except clipping.Unsupported as reason:
            self._drop_gradients()
            log.warning(f"privacy: {term.stream} runs one sample at a time, since {reason}")
            clipping.of_one_sample(partial(self._total, term, _repeated(batch, 0)), parameters, 1)
            batched = False
        for name, buffer in self.model.named_buffers():
            if not torch.equal(buffer, buffers[name]):
                raise InputError(f"privacy: the buffer {name} learns from the data without noise")
        return batched

    def _clipped(
        self, term: Term, batch: Batch, parameters: list[Tensor]
    ) -> Iterator[clipping.Gradients]:
        count = len(batch["weight"])
        if self._batched[term.stream]:
            loss = partial(self._total, term, batch)
            yield clipping.all_at_once(loss, parameters, count, self.clip)
            return
        for index in range(count):
            loss = partial(self._total, term, _repeated(batch, index))
            yield clipping.of_one_sample(loss, parameters, self.clip)

    def _require_same_parameters(self, term: Term, reached: set[Tensor]) -> None:
        # Only these get noise, so the set must say nothing about the batch.
        if self._reached.setdefault(term.stream, reached) != reached:
            raise ModelyardError(
                f"privacy: the loss on {term.stream} uses other parameters from batch to batch"
            )

    def _release(
        self, term: Term, sums: clipping.Gradients, seed: tuple[int, int]
    ) -> clipping.Gradients:
        """Sum over ranks, add the noise once, and divide by the expected batch size."""
        noise = self._noise.take(self._draw(term, seed)).mul_(self.budget.noise * self.clip)
        parts = noise.split([total.numel() for total in sums.values()])
        expected = self.budget.rates[term.stream] * self._sizes[term.stream]
        # Applied here, since clipping would undo it.
        weight = max(term.weight.values()) if isinstance(term.weight, Mapping) else term.weight
        released = {}
        for (parameter, total), part in zip(sums.items(), parts, strict=True):
            if self.world.size > 1:
                dist.all_reduce(total := total.contiguous())
            released[parameter] = part.view(total.shape).add_(total)
        noise.mul_(weight / expected)  # and so each part of it
        return released


def _add(sums: clipping.Gradients, more: clipping.Gradients) -> None:
    for parameter, gradient in more.items():
        sums[parameter] = sums[parameter].add_(gradient) if parameter in sums else gradient


def _repeated(batch: Any, index: int, count: int = 1) -> Any:
    """A batch that holds one sample of this one, so many times."""
    if isinstance(batch, Mapping):
        return {key: _repeated(value, index, count) for key, value in batch.items()}
    if isinstance(batch, Tensor):  # a list of indices would make the host wait for the device
        return torch.cat([batch[index : index + 1]] * count)
    return [batch[index]] * count
