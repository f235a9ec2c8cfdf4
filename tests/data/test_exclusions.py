"""task.data.exclude leaves out the images that a CSV names, and changes nothing else."""

from pathlib import Path

import pytest
import runs_helpers
import shapes
from layouts import images, png, write

import modelyard
from modelyard.data.config import DataConfig
from modelyard.data.dataset.load import open_splits
from modelyard.data.dataset.pack import pack
from modelyard.errors import InputError
from modelyard.runs.table import read_csv, write_csv

pytestmark = pytest.mark.usefixtures("here")
UNSPLIT = [f"{label}/{n}.png" for label in "ab" for n in range(10)]
SPLIT = [f"{s}/{label}/{n}.png" for s in ("train", "val", "test") for label in "ab" for n in "012"]


def opened(text=None, location="data", private=False, **keys):
    if text is not None:
        Path("out.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        keys["exclude"] = "out.csv"
    return open_splits(DataConfig(train=location, **keys), 8, private=private)


def names(splits):
    return {(split, each.name(n)) for split, each in splits.sets.items() for n in range(len(each))}


@pytest.mark.parametrize("keys", [{}, {"private": True}, {"fold": (2, 3)}, {"scan": False}])
def test_no_other_image_changes_its_split(keys, caplog):
    write(UNSPLIT)
    whole = opened(**keys)
    gone = sorted(names(whole))[:3] + sorted(names(whole))[-1:]
    other = sorted(names(whole))[5][1]
    rows = [{"issue": "x", "split": split, "path": name, "other": other} for split, name in gone]
    write_csv(Path("audit.csv"), rows)
    less = opened(exclude="audit.csv", **keys)
    assert names(less) == names(whole) - set(gone)
    assert less.fingerprint() != whole.fingerprint()
    train, val = map(len, whole.sets.values())
    assert f"Left out 3 of {train} train, 1 of {val} val images" in caplog.text
    assert opened("issue,split,path\n", **keys).fingerprint() == whole.fingerprint()


@pytest.mark.parametrize(
    "text",
    [
        "split,path\nval,a/1.png\nval,a/1.png\n",
        "\ufeffissue;Split;Path;score\r\nlabel;Validation;a\\1.png;0,93\r\n;;;\r\n",
        "My list\n\npath\tsplit\n./a/1.png\tval\n".encode("utf-16"),
        "path\nval/a/1.png",
        "path\n{here}/data/val/a/1.png",
        "path\n{here}/link/a/1.png",
        "path\nC:\\Users\\me\\photos\\val\\a\\1.png",
    ],
)
def test_the_forms_of_a_file(text, here):
    write(SPLIT)
    Path("link").symlink_to("data/val")
    text = text.format(here=here) if isinstance(text, str) else text
    assert names(opened()) - names(opened(text)) == {("val", "a/1.png")}


def test_names_that_a_spreadsheet_could_misread():
    odd = ["=a/1.png", "=a/x;y.png", "'b/1.png", "'b/x, y.png"]
    write([*odd, "=a/2.png", "'b/2.png"])
    write_csv(Path("audit.csv"), ({"path": name} for name in odd))
    kept = {("train", "=a/2.png"), ("train", "'b/2.png")}
    assert names(opened(exclude="audit.csv", val_fraction=0)) == kept
    assert (
        names(opened("path\n=a/1.png\n=a/x;y.png\n'b/1.png\n\"'b/x, y.png\"", val_fraction=0))
        == kept
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path\na/1.png", r"more than one image.*\n  line 2: a/1.png may be .*test/a/1.png or "),
        ("path,split\n1.png,val", "more than one image"),
        ("path,split\na/1.png,val\na/7.png,val", r"name no image.*\n  line 3: a/7.png \(val\)$"),
        ("path,split\nc/1.png,val", "name no image"),
        ("path\n{here}/elsewhere/val/a/1.png", "name no image"),
        ("path,split\na/1.png,dev set", "line 2: the split 'dev set' is not"),
        ("val/a/1.png", "no column named path"),
        ("path\n" + "\n".join(SPLIT[-6:]), "leaves no test image"),
    ],
)
def test_a_row_that_is_not_clear_is_refused(text, message, here):
    write(SPLIT), write(SPLIT, "elsewhere")
    with pytest.raises(InputError, match=message):
        opened(text.format(here=here))


def test_an_image_that_is_left_out_is_no_longer_a_problem(caplog):
    bad = {"train/a/p1_bad.png": b"not an image", "val/a/p1_twin.png": png("train/a/p1.png")}
    write(images("train/a/p1.png train/b/p2.png val/a/p3.png") | bad)
    splits = opened("path\n" + "\n".join(bad), on_error="fail", group_pattern=r"p\d")
    assert len(names(splits)) == 3 and not splits.duplicates
    assert "WARNING" not in caplog.text


def test_shards_and_repeated_rows():
    write(images(*UNSPLIT))
    pack("data", Path("shards"))
    assert len(names(opened("path\na/1.png", "shards"))) == 19
    write({"a.csv": "\n".join(["path,label", *(f"{n},{n[0]}" for n in [*UNSPLIT, "a/1.png"])])})
    assert sum(map(len, opened("path\na/1.png", "data/a.csv").sets.values())) == 19


def test_a_run_and_its_evaluations():
    runs_helpers.photos(Path("photos"), 30), runs_helpers.photos(Path("new"), 3, seed=1)
    brief = [*runs_helpers.TINY, "train.steps=1", "runtime.workers=0"]
    modelyard.train("photos", "whole", brief)
    held = [row["name"] for row in read_csv(Path("whole/data.csv")) if row["split"] == "val"]
    Path("out.csv").write_text(f"split,path\nval,{max(held)}")
    brief.append("task.data.exclude=out.csv")
    assert modelyard.train("photos", "clean", brief)["val"]["count"] == 5

    def count(run, *overrides):
        return modelyard.evaluate(run, overrides)["val"]["count"]

    assert count("clean") == count("whole", brief[-1]) == 5
    assert (count("clean", "task.data.exclude=null"), count("clean", "task.data.val=new")) == (6, 3)
    Path("out.csv").write_text("path")
    with pytest.raises(InputError, match="holds a run on other data"):
        modelyard.train("photos", "clean", brief)


def test_every_kind_of_routine_leaves_them_out():
    root = shapes.write(Path("data"), 9, 4)
    Path("out.csv").write_text("path\ntrain/images/red/2.png\nval/images/blue/0.png")
    routines = shapes.routines(root)
    for each in routines.values():
        data = each["data"] if isinstance(each["data"], dict) else {"train": each["data"]}
        each["data"] = data | {"exclude": "out.csv"}
    modelyard.train(shapes.config({"routines": routines}, train={"steps": 1}), "run")
    for found in runs_helpers.info("run")["data"]["routines"].values():
        assert (found["train"]["count"], found["val"]["count"]) == (8, 3)
