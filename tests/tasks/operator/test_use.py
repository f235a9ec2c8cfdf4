"""Prediction, trees, saved embeddings, galleries and decoders."""

import contextlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, strategies
from operator_helpers import (
    VISION,
    WIDTH,
    cli,
    config,
    decoder,
    kandinsky,
    noise,
    plain,
    save,
    text_config,
    tokenizer,
)
from PIL import Image

import modelyard
from modelyard.errors import InputError
from modelyard.tasks.operator.compose.tree import ParsedCall, parse
from modelyard.tasks.operator.model import files
from modelyard.tasks.operator.model.trained import TrainedOperator


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operators")
    settings = {
        "texture": {"mode": "texture"},
        "scene": {"mode": "scene", "tune": "lora:2"},
        "instruct": {"mode": "instruct", "tune": "lora:1"},
        "clothes": {"mode": "clothes", "new": True},
        "alien": {"mode": "table", "model": str(kandinsky(1))},
    }
    with pytest.MonkeyPatch.context() as patch, contextlib.chdir(folder):
        patch.setenv("MODELYARD_CACHE", str(folder / "cache"))
        for name, task in settings.items():
            path = config(data=f"{name}_data", views=None, previews=0, **task)
            modelyard.train(path, name, ["train.steps=1", "train.batch_size=1"])
    return {name: folder / name for name in settings}


@pytest.fixture(autouse=True)
def _inputs(here):
    for seed, name in enumerate("abc"):
        save(noise(seed), f"{name}.png")


def embedding(tree, runs, **options):
    (result,) = modelyard.compose(tree, runs, **options)
    return result["embedding"]


def test_seeds_guidance_and_dropping(runs):
    results = modelyard.load(runs["texture"], seed=(0, 1), guidance=(1, 4)).predict(
        "a.png", "b.png"
    )
    assert [(each["seed"], each["guidance"]) for each in results] == [
        (0, 1),
        (0, 4),
        (1, 1),
        (1, 4),
    ]
    assert len({tuple(each["embedding"]) for each in results}) == 4
    assert results[3]["embedding"] == embedding("texture(a.png, b.png, guidance=4)", runs, seed=1)
    dropping = modelyard.load(runs["texture"], drop=["b"])
    (alone,), (ignoring,) = dropping.predict("a.png"), dropping.predict("a.png", "c.png")
    assert alone == ignoring and alone["guidance"] == 8
    assert alone["embedding"] == embedding("texture(a.png, _)", runs)


def test_records_folders_and_objects_in_memory(runs):
    predictor = modelyard.load(runs["instruct"], prompt="wet")
    Path("r.jsonl").write_text(
        '{"object": "a.png", "text": "old"}\n{"a": "gone.png"}\n{"a": "b.png"}'
    )
    old, gone, wet = predictor.stream([Path("r.jsonl")])
    assert old["embedding"] == embedding('instruct(a.png, "old")', runs)
    assert "gone.png: No such file" in gone["error"]
    assert predictor.predict(noise(1))[0]["embedding"] == wet["embedding"]
    save(noise(1), "a.png")
    assert predictor.predict({"a": "a.png", "text": "old"})[0]["embedding"] != old["embedding"]
    assert len(predictor.predict(plain("folder", 3), "a.png")) == 4
    values = {"x": noise(1), "how": "wet"}
    assert embedding("instruct(x, how)", runs, inputs=values) == wet["embedding"]
    with pytest.raises(InputError, match="needs a text"):
        modelyard.load(runs["instruct"]).predict("a.png")
    with pytest.raises(InputError, match="takes object, texture, and got 1"):
        modelyard.load(runs["texture"]).predict("a.png")


def test_absent_garments_are_white_not_dropped(runs):
    save(Image.new("RGB", (224, 224), "white"), "white.png")
    (outfit,) = modelyard.load(runs["clothes"]).predict({"dress": "a.png"})
    assert outfit["input"] == "clothes(dress=a.png)"
    assert outfit["embedding"] == embedding("clothes(hat=white.png, dress=a.png)", runs)
    assert outfit["embedding"] != embedding("clothes(hat=_, dress=a.png)", runs)


@pytest.mark.parametrize("kind", ["safetensors", "pth"])
def test_a_tree_equals_its_steps_through_files(kind, runs):
    whole = embedding('scene(texture(a.png, b.png), instruct(c.png, "shiny"))', runs)
    left, right = (
        modelyard.compose(tree, runs, to="out", embedding_format=kind)[0]["files"][0]
        for tree in ("texture(a.png, b.png)", 'instruct(c.png, "shiny")')
    )
    assert Path(left).name.removeprefix("texture_") == f"a_b_s_0_cfg_8.0_img_emb.{kind}"
    assert embedding(f"scene({left}, '{right}')", runs) == whole
    # Unlike pOps' instruct, this one can follow another operator.
    after = embedding('instruct(texture(a.png, b.png), "old")', runs)
    assert embedding(f'instruct({left}, "old")', runs) == after
    if kind == "safetensors":
        with pytest.raises(InputError, match="another encoder"):
            embedding(f"alien({left}, a.png)", runs)


def test_shared_subtrees_run_once_and_adapters_share_their_base(runs, monkeypatch):
    calls, apply = [], TrainedOperator.apply
    monkeypatch.setattr(
        TrainedOperator, "apply", lambda self, *given: calls.append(self) or apply(self, *given)
    )
    plain("folder", 3)
    tree = 'scene(instruct(a.png, "wet"), scene(instruct( a.png,"wet" ), folder))'
    assert len(modelyard.compose(tree, runs)) == 3
    assert len(calls) == 1 + 2 * 3
    assert len({each.prior.proj_in.weight.data_ptr() for each in calls}) == 1


@pytest.mark.parametrize(
    ("tree", "position", "message"),
    [
        ("texture(a.png b.png)", 15, "expected a comma or a closing bracket, not 'b'"),
        ("texture(a.png, b.png", 21, "not the end"),
        ("texture(a.png,, b.png)", 15, "expected an operator, a path or a text"),
        ('instruct(a.png, "wet)', 17, "never closed"),
        ("texture(a.png, b.png))", 22, "expected the end"),
        ("a.png", 1, "expected an operator"),
        ("open('made', 'w')", 1, "there is no operator open"),
        ("texture(a.png)", 1, "Give texture"),
        ("texture(a.png, b.png, c.png)", 23, "and no more"),
        ("texture(a.png, object=b.png)", 16, "given twice"),
        ("texture(a.png, gone.png)", 16, "no file or folder gone.png"),
        ("texture(a.png, b.png, guidance=nan)", 32, "must be a number"),
        ("instruct(a.png, b.png)", 17, "a text in quotes"),
        ("texture(a.png, alien(a.png, b.png))", 16, "They need one encoder"),
        ("f(" * 500, 101, "nest more than"),
    ],
)
def test_a_bad_tree_is_refused_with_its_position(tree, position, message, runs):
    with pytest.raises(InputError, match=f"position {position}: .*{message}"):
        modelyard.compose(tree, runs)
    assert not Path("made").exists()


@given(strategies.text("fa.(),=\"' \n", max_size=14))
def test_any_text_parses_or_is_refused(text):
    try:
        assert isinstance(parse(text), ParsedCall)
    except InputError as error:
        assert "position" in str(error)


class _Makes:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_saved_embeddings_run_no_code():
    torch.save({"image_embeds": torch.ones(1, WIDTH), "more": _Makes()}, "bad.pth")
    with pytest.raises(InputError, match=r"names code \(\w+.mkdir\)"):
        files.read_embedding(Path("bad.pth"), WIDTH, "")
    assert not Path("made").exists()
    torch.save(torch.ones(1, 5), "narrow.pth")
    with pytest.raises(InputError, match=r"shape is \[1, 5\]"):
        files.read_embedding(Path("narrow.pth"), WIDTH, "")


def test_the_gallery_shows_the_nearest_images(runs, capsys):
    paths = sorted(plain("gallery", 5).iterdir())
    named = [f"--operator={name}={runs[name]}" for name in ("scene", "texture")]
    tree = "scene(texture(a.png, b.png), c.png)"
    assert cli("compose", tree, *named, "--gallery=gallery", "--to=out", "--json") == 0
    result = json.loads(capsys.readouterr().out)
    encoder = modelyard.load(runs["scene"]).operator.encoder
    rows = encoder.images([np.asarray(Image.open(each)) for each in paths], torch.device("cpu"))
    order = torch.cosine_similarity(rows, torch.tensor([result["embedding"]])).argsort(
        descending=True
    )
    assert [Path(each).name for each in result["nearest"]] == [paths[n].name for n in order[:3]]
    assert Image.open("out/scene_a_b_c.jpg").width == 4 * 228


def test_the_kandinsky_decoder_renders_as_its_own_pipeline_does(runs):
    from diffusers import KandinskyV22Pipeline
    from transformers import CLIPVisionModelWithProjection

    small = {"name": str(decoder()), "size": 8, "steps": 2}
    options = {"to": "out", "decoders": [small], "decoder_seeds": [3], "show_mean": True}
    (result,) = modelyard.compose("texture(a.png, b.png)", runs, **options)
    tower = CLIPVisionModelWithProjection.from_pretrained(kandinsky() / "image_encoder")
    negative, generator = tower(torch.zeros(1, 3, 32, 32)).image_embeds, torch.manual_seed(3)
    pipeline = KandinskyV22Pipeline.from_pretrained(decoder())
    given = torch.tensor([result["embedding"]]), negative, 8, 8, 2, 4.0
    wanted = pipeline(*given, generator=generator).images[0]
    assert np.array_equal(Image.open(result["files"][1]), wanted) and np.std(wanted) > 0
    modelyard.train(config(previews={"count": 1, "decoder": small}), "run", ["train.steps=1"])
    assert "Results are decoded" in Path("run/report.html").read_text()


def sdxl():
    """A pipeline, its IP-Adapter, a ControlNet and a depth model."""
    import diffusers
    import transformers

    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 8),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=2 * WIDTH,
        addition_embed_type="text_time",
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=WIDTH + 6 * 2,
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    texts = transformers.CLIPTextModel, transformers.CLIPTextModelWithProjection
    parts = [kind(text_config()) for kind in texts] + [tokenizer(), tokenizer()]
    diffusers.StableDiffusionXLPipeline(
        vae, *parts, unet, diffusers.DDIMScheduler()
    ).save_pretrained("sdxl")
    control = diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(4,))
    for each in control.parameters():
        torch.nn.init.normal_(each, std=0.3)
    control.save_pretrained("control")
    projection = {
        "proj.weight": (4 * 32, WIDTH),
        "proj.bias": (4 * 32,),
        "norm.weight": (32,),
        "norm.bias": (32,),
    }
    adapter = {f"{n}.to_{kind}_ip.weight": (8, 32) for n in (1, 3) for kind in "kv"}
    shapes = {"image_proj": projection, "ip_adapter": adapter}
    torch.save(
        {k: {n: torch.randn(s) for n, s in each.items()} for k, each in shapes.items()}, "ip.bin"
    )
    neck = {"neck_hidden_sizes": [4, 4], "reassemble_factors": [2, 1], "fusion_hidden_size": 8}
    settings = VISION | neck | {"num_hidden_layers": 2, "backbone_out_indices": [0, 1]}
    depth = transformers.DPTForDepthEstimation(
        transformers.DPTConfig(**settings, initializer_range=0.5)
    )
    torch.nn.init.constant_(depth.head.head[4].bias, 1e4)
    depth.save_pretrained("depth")
    transformers.DPTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("depth")


def test_an_ip_adapter_renders_with_and_without_depth(runs, monkeypatch):
    def fetch(model, **_):
        pytest.fail(f"{type(model).__name__} would run kernels from the hub")

    sdxl()
    monkeypatch.setattr("transformers.modeling_utils.kernelize", fetch, raising=False)
    small = {"name": "sdxl", "ip_adapter": "ip.bin", "size": 8, "steps": 2}
    decoders = [small, small | {"controlnet": "control", "depth": "depth"}]
    results = modelyard.compose(
        "texture(a.png, b.png)", runs, to="out", decoders=decoders, seed=[0, 1]
    )
    rendered = [Image.open(path).tobytes() for each in results for path in each["files"][1:]]
    assert len(set(rendered)) == 4
    with pytest.raises(InputError, match="Add an IP-Adapter"):
        modelyard.load(runs["texture"], decoder="sdxl", to="out")


def test_one_step_gives_one_result_whatever_the_seed(runs):
    first, second = modelyard.compose("texture(a.png, b.png)", runs, steps=1, seed=(0, 7))
    assert first["embedding"] == second["embedding"]
