"""Several ranks give what one does."""

import json
import signal
from pathlib import Path

import pytest
import torch
from children import STEP, before, print_encoded_samples, run, send
from runs_helpers import FP32, TINY, assert_close, assert_identical, photos, toy, weights
from safetensors.torch import load_file

import modelyard
from modelyard.data.dataset.pack import pack

pytestmark = pytest.mark.usefixtures("here")
SGD = {"type": "sgd", "lr": 0.02, "clip_norm": 1}


def train(config, *overrides, ranks, out="run", **options):
    return run("train", config, *overrides, "--out", out, ranks=ranks, **options)


@pytest.mark.parametrize(
    ("ranks", "parallel"),
    [
        (2, "ddp"),
        (3, "{reduce_every: micro_batch, recompute: true}"),
        (2, "{type: fsdp, meta_init: true, cpu_offload: true, recompute: true}"),
        (3, "{type: fsdp, units: ['*.linear', '0'], reduce_every: micro_batch}"),
        (4, "{type: hybrid, shard_size: 2, meta_init: true}"),
    ],
)
def test_gradients_and_scores_equal_one_process(ranks, parallel):
    # Five samples in micro-batches of one: some ranks must pad, and one sample has no label.
    config = toy(train={"batch_size": 5, "micro_batch_size": 1, "ema": 0.5}, optimizer=SGD)
    modelyard.train(config, "one", ["train.micro_batch_size=null"])
    train(config, f"runtime.parallel={parallel}", ranks=ranks).ok()
    assert_close("run", "one")


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    ("kind", "task"),
    [("gan", {}), ("two", {"turns": "ab"}), ("two", {"turns": "a,a,b", "frozen_steps": [0, 3]})],
)
def test_other_tasks_equal_one_process(kind, task, parallel):
    config = toy(kind, task=task, train={"batch_size": 6, "micro_batch_size": 2}, optimizer=SGD)
    modelyard.train(config, "one")
    train(config, f"runtime.parallel={parallel}", ranks=2).ok()
    assert_close("run", "one")


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_synchronised_batchnorm_equals_one_process(parallel):
    config = toy(task={"batchnorm": True}, train={"batch_size": 5}, optimizer=SGD)
    modelyard.train(config, "one")
    train(config, f"runtime.parallel={{type: {parallel}, sync_batchnorm: true}}", ranks=2).ok()
    assert_close("run", "one")


@pytest.mark.parametrize(
    "parallel", ["{reduce_dtype: bf16}", "{type: fsdp, param_dtype: bf16, reduce_dtype: bf16}"]
)
def test_lower_dtypes_are_used_and_stay_close(parallel):
    config = toy(task={"batchnorm": True}, optimizer=SGD, runtime={"precision": "auto"})
    train(config, "runtime.precision=fp32", ranks=2, out="exact").ok()
    train(config, f"runtime.parallel={parallel}", ranks=2).ok()
    torch.testing.assert_close(weights("run"), weights("exact"), atol=0.01, rtol=0.01)
    assert not torch.equal(weights("run")["0.weight"], weights("exact")["0.weight"])


@pytest.mark.parametrize(("ranks", "parallel"), [(3, "ddp"), (2, "fsdp")])
def test_a_signal_to_one_rank_saves_all_and_the_resume_is_exact(ranks, parallel):
    config = toy(
        task={"size": 64, "dropout": 0.2, "batchnorm": True},
        train={"steps": 24, "batch_size": 4, "ema": 0.9},
        runtime={"parallel": parallel},
    )
    train(config, ranks=ranks, out="unbroken").ok()
    ended = train(config, ranks=ranks, hooks=[before(STEP, 19, send(signal.SIGTERM), rank=1)])
    assert ended.status == 128 + signal.SIGTERM
    assert ended.err.count("Step 19 is saved") == 1
    train(config, "runtime.workers=1", ranks=ranks).ok()
    assert_identical("run", "unbroken")


@pytest.mark.parametrize("rule", ["adamw", "lamb"])
def test_a_checkpoint_moves_between_rank_counts_and_layouts(rule):
    config = toy(train={"steps": 8, "batch_size": 6, "ema": 0.9}, optimizer=rule)
    modelyard.train(config, "one")
    stop = [before(STEP, 2, send(signal.SIGTERM), rank=0)]
    for ranks, parallel in [(2, "fsdp"), (3, "fsdp"), (2, "ddp")]:
        ended = train(config, f"runtime.parallel={parallel}", ranks=ranks, hooks=stop)
        assert ended.status == 128 + signal.SIGTERM, ended.err
    assert "hardware.processes: 3 -> 2" in ended.err
    modelyard.train(config, "run")
    assert_close("run", "one")


def test_fsdp_ranks_each_save_their_own_part():
    train(toy(), "runtime.parallel=fsdp", ranks=2).ok()
    parts = [load_file(path) for path in sorted(Path("run/checkpoints/step-6").glob("rank-*"))]
    for name in ("model.0.weight", "optimizer.main.0.weight.exp_avg"):
        assert [part[name].shape for part in parts] == [(4, 4), (3, 4)]
    assert torch.equal(torch.cat([p["model.0.weight"] for p in parts]), weights("run")["0.weight"])


def test_all_ranks_fall_back_to_the_same_checkpoint():
    config = toy(runtime={"parallel": "fsdp"})
    train(config, ranks=2, out="unbroken").ok()
    train(config, ranks=2).ok()
    Path("run/model.safetensors").unlink()
    Path("run/checkpoints/step-6/rank-00001.safetensors").unlink()
    assert "rank-00001.safetensors is missing" in train(config, ranks=2).ok().err
    assert_identical("run", "unbroken")


def test_recovery_on_two_ranks_equals_one():
    config = toy(task={"poison": {"3": "nan"}}, train={"recovery": 1}, optimizer=SGD)
    modelyard.train(config, "one")
    train(config, "runtime.parallel=fsdp", ranks=2).ok()
    torch.testing.assert_close(weights("run"), weights("one"))


@pytest.mark.parametrize("count", [21, 1])
def test_each_validation_image_counts_once_on_any_number_of_ranks(count, here):
    photos(here / "data/train", 12)
    photos(here / "data/val", count, seed=1)
    scores = modelyard.train("data", "run", [*TINY, "train={steps: 3, batch_size: 4}"])["val"]
    assert scores["count"] == count
    for ranks, parallel in [(2, "ddp"), (4, "ddp"), (4, "fsdp")]:
        ended = run("eval", "run", f"runtime.parallel={parallel}", "--json", ranks=ranks).ok()
        theirs = json.loads(ended.out)["val"]
        assert theirs == scores | {
            k: pytest.approx(scores[k], rel=1e-4) for k in ("loss", "calibration_error")
        }


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_ranks_share_the_frozen_pass(parallel, here):
    photos(here / "data", 21)
    options = [*TINY, "task.tune=head", "task.data.val_fraction=0", "train.micro_batch_size=4"]
    command = ["train", "data", *options, f"runtime.parallel={parallel}", "--out", "run"]
    ended = run(*command, ranks=2, hooks=[print_encoded_samples]).ok()
    seen = [json.loads(line) for line in ended.out.splitlines()]
    assert sorted(index for batch in seen for index in batch) == list(range(21))
    assert len(seen) == 6  # three batches on each rank
    modelyard.train("data", "one", options)
    torch.testing.assert_close(weights("run"), weights("one"), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("shard_size", [9_000, 10**6])
def test_uneven_shards_keep_the_ranks_in_step(shard_size, here):
    pack(str(photos(here / "data", 11)), here / "shards", shard_size=shard_size)
    options = [*TINY, "train={epochs: 2, batch_size: 4}", "task.data.val_fraction=0", FP32]
    options += ["optimizer={type: sgd, lr: 0.001}", "runtime.parallel.sync_batchnorm=true"]
    modelyard.train("shards", "one", options)
    train("shards", *options, "runtime.workers=4", ranks=2).ok()
    assert_close("run", "one", tolerance=1e-3)
