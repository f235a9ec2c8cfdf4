"""AutoGluon MultiModal with its own recipe, on ResNet-18: with_autogluon.py DATA [SECONDS]

Without SECONDS it trains for three epochs. Like modelyard's `train.time`, it chooses on the
validation set.
"""

import json
import os
import sys
import time
from pathlib import Path

import pandas as pd
from autogluon.multimodal import MultiModalPredictor

began = float(os.environ.get("BENCH_BEGAN", time.time()))
train, val = (
    pd.DataFrame({"image": str(f), "label": f.parent.name} for f in Path(sys.argv[1]).glob(pattern))
    for pattern in ("train/*/*", "val/*/*")
)
settings = {"model.timm_image.checkpoint_name": "resnet18.a1_in1k", "env.per_gpu_batch_size": 32}
settings |= {"env.num_workers": 0, "env.num_workers_inference": 0}
# Its default batch of 128 would leave it with 21 steps, at a rate that suits far larger models.
settings |= {"env.batch_size": 32, "optim.lr": 1e-3} | (
    {} if sys.argv[2:] else {"optim.max_epochs": 3}
)
predictor = MultiModalPredictor(
    "label", path="model", eval_metric="accuracy", enable_progress_bar=False
)
predictor.fit(
    train,
    tuning_data=val,
    hyperparameters=settings,
    time_limit=int(float(sys.argv[2])) if sys.argv[2:] else None,
)
seconds = time.time() - began
print(json.dumps({"curve": [(seconds, predictor.evaluate(val)["accuracy"])]}))
