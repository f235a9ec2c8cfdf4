"""What an expert would write: frozen DINOv2 features, and scikit-learn's logistic regression."""

import argparse
import json
import os
import time

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torchvision.datasets import ImageFolder
from torchvision.transforms import InterpolationMode, v2
from transformers import AutoModel

parser = argparse.ArgumentParser()
parser.add_argument("data")
parser.add_argument("--model", default="facebook/dinov2-small")
parser.add_argument("--bf16", action="store_true")
options = parser.parse_args()
dtype = torch.bfloat16 if options.bf16 else torch.float32
model = AutoModel.from_pretrained(options.model, dtype=dtype)
steps = [v2.PILToTensor(), v2.Resize(168, InterpolationMode.BICUBIC), v2.CenterCrop(168)]
steps += [
    v2.ToDtype(torch.float32, True),
    v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
]


@torch.inference_mode()
def encode(split: str) -> tuple[torch.Tensor, list[int]]:
    images = ImageFolder(f"{options.data}/{split}", v2.Compose(steps))
    batches = torch.utils.data.DataLoader(images, 32)
    return torch.cat([model(x.to(dtype)).pooler_output.float() for x, _ in batches]), images.targets


head = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000))
accuracy = head.fit(*encode("train")).score(*encode("val"))
seconds = time.time() - float(os.environ.get("BENCH_BEGAN", 0))
print(json.dumps({"curve": [(seconds, accuracy)]}))
