"""A GAN step at equal arithmetic, against plain fp32 eager loops on the same networks."""

import copy
import time
from pathlib import Path

import torch
from harness import SMOKE, main
from results import ratio, record
from torch.nn.functional import softplus

import modelyard
from modelyard import console
from modelyard.engine.trainer import Trainer, launched
from modelyard.tasks.inpaint.model.conditioning import normalise
from modelyard.tasks.inpaint.task import InpaintTask

CYCLE = 16  # steps, of which one has R1


class PlainLoop:
    """The same networks and losses, eager, in fp32, with one discriminator pass for each input."""

    def __init__(self, model: torch.nn.Module, careful: bool) -> None:
        self.model, self.careful = model, careful
        self.g, self.d = self.model.generator, self.model.discriminator
        self.average = copy.deepcopy(self.g).requires_grad_(False)
        self.optimizers = {
            network: torch.optim.Adam(network.parameters(), 0.002, (0.0, 0.99), fused=careful)
            for network in (self.g, self.d)
        }

    def descend(self, network: torch.nn.Module, loss: torch.Tensor) -> None:
        self.model.zero_grad()
        loss.mean().backward()
        self.optimizers[network].step()

    def step(self, number: int, batch: dict) -> None:
        inputs, lazy = self.model.inputs(batch), number % 16 == 0
        real = normalise(batch["image"]).requires_grad_(lazy)
        with torch.set_grad_enabled(not self.careful):
            fake = self.g(inputs, batch["z"][:, 0]).detach()
        score = self.d(inputs, real)[0][0]
        loss = softplus(-score) + softplus(self.d(inputs, fake)[0][0]) + 0.001 * score.square()
        if lazy:
            (gradient,) = torch.autograd.grad(score.sum(), real, create_graph=True)
            loss = loss + 0.3 * 8 * gradient.square().sum((1, 2, 3))
        self.descend(self.d, loss)
        self.d.requires_grad_(not self.careful)
        self.descend(self.g, softplus(-self.d(inputs, self.g(inputs, batch["z"][:, 1]))[0][0]))
        self.d.requires_grad_(True)
        for mean, live in zip(self.average.parameters(), self.g.parameters(), strict=True):
            mean.lerp_(live.detach(), 0.002)


def stylegan(data: Path, width: int, batch_size: int) -> dict:
    network = {"width": width, "max_multiplier": 4}
    task = {
        "type": "anonymize",
        "data": str(data / "person_crops"),
        "image_size": [72, 40],
        "generator": network | {"z_size": 64, "w_size": 64},
        "discriminator": network,
        "loss": {"r1": 0.3},
        "metrics": {"during": []},
    }
    return {"task": task, "train": {"batch_size": batch_size}}


def race(what: str, settings: dict, cycles: int) -> None:
    config = modelyard.load_config(settings)
    with launched(InpaintTask, config, None) as launch:
        task, hardware, trainer = launch.task, launch.hardware, Trainer(launch)
        trainer.learner.model.train()
        batches = trainer.loaders.take(["train"], {})
        batch = trainer.learner.distributed.to_device(batches["train"][0].batch)

        def plain(careful: bool) -> PlainLoop:
            model = task.build(load=True).to(hardware.device, memory_format=torch.channels_last)
            return PlainLoop(model, careful)

        def ours(number: int, _: dict) -> None:
            trainer.learner.step(number, task.plan(number), batches, 1)

        contestants = {"modelyard": ours, "plain": plain(False).step, "careful": plain(True).step}
        seconds = {name: [] for name in contestants}
        for number in range(2 if SMOKE else cycles * CYCLE + 1):
            for name, take in contestants.items():
                began = time.perf_counter()
                take(number, batch)
                torch.get_device_module(hardware.device.type).synchronize()
                seconds[name].append(time.perf_counter() - began)
        trainer.loaders.close()
    rates = {}
    for name, (_, *taken) in seconds.items():
        whole = [taken[start : start + CYCLE] for start in range(0, len(taken), CYCLE)]
        each = [len(batch["weight"]) * len(cycle) / sum(cycle) for cycle in whole]
        rates[name] = record(f"{what}: {name}", "images/s", *each)
    target = "2" if hardware.precision == "bf16" else "1.2"
    ratio(f"{what}: speed over plain", rates["modelyard"] / rates["plain"], target)
    ratio(f"{what}: speed over careful", rates["modelyard"] / rates["careful"])


def step(data: Path) -> None:
    """whole cycles of lazy R1, in turns; `careful` freezes idle weights and fuses Adam"""
    race("8 to 32 channels, batch 8", stylegan(data, 8, 8), 5)
    race("64 to 256 channels, batch 4", stylegan(data, 64, 4), 1)


if __name__ == "__main__":
    console.owns_process = True  # Every side then gets the allocator setting of the command.
    main(step)
