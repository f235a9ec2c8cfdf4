"""Stores tiny runs with the modelyard that Python imports, in a folder named after its version.

Run it once for each release, and never change an earlier folder:

    PYTHONPATH=tests/helpers python tests/stored/make.py

Each task has the config that was given to the command, as NAME.json, a run that a signal `stopped`,
the same run `finished`, and its `export`. The base models lie in `hub`, which has the layout of
Hugging Face's cache. The folder can be anywhere, since each config.yaml is edited to name the data
by a relative path. The other records say that the data lay in /stored, as if it had moved since.

`searches` has runs that take no steps, each made by a line of its commands.txt. The anonymiser's
folders go to `anonymized/VERSION`, in the same way.
"""

import json
import os
import shutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

WORK = tempfile.TemporaryDirectory()
ROOT = Path(WORK.name, "stored").resolve()
os.environ |= {"HF_HUB_CACHE": str(ROOT / "hub"), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
os.environ |= {name: f"{WORK.name}/{name}" for name in ("MODELYARD_CACHE", "MODELYARD_KEYS")}

import cover_helpers  # noqa: E402
import gan_helpers  # noqa: E402
import operator_helpers  # noqa: E402
import pytest  # noqa: E402
import runs_helpers  # noqa: E402
import shapes  # noqa: E402
import stored_uses as uses  # noqa: E402
import timm  # noqa: E402
import vlm_helpers  # noqa: E402

import modelyard  # noqa: E402
from modelyard.engine.trainer import Trainer  # noqa: E402
from modelyard.errors import Stopped  # noqa: E402

HERE = Path(__file__).resolve().parent
COMMIT = "0123456789" * 4
THIN = {"channels": [4, 4, 4, 4], "stem_width": 4}
FROZEN = "data/many task.model=stored/backbone task.image_size=32 runtime.precision=fp32"
SEARCHES = f"""\
modelyard train {FROZEN} task.head=kernel task.features=layers --out searches/kernel
modelyard train {FROZEN} train.time=1s --out searches/timed
modelyard sweep {FROZEN} task.head_l2=0.1..10.0 --trials 2 --out searches/sweep
"""
ANONYMIZED = """\
modelyard anonymize photos --to blurred
modelyard anonymize photos --to masked --method mask --detections /proc/self/cwd/given.json
modelyard anonymize photos --to corrected --boxes
"""


def publish(folder, name):
    repository = ROOT / "hub" / f"models--stored--{name}"
    shutil.copytree(folder, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    return f"stored/{name}"


def configs():
    root = shapes.write(Path("data/shapes"), train=9, val=3)
    routines = shapes.routines(root)
    for split in ("train", "val"):
        rows = [
            vlm_helpers.chat("<image>Colour?", path.parent.name, images=[f"shapes/{path}"])
            for path in sorted(each.relative_to(root) for each in root.glob(f"{split}/images/*/*"))
        ]
        pairs = [
            row | {"messages": row["messages"][:1], "chosen": "red", "rejected": "No"}
            for row in rows
        ]
        for name, records in ((split, rows), (f"{split}-pairs", pairs)):
            Path(f"data/{name}.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in records))
    for split, seeds in (("train", range(4)), ("val", range(4, 6))):
        crops = {f"{seed:03}": gan_helpers.body(seed) for seed in seeds}
        gan_helpers.write_tar(Path(f"data/crops/{split}/out-000000.tar"), crops)
    # JPEGs over twice as large as they are decoded to, and one that the run skips.
    runs_helpers.photos(Path("data/photos"), 24)
    Path("data/photos/red/empty.jpg").touch()

    resnet = {"name": "test_resnet", "pretrained": False, "options": THIN}
    photos = {"data": "data/photos", "model": resnet, "image_size": 16}
    teacher = Path(WORK.name, "teacher")
    modelyard.train({"task": photos}, teacher, ["train.steps=2", "runtime.precision=fp32"])
    modelyard.export(teacher, "data/teacher")
    vit = {"name": "test_vit", "pretrained": False, "options": {"embed_dim": 8, "depth": 1}}
    vit["options"] |= {"patch_size": 8}
    classify = {"data": routines["colour"]["data"], "image_size": 32}
    vlm = {"type": "vlm", "data": {split: f"data/{split}.jsonl" for split in ("train", "val")}}
    vlm |= {"model": publish(vlm_helpers.tiny("idefics3"), "vlm"), "lora": 2}
    operator = {"type": "operator", "model": publish(operator_helpers.kandinsky(), "prior")}
    operator |= {"mode": "table", "data": str(operator_helpers.layout("table", "data/pairs", 4))}
    operator |= {"tune": "lora:2", "views": 2, "sampling": {"steps": 3}, "previews": 1}
    routines["twins"]["batch_size"] = 4
    multitask = {"type": "multitask", "model": resnet, "image_size": 32, "routines": routines}
    # A larger epsilon keeps Adam from magnifying the rounding, in which processors differ.
    adam = {"lr": 0.01, "eps": 1e-3}
    return {
        "classify": {
            "task": classify | {"model": resnet},
            "optimizer": adam,
            "train": {"ema": 0.5},
        },
        "solved": {
            "task": {"type": "multitask", "model": resnet, "image_size": 16, "solve_head": True}
            | {"routines": {"colour": {"type": "classify", "data": "data/photos"}}},
            "optimizer": adam,
        },
        "photos": {"task": photos, "optimizer": adam},
        "student": {"task": photos | {"teacher": "data/teacher"}, "optimizer": adam},
        "private": {"task": classify | {"model": vit}, "privacy": {"noise_multiplier": 2}},
        "multitask": {
            "task": multitask | {"projection": {"layers": 2, "size": 4}, "training": "joint"},
            "optimizer": {"type": "sgd", "lr": 0.001, "momentum": 0},
        },
        "vlm": {"task": vlm | {"answers": {"max_new_tokens": 4}}, "optimizer": adam},
        "preferred": {
            "task": vlm
            | {"stage": "dpo", "answers": {"max_new_tokens": 4}}
            | {"data": {split: f"data/{split}-pairs.jsonl" for split in ("train", "val")}},
            "optimizer": adam,
        },
        "anonymize": {
            "task": gan_helpers.tiny("data/crops")["task"],
            "optimizer": {"eps": 1e-3},
        },
        "operator": {"task": operator, "optimizer": adam},
    }


def stop_midway(config, out):
    def after_step(loop, evaluate_and_save=Trainer._after_step):
        evaluate_and_save(loop)
        if loop.state.step == 2:
            signal.raise_signal(signal.SIGTERM)
            loop.signals.poll(False)

    with mock.patch.object(Trainer, "_after_step", after_step):
        try:
            modelyard.train(config, out)
        except Stopped:
            return
    raise AssertionError(f"{out} was not stopped")


def store(name, config):
    config["train"] = {"steps": 4, "batch_size": 4, "log_every": 1} | config.get("train", {})
    config["runtime"] = {"threads": 1, "workers": 0, "device": "cpu", "precision": "fp32"}
    config |= {"evaluation": {"every": 2}, "checkpoint": {"keep": 1}}
    stopped, finished, export = (Path(name, each) for each in ("stopped", "finished", "export"))
    Path(f"{name}.json").write_text(json.dumps(config, indent=1).replace(f"{ROOT}/", "") + "\n")
    stop_midway(config, stopped)
    modelyard.train(config, shutil.copytree(stopped, finished))
    modelyard.export(finished, export, uses.FORMATS[name])
    expected = {"scores": modelyard.evaluate(stopped)}
    expected |= {path.name: uses.predict(name, path) for path in (stopped, finished, export)}
    Path(name, "expected.json").write_text(json.dumps(expected) + "\n")
    for bulky in ("checkpoints", "previews"):
        shutil.rmtree(finished / bulky, ignore_errors=True)


def run_all(commands, folder):
    for line in commands.splitlines():
        assert operator_helpers.cli(*line.split()[1:]) == 0, line
    Path(folder, "commands.txt").write_text(commands)


def store_searches():
    runs_helpers.photos(Path("data/many"), 75)
    model = timm.create_model("test_resnet", num_classes=0, **THIN)
    backbone = Path(WORK.name, "backbone")
    timm.models.save_for_hf(model, backbone, model_args=THIN, safe_serialization=True)
    publish(backbone, "backbone")
    run_all(SEARCHES, "searches")
    runs = sorted(path.parent for path in Path("searches").rglob("model.safetensors"))
    predictions = {str(run): uses.predict("searches", run) for run in runs}
    Path("searches/predictions.json").write_text(json.dumps(predictions) + "\n")


def store_anonymized(folder):
    shutil.copytree(HERE / "anonymized/0.2.0/photos", folder / "photos")
    shutil.copy(HERE / "anonymized/0.2.0/given.json", folder)
    os.chdir(folder)
    drawn = {"action": "hide", "subject": "plates", "box": [2, 2, 12, 8]}
    corrections = Path(WORK.name, "corrections.json")
    files = [{"name": "a.jpg", "corrections": [drawn]}]
    corrections.write_text(json.dumps({"format": 1, "files": files}))
    with pytest.MonkeyPatch.context() as patch:
        cover_helpers.find_red(patch)
        run_all(ANONYMIZED, ".")
        assert cover_helpers.anonymize(*ANONYMIZED.split()[-4:], "--corrections", corrections) == 0


def make_portable():
    for path in (*ROOT.rglob("report.html"), *ROOT.rglob(".lock")):
        path.unlink()
    for path in ROOT.rglob("config.yaml"):
        path.write_text(path.read_text().replace(str(ROOT), os.path.relpath(ROOT, path.parent)))
    for name in ("run.json", "files.json", "trials.json", "sweep.json"):
        for path in ROOT.rglob(name):
            path.write_text(path.read_text().replace(str(ROOT), "/stored"))


def keep(folder, destination):
    shutil.copytree(folder, destination)
    files = [path for path in destination.rglob("*") if path.is_file()]
    tied = [str(path) for path in files if WORK.name.encode() in path.read_bytes()]
    assert not tied, f"these name the folder that they were made in: {tied}"


if __name__ == "__main__":
    version = modelyard.__version__
    assert not (HERE / version).exists(), f"{version} is stored already"
    print(f"storing with {modelyard.__file__}")
    ROOT.mkdir()
    os.chdir(ROOT)
    for name, config in configs().items():
        store(name, config)
    shutil.rmtree("painted")
    store_searches()
    make_portable()
    keep(ROOT, HERE / version)
    store_anonymized(anonymized := ROOT.with_name("anonymized"))
    keep(anonymized, HERE / "anonymized" / version)
