import json
from pathlib import Path

import numpy as np
import pytest
from cover_helpers import MASK, anonymize, coco, load, save, scene

BOX = {"bbox": [10, 8, 16, 32]}
SHAPE = np.zeros((48, 64), bool)
SHAPE[8:40, 10:13] = SHAPE[0:3, 0] = SHAPE[30:48, 13:15] = True
RUNS = [0, 3, 485, 32, 16, 32, 16, 32, 38, 18, 30, 18, 2352]
PACKED = "03U?m0[A000f0BH0bX2"  # as pycocotools encodes SHAPE


@pytest.fixture(autouse=True)
def _photo(here):
    save("in/a.png", scene())


def covered(*arguments, to="out"):
    assert anonymize("in", "--to", to, *MASK, "fill=black", "bodies.margin=0", *arguments) == 0
    return ~load(f"{to}/a.png").any(-1)


@pytest.mark.parametrize("counts", [RUNS, PACKED])
def test_run_length_masks_are_read_and_exported(counts):
    given = coco({"a.png": [{"segmentation": {"size": [48, 64], "counts": counts}}]})
    assert np.array_equal(covered(*given), SHAPE)
    [exported] = json.loads(Path("out/detections.json").read_text())["annotations"]
    assert (exported["segmentation"]["counts"], exported["bbox"]) == (RUNS, [0, 0, 15, 48])
    assert np.array_equal(covered("--detections", "out/detections.json", to="again"), SHAPE)
    assert anonymize("in", "--to", "out", "--detections", "out/detections.json") == 2


def test_a_polygon_is_covered_tightly_and_a_box_whole():
    triangle = BOX | {"segmentation": [[10, 8, 26, 8, 10, 40]]}
    tight = covered(*coco({"in/a.png": [triangle]}))
    assert tight[9, 24] and tight[36, 10] and not tight[36, 24]
    grown = covered(*coco({"a.png": [triangle]}), "bodies.margin=0.2")
    assert grown[20, 6] and not grown[20, 5] and not grown[36, 24]
    whole = covered(*coco({"a.png": [{"bbox": [10.6, 8.6, 15, 31], "segmentation": []}]}))
    assert whole[8:40, 10:26].all() and whole.sum() == 16 * 32


def test_what_is_not_covered_is_reported(capsys):
    others = [{"bbox": [40, 0, 9, 9], "category_id": kind} for kind in (2, 3)]
    given = coco({"a.png": [BOX | {"score": 0.1}, *others]})
    assert covered(*given, "--target", "bodies").sum() == 16 * 32
    assert "face: 1\n  dog: 1" in capsys.readouterr().err
    assert covered(*given, "faces.margin=0").sum() == 16 * 32 + 81
    assert not covered(*given, "--target", "bodies", "bodies.threshold=0.3").any()
    assert "below the threshold: 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("people", "image", "message"),
    [
        ({"b.png": [BOX]}, {}, "not listed"),
        ({"elsewhere/a.png": [BOX]}, {}, "not listed"),
        ({"a.png": [BOX | {"segmentation": [[10, 8, 16, 32]]}]}, {}, "4 numbers"),
        ({"a.png": [BOX | {"segmentation": [[0.2, 0.2, 0.4, 0.2, 0.4, 0.8]]}]}, {}, "not shares"),
        ({"a.png": [BOX]}, {"width": 48, "height": 64}, "when upright"),
        ({"a.png": [BOX]}, {"frame": 0}, "no `frame` number"),
        ({"a.png": [BOX | {"image_id": 7}]}, {}, "annotations.0: its image_id"),
        ({"a.png": [{}]}, {}, "needs a bbox"),
        ({"a.png": [{"bbox": [1, 2, 3]}]}, {}, "annotations.0.bbox"),
        ({"a.png": [{"bbox": [1, 2, float("nan"), 4]}]}, {}, "annotations.0.bbox"),
        ({"a.png": [{"bbox": [100, 2, 3, 4]}]}, {}, "covers no pixel"),
        ({"a.png": [{"bbox": [0.6, 0.2, 0.5, 0.6]}]}, {}, "not shares"),
        ({"a.png": [{"segmentation": [[1, 2, 3]]}]}, {}, "3 numbers"),
        ({"a.png": [{"segmentation": {"size": [48, 64], "counts": [5]}}]}, {}, "does not fill"),
    ],
)
def test_faulty_detections_give_no_output(people, image, message, capsys):
    assert anonymize("in", "--to", "out", *coco(people, **image)) == 2
    assert message in capsys.readouterr().err
    assert not Path("out/a.png").exists()


def test_one_entry_does_not_serve_two_files_of_the_same_name():
    save("in/other/a.png", scene())
    assert anonymize("in", "--to", "out", *coco({"a.png": [BOX]})) == 2
    assert Path("out/a.png").exists() and not Path("out/other/a.png").exists()


def test_an_outline_far_smaller_than_its_box_is_not_trusted(capsys):
    given = coco({"a.png": [BOX | {"segmentation": [[10, 8, 13, 8, 10, 14]]}]})
    assert covered(*given).sum() == 16 * 32
    assert "misses most of the bbox" in capsys.readouterr().err
