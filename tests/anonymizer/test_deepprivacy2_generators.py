"""The anonymiser with DeepPrivacy2's checkpoints: its crops, keypoints and configs."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from cover_helpers import BOXES, anonymize, load, save, scene
from gan_helpers import POSED, deepprivacy2_file
from gan_reference import REFERENCE, needs_reference
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from modelyard import InputError, api
from modelyard.anonymizer.config import AnonymizeJob
from modelyard.anonymizer.generate.holes import hole_for
from modelyard.anonymizer.generate.pose import PoseModel
from modelyard.anonymizer.redact import Redactor
from modelyard.data.media.crops import data_set_window
from modelyard.data.media.regions import Detection, from_mask, intersection, reframe, region
from modelyard.tasks.inpaint.inpainter import Inpainter

PERSON = Detection("bodies", (60, 40, 100, 140), mask=np.tri(9, dtype=bool), identity=1)


@pytest.fixture
def shown(monkeypatch):
    """The arguments of each call of `Inpainter.paint`."""
    calls, paint = [], Inpainter.paint

    def record(self, crops, holes, *looks, **hints):
        calls.append({"crop": crops[0], "hole": holes[0], **hints})
        return paint(self, crops, holes, *looks, **hints)

    monkeypatch.setattr(Inpainter, "paint", record)
    return calls


@needs_reference
def test_the_crops_are_the_original_s():
    cases = json.loads((REFERENCE / "geometry.json").read_text())
    for case in cases["faces"]:
        size = case["image"][::-1]
        face = region(Detection("faces", case["box"]), 0, *size)
        for rule in ("fdf256", "fdf128"):
            assert list(data_set_window(rule, face, (1, 1), *size)) == case[rule]["crop"]
    for case in cases["bodies"]:
        mask, size = np.zeros(case["image"], bool), case["image"][::-1]
        for left, top, right, bottom in case["mask_rectangles"]:
            mask[top:bottom, left:right] = True
        body = region(from_mask("bodies", mask, 1), 0, *size)
        assert list(data_set_window("fdh", body, (288, 160), *size)) == case["crop"]


@needs_reference
@pytest.mark.parametrize(
    ("kind", "name"), [("body", "fdh288_triagan"), ("face", "fdf256_stylegan")]
)
def test_a_photo_is_painted_as_the_original_does(kind, name, shown, monkeypatch):
    arrays = load_file(REFERENCE / "tiny/paste.safetensors")
    theirs = {key.removeprefix(f"{kind}."): array for key, array in arrays.items()}
    if kind == "body":
        found = from_mask("bodies", theirs["segmentation"][0], 1)
        left, top, right, bottom = found.box
        corner, sides = (left, top, 0), (right - left, bottom - top, 1)
        found = replace(found, keypoints=(theirs["keypoints_in_photo"][0] - corner) / sides)
    else:
        found = Detection("faces", tuple(theirs["box"][0].tolist()))
    keys = {"target": found.subject, found.subject: {"margin": 0}, "truncation": 0.5}
    sized = {"faces": {"size": (64, 64)}}
    cover = Redactor(AnonymizeJob(runs=[REFERENCE / f"tiny/{name}.ckpt"], generator=sized, **keys))
    monkeypatch.setattr("modelyard.anonymizer.redact._seed", lambda *_: 5)
    original = theirs["photo"].transpose(1, 2, 0)
    cover(pixels := original.copy(), [found], "a")

    # Our hole also takes the pixels that the person blends into, which shifts the paint a little.
    [call], hole = shown, ~theirs["crop.mask"][0, 0]
    assert call["hole"][hole].all() and call["hole"].sum() < 1.15 * hole.sum()
    gaps = np.abs(call["crop"] - theirs["crop.img"][0].transpose(1, 2, 0).astype(int))
    assert gaps[~call["hole"]].mean() < 1.5
    result = theirs["result"].transpose(1, 2, 0).astype(int)
    inside = (result != original).any(2)
    assert np.abs(result - pixels)[inside].mean() < result[inside].std() / 5
    if kind == "body":
        np.testing.assert_allclose(call["keypoints"], theirs["crop.keypoints"], atol=1e-6)
        assert (call["outlines"] != theirs["crop.maskrcnn_mask"][0]).mean() > 0.98


@given(BOXES, st.sampled_from(["fdh", "fdf256", "fdf128"]), st.sampled_from([0, 0.02, 0.5]))
def test_a_hole_holds_its_region_and_lies_in_its_crop(box, rule, margin):
    subject, size = ("bodies", (288, 160)) if rule == "fdh" else ("faces", (128, 128))
    hidden = region(Detection(subject, box), margin, 100, 150, ellipse=True)
    inpainter = SimpleNamespace(crop=rule, size=size, knows_boxes=True)
    hole = hole_for(hidden, [], inpainter, 100, 150)
    assert reframe(hole.mask, hole.window, hidden.window)[hidden.mask].all()
    assert intersection(hole.window, hole.crop) == hole.window
    assert intersection(hole.window, (0, 0, 100, 150)) == hole.window


@pytest.mark.usefixtures("here")
def test_two_unknown_files_are_bodies_then_faces_and_see_nobody(shown):
    for name in ("a.ckpt", "b.ckpt"):
        deepprivacy2_file(name)
    cover, original = Redactor(AnonymizeJob(runs=["a.ckpt", "b.ckpt"])), scene(200, 200, None)
    on, off = Detection("faces", (58, 40, 70, 80)), Detection("faces", (150, 20, 180, 50))
    changed = cover(first := original.copy(), [PERSON, on, off], "a").changed
    assert [call["hole"].shape for call in shown] == [(32, 32), (36, 20)]  # `on` joins its body.
    second = np.where(changed[..., None], 255 - original, original)
    cover(second, [PERSON, on, off], "a")
    assert np.array_equal(first, second) and np.array_equal(first[~changed], original[~changed])


@pytest.fixture
def posed(here):
    """A photo of two people, of whom the COCO file gives the smaller one's keypoints."""
    deepprivacy2_file("tria", **POSED)
    save("a.png", scene(200, 200, None))
    points = [[0, 0, 0]] * 5 + [[30 + n, 30 + 3 * n, 2] for n in range(12)]
    people = [
        {"bbox": [20, 20, 30, 54], "keypoints": np.ravel(points).tolist()},
        {"bbox": [100, 30, 60, 140], "keypoints": [0] * 51},
    ]
    coco = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 1, "name": "person"}],
        "annotations": [{"image_id": 1, "category_id": 1} | each for each in people],
    }
    Path("people.json").write_text(json.dumps(coco))
    return "a.png", "--to", "out", "--run", "tria", "--detections", "people.json"


@pytest.fixture(scope="module")
def vitpose(tmp_path_factory):
    library = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    backbone = library.VitPoseBackboneConfig(**sizes, out_indices=[1])
    config = library.VitPoseConfig(backbone_config=backbone, num_labels=17)
    library.VitPoseForPoseEstimation(config).save_pretrained(folder := tmp_path_factory.mktemp("p"))
    library.VitPoseImageProcessor().save_pretrained(folder)
    return folder


def test_keypoints_are_the_file_s_or_else_the_pose_model_s(posed, vitpose, shown):
    assert anonymize(*posed, f"generator.pose={vitpose}", "generator.pose_threshold=0") == 0
    [given], [found] = (call["keypoints"] for call in shown)
    left, top, right, bottom = 17, 15, 53, 80  # FDH's crop for the first box
    assert given[:, 2].tolist() == [0] * 5 + [1] * 12
    np.testing.assert_allclose(given[5, :2] * (right - left, bottom - top), (30 - left, 30 - top))
    assert 0 < given[1, 1] < given[5, 1]  # Eyes that COCO leaves at zero are above the shoulders.
    assert found[:, 2].any()


def test_the_pose_model_s_peaks_are_placed_in_the_image(vitpose):
    def peaks(module, arguments, heatmaps):
        y, x = torch.meshgrid(torch.arange(64), torch.arange(48), indexing="ij")
        peak = torch.exp(-((x - 23.5) ** 2 + (y - 31.5) ** 2) / 8)  # at the centre
        return peak * torch.linspace(0.01, 1, 17)[:, None, None].expand_as(heatmaps)

    model = PoseModel(str(vitpose), 0.33, "cpu")
    model.model.head.register_forward_hook(peaks)
    first, second = model(scene(200, 100), [(10, 20, 40, 80), (120, 0, 200, 50)])
    np.testing.assert_allclose([first[16, :2], second[16, :2]], [(25, 50), (160, 25)], atol=1)
    assert first[:, 2].tolist() == [0] * 6 + [1] * 11


def test_only_a_pose_model_that_was_asked_for_must_load(posed, shown, caplog, monkeypatch):
    def offline(*_, **__):
        raise OSError("no connection")

    library = pytest.importorskip("transformers")
    monkeypatch.setattr(library.AutoConfig, "from_pretrained", offline)
    assert anonymize(*posed, "generator.pose=./missing") != 0 and not shown
    assert anonymize(*posed) == 0
    assert caplog.text.count("keypoints are marked unknown") == 1
    assert [call["keypoints"][0, :, 2].sum() for call in shown] == [12, 0]
    assert anonymize(*posed, "generator.keypoints=false") == 0
    assert [call["keypoints"] for call in shown[2:]] == [None, None]


GENERATOR = """\
from dp2.generator.stylegan_unet import StyleGANUnet
from tops.config import LazyCall as L
data = dict(imsize=(36, 20))
generator = L(StyleGANUnet)(imsize="${data.imsize}", cnum=2, conv_clamp=9, fix_errors=False)
common = dict(model_url="https://example.invalid/links/1234")
"""
DUMMY = """\
from dp2.generator import dummy_generators as dummies
from tops.config import LazyCall as L
generator = L(dummies.PixelationGenerator)(pixelation_size=8)
"""
ANONYMIZER = """\
from dp2.anonymizer import Anonymizer
from dp2.detection.cse_mask_face_detector import CSeMaskFaceDetector
from dp2.detection.models.vit_pose_maskrcnn import MaskRCNNVitPose
from tops.config import LazyCall as L
detector = L(CSeMaskFaceDetector)(
    score_threshold=0.2,
    mask_rcnn_cfg=dict(class_filter=["person", "bus"]),
    face_detector_cfg=dict(confidence_threshold=0.6),
    cse_post_process_cfg=dict(exp_bbox_cfg=dict(percentage_background=0.3)),
)
anonymizer = L(Anonymizer)(detector="${detector}", person_G_cfg="g.py", car_G_cfg="dummy.py")
"""


@pytest.fixture
def configured(here, monkeypatch):
    """Writes the configs, with a line added to some of them, and returns their job."""
    monkeypatch.setenv("TORCH_HOME", str(here / "torch"))

    def write(**lines):
        for name, text in {"g": GENERATOR, "dummy": DUMMY, "people": ANONYMIZER}.items():
            Path(f"{name}.py").write_text(text + lines.get(name, ""))
        return api.open_config(["people.py"], [], None)[0]

    return write


def test_a_config_leads_to_the_checkpoint_and_describes_it(configured, posed, here, caplog):
    job = configured()
    assert job.runs == (str(here / "outputs/g"),) and "--run FILE" in caplog.text
    assert "pixelation_size=8 has no effect" in caplog.text
    assert (job.bodies.threshold, job.faces.threshold) == (0.2, 0.6)
    assert (job.subjects["vehicles"].labels, job.method_for("vehicles")) == (("bus",), "pixelate")
    assert configured(g="common['model_url'] = 'tria'").runs == (str(here / "tria"),)

    (cached := here / "torch/hub/checkpoints/1234").parent.mkdir(parents=True)
    deepprivacy2_file(cached)
    generator = Redactor(configured()).painter.inpainters["bodies"].generator.config
    assert (generator.legacy_skips, generator.clamp) == (True, 9) and "Assumed" not in caplog.text
    options = ("--config", "people.py", "--detections", "people.json", "--target", "bodies")
    assert anonymize("a.png", "--to", "out", *options, "subjects=[]") == 0
    assert (load("out/a.png") != load("a.png")).any(2)[30:170, 100:160].mean() > 0.99


def test_the_pose_detector_s_config_loads(configured):
    detector = "detector = L(MaskRCNNVitPose)(post_process_cfg=dict(target_imsize=(72, 40)))"
    job = configured(people=detector)
    assert (job.target, job.subjects, job.generator.bodies.size) == ("bodies", {}, (72, 40))


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("g", "generator.attention = True", r"generator\.attention: unknown key"),
        ("dummy", "generator.sigma = 3", r"generator\.sigma: unknown key"),
        ("people", "anonymizer.car_G_cfg = 'g.py'", "only people can be generated"),
        ("people", "detector.cse_post_process_cfg.blend = 2", "blend: unknown key"),
        ("people", "detector.cse_post_process_cfg.exp_bbox_cfg.percentage_background = 0.5", "FDH"),
    ],
)
def test_a_value_that_cannot_be_honoured_is_refused(configured, name, line, message):
    with pytest.raises(InputError, match=message):
        configured(**{name: line})
