"""The examples in the docs and the recipes work."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

import modelyard
from modelyard.tasks import registry

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_example_task_learns(here, monkeypatch):
    module = sys.modules["sine"] = ModuleType("sine")
    Path("sine.py").write_text(blocks("architecture.md", "python")[0])
    exec(compile(Path("sine.py").read_text(), "sine.py", "exec"), vars(module))
    monkeypatch.setattr(registry, "task_class", lambda name: module.Sine)
    config = {"task": {"type": "sine"}, "train": {"epochs": 20}, "optimizer": {"lr": 0.05}}
    assert modelyard.train(config, "run")["val"]["loss"] < 0.01


def test_the_example_configs_and_recipes_load(here):
    Path("base.yaml").write_text("seed: 1")
    texts = [text for page in ROOT.glob("docs/*.md") for text in blocks(page.name, "yaml")]
    kinds = set()
    for text in texts:
        if re.search(r"^task:", text, re.MULTILINE):  # the others are parts of a config
            Path("example.yaml").write_text(text)
            kinds.add(modelyard.load_config("example.yaml").task.type)
    kinds |= {modelyard.load_config(path).task.type for path in ROOT.glob("recipes/*.yaml")}
    assert kinds >= {"classify", "multitask", "vlm", "operator", "anonymize"}


@pytest.mark.parametrize(
    ("step", "calls", "status"),
    [
        ("exit 3", [], 3),
        (
            "trap 'sleep 0.2; echo saved >>calls; exit 1' TERM; echo $$ >pid; kill -USR1 $PPID\n"
            "for _ in $(seq 300); do sleep 0.1; done",
            ["saved", "requeue 7"],
            0,
        ),
    ],
)
def test_the_slurm_file_requeues_only_after_a_save_for_the_time_limit(step, calls, status, here):
    stand_ins = {
        "srun": f"sleep 0.2; {step}",
        "scancel": "kill -TERM $(cat pid)",
        "scontrol": 'if [ $1 = show ]; then echo localhost; else echo "$@" >>calls; fi',
    }
    for name, body in stand_ins.items():
        Path(name).write_text(f"#!/bin/bash\n{body}\n")
        Path(name).chmod(0o755)
    Path("calls").touch()
    environment = {"PATH": f"{here}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    ended = subprocess.run(["bash", ROOT / "recipes/slurm.sbatch", "c.yaml"], env=environment)
    assert (Path("calls").read_text().splitlines(), ended.returncode) == (calls, status)
