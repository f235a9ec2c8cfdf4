"""Every task's step on a CUDA device, on drawn data and random models of real size."""

import json
import os
import random
import sys
from pathlib import Path

import gan_step
import numpy as np
import operators
import privacy
from classify import best
from harness import HERE, PROBE, SMOKE, alternate, hardware, main, measure, peer
from PIL import Image
from results import ratio

from modelyard.data.threads import thread_pool
from modelyard.tasks.operator.model.prior import PriorShape

sys.path.insert(0, str(HERE.parent / "tests/helpers"))
import gan_helpers
import vlm_helpers

MODEL, BATCH, STEPS = ("test_resnet", 4, 4) if SMOKE else ("resnet50", 128, 240)


def rate(steps: int, *command: object, status: int = 0) -> float:
    """Samples a second. With the cache off, every image is decoded whenever it is used."""
    settings = [f"PROBE_STEPS={steps}", "MODELYARD_CACHE_GB=0"]
    return measure("env", *settings, *command, status=status).result["rate"]


def ours(steps: int, *arguments: object) -> float:
    return rate(steps, *PROBE, *arguments, status=143)


def photo(path: Path, seed: int) -> Path:
    """Of ImageNet's usual size, with enough grain for its usual 100 kB."""
    rng = np.random.default_rng(seed)
    blobs = Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8))
    pixels = np.asarray(blobs.resize((500, 375))) + rng.normal(0, 18, (375, 500, 1))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return path


def photos(folder: Path, count: int) -> list[Path]:
    with thread_pool() as pool:
        return list(pool.map(lambda n: photo(folder / f"{n}.jpg", n), range(count)))


def _resnet(scratch: Path, compiled: bool) -> None:
    if not (data := scratch / "photos").exists():
        drawn = photos(scratch / "drawn", 4 * BATCH)
        for number in range((STEPS + 20) * BATCH):  # so that no epoch ends
            (folder := data / "train" / str(number % 10)).mkdir(parents=True, exist_ok=True)
            os.link(drawn[number % len(drawn)], folder / f"{number}.jpg")
    train = ["train", data / "train", f"task.model={{name: {MODEL}, pretrained: false}}"]
    train += [f"train.batch_size={BATCH}", f"runtime.compile={compiled}"]
    train += ["task.data.scan=false", "task.data.val_fraction=0"]
    flags = [f"--model={MODEL}", f"--batch={BATCH}", "--random", *["--compile"] * compiled]
    contestants = {
        "timm": lambda: rate(STEPS, *best("timm", data, *flags)),
        "modelyard": lambda: ours(STEPS, *train),
        "modelyard, no loading": lambda: ours(STEPS, "--no-loading", *train),
    }
    rates = alternate(MODEL, "images/s", contestants, 1)
    ratio("speed over timm", rates["modelyard"] / rates["timm"], "1.3")
    ratio("speed over no loading", rates["modelyard"] / rates["modelyard, no loading"], "0.95")


def resnet(scratch: Path) -> None:
    """ResNet-50 from JPEGs at batch 128, neither side compiled"""
    _resnet(scratch, compiled=False)


def compiled(scratch: Path) -> None:
    """ResNet-50 from JPEGs at batch 128, both sides compiled"""
    _resnet(scratch, compiled=True)


def _smolvlm(folder: Path) -> Path:
    """SmolVLM-256M's architecture, with a token for each byte."""
    text = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "head_dim": 64}
    text |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49280}
    tower = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
    tower |= {"num_attention_heads": 12, "patch_size": 16, "image_size": 512}
    config, processor = vlm_helpers.tiled("idefics3", *(() if SMOKE else (text, tower, 4)))
    vlm_helpers.hf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def lora(scratch: Path) -> None:
    """rank-8 adapters on SmolVLM-256M's shape, batch 16; an image and 60 to 400 tokens a record"""
    (batch, steps), rng = (2, 4) if SMOKE else (16, 32), random.Random(0)
    model, records = _smolvlm(scratch / "SmolVLM"), scratch / "records.json"

    def chat(picture: Path) -> object:
        turns = ("<image>" + "q" * rng.randint(20, 100), "a" * rng.randint(40, 300))
        return vlm_helpers.chat(*turns, images=[str(picture)])

    records.write_text(json.dumps([*map(chat, photos(scratch / "charts", batch * (steps + 1)))]))
    train = ["train", HERE.parent / "recipes/chartqa.yaml", f"task.model.name={model}"]
    train += [f"task.data.train={records}", "task.data.val=null", f"train.batch_size={batch}"]
    train += [f"train.micro_batch_size={batch}", "task.data.val_fraction=0"]  # as the peer
    trainer = [*peer("vlm_trainer.py"), model, records, f"--batch={batch}", "--grouped"]
    trainer += ["--bf16"] * (hardware()["precision"] == "bf16")
    contestants = {
        "Trainer": lambda: rate(steps, *trainer),
        "modelyard": lambda: ours(steps, *train),
    }
    rates = alternate("SmolVLM", "records/s", contestants, 1)
    ratio("speed over Trainer", rates["modelyard"] / rates["Trainer"], "2")


def private(scratch: Path) -> None:
    """a private step of ResNet-18 with GroupNorm, 128 px, batch 32, fp32"""
    steps, sides = 3 if SMOKE else 96, ("modelyard", "Opacus, default")
    contestants = {
        side: lambda side=side: rate(steps, *privacy.command(side, scratch / "peak", scratch))
        for side in sides
    }
    rates = alternate("ResNet-18", "images/s", contestants, 1)
    ratio("speed over Opacus", rates[sides[0]] / rates[sides[1]], "1")


def gan(scratch: Path) -> None:
    """the full-size generator on 288x160 crops, batch 16: two cycles of lazy R1, in turns"""
    size, batch, width = ((16, 8), 4, 2) if SMOKE else ((288, 160), 16, 64)
    for split in ("train", "val"):
        crops = {f"{n:03}": gan_helpers.body(n, size) for n in range(batch)}
        gan_helpers.write_tar(scratch / f"crops/{split}/out-000000.tar", crops)
    network = {"width": width, "max_multiplier": 8, "embedding": False}
    task = {"type": "anonymize", "data": str(scratch / "crops"), "image_size": list(size)}
    task |= {"generator": network, "discriminator": network, "metrics": {"during": []}}
    gan_step.race(f"width {width}", {"task": task, "train": {"batch_size": batch}}, 2)


def operator(_: Path) -> None:
    """a step of a prior of Kandinsky's size, at batch 16, with the embeddings given"""
    shape = operators.SMALL if SMOKE else PriorShape(20, 2048, 32, operators.EMBEDDING)
    operators.race(shape, repeats=5, in_a_row=10)


if __name__ == "__main__":
    if hardware()["device"] != "cuda" and not SMOKE:
        sys.exit("torch finds no CUDA device")
    main(resnet, compiled, lora, private, gan, operator)
