import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from cover_helpers import MASK, anonymize, find_red, is_red, load, save, scene

from modelyard.anonymizer.destination import Destination
from modelyard.cli.main import _run


@pytest.fixture(autouse=True)
def shown(here, monkeypatch):
    for seed, name in enumerate(["a.png", "b.png", "deep/a.png"]):
        save(f"in/{name}", scene(seed=seed))
    return find_red(monkeypatch)


def test_a_repeated_command_redoes_only_what_changed(shown):
    def searched(*more):
        shown.clear()
        assert anonymize("in", "--to", "out", *MASK, *more) == 0
        assert not any(is_red(load(path)).any() for path in Path("out").rglob("*.png"))
        assert len(json.loads(Path("out/detections.json").read_text())["annotations"]) == 3
        return len(shown)

    assert (searched(), searched()) == (3, 0)
    save("in/a.png", scene(person=(30, 8, 46, 40)))
    assert searched() == 1
    Path("out/b.png").unlink()
    shutil.copy("in/deep/a.png", "out/deep/a.png")
    assert searched() == 2
    assert searched("fill=black") == 3
    Path("model.onnx").write_text("one")
    assert (searched("bodies=model.onnx"), searched("bodies=model.onnx")) == (3, 0)
    Path("model.onnx").write_text("two")
    assert searched("bodies=model.onnx") == 3


@pytest.mark.parametrize(
    ("source", "to", "message"),
    [
        ("in", "in", "never overwritten"),
        ("in", "alias", "never overwritten"),
        ("in/a.png", "in", "never overwritten"),
        ("in/a.png", "alias/a.png", "never overwritten"),
        ("in", "in/deep", "holds some of the inputs"),
        ("in/a.png", "in/b.png", "not written by modelyard"),
        ("in/deep", "in", "not written by modelyard"),
        ("in/a.png", "a.jpg", "keep their format"),
        ("missing", "out", "does not exist"),
    ],
)
def test_no_file_of_the_user_is_replaced(source, to, message, here, capsys):
    Path("alias").symlink_to("in")
    before = {path: path.is_file() and path.read_bytes() for path in here.rglob("*")}
    assert anonymize(source, "--to", to) == 2
    assert message in capsys.readouterr().err
    assert before == {path: path.is_file() and path.read_bytes() for path in here.rglob("*")}


def test_outputs_inside_the_input_folder_are_not_taken_for_inputs(shown):
    assert anonymize("in", "--to", "in/out") == anonymize("in", "--to", "in/out") == 0
    assert len(shown) == 3


def test_two_commands_do_not_share_a_folder(here, capsys):
    with Destination(here / "in", here / "out", {}).claimed():
        assert anonymize("in", "--to", "out") == 2
    assert "Another command" in capsys.readouterr().err


def test_flags_win_over_the_file(capsys):
    Path("job.yaml").write_text(
        "job: anonymize\ninput: in\noutput: first\nfill: black\nbodies: {method: pixelate}"
    )
    assert _run(["check", "job.yaml"]) == 0
    assert anonymize("--config", "job.yaml") == 0
    assert load("first/a.png")[20, 18].any()
    shutil.copy("in/a.png", "${odd}=1.png")
    assert anonymize("${odd}=1.png", "--to", "second", "--config", "job.yaml", "method=mask") == 0
    assert not load("second/${odd}=1.png")[20, 18].any()
    assert anonymize("in", "--to", "third", "bodies.treshold=0.1") == 2
    assert "threshold" in capsys.readouterr().err
    assert anonymize("in") == anonymize("in", "--to", "third", "--method", "generate") == 2
    assert "none is shipped" in capsys.readouterr().err
    assert not Path("third").exists()


@pytest.mark.parametrize(("tile", "left"), [("null", True), (100, False)])
def test_tiles_find_people_too_small_in_the_whole_picture(tile, left, monkeypatch):
    find_red(monkeypatch, lambda pixels: max(pixels.shape) <= 100)
    pixels = scene(430, 250, None)
    for x, y in np.random.default_rng(0).integers(0, (430, 250), (30, 2)):
        pixels[y : y + 9, x : x + 5] = 255, 0, 0
    save("large.png", pixels)
    assert anonymize("large.png", "--to", "out", *MASK, f"tile={tile}") == 0
    assert is_red(load("out/large.png")).any() == left
    assert (load("out/large.png") != pixels).any(-1).mean() < 0.05


def test_an_output_that_was_touched_up_is_never_replaced(capsys):
    assert anonymize("in", "--to", "out") == 0
    save("out/a.png", scene(person=None))
    assert anonymize("in", "--to", "out") == 0
    assert "was edited, and is kept" in capsys.readouterr().err
    assert anonymize("in", "--to", "out", *MASK) == 2
    assert np.array_equal(load("out/a.png"), scene(person=None))


def test_a_deleted_output_leaves_no_record_and_hidden_files_are_named(capsys):
    assert anonymize("in", "--to", "out") == 0
    Path("out/a.png").unlink()
    Path("in/a.png").rename("in/.a.png")
    assert anonymize("in", "--to", "out") == 0
    assert ".a.png" in capsys.readouterr().err
    assert len(list(Path("out/.anonymize").glob("*.json*"))) == 2 * 2
