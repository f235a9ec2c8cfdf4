"""The GAN on the common loop, and what is done with a trained one."""

import copy
import json
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from children import STEP, before, run, send
from gan_helpers import body, fdh, tiny, watch_steps, write_tar
from PIL import Image
from runs_helpers import assert_close, assert_identical, info, series, weights
from safetensors.torch import load_file
from torch.nn.functional import softplus

import modelyard
from modelyard.config.dump import to_yaml
from modelyard.errors import InputError
from modelyard.runs.weights import Weights, read_weights
from modelyard.tasks.inpaint.inpainter import Inpainter
from modelyard.tasks.inpaint.recipe import resolve_defaults
from modelyard.tasks.inpaint.task import InpaintTask

pytestmark = pytest.mark.usefixtures("here")
POSED = {"embedding": True, "keypoints": [0, 5]}
SGD = "optimizer={type: sgd, lr: 0.01, momentum: 0}"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return fdh(tmp_path_factory.mktemp("fdh"))


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gan")
    (folder / "gan.yaml").write_text(json.dumps(tiny(data, generator=POSED)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MODELYARD_CACHE", str(folder / "cache"))
        modelyard.train(folder / "gan.yaml", folder / "run")
    return folder / "run"


def resolved(*overrides):
    return resolve_defaults(
        modelyard.load_config({"task": {"type": "anonymize", "data": "x"}}, overrides)
    )


def test_the_defaults_are_stylegans_and_settle_for_good():
    config, c = resolved(), 16 / 17
    g, d = config.optimizers["generator"], config.optimizers["discriminator"]
    assert (g.type, g.lr, g.betas, g.weight_decay) == ("adamw", 0.002, (0, 0.99), 0)
    assert (d.lr, *d.betas) == pytest.approx((0.002 * c, 0, 0.99**c))
    assert (config.schedule.type, config.schedule.warmup) == ("constant", 0)
    ema = config.train.ema
    assert (ema.decay**312.5, ema.ramp, ema.modules) == (pytest.approx(0.5), 0.05, ("generator",))
    assert config.evaluation.goal == "min"
    assert resolve_defaults(modelyard.load_config(config.model_dump(mode="json"))) == config


def test_keys_that_nothing_uses_are_named(caplog):
    resolved("task.data={train: x, embed_map: e.npy}", "task.metrics.ppl_size=[8, 8]")
    assert "uses task.data.embed_map, task.metrics.ppl_size" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "rates"),
    [
        (["optimizer.lr=0.017"], [0.017, 0.016]),
        (["optimizers.discriminator.lr=0.5"], [0.002, 0.5]),
        (["task.loss.r1.every=1"], [0.002, 0.002]),
        (["task.loss.r1=0"], [0.002, 0.002]),
    ],
)
def test_given_rates_keep_the_other_defaults(overrides, rates):
    sections = [resolved(*overrides).optimizers[name] for name in ("generator", "discriminator")]
    assert [each.lr for each in sections] == pytest.approx(rates)
    assert {(each.betas[0], each.weight_decay) for each in sections} == {(0, 0)}


@pytest.mark.parametrize(
    ("every", "in_hole", "extra"), [(2, False, 0), (1, True, 0.7)], ids=["lazy", "options"]
)
def test_training_equals_a_plain_loop(data, monkeypatch, every, in_hole, extra):
    start, batches = watch_steps(monkeypatch)
    r1 = {"weight": 3, "every": every, "hole_only": in_hole, "per_pixel": in_hole}
    loss = {"r1": r1, "drift": 0.1, "reconstruction": extra, "feature_matching": 2 * extra}
    modelyard.train(tiny(data, generator=POSED, loss=loss), "run", [SGD, "train.ema.ramp=0.5"])

    model = start[0]
    g, d, average = model.generator, model.discriminator, copy.deepcopy(model.generator)

    def descend(network, loss, rate):
        network.zero_grad()
        loss.mean().backward()
        torch.optim.SGD(network.parameters(), rate).step()

    for number, batch in enumerate(batches):
        inputs, hole = model.inputs(batch), ~batch["mask"]
        real = (batch["image"] / 127.5 - 1).requires_grad_()
        scores = d(inputs, real)[0][0]
        loss = softplus(-scores) + softplus(d(inputs, g(inputs, batch["z"][:, 0]))[0][0])
        if number % every == 0:
            squares = torch.autograd.grad(scores.sum(), real, create_graph=True)[0].square()
            squares = squares * hole / hole.sum((1, 2, 3), True) if in_hole else squares
            loss = loss + 3 * every / 2 * squares.sum((1, 2, 3))
        descend(d, loss + 0.1 * scores**2, 0.01 * (2 / 3 if every == 2 else 1))
        fake = g(inputs, batch["z"][:, 1])
        (scores, ours), (_, theirs) = d(inputs, fake), d(inputs, real)
        error = (fake - real).abs().sum((1, 2, 3)) / hole.sum((1, 2, 3)) / 3
        gap = sum((a - b).abs().mean() for a, b in zip(ours, theirs, strict=True)) / len(ours)
        descend(g, softplus(-scores[0]) + extra * error + 2 * extra * gap, 0.01)
        beta = 0.5 ** (4 / min(4 * 312.5, 0.5 * 4 * (number + 1)))
        for mean, live in zip(average.parameters(), g.parameters(), strict=True):
            mean.data = beta * mean.data + (1 - beta) * live.data
    model.generator = average
    torch.testing.assert_close(weights("run"), dict(model.state_dict()), atol=1e-4, rtol=1e-4)
    assert not torch.equal(batches[0]["z"], batches[1]["z"])


def test_a_stopped_run_resumes_bit_for_bit(trained):
    config = trained.parent / "gan.yaml"
    ended = run("train", config, "--out", "run", hooks=[before(STEP, 3, send(signal.SIGTERM))])
    assert ended.status == 128 + signal.SIGTERM, ended.err
    modelyard.train(config, "run", ["runtime.workers=1"])
    assert_identical("run", trained)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_with_micro_batches_equal_one(trained, parallel):
    config, shared = trained.parent / "gan.yaml", [SGD, "train.batch_size=6"]
    modelyard.train(config, "one", shared)
    split = ["train.micro_batch_size=2", f"runtime.parallel={parallel}"]
    run("train", config, *shared, *split, "--out", "run", ranks=2).ok()
    assert_close("run", "one", 1e-3)


def test_half_precision_stays_close(trained):
    overrides = ["runtime.precision=bf16", "train.steps=1"]
    modelyard.train(trained.parent / "gan.yaml", "run", overrides)
    for key in ("d_loss", "r1"):
        expected = series(trained, f"train/{key}")[1]
        assert series("run", f"train/{key}")[1] == pytest.approx(expected, rel=0.1)


def test_a_corrupt_sample_is_left_out_or_stops_the_run(data, here, caplog):
    samples = {n: body(n) for n in range(24)} | {5: body(5) | {"image.png": b"junk"}}
    config = tiny({"train": str(data), "val": str(write_tar(here / "val.tar", samples))})
    assert modelyard.train(config, "run", ["train.steps=1"])["val"]["count"] == 23
    assert "5.image.png" in caplog.text
    with pytest.raises(InputError, match=r"5\.image\.png"):
        modelyard.evaluate("run", ["task.data.on_error=fail"])


def test_eval_repeats_the_scores_and_the_report_shows_samples_over_time(trained):
    assert modelyard.evaluate(trained)["val"] == pytest.approx(info(trained)["results"]["val"])
    assert (trained / "report.html").read_text().count("data:image/jpeg") == 2


def test_predict_changes_the_hole_alone_and_differently_for_each_seed(trained, data):
    results = modelyard.load(trained, to="out", seed=(3, 4)).predict(data / "val")
    assert len(results) == 5
    first, second = (np.array(Image.open(path)) for path in results[1]["files"])
    crop = body(11)
    assert np.array_equal(first[crop["mask.png"]], crop["image.png"][crop["mask.png"]])
    assert not np.array_equal(first, second)
    results = modelyard.load(trained, to="mean", seed=(3, 4), truncation=0).predict(data / "val")
    assert len({Path(path).read_bytes() for path in results[1]["files"]}) == 1


def test_predict_runs_on_the_device_that_is_asked_for(trained, data, monkeypatch):
    with pytest.raises(InputError, match="cannot find the device gpu"):
        modelyard.load(trained, to="out", device="gpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    predictor = modelyard.load(trained, to="out", device="cpu")
    assert predictor.painter.styles([0], 1, False).device.type == "cpu"
    assert len(predictor.predict(data / "val")) == 5


def test_predict_takes_images_with_masks_and_names_those_without(data):
    modelyard.train(tiny(data), "run", ["train.steps=1"])
    for name, suffix in [("images/a", "image"), ("images/b", "image"), ("masks/a", "E_mask")]:
        Path(name).parent.mkdir(exist_ok=True)
        Image.fromarray(body(0, (32, 16))[f"{suffix}.png"]).save(f"{name}.png")
    Path("list.jsonl").write_text('{"image": "images/a.png", "mask": "masks/a.png"}')
    *good, bad = modelyard.load("run", to="out").stream(
        ["images/a.png", "list.jsonl", "images/b.png"]
    )
    assert len({Path(result["files"][0]).read_bytes() for result in good}) == 1
    assert "has no mask" in bad["error"]


def test_the_painter_never_sees_the_hole_and_says_what_it_lacks(trained, caplog):
    inpainter = Inpainter.open(trained)
    assert (inpainter.size, inpainter.subject) == ((16, 8), "bodies")
    assert "marked unknown" in caplog.text
    crops = np.stack([body(n)["image.png"] for n in range(10)])
    holes, seeds = np.stack([body(n)["E_mask.png"] for n in range(10)]), range(10)
    painted = inpainter.paint(crops, holes, seeds, 0.5, False)
    assert np.array_equal(painted[~holes], crops[~holes])
    crops[holes] = 0
    assert np.array_equal(inpainter.paint(crops, holes, seeds, 0.5, False), painted)
    alone = inpainter.paint(crops[9:], holes[9:], [9], 0.5, False)
    assert np.abs(alone.astype(int) - painted[9:]).max() <= 1


def test_truncation_draws_towards_the_mean_or_the_nearest_mode(trained):
    inpainter = Inpainter.open(trained)
    free, half, mean = (inpainter.styles(range(400), t, False) for t in (1, 0.5, 0))
    torch.testing.assert_close(half, (free + mean) / 2)
    torch.testing.assert_close(mean[0], free.mean(0), atol=0.15, rtol=0)
    modes, others = (
        inpainter.styles(range(400), 0, True),
        inpainter.styles(range(400, 912), 1, False),
    )
    assert len(modes.unique(dim=0)) > 150
    # k-means fits better than as many random styles, from which it starts.
    assert (free - modes).square().sum() < torch.cdist(free, others).amin(1).square().sum()


def test_the_painter_loads_strictly(trained, here):
    tensors = load_file(trained / "model.safetensors")
    del tensors["generator.to_rgb.bias"]
    Weights(read_weights(trained).card, tensors).write(here / "model.safetensors")
    with pytest.raises(InputError, match=r"generator\.to_rgb\.bias"):
        Inpainter.open(here)
    Weights({"task": "classify"}, tensors).write(here / "model.safetensors")
    with pytest.raises(InputError, match="holds no generator"):
        Inpainter.open(here)


def test_holes_can_be_widened_to_boxes():
    crops = {str(n): body(n) | {"mask.png": ~np.tri(16, 8, -9, dtype=bool)} for n in range(4)}
    config = tiny({"train": str(write_tar(Path("a.tar"), crops)), "boxes": 1, "hflip": 0})
    task = InpaintTask(modelyard.load_config(config))
    expected = torch.ones(1, 16, 8, dtype=torch.bool)
    expected[:, 9:, :7] = False
    assert torch.equal(task.streams()["train"].load(0, 0)["mask"], expected)
    assert task.card()["boxes"]


@pytest.mark.parametrize("overrides", [[], ["train.ema=0.9"], ["train.ema=null"]])
def test_a_converted_config_trains_as_its_source_does(overrides):
    config = modelyard.load_config(tiny("crops"), overrides)
    Path("converted.yaml").write_text(to_yaml(config))
    assert resolve_defaults(modelyard.load_config("converted.yaml")) == resolve_defaults(config)
    assert config.schedule.type == "constant"
