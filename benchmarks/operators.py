"""Operators: their speed against diffusers' 81-token prior, which pOps trains, and their scores."""

import csv
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import harness
import torch
from harness import SMOKE
from PIL import Image
from results import ratio, record
from torch import Tensor, nn
from transformers import AutoImageProcessor, SiglipVisionModel

from modelyard import console, hub
from modelyard.engine.device.hardware import without_cudnn_attention
from modelyard.tasks.operator.config import SIGLIP
from modelyard.tasks.operator.data.pairs import build_pairs
from modelyard.tasks.operator.model import diffusion
from modelyard.tasks.operator.model.prior import Prior, PriorShape
from modelyard.tasks.operator.scores import SCORES

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BATCH, STEPS, EMBEDDING = 1 if SMOKE else 16, 2000, 768
RECIPE = harness.HERE.parent / "recipes/texture.yaml"
MODES = ("texture", "scene", "union", "instruct")
SMALL = PriorShape(layers=2, width=128, heads=4, embedding=EMBEDDING)  # the recipe's

Step = Callable[[Tensor], None]
"""One optimiser step on embeddings (B, 3, D): two conditions and the target."""


def timed(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - began


def stepper(model: nn.Module, predict: Callable[[Tensor, Tensor], Tensor], fused: bool) -> Step:
    optimizer = torch.optim.AdamW(model.to(DEVICE).parameters(), 1e-5, fused=fused)

    def step(rows: Tensor) -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=rows.is_cuda):  # as `auto` picks
            predicted = predict(rows, torch.randint(1000, (len(rows),), device=DEVICE))
        nn.functional.mse_loss(predicted.float(), rows[:, 2]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()

    return step


def ours(shape: PriorShape) -> Step:
    with DEVICE:
        model = Prior(shape)

    def predict(rows: Tensor, times: Tensor) -> Tensor:
        noisy = diffusion.noised(rows[:, 2], torch.randn_like(rows[:, 2]), times)
        with without_cudnn_attention():  # as in a run
            return model(noisy, times, rows[:, :2])

    return stepper(model, predict, fused=True)


def peer(shape: PriorShape, fused: bool) -> Step:
    library = hub.import_diffusers("diffusers", "The peer")
    with DEVICE:
        model = library.PriorTransformer(
            shape.heads, shape.width // shape.heads, shape.layers, EMBEDDING
        )
    scheduler = library.DDPMScheduler(beta_schedule="squaredcos_cap_v2", prediction_type="sample")

    def predict(rows: Tensor, times: Tensor) -> Tensor:
        noisy = scheduler.add_noise(rows[:, 2], torch.randn_like(rows[:, 2]), times)
        states = nn.functional.pad(rows[:, :2], (0, 0, 0, 75))
        mask = (torch.arange(77, device=DEVICE) < 2).expand(len(rows), -1)
        return model(noisy, times, torch.zeros_like(noisy), states, mask).predicted_image_embedding

    return stepper(model, predict, fused)


def race(shape: PriorShape, repeats: int, in_a_row: int = 1) -> None:
    """With several steps `in_a_row`, the host runs ahead of a GPU, as it does in training."""
    rows = torch.randn(BATCH, 3, EMBEDDING, device=DEVICE)
    what = f"{shape.layers} layers of width {shape.width}"
    steps = {"ours": ours(shape), "peer": peer(shape, False), "peer, fused": peer(shape, True)}
    for each in steps.values():
        each(rows)

    def seconds_a_step(step: Step) -> float:
        return timed(lambda: [step(rows) for _ in range(in_a_row)]) / in_a_row

    contestants = {name: partial(seconds_a_step, each) for name, each in steps.items()}
    seconds = harness.alternate(what, "s", contestants, repeats)
    took = seconds.pop("ours")
    ratio(f"{what}: speed over the faster", min(seconds.values()) / took, "5")


def step(_: Path) -> None:
    """seconds of a training step at batch 16, with the embeddings given"""
    race(SMALL, 45)
    for shape in (
        () if SMOKE else (PriorShape(20, 256, 4, EMBEDDING), PriorShape(4, 768, 12, EMBEDDING))
    ):
        race(shape, 3)


def table(path: Path) -> list[list[Path]]:
    with path.open(encoding="utf-8-sig") as file:
        return [[path.parent / cell for cell in row] for row in list(csv.reader(file))[1:]]


def compare(seconds: float, pairs: Path) -> None:
    """Against a loop that encodes both inputs and the target of each sample at each step."""
    tower = SiglipVisionModel.from_pretrained(SIGLIP, use_kernels=False).to(DEVICE).eval()
    processor, train = AutoImageProcessor.from_pretrained(SIGLIP), peer(SMALL, fused=True)
    rows = table(pairs / "train.csv")

    def one(batch: int) -> None:
        images = [Image.open(path) for row in rows[:batch] for path in row]
        with torch.no_grad():
            embeddings = tower(**processor(images, return_tensors="pt").to(DEVICE)).pooler_output
        train(embeddings.view(batch, 3, -1))

    one(1)
    record(f"modelyard, {STEPS:,} steps of {BATCH} with all validation", "s", seconds)
    for batch in {BATCH, 1}:  # pOps' default is 1, at which it sees a sixteenth of the samples
        whole = STEPS * min(timed(one, batch) for _ in range(1 if SMOKE else 2))
        record(f"peer, batch {batch}: {STEPS:,} times its faster step of two", "s", whole)
        ratio(f"speed over the peer at batch {batch}", whole / seconds, "10" * (batch == BATCH))


def trained(pairs: Path) -> float:
    length = f"train.steps={2 if SMOKE else STEPS}", f"train.batch_size={BATCH}"
    command = *harness.MODELYARD, "train", RECIPE, f"task.data={pairs}", *length
    return harness.measure(*command).seconds


def run(data: Path) -> None:
    """the texture recipe for 2,000 steps, whole, with an empty cache"""
    with tempfile.TemporaryDirectory() as scratch:
        build_pairs("texture", data / "objects", data / "textures", pairs := Path(scratch, "pairs"))
        compare(trained(pairs), pairs)


def scored(title: str, *arguments: object, recipe: Path = RECIPE) -> dict[str, float]:
    """Trains a recipe with an empty cache, and records its test scores with their baselines."""
    run = harness.measure(
        *harness.MODELYARD, "train", recipe, *arguments, *["train.steps=2"] * SMOKE
    )
    scores = run.result.get("test", run.result["val"])
    record(f"{title}: time", "s", run.seconds)
    record(f"{title}: held out", "targets", scores["count"])
    for name, value in scores.items():
        if name.startswith(tuple(SCORES)):
            record(f"{title}: {name}", "", value)
    return scores


def mixed(data: Path) -> None:
    """one operator that paints an object or places it, as a text says, against its shortcut"""
    with tempfile.TemporaryDirectory() as scratch:
        size = {"per_object": 1, "held_out": 3} if SMOKE else {"per_object": 6, "held_out": 72}
        build_pairs(
            "mixed", data / "objects", data / "textures", pairs := Path(scratch, "p"), **size
        )
        scores = scored("mixed", f"task.data={pairs}", recipe=RECIPE.with_name("mixed.yaml"))
    gain = scores["retrieval_accuracy"] - scores["retrieval_accuracy_of_linear_shortcut"]
    record("gain over the shortcut", "points", 100 * gain, target="5")


def named_objects(objects: Path, folder: Path) -> None:
    """The cut-outs on white, in pOps' layout for instruct."""
    with (objects / "objects.csv").open(encoding="utf-8") as file:
        for number, row in enumerate(list(csv.DictReader(file))[:: 30 if SMOKE else 1]):
            cutout = Image.open(objects / row["cutout"])
            image = Image.new("RGB", (max(cutout.size),) * 2, "white")
            image.paste(
                cutout,
                ((image.width - cutout.width) // 2, (image.height - cutout.height) // 2),
                cutout,
            )
            (split := folder / row["split"]).mkdir(parents=True, exist_ok=True)
            image.save(split / f"{row['category'].replace(' ', '_')}_{number}.jpg", quality=95)


def modes(data: Path) -> None:
    """the texture recipe on each of pOps' folder layouts, with the mode's own views and dropout"""
    size = {"per_object": 1, "held_out": 3} if SMOKE else {"held_out": 18}
    for mode in MODES:
        with tempfile.TemporaryDirectory() as scratch:
            folder, options = Path(scratch, mode), []
            if mode == "instruct":
                named_objects(data / "objects", folder)
                options = [
                    "task.adjectives=[rusty, golden, frozen, wooden]",
                    "task.styles=[sketch, statue]",
                ]
                options += [
                    "task.sampling.guidance=1",
                    "optimizer.lr=1e-3",
                    "evaluation.final=last",
                ]
            else:
                textures = data / "textures" if mode == "texture" else None
                build_pairs(mode, data / "objects", textures, folder, **size)
            scored(mode, f"task.mode={mode}", f"task.data={folder}", *options)


if __name__ == "__main__":
    console.owns_process = True  # Every side then gets the allocator setting of the command.
    harness.main(step, run, mixed, modes)
