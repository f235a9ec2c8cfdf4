"""The inpainting GAN on person_crops. docs/generator.md has the method and the figures.

`quality` trains the recipe, unless GAN_RUN names a run of it. GAN_SHEET names a picture to write.
"""

import copy
import os
import statistics
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import torch
from harness import HERE, MODELYARD, main, measure
from PIL import Image
from torch.nn.functional import softplus

import modelyard
from modelyard.engine.setup import Setup, machine, open_task
from modelyard.metrics.distances import frechet_distance, kernel_distance
from modelyard.tasks.anonymize import extractors
from modelyard.tasks.anonymize.config import NetworksConfig
from modelyard.tasks.anonymize.cover.config import AnonymizeJob
from modelyard.tasks.anonymize.cover.methods import Coverer
from modelyard.tasks.anonymize.cover.regions import from_mask
from modelyard.tasks.anonymize.networks import normalise
from modelyard.tasks.anonymize.painter import Painter
from modelyard.tasks.anonymize.sources import open_split
from modelyard.tasks.anonymize.stream import CropStream, Needs
from modelyard.tasks.anonymize.task import Anonymize

RECIPE = HERE.parent / "recipes/person_crops.yaml"
SMOKE = bool(os.environ.get("BENCH_SMOKE"))


def our_blur(image: np.ndarray, hole: np.ndarray) -> np.ndarray:
    job = AnonymizeJob(method="blur", bodies={"margin": 0})
    Coverer(job)(image := image.copy(), [from_mask("bodies", hole, 1)], "crop")
    return image


FILLS = {
    "OpenCV, Telea": lambda x, hole: cv2.inpaint(x, np.uint8(hole), 3, cv2.INPAINT_TELEA),
    "OpenCV, Navier-Stokes": lambda x, hole: cv2.inpaint(x, np.uint8(hole), 3, cv2.INPAINT_NS),
    "mean of the surroundings": lambda x, hole: x[~hole].mean(0).round(),
    "mean of the person": lambda x, hole: x[hole].mean(0).round(),
    "the anonymiser's blur": our_blur,
    "DeepPrivacy2's blur": lambda x, _: cv2.GaussianBlur(x, (21, 21), 7),
    "DeepPrivacy2's blur, to scale": lambda x, _: cv2.GaussianBlur(x, (0, 0), 7 * len(x) / 288),
}


def quality(data: Path) -> None:
    """DINOv2 distances of filled val crops from the real ones, on the same holes."""
    with tempfile.TemporaryDirectory() as folder:
        run = Path(os.environ.get("GAN_RUN", folder))
        if "GAN_RUN" not in os.environ:
            short = ["train.steps=2", "task.metrics.final=[]"] * SMOKE
            trained = measure(
                *MODELYARD, "train", RECIPE, f"task.data={data}", *short, "--out", run
            )
            print(f"  trained in {trained.seconds:.0f} s")
        painter = Painter.open(run)
    stream = CropStream(open_split(str(data), "val"), Needs(painter.size), 0)
    crops = [stream.crop(index) for index in range(4 if SMOKE else len(stream))]
    images, holes = np.stack([c["image"] for c in crops]), ~np.stack([c["mask"] for c in crops])
    filled = {
        name: np.uint8(
            [np.where(h[..., None], fill(x, h), x) for x, h in zip(images, holes, strict=True)]
        )
        for name, fill in FILLS.items()
    }
    for draw in range(3):
        seeds = range(draw * len(crops), (draw + 1) * len(crops))
        filled[f"generator, draw {draw}"] = painter.paint(images, holes, seeds)
    if sheet := os.environ.get("GAN_SHEET"):
        rows = [np.hstack(each[:16]) for each in (images, *filled.values())]
        Image.fromarray(np.vstack(rows).repeat(2, 0).repeat(2, 1)).save(sheet)

    dinov2 = extractors.load("dinov2", NetworksConfig(), painter.size)

    def features(pixels: np.ndarray) -> torch.Tensor:
        pictures = normalise(torch.from_numpy(pixels).movedim(3, 1))
        return torch.cat([dinov2(part) for part in pictures.split(20)])

    real, found = features(images), {}
    for name, pixels in filled.items():
        found[name] = features(pixels)
        pair = real.numpy(), found[name].numpy()
        print(f"  {name}: KID {kernel_distance(*pair):.2f}, FD {frechet_distance(*pair):.0f}")
    draws = [f"generator, draw {draw}" for draw in range(2)]
    apart = dinov2.distance(*(found[name] for name in draws)).mean()
    levels = np.abs(filled[draws[0]].astype(int) - filled[draws[1]])[holes].mean()
    print(f"  two seeds: cosine distance {apart:.3f}, {levels:.1f} grey levels in the hole")
    print(f"  two real crops: cosine distance {dinov2.distance(real, real.roll(1, 0)).mean():.3f}")


class PlainLoop:
    """The same networks and losses, eager, in fp32, with one discriminator pass for each input."""

    def __init__(self, model: torch.nn.Module, careful: bool) -> None:
        self.model, self.careful = copy.deepcopy(model), careful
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
        scene, lazy = self.model.scene(batch), number % 16 == 0
        real = normalise(batch["image"]).requires_grad_(lazy)
        with torch.set_grad_enabled(not self.careful):
            fake = self.g(scene, batch["z"][:, 0]).detach()
        score = self.d(scene, real)[0][0]
        loss = softplus(-score) + softplus(self.d(scene, fake)[0][0]) + 0.001 * score.square()
        if lazy:
            (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
            loss = loss + 0.3 * 8 * slope.square().sum((1, 2, 3))
        self.descend(self.d, loss)
        self.d.requires_grad_(not self.careful)
        self.descend(self.g, softplus(-self.d(scene, self.g(scene, batch["z"][:, 1]))[0][0]))
        self.d.requires_grad_(True)
        for mean, live in zip(self.average.parameters(), self.g.parameters(), strict=True):
            mean.lerp_(live.detach(), 0.002)


def step(data: Path) -> None:
    """Images/s of the recipe's networks at batch 8, over whole cycles of lazy R1, step by step."""
    overrides = ["task.metrics.final=[]", "task.loss.reconstruction=0", "train.batch_size=8"]
    config = modelyard.load_config(RECIPE, [f"task.data={data}", *overrides])
    with machine(config) as (world, hardware):
        task = open_task(Anonymize, config, world)
        setup = Setup(task, world, hardware, fresh=True)
        setup.learner.model.train()
        batches = setup.feed.sample(["train"])
        batch = setup.learner.placed.to_device(batches["train"][0].batch)
        plain, careful = PlainLoop(task.model, False), PlainLoop(task.model, True)
        contestants = {
            f"ours, {hardware.precision}": lambda n: setup.learner.step(
                n, task.plan(n), batches, 1
            ),
            "plain": lambda n: plain.step(n, batch),
            "plain, with frozen idle weights and fused Adam": lambda n: careful.step(n, batch),
        }
        seconds = {name: [] for name in contestants}
        for number in range(2 if SMOKE else 33):
            for name, take in contestants.items():
                began = time.perf_counter()
                take(number)
                torch.get_device_module(hardware.device.type).synchronize()
                seconds[name].append(time.perf_counter() - began)
    for name, taken in seconds.items():
        print(f"  {name}: {8 / statistics.mean(taken[1:]):.3g}")


if __name__ == "__main__":
    main({"quality": quality, "step": step})
