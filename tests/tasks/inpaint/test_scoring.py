"""The metrics against torchmetrics, on networks with random weights."""

import math

import pytest
import torch
import torchvision
from gan_helpers import fdh, tiny
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torchmetrics.functional.image import lpips
from torchmetrics.image import FrechetInceptionDistance, KernelInceptionDistance

import modelyard
from modelyard.engine.device import hardware
from modelyard.errors import InputError
from modelyard.tasks.inpaint.metrics import extractors, scoring
from modelyard.tasks.inpaint.model.conditioning import normalise, quantise
from modelyard.tasks.inpaint.task import InpaintTask

NAMES = [f"{kind}_siglip" for kind in ("fd", "kid", "distance", "diversity", "ppl")]


class Cells(extractors.Extractor):
    num_features, images = 6, 0

    def forward(self, images):
        self.images += len(images)
        return functional.adaptive_avg_pool2d(images.double(), (2, 1)).flatten(1) + 0.2


@pytest.fixture
def task(tmp_path, monkeypatch):
    monkeypatch.setattr(extractors, "load", lambda *_: Cells())
    torch.manual_seed(0)
    task = InpaintTask(modelyard.load_config(tiny(fdh(tmp_path), metrics={"during": NAMES})))
    task.model = task.build(True).requires_grad_(False)
    stream = task.streams()["train"]
    task.batch = stream.collate([stream.load(n, 0) for n in range(10)]) | {"weight": torch.ones(10)}
    return task


@pytest.mark.filterwarnings("ignore:Metric `Kernel")
def test_the_metrics_equal_their_definitions_on_a_shared_extractor(task):
    batch, g, cells = task.batch, task.model.generator, Cells()
    batch["weight"][9] = 0
    score = task.evaluations()["val"].score
    scores = score({key: value[6:] for key, value in batch.items()})
    scores.merge(score({key: value[:6] for key, value in batch.items()}))

    batch = {key: value[:9] for key, value in batch.items()}
    inputs, real = task.model.inputs(batch), normalise(batch["image"])
    fakes = [normalise(quantise(g(inputs, z))) for z in batch["z"].unbind(1)]
    expected = {}
    peers = FrechetInceptionDistance(cells), KernelInceptionDistance(cells, 1, subset_size=9)
    for name, peer in zip(NAMES, peers, strict=False):
        peer.update(real, real=True)
        peer.update(fakes[0], real=False)
        expected[name] = float(torch.as_tensor(peer.compute()).flatten()[0])

    def apart(a, b):
        return 1 - functional.cosine_similarity(cells(a), cells(b))

    expected["distance_siglip"] = sum(apart(real, fake).mean().item() for fake in fakes) / 2
    expected["diversity_siglip"] = apart(*fakes).mean().item()
    errors = [(fake[n] - real[n])[:, ~inputs.mask[n, 0]] for fake in fakes for n in range(9)]
    expected["hole_error"] = sum(each.abs().mean().item() for each in errors) / 18
    values = scores.values()
    assert {name: values[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-6)

    start, end = (g.mapping(z) for z in batch["z"].unbind(1))
    near = [g.decode(inputs, g.encode(inputs), w) for w in (start, start + 1e-4 * (end - start))]
    lengths = apart(*near) / 1e-8
    assert values["ppl_siglip"] == pytest.approx(lengths.mean().item(), rel=0.03)
    assert values["ppl_siglip_std"] == pytest.approx(lengths.std(correction=0).item(), rel=0.03)


class Corner(extractors.Extractor):
    def forward(self, images):
        self.precision = torch.backends.cuda.matmul.fp32_precision
        self.deterministic = torch.backends.cudnn.deterministic
        return images[:, :, 2:6, 2:6].flatten(1)


class MpsLimits(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert getattr(result, "dtype", None) != torch.float64
        if function.__name__ == "adaptive_avg_pool2d":
            sides = zip(args[0].shape[2:], result.shape[2:], strict=True)
            assert all(max(pair) % min(pair) == 0 for pair in sides)
        return result


def test_every_metric_keeps_within_what_mps_can_do(task):
    task.scorer.networks["siglip"] = Corner()
    task.scorer.config = task.scorer.config.replace(ppl_size=(72, 40))
    with MpsLimits():
        values = task.evaluations()["val"].score(task.batch).values()
    assert values.keys() > set(NAMES)


@pytest.mark.parametrize("size", [(288, 160), (72, 40), (127, 129), (64, 256), (16, 8)])
def test_path_lengths_pool_as_torch_does(size):
    images = torch.rand(2, 3, *size)
    expected = functional.adaptive_avg_pool2d(images, 64)
    torch.testing.assert_close(scoring._pooled(images, 64), expected)


def test_path_lengths_are_never_in_tf32(task):
    corner = task.scorer.networks["siglip"] = Corner()
    cpu = hardware.Hardware(torch.device("cpu"), "fp32", workers=0, threads=1)
    with hardware.tuned(cpu, deterministic=False, tf32=True):
        task.scorer.score(task.model, ["ppl_siglip"], False, task.batch)
        assert (corner.precision, torch.backends.cuda.matmul.allow_tf32) == ("ieee", True)
        assert corner.deterministic


@pytest.mark.parametrize("count", [1, 2])
def test_every_metric_can_be_tried_on_a_tiny_batch(task, count):
    batch = task.batch | {"weight": (torch.arange(10) < count).float()}
    values = task.evaluations()["val"].score(batch).values()
    assert values.keys() >= set(NAMES if count > 1 else NAMES[2:])
    assert all(map(math.isfinite, values.values()))


def test_real_features_are_computed_once_for_the_same_pixels(task):
    cells, batch = task.scorer.networks["siglip"], task.batch

    def kid():
        return task.scorer.score(task.model, ["kid_siglip"], False, batch).values()

    assert kid() == kid()
    assert cells.images == 10 + 2 * 10
    batch["image"][0, 0, 0, 0] ^= 1
    kid()
    assert cells.images == 30 + 10 + 1


def test_lpips_equals_torchmetrics(monkeypatch):
    torch.manual_seed(0)
    features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
    for layer in features:
        if isinstance(layer, nn.Conv2d):
            layer.weight.data *= 2.5
    monkeypatch.setattr(lpips, "_get_tv_model_features", lambda *_: features)
    ours, (a, b) = extractors.Lpips(features), torch.rand(2, 2, 3, 32, 16) * 2 - 1
    with torch.no_grad():
        expected = lpips._LPIPS(net="vgg")(a, b).flatten()
        torch.testing.assert_close(ours.distance(ours(a), ours(b)), expected, rtol=1e-4, atol=0)


def test_clip_and_siglip_come_from_folders_and_final_metrics_are_scored_last(here):
    import transformers

    tower = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    tower |= {"num_hidden_layers": 1, "image_size": 16, "patch_size": 8}
    clip = transformers.CLIPVisionConfig(**tower, projection_dim=4)
    transformers.CLIPVisionModelWithProjection(clip).save_pretrained("clip")
    transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**tower)).save_pretrained("sig")
    metrics = {"during": ["kid_siglip"], "final": ["fid_clip", "ppl_siglip"], "final_limit": 3}
    metrics["networks"] = {"clip": "./clip", "siglip": "./sig"}
    scores = modelyard.train(tiny(fdh(here / "fdh"), metrics=metrics), "run", ["train.steps=1"])
    assert list(scores["val"]) == ["count", "kid_siglip", "hole_error"]
    assert (scores["val"]["count"], scores["final"]["count"]) == (5, 3)
    assert min(scores["final"]["fid_clip"], scores["final"]["ppl_siglip"]) > 0


def test_a_network_that_cannot_be_had_names_the_stand_ins_before_training(here):
    metrics = {"during": [], "final": ["fid", "lpips_diversity"]}
    metrics["networks"] = {"inception": "absent.pth", "vgg": "./absent"}
    with pytest.raises(InputError, match=r"stand-ins are \[fd_dinov2, diversity_dinov2\]") as error:
        modelyard.train(tiny(fdh(here / "fdh"), metrics=metrics), "run")
    assert "task.metrics.networks.inception" in str(error.value)
