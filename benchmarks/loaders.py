"""One epoch of a loader alone: loaders.py ours|pillow|tensors SHARDS WORKERS. Prints JSON."""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import webdataset
from torchvision.transforms import InterpolationMode, v2

from modelyard.data.config import DataConfig
from modelyard.data.loader import load
from modelyard.data.order import Order
from modelyard.data.splits import open_splits
from modelyard.engine.hardware import Hardware, tuned
from modelyard.vision.config import AugmentConfig
from modelyard.vision.views import Augmented, Centres


def ours(shards: str, workers: int) -> Iterator[torch.Tensor]:
    with tuned(Hardware(torch.device("cpu"), "fp32", workers, threads=1), deterministic=False):
        images = open_splits(DataConfig(train=shards, val_fraction=0), 256).sets["train"]
        stream = Augmented(Centres(images, 224, 1, True), AugmentConfig(), steps=1, patch=8)
        order = Order(0, len(stream), 32)
        requests = [order.requests(draw)[0] for draw in range(len(stream) // 32)]
        yield from (loaded.batch["image"] for loaded in load(stream, requests, workers))


def theirs(shards: str, workers: int, tensors: bool) -> Iterator[torch.Tensor]:
    """With `tensors`, the crop runs on uint8 tensors, which torchvision's guide recommends."""
    crop = v2.RandomResizedCrop(224, (0.35, 1), interpolation=InterpolationMode.BICUBIC)
    steps = [crop, v2.RandomHorizontalFlip()]
    steps = [v2.PILToTensor(), *steps] if tensors else [*steps, v2.PILToTensor()]
    tars = sorted(map(str, Path(shards).glob("*.tar")))
    dataset = webdataset.WebDataset(tars, shardshuffle=100).shuffle(1000).decode("pil")
    dataset = dataset.to_tuple("jpg", "cls").map_tuple(v2.Compose(steps), None)
    yield from (batch for batch, _ in torch.utils.data.DataLoader(dataset, 32, num_workers=workers))


if __name__ == "__main__":
    kind, folder, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
    torch.set_num_threads(1)
    began = time.perf_counter()
    batches = ours(folder, count) if kind == "ours" else theirs(folder, count, kind == "tensors")
    total = sum(map(len, batches))
    print(json.dumps({"rate": total / (time.perf_counter() - began)}))
