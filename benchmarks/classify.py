"""Classification against timm, on one process. docs/speed.md has the method and the figures."""

import shutil
import sys
import tempfile
from pathlib import Path

from harness import HERE, MODELYARD, PROBE, alternate, main, measure, step_by_step

from modelyard.engine.config import RuntimeConfig
from modelyard.engine.hardware import choose, choose_device

PEER = [sys.executable, HERE / "timm_peer.py"]
RESNET = "task.model=resnet18.a1_in1k"


def peer_settings() -> list[str]:
    """timm's defaults, then its tuned settings. bf16 is used only where the hardware has it."""
    bf16 = choose(RuntimeConfig(), choose_device(), 1).precision == "bf16"
    tuned = "--fused --channels-last" + (" --bf16" if bf16 else "")
    return ["", *(f"{tuned} --workers={count}" for count in (0, 1, 2))]


def best_peer(flowers: Path) -> list[str]:
    rates = {}
    for flags in peer_settings():
        rates[flags] = measure(*PEER, flowers, "--steps=6", *flags.split()).result["rate"]
        print(f"  timm {flags or 'with its defaults'}: {rates[flags]:.3g} images/s", flush=True)
    return max(rates, key=rates.__getitem__).split()


def quality(flowers: Path) -> None:
    """whole commands, from an empty cache"""
    peer = measure(*PEER, flowers, *best_peer(flowers))
    print(f"  timm, 3 epochs: {peer.seconds:.1f} s, {peer.result}")
    for options in ([RESNET], []):
        ours = measure(*MODELYARD, "train", flowers, *options)
        accuracy, ratio = ours.result["val"]["accuracy"], peer.seconds / ours.seconds
        print(
            f"  ours {options}: {ours.seconds:.1f} s, accuracy {accuracy}, {ratio:.2f} x",
            flush=True,
        )


def throughput(flowers: Path) -> None:
    """images/s in full fine-tuning, taking turns step by step; ours from an empty cache"""
    ours = ["train", flowers / "train", RESNET, "task.tune=full", "task.solve_head=false"]
    # No scan, so that the timed steps decode every image, as the peer's do.
    ours += ["train.epochs=3", "task.data.scan=false", "task.data.val_fraction=0"]
    commands = {f"timm {flags}": [*PEER, flowers, *flags.split()] for flags in peer_settings()}
    commands |= {"ours": [*PROBE, *ours], "unloaded": [*PROBE, "--no-loading", *ours]}
    rates = {}
    for name, seconds in step_by_step(commands, warm_up=3, steps=16).items():
        rates[name] = 32 * len(seconds) / sum(seconds)
        print(f"  {name}: {rates[name]:.3g} ({32 / max(seconds):.3g} to {32 / min(seconds):.3g})")
    fastest = max(rate for name, rate in rates.items() if name.startswith("timm"))
    print(f"  {rates['ours'] / fastest:.2f} x the fastest timm")
    print(f"  {rates['ours'] / rates['unloaded']:.1%} of the rate with no loading")


def memory(flowers: Path) -> None:
    """peak MB with ten times the images; small models, so that the data's share shows"""
    shared = ["task.image_size=64", "task.decode_size=256"]
    modes = {"head": [RESNET], "full": ["task.model={name: test_resnet, pretrained: false}"]}
    modes["full"].append("train.epochs=1")
    with tempfile.TemporaryDirectory() as tenfold:
        for folder in flowers.glob("*/*/"):
            for copy in range(10):
                shutil.copytree(folder, Path(tenfold, folder.relative_to(flowers), str(copy)))
        for mode, options in modes.items():
            small, large = (
                measure(*MODELYARD, "train", data, *shared, *options).peak_mb
                for data in (flowers, tenfold)
            )
            print(f"  {mode}: {small:.0f} and {large:.0f}, {large / small:.2f} x", flush=True)


def start(flowers: Path) -> None:
    """seconds to answer"""
    wrong = [*MODELYARD, "train", flowers, "train.epoch=3"]
    alternate(
        {
            "--help": lambda: measure(*MODELYARD, "--help").seconds,
            "a config error": lambda: measure(*wrong, status=2).seconds,
        },
        repeats=9,
    )


if __name__ == "__main__":
    main({part.__name__: part for part in (start, memory, throughput, quality)})
