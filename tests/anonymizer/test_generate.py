from pathlib import Path

import numpy as np
import pytest
from cover_helpers import BOXES, scene
from hypothesis import given
from hypothesis import strategies as st

from modelyard.anonymizer.config import AnonymizeJob
from modelyard.anonymizer.generate import generators
from modelyard.anonymizer.redact import Redactor
from modelyard.data.media.crops import crop_window
from modelyard.data.media.regions import Detection, area, intersection, region
from modelyard.errors import InputError

PERSON = Detection("bodies", (60, 40, 100, 140), identity=1)


class Smearing:
    """A generator whose paint depends on all that it is given, the hole included."""

    def __init__(self, run, device, given):
        self.subject, self.calls = run.name, []
        self.size = (36, 20) if self.subject == "bodies" else (16, 16)
        self.knows_boxes, self.crop, self.keypoint_count = self.subject == "faces", None, 0

    def paint(self, crops, holes, seeds, truncation, multi_modal, **hints):
        assert crops.shape == (1, *self.size, 3) and holes.shape == crops.shape[:3]
        self.holes = holes
        self.calls.append((seeds[0], truncation, multi_modal))
        return np.random.default_rng([*seeds, int(crops.sum())]).integers(0, 80, crops.shape, "u1")


@pytest.fixture
def generating(monkeypatch):
    monkeypatch.setattr(generators, "_open_inpainter", Smearing)
    return lambda *runs, **keys: Redactor(AnonymizeJob(runs=[Path(r) for r in runs], **keys))


@pytest.mark.parametrize("box", [(60, 40, 100, 140), (0, 0, 200, 200), (150, 170, 200, 200)])
def test_generated_pixels_owe_nothing_to_the_person(box, generating):
    person = Detection("bodies", box, mask=np.tri(9, dtype=bool), identity=1)
    cover, original = generating("bodies"), scene(200, 200, None)
    first, second = original.copy(), original.copy()
    changed = cover(first, [person, PERSON], "a").changed
    second[changed] = 255
    cover(second, [person, PERSON], "a")
    assert np.array_equal(first, second)
    assert np.array_equal(first[~changed], original[~changed])
    assert first[changed].mean() < 60


def test_one_identity_is_one_seed_and_the_small_are_masked(generating):
    cover = generating("bodies", "faces", target="both", truncation=0.4, multi_modal=True)
    other = Detection("bodies", (120, 20, 180, 190), identity=2)
    small = Detection("bodies", (5, 5, 11, 20), identity=3)
    face = Detection("faces", (10, 100, 40, 130), identity=4)
    pixels = scene(200, 200, None)
    assert cover(pixels, [other, PERSON, small, face], "a").too_small == 1
    assert (pixels[5:20, 5:11] == 127).all()
    cover(pixels, [PERSON.moved(9, 9)], "a", frame=1)
    first, second, again = cover.painter.inpainters["bodies"].calls
    assert first == again != second and first[1:] == (0.4, True)
    assert len(cover.painter.inpainters["faces"].calls) == 1


def test_each_generated_subject_needs_its_own_run(generating):
    with pytest.raises(InputError, match=r"paints faces\. Generating bodies needs"):
        generating("faces")
    with pytest.raises(InputError, match="second generator"):
        generating("bodies", "bodies")
    assert list(
        generating("bodies", target="both", faces={"method": "blur"}).painter.inpainters
    ) == ["bodies"]


@given(BOXES, st.sampled_from([("bodies", (288, 160)), ("faces", (256, 256))]))
def test_a_crop_holds_its_region_with_background_and_the_generator_s_shape(box, kind):
    subject, size = kind
    person = region(Detection(subject, box), 0.02, 100, 150)
    crop = left, top, right, bottom = crop_window(person, size, 100, 150)
    assert intersection(crop, person.window) == person.window
    assert person.mask.sum() <= 0.7 * area(crop)
    assert abs((right - left) - (bottom - top) * size[1] / size[0]) <= 1
    assert right - left > 100 or 0 <= left < right <= 100


def test_a_generator_that_knows_only_outlines_is_warned_of_once(generating, caplog):
    cover, pixels = generating("bodies"), np.zeros((200, 200, 3), np.uint8)
    cover(pixels, [Detection("bodies", (60, 40, 100, 140), mask=np.tri(9, dtype=bool))], "a")
    assert "outlines" not in caplog.text
    cover(pixels, [Detection("bodies", (60, 40, 100, 140))] * 2, "a")
    assert caplog.text.count("trained on outlines") == 1


@pytest.mark.parametrize("keys", [{}, {"target": "both"}])
def test_a_face_without_a_generator_joins_its_body_or_else_is_blurred(generating, keys):
    cover, original = generating("bodies", **keys), scene(200, 200, None)
    on, off = Detection("faces", (68, 32, 92, 56)), Detection("faces", (150, 20, 180, 50))
    pixels = original.copy()
    face, other, _ = (found := cover(pixels, [PERSON, on, off], "a")).regions
    assert face.window[1] < 30 and len(cover.painter.inpainters["bodies"].calls) == 1
    assert pixels[face.slices][face.mask].max() < 100 < pixels[other.slices][other.mask].min()
    assert pixels[other.slices][other.mask].std() < 5
    painted = np.zeros((200, 200), bool)
    for each in found.regions[::2]:
        painted[each.slices] |= each.mask
    assert np.array_equal(found.changed[:, :130], painted[:, :130])  # with no soft edge
    assert np.array_equal(pixels[~found.changed], original[~found.changed])


def test_a_face_generator_gets_a_box_that_holds_the_ellipse(generating):
    cover, pixels = generating("faces", target="faces"), scene(200, 200, None)
    found = cover(pixels, [Detection("faces", (60, 60, 100, 110))], "a")
    [face], [hole] = found.regions, cover.painter.inpainters["faces"].holes
    assert not face.mask.all() and found.changed.sum() == face.mask.size
    assert found.changed[face.slices].all() and pixels[face.slices].max() < 100
    assert hole.sum() == hole.any(0).sum() * hole.any(1).sum()
