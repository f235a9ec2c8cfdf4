"""The manual builds, and the commands and examples in it and in the recipes work."""

import io
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import click
import cover_helpers
import operator_helpers
import pytest
import runs_helpers
import shapes
import vlm_helpers
from docs_helpers import blocks, commands, parsed
from mkdocs.commands.build import build
from mkdocs.config import load_config
from PIL import Image

import modelyard
from modelyard import api
from modelyard.cli.group import split_arguments
from modelyard.cli.keys import config_of, keys_of
from modelyard.cli.main import _run
from modelyard.cli.main import modelyard as cli
from modelyard.tasks import registry
from modelyard.tasks.operator.compose.tree import parse

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
RECIPES = sorted(ROOT.glob("recipes/*.yaml"))
TASK_PAGES = ["classify", "multitask", "vlm", "generators", "operators"]

_SIMCLR = {"train_data": {"input_path": "train*", "global_batch_size": 4}}
_OPTIMIZER = {"optimizer": {"type": "sgd"}, "learning_rate": {"type": "constant"}}
# The least that stands for each file which the docs name but do not show.
FILES = {
    "config.yaml": {"task": {"data": "photos"}},
    "classify.yaml": {"task": {"data": "photos"}},
    "gpu.yaml": {"model": {"name": "resnet"}, "train_dataset": {"builder": "records"}},
    "efficientnet-b0-gpu.yaml": {"train_dataset": {"batch_size": 4}},
    "imagenet_simclr_multitask_tpu.yaml": {
        "task": {"task_routines": [{"task_name": name, "task_config": _SIMCLR} for name in "ab"]},
        "trainer": {"train_steps": 4, "optimizer_config": _OPTIMIZER},
    },
    "imagenet_resnet50_gpu.yaml": {"task": {"train_data": {"global_batch_size": 4}}},
    "qwen3vl_30B_config_v1.yaml": {
        "model": {"model_name_or_path": "org/model"},
        "data": {"dataset_param": {"basic_parameters": {"dataset": "a.json"}}},
        "training": {"micro_batch_size": 1},
    },
    "qwen3_lora_sft.yaml": {"model_name_or_path": "org/model", "dataset": "one"},
    "train/texturing.yaml": {"mode": "texture", "dataset_path": "data"},
    "infer/texturing.yaml": dict.fromkeys(["prior_path", "dir_a", "dir_b", "output_dir_name"], "x"),
    "configs/fdh/styleganL.py": (
        "from tops.config import LazyCall as L\n"
        "from dp2.generator.stylegan_unet import StyleGANUnet\n"
        "train = dict(batch_size=8)\n"
        "generator = L(StyleGANUnet)(cnum=4)\n"
    ),
    "configs/anonymizers/FB_cse.py": (
        "from tops.config import LazyCall as L\n"
        "from dp2.anonymizer import Anonymizer\n"
        "anonymizer = L(Anonymizer)()\n"
    ),
}


def write_files(text):
    """Write the files that a page's commands name: its own open with their name in a comment."""
    shown = re.findall(r"```\w+\n# (\w+\.(?:yaml|py))\n(.*?)```", text, re.DOTALL)
    for name, content in (FILES | dict(shown)).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    shutil.copytree(ROOT / "recipes", "recipes", dirs_exist_ok=True)


def load(words):
    """Parse a command, and load its config without touching any data."""
    options = parsed(words)
    if words[0] in ("train", "check", "convert") or "--config_path" in "".join(words):
        api.open_config(*split_arguments(options["arguments"]), None)
    elif words[0] == "anonymize":
        api.open_config([options["config"] or {"job": "anonymize"}], options["arguments"][1:], None)
    elif words[0] == "compose":
        parse(options["tree"])


@pytest.fixture
def sine(here, monkeypatch):
    """The example task's package, installed as architecture.md says."""
    (toml,) = blocks((DOCS / "architecture.md").read_text(), "toml")
    points = re.sub(r'project\.entry-points\.|"', "", toml)
    Path("sine-1.dist-info").mkdir()
    Path("sine-1.dist-info/METADATA").write_text("Name: sine\nVersion: 1\n")
    Path("sine-1.dist-info/entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(here)
    yield
    sys.modules.pop("sine", None)


def test_the_manual_builds_and_needs_no_other_host(tmp_path):
    config = load_config(str(ROOT / "mkdocs.yml"), site_dir=str(tmp_path))
    assert config.strict
    build(config)
    pages = {page.stem: page.read_text() for page in tmp_path.glob("*.html")}
    assert pages.keys() >= {page.stem for page in PAGES[1:]}
    for html in pages.values():
        assert not re.findall(r'(?:src|<link[^>]*href)="(?:\w+:)?//[^"]*', html)


def test_links_that_leave_the_manual_or_enter_it_lead_to_files():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.parametrize("name", ["keys", "api"])
def test_the_reference_is_current(name):
    written = runpy.run_path(str(DOCS / f"{name}.py"))["render"]()
    is_current = written == (DOCS / f"{name}.md").read_text("utf-8")
    assert is_current, f"run: python docs/{name}.py"


def test_every_public_name_is_in_the_reference():
    described = re.findall(r"^### `(\w+)`", (DOCS / "api.md").read_text(), re.MULTILINE)
    assert not set(modelyard.__all__) - set(described), "add them to CHAPTERS in docs/api.py"


def test_the_glossary_names_keys_that_exist():
    first_cells = re.findall(r"^\| ([^|]+)", (DOCS / "glossary.md").read_text(), re.MULTILINE)
    named = set(re.findall(r"`([a-z][\w.]*)", " ".join(first_cells)))
    known = {key for task in registry.BUILT_IN for key in keys_of(config_of(task))}
    known |= {key for job in registry.JOBS for key in keys_of(registry.job_class(job))}
    assert "runtime.parallel.recompute" in named and not named - known


def test_the_task_pages_have_the_same_headings():
    texts = [(DOCS / f"{name}.md").read_text() for name in TASK_PAGES]
    assert len({tuple(re.findall(r"^## .*", text, re.MULTILINE)) for text in texts}) == 1


def test_every_command_is_listed():
    listed = re.findall(r"(?:^\| |, )`(\w+)", (DOCS / "commands.md").read_text(), re.MULTILINE)
    assert set(cli.list_commands(click.Context(cli))) <= set(listed)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_each_command_parses_and_each_config_loads(page, sine):
    write_files(text := page.read_text())
    for script in blocks(text, "sh"):
        for words in commands(script):
            load(words)
            if words[0] == "init" and not Path(f"{words[1]}.yaml").exists():
                assert _run(words) == 0  # later commands name the file that it writes
    for line in re.findall(r"`modelyard ([a-z][^`]*)`", text):
        with suppress(click.MissingParameter):  # a sentence may name a command alone
            parsed(commands(f"modelyard {line}".replace("TASK", "vlm"))[0])
    for config in blocks(text, "yaml"):
        whole = re.search(r"^(task|job):", config, re.MULTILINE)
        Path("base.yaml").write_text("seed: 1")
        Path("example.yaml").write_text(config if whole else f"{config}task: {{data: photos}}")
        api.open_config(["example.yaml"], [], None)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.stem)
def test_a_recipe_opens_with_its_command_and_result(recipe, here):
    write_files("")
    opening = re.match(r"(#.*\n)+", recipe.read_text())[0]
    script, result = re.sub(r"(?m)^# ?", "", opening).split("\n\n", 1)
    *_, last = found = commands(script)
    assert last[:2] == ["train", f"recipes/{recipe.name}"] and re.search(r"\d\.\d", result)
    for words in found:
        load(words)


def follow(page, expected=("train", "eval", "predict"), start="# ", **smaller):
    """Run a page's commands from one heading to the next, with further arguments."""
    write_files(text := (DOCS / f"{page}.md").read_text())
    found = commands("".join(blocks(text.partition(start)[2].split("\n##")[0], "sh")))
    for words in found:
        assert _run([*words, *smaller.get(words[0], ())]) == 0, words
    assert set(expected) <= {words[0] for words in found}


BRIEF = ["train.epochs=null", "train.steps=2", "train.batch_size=4", "runtime.threads=1"]


def test_the_classify_page(here, capsys):
    shutil.copy(runs_helpers.photos(Path("photos"), 15) / "red/002.jpg", "photo.jpg")
    follow("classify", train=[*runs_helpers.TINY, *BRIEF])
    assert "photo.jpg" in capsys.readouterr().out and Path("model/config.json").exists()


def test_the_start_page(here):
    shutil.copy(runs_helpers.photos(Path("photos"), 15) / "red/002.jpg", "photo.jpg")
    for words in commands(blocks((DOCS / "index.md").read_text(), "sh")[-1]):
        smaller = [*runs_helpers.TINY, *BRIEF] if words[0] in ("check", "train") else []
        assert _run([*words, *smaller]) == 0, words
    assert Path("run/report.html").exists() and Path("model/card.json").exists()


def test_the_python_example(here):
    shutil.copy(runs_helpers.photos(Path("photos"), 15) / "red/002.jpg", "photo.jpg")
    example, *_ = blocks((DOCS / "python.md").read_text(), "python")
    exec(
        example.replace('{"task.model": "resnet18"}', str([*runs_helpers.TINY, *BRIEF])),
        names := {},
    )
    assert names["scores"]["val"]["count"] == 3


def test_the_multitask_page(here):
    shutil.copy(runs_helpers.photos(Path("flowers"), 15) / "red/002.jpg", "photo.jpg")
    shapes.write(Path("people"), 8, 2)
    follow("multitask", train=[*runs_helpers.TINY, *BRIEF])
    assert any(Path("out/people").iterdir()) and Path("model/card.json").exists()


def test_the_vlm_page(here, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello"))
    (record,) = blocks((DOCS / "vlm.md").read_text(), "json")
    Path("charts").mkdir()
    vlm_helpers.picture("charts/one.png"), vlm_helpers.picture("photo.jpg")
    Path("charts/train.jsonl").write_text(record * 4)
    Path("charts/val.jsonl").write_text(record.replace("tallest", "lowest"))
    tiny = [f"task.model.name={vlm_helpers.tiny('idefics3')}", "task.answers.max_new_tokens=2"]
    follow("vlm", check=tiny + BRIEF, train=tiny + BRIEF, chat=["--max-new-tokens=2"])
    assert Path("model/config.json").exists()


def test_the_anonymize_and_generators_pages(here, monkeypatch):
    cover_helpers.find_red(monkeypatch)
    for split, number in [*(("train", n) for n in range(4)), ("val", 4), ("val", 5)]:
        pixels = cover_helpers.scene(80, 96, (20, 10, 56, 86), number)
        cover_helpers.save(f"people/{split}/images/{number}.png", pixels)
        cover_helpers.save(f"people/{split}/masks/{number}.png", cover_helpers.is_red(pixels))
    cover_helpers.save("photos/a.png", pixels)
    thin = ["task.generator={width: 2, z_size: 6, w_size: 5}", "task.discriminator.width=2"]
    follow("anonymize", expected={"anonymize"})
    follow("generators", train=[*thin, "task.image_size=[16, 8]", "task.metrics.during=[]", *BRIEF])
    for folder in ("blurred", "repainted"):
        assert (cover_helpers.load(f"{folder}/a.png") != pixels)[10:86, 20:56].any(2).mean() > 0.9


def test_the_operators_page(here):
    noise, save = operator_helpers.noise, operator_helpers.save
    for number in range(9):
        save(noise(number), f"objects/scenes/{number}.jpg")
        save(Image.new("L", (40, 32), 255), f"objects/masks/{number}_1.png")
    operator_helpers.plain("textures", 9), operator_helpers.plain("photos", 3)
    for number, name in enumerate(["cup", "wood", "beach"]):
        save(noise(20 + number), f"{name}.jpg")
    tiny = [f"task.encoder={operator_helpers.kandinsky()}", "task.model.width=16", *BRIEF]
    follow("operators", start="### On a CPU", pairs=["--per-object=2", "--grid=2"], train=tiny)
    (example,) = blocks((DOCS / "operators.md").read_text(), "python")
    exec(example, names := {})
    assert len(names["result"]["embedding"]) == operator_helpers.WIDTH


def test_the_example_task_learns(sine):
    write_files(text := (DOCS / "architecture.md").read_text())
    for words in commands(*blocks(text, "sh")):
        assert _run(words) == 0
    assert modelyard.evaluate("run")["val"]["loss"] < 0.02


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
