"""Classification against timm, Lightning, Trainer, fastai, Ultralytics and AutoGluon."""

import shutil
import statistics
import tempfile
from pathlib import Path

from harness import (
    HERE,
    MODELYARD,
    PEERS,
    PROBE,
    SMOKE,
    alternate,
    hardware,
    main,
    measure,
    peer,
    rates,
    step_by_step,
)
from heads import script
from results import ratio, record

from modelyard.data.threads import cores

RESNET = "task.model=resnet18.a1_in1k"
SCRIPTS = {"timm": "timm", "Lightning": "lightning", "Trainer": "trainer", "fastai": "fastai"}


def best(name: str, flowers: Path, *flags: str) -> list[object]:
    """A peer at its best settings. On a CPU, a loader worker only takes a core from the step."""
    machine = hardware()
    settings = ["--tuned", f"--workers={0 if machine['device'] == 'cpu' else cores() - 1}"]
    settings += ["--bf16"] * (machine["precision"] == "bf16")
    return [*peer(f"with_{SCRIPTS[name]}.py"), flowers, *settings, *flags]


def show(label: str, curves: list[list[list[float]]], drawn: bool = True) -> tuple[float, float]:
    """Records the last points of some runs. Returns their mean time and accuracy."""
    seconds, accuracies = zip(*(curve[-1] for curve in curves), strict=True)
    record(label, "s", *seconds, **({"label": label, "curve": curves[0]} if drawn else {}))
    record(f"{label}, accuracy", "%", *(100 * each for each in accuracies))
    return statistics.mean(seconds), statistics.mean(accuracies)


def quality(data: Path) -> None:
    """time to a good model on flowers; whole commands, from an empty cache"""
    flowers = data / "flowers"

    def theirs(name: str, *flags: str) -> list[list[float]]:
        curve = measure(*best(name, flowers, *flags)).result["curve"]
        print(f"  {name} {' '.join(flags)}: {curve}", flush=True)
        return curve

    def ours(*options: str) -> list[list[float]]:
        run = measure(*MODELYARD, "train", flowers, *options)
        return [[run.seconds, run.result["val"]["accuracy"]]]

    peers = {name: [theirs(name, "--scores=curve")] for name in SCRIPTS}
    fastest = min(peers, key=lambda name: peers[name][0][-1][0])
    solved, default = [], [ours()]
    for seed in range(1 if SMOKE else 3):
        if seed:
            peers[fastest].append(theirs(fastest, "--scores=last", f"--seed={seed}"))
        solved.append(ours(RESNET, "task.image_size=128", f"seed={seed}"))
    scored = {name: show(name, curves) for name, curves in peers.items()}
    show("DINOv2 with scikit-learn", [measure(*script(flowers)).result["curve"]])
    for name in ("Ultralytics", "AutoGluon"):
        command = peer(f"with_{name.lower()}.py", name.lower())
        show(name, [measure(*command, flowers).result["curve"]])
    show("modelyard, no options", default)
    seconds, accuracy = show("modelyard, the same ResNet-18", solved)
    record(f"accuracy over {fastest}'s, mean", "points", 100 * (accuracy - scored[fastest][1]))
    ratio(f"speed over {fastest}, mean", scored[fastest][0] / seconds, "10")


def throughput(data: Path) -> None:
    """full fine-tuning at equal arithmetic, decoding every image, taking turns step by step"""
    flowers = data / "flowers"
    ours = ["train", flowers / "train", RESNET, "task.tune=full", "task.solve_head=false"]
    # No scan, so that the timed steps decode every image, as the peers' do.
    ours += ["train.epochs=3", "task.data.scan=false", "task.data.val_fraction=0"]
    peers = {name: best(name, flowers) for name in SCRIPTS} | {
        "timm, its defaults": [PEERS, HERE / "peers/with_timm.py", flowers],
        "timm, two workers": best("timm", flowers, "--workers=2"),
        "timm, compiled": best("timm", flowers, "--compile"),
    }
    commands = peers | {
        "modelyard": [*PROBE, *ours],
        "modelyard, no loading": [*PROBE, "--no-loading", *ours],
        "modelyard, direct convolution": [*PROBE, *ours, "runtime.convolution=direct"],
    }
    found = rates("ResNet-18", "images/s", 32, step_by_step(commands, warm_up=2, steps=12))
    fastest = max(peers, key=found.__getitem__)
    target = "1.2" if hardware()["precision"] == "bf16" else "1.35"
    ratio(f"speed over the fastest peer, {fastest}", found["modelyard"] / found[fastest], target)
    ratio("speed over no loading", found["modelyard"] / found["modelyard, no loading"], "0.95")


def memory(data: Path) -> None:
    """peak memory with ten times the images; small models, so that the data's share shows"""
    flowers = data / "flowers"
    shared = ["task.image_size=64", "task.decode_size=256"]
    modes = {"head": [RESNET], "full": ["task.model={name: test_resnet, pretrained: false}"]}
    modes["full"].append("train.epochs=1")
    with tempfile.TemporaryDirectory() as tenfold:
        for folder in flowers.glob("*/*/"):
            for copy in range(10):
                shutil.copytree(folder, Path(tenfold, folder.relative_to(flowers), str(copy)))
        for mode, options in modes.items():
            small, large = (
                measure(*MODELYARD, "train", images, *shared, *options).peak_mb
                for images in (flowers, tenfold)
            )
            record(f"{mode}: flowers", "MB", small)
            ratio(f"{mode}: with ten times the images", large / small, "under 1.3")


def start(data: Path) -> None:
    """seconds to answer"""
    wrong = [*MODELYARD, "train", data / "flowers", "train.epoch=3"]
    alternate(
        "answer",
        "s",
        {
            "--help": lambda: measure(*MODELYARD, "--help").seconds,
            "a config error": lambda: measure(*wrong, status=2).seconds,
        },
        repeats=9,
    )


if __name__ == "__main__":
    main(start, memory, throughput, quality)
