"""Corrections change only what they name, last, and never uncover the wrong person."""

import json
import shutil
from pathlib import Path

import pytest
from cover_helpers import MASK, anonymize, coco, find_red, load, refuse_faces, save, scene
from hypothesis import given
from hypothesis import strategies as st
from review_helpers import LEFT, RIGHT, frames_showing, on_page, pair, visible, walkers

from modelyard.anonymizer.detect import detectors
from modelyard.anonymizer.review.corrections import FileCorrections
from modelyard.anonymizer.review.corrector import Corrector
from modelyard.anonymizer.review.marks import Marks
from modelyard.data.media.regions import Detection

CORNER, MIDDLE = [0, 42, 8, 48], [30, 42, 38, 48]
KEEP_LEFT = {"action": "keep", "subject": "bodies", "id": 1, "box": LEFT}


@pytest.fixture
def shown(here, monkeypatch):
    """The folder `out` is finished."""
    for seed, name in enumerate(["a.png", "b.png"]):
        save(f"in/{name}", pair(seed))
    shown = find_red(monkeypatch)
    assert run() == 0
    shown.clear()
    return shown


def run(*more):
    return anonymize("in", "--to", "out", *MASK, "closer=false", "faces.sideways=false", *more)


def hide(box, subject="other", action="hide", **more):
    return {"action": action, "subject": subject, "box": box, **more}


def corrected(*corrections, name="a.png", path="c.json", day=1):
    """Write a corrections file as the page would. Returns the option that reads it."""
    entry = {"name": name, "input": on_page()[name]["input"], "saved": f"2020-01-0{day}T00:00:00Z"}
    Path(path).write_text(
        json.dumps({"format": 1, "files": [entry | {"corrections": corrections}]})
    )
    return "--corrections", path


def is_masked(box):
    return (load("out/a.png")[box[1] : box[3], box[0] : box[2]] == 127).all()


def test_only_the_corrected_file_is_redone_and_its_corrections_last(shown, capsys):
    other = Path("out/b.png").stat().st_mtime_ns
    option = corrected(KEEP_LEFT, hide(CORNER, "plates"), hide(MIDDLE, "faces"))
    assert run(*option) == 0
    assert "Hid 3 bodies, 1 face and 1 plate in 2 files" in capsys.readouterr().err
    assert Path("out/b.png").stat().st_mtime_ns == other
    listed = json.loads(Path("out/detections.json").read_text())
    names = {each["id"]: each["name"] for each in listed["categories"]}
    found = [names[each["category_id"]] for each in listed["annotations"] if each["image_id"] == 1]
    assert found == ["person", "plates", "face"]
    shown.clear()
    assert (run(*option), run(), run("--review-originals"), shown) == (0, 0, 0, [])

    Path("c.json").unlink()
    Path("out/a.png").unlink()
    assert run("bodies.margin=0.1") == 0
    assert (visible("out/a.png"), visible("out/b.png")) == ([1, 0], [0, 0])
    assert is_masked(CORNER) and is_masked(MIDDLE)


def test_a_later_round_loses_no_box_and_an_earlier_one_uncovers_nobody(shown, capsys):
    first = corrected(KEEP_LEFT, hide(CORNER), path="first.json")
    assert run(*first) == run(*corrected(hide(MIDDLE), day=2)) == 0
    assert is_masked(CORNER) and is_masked(MIDDLE)
    assert visible("out/a.png") == [0, 0]
    assert run(*first) == 0
    assert "a.png has later corrections" in capsys.readouterr().err
    assert visible("out/a.png") == [0, 0]
    assert run(*corrected(hide(CORNER, action="erase"), day=3)) == 0
    assert (is_masked(CORNER), is_masked(MIDDLE)) == (False, True)


def test_a_forgotten_option_does_not_quietly_uncover_what_was_reviewed(shown, capsys):
    option, before = corrected(KEEP_LEFT), Path("out/a.png").read_bytes()
    assert run(*option, "--target", "faces") == 2
    assert "a.png was reviewed with other settings" in capsys.readouterr().err
    assert Path("out/a.png").read_bytes() == before
    assert run(*option) == 0
    assert "keep these visible:\n  a.png: 1 body" in capsys.readouterr().err
    assert run(*option, "--target", "faces") == 0
    assert "the outputs hid bodies, and their new versions will not" in capsys.readouterr().err


def test_a_person_is_known_by_place_and_not_by_id(shown, capsys):
    def listing(*boxes):
        found = [{"bbox": [box[0], box[1], box[2] - box[0], box[3] - box[1]]} for box in boxes]
        return *coco({"a.png": found, "b.png": []}), "--target", "bodies"

    option = corrected(KEEP_LEFT)
    assert run(*listing(RIGHT, LEFT)) == run(*option, *listing(RIGHT, LEFT)) == 0
    assert visible("out/a.png") == [1, 0]
    assert on_page()["a.png"]["corrections"][0]["id"] == 2
    assert "check the corrections" not in capsys.readouterr().err
    # One box around both people, and two boxes that could each be the one.
    for boxes in ([[10, 8, 56, 40]], [[10, 8, 27, 40], [9, 8, 26, 40], RIGHT]):
        assert run(*listing(*boxes)) == 0
        assert visible("out/a.png") == [0, 0]
        assert "a.png: 1 kept or removed box no longer matched" in capsys.readouterr().err


def test_in_another_input_nobody_is_uncovered_and_the_boxes_stay(shown, capsys):
    assert run(*corrected(KEEP_LEFT, hide(CORNER), name="b.png")) == 0
    assert run(*corrected(KEEP_LEFT, hide(CORNER))) == 0
    save("in/a.png", pair(seed=5))
    for _ in range(2):
        assert run() == 0
        assert "a.png: The input has changed" in capsys.readouterr().err
    assert (visible("out/a.png"), visible("out/b.png")) == ([0, 0], [1, 0])
    assert is_masked(CORNER)
    assert run(*corrected(hide(CORNER), day=2)) == 0
    assert "has changed" not in capsys.readouterr().err


def test_drawn_boxes_follow_a_renamed_input(shown):
    assert run(*corrected(KEEP_LEFT, hide(CORNER))) == 0
    Path("in/a.png").rename("in/e\u0301.png")
    Path("out/a.png").unlink()
    assert run() == 0
    shown.clear()
    assert (run(), shown) == (0, [])
    Path("c.json").write_text(json.dumps(entry(hide(MIDDLE), name="\xe9.png")))
    assert run("--corrections", "c.json") == 0
    Path("out/e\u0301.png").rename("out/a.png")
    assert is_masked(CORNER) and is_masked(MIDDLE)
    assert visible("out/a.png") == [0, 0]


def test_a_box_that_hides_nothing_is_reported(shown, capsys):
    assert run(*corrected(hide([100, 100, 120, 120]))) == 0
    assert "1 drawn box lies outside the picture" in capsys.readouterr().err


def test_a_correction_does_not_cost_the_faces_of_a_model_that_is_gone(shown, monkeypatch, capsys):
    shutil.rmtree("out")
    find_red(monkeypatch, subjects=("faces",))
    assert run() == 0
    refuse_faces(monkeypatch)
    assert run(*corrected(hide(CORNER))) == 2
    assert "hides faces whose detector cannot be loaded" in capsys.readouterr().err
    assert visible("out/a.png") == [0, 0]
    find_red(monkeypatch, subjects=("faces",))
    assert run() == 0
    assert is_masked(CORNER)


def test_without_a_default_model_corrections_and_edits_work_as_ever(shown, monkeypatch, capsys):
    shutil.rmtree("out")
    refuse_faces(monkeypatch)
    assert run() == 0
    save("out/b.png", scene(person=None))
    for day, box in enumerate([CORNER, MIDDLE], 1):
        capsys.readouterr()
        assert run(*corrected(hide(box, "faces"), day=day)) == 0
        assert is_masked(box)
    said = capsys.readouterr().err
    assert "b.png was edited, and is kept" in said
    assert "FACES ARE NOT SEARCHED" in said.partition("Hid ")[2]
    assert 'role="alert">FACES ARE NOT SEARCHED' in Path("out/review.html").read_text()


def entry(*corrections, **more):
    return {"format": 1, "files": [{"name": "a.png", "corrections": corrections, **more}]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 1,\n"files": [],}', "line 2"),
        ({"images": []}, "A COCO file goes to --detections"),
        ({"format": 2, "files": []}, "Upgrade modelyard"),
        (entry(hide([30, 20, 10, 10])), "corrections.0: box is [left, top, right, bottom]"),
        (entry(hide([0.1, 0.2, 0.5, 0.6])), "not in fractions"),
        (entry(hide([1, 2, 3])), "corrections.0.box: List should have at least 4"),
        (entry(hide(CORNER, action="blur")), "action: Input should be 'hide'"),
        (entry(hide(CORNER, stop=3)), "corrections.0.stop: unknown key"),
        (entry(hide(CORNER, start=3)), "give both start and end"),
        (entry(hide(CORNER, start=1, end=3)), "a photo has no times"),
        (entry(hide(CORNER), name="v.mp4"), "in a video this needs start and end"),
        (entry(KEEP_LEFT), "need the digest"),
        (entry({"action": "keep", "id": 1}, input="0"), "give a box"),
        (entry(hide(CORNER), name="A.png"), "corrects none of this command's outputs"),
        ({"format": 1, "files": [{"name": "a.png"}] * 2}, "twice"),
    ],
)
def test_a_faulty_file_is_explained_before_anything_is_written(content, message, here, capsys):
    save("in/a.png", pair())
    Path("in/v.mp4").touch()
    Path("c.json").write_text(content if isinstance(content, str) else json.dumps(content))
    assert run("--corrections", "c.json") == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_a_file_written_by_hand_needs_only_names_and_boxes(shown, capsys):
    content = entry({"action": "hide", "box": CORNER})
    content["files"].append({"name": "typo.png"})
    Path("c.json").write_text(json.dumps(content), "utf-16")
    assert run("--corrections", "c.json") == 0
    assert is_masked(CORNER)
    assert "NOT corrected:\n  typo.png" in capsys.readouterr().err


def test_a_track_stays_kept_when_the_ids_swap(here, monkeypatch):
    Path("in").mkdir()
    walkers("in/v.mp4")
    find_red(monkeypatch)
    assert run("video.bridge=0") == 0
    upper, _ = on_page()["v.mp4"]["marks"]
    keep = {"action": "keep", "subject": "bodies", "path": upper["path"], "start": 0.5, "end": 2}
    option = corrected(keep, hide([0, 0, 128, 48], start=1.05, end=1.3), name="v.mp4")
    opened = detectors.open_detector

    def reversing(*arguments):
        return lambda *frame: [
            Detection(each.subject, each.box, 0.8 + each.box[1] / 1000)
            for each in opened(*arguments)(*frame)
        ]

    monkeypatch.setattr(detectors, "open_detector", reversing)
    assert run("video.bridge=0", *option) == 0
    assert on_page()["v.mp4"]["corrections"][-1]["id"] != upper["id"]
    assert frames_showing("out/v.mp4") == [[*range(5, 10), *range(14, 21)], []]


@given(st.lists(st.tuples(st.floats(-9, 9), st.booleans()), min_size=1, max_size=30), st.data())
def test_a_kept_track_is_uncovered_wherever_it_is_unchanged_and_nowhere_else(steps, data):
    frames, x = [], 0.0
    for step, is_seen in steps:
        x += step
        frames.append([Detection("bodies", (x, 0, x + 11.11, 30), identity=1)] * is_seen)
    marks = Marks()
    for number, people in enumerate(frames):
        marks.add(people, number / 29.97)
    kept = [
        {"action": "keep", "subject": "bodies", "path": mark["path"]}
        for mark in marks.as_json()["marks"]
    ]
    corrections = FileCorrections(name="v.mp4", input="0", corrections=kept)
    same, swapped = Corrector(corrections, "0"), Corrector(corrections, "0")
    swap = data.draw(st.integers(0, len(frames)))
    for number, people in enumerate(frames):
        assert same(people, (99, 99), number / 29.97) == ([], people)
        if number >= swap:  # The track has passed to someone nearby.
            stranger = [each.moved(0, 15) for each in people]
            assert swapped(stranger, (99, 99), number / 29.97) == (stranger, [])
        else:
            swapped(people, (99, 99), number / 29.97)
    assert same.warnings() == []
