"""The tutorials' own commands, run in order on tiny models."""

import io
import json
import re
import shlex
import subprocess
from pathlib import Path

import cover_helpers
import operator_helpers
import pytest
import runs_helpers
import vlm_helpers
from docs_helpers import blocks, commands, parsed

from modelyard.cli.main import _run
from modelyard.runs.table import read_csv

pytestmark = pytest.mark.usefixtures("here")
TUTORIALS = Path(__file__).parents[1] / "docs/tutorials"
TASKS = ["classify", "multitask", "vlm", "anonymize", "operator"]
BRIEF = ["train.epochs=null", "train.steps=2", "runtime.workers=0", "runtime.threads=1"]
# The lines of output that do not depend on the model.
SAME_FOR_ANY_MODEL = re.compile(r"wrote |done\. |Held out |\$ modelyard pack|anonymising ")


def is_printed(shown, printed):
    """Whether a page's line is a line of the output, in which `...` stands for any text."""
    pattern = ".*".join(map(re.escape, shown.split("...")))
    return re.search(f"^\ufeff?{pattern}$", printed, re.MULTILINE)


@pytest.fixture
def follow(capfd, monkeypatch):
    """Runs a page, with further arguments for some commands, and checks the output it shows."""

    def run(line, smaller):
        words = shlex.split(line)
        if words[0] == "modelyard":
            assert _run([*words[1:], *smaller.get(words[1], ())]) == 0, line
        elif words[0] == "curl":  # A red patch stands for the people in a downloaded photo.
            cover_helpers.save(words[words.index("-o") + 1], cover_helpers.scene())
        else:
            subprocess.run(words, check=True)

    def page(task, **smaller):
        text = (TUTORIALS / f"{task}.md").read_text()
        typed = re.findall(r"^> (.*\n)", "".join(blocks(text, "text")), re.MULTILINE)
        monkeypatch.setattr("sys.stdin", io.StringIO("".join(typed)))
        for script, shown in re.findall(r"```sh\n(.*?)```(?:\n\n```text\n(.*?)```)?", text, re.S):
            for line in script.replace("\\\n", "").splitlines():
                run(line, smaller)
            printed = "".join(capfd.readouterr())
            assert "it/s]" not in printed, "a library drew its own progress bar"
            for line in shown.splitlines():
                if "cat " in script or SAME_FOR_ANY_MODEL.match(line):
                    assert is_printed(line, printed), f"{line}\nis not in:\n{printed}"

    return page


@pytest.mark.parametrize("task", TASKS)
def test_a_tutorials_commands_parse(task):
    text = (TUTORIALS / f"{task}.md").read_text()
    found = commands("".join(blocks(text, "sh")))
    assert ["demo", task] in [[words[0], parsed(words).get("task")] for words in found]


def test_the_pictures_are_small_and_all_shown():
    text = "".join(page.read_text() for page in TUTORIALS.glob("*.md"))
    pictures = set(TUTORIALS.glob("images/*"))
    assert {TUTORIALS / name for name in re.findall(r"\((images/.*?)\)", text)} == pictures
    assert sum(picture.stat().st_size for picture in pictures) < 1e6


@pytest.mark.slow
def test_classify(follow):
    backbone = runs_helpers.pretrained(Path("backbone"))
    follow("classify", demo=BRIEF, train=[f"task.model={backbone}"], export=["--max-drop=1"])
    labels = {row["name"][2:]: row["name"][0] for row in read_csv(Path("first/data.csv"))}
    assert (labels["0003.png"], labels["0007.png"]) == ("8", "1")
    assert Path("digits/3/0003.png").exists() and Path("model/model.onnx").exists()


@pytest.mark.slow
def test_multitask(follow):
    tiny = [*runs_helpers.TINY, *BRIEF]
    follow("multitask", demo=tiny, train=tiny)
    assert "task.routines.size.weight" in Path("compared.html").read_text()
    assert len(list(Path("predicted/outline").iterdir())) == 4


@pytest.mark.slow
def test_vlm(follow):
    size = "task.model.processor_options.max_image_size.longest_edge=16"
    tiny = [f"task.model={vlm_helpers.tiny('idefics3')}", "task.answers.max_new_tokens=2", size]
    short = ["--max-new-tokens=2"]
    follow("vlm", demo=tiny + BRIEF, check=tiny, chat=short, predict=short)
    assert "json_fields" in Path("scored/scores.json").read_text()
    assert json.loads(Path("model/config.json").read_text())["dtype"] == "float32"


@pytest.mark.slow
def test_anonymize(follow, monkeypatch):
    cover_helpers.find_red(monkeypatch)
    follow("anonymize", demo=BRIEF)
    assert not cover_helpers.is_red(cover_helpers.load("masked/street.jpg")).any()
    assert Path("blurred/review.html").exists()
    assert Path("one.png").read_bytes() != Path("two.png").read_bytes()


@pytest.mark.slow
def test_operator(follow):
    tiny = [f"task.encoder={operator_helpers.kandinsky()}", "task.model.width=16"]
    follow("operator", demo=tiny + BRIEF)
    assert Path("painted/operator_circle_red.jpg").exists()
    assert Path("tiled/place_triangle_blue_tiles.jpg").exists()
