import numpy as np
import pytest
from cover_helpers import BOXES, scene
from hypothesis import given
from hypothesis import strategies as st

from modelyard.anonymizer.config import AnonymizeJob
from modelyard.anonymizer.detect.finder import merge
from modelyard.anonymizer.redact import Redactor
from modelyard.data.media.regions import Detection

PERSON = Detection("bodies", (60, 40, 100, 140), identity=1)


@pytest.mark.parametrize("method", ["blur", "pixelate"])
@pytest.mark.parametrize("side", [60, 600])
def test_features_vanish_whatever_the_person_s_size(method, side):
    squares = np.indices((side, side)) * 12 // side
    pixels = np.repeat(255 * (squares.sum(0) % 2).astype(np.uint8)[..., None], 3, -1)
    Redactor(AnonymizeJob(method=method))(pixels, [Detection("bodies", (0, 0, side, side))], "a")
    assert np.abs(pixels.astype(int) - 127).max() < 40


def test_noise_follows_the_seed():
    def noise(seed):
        pixels = scene(200, 200)
        Redactor(AnonymizeJob(method="mask", fill="noise", seed=seed))(pixels, [PERSON], "a")
        return pixels[40:140, 60:100]

    assert np.array_equal(noise(0), noise(0)) and noise(0).std() > 70
    assert (noise(0) != noise(1)).mean() > 0.9


@given(st.lists(st.tuples(BOXES, st.floats(0.1, 1), st.booleans()), max_size=6))
def test_merging_never_uncovers_a_pixel(found):
    def cover(detections):
        job = AnonymizeJob(method="mask", bodies={"margin": 0})
        return Redactor(job)(np.zeros((150, 100, 3), np.uint8), detections, "a").changed

    shape = np.tri(5, dtype=bool)
    detections = [
        Detection("bodies", box, s, shape if masked else None) for box, s, masked in found
    ]
    merged = merge([*detections, *(each.moved(0, 0) for each in detections)])
    assert len(merged) <= 2 * len(detections) - bool(detections)
    assert not (cover(detections) & ~cover(merged)).any()


@given(BOXES, st.sampled_from(["blur", "pixelate"]), st.booleans())
def test_a_soft_edge_lies_wholly_outside_the_region(box, method, outlined):
    person = Detection("bodies", box, mask=np.tri(5, dtype=bool) if outlined else None)
    squares = np.indices((150, 100, 3)).sum(0) % 2 * np.uint8(255)
    original, pixels = squares.astype(np.uint8), squares.astype(np.uint8)
    result = Redactor(AnonymizeJob(method=method, feather=0.3))(pixels, [person], "a")
    [region] = result.regions
    # Any share of the original would show as contrast between neighbours.
    assert np.abs(pixels[region.slices][region.mask].astype(int) - 127).max() < 20
    assert result.changed[region.slices][region.mask].all()
    assert np.array_equal(pixels[~result.changed], original[~result.changed])


def test_a_soft_edge_fades_steadily():
    pixels = np.repeat(np.indices((200, 200, 1))[0] % 2 * 255, 3, -1).astype(np.uint8)
    job = AnonymizeJob(feather=0.2, bodies={"margin": 0})
    Redactor(job)(pixels, [Detection("bodies", (0, 50, 100, 150))], "a")
    contrast = pixels[101, :, 0].astype(int) - pixels[100, :, 0]
    assert contrast[:100].max() <= 2 and contrast[120:].min() == 255
    assert 0 <= np.diff(contrast[100:]).min() <= np.diff(contrast[99:]).max() < 30


@given(BOXES, st.sampled_from([0, 0.05, 0.25]))
def test_a_face_s_ellipse_holds_its_box_and_keeps_within_its_margin(box, margin):
    def cover(**faces):
        job = AnonymizeJob(method="mask", faces=faces)
        pixels = np.zeros((150, 100, 3), np.uint8)
        return Redactor(job)(pixels, [Detection("faces", box)], "a").changed

    ellipse = cover(margin=margin)
    assert ellipse[cover(margin=0, shape="box")].all()
    assert cover(margin=margin, shape="box")[ellipse].all()


def test_a_face_is_an_ellipse():
    pixels, face = np.zeros((200, 200, 3), np.uint8), Detection("faces", (60, 60, 140, 140))
    changed = Redactor(AnonymizeJob(method="mask"))(pixels, [face], "a").changed
    assert changed.sum() == pytest.approx(np.pi * 60**2, rel=0.01)
