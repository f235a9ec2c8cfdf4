"""Against the TensorFlow Model Garden itself: numbers, speed, and one of its files on EuroSAT."""

import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import (
    HERE,
    MODELYARD,
    PROBE,
    SMOKE,
    hardware,
    main,
    measure,
    peer,
    rates,
    step_by_step,
)
from results import ratio, record

HELPERS = HERE.resolve().parent / "tests/helpers"
sys.path.insert(0, str(HELPERS))

import garden_cases  # noqa: E402
import garden_helpers  # noqa: E402
import record_helpers  # noqa: E402

from modelyard.runs.weights import read_weights  # noqa: E402

BATCH, SIZE = (2, 32) if SMOKE else (16, 224)
EUROSAT = [
    *("task.data.num_classes=10", "task.image_size=64", "task.model.name=garden/resnet10"),
    *("task.eval_crop=1", "task.augment={crop_scale: null, vflip: 0.5, rotate90: true}"),
    "checkpoint.keep=1",
    "--params_override=train.epochs=50, train_dataset.batch_size=32,"
    "evaluation.epochs_between_evals=10, model.learning_rate.name=cosine_with_warmup,"
    "model.learning_rate.initial_lr=0.4, model.learning_rate.warmup_epochs=2",
]


def values(_: Path) -> None:
    """largest differences after three steps; it also renews the tests' expected values"""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        command = ["env", f"PYTHONPATH={HELPERS}", *peer("values_garden.py", "garden")]
        subprocess.run([*command, garden_helpers.EXPECTED], check=True)
        expected = json.loads((garden_helpers.EXPECTED / "values.json").read_text())
        for name in garden_cases.NETWORKS:
            found = garden_helpers.run_network(name, f"{name}/start")
            errors = garden_helpers.errors(found, expected[name])
            for key in ("logits", "losses"):
                record(f"{name}: {key}", "of the largest", errors[key], target="under 1e-3")
            ours = read_weights(Path(f"{name}-runs/end"))
            theirs = garden_helpers.tensors_of(f"{name}/end", ours.card).items()
            gaps = [(ours.tensors[k] - t).abs().max().item() for k, t in theirs if t.ndim]
            record(f"{name}: weights and statistics", "", max(gaps), target="under 1e-3")


def step(data: Path) -> None:
    """images/s of ResNet-50 from the same file and TFRecords, taking turns step by step"""
    photos = sorted((data / "flowers/train").glob("*/*.jpg"))
    with tempfile.TemporaryDirectory() as scratch:
        records, file = Path(scratch, "train.tfrecord"), Path(scratch, "resnet50.yaml")
        examples = (
            {"image/encoded": (photo.read_bytes(), "byte"), "image/class/label": (number, "int")}
            for number, photo in enumerate(photos)
        )
        record_helpers.write(records, examples)
        task = {
            "model": {"num_classes": 1001, "input_size": [SIZE, SIZE, 3]},
            "train_data": {"input_path": str(records), "global_batch_size": BATCH},
            "validation_data": {"input_path": ""},
        }
        task["train_data"]["shuffle_buffer_size"] = len(photos)
        file.write_text(json.dumps({"task": task}))
        ours = [*PROBE, "train", file, "--experiment=resnet_imagenet"]
        commands = {
            "modelyard, fp32": ours,
            "Garden, fp32": [*peer("step_garden.py", "garden"), file, "float32"],
            "Garden, fp32 with XLA": [*peer("step_garden.py", "garden"), file, "float32", "xla"],
        }
        if hardware()["precision"] == "bf16":
            commands["modelyard, bf16"] = [*ours, "runtime.precision=bf16"]
            commands["Garden, bf16"] = [*peer("step_garden.py", "garden"), file, "bfloat16"]
        speeds = rates("ResNet-50", "images/s", BATCH, step_by_step(commands, 3, 12))
    best = (
        max(v for k, v in speeds.items() if k.startswith(side)) for side in ("modelyard", "Garden")
    )
    ratio("speed over Garden, each at its best", next(best) / next(best), "1")


def eurosat(data: Path) -> None:
    """Garden's resnet/imagenet/gpu.yaml, given as DATA/gpu.yaml, with overrides only"""
    flags = (
        f"--config_file={data / 'gpu.yaml'}",
        f"--data_dir={data / 'eurosat'}",
        "--model_type=resnet",
    )
    run = measure(*MODELYARD, "train", *flags, *EUROSAT, *["train.epochs=1"] * SMOKE)
    record("accuracy", "%", 100 * run.result["val"]["accuracy"], target="85")
    record("time", "s", run.seconds, target="under 1,200")


if __name__ == "__main__":
    main(values, step, eurosat)
