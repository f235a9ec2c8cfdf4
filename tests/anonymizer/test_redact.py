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
