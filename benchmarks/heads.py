"""A classifier on frozen features: against a plain script, and against the machine."""

import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from harness import (
    HERE,
    KEEP_MEMORY,
    MODELYARD,
    SMOKE,
    Measured,
    hardware,
    in_slices,
    main,
    measure,
    peer,
    rates,
    step_by_step,
)
from results import ratio, record


def accuracy(run: Measured) -> float:
    found = run.result
    return 100 * (found["curve"][-1][1] if "curve" in found else found["val"]["accuracy"])


def script(images: Path, *flags: str) -> list[object]:
    half = ["--bf16"] * (hardware()["precision"] == "bf16")
    return [*peer("with_sklearn.py"), images, *half, *flags]


def defaults(data: Path) -> None:
    """no options; whole commands from an empty cache, taking turns of a second"""
    for name in ("textures",) if SMOKE else ("textures", "flowers", "eurosat"):
        with tempfile.TemporaryDirectory() as folder:
            images = shutil.copytree(data / name, Path(folder, name))
            ours = [*MODELYARD, "train", images]
            commands = {"modelyard": ours, "scikit-learn": script(images)}
            if name == "flowers":
                commands["bare pass"] = ["env", *KEEP_MEMORY, sys.executable, __file__, "--bare"]
            runs = in_slices(commands, Path(folder))
            if bare := runs.pop("bare pass", None):
                # It counts processor time, which stands still while the others have their turns.
                seconds = record("flowers: bare pass", "s", bare.seconds * bare.result["share"])
                ratio("whole command over that", runs["modelyard"].seconds / seconds, "under 1.3")
            for who, run in runs.items():
                record(f"{name}: {who}", "s", run.seconds)
                record(f"{name}: {who}, accuracy", "%", accuracy(run))
            first, second = sorted((images / "train").iterdir())[:2]
            shutil.move(min(first.iterdir()), second / "moved.jpg")
            again = measure(*ours, cache=Path(folder, "modelyard")).seconds
            share = again / runs["modelyard"].seconds
            ratio(f"{name}: after one photo is relabelled", share, "under 0.33")


def bare_pass() -> None:
    """The flowers' forward passes, in the run's arithmetic. Prints their share of the process."""
    import time

    import timm
    import torch

    from modelyard.engine.device.hardware import DTYPES, _fastest_precision
    from modelyard.vision.trunk import frozen_in

    torch.set_grad_enabled(False)
    model = timm.create_model("vit_small_patch14_dinov2", num_classes=0, img_size=168).eval()
    batch, began = torch.randn(32, 3, 168, 168), time.thread_time()
    for count, dtype in ((250, torch.float32), (788, DTYPES[_fastest_precision(batch.device)])):
        with frozen_in(model, dtype):
            for start in range(0, count, 32):
                model(batch[: count - start].to(dtype))
    print(f'{{"share": {1 - began / time.thread_time()}}}')


def runtimes(_: Path) -> None:
    """the default backbone's pass alone, in several runtimes, taking turns batch by batch"""
    kinds = ["fp32", *["bf16"] * (hardware()["precision"] == "bf16")]
    names = [f"{runtime} {kind}" for runtime in ("products", "torch", "OpenVINO") for kind in kinds]
    names += ["onnxruntime fp32", "onnxruntime int8", *["autocast bf16"] * ("bf16" in kinds)]
    commands = {name: [*peer("frozen_pass.py"), name] for name in names}
    ours = ["env", *KEEP_MEMORY, sys.executable, HERE / "peers/frozen_pass.py"]
    commands |= {f"modelyard {kind}": [*ours, f"modelyard {kind}"] for kind in kinds}
    found = rates("DINOv2-small", "images/s", 32, step_by_step(commands, warm_up=2, steps=8))
    for kind in kinds:
        share = found[f"modelyard {kind}"] / found[f"products {kind}"]
        ratio(f"modelyard over matrix products, {kind}", share, "0.75")


def budget(data: Path) -> None:
    """ten times the default's time on textures, for modelyard and for the peers that take a time"""
    images = data / "textures"
    default = measure(*MODELYARD, "train", images)
    seconds = round(default.seconds * (1 if SMOKE else 10))
    record("the budget", "s", seconds)
    commands = {
        "modelyard": [*MODELYARD, "train", images, f"train.time={seconds}s"],
        "Ultralytics": [*peer("with_ultralytics.py", "ultralytics"), images, seconds],
        "AutoGluon": [*peer("with_autogluon.py", "autogluon"), images, seconds],
        "scikit-learn on DINOv2-base": script(images, "--model=facebook/dinov2-base"),
    }
    record("modelyard, no options, accuracy", "%", accuracy(default))
    for name, command in commands.items():
        record(name, "s", (run := measure(*command)).seconds)
        record(f"{name}, accuracy", "%", accuracy(run))


def private(data: Path) -> None:
    """a private head at epsilon 1, three runs"""
    for name, target in {"flowers": "95", "eurosat": "84"}.items():
        with tempfile.TemporaryDirectory() as cache:
            command = [*MODELYARD, "train", data / name, "privacy=1"]
            found = [accuracy(measure(*command, cache=Path(cache))) for _ in range(3)]
        record(f"{name}", "%", *found)
        record(f"{name}, mean", "%", statistics.mean(found), target=target)


def large(_: Path) -> None:
    """choosing and fitting a head on 100,000 synthetic rows of 1,920 features, in 1,000 classes"""
    found = measure("env", *KEEP_MEMORY, sys.executable, __file__, "--large").result
    record("time", "s", found["seconds"], target="under 300")
    ratio("peak memory over the features'", found["memory"], "under 1.5")
    record("out-of-fold accuracy", "%", found["accuracy"])


def large_head() -> None:
    import json
    import resource
    import time

    import torch

    from modelyard.vision.heads.search import Candidate, Search
    from modelyard.vision.heads.targets import Classes

    def peak() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    torch.manual_seed(0)
    before, labels = peak(), torch.arange(5_000 if SMOKE else 100_000) % 1000
    features = torch.randn(len(labels), 1920)
    features.view(-1, 1000, 1920).add_(torch.randn(1000, 1920) / 8)
    began = time.perf_counter()
    search = Search(features, 384, Classes(labels, [""] * 1000), None, lambda: None)
    forms = [Candidate(384, False), Candidate(1920, False), Candidate(1920, True)]
    best = search.choose([search.fit(each) for each in forms])
    found = {"seconds": time.perf_counter() - began, "memory": (peak() - before) / features.nbytes}
    print(
        json.dumps(
            found | {"accuracy": 100 * (best.predictions[:, 2] == labels).double().mean().item()}
        )
    )


if __name__ == "__main__":
    children = {"--bare": bare_pass, "--large": large_head}
    children.get(sys.argv[-1], lambda: main(defaults, runtimes, budget, private, large))()
