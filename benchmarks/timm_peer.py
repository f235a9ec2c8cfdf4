"""The peer: timm's own loader, model, optimiser and schedule in a plain loop. Prints JSON."""

import argparse
import json
import time

import timm
import torch
from timm.data import create_dataset, create_loader, resolve_model_data_config
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler

WARM_UP = 2


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    parser.add_argument("--steps", type=int, help="stop here, with no evaluation")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--fused", action="store_true")
    options = parser.parse_args()

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    layout = torch.channels_last if options.channels_last else torch.contiguous_format
    sets = {split: create_dataset("", options.data, split) for split in ("train", "val")}
    classes = len(sets["train"].reader.class_to_idx)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=classes)
    model.to(device, memory_format=layout)
    loaders = {
        split: create_loader(
            dataset,
            batch_size=32,
            is_training=split == "train",
            scale=(0.35, 1.0),
            color_jitter=None,
            num_workers=options.workers,
            persistent_workers=options.workers > 0,
            device=device,
            **resolve_model_data_config(model),
        )
        for split, dataset in sets.items()
    }
    extra = {"fused": True} if options.fused else {}
    optimizer = create_optimizer_v2(model, "adamw", lr=1e-3, weight_decay=0.05, **extra)
    schedule = CosineLRScheduler(optimizer, 3 * len(loaders["train"]), t_in_epochs=False)
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=options.bf16)

    ends = []
    for images, labels in (batch for _ in range(3) for batch in loaders["train"]):
        with autocast:
            logits = model(images.contiguous(memory_format=layout))
            loss = torch.nn.functional.cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for the device
        ends.append(time.perf_counter())
        print("step", flush=True)
        schedule.step_update(len(ends))
        if len(ends) == options.steps:
            break
    result = {"rate": 32 * (len(ends) - WARM_UP) / (ends[-1] - ends[WARM_UP - 1])}

    if not options.steps:
        model.eval()
        with torch.inference_mode(), autocast:
            right = sum(
                (model(images.contiguous(memory_format=layout)).argmax(1) == labels).sum().item()
                for images, labels in loaders["val"]
            )
        result["accuracy"] = right / len(sets["val"])
    print(json.dumps(result))


if __name__ == "__main__":
    main()
