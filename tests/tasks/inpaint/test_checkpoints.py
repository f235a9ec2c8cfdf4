"""DeepPrivacy2's checkpoints: against its own results, and on files written in their layout."""

import hashlib
import json
import sys
import types
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from gan_helpers import POSED, deepprivacy2_file, fdh, tiny
from gan_reference import REFERENCE, needs_reference
from PIL import Image, ImageDraw
from safetensors.torch import load_file

import modelyard
from modelyard import InputError
from modelyard.cli.main import _run
from modelyard.tasks.inpaint.checkpoint.config import PUBLISHED, CheckpointConfig
from modelyard.tasks.inpaint.checkpoint.file import read_tensors, renamed
from modelyard.tasks.inpaint.checkpoint.weights import card_for
from modelyard.tasks.inpaint.inpainter import Inpainter
from modelyard.tasks.inpaint.model.conditioning import Conditioning
from modelyard.tasks.inpaint.model.networks import Gan
from modelyard.tasks.inpaint.model.pose import keypoint_maps, limb_maps

pytestmark = pytest.mark.usefixtures("here")
NAMES = (
    *("fdh_styleganL", "fdh_styleganL_nocse", "fdf256_stylegan", "fdf128_stylegan"),
    *("fdh288_triagan", "fdh72_triagan", "fdf128_triagan"),
)
FILE = Path("weights")  # DeepPrivacy2's cache has no suffixes.


def publish(monkeypatch, path, config):
    """Let a file pass for the published one of this config, but for its size."""
    entry = next(each for each in PUBLISHED.values() if each.config == config)
    settings = {key: value for key, value in entry.settings.items() if key != "size"}
    digest = hashlib.md5(path.read_bytes()).hexdigest()
    monkeypatch.setitem(PUBLISHED, digest, entry._replace(settings=settings))


@needs_reference
@pytest.mark.parametrize("name", NAMES)
def test_a_generator_gives_the_original_s_output(name, monkeypatch):
    path = REFERENCE / f"tiny/{name}.ckpt"
    theirs = load_file(path.with_suffix(".safetensors"))
    config = json.loads(path.with_suffix(".json").read_text())["config"]
    publish(monkeypatch, path, config.removeprefix("configs/"))
    sized = CheckpointConfig(size=theirs["img"].shape[2:])
    inpainter = Inpainter.open(path, "cpu", {"bodies": sized, "faces": sized})
    batch = {key: value.bool() if "mask" in key else value for key, value in theirs.items()}
    del batch["condition"]
    inputs = Conditioning.of(batch | {"image": theirs["img_uint8"]}, theirs.get("embed_map"))

    seeds = [int(index) + 3 * len(inpainter.centres) for index in theirs["w_indices"]]
    drawn = dict(zip(seeds, theirs["z"].numpy(), strict=True))
    sources = {seed: types.SimpleNamespace(normal=lambda size, z=z: z) for seed, z in drawn.items()}
    monkeypatch.setattr(np.random, "RandomState", sources.get)
    generator, looks = inpainter.generator, {"plain": 1, "truncated": 0.5, "multi_modal": 0.5}
    for look, truncation in looks.items():
        styles = inpainter.styles(seeds, truncation, look == "multi_modal")
        ours = generator.decode(inputs, generator.encode(inputs), styles)
        torch.testing.assert_close(ours, theirs[f"out_{look}"], atol=1e-4, rtol=0)


@needs_reference
@pytest.mark.parametrize("name", NAMES)
def test_the_published_shapes_fit_and_alone_tell_nearly_all(name, caplog):
    theirs = json.loads((REFERENCE / f"published/{name}.json").read_text())
    with torch.device("meta"):
        tensors = renamed({key: torch.empty(shape) for key, shape in theirs["tensors"].items()})
        card = card_for(FILE, tensors, theirs["md5"], {}, "")
        generator = Gan(card, discriminator=False).generator
    assert theirs["config"] in caplog.text and "Assumed" not in caplog.text
    assert sum(each.numel() for each in generator.parameters()) == theirs["parameters"]
    assert card["size"] == theirs["arguments"]["imsize"]
    assert generator.config.legacy_skips != theirs["arguments"].get("fix_errors", True)

    hint = {"faces": CheckpointConfig()} if name == "fdf256_stylegan" else {}
    card["generator"]["legacy_skips"] = False
    assert card_for(FILE, tensors, "", hint, "") == card
    assert "Assumed" in caplog.text


@needs_reference
def test_a_training_checkpoint_is_read_in_spite_of_its_state():
    path = REFERENCE / "tiny/training.ckpt"
    assert Inpainter.open(path).size == (36, 20)


@needs_reference
def test_the_pose_maps_are_the_original_s():
    theirs = load_file(REFERENCE / "tiny/pose_maps.safetensors")
    points = theirs["keypoints"]
    assert torch.equal(keypoint_maps(points, 288, 160, True).nonzero(), theirs["keypoint_map_ones"])
    parts = torch.arange(1, 7)[:, None, None]
    assert torch.equal(limb_maps(points, 288, 160), theirs["joint_map"] == parts)


def test_a_limb_is_the_line_that_pillow_draws():
    ends = torch.randint(-3, 20, (400, 2, 2), generator=torch.Generator().manual_seed(0))
    points = torch.zeros(400, 17, 3)
    points[:, [13, 15]] = torch.cat([ends / torch.tensor([8, 16]), torch.ones(400, 2, 1)], 2)
    maps = limb_maps(points, 16, 8)
    assert maps.sum() == maps[:, 4].sum() > 0  # the left leg
    for ours, line in zip(maps[:, 4], ends.flatten(1).tolist(), strict=True):
        ImageDraw.Draw(image := Image.new("1", (8, 16))).line(line, 1)
        assert np.array_equal(ours, image)


@pytest.mark.parametrize(
    ("size", "settings", "assumed"),
    [
        ((36, 20), {"middle_blocks": 1}, "bodies, size=[36,20], crop=fdh, legacy_skips=false"),
        ((36, 20), {"embedding": True}, "embedding=true"),
        ((24, 12), POSED | {"blocks": 1, "min_size": 6}, "limbs=true, outline=true"),
        ((16, 16), {"type": "triagan", "keypoints": (0, 1, 2), "layer_scale": False}, "=faces"),
    ],
)  # fmt: skip
def test_the_architecture_comes_from_the_shapes(size, settings, assumed, caplog):
    saved, opened = deepprivacy2_file(FILE, size, **settings), Inpainter.open(FILE, "cpu")
    assert opened.size == size and assumed in caplog.text
    batch = {"image": torch.rand(2, 3, *size) * 255, "mask": torch.rand(2, 1, *size) < 0.5}
    batch |= {"keypoints": torch.rand(2, 17, 3), "E_mask": batch["mask"]}
    inputs = Conditioning.of(batch | {"vertices": batch["mask"].int()}, torch.randn(2, 16))
    z = torch.randn(2, 6)
    assert torch.equal(opened.generator(inputs, z), saved(inputs, z))


def test_the_checksum_wins_over_the_config_which_wins_over_assumptions(monkeypatch, caplog):
    deepprivacy2_file(FILE)
    told = CheckpointConfig(size=(64, 64), legacy_skips=False, clamp=0)
    opened = Inpainter.open(FILE, "cpu", {"faces": told})
    assert (opened.subject, opened.size, opened.generator.config.clamp) == ("faces", (64, 64), None)
    assert not caplog.text

    publish(monkeypatch, FILE, "fdh/styleganL_nocse.py")
    opened = Inpainter.open(FILE, "cpu", {"faces": told, "bodies": told})
    assert opened.subject == "bodies" and opened.generator.config.legacy_skips
    assert "It is used with legacy_skips=true, clamp=256" in caplog.text
    with pytest.raises(InputError, match=r"Set task\.generator\.legacy_skips=true"):
        modelyard.train(tiny(fdh(Path("data"))) | {"init_from": str(FILE)}, "run")


@pytest.mark.parametrize(
    ("told", "message"),
    [({"keypoints": (0, 1)}, "takes 0 channels"), ({"size": (30, 20)}, "crops of 30x20")],
)
def test_settings_that_the_tensors_contradict_are_refused(told, message):
    deepprivacy2_file(FILE)
    with pytest.raises(InputError, match=message):
        Inpainter.open(FILE, "cpu", {"bodies": CheckpointConfig(**told)})


def test_truncation_uses_the_stored_mean_and_the_seed_s_centre():
    centres = torch.randn(7, 5)
    saved = deepprivacy2_file(FILE, entries={"w_centers": centres})
    opened, seeds = Inpainter.open(FILE, "cpu"), [3, 16]
    z = torch.tensor(np.stack([np.random.RandomState(seed).normal(size=6) for seed in seeds]))
    w = saved.mapping(z.float())
    torch.testing.assert_close(opened.styles(seeds, 0.5, False), (w + 1) / 2)
    torch.testing.assert_close(opened.styles(seeds, 0.5, True), (w + centres[[3, 2]]) / 2)


def test_older_and_newer_layouts_and_the_training_state_are_read(monkeypatch):
    saved = deepprivacy2_file(FILE, **POSED)
    state = torch.load(FILE)["EMA_generator"] | {"style_net.w_centers": torch.ones(3, 5)}
    state["decoder.to_rgb.0.weight"] = torch.zeros(3, 9, 1, 1)
    state["decoder.to_rgb.2.weight"] = state.pop("decoder.to_rgb.weight")
    others = {}
    for module, name, base in (("easydict", "EasyDict", dict), ("omegaconf", "ListConfig", object)):
        kind = type(name, (base,), {"__module__": module})
        monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(**{name: kind}))
        others[name] = kind()
        vars(others[name]).update(step=3, kind=Any, cache=defaultdict(dict), items=list)
    others["EasyDict"]["step"] = 3
    torch.save({"running_average_generator": state, "w_centers": torch.ones(9, 5), **others}, FILE)
    opened = Inpainter.open(FILE, "cpu")
    assert len(opened.centres) == 3
    assert torch.equal(opened.generator.to_rgb.weight, saved.to_rgb.weight)


class Touching:
    def __reduce__(self):
        return open, ("ran", "w")


def spoil(kind):
    stored = torch.load(FILE)
    state = stored["EMA_generator"]
    if isinstance(kind, bytes):
        FILE.write_bytes(kind or FILE.read_bytes()[:5000])
    elif kind == "key":
        state["decoder.0.conv0.gate"] = state.pop("decoder.0.conv0.bias")
        torch.save(stored, FILE)
    else:
        others = {"code": stored | {"state": Touching()}, "bare": state}
        torch.save(others.get(kind, {"EMA_generator": {"conv.weight": torch.ones(1)}}), FILE)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (b"", "cut short"),
        (b"<!DOCTYPE html><title>404</title>", "failed download"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        ("code", "names code"),
        ("bare", "no EMA_generator"),
        ("other", "neither DeepPrivacy2's StyleGAN"),
        ("key", r"decoder\.0\.first\.gate"),
    ],
)
def test_a_wrong_file_gets_its_cause(kind, message):
    deepprivacy2_file(FILE)
    spoil(kind)
    with pytest.raises(InputError, match=message):
        Inpainter.open(FILE)
    assert not Path("ran").exists()


def test_predict_takes_the_surfaces_from_a_training_config(caplog):
    deepprivacy2_file(FILE, (16, 8), embedding=True)
    shard = str(fdh(Path("data")) / "val/out-000000.tar")
    data = {"train": "data", "embed_map": "data/embed_map.torch"}
    config = tiny(data, generator={"embedding": True}, image_size=[16, 8])
    Path("gan.json").write_text(json.dumps(config))
    assert _run(["predict", str(FILE), shard, "--to", "told", "--config", "gan.json"]) == 0
    assert "Assumed" not in caplog.text and "marked unknown" not in caplog.text
    assert _run(["predict", str(FILE), shard, "--to", "assumed"]) == 0
    assert "Assumed" in caplog.text and "marked unknown" in caplog.text
    for folder, size in (("told", (8, 16)), ("assumed", (10, 18))):
        with Image.open(f"{folder}/000004-seed0.png") as image:
            assert image.size == size


@pytest.mark.parametrize("settings", [{}, POSED])
def test_a_run_starts_from_a_checkpoint_and_learns(settings):
    deepprivacy2_file(FILE, (16, 8), **settings)
    config = tiny(fdh(Path("data")), generator=settings) | {"init_from": str(FILE)}
    modelyard.train(config, "run", ["train.steps=1", "train.ema=null", "optimizer.lr=0.001"])
    before, after = read_tensors(FILE), load_file("run/model.safetensors")
    gaps = [(after[name] - before[name]).abs().max() for name in before if "styles" not in name]
    assert 0 < max(gaps) < 0.002
