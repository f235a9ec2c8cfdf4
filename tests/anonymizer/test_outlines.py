import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from cover_helpers import MASK, anonymize, coco, find_red, load, save, scene
from detector_helpers import tiny_sam
from scipy.ndimage import binary_fill_holes

from modelyard.anonymizer.detect import detectors, outlines
from modelyard.anonymizer.detect.detectors import open_segmenter
from modelyard.data.media.regions import Detection, outline, reframe
from modelyard.errors import InputError

pytestmark = pytest.mark.usefixtures("here")
PERSON = Detection("bodies", (16, 8, 48, 40), 0.9)


def painted(found, width, height):
    place, mask = outline(found)
    return reframe(mask, place, (0, 0, width, height))


@pytest.mark.parametrize("auto", ["fp32"], indirect=True)
def test_outlines_are_those_of_transformers_own_processing(auto, monkeypatch):
    for limit in ("_MIN_FIT", "_MIN_FILL", "_MIN_QUALITY"):
        monkeypatch.setattr(outlines, limit, -np.inf)
    model, processor = tiny_sam()
    pixels, person = scene(64, 48), Detection("bodies", (2, 2, 62, 46))
    inputs = processor(images=pixels, input_boxes=[[list(person.box)]], return_tensors="pt")
    with torch.no_grad():
        logits = model(**inputs).pred_masks.amax(2, keepdim=True)
    sizes = inputs["original_sizes"], inputs["reshaped_input_sizes"]
    expected = binary_fill_holes(processor.post_process_masks(logits, *sizes)[0][0, 0])
    assert 0.1 < expected.mean() < 0.99
    [found] = open_segmenter("sam", "cpu")(pixels, [person])
    assert np.array_equal(painted(found, 64, 48), expected)


def answering(mask, quality=0.95):
    """A segmenter whose model draws this on its canvas of 64x64. Returns its prompts too."""
    tiny_sam()
    segmenter, prompts = open_segmenter("sam", "cpu"), []

    def forward(image_embeddings, input_boxes):
        prompts.append(input_boxes.flatten().tolist())
        logits = torch.from_numpy(np.where(mask, 1.0, -1.0))[None, None, None]
        return transformers.utils.ModelOutput(pred_masks=logits, iou_scores=torch.tensor(quality))

    segmenter.model.forward = forward
    return segmenter, prompts


def within_person(shape):
    return reframe(shape, (16, 8, 48, 40), (0, 0, 64, 64))


def test_an_outline_lands_on_a_larger_image_and_is_cached():
    segmenter, prompts = answering(within_person(np.tri(32, dtype=bool)))
    for _ in range(2):
        [found] = segmenter(scene(256, 192), [PERSON.moved(0, 0, 4, 4)])
        assert found.box == (64, 32, 192, 160) and found.score == 0.9
        assert np.array_equal(found.mask, np.tri(32))
    assert prompts == [[16, 8, 48, 40]]


@pytest.mark.parametrize(
    ("shape", "quality"),
    [
        (np.tri(32, dtype=bool), 0.3),
        (np.zeros((32, 32), bool), 0.95),
        (np.eye(32, dtype=bool), 0.95),
        (np.indices((32, 32))[0] > 12, 0.95),
        (np.tri(32, dtype=bool), np.nan),
    ],
    ids=["unsure", "empty", "thin", "headless", "not a number"],
)
def test_a_doubtful_outline_leaves_the_box(shape, quality):
    segmenter, _ = answering(within_person(shape), quality)
    assert segmenter(scene(), [PERSON]) == [PERSON]


def test_a_child_inside_an_adult_s_box_is_outlined_too(monkeypatch):
    adult, child = (0, 0, 60, 40), (40, 2, 55, 14)
    found = [Detection("bodies", adult, 0.99), Detection("bodies", child, 0.8)]
    monkeypatch.setattr(detectors, "open_detector", lambda *_: lambda pixels, video: found)

    def triangles(pixels, boxes):
        return [Detection("bodies", e.box, e.score, np.tri(8, dtype=bool)) for e in boxes]

    monkeypatch.setattr(detectors, "open_segmenter", lambda *_: triangles)
    save("a.png", scene())
    assert anonymize("a.png", "--to", "out", "--target", "bodies", *MASK, "fill=black") == 0
    covered = ~load("out/a.png").any(-1)
    assert covered[12, 42] and covered[35, 10] and not covered[2, 28]


def test_without_the_default_segmenter_boxes_are_covered_until_it_loads(monkeypatch, capsys):
    def missing(name, device):
        raise InputError(f"segmenter: {name} cannot be loaded")

    def is_outlined():
        return (
            "segmentation" in json.loads(Path("out/detections.json").read_text())["annotations"][0]
        )

    find_red(monkeypatch)
    monkeypatch.setattr(detectors, "open_segmenter", missing)
    save("a.png", scene())
    for asked in ("bodies.shape=outline", "segmenter=mine"):
        assert anonymize("a.png", "--to", "out", asked) == 2
    capsys.readouterr()
    assert anonymize("a.png", "--to", "quiet", "--boxes") == 0
    assert "segmenter" not in capsys.readouterr().err
    assert anonymize("a.png", "--to", "out") == 0
    assert "Boxes are covered instead of outlines" in capsys.readouterr().err
    written = Path("out/a.png").stat().st_mtime_ns
    assert anonymize("a.png", "--to", "out") == 0
    assert Path("out/a.png").stat().st_mtime_ns == written and not is_outlined()

    whole = [Detection("bodies", (10, 8, 26, 40), 0.9, np.tri(4, dtype=bool))]
    monkeypatch.setattr(detectors, "open_segmenter", lambda *_: lambda pixels, found: whole)
    assert anonymize("a.png", "--to", "out") == 0
    assert is_outlined()


def test_given_boxes_are_not_outlined(capsys):
    save("a.png", scene())
    given = coco({"a.png": [{"bbox": [10, 8, 16, 32]}]})
    assert anonymize("a.png", "--to", "out", *given, "bodies.shape=outline") == 2
    assert "only for what a detector finds" in capsys.readouterr().err
