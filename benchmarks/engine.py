"""What the engine adds to a step, against a bare PyTorch loop on the same model and tensors."""

import itertools
import logging
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import timm
import torch
from harness import SMOKE, alternate, main
from results import ratio
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import modelyard
from modelyard.tasks import registry

BATCH, ROWS, WARM_UP = 32, 4096, 10


def perceptron() -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )


def resnet() -> nn.Module:
    return timm.create_model("test_resnet", num_classes=10).to(memory_format=torch.channels_last)


def bare(build: Callable[[], nn.Module], x, y, steps: int, loader: bool) -> float:
    """Fused AdamW and no schedule, log or checkpoint. Without `loader`, tensors are indexed."""
    model = build()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def epoch():
        if loader:
            return DataLoader(TensorDataset(x, y), BATCH, shuffle=True)
        return ((x[rows], y[rows]) for rows in torch.randperm(len(x)).split(BATCH))

    batches, starts = itertools.chain.from_iterable(iter(epoch, None)), []
    for inputs, labels in itertools.islice(batches, WARM_UP + steps + 1):
        starts.append(time.perf_counter())
        cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return 1e3 * (starts[-1] - starts[WARM_UP]) / steps


def ours(build: Callable[[], nn.Module], x, y, steps: int) -> float:
    """A whole run with its defaults, timed from one step to another."""
    starts = {}

    class Plain(modelyard.Task):
        def build(self, load):
            return build()

        def streams(self):
            return {"train": modelyard.TensorStream(x=x, y=y)}

        def plan(self, step):
            starts[step] = time.perf_counter()
            return [modelyard.Update("main", [modelyard.Term("train", self.loss)])]

        def loss(self, batch):
            losses = cross_entropy(self.model(batch["x"]), batch["y"], reduction="none")
            return {"loss": (losses @ batch["weight"], batch["weight"].sum())}

    registry.task_class = lambda name: Plain
    config = {"task": {"type": "plain"}, "train": {"steps": WARM_UP + steps + 1}}
    config["runtime"] = {"device": "cpu", "precision": "fp32", "convolution": "direct"}
    with tempfile.TemporaryDirectory() as run:
        modelyard.train(config, run)
    return 1e3 * (starts[WARM_UP + steps] - starts[WARM_UP]) / steps


def step(_: Path) -> None:
    """the engine's cost on tiny models, at batch 32"""
    logging.getLogger("modelyard").setLevel(logging.WARNING)
    for build, shape, steps in ((resnet, (3, 32, 32), 60), (perceptron, (64,), 600)):
        size = sum(parameter.numel() for parameter in build().parameters())
        work = build, torch.randn(ROWS, *shape), torch.randint(10, (ROWS,)), 2 if SMOKE else steps
        what = f"a {build.__name__} of {size:,} parameters"
        contestants = {
            "modelyard": partial(ours, *work),
            "bare loop, DataLoader": partial(bare, *work, loader=True),
            "bare loop, indexing": partial(bare, *work, loader=False),
        }
        took = alternate(what, "ms a step", contestants, 9)
        for name in list(took)[1:]:
            ratio(f"{what}, time over the {name}", took["modelyard"] / took[name], "under 1.15")


if __name__ == "__main__":
    main(step)
