import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.shell_completion import BashComplete

from modelyard.cli.main import modelyard

FILES = ["file"]


@pytest.fixture(autouse=True)
def configs(here):
    Path("run").mkdir()
    for name in ("v.yaml", "run/config.yaml"):
        Path(name).write_text("task: {type: vlm}")
    Path("broken.yaml").write_text("task: [")
    Path("code.py").write_text("open('ran', 'w')")


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("ex", ["export"]),
        ("train --np", ["--nproc"]),
        ("export run --format o", ["onnx"]),
        ("eval run --checkpoint ", ["best", "last"]),
        ("check --dialect po", ["pops"]),
        ("init a", ["anonymize"]),
        ("schema seg", ["segment"]),
        ("train ", FILES),
        ("predict run tr", FILES),
        ("train v.yaml --out ", FILES),
        ("train photos sche", ["schedule."]),
        ("train photos task.im", ["task.image_size="]),
        ("train v.yaml --out run seed = 1 task.lora.al", ["task.lora.alpha="]),
        ("train v.yaml task.data = tr", FILES),
        ("train v.yaml task.data ", FILES),
        ("train broken.yaml se", ["seed="]),
        ("train code.py se", ["seed="]),
        ("eval run task.lo", ["task.lora.", "task.loss=", "task.loss_chunk_size="]),
        ("demo anonymize task.gen", ["task.generator."]),
        ("anonymize photos bodies.th", ["bodies.threshold="]),
    ],
)
def test_what_is_offered(line, offered):
    *words, last = line.split(" ")
    items = BashComplete(modelyard, {}, "modelyard", "").get_completions(words, last)
    assert [item.value if item.type == "plain" else item.type for item in items] == offered
    assert not Path("ran").exists()


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_completes_a_key_without_torch():
    script = """
        eval "$(_MODELYARD_COMPLETE=bash_source modelyard)"
        compopt() { echo "$@"; }
        COMP_WORDS=(modelyard train v.yaml task.lora.al) COMP_CWORD=3
        PYTHONPROFILEIMPORTTIME=1 _modelyard_completion modelyard
        echo "${COMPREPLY[@]}"
    """
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    ended = subprocess.run(
        ["bash", "-c", script], capture_output=True, text=True, env=os.environ | path
    )
    assert ended.stdout == "-o nospace\ntask.lora.alpha=\n"
    imported = {line.split("|")[-1].strip() for line in ended.stderr.splitlines()}
    assert "click" in imported
    assert not {"torch", "numpy"} & imported
