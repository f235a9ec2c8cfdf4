"""Whole runs of operators on tiny random models."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from children import Command
from operator_helpers import WIDTH, cli, config, kandinsky, layout, noise, peer_prior, plain, save
from runs_helpers import assert_close, assert_identical, series, weights

import modelyard
from modelyard.errors import InputError
from modelyard.tasks.operator.model import diffusion
from modelyard.tasks.operator.model.encoder import FrozenEncoder
from modelyard.tasks.operator.model.prior import STATISTICS
from modelyard.tasks.operator.task import OperatorTask

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture
def encoded(monkeypatch):
    """The pixels of each image that goes through the encoder."""
    seen, embed = [], FrozenEncoder._embed

    def counting(self, inputs, device):
        seen.extend(each.numpy().tobytes() for each in inputs["pixel_values"])
        return embed(self, inputs, device)

    monkeypatch.setattr(FrozenEncoder, "_embed", counting)
    return seen


@pytest.mark.parametrize("mode", ["texture", "scene", "union", "instruct", "clothes"])
def test_micro_batches_equal_the_whole_batch_and_views_are_encoded_once(mode, encoded):
    path = config(mode, new=mode in ("scene", "clothes"))
    scores = modelyard.train(path, "whole")
    count = len(encoded)
    modelyard.train(path, "parts", ["train.micro_batch_size=1"])
    assert_close("whole", "parts", 2e-5)
    assert len(encoded) == len(set(encoded)) == count
    assert {"recall", "cosine", "recall_a", "cosine_a"} < scores["val"].keys()
    assert (
        ("text_cosine" in scores["val"]) == (mode == "instruct") != ("recall_mean" in scores["val"])
    )
    assert "nearest target" in Path("whole/report.html").read_text()


def test_a_limited_evaluation_keeps_its_sheets():
    path = config(data=layout("table", "data", 20))
    assert modelyard.train(path, "run", ["evaluation.limit=3"])["val"]["count"] == 3
    assert "nearest target" in Path("run/report.html").read_text()


def test_without_views_every_patch_is_new(encoded):
    modelyard.train(config("texture", views=None), "run", ["train.steps=12"])
    assert len(encoded) > 12 + 12 * 2  # more than the images and two views of each


def test_the_loss_is_pops_own():
    task = OperatorTask(modelyard.load_config(config("instruct", condition_dropout=0.5)))
    task.model, stream, peer = task.build(load=True), task.streams()["train"], peer_prior()
    batch = stream.collate([stream.load(n % 5, 0) for n in range(8)]) | {"weight": torch.ones(8)}
    losses, expected, cpu = task._loss(batch), [], torch.device("cpu")
    for n in range(8):  # one at a time, which is all that pOps can do
        target = (
            task.encoder.images([batch["pixels"][n][1]], cpu) - peer.clip_mean
        ) / peer.clip_std
        used = (
            torch.cat([target, task.encoder.text(batch["text"][n], cpu)[0]]) * batch["kept"][n, 0]
        )
        states = torch.cat([used, torch.zeros(77 - len(used), WIDTH)])[None]
        noisy = diffusion.noised(target, batch["noise"][n], time := batch["timestep"][n : n + 1])
        (guess,) = peer(noisy, time, 0 * noisy, states, torch.arange(77)[None] < len(used), False)
        goal = task.encoder.text(batch["goal"][n], cpu)[1]
        cosine = torch.cosine_similarity(peer.post_process_latents(guess), goal[None])[0]
        expected.append(torch.stack([(guess - target).square().mean(), 1 - cosine]))
    found = torch.stack([losses["loss"][0], losses["text_loss"][0]])
    torch.testing.assert_close(found, sum(expected))
    assert task.plan(0)[0].terms[0].weight["text_loss"] == 10


@pytest.mark.parametrize(
    "task", [{"new": True, "condition_noise": 0.1}, {"tune": "lora:2", "views": None}]
)
def test_resume_is_exact_even_without_the_cache(task, monkeypatch, tmp_path):
    path, more = config("union", **task), ["train.ema=0.9", "checkpoint.every=2"]
    modelyard.train(path, "whole", more)
    plan = OperatorTask.plan
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            OperatorTask, "plan", lambda self, step: plan(self, step) if step < 3 else 1 / 0
        )
        modelyard.train(path, "broken", more)
    monkeypatch.setenv("MODELYARD_CACHE", str(tmp_path / "empty"))
    modelyard.train(path, "broken", more)
    assert_identical("whole", "broken")


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_equal_one(parallel):
    path = config("table", new=True)
    modelyard.train(path, "one", ["train.batch_size=3"])
    more = ["train.batch_size=3", f"runtime.parallel={parallel}"]
    Command("train", path, "--out=two", *more, ranks=2).wait().ok()
    assert_close("one", "two", 2e-5)


def test_a_new_prior_learns_an_operator_and_keeps_its_statistics():
    rows = []
    for n in range(70):
        first, second = noise(n), noise(1000 + n)
        for name, image in {"a": first, "b": second, "t": second}.items():
            save(image, f"data/{name}{n}.png")
        rows.append(f"a{n}.png,b{n}.png,t{n}.png")
    Path("data/train.csv").write_text("\n".join(["a,b,target", *rows[:60]]))
    Path("data/val.csv").write_text("\n".join(["a,b,target", *rows[60:]]))
    path = config(new=True, previews=0)
    more = [
        "task.model.shortcut=false",
        "train.steps=120",
        "train.batch_size=16",
        "optimizer.lr=0.01",
    ]
    scores = modelyard.train(path, "run", more)["val"]
    assert scores["recall"] >= 0.6 > scores["recall_a"] and scores["recall_b"] == 1
    assert series("run", "train/loss")[120] < 0.6 * series("run", "train/loss")[2]
    assert modelyard.evaluate("run") == {"val": scores}
    task = OperatorTask(modelyard.load_config(path))
    pixels = [np.asarray(noise(1000 + n)) for n in range(60)]
    targets = task.encoder.images(pixels, torch.device("cpu"))
    torch.testing.assert_close(weights("run")["clip_mean"][0], targets.mean(0))
    torch.testing.assert_close(weights("run")["clip_std"][0], targets.std(0, correction=0))


@pytest.mark.parametrize("tune", ["full", "first:1", "lora:2"])
def test_tuned_priors_save_their_part_and_export_whole(tune):
    modelyard.train(config(tune=tune), "run")
    modelyard.export("run", "out", "pops")
    saved, peer = weights("run"), peer_prior()
    base = {name: each.clone() for name, each in peer.state_dict().items()}
    learned = torch.load("out/learned_prior.pth", weights_only=True)
    report = peer.load_state_dict(learned, strict=False)
    assert (sorted(report.missing_keys), report.unexpected_keys) == (sorted(STATISTICS), [])
    changed = {name for name in learned if not torch.equal(learned[name], base[name])}
    assert ("norm_out.weight" in saved) == ("norm_out.weight" in changed) == (tune == "full")
    assert ("proj_in.weight" in changed) == (tune != "lora:2")
    assert ("transformer_blocks.1.attn1.to_v.weight" in changed) == (tune != "first:1")
    ours, theirs = (
        modelyard.compose("op(data/a0.png, data/b0.png)", {"op": each})[0]
        for each in ("run", "out")
    )
    assert ours["embedding"] == pytest.approx(theirs["embedding"], abs=1e-4)

    # Both ways of starting from it give the same prior, under new adapters.
    start = ["train.steps=0", "task.tune=lora:1"]
    modelyard.train(config(), "a", [*start, "init_from=run"])
    modelyard.train(config(), "b", [*start, "task.model.weights=out/learned_prior.pth"])
    for run in "ab":
        torch.testing.assert_close({name: weights(run)[name] for name in learned}, learned)


def test_a_new_prior_exports_its_base_unless_it_has_a_shortcut():
    from diffusers import PriorTransformer

    modelyard.train(config(new=True), "with", ["train.steps=0"])
    with pytest.raises(InputError, match="no linear shortcut"):
        modelyard.export("with", "out", "pops")
    modelyard.train(config(new=True), "run", ["task.model.shortcut=false"])
    modelyard.export("run", "out", "pops")
    torch.testing.assert_close(
        dict(PriorTransformer.from_pretrained("out/prior").state_dict()), weights("run")
    )


def test_eval_and_resume_notice_other_data(capsys):
    grounds = f"task.data.backgrounds={plain('grounds', 2)}"
    scores = modelyard.train(path := config("scene"), "run", [grounds])
    assert modelyard.evaluate("run")["val"] == pytest.approx(scores["val"], abs=1e-5)
    assert cli("eval", "run", f"task.data.val={layout('scene', 'other', 3)}", "--json") == 0
    assert json.loads(capsys.readouterr().out)["val"]["count"] == 3
    for number in range(3):
        save(noise(900 + number), f"other/{number}.jpg")
    with pytest.raises(InputError, match="not the data that the run split"):
        modelyard.evaluate("run", ["task.data.train=other"])
    shutil.copy("data/0.jpg", "data/1.jpg")
    with pytest.raises(InputError, match=r"(?s)other data.*1\.jpg"):
        modelyard.train(path, "run", [grounds])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "task.model.weights=deep.pth",
            r"(?s)does not fit a prior of 2 layers.*blocks\.2.*not part",
        ),
        ("task.model.weights=wide.pth", r"proj_in.bias: \[3\] there, \[16\] here"),
        ("task.model.weights=data/train.csv", "damaged, or not tensors"),
        ("task.tune=first:3", "has 2 layers"),
        ("task.model=./nowhere", "no folder"),
        ("task.model.layers=3", "belongs to a new prior"),
        ("task.data.backgrounds=data", "belongs to the mode scene"),
        ("task.data=data/long.csv", "over 76 tokens"),
    ],
)
def test_bad_settings_stop_the_run_before_it_starts(override, message):
    path = config()
    torch.save(peer_prior(layers=3).state_dict(), "deep.pth")
    torch.save(peer_prior().state_dict() | {"proj_in.bias": torch.ones(3)}, "wide.pth")
    Path("data/long.csv").write_text(f"a,text,target\na0.png,{'x' * 75},t00.png")
    with pytest.raises(InputError, match=message):
        modelyard.train(path, "run", [override])
    assert not Path("run/run.json").exists()


def test_a_new_run_keeps_the_statistics_and_solves_its_own_shortcut():
    modelyard.train(config(new=True), "run", ["train.steps=0"])
    modelyard.train(config("union", "more", new=True), "next", ["train.steps=0", "init_from=run"])
    assert torch.equal(weights("run")["clip_std"], weights("next")["clip_std"])
    assert not torch.equal(weights("run")["shortcut.matrix"], weights("next")["shortcut.matrix"])


def test_an_operator_of_another_encoder_is_no_starting_point():
    modelyard.train(config(), "run", ["train.steps=0"])
    with pytest.raises(InputError, match="another encoder"):
        modelyard.train(config(), "next", ["init_from=run", f"task.model={kandinsky(1)}"])


def test_scores_explain_themselves_beside_their_baselines(capsys):
    scores = modelyard.train(config(new=True), "run", ["train.steps=0"])["val"]
    said = capsys.readouterr().err
    # Before any step, the operator is its shortcut.
    assert scores["target_cosine"] == scores["target_cosine_of_linear_shortcut"] == scores["cosine"]
    assert scores["target_cosine_of_texture_alone"] == scores["cosine_b"] != scores["cosine_a"]
    assert "; linear shortcut " in said and "; object alone " in said and "recall" not in said
    assert "No decoder is known for" in said
    modelyard.load("run")
    assert "--gallery DIR shows the nearest" in capsys.readouterr().err


def test_training_sheets_come_at_their_own_interval():
    modelyard.train(config(), "run", ["task.previews.every=2", "evaluation.every=3"])
    captions = {
        path.stem: [item["caption"][0] for item in json.loads(path.read_text())["items"]]
        for path in Path("run/previews").iterdir()
    }
    own = {step: ["training example" in each for each in found] for step, found in captions.items()}
    assert own == {"step-2": [True], "step-3": [False], "step-4": [False, True]}
