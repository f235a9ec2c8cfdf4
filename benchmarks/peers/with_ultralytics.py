"""Ultralytics' classifier with its own recipe: with_ultralytics.py DATA [SECONDS]

Its own weights are not on a model hub, so its ResNet-18 classifier gets timm's, as the other
peers do. Without SECONDS it trains for three epochs. It keeps its best epoch.
"""

import json
import os
import shutil
import sys
import time
from pathlib import Path

os.environ |= {"YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(Path.cwd())}  # It sends no analytics.

import timm
import torch
import torchvision
from ultralytics import YOLO
from ultralytics.utils import torch_utils


def pretrained(name: str, weights: object) -> torch.nn.Module:
    model = getattr(torchvision.models, name)()
    model.load_state_dict(timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict())
    return model


torchvision.models.get_model = pretrained
torch_utils.NUM_THREADS = os.cpu_count()  # It would leave one core idle.
began, points = float(os.environ.get("BENCH_BEGAN", time.time())), []
shutil.copytree(sys.argv[1], "data")  # It writes its index beside the data.

model = YOLO("yolo11-cls-resnet18.yaml")
model.add_callback(
    "on_model_save",
    lambda run: points.append((time.time() - began, run.metrics["metrics/accuracy_top1"])),
)
length = {"time": float(sys.argv[2]) / 3600} if sys.argv[2:] else {"epochs": 3}
best = model.train(data=str(Path("data").resolve()), imgsz=224, batch=32, plots=False, **length)
print(json.dumps({"curve": [*points[:-1], (points[-1][0], best.top1)]}))
