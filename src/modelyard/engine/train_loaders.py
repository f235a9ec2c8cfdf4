"""The training batches of each stream, from any draw on."""

import itertools
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any

from modelyard.data.loader import MicroBatch, load
from modelyard.data.sampler import Request, Sampler, Slot, derive_seed
from modelyard.data.stream import Stream
from modelyard.engine.config import Config
from modelyard.engine.device.hardware import Hardware
from modelyard.engine.distributed.world import World
from modelyard.engine.task import Update
from modelyard.errors import InputError


def streams_of(plan: Sequence[Update]) -> list[str]:
    return list(dict.fromkeys(term.stream for update in plan for term in update.terms))


class TrainLoaders:
    """A sampler for each stream, and loader workers once the stream is first drawn from."""

    def __init__(
        self,
        config: Config[Any],
        streams: Mapping[str, Stream],
        hardware: Hardware,
        world: World,
        wrap: Callable[[Sampler], Sampler] = lambda sampler: sampler,
    ) -> None:
        self.streams, self.hardware, self.world = streams, hardware, world
        self.samplers: dict[str, Sampler] = {}
        self._loaders: dict[str, Generator[MicroBatch, None, None]] = {}
        train = config.train
        if unknown := train.batch_sizes.keys() - streams.keys():
            raise InputError(f"train.batch_sizes names {sorted(unknown)}; there are {[*streams]}")
        for name, stream in streams.items():
            size, micro, group = train.batch_size_of(name), train.micro_limit, stream.group
            if not len(stream):
                raise InputError(f"the stream {name} has no samples")
            if size % group or (micro or group) < group:
                raise InputError(
                    f"the stream {name} joins samples in groups of {group}, so train.batch_size "
                    f"must be a multiple of {group}, and train.micro_batch_size at least {group}"
                )
            if stream.coupled and (micro or size) * world.data_size < size:
                raise InputError(
                    f"the loss on {name} compares all samples of a batch, so it cannot be "
                    "accumulated. Raise train.micro_batch_size, or lower the batch size."
                )
            seed = derive_seed(config.seed, "stream", name)
            sampler = Sampler(
                seed, len(stream), size, micro, group, world.data_rank, world.data_size
            )
            self.samplers[name] = wrap(stream.arrange(sampler))

    def take(self, names: Iterable[str], draws: dict[str, int]) -> dict[str, list[MicroBatch]]:
        """This rank's micro-batches of each named stream's next draw, which `draws` counts."""
        taken = {}
        for name in names:
            draw = draws.get(name, 0)
            if name not in self._loaders:
                requests = map(self.samplers[name].requests, itertools.count(draw))
                self._loaders[name] = load(
                    self.streams[name],
                    itertools.chain.from_iterable(requests),
                    self.hardware.workers,
                    pin=self.hardware.device.type == "cuda",
                )
            taken[name] = [next(self._loaders[name])]
            while not taken[name][-1].last:
                taken[name].append(next(self._loaders[name]))
            draws[name] = draw + 1
        return taken

    def count(
        self, batches: Mapping[str, list[MicroBatch]], totals: Counter[str]
    ) -> dict[tuple[str, int], str]:
        """Add a step's samples and tokens to `totals`. Returns why some samples were unreadable."""
        faults = {}
        for name, parts in batches.items():
            totals["samples"] += self.samplers[name].batch_size
            for part in parts:
                faults.update({(name, index): message for index, message in part.faults.items()})
                if "token_count" in part.batch:
                    # Estimate: this rank's tokens times the number of ranks with other samples.
                    totals["tokens"] += int(part.batch["token_count"]) * self.world.data_size
        return faults

    def first_batches(self, names: Iterable[str]) -> dict[str, list[MicroBatch]]:
        """Each named stream's very first micro-batch, for a trial."""
        taken = {}
        for name in names:
            stream, request = self.streams[name], self.samplers[name].requests(0)[0]
            if (
                self.hardware.device.type == "cpu"
            ):  # A CPU is slow, and has no memory limit to test.
                request = request._replace(slots=request.slots[: 2 * stream.group])
            taken[name] = list(load(stream, [request]))
        return taken

    def largest(self, names: Iterable[str], size: int, draw: int) -> dict[str, list[MicroBatch]]:
        """Each named stream's costliest micro-batch of at most `size` samples."""
        taken = {}
        for name in names:
            stream, sampler = self.streams[name], self.samplers[name]
            count = max(1, min(size, sampler.batch_size) // stream.group) * stream.group
            samples = itertools.islice(itertools.cycle(stream.largest(count)), count)
            request = Request([Slot(sample, sample) for sample in samples], draw)
            taken[name] = list(load(stream, [request]))
        return taken

    def close(self) -> None:
        """End the workers. The next `take` starts them again, wherever `draws` then stands."""
        while self._loaders:
            self._loaders.popitem()[1].close()
