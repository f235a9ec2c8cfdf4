"""What the engine does for `Task.prepare`: cached features, and long work on rank 0."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from modelyard.data.stream import Batch, Stream
from modelyard.engine.device.hardware import numerics
from modelyard.engine.device.timer import Timer
from modelyard.engine.features import FeatureCache, Features, digest
from modelyard.engine.inference import Inference
from modelyard.runs.table import read_csv, write_csv

T = TypeVar("T")

_MAX_CPU_BATCH, _MAX_GPU_BATCH = 32, 256


class EngineWorkbench:
    """Implements `Workbench`, which describes each method."""

    def __init__(self, inference: Inference, timer: Timer, folder: Path) -> None:
        self._inference, self._distributed = inference, inference.distributed
        self.device, self._timer, self._folder = inference.device, timer, folder

    @property
    def arithmetic(self) -> str:
        return f"{self._distributed.hardware.describe()} {numerics(self.device)}"

    def on_main(self, work: Callable[[Callable[[], None]], T]) -> T:
        inference = self._inference
        return inference.world.on_main(lambda: work(inference.signals.check), patient=True)

    def assign(self, tensors: Mapping[str, Tensor]) -> None:
        self._distributed.assign(tensors)

    def _write_table(
        self, name: str, rows: Iterable[Mapping[str, Any]], header: Sequence[str] = ()
    ) -> None:
        self.on_main(lambda _: write_csv(self._folder / f"{name}.csv", rows, header))

    def _read_table(self, name: str) -> list[dict[str, str]]:
        file = self._folder / f"{name}.csv"
        return self.on_main(lambda _: list(read_csv(file)) if file.exists() else [])

    def encode(
        self,
        title: str,
        stream: Stream,
        encoder: Callable[[Batch], Mapping[str, Tensor]],
        *,
        module: str | None,
        key: Callable[[int], str] | None,
        fp32: bool = False,
    ) -> Features:
        world, group = self._inference.world, stream.group
        weights = module and digest(self._distributed.model.get_submodule(module), self.device)
        table: Features = {}

        def store(start: int, features: Features) -> None:
            for name, rows in features.items():
                if name not in table:
                    table[name] = rows.new_zeros(len(stream), *rows.shape[1:])
                table[name][start : start + len(rows)] = rows

        def members(start: int) -> range:
            """The samples of a group see each other, so they are cached together."""
            return range(start, min(start + group, len(stream)))

        precision = self._inference.in_fp32() if fp32 else nullcontext()
        with precision, self._timer.spending("feature pass", within="preparation"):
            size = max(1, self._batch_size() // group) * group
            cache = FeatureCache(f"{weights} {self.arithmetic}", self.device, size)
            own, missing = range(world.rank * group, len(stream), world.size * group), list[int]()
            for start in own:
                if key and (cached := cache.get("\n".join(map(key, members(start))))):
                    store(start, cached)
                else:
                    missing += members(start)
            work = [missing[first : first + size] for first in range(0, len(missing), size)]
            work += [[]] * (max(world.gather(len(work))) - len(work))
            for chunk, loaded, outputs in self._inference.run(title, stream, work, encoder, size):
                outputs = {name: each.cpu() for name, each in outputs.items()}
                outputs["weight"] = loaded.batch["weight"]
                for row in range(0, len(chunk), group):
                    samples = members(chunk[row])
                    rows = slice(row, row + len(samples))
                    features = {
                        name: each[rows].contiguous().clone() for name, each in outputs.items()
                    }
                    store(samples.start, features)
                    if key and loaded.faults.keys().isdisjoint(samples):
                        cache.put("\n".join(map(key, samples)), features)
        if world.size > 1:
            places = torch.tensor([index for start in own for index in members(start)]).long()
            for theirs, part in world.gather((places, {k: v[places] for k, v in table.items()})):
                for name, values in part.items():
                    store(0, {name: values[:0]})
                    table[name][theirs] = values
        return table

    def _batch_size(self) -> int:
        size = self._inference.batch_size
        if self.device.type == "cpu":
            return min(size, _MAX_CPU_BATCH)
        return min(4 * size, _MAX_GPU_BATCH)  # Without gradients, a GPU holds a far larger batch.
