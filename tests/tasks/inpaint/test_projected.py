"""Training against a projected discriminator, and growing a generator from run to run."""

import copy
import json
import signal
from pathlib import Path

import pytest
import timm
import torch
from children import STEP, before, run, send
from gan_helpers import body, fdh, tiny, watch_steps, write_tar
from runs_helpers import assert_close, assert_identical, info, weights
from torch.nn.functional import relu

import modelyard
from modelyard.errors import InputError
from modelyard.tasks.inpaint.model.augment import blur, diff_augment
from modelyard.tasks.inpaint.model.discriminator_config import ProjectedConfig
from modelyard.tasks.inpaint.model.projected import ProjectedDiscriminator
from modelyard.tasks.inpaint.task import InpaintTask

pytestmark = pytest.mark.usefixtures("here")
VIT = {"name": "test_vit", "pretrained": False, "size": [32, 32]}
TRIAGAN = {"type": "triagan", "max_multiplier": 1, "outline": True, "limbs": True}
SGD = "optimizer={type: sgd, lr: 0.01, momentum: 0}"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return fdh(tmp_path_factory.mktemp("fdh"), size=(32, 16))


@pytest.fixture(scope="module")
def cnn(tmp_path_factory):
    """A timm model in a folder, which stands for a pretrained one."""
    folder = tmp_path_factory.mktemp("cnn")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        timm.models.save_for_hf(timm.create_model("test_resnet"), folder, safe_serialization=True)
    return str(folder)


def projected(data, *backbones, loss=None, generator=None, **options):
    section = {"backbones": backbones, "width": 4, "head_width": 4, **options}
    return tiny(
        data, discriminator={"projected": section}, loss=loss or {}, generator=generator or {}
    )


@pytest.fixture(scope="module")
def trained(data, cnn, tmp_path_factory):
    folder, loss = tmp_path_factory.mktemp("projected"), {"adversarial": "masked_hinge"}
    config = projected(data, cnn, VIT, loss=loss, generator=TRIAGAN, blur=12)
    (folder / "gan.yaml").write_text(json.dumps(config))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MODELYARD_CACHE", str(folder / "cache"))
        modelyard.train(folder / "gan.yaml", folder / "run")
    return folder / "run"


@pytest.mark.parametrize(
    ("name", "stages", "grids"),
    [
        ("test_resnet", 4, [(18, 10), (9, 5), (5, 3), (3, 2)]),
        ("test_efficientnet", 2, [(18, 10), (9, 5)]),
        ("test_vit", 4, [(16, 8), (8, 4), (4, 2), (2, 1)]),
        ("densenet121", 1, [(18, 10)]),
    ],
)
def test_each_kind_of_backbone_gives_patch_scores_and_stays_frozen(name, stages, grids):
    backbone = {"name": name, "pretrained": False, "stages": stages}
    backbone |= {"size": [64, 32]} if name == "test_vit" else {}
    config = ProjectedConfig(backbones=[backbone], width=2, head_width=2)
    network = ProjectedDiscriminator(config, (72, 40)).train()
    state, images = copy.deepcopy(network.state_dict()), torch.randn(2, 3, 72, 40).requires_grad_()
    [[logits]] = network(images)
    assert network.branches[0].grids == grids
    assert logits.shape == (2, sum(height * width for height, width in grids))
    logits.square().sum().backward()
    assert images.grad.abs().sum() > 0
    changed = [key for key, new in network.state_dict().items() if not new.equal(state[key])]
    trained = [key for key, each in network.named_parameters() if each.grad is not None]
    assert trained and all(".heads." in key for key in changed + trained)


def test_training_equals_a_plain_loop(data, cnn, monkeypatch):
    start, batches = watch_steps(monkeypatch)
    fading, loss = {"images": 8, "sigma": 1}, {"feature_matching": 3}
    config = projected(data, cnn, VIT, loss=loss, augment=[], blur=fading)
    modelyard.train(config, "run", [SGD, "train.ema=null", "train.steps=3"])

    model = start[0]
    g, d = model.generator, model.discriminator

    def descend(network, loss):
        network.zero_grad()
        loss.backward()
        torch.optim.SGD(network.parameters(), 0.01).step()

    for batch, sigma in zip(batches, (1, 0.5, 0), strict=True):
        inputs, real = model.inputs(batch), batch["image"] / 127.5 - 1
        fake = g(inputs, batch["z"][:, 0]).detach()
        pairs = zip(d(blur(real, sigma))[0], d(blur(fake, sigma))[0], strict=True)
        descend(d, sum(relu(1 - a).mean() + relu(1 + b).mean() for a, b in pairs))
        fake = g(inputs, batch["z"][:, 1])
        gaps = [(a - b).abs().mean() for a, b in zip(*map(d.features, (fake, real)), strict=True)]
        descend(g, 3 * sum(gaps) / 8 - sum(each.mean() for each in d(blur(fake, sigma))[0]))
    saved, expected = weights("run"), model.state_dict()
    torch.testing.assert_close(saved, {key: expected[key] for key in saved}, atol=1e-4, rtol=1e-3)


def test_a_pretrained_backbone_is_not_saved_and_the_run_still_scores_and_paints(trained, data):
    backbones = {key.split(".")[2] for key in weights(trained) if ".backbone." in key}
    assert backbones == {"1"}
    assert modelyard.evaluate(trained)["val"] == pytest.approx(info(trained)["results"]["val"])
    assert len(modelyard.load(trained, to="out").predict(data / "val")) == 5


@pytest.mark.slow
def test_a_stopped_run_resumes_bit_for_bit(trained):
    config = trained.parent / "gan.yaml"
    ended = run("train", config, "--out", "run", hooks=[before(STEP, 3, send(signal.SIGTERM))])
    assert ended.status == 128 + signal.SIGTERM, ended.err
    modelyard.train(config, "run")
    assert_identical("run", trained)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp", "fsdp, meta_init: true"])
def test_two_ranks_with_shared_statistics_equal_one(data, cnn, parallel):
    config = projected(data, cnn, loss={"adversarial": "masked_hinge"}, augment=[])
    Path("gan.yaml").write_text(json.dumps(config))
    modelyard.train("gan.yaml", "one", [SGD])
    split = f"runtime.parallel={{type: {parallel}, sync_batchnorm: true}}"
    run("train", "gan.yaml", SGD, split, "--out", "run", ranks=2).ok()
    assert_close("run", "one", 1e-3)


def test_half_precision_trains_and_is_scored_in_fp32(trained):
    scores = modelyard.train(trained.parent / "gan.yaml", "run", ["runtime.precision=bf16"])
    assert scores["val"] == pytest.approx(info(trained)["results"]["val"], rel=0.2)
    assert modelyard.evaluate("run")["val"] == pytest.approx(scores["val"])


def test_diff_augment_draws_for_each_image():
    torch.manual_seed(0)
    cut = diff_augment(torch.ones(200, 3, 20, 10), ["cutout"]) == 0
    assert (cut.any(3).sum(2).max(), cut.any(2).sum(2).max()) == (4, 2)
    assert cut.any(0).all() and cut.flatten(1).any(1).all()
    images = torch.randn(1, 3, 8, 8).expand(200, -1, -1, -1)
    shifts = (diff_augment(images, ["color"]) - images).mean((1, 2, 3))
    assert -0.5 < shifts.min() < -0.4 and 0.4 < shifts.max() < 0.5


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.loss.r1=1", "takes no R1"),
        ("task.discriminator.width=3", "does not use width"),
        ("task.discriminator.projected=null", "masked_hinge needs"),
        ("task.discriminator.projected.backbones=[resnet19]", "backbones: 'resnet19' is no timm"),
        ("task.discriminator.projected.backbones=[vit_tiny_patch16_224]", "patches of 16 pixels"),
    ],
)
def test_what_cannot_work_is_refused(trained, override, message):
    with pytest.raises(InputError, match=message):
        modelyard.train(trained.parent / "gan.yaml", "run", [override, "task.image_size=[40, 24]"])


def test_the_outline_is_read_and_becomes_the_box_with_the_hole(data):
    def sample(boxes):
        crops = {"train": str(data), "boxes": boxes, "hflip": 0}
        task = InpaintTask(modelyard.load_config(tiny(crops, generator={"outline": True})))
        return task.streams()["train"].load(0, 0)

    assert (sample(0)["maskrcnn_mask"][0].numpy() == body(0, (32, 16))["maskrcnn_mask.png"]).all()
    assert sample(1)["maskrcnn_mask"].equal(sample(1)["mask"])
    bare = {key: body(0)[key] for key in ("image.png", "mask.png")}
    with pytest.raises(InputError, match=r"task\.generator\.outline needs it"):
        modelyard.train(tiny(write_tar(Path("a.tar"), {"a": bare}), generator=TRIAGAN), "run")


def test_a_larger_generator_takes_what_fits_and_the_discriminator_starts_afresh(trained, caplog):
    config, larger = trained.parent / "gan.yaml", ["task.image_size=[64, 32]", "train.steps=0"]
    modelyard.train(config, "fresh", larger)
    modelyard.train(config, "grown", [*larger, f"init_from={trained}"])
    small = {key: each for key, each in weights(trained).items() if key.startswith("generator.")}
    torch.testing.assert_close(weights("grown"), weights("fresh") | small, atol=0, rtol=0)
    assert f"gave the generator {len(small)} of" in caplog.text


def test_the_same_networks_are_taken_whole_and_another_generator_is_refused(trained):
    config, start = trained.parent / "gan.yaml", [f"init_from={trained}", "train.steps=0"]
    modelyard.train(config, "same", start)
    torch.testing.assert_close(weights("same"), weights(trained), atol=0, rtol=0)
    with pytest.raises(InputError, match="generator tensors fit"):
        modelyard.train(config, "other", [*start, "task.generator.width=3"])


def test_a_random_backbone_of_init_from_does_not_replace_a_pretrained_one(data, cnn, caplog):
    random = projected(data, {"name": cnn, "pretrained": False})
    modelyard.train(random, "random", ["train.steps=0"])
    modelyard.train(projected(data, cnn), "run", ["train.steps=0", "init_from=random"])
    assert "The discriminator starts afresh" in caplog.text
