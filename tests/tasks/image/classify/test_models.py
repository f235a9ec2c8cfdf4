"""Backbones, prediction and exports, against the libraries that they come from or go to."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import transformers
from PIL import Image, ImageOps
from runs_helpers import TINY, photos

import modelyard
from modelyard.runs.weights import Weights, read_weights
from modelyard.vision.backbones import backbone
from modelyard.vision.config import ModelConfig

SMALL = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 16, "image_size": 32, "patch_size": 8}


@pytest.fixture
def trained(here):
    photos(here / "data", 30)
    modelyard.train("data", "run", [*TINY, "task.tune=head", "task.eval_crop=0.9"])
    return modelyard.load("run")


def scores(results):
    return np.array([list(result["scores"].values()) for result in results])


def built(name, size):
    blueprint = backbone.look_up(ModelConfig(name=name))
    return backbone.build(blueprint.spec(size, any_size=False), blueprint.source)[0].eval()


def test_the_default_backbone_equals_transformers_dinov2():
    images = torch.randn(2, 3, 56, 56, generator=torch.Generator().manual_seed(0))
    theirs = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    ours = built("facebook/dinov2-small", 56)
    torch.testing.assert_close(ours(images), theirs(images).pooler_output, atol=1e-3, rtol=1e-3)
    stages = backbone.stages(ours)
    assert len(stages) == 13
    assert {"blocks.11.ls2.gamma", "norm.weight"} <= set(stages[-1])


@pytest.mark.parametrize(
    "make",
    [
        lambda t: t.ViTForImageClassification(t.ViTConfig(**SMALL)),
        lambda t: t.SiglipModel(t.SiglipConfig(vision_config=SMALL, text_config=SMALL)),
        lambda t: t.ResNetModel(t.ResNetConfig(hidden_sizes=[8] * 3, depths=[1] * 3)),
    ],
    ids=["vit", "siglip", "resnet"],
)
def test_a_transformers_folder_trains_and_the_run_no_longer_needs_it(make, here, caplog):
    photos(here / "data", 30)
    original = make(transformers)
    original.save_pretrained("model")
    options = ["task.model=model", "task.image_size=48", "task.tune=last:1", "train.steps=2"]
    result = modelyard.train("data", "run", [*options, "evaluation.final=last"])["val"]
    assert "start at random" not in caplog.text
    shutil.rmtree("model")
    assert modelyard.evaluate("run")["val"] == pytest.approx(result)

    before = {tensor.numpy().tobytes() for tensor in original.state_dict().values()}
    tensors = read_weights(here / "run").tensors
    moved = [name for name, tensor in tensors.items() if tensor.numpy().tobytes() not in before]
    assert any(".2." in name for name in moved)
    assert not [name for name in moved if "embed" in name or "stages.1." in name]


def test_a_model_that_needs_its_own_code_is_refused(here):
    (here / "model").mkdir()
    config = {"model_type": "mine", "auto_map": {"AutoModel": "mine.Model"}}
    (here / "model/config.json").write_text(json.dumps(config))
    with pytest.raises(modelyard.InputError, match="runs no code"):
        backbone.look_up(ModelConfig(name="model"))


@pytest.mark.parametrize(
    "change",
    [
        {"options": {"checkpoint_path": "other.pth"}},
        {"options": {"model_args": {"checkpoint_path": "other.pth"}}},
        {"architecture": "local-dir:other"},
        {"library": "transformers", "architecture": "timm_wrapper"},
    ],
)
def test_a_card_cannot_make_a_library_open_other_files(trained, here, change):
    stored = read_weights(here / "run")
    stored.card["backbone"] |= change
    Weights(stored.card, stored.tensors).write(here / "altered.safetensors")
    with pytest.raises(modelyard.InputError, match="refused"):
        modelyard.load("altered.safetensors")


def test_prediction_sees_what_evaluation_sees(trained, here):
    photos(here / "large", 6, seed=9)
    for path in here.glob("large/*/*"):
        Image.open(path).resize((300, 200)).save(path)
    results = trained.predict("large")
    truth = [result["scores"][Path(result["input"]).parent.name] for result in results]
    loss = modelyard.evaluate("run", ["task.data.val=large"])["val"]["loss"]
    assert -np.log(truth).mean() == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_prediction_sees_every_kind_of_input_upright(trained, here, orientation):
    stored = Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 24, 3), dtype="u1"))
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored.save("turned.jpg", exif=exif)
    ImageOps.exif_transpose(Image.open("turned.jpg")).save("upright.png")
    (here / "list.jsonl").write_bytes(b'\xef\xbb\xbf{"image": "turned.jpg"}\r\n\r\n')
    inputs = ["turned.jpg", Image.open("turned.jpg"), Path("turned.jpg").read_bytes(), "list.jsonl"]
    expected = scores(trained.predict("upright.png"))
    np.testing.assert_allclose(scores(trained.predict(inputs)), expected.repeat(4, 0), atol=1e-5)


@pytest.mark.parametrize(
    ("text", "message"), [("", "holds no records"), ('{"image": "a"}\n[1]', r"list\.jsonl:2")]
)
def test_a_bad_list_of_inputs_is_refused(trained, text, message):
    Path("list.jsonl").write_text(text)
    with pytest.raises(modelyard.InputError, match=message):
        trained.predict("list.jsonl")


def test_onnx_has_a_free_batch_size_and_says_how_to_feed_it(trained, here):
    modelyard.export("run", "out", "onnx")
    session = onnxruntime.InferenceSession("out/model.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["labels"]) == ["blue", "green", "red"]
    view = json.loads(metadata["preprocessing"])

    def prepared(path):
        image = Image.open(path)
        width, height = (round(side * view["decode_size"] / min(image.size)) for side in image.size)
        side = round(min(width, height) * view["crop"])
        left, top = (width - side) // 2, (height - side) // 2
        image = image.resize((width, height), Image.BICUBIC).crop(
            (left, top, left + side, top + side)
        )
        pixels = np.array(image.resize((view["size"],) * 2, Image.BICUBIC)) / 255
        return ((pixels - view["mean"]) / view["std"]).transpose(2, 0, 1).astype("float32")

    paths = sorted(here.glob("data/*/*"))
    for count in (1, 7):
        (logits,) = session.run(None, {"pixel_values": np.stack([*map(prepared, paths[:count])])})
        expected = scores(trained.predict(paths[:count]))
        np.testing.assert_allclose(torch.tensor(logits).softmax(1), expected, atol=0.01)
    through_ours = scores(modelyard.load("out").predict(paths))
    np.testing.assert_allclose(through_ours, scores(trained.predict(paths)), atol=1e-4)
    assert str(Path(torch.__file__).parent).encode() not in Path("out/model.onnx").read_bytes()


@pytest.mark.parametrize("format", ["safetensors", "hf"])
def test_an_export_predicts_as_the_run_did(trained, format):
    modelyard.export("run", "out", format)
    with pytest.raises(modelyard.InputError, match="not an empty folder"):
        modelyard.export("run", "out", format)
    shutil.rmtree("run")
    absent = ("unknown", "distance") if format == "hf" else ()
    expected = [
        {k: v for k, v in row.items() if k not in absent} for row in trained.predict("data")
    ]
    assert modelyard.load("out").predict("data") == expected


def test_an_hf_export_loads_in_plain_timm_and_serves_as_a_backbone(trained, here):
    modelyard.export("run", "out", "hf")
    model = timm.create_model("local-dir:out", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    for result in trained.predict("data"):
        guess = model(transform(Image.open(result["input"]))[None]).argmax()
        assert model.pretrained_cfg["label_names"][guess] == result["label"]
    assert modelyard.train("data", "again", ["task.model=out"])["val"]["accuracy"] == 1
