import json
from pathlib import Path

import numpy as np
import pytest
from cover_helpers import MASK, RED, anonymize, find_red, is_red, load, refuse_faces, save, scene
from scipy import ndimage

from modelyard.anonymizer.config import AnonymizeJob
from modelyard.anonymizer.detect import detectors
from modelyard.anonymizer.detect.base import Saturated
from modelyard.anonymizer.detect.finder import Finder
from modelyard.data.media.regions import Detection, iou

pytestmark = pytest.mark.usefixtures("here")
SHARED = Path(__file__).parents[3] / "shared"


def finder(monkeypatch, detect, **keys):
    """`detect` takes the boxes of the red patches that it is shown, and gives detections."""

    def detector(pixels, video):
        patches = ndimage.find_objects(ndimage.label(is_red(pixels))[0])
        return detect([(x.start, y.start, x.stop, y.stop) for y, x in patches])

    monkeypatch.setattr(detectors, "open_detector", lambda *_: detector)
    return Finder(AnonymizeJob(**{"target": "bodies", "bodies": {"shape": "box"}} | keys))


def dotted(*boxes):
    pixels = scene(400, 300, None)
    for left, top, right, bottom in boxes:
        pixels[top:bottom, left:right] = RED
    return pixels


def test_a_small_person_leads_to_a_smaller_one_beside_them(monkeypatch):
    def wide_enough(boxes):
        return [Detection("bodies", box, 0.9) for box in boxes if box[2] - box[0] >= 8]

    small, smaller, large = (330, 30, 338, 42), (360, 50, 366, 59), (20, 200, 80, 290)
    search = finder(monkeypatch, wide_enough)
    found = search([dotted(small, smaller, large)], video=False).found
    np.testing.assert_allclose(sorted(e.box for e in found), [large, small, smaller], atol=1)
    assert len(search([dotted(smaller, large)], video=False).found) == 1
    assert len(search([dotted(small, smaller, large)], video=True).found) == 2


@pytest.mark.parametrize(("closer", "expected"), [("auto", 20), (False, 4)])
def test_a_saturated_detector_is_shown_less_at_a_time(closer, expected, monkeypatch):
    def four_queries(boxes):
        found = [Detection("bodies", box, 0.9) for box in boxes[:4]]
        return Saturated(found) if len(found) == 4 else found

    people = [(x, y, x + 16, y + 20) for x in range(10, 400, 90) for y in range(10, 300, 86)]
    search = finder(monkeypatch, four_queries, closer=closer)
    found = search([dotted(*people)], video=False).found
    assert sum(any(iou(box, e.box) > 0.8 for e in found) for box in people) == expected


def test_someone_too_large_to_be_found_is_found_in_the_reduced_photo(monkeypatch):
    def small_enough(boxes):
        return [Detection("bodies", box, 0.9) for box in boxes if box[2] - box[0] < 400]

    search = finder(monkeypatch, small_enough)
    [person] = search([scene(1200, 800, (600, 200, 1200, 800))], video=False).found
    np.testing.assert_allclose(person.box, (600, 200, 1200, 800), atol=2)


@pytest.mark.parametrize(("rows", "gap_is_covered"), [(6, True), (1, False)])
def test_the_gaps_in_a_crowd_are_covered(rows, gap_is_covered, monkeypatch):
    crowd = [(x, y, x + 20, y + 20) for x in range(0, 150, 25) for y in range(0, 25 * rows, 25)]
    search = finder(monkeypatch, lambda boxes: [Detection("bodies", box, 0.9) for box in boxes])
    found = search([dotted(*crowd)], video=False).found
    assert any(e.box[0] < 72.5 < e.box[2] for e in found) == gap_is_covered


@pytest.mark.parametrize("turns", range(4))
def test_a_face_is_found_however_the_photo_lies(turns, monkeypatch):
    def upright_in_the_top_left(boxes):
        return [Detection("faces", box, 0.9) for box in boxes if box == (20, 30, 60, 90)]

    pixels = np.rot90(dotted((20, 30, 60, 90)), turns)
    search = finder(monkeypatch, upright_in_the_top_left, target="faces")
    [face] = search([pixels], video=False).found
    [(y, x)] = ndimage.find_objects(is_red(pixels).astype(int))
    assert face.box == (x.start, y.start, x.stop, y.stop)
    assert len(search([pixels], video=True).found) == (turns == 0)


def test_what_scores_just_too_low_is_reported_and_not_hidden(monkeypatch):
    boxes = (0, 0, 90, 90), (10, 10, 50, 50), (200, 200, 290, 290)
    found = [Detection("bodies", *each) for each in zip(boxes, [0.9, 0.2, 0.2], strict=True)]
    findings = finder(monkeypatch, lambda _: found)([dotted()], video=False)
    assert [e.box for e in findings.found] == [boxes[0]]
    assert [e.box for e in findings.weak] == [boxes[2]]


def test_faces_are_searched_for_by_default_and_their_absence_is_said(monkeypatch, capsys):
    save("a.png", scene())
    find_red(monkeypatch, subjects=["faces"])
    assert anonymize("a.png", "--to", "both", *MASK) == 0
    assert anonymize("a.png", "--to", "bodies", "--target", "bodies", *MASK) == 0
    assert not is_red(load("both/a.png")).any() and is_red(load("bodies/a.png")).any()

    find_red(monkeypatch)
    refuse_faces(monkeypatch)
    capsys.readouterr()
    assert anonymize("a.png", "--to", "out", *MASK) == 0
    assert "FACES ARE NOT SEARCHED FOR" in capsys.readouterr().err
    assert not is_red(load("out/a.png")).any()
    for asked in ("target=both", "faces.detector=mine.onnx"):
        assert anonymize("a.png", "--to", "other", asked) == 2


@pytest.mark.parametrize("name", ["License_Plate", "number-plate", "plates"])
def test_plates_in_a_file_are_hidden_when_asked_for_and_written_back(name, capsys):
    save("a.png", scene())
    content = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "annotations": [{"image_id": 1, "category_id": 7, "bbox": [10, 8, 16, 32]}],
        "categories": [{"id": 1, "name": "person"}, {"id": 7, "name": name}],
    }
    Path("own.json").write_text(json.dumps(content))
    assert anonymize("a.png", "--to", "out", "--detections", "own.json") == 0
    assert "--also NAME" in capsys.readouterr().err and is_red(load("out/a.png")).any()
    plates = ["--also", "plates", *MASK]
    assert anonymize("a.png", "--to", "out", "--detections", "own.json", *plates) == 0
    assert not is_red(load("out/a.png")).any()
    assert anonymize("a.png", "--to", "again", "--detections", "out/detections.json", *plates) == 0
    assert np.array_equal(load("out/a.png"), load("again/a.png"))


def test_vehicles_can_be_hidden_without_people(monkeypatch, capsys):
    save("a.png", scene())
    find_red(monkeypatch, subjects=["vehicles"])
    assert anonymize("a.png", "--to", "out", "--target", "none") == 2
    assert "--also" in capsys.readouterr().err
    assert anonymize("a.png", "--to", "out", "--target", "none", "--also", "vehicles", *MASK) == 0
    assert not is_red(load("out/a.png")).any()


def test_a_subject_that_is_found_nowhere_is_named(monkeypatch, capsys):
    save("a.png", scene())
    find_red(monkeypatch, subjects=["vehicles"])
    assert anonymize("a.png", "--to", "out", "--also", "vehicles", "--also", "window") == 0
    assert "found in no file: window\n" in capsys.readouterr().err
