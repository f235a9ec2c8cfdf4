"""What the classification peers share: their options, their data, and how they are scored.

All fine-tune the same pretrained model for three epochs at 224 px, with a random-resized
crop and a flip. Each prints a line a step, and then JSON. PROBE_STEPS ends it early.
"""

import argparse
import json
import os
import time

import torch
from stopwatch import Stopwatch
from torchvision.datasets import ImageFolder
from torchvision.transforms import InterpolationMode, v2

SIZE, EPOCHS, RATE, DECAY = 224, 3, 1e-3, 0.05
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BICUBIC = InterpolationMode.BICUBIC
EARLY_STEPS = (6, 12)


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--tuned", action="store_true", help="channels-last and a fused optimiser")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--random", action="store_true", help="no pretrained weights")
    parser.add_argument("--scores", choices=("none", "last", "curve"), default="none")
    chosen = parser.parse_args()
    chosen.layout = torch.channels_last if chosen.tuned else torch.contiguous_format
    torch.manual_seed(chosen.seed)
    return chosen


def images(data: str, split: str) -> ImageFolder:
    """Transforms run on uint8 tensors, as torchvision's guide recommends."""
    view = [v2.RandomResizedCrop(SIZE, (0.35, 1), interpolation=BICUBIC), v2.RandomHorizontalFlip()]
    if split == "val":
        view = [v2.Resize(round(SIZE / 0.95), BICUBIC), v2.CenterCrop(SIZE)]
    steps = [v2.PILToTensor(), *view, v2.ToDtype(torch.float32, True), v2.Normalize(MEAN, STD)]
    return ImageFolder(f"{data}/{split}", v2.Compose(steps))


class Curve(Stopwatch):
    """Accuracy against the time since the command began. A point pays for its own scoring only."""

    def __init__(self, chosen: argparse.Namespace, steps_an_epoch: int) -> None:
        super().__init__()
        self.options, self.points = chosen, []
        self.began = float(os.environ.get("BENCH_BEGAN", time.time()))
        ends = [steps_an_epoch * epoch for epoch in range(1, EPOCHS + 1)]
        self.due = {"none": [], "last": ends[-1:], "curve": [*EARLY_STEPS, *ends]}[chosen.scores]

    def after_step(self, model: torch.nn.Module) -> None:
        super().after_step()
        self.exit_if_done(self.options.batch)
        if self.step in self.due:
            paused = time.time()
            with torch.random.fork_rng():
                accuracy = self._accuracy(model)
            self.points.append((time.time() - self.began, accuracy))
            self.began += time.time() - paused

    @torch.no_grad()
    def _accuracy(self, model: torch.nn.Module) -> float:
        modes = {module: module.training for module in model.modules()}
        device, val = next(model.parameters()).device, images(self.options.data, "val")
        model.eval()
        right = 0
        with torch.autocast(device.type, torch.bfloat16, enabled=self.options.bf16):
            for pixels, labels in torch.utils.data.DataLoader(val, self.options.batch):
                output = model(pixels.to(device, memory_format=self.options.layout))
                right += int((getattr(output, "logits", output).argmax(1).cpu() == labels).sum())
        for module, training in modes.items():
            module.training = training
        return right / len(val)

    def report(self) -> None:
        print(json.dumps({"curve": self.points}))
