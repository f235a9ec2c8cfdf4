"""One epoch of webdataset alone: with_webdataset.py pillow|tensors SHARDS WORKERS. Prints JSON."""

import json
import sys
import time
from pathlib import Path

import torch
import webdataset
from torchvision.transforms import InterpolationMode, v2

kind, folder, workers = sys.argv[1], sys.argv[2], int(sys.argv[3])
torch.set_num_threads(1)
began = time.perf_counter()
crop = v2.RandomResizedCrop(224, (0.35, 1), interpolation=InterpolationMode.BICUBIC)
steps = [crop, v2.RandomHorizontalFlip()]
# torchvision's guide recommends cropping uint8 tensors.
steps = [v2.PILToTensor(), *steps] if kind == "tensors" else [*steps, v2.PILToTensor()]
tars = sorted(map(str, Path(folder).glob("*.tar")))
dataset = webdataset.WebDataset(tars, shardshuffle=100).shuffle(1000).decode("pil")
dataset = dataset.to_tuple("jpg", "cls").map_tuple(v2.Compose(steps), None)
total = sum(
    len(batch) for batch, _ in torch.utils.data.DataLoader(dataset, 32, num_workers=workers)
)
print(json.dumps({"rate": total / (time.perf_counter() - began)}))
