"""Shards, checkpoints and several ranks."""

import io
import os
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from harness import HERE, MODELYARD, PROBE, alternate, main, measure, peer
from PIL import Image
from results import ratio, record

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--master-addr=127.0.0.1", HERE / "probe.py"]


def index(_: Path) -> None:
    """seconds for a whole command that takes one step, with the index already built"""
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        picture = io.BytesIO()
        Image.new("RGB", (32, 32)).save(picture, "PNG")
        with tarfile.open(work / "000.tar", "w") as tar:
            for n in range(2000):
                for suffix, data in (("png", picture.getvalue()), ("cls", b"%d" % (n % 100))):
                    member = tarfile.TarInfo(f"{n:04}.{suffix}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
        for number in range(1, 1000):  # links: 2 million samples, each indexed, in 4 MB of disk
            os.link(work / "000.tar", work / f"{number:03}.tar")

        options = ["task.model={name: test_resnet, pretrained: false}", "task.image_size=32"]
        options += ["task.data.val_fraction=0", "train.steps=100000000"]
        peaks = {}

        def launch(shards: str, *extra: str) -> float:
            command = ["env", "PROBE_STEPS=1", *PROBE, "--at-step=5000000", "train", work / shards]
            measured = measure(*command, *options, *extra, cache=work / "cache", status=143)
            peaks[shards] = measured.peak_mb
            return measured.seconds

        contestants = {}
        for name, shards in {"2,000": "000.tar", "2 million": "{000..999}.tar"}.items():
            out = f"--out={work}/run-{len(name)}"
            record(f"{name}, building the index", "s", launch(shards, out))
            contestants[f"{name}, start"] = lambda s=shards: launch(s)
            contestants[f"{name}, resume at step 5,000,000"] = lambda s=shards, o=out: launch(s, o)
        alternate("samples", "s", contestants, 3)
        for shards, peak in peaks.items():
            record(f"peak memory with {shards}", "MB", peak)


def loader(data: Path) -> None:
    """images/s for one epoch of shards: random-resized crop to 224 px, flip, uint8 batches"""
    with tempfile.TemporaryDirectory() as scratch:
        shards, full = Path(scratch, "shards"), Path(scratch, "cache")
        measure(*MODELYARD, "pack", data / "flowers/train", "--to", shards, "--shard-size=8")

        def rate(kind: str, workers: int, cache: Path | None = None) -> float:
            ours, theirs = [sys.executable, HERE / "loader.py"], [*peer("with_webdataset.py"), kind]
            command = [*(ours if kind == "ours" else theirs), shards, workers]
            return measure(*command, cache=cache).result["rate"]

        rate("ours", 0, full)
        for workers in (0, 2):
            contestants = {
                "webdataset, Pillow": lambda w=workers: rate("pillow", w),
                "webdataset, tensors": lambda w=workers: rate("tensors", w),
                "ours, empty cache": lambda w=workers: rate("ours", w),
                "ours, full cache": lambda w=workers: rate("ours", w, full),
            }
            found = alternate(f"{workers} workers", "images/s", contestants, 3)
            fastest = max(found["webdataset, Pillow"], found["webdataset, tensors"])
            for state, target in (("empty", "1"), ("full", "2")):
                speed = found[f"ours, {state} cache"] / fastest
                ratio(f"{workers} workers, {state} cache: speed over the faster", speed, target)


def checkpoint(_: Path) -> None:
    """seconds that training waits for a save of ResNet-50 with AdamW"""
    import timm
    import torch

    from modelyard.engine.checkpointer import Checkpointer
    from modelyard.engine.device.hardware import Hardware, tuned
    from modelyard.engine.distributed.world import World
    from modelyard.runs.folder import RunFolder

    model = timm.create_model("resnet50").to(memory_format=torch.channels_last)
    state = dict(model.state_dict())
    for name, parameter in model.named_parameters():
        state |= {f"{name}.{slot}": torch.rand_like(parameter) for slot in ("mean", "square")}
    record("the state", "MB", sum(tensor.nbytes for tensor in state.values()) / 1e6)
    matrix, steps = torch.rand(512, 512), iter(range(1000))

    # One thread computes, as on a GPU's host, so what the writer still takes from it is the GIL.
    hardware = Hardware(torch.device("cpu"), "fp32", workers=0, threads=1)
    with tempfile.TemporaryDirectory() as scratch, tuned(hardware, deterministic=False):
        run = RunFolder(Path(scratch))
        run.metrics.roll_back(0)
        checkpointer = Checkpointer(run, World(), keep=1, model=model)

        def seconds(*work) -> float:
            began = time.perf_counter()
            for each in work:
                each()
            ended = time.perf_counter()
            checkpointer.wait()
            return ended - began

        def compute() -> None:
            for _ in range(400):
                matrix @ matrix

        def ours() -> None:
            checkpointer.save(next(steps), state, {}, ())

        def theirs() -> None:
            torch.save(state, Path(scratch, f"{next(steps)}.pt"))

        record("ours, the first time, which allocates its copy", "s", seconds(ours))
        contestants = {
            "torch.save": lambda: seconds(theirs),
            "ours": lambda: seconds(ours),
            "computing alone": lambda: seconds(compute),
            "ours, then computing while it writes": lambda: seconds(ours, compute),
        }
        waits = alternate("wait", "s", contestants, 7)
        ratio("wait over torch.save's", waits["ours"] / waits["torch.save"], "under 0.25")


def ranks(data: Path) -> None:
    """samples/s, ResNet-18 at 112 px, one thread a rank, a global batch of 64"""
    command = ["train", data / "flowers/train", "task.model={name: resnet18, pretrained: false}"]
    command += ["task.image_size=112", "train={steps: 6, batch_size: 64, micro_batch_size: 32}"]
    command += ["task.data.val_fraction=0", "runtime.threads=1"]
    state = {}

    def rate(name: str, *whole: object) -> float:
        result = measure(*whole).result
        state[name] = result["state_bytes"]
        return result["rate"]

    contestants = {
        "one": lambda: rate("one", *PROBE, *command),
        "ddp": lambda: rate("ddp", *TORCHRUN, *command),
        "fsdp": lambda: rate("fsdp", *TORCHRUN, *command, "runtime.parallel=fsdp"),
    }
    rates = alternate("ranks", "samples/s", contestants, 3)
    for name in ("ddp", "fsdp"):
        ratio(f"{name}: speed over one rank", rates[name] / rates["one"])
        record(f"{name}: the state on a rank", "%", 100 * state[name] / state["one"])


if __name__ == "__main__":
    main(index, loader, checkpoint, ranks)
