"""`task.teacher`: the loss, what each model sees, and what is refused."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from children import run
from PIL import Image
from runs_helpers import (
    FP32,
    TINY,
    assert_close,
    crashing,
    lines,
    photos,
    pretrained,
    series,
    weights,
)
from scipy.spatial.distance import cdist
from scipy.special import softmax
from scipy.stats import entropy
from timm.task import DistillationTeacher, LogitDistillationTask
from torch.nn.functional import cross_entropy, interpolate

import modelyard
from modelyard import InputError, api
from modelyard.data.dataset.pack import pack
from modelyard.data.loader import load, seed_host
from modelyard.data.sampler import Request, Slot
from modelyard.runs.table import read_csv
from modelyard.runs.weights import Weights, read_card, read_weights
from modelyard.tasks.image.classify import student
from modelyard.tasks.image.classify.distillation import similarity_loss, soft_loss
from modelyard.tasks.image.classify.task import ClassifyTask
from modelyard.vision.augment import TrainTransform, mix
from modelyard.vision.config import AugmentConfig
from modelyard.vision.transforms import EvalTransform

STUDENT = [*TINY, FP32, "train={steps: 3, batch_size: 8, log_every: 1}", "task.teacher=teacher"]
MORE = "task.teacher.unlabelled=more"
MIXED = "task.augment={mixup: 1, cutmix: 1}"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A teacher with a kernel head, whose size and normalisation are not the student's."""
    root = tmp_path_factory.mktemp("distillation")
    photos(root / "data/train", 51)
    photos(root / "data/val", 6, seed=1)
    photos(root / "more", 10, ["any"], seed=2)
    model = "{name: test_vit, pretrained: false, mean: [0.2, 0.3, 0.4], std: [0.5, 0.4, 0.3]}"
    options = [f"task.model={model}", "task.image_size=48", "task.tune=head", "task.head=kernel"]
    modelyard.train(root / "data", root / "teacher", [*options, FP32, "runtime.threads=1"])
    return root


@pytest.fixture(autouse=True)
def _copied(made, here):
    shutil.copytree(made, here, dirs_exist_ok=True)


def train(*overrides, out="run", data="data"):
    return modelyard.train(data, out, [*STUDENT, *overrides])


def opened(*overrides):
    """The student's task, and a batch of each of its streams."""
    task = ClassifyTask(modelyard.load_config("data", [*STUDENT, *overrides]))
    task.model = task.build(load=False).eval()
    request = Request([Slot(index, index) for index in (0, 9, 3, 7, 1, 8, 2, 5)])
    return task, {name: next(load(each, [request])).batch for name, each in task.streams().items()}


def losses(task, batches):
    found = {}
    for term in task.plan(0)[0].terms:
        found |= {name: a / b for name, (a, b) in term.loss(batches[term.stream]).items()}
    return found


def taught(batch):
    teacher = modelyard.load("teacher").module
    pixels = teacher.normalise(batch["teacher_image"])
    return teacher(mix(pixels, batch)[0] if "box" in batch else pixels)


def rewrite_teacher(change):
    trained = read_weights(Path("teacher"))
    change(trained.card, trained.tensors)
    trained.write(Path("teacher/model.safetensors"))


def test_the_loss_equals_that_of_timm():
    keys = "task.image_size=48", "task.teacher={temperature: 3, weight: 0.7, similarity: 0}"
    task, batches = opened(*keys)
    teacher, ours, batch = modelyard.load("teacher").module, task.model, batches["train"]
    for model, card in ((teacher, read_card(Path("teacher"))), (ours, task.card())):
        model.pretrained_cfg, model.num_classes = card["input"], 3
    theirs = LogitDistillationTask(
        ours, DistillationTeacher(teacher), task_loss_weight=0.3, temperature=3, verbose=False
    )
    expected = theirs(ours.normalise(batch["image"]), batch["label"])["loss"]
    torch.testing.assert_close(losses(task, batches)["loss"], expected, atol=1e-3, rtol=1e-3)


def test_the_similarity_loss_equals_scipys_and_is_added_to_the_rest():
    def neighbours(group):
        centred = (group - group.mean(0)).detach().numpy()
        others = cdist(centred, centred, "cosine")[~np.eye(4, dtype=bool)].reshape(4, 3)
        return softmax(-others / 0.2, 1)

    task, batches = opened("task.teacher={similarity: 3, group_size: 4}")
    teacher, batch = modelyard.load("teacher").module, batches["train"]
    ours = task.model.backbone(task.model.normalise(batch["image"]))
    theirs = teacher.backbone(teacher.normalise(batch["teacher_image"]))
    pairs = zip(theirs.split(4), ours.split(4), strict=True)
    expected = np.concatenate([entropy(*map(neighbours, pair), axis=1) for pair in pairs])
    np.testing.assert_allclose(similarity_loss(ours, theirs, 4).detach(), expected, atol=1e-4)

    without, _ = opened("task.teacher.similarity=0")
    without.model = task.model
    added = losses(task, batches)["loss"] - losses(without, batches)["loss"]
    assert added.item() == pytest.approx(3 * expected.mean(), rel=1e-2)


@pytest.mark.parametrize(
    ("key", "size"),
    [
        ("train.batch_size=32", 16),
        ("train.batch_size=30", 10),
        ("train.batch_sizes.unlabelled=12", 4),
        ("train.micro_batch_size=6", 4),
        ("train.micro_batch_size=2", None),
        ("task.tune=head", None),
    ],
)
def test_groups_fit_the_batches(key, size):
    config = student.resolve_defaults(modelyard.load_config("data", [*STUDENT, MORE, key]), 50, 10)
    assert (config.task.teacher.group_size, bool(config.task.teacher.similarity)) == (
        size,
        bool(size),
    )


def test_class_weights_weigh_images_by_their_label_or_else_by_the_teachers():
    keys = "task.class_weights={blue: 4}", "task.teacher={temperature: 2, weight: 0.5}", MORE
    task, batches = opened(*keys, "task.teacher.similarity=0")
    shares, found = torch.tensor([2, 0.5, 0.5]), losses(task, batches)

    def parts(batch):
        logits = task.model(task.model.normalise(batch["image"]))
        return logits, soft_loss(logits, taught(batch), 2)

    (logits, soft), labels = parts(batches["train"]), batches["train"]["label"]
    each = (cross_entropy(logits, labels, reduction="none") + soft) / 2 * shares[labels]
    torch.testing.assert_close(found["loss"], each.mean(), atol=1e-3, rtol=1e-3)
    each = parts(batches["unlabelled"])[1] * (taught(batches["unlabelled"]).softmax(1) @ shares)
    torch.testing.assert_close(found["unlabelled_loss"], each.mean() / 2, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("size", [16, 64])
@pytest.mark.parametrize(
    "changes", [{"vflip": 0.5, "rotate90": True}, {"randaugment": 9}, {"color": 1, "blur": 0.5}]
)
def test_both_models_see_the_same_view(size, changes):
    rows, columns = np.mgrid[:80, :100]
    pixels = np.stack([rows * 3, columns * 2, rows + columns], 2).astype(np.uint8)
    transform = TrainTransform(
        EvalTransform(32, 1.0), AugmentConfig(**changes), teacher=EvalTransform(size, 1.0)
    )
    for seed in range(8):
        seed_host(seed)
        sample = transform(pixels, 0)[1]
        assert [len(sample[key]) for key in ("image", "teacher_image")] == [32, size]
        ours, theirs = (
            interpolate(each.permute(2, 0, 1)[None].float(), 8, mode="area")
            for each in sample.values()
        )
        assert (ours - theirs).abs().mean() < 2


def test_both_models_see_the_same_mix():
    task, batches = opened(MIXED, MORE)
    seen = []
    for model in (task.model, task._distillation._teacher._model):
        model.backbone.register_forward_pre_hook(
            lambda _, inputs, model=model: seen.append((inputs[0] - model.shift) / model.scale)
        )
    for batch in batches.values():
        for key in ("image", "teacher_image"):
            batch[key][::2], batch[key][1::2] = 0, 200
        assert batch["box"].any()
    losses(task, batches)
    assert sorted(each.shape[-1] for each in seen) == [32, 32, 48, 48]
    for pair in (seen[:2], seen[2:]):
        ours, theirs = (interpolate(each, 2, mode="area") for each in pair)
        torch.testing.assert_close(ours, theirs, atol=12, rtol=0)


def test_classes_are_matched_by_name():
    def reverse(card, tensors):
        card["classes"].reverse()
        for name in ("rich.head.weight", "rich.head.bias"):
            tensors[name] = tensors[name].flip(0)

    train(out="straight")
    rewrite_teacher(reverse)
    train()
    assert_close("run", "straight", 1e-3)
    Path("data/train/red").rename("data/train/rose")
    shutil.rmtree("data/val")
    with pytest.raises(InputError, match=r"only in the teacher: red\s+only in task.data: rose"):
        train(out="other")


def test_the_student_learns_from_the_teacher_and_then_does_without_it(caplog):
    # The teacher calls red blue, and blue red.
    rewrite_teacher(lambda card, _: card["classes"].reverse())
    scores = train("task.teacher.weight=1", "train.steps=20", "optimizer.lr=0.01", MORE)
    assert "Distilling from teacher (test_vit)" in caplog.text
    assert {*weights("run")} - {*opened()[0].model.state_dict()} == {"unknown.head.features"}
    shutil.rmtree("teacher")
    shutil.rmtree("more")
    assert modelyard.evaluate("run") == scores
    modelyard.export("run", "export")
    assert {each["label"] for each in modelyard.load("export").predict("data/val/red")} == {"blue"}
    assert "| Distilled from | teacher (test_vit), at" in Path("export/README.md").read_text()


def test_a_pretrained_student_needs_no_other_key(here):
    keys = [f"task.model={pretrained(here / 'base')}", "task.teacher=teacher", MORE]
    config = api.check(modelyard.load_config("data", keys))
    assert (config.task.tune, config.task.decode_size) == ("full", 55)
    assert (config.train.epochs, config.optimizer.lr) == (10, 1e-3)
    assert student.resolve_defaults(modelyard.load_config("data", keys), 50, 990).train.epochs == 20


def test_resuming_is_exact_with_a_moved_teacher_and_refuses_a_changed_one(auto):
    keys = [MORE, MIXED, "runtime.precision=auto", "train.ema=0.9", "checkpoint.every=1"]
    train(*keys, out="unbroken")
    with crashing(3):
        train(*keys)
    modelyard.export("teacher", "export")
    rewrite_teacher(lambda _, tensors: tensors["rich.head.bias"].add_(1))
    with pytest.raises(InputError, match=r"teacher\.digest"):
        train(*keys)
    train(*keys, "task.teacher.run=export")
    assert lines("run") == lines("unbroken")
    torch.testing.assert_close(weights("run"), weights("unbroken"), atol=0, rtol=0)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_micro_batches_on_two_ranks_equal_one_batch(parallel):
    keys = [MORE, MIXED, "task.freeze_batchnorm=true", "optimizer={type: sgd, lr: 0.01}"]
    keys += ["task.teacher.group_size=4", "train.batch_size=12"]  # One rank gets padding too.
    train(*keys, out="whole")
    keys += ["train.micro_batch_size=4", f"runtime.parallel.type={parallel}"]
    run("train", "data", *STUDENT, *keys, "--out", "run", ranks=2).ok()
    assert_close("run", "whole", 1e-3)


def unlabelled(run):
    return [row["name"] for row in read_csv(Path(run, "data.csv")) if row["split"] == "unlabelled"]


def test_held_out_and_unreadable_images_are_kept_out_of_the_unlabelled_ones(caplog):
    shutil.copytree("data/val", "more/val")
    shutil.copytree(photos(Path("further"), 3, seed=5), "more/further")
    Path("more/broken.jpg").write_bytes(b"\xff\xd8")
    train(MORE, "evaluation.sets.further=further")
    assert unlabelled("run") == [f"any/{number:03}.jpg" for number in range(10)]
    assert "Left out 9 unlabelled images" in caplog.text
    assert "Skipped 1 of 20 unlabelled images" in caplog.text
    assert len(series("run", "train/unlabelled_loss")) == 3
    with pytest.raises(InputError, match=r"every image in .* is held out"):
        train("task.teacher.unlabelled=data/val", out="other")


def test_held_out_groups_are_kept_out_of_the_unlabelled_images():
    train(MORE, r"task.data.group_pattern=(\d)\.jpg", data="data/train")
    rows = list(read_csv(Path("run/data.csv")))
    held = {int(row["group"]) for row in rows if row["split"] == "val"}
    assert held
    assert unlabelled("run") == [f"any/{n:03}.jpg" for n in range(10) if n not in held]


def test_shards_may_be_the_unlabelled_images_and_the_held_out_ones(caplog):
    pack("data", Path("shards"))
    shutil.copytree("data/val/red", "more/red")
    pack("more", Path("packed"))
    train("task.teacher.unlabelled=packed", data="shards")
    assert len(unlabelled("run")) == 10
    assert "Left out 2 unlabelled images" in caplog.text


def test_a_teacher_that_trained_on_held_out_images_is_warned_of(caplog):
    api.check(modelyard.load_config("data", STUDENT))
    assert "The teacher trained on" not in caplog.text
    api.check(modelyard.load_config("data", [*STUDENT, "task.data.val=data/train"]))
    assert "The teacher trained on 51 of the 51 held-out images" in caplog.text


def test_the_student_takes_the_teachers_window():
    rewrite_teacher(lambda card, _: card["input"].update(window=[1000, 1255]))
    Image.fromarray(np.full((40, 40), 1100, np.uint16)).save("more/0.png")
    task, batches = opened(MORE)
    assert task.card()["input"]["window"] == [1000, 1255]
    for key in ("image", "teacher_image"):
        assert batches["unlabelled"][key][0].unique().tolist() == [100]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["train.steps=0"], r"would do nothing(?s:.*)task\.teacher"),
        (["train.steps=null", "task.tune=head"], r"would do nothing(?s:.*)task\.teacher"),
        (["task.head=ridge"], "takes gradient steps"),
        (["task.teacher.weight=0"], "greater than 0"),
        (["task.teacher.similarity=1", "task.tune=head"], "since only the head is trained"),
        (["task.teacher.group_size=8", "train.micro_batch_size=4"], "micro_batch_size at least 8"),
        (["privacy=8"], r"task\.teacher may have learnt"),
        (["train.steps=null", "train.time=1m", "task.model.pretrained=true"], "never uses"),
        (["task.window=[0, 4095]"], "must be the teacher's, which is null"),
        (["task.teacher=nowhere"], r"task\.teacher: .*nowhere"),
        (["task.teacher=model.onnx"], "another library's format"),
        (["task.teacher=other.safetensors"], "is of the task vlm"),
        (["task.teacher.unlabelled=nowhere"], r"task\.teacher\.unlabelled takes"),
    ],
)
def test_refusals(keys, message):
    Weights({"task": "vlm"}, {}).write(Path("other.safetensors"))
    with pytest.raises(InputError, match=message):
        train(*keys)
