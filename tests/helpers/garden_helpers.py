"""Runs garden_cases here, and compares the results with Model Garden's."""

import json
import re
import shutil
from pathlib import Path

import garden_cases as cases
import numpy as np
import torch
from operator_helpers import png
from PIL import Image
from record_helpers import write

import modelyard
from modelyard.runs.weights import read_weights
from modelyard.tasks import registry
from modelyard.vision.backbones import garden_weights
from modelyard.vision.backbones.tf_checkpoint import TfCheckpoint
from modelyard.vision.transforms import EvalTransform

EXPECTED = Path(__file__).parents[1] / "dialects/expected/garden"


def experiment(**trainer):
    """The config of three weighted tasks."""
    data = {"train_data": {"input_path": "train*", "global_batch_size": 4}}
    routines = [
        {"task_name": name, "task_weight": weight, "task_config": data}
        for name, weight in cases.WEIGHTS.items()
    ]
    trainer = {"train_steps": 40, "optimizer_config": cases.RECIPES[0]} | trainer
    Path("a.json").write_text(json.dumps({"task": {"task_routines": routines}, "trainer": trainer}))
    return modelyard.load_config("a.json")


def checkpoint(name):
    """The prefix of TensorFlow's own index, whose checksums vouch for the data written here."""
    index = Path(shutil.copy(EXPECTED / f"{name}.index", "."))
    with index.with_suffix(".data-00000-of-00001").open("wb") as data:
        for key, entry in TfCheckpoint(index).entries.items():
            data.seek(entry.offset)
            data.write(cases.seeded(key, entry.shape).tobytes())
    return name


def run_network(name, prefix):
    """Trains into NAME/end, on the evaluation view of the same images at each step."""
    case, folder = cases.NETWORKS[name], Path(f"{name}-runs")
    images, first = cases.batch(case), int("model_type" in case)  # The legacy labels count from 1.
    examples = (
        {
            "image/encoded": (png(Image.fromarray(pixels)), "byte"),
            "image/class/label": (label + first, "int"),
        }
        for pixels, label in zip(images, cases.LABELS, strict=True)
    )
    records = write(folder / "train.tfrecord", examples)
    (folder / "file.json").write_text(json.dumps(case["file"]))
    views = {"crop_scale": None, "hflip": 0}
    options = [f"init_from={prefix}", "runtime.workers=0", "train.log_every=1"]
    if "experiment" in case:
        options += [f"--experiment={case['experiment']}", "train.ema=null"]
        options += [
            f"task.train_data.input_path={records}",
            "task.validation_data.input_path=''",
        ]
        options.append(f"task.routines.main.augment={json.dumps(views | {'policy': None})}")
    else:
        options += [f"--model_type={case['model_type']}", "evaluation.skip_eval=true"]
        options += [f"train_dataset.filenames={records}", "task.model.options.drop_rate=0"]
        options += [
            "train.callbacks.enable_checkpoint_and_export=false",
            f"task.augment={json.dumps(views)}",
        ]
    config = modelyard.load_config(folder / "file.json", options)
    modelyard.train(config, folder / "end")
    end = read_weights(folder / "end")
    start = tensors_of(prefix, end.card)
    model = registry.task_class(config.task.type)._restored(end.card, end.tensors | start)
    view = EvalTransform.of(end.card["input"])
    with torch.no_grad():
        pixels = model.normalise(torch.stack([view(each)[1]["image"] for each in images]))
        logits = model.pooled_and_outputs(pixels)[1][0]
    lines = map(json.loads, (folder / "end/metrics.jsonl").read_text().splitlines())
    terms = ("train/loss", "train/main/loss", "train/l2")
    losses = [sum(line.get(key, 0) for key in terms) for line in lines if "train/lr" in line]
    changes = {"weights": [], "statistics": []}
    for key, tensor in start.items():
        if tensor.is_floating_point():
            kind = "statistics" if "running" in key else "weights"
            changes[kind].append(cases.change(tensor.numpy(), end.tensors[key].numpy()))
    totals = {kind: cases.total(each) for kind, each in changes.items()}
    return {"logits": logits.tolist(), "losses": losses, **totals}


def tensors_of(prefix, card):
    """A TensorFlow checkpoint's tensors, by their names in a run."""
    tensors = garden_weights.read(TfCheckpoint.find(Path(prefix)), card["backbone"])
    head = "heads.main." if "routines" in card else "head."
    return {re.sub(r"^head\.", head, name): tensor for name, tensor in tensors.items()}


def errors(ours, theirs):
    """The largest differences, each over the largest of Garden's values."""
    return {
        key: float(np.abs(np.subtract(ours[key], values)).max() / np.abs(values).max())
        for key, values in theirs.items()
    }
