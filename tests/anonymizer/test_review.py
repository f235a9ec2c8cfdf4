"""What the review page is told, and what the output folder must not hold."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from cover_helpers import MASK, anonymize, coco, find_red, is_red, load, save, scene
from review_helpers import LEFT, RIGHT, on_page, pair, walkers

from modelyard.anonymizer.detect import detectors
from modelyard.anonymizer.review.marks import Marks
from modelyard.data.media.regions import Detection
from modelyard.errors import InputError

BODIES = ("--target", "bodies", "closer=false", "faces.sideways=false")
STORED = Path(__file__).parents[1] / "stored/anonymized/0.2.0"


def detecting(monkeypatch, **by_subject):
    """Each subject's detector gives these boxes and scores. Returns the images that they see."""
    seen = {subject: [] for subject in by_subject}

    def open_detector(subject, search, device):
        if subject not in by_subject:
            raise InputError(f"no detector of {subject}\nadvice")

        def detect(pixels, video):
            seen[subject].append(pixels.copy())
            return [Detection(subject, tuple(box), score) for box, score in by_subject[subject]]

        return detect

    find_red(monkeypatch)
    monkeypatch.setattr(detectors, "open_detector", open_detector)
    return seen


def misses(name="a.png"):
    return [(e["subject"], e["source"], e["path"][0][2:]) for e in on_page()[name]["misses"]]


def test_likely_misses_are_those_that_no_cover_hides(here, monkeypatch, capsys):
    save("in/a.png", pair())
    covered, exposed = [14, 10, 22, 18], [44, 10, 52, 18]
    bodies = [(LEFT, 0.9), ([6, 8, 22, 40], 0.2), (RIGHT, 0.2)]
    seen = detecting(monkeypatch, bodies=bodies, faces=[(covered, 0.9), (exposed, 0.8)])
    assert anonymize("in", "--to", "out", *BODIES) == 0
    assert misses() == [("faces", "second", exposed), ("bodies", "weak", RIGHT)]
    assert np.array_equal(seen["faces"], [load("out/a.png")])
    assert "1 file has likely misses" in capsys.readouterr().err


def test_a_second_detector_is_needed_only_if_it_is_named(here, monkeypatch, capsys):
    save("in/a.png", pair())
    detecting(monkeypatch, bodies=[(LEFT, 0.9)])
    assert anonymize("in", "--to", "out", *BODIES) == 0
    assert "not searched for faces" in capsys.readouterr().err.partition("Hid ")[2]
    assert "not searched for faces" in Path("out/review.html").read_text()
    assert anonymize("in", "--to", "quiet", *BODIES, "review.detector=null") == 0
    assert "not searched" not in capsys.readouterr().err

    named = ("review.detector=some/model", "review.subject=dogs")
    assert anonymize("in", "--to", "out", *BODIES, *named) == 2
    assert "review.detector: no detector of dogs" in capsys.readouterr().err
    seen = detecting(monkeypatch, bodies=[(LEFT, 0.9)], dogs=[(RIGHT, 0.6)])
    for more in (named, named, ()):
        assert anonymize("in", "--to", "out", *BODIES, *more) == 0
        assert (misses(), len(seen["dogs"])) == ([("dogs", "second", RIGHT)], 1)


def test_a_video_is_searched_again_once_a_second(here, monkeypatch):
    walkers("v.mp4")
    seen = detecting(monkeypatch, bodies=[], faces=[(LEFT, 0.7)])
    assert anonymize("v.mp4", "--to", "out", *BODIES) == 0
    assert len(seen["faces"]) == 3
    assert [each["path"] for each in on_page()["v.mp4"]["misses"]] == [[[0, 2, *LEFT]]]


def test_files_come_in_the_order_of_their_risk(here, monkeypatch):
    find_red(monkeypatch, subjects=("faces",))
    scores = {"a.png": 0.9, "b.png": 0.4, "missed.png": 0.9}
    for name in scores:
        save(f"in/{name}", pair() if name == "missed.png" else scene())
    save("in/nobody.png", scene(person=None))
    listed = {name: [{"bbox": [10, 8, 16, 32], "score": score}] for name, score in scores.items()}
    given = coco(listed | {"nobody.png": []})
    assert anonymize("in", "--to", "out", *MASK, *given, "faces=model", "closer=false") == 0
    assert list(on_page()) == ["missed.png", "nobody.png", "b.png", "a.png"]


@pytest.mark.parametrize(
    ("others", "owners"),
    [
        ([], [1]),
        ([("faces", (11, 4, 22, 15))], [1, 1]),  # the same face again
        ([("faces", (12, 80, 20, 90))], [1, None]),  # a child in front
        ([("faces", (22, 2, 30, 12))], [None, None]),  # someone looking over the shoulder
        ([("bodies", (8, 0, 50, 100))], [None, None]),
    ],
)
def test_a_face_goes_with_a_body_only_beyond_doubt(others, owners):
    people = [("bodies", (0, 0, 30, 100)), ("faces", (10, 2, 20, 14)), *others]
    marks = Marks()
    marks.add([Detection(*each, identity=number) for number, each in enumerate(people, 1)])
    assert [each.get("body") for each in marks.as_json()["marks"]] == [None, *owners]


def test_the_folder_holds_no_picture_but_the_outputs(here, monkeypatch):
    find_red(monkeypatch)
    for name in ("a.png", "b.tif"):
        save(f"in/{name}", scene())
    walkers("in/v.mkv")
    assert anonymize("in", "--to", "out", *MASK, "--review-originals") == 0
    for path in Path("out").rglob("*"):
        if path.is_file() and path.name not in ("a.png", "b.tif", "v.mkv"):
            assert not re.search(r"[\w+/]{200}", path.read_text("utf-8")), path
    files = on_page()
    assert files["a.png"]["original"]["url"] == (here / "in/a.png").as_uri()
    cache = Path(os.environ["MODELYARD_CACHE"]).as_uri()
    sides = ("output", "original")
    assert all(
        files[n][side]["url"].startswith(cache) for n in ("b.tif", "v.mkv") for side in sides
    )
    previews = [files["b.tif"][side]["url"].removeprefix("file://") for side in sides]
    assert [is_red(load(each)).any() for each in previews] == [False, True]

    monkeypatch.setenv("MODELYARD_CACHE_GB", "0")
    monkeypatch.setenv("MODELYARD_CACHE", "unused")
    assert anonymize("in", "--to", "out", *MASK) == 0
    assert [each["original"] for each in on_page().values()] == [None] * 3
    assert on_page()["b.tif"]["output"] is None


def test_a_folder_of_the_first_release_loses_its_previews_and_can_be_corrected(here, monkeypatch):
    shutil.copytree(STORED, here, dirs_exist_ok=True)
    find_red(monkeypatch)

    def with_previews():
        return [p for p in Path("blurred").rglob("*") if p.is_file() and b"/9j/" in p.read_bytes()]

    outputs = {name: Path("blurred", name).read_bytes() for name in ("a.jpg", "walk.mp4")}
    assert len(with_previews()) == 4
    assert anonymize("photos", "--to", "blurred") == 0
    assert with_previews() == []
    photo = on_page("blurred/review.html")["deep/b.png"]
    keep = {"action": "keep", "subject": "bodies", "box": photo["marks"][0]["path"][0][2:]}
    entry = {"name": photo["name"], "input": photo["input"], "corrections": [keep]}
    Path("c.json").write_text(json.dumps({"format": 1, "files": [entry]}))
    assert anonymize("photos", "--to", "blurred", "--corrections", "c.json") == 0
    assert np.array_equal(load("blurred/deep/b.png"), load("photos/deep/b.png"))
    assert outputs == {name: Path("blurred", name).read_bytes() for name in outputs}
