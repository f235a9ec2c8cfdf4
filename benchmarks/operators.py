"""Operators against diffusers' 81-token prior, which pOps trains.

python benchmarks/operators.py DATA [step] [run] [cold]

DATA holds objects/ and textures/. `run` and `cold` measure the same thing: `run` adds up parts
that it times, and `cold` times our whole run. BENCH_SMOKE=1 only proves that the script works.
"""

import csv
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import harness
import numpy as np
import torch
from diffusers import DDPMScheduler, PriorTransformer
from PIL import Image
from torch import Tensor, nn
from transformers import AutoImageProcessor, SiglipVisionModel

from modelyard.tasks.operator import diffusion
from modelyard.tasks.operator.config import SIGLIP, EncoderConfig
from modelyard.tasks.operator.encoder import Encoder
from modelyard.tasks.operator.pairs import build_pairs
from modelyard.tasks.operator.prior import Prior, Shape

SMOKE = os.environ.get("BENCH_SMOKE") == "1"
BATCH, STEPS, EMBEDDING = 1 if SMOKE else 16, 2000, 768
RECIPE = harness.HERE.parent / "recipes/texture.yaml"
SMALL = Shape(layers=2, width=128, heads=4, embedding=EMBEDDING)  # the recipe's

Step = Callable[[Tensor], None]
"""One optimiser step on embeddings (B, 3, D): two conditions and the target."""


def timed(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def stepper(model: nn.Module, predict: Callable[[Tensor, Tensor], Tensor], fused: bool) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=fused)

    def step(rows: Tensor) -> None:
        predicted = predict(rows, torch.randint(1000, (len(rows),)))
        nn.functional.mse_loss(predicted, rows[:, 2]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()

    return step


def ours(shape: Shape) -> Step:
    model = Prior(shape)

    def predict(rows: Tensor, times: Tensor) -> Tensor:
        noisy = diffusion.noised(rows[:, 2], torch.randn_like(rows[:, 2]), times)
        return model(noisy, times, rows[:, :2])

    return stepper(model, predict, fused=True)


def peer(shape: Shape, fused: bool) -> Step:
    model = PriorTransformer(shape.heads, shape.width // shape.heads, shape.layers, EMBEDDING)
    scheduler = DDPMScheduler(beta_schedule="squaredcos_cap_v2", prediction_type="sample")

    def predict(rows: Tensor, times: Tensor) -> Tensor:
        noisy = scheduler.add_noise(rows[:, 2], torch.randn_like(rows[:, 2]), times)
        states = nn.functional.pad(rows[:, :2], (0, 0, 0, 75))
        mask = (torch.arange(77) < 2).expand(len(rows), -1)
        return model(noisy, times, torch.zeros_like(noisy), states, mask).predicted_image_embedding

    return stepper(model, predict, fused)


def step(_: Path) -> None:
    """seconds of a training step at batch 16, with the embeddings given"""
    rows = torch.randn(BATCH, 3, EMBEDDING)
    larger = [(Shape(20, 256, 4, EMBEDDING), 3), (Shape(4, 768, 12, EMBEDDING), 3)]
    for shape, repeats in [(SMALL, 1)] if SMOKE else [(SMALL, 15), *larger]:
        print(f" {shape.layers} layers of width {shape.width}")
        steps = {"ours": ours(shape), "peer": peer(shape, False), "peer, fused": peer(shape, True)}
        for each in steps.values():
            each(rows)
        seconds = harness.alternate({n: partial(timed, s, rows) for n, s in steps.items()}, repeats)
        print(
            f"  {min(seconds['peer'], seconds['peer, fused']) / seconds['ours']:.1f} times as fast"
        )


def table(path: Path) -> list[list[Path]]:
    with path.open(encoding="utf-8-sig") as file:
        return [[path.parent / cell for cell in row] for row in list(csv.reader(file))[1:]]


def pictures(pairs: Path) -> list[Path]:
    return sorted({each for path in pairs.glob("*.csv") for row in table(path) for each in row})


def compare(seconds: float, pairs: Path) -> None:
    """Against a loop that encodes both inputs and the target of each sample at each step."""
    tower = SiglipVisionModel.from_pretrained(SIGLIP, use_kernels=False).eval()
    processor, train = AutoImageProcessor.from_pretrained(SIGLIP), peer(SMALL, fused=True)
    rows = table(pairs / "train.csv")

    def one(batch: int) -> None:
        images = [Image.open(path) for row in rows[:batch] for path in row]
        with torch.no_grad():
            embeddings = tower(**processor(images, return_tensors="pt")).pooler_output
        train(embeddings.view(batch, 3, -1))

    one(1)
    print(f"  ours, {STEPS:,} steps of {BATCH} with all validation: {seconds:,.0f} s")
    for batch in {BATCH, 1}:  # pOps' default is 1, at which it sees a sixteenth of the samples
        whole = STEPS * min(timed(one, batch) for _ in range(1 if SMOKE else 2))
        print(f"  peer, batch {batch}, from its faster step of two: {whole:,.0f} s")
        print(f"  {whole / seconds:.1f} times as fast")


def trained(pairs: Path, *more: str) -> float:
    length = f"train.steps={2 if SMOKE else STEPS}", f"train.batch_size={BATCH}"
    command = *harness.MODELYARD, "train", RECIPE, f"task.data={pairs}", *length, *more
    result = harness.measure(*command)
    print(f"  {result.result}")
    return result.seconds


def run(data: Path) -> None:
    """the texture recipe for 2,000 steps: timed on six pairs, plus the other pictures' encoding"""
    with tempfile.TemporaryDirectory() as scratch:
        pairs, few = Path(scratch, "pairs"), Path(scratch, "few")
        build_pairs("texture", data / "objects", data / "textures", pairs)
        few.mkdir()
        for name in ("train", "val"):
            # As many rows as the recipe has, so that validation takes as long.
            rows = table(pairs / f"{name}.csv")
            lines = [",".join(map(str, rows[n % (2 if SMOKE else 6)])) for n in range(len(rows))]
            (few / f"{name}.csv").write_text(
                "\n".join(["a,b,target", *lines[: 2 if SMOKE else None]])
            )
        seconds = trained(few)
        os.environ["MODELYARD_CACHE"] = str(Path(scratch, "cache"))
        encoder, rest = (
            Encoder(EncoderConfig(name=SIGLIP)),
            set(pictures(pairs)) - set(pictures(few)),
        )

        def encode(path: Path) -> None:
            encoder.pictures([np.asarray(Image.open(path))], torch.device("cpu"))

        each = np.mean([timed(encode, path) for path in sorted(rest)[: 2 if SMOKE else 21]][1:])
        print(f"  {seconds:.0f} s, plus {len(rest)} pictures at {each:.3f} s")
        compare(seconds + len(rest) * float(each), pairs)


def cold(data: Path) -> None:
    """the texture recipe for 2,000 steps, whole, with an empty cache"""
    with tempfile.TemporaryDirectory() as scratch:
        build_pairs("texture", data / "objects", data / "textures", pairs := Path(scratch, "pairs"))
        compare(trained(pairs), pairs)


if __name__ == "__main__":
    harness.main({"step": step, "run": run, "cold": cold})
