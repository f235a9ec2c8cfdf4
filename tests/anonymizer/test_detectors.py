import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from cover_helpers import anonymize, is_red, load, save, scene
from detector_helpers import tiny_detr
from onnx import helper, numpy_helper

from modelyard.anonymizer.config import BodiesConfig, FacesConfig, SubjectConfig
from modelyard.anonymizer.detect import faces, pretrained
from modelyard.anonymizer.detect.base import Saturated
from modelyard.anonymizer.detect.detectors import open_detector
from modelyard.errors import InputError

pytestmark = pytest.mark.usefixtures("here")


def write_graph(nodes, weights, outputs, path="faces.onnx"):
    """With a fixed input size, as the published files have."""

    def value(name, shape):
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    results = [value(*each) for each in outputs.items()]
    graph = helper.make_graph(nodes, "g", [value("input", [1, 3, 64, 64])], results, tensors)
    onnx.save(
        helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 11)]), path
    )
    return str(Path(path).absolute())


def random_yunet():
    rng = np.random.default_rng(0)
    nodes, weights, outputs = [], {}, {}
    for head, channels in {"cls": 1, "obj": 1, "bbox": 4, "kps": 10}.items():
        for stride in (8, 16, 32):
            name, last = f"{head}_{stride}", "Sigmoid" if channels == 1 else "Tanh"
            kernel = rng.normal(size=(channels, 3, stride, stride)).astype(np.float32)
            kernel -= kernel.mean((1, 2, 3), keepdims=True)
            weights[f"{name}w"] = kernel / np.float32(stride * (60 if channels == 1 else 400))
            weights[f"{name}s"] = np.array([1, -1, channels])
            nodes += [
                helper.make_node(
                    "Conv",
                    ["input", f"{name}w"],
                    [f"{name}a"],
                    strides=[stride] * 2,
                    kernel_shape=[stride] * 2,
                ),
                helper.make_node("Transpose", [f"{name}a"], [f"{name}b"], perm=[0, 2, 3, 1]),
                helper.make_node("Reshape", [f"{name}b", f"{name}s"], [f"{name}c"]),
                helper.make_node(last, [f"{name}c"], [name]),
            ]
            outputs[name] = [1, (64 // stride) ** 2, channels]
    return write_graph(nodes, weights, outputs)


def red_centerface():
    """Each red 4x4 cell is a face 12 wide and 20 high, whose centre is 1 left and 2 down."""
    redness = np.ones((1, 3, 4, 4), np.float32) * np.float32([1, -1, -1])[:, None, None] / 160
    biases = {"logit": [-15], "size": np.log([5, 3]), "offset": [0.5, -0.25], "marks": [0] * 10}
    nodes, weights = [], {}
    for name, bias in biases.items():
        weights[f"{name}w"] = redness if name == "logit" else np.zeros((len(bias), 3, 4, 4), "f4")
        weights[f"{name}b"] = np.float32(bias)
        nodes += [
            helper.make_node("Conv", ["input", f"{name}w", f"{name}b"], [name], strides=[4, 4])
        ]
    nodes.append(helper.make_node("Sigmoid", ["logit"], ["heat"]))
    channels = {"heat": 1, "size": 2, "offset": 2, "marks": 10}
    return write_graph(nodes, weights, {name: [1, n, 16, 16] for name, n in channels.items()})


def test_yunet_is_decoded_as_opencv_decodes_it():
    cv2 = pytest.importorskip("cv2")
    path = random_yunet()
    pixels = np.random.default_rng(1).integers(0, 256, (64, 64, 3), np.uint8)
    detect = open_detector("faces", FacesConfig(detector=path, threshold=0.75))
    _, expected = cv2.FaceDetectorYN.create(path, "", (64, 64), 0.75).detect(
        pixels[..., ::-1].copy()
    )
    ours = np.array([[*each.box, each.score] for each in detect(pixels, False)])
    ours[:, 2:4] -= ours[:, :2]
    assert len(ours) > 5
    np.testing.assert_allclose(ours, expected[:, [0, 1, 2, 3, -1]], atol=1e-3)

    # On a wider image than the graph declares, the same faces are found in their new place.
    wide = np.pad(pixels, ((0, 0), (96, 0), (0, 0)))
    np.testing.assert_allclose(
        [each.box[0] - 96 for each in detect(wide, False)], ours[:, 0], atol=1e-3
    )


@pytest.mark.parametrize(("zoom", "size"), [(1, "auto"), (3, 50)])
def test_centerface_boxes_are_in_the_picture_s_pixels(zoom, size):
    pixels = scene(90 * zoom, 50 * zoom, [zoom * each for each in (72, 20, 76, 24)])
    [face] = open_detector("faces", FacesConfig(detector=red_centerface(), size=size))(
        pixels, False
    )
    np.testing.assert_allclose(face.box, zoom * np.array([67, 14, 79, 34]), atol=1e-3)


def test_an_onnx_detector_runs_without_torch():
    save("a.png", scene(person=(20, 20, 28, 28)))
    code = "import sys; sys.modules['torch'] = None; from modelyard.cli.main import main; main()"
    arguments = [
        "anonymize",
        "a.png",
        "--to",
        "out",
        "--target",
        "faces",
        f"faces={red_centerface()}",
    ]
    subprocess.run([sys.executable, "-c", code, *arguments, "method=mask"], check=True)
    assert not is_red(load("out/a.png")).any()


def test_boxes_match_transformers_own_and_video_is_not_enlarged(auto):
    error = 1 if auto == "fp32" else 100
    model, processor = tiny_detr(transformers.DetrForObjectDetection, labels=["person"])
    detect = open_detector("bodies", BodiesConfig(detector="model", threshold=1e-6))
    with torch.no_grad():
        outputs = model(**processor(images=scene(), return_tensors="pt"))
    [expected] = processor.post_process_object_detection(outputs, 1e-6, [(48, 64)])
    found = detect(scene(), False)
    assert len(found) == 6
    boxes = expected["boxes"].numpy().clip(0, [64, 48, 64, 48])
    np.testing.assert_allclose([each.box for each in found], boxes, atol=0.01 * error)
    scores = [each.score for each in found]
    np.testing.assert_allclose(scores, expected["scores"], atol=1e-3 * error)

    sizes = []
    detect.model.register_forward_pre_hook(
        lambda _module, _args, named: sizes.append(named["pixel_values"].shape[2:]),
        with_kwargs=True,
    )
    detect(scene(seed=1), False), detect(scene(), True), detect(scene(256, 192), True)
    assert sizes == [(96, 128), (48, 64), (96, 128)]


def test_the_device_is_the_one_that_is_asked_for(monkeypatch, capsys):
    save("a.png", scene())
    tiny_detr(transformers.DetrForObjectDetection)
    both = ["a.png", "--target", "both", "--boxes", "bodies=./model", f"faces={red_centerface()}"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert anonymize(*both, "--to", "out", "--device", "cuda") == 2
    assert "cannot find the device cuda" in capsys.readouterr().err
    assert not Path("out").exists()

    asked, session = [], onnxruntime.InferenceSession

    def open_session(model, options, providers):
        asked.append(providers)
        return session(model, options, providers=providers[-1:])

    cuda, cpu = "CUDAExecutionProvider", "CPUExecutionProvider"
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [cuda, cpu])
    monkeypatch.setattr(onnxruntime, "InferenceSession", open_session)
    monkeypatch.setattr(
        pretrained, "choose_device", lambda n: asked.append(n) or torch.device("cpu")
    )
    assert anonymize(*both, "--to", "out", "--device", "cpu") == 0
    assert anonymize(*both, "--to", "other") == 0
    assert asked == ["cpu", [cpu], "auto", [cuda, cpu]]
    assert anonymize(*both, "--to", "out") == 0
    assert "1 of 1 files are done already" in capsys.readouterr().err


def tiny_mask2former():
    torch.manual_seed(0)
    backbone = transformers.SwinConfig(
        embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, window_size=2, out_indices=[1, 2, 3, 4]
    )
    config = transformers.Mask2FormerConfig(
        backbone_config=backbone,
        id2label={0: "person"},
        num_queries=3,
        encoder_layers=1,
        decoder_layers=2,
        **dict.fromkeys(["feature_size", "mask_feature_size", "hidden_dim"], 32),
        **dict.fromkeys(["dim_feedforward", "encoder_feedforward_dim"], 8),
    )
    model = transformers.Mask2FormerForUniversalSegmentation(config).eval()
    processor = transformers.Mask2FormerImageProcessor(size={"height": 64, "width": 64})
    model.save_pretrained("model")
    processor.save_pretrained("model")
    return model, processor


@pytest.mark.parametrize(
    ("build", "key"),
    [
        (lambda: tiny_detr(transformers.DetrForSegmentation), "pred_masks"),
        (tiny_mask2former, "masks_queries_logits"),
    ],
)
@pytest.mark.parametrize("auto", ["fp32"], indirect=True)
def test_a_segmenter_s_masks_are_what_is_covered(build, key, auto):
    model, processor = build()
    with torch.no_grad():
        logits = model(**processor(images=scene(), return_tensors="pt"))[key]
    expected = (torch.nn.functional.interpolate(logits, (48, 64), mode="bilinear") > 0)[0].any(0)
    assert 0 < expected.sum() < expected.numel()
    save("a.png", scene())
    keys = "bodies={detector: model, threshold: 1e-9, margin: 0}", "method=mask", "fill=black"
    assert anonymize("a.png", "--to", "out", "--target", "bodies", "closer=false", *keys) == 0
    assert (~load("out/a.png").any(-1) != expected.numpy()).mean() < 0.002


def test_a_detector_that_cannot_be_loaded_is_an_error(monkeypatch, capsys):
    def offline(*_):
        raise OSError("no network")

    def refused(*arguments):
        assert anonymize("a.png", "--to", "out", *arguments) == 2
        assert not Path("out").exists()
        message = capsys.readouterr().err
        assert "--detections COCO.json" in message
        return message

    save("a.png", scene())
    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    assert "faces.detector=FILE.onnx" in refused("--target", "faces")
    refused("--target", "faces", "faces=a.png")
    assert "for faces only" in refused(f"bodies={red_centerface()}")
    tiny_detr(transformers.DetrForObjectDetection, labels=["cat", "dog"])
    assert "none of the labels" in refused("bodies=model")
    config = json.loads(Path("model/config.json").read_text())
    Path("model/config.json").write_text(json.dumps(config | {"encoder_layers": 2}))
    assert "weights are missing" in refused("bodies=model")
    Path("model/config.json").write_text(json.dumps(config | {"num_queries": 7}))
    assert "have another shape" in refused("bodies=model")


@pytest.mark.parametrize("size", ["auto", 48])
def test_a_detector_that_was_trained_on_padded_pictures_covers_the_right_place(size):
    tiny_detr(transformers.DetrForObjectDetection, labels=["cyclist"])
    square = {"size": {"max_height": 96, "max_width": 96}, "pad_size": {"height": 96, "width": 96}}
    processor = transformers.DetrImageProcessor(**square)
    processor.save_pretrained("model")
    # A perfect model answers with the boxes that the processor makes for its training.
    truth = {"image_id": 0, "annotations": [{"bbox": [10, 8, 16, 12], "category_id": 0, "area": 1}]}
    taught = processor(images=scene(64, 24, None), annotations=truth, return_tensors="pt")
    detect = open_detector("bodies", BodiesConfig(detector="model", size=size))

    def perfect(pixel_values):
        assert pixel_values.shape[2:] == ((96, 96) if size == "auto" else (48, 48))
        boxes = torch.cat([taught["labels"][0]["boxes"], torch.tensor([[0.5, 0.9, 0.1, 0.1]])])
        logits = torch.tensor([[[9.0, 0]] * 2])  # the second lies in the padding
        return transformers.utils.ModelOutput(logits=logits, pred_boxes=boxes[None])

    detect.model.forward = perfect
    [person] = detect(scene(64, 24, None), False)
    np.testing.assert_allclose(person.box, (10, 8, 26, 20), atol=0.01)


def test_another_method_threshold_or_subject_does_not_detect_again(monkeypatch):
    save("a.png", scene(person=(20, 20, 28, 28)))
    tiny_detr(transformers.DetrForObjectDetection, labels=["person", "Car"])
    job = ["a.png", "--to", "out", "--boxes", "bodies=./model", f"faces={red_centerface()}"]
    assert anonymize(*job) == 0
    first = Path("out/detections.json").read_text()

    def fail(*_, **__):
        raise AssertionError("a detector ran")

    monkeypatch.setattr(transformers.DetrForObjectDetection, "forward", fail)
    run = faces.FaceNetwork._run
    monkeypatch.setattr(faces.FaceNetwork, "_run", lambda *a: fail() if a[1].any() else run(*a))
    assert anonymize(*job, "--method", "mask") == 0
    assert Path("out/detections.json").read_text() == first
    vehicles = "subjects.vehicles={detector: ./model, threshold: 0.1}"
    assert anonymize(*job, "closer=false", vehicles, "bodies.threshold=0.9") == 0


def test_other_weights_in_the_same_folder_do_detect_again():
    model, _ = tiny_detr(transformers.DetrForObjectDetection, labels=["person"])
    search = BodiesConfig(detector="model", threshold=1e-6)
    before = open_detector("bodies", search)(scene(), False)
    model.bbox_predictor.layers[-1].bias.data += 0.5
    model.save_pretrained("model")
    assert open_detector("bodies", search)(scene(), False)[0].box != before[0].box


@pytest.mark.parametrize(("dog", "saturated"), [(50, True), (-50, False)])
def test_queries_that_other_objects_use_up_saturate_the_detector(dog, saturated):
    model, _ = tiny_detr(transformers.DetrForObjectDetection)
    model.class_labels_classifier.bias.data = torch.tensor([-50.0, dog, 0])
    model.save_pretrained("model")
    found = open_detector("bodies", BodiesConfig(detector="model"))(scene(), False)
    assert not found and isinstance(found, Saturated) == saturated


def test_a_dinner_plate_is_not_a_number_plate():
    search = SubjectConfig(detector="model")
    tiny_detr(transformers.DetrForObjectDetection, labels=["car", "plate"])
    assert open_detector("plates", search).labels == [1]
    tiny_detr(transformers.DetrForObjectDetection, labels=["car", "plate", "bowl"])
    with pytest.raises(InputError, match=r"cannot find plates(.|\n)*subjects.plates.detector"):
        open_detector("plates", search)


def test_a_label_that_coco_names_but_never_annotates_is_refused():
    unused = [
        "street sign",
        "hat",
        "shoe",
        "eye glasses",
        "plate",
        "mirror",
        "window",
        "desk",
        "door",
        "blender",
    ]
    tiny_detr(transformers.DetrForObjectDetection, labels=["car", *unused])
    with pytest.raises(InputError, match=r"cannot find hat(.|\n)*Its labels are: car$"):
        open_detector("hat", SubjectConfig(detector="model"))
