"""Other kinds of task on the one loop, against plain PyTorch loops."""

import random
import shutil
from functools import partial
from pathlib import Path

import every_task
import pytest
import torch
import toys
from runs_helpers import assert_close, series, toy, weights

import modelyard
from modelyard.data.loader import load, seed_host
from modelyard.data.sampler import Sampler, derive_seed

pytestmark = pytest.mark.usefixtures("here")
SGD = {"type": "sgd", "lr": 0.05, "momentum": 0.9, "weight_decay": 0}
CONSTANT = {"type": "constant", "warmup": 0}


def started(kind, config):
    task = kind(modelyard.load_config(config))
    seed_host(derive_seed(0, "build"))
    task.model = task.build(load=True)
    return task


def batches(task, name, size):
    stream = task.streams()[name]
    order = Sampler(derive_seed(0, "stream", name), len(stream), size)
    return (each.batch for each in load(stream, [order.requests(n)[0] for n in range(50)]))


def mean(losses):
    ((total, count),) = losses.values()
    return total / count


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@pytest.mark.parametrize("micro", [None, 2, 5])
def test_gan_equals_a_plain_two_optimiser_loop(micro):
    config = toy(
        "gan",
        train={"steps": 9, "batch_size": 8, "micro_batch_size": micro},
        optimizer=SGD,
        optimizers={"g": SGD | {"lr": 0.02}},
        schedule=CONSTANT,
    )
    modelyard.train(config, "run")

    task = started(toys.Gan, config)
    d = torch.optim.SGD(task.model.d.parameters(), 0.05, 0.9)
    g = torch.optim.SGD(task.model.g.parameters(), 0.02, 0.9)
    for step, batch in zip(range(9), batches(task, "points", 8), strict=False):
        descend(d, mean(task.critic(batch)) + (4 * mean(task.r1(batch)) if step % 4 == 0 else 0))
        descend(g, mean(task.generator(batch)))
    torch.testing.assert_close(weights("run"), task.model.state_dict())
    assert list(series("run", "train/r1")) == [2, 6, 9]


@pytest.mark.parametrize("turns", ["ab", "a,b"])
def test_two_streams_equal_a_plain_loop(turns):
    config = toy(
        "two",
        task={"turns": turns, "drawn": True},
        train={"steps": 12, "batch_sizes": {"b": 6}, "micro_batch_size": 4},
        optimizer=SGD,
        schedule=CONSTANT,
    )
    modelyard.train(config, "run")

    task = started(toys.TwoStreams, config)
    optimizer = torch.optim.SGD(task.model.parameters(), 0.05, 0.9)
    data = {"a": batches(task, "a", 4), "b": batches(task, "b", 6)}
    for step in range(12):
        turn = random.Random(step).choice(turns.split(","))
        descend(
            optimizer, sum(mean(task.loss(s)(next(data[s]))) * {"a": 1, "b": 3}[s] for s in turn)
        )
    torch.testing.assert_close(weights("run"), task.model.state_dict())


def test_a_head_that_is_never_drawn_is_not_even_decayed():
    config = toy("two", task={"turns": "a"}, optimizer={"weight_decay": 0.5})
    modelyard.train(config, "run")
    assert torch.equal(weights("run")["b.weight"], started(toys.TwoStreams, config).model.b.weight)


@pytest.mark.parametrize("micro", [1, 2, 3])
def test_accumulation_equals_the_whole_batch_whatever_the_token_counts(micro):
    # One of the five samples has no label at all.
    config = toy(task={"size": 5}, train={"batch_size": 5, "log_every": 1}, optimizer=SGD)
    modelyard.train(config, "whole")
    modelyard.train(config, "parts", [f"train.micro_batch_size={micro}"])
    assert_close("parts", "whole")


def test_a_step_without_any_label_changes_nothing():
    config = toy(task={"lengths": [0]}, optimizer=SGD)
    modelyard.train(config, "run")
    torch.testing.assert_close(weights("run"), started(toys.Sequences, config).model.state_dict())


def test_a_count_that_disagrees_with_the_loss_is_refused(monkeypatch):
    plan = lambda self, step: [modelyard.Update("main", [modelyard.Term("train", self.loss)])]  # noqa: E731
    monkeypatch.setattr(toys.Sequences, "plan", plan)
    with pytest.raises(modelyard.ModelyardError, match="announced 2"):
        modelyard.train(toy(), "run")


@pytest.mark.parametrize(
    ("kind", "override", "message"),
    [
        ("gan", "train.batch_size=5", "multiple of 2"),
        ("gan", "train.micro_batch_size=1", "at least 2"),
        ("gan", "optimizers.x.lr=1", r"the task has \['g', 'd'\]"),
        ("gan", "evaluation.patience=2", "nothing is held out"),
        ("two", "train.batch_sizes.c=2", r"there are \['a', 'b'\]"),
        ("sequences", "evaluation.metric=acc", r"Choose from val\|loss"),
        ("sequences", "optimizer.lr_scale={head: 2}", "matches nothing"),
        ("sequences", "task.type=sequence", "Choose from: classify, .* gan"),
    ],
)
def test_names_are_checked_before_the_first_step(kind, override, message, here):
    with pytest.raises(modelyard.InputError, match=message):
        modelyard.train(toy(kind), "run", [override])
    assert not (here / "run/metrics.jsonl").exists()


def test_recomputation_changes_nothing_not_even_batchnorm_statistics():
    config = toy(task={"batchnorm": True, "dropout": 0.3})
    modelyard.train(config, "plain")
    modelyard.train(config, "recomputed", ["runtime.parallel.recompute=true"])
    assert_close("recomputed", "plain", tolerance=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_is_used_and_learns(precision):
    config = toy(optimizer=SGD | {"lr": 0.005}, train={"steps": 30})
    full = modelyard.train(config, "fp32")["val"]["loss"]
    low = modelyard.train(config, "low", [f"runtime.precision={precision}"])["val"]["loss"]
    assert low != full
    assert low < 1  # from 4.4; fp16 skips some steps while its loss scale settles


@pytest.mark.parametrize("batchnorm", [False, True])
def test_compiling_with_recomputation_changes_nothing(batchnorm, monkeypatch):
    graphs = []

    def backend(graph, inputs):  # the real one needs a C++ compiler and a minute
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    config = toy(task={"batchnorm": batchnorm}, optimizer=SGD)
    modelyard.train(config, "plain")
    assert not graphs
    modelyard.train(config, "run", ["runtime={compile: true, parallel: {recompute: true}}"])
    assert graphs
    assert_close("run", "plain")


def test_thawing_a_parameter_that_no_optimiser_holds_is_an_error(monkeypatch):
    build = toys.TwoStreams.build

    def with_frozen_trunk(self, load):
        model = build(self, load)
        model.trunk.requires_grad_(False)
        return model

    monkeypatch.setattr(toys.TwoStreams, "build", with_frozen_trunk)
    with pytest.raises(modelyard.ModelyardError, match=r"trunk\.weight"):
        modelyard.train(toy("two", task={"frozen_steps": [0, 1]}), "run")


def test_settings_that_never_take_effect_are_reported(caplog):
    with pytest.raises(modelyard.InputError, match="optimizer is not used"):
        modelyard.train(toy(), "run", ["optimizer.lr=0.5", "optimizers.main=sgd"])
    modelyard.train(toy(), "run", ["schedule={type: step, warmup: 500, milestones: [3, 9]}"])
    assert "inside the warm-up of 500" in caplog.text
    assert "before the milestones [9]" in caplog.text


def test_the_metric_is_found_when_the_first_samples_have_no_label():
    config = toy(task={"lengths": [0, 0, 5, 5]}, evaluation={"patience": 2})
    assert modelyard.train(config, "run")["val"]["loss"] > 0


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
@pytest.mark.filterwarnings("error::UserWarning")
def test_inductor_trains_a_task_to_the_same_weights(here, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(here / "inductor"))
    # Scalar code compiles in little over half the time.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
    config = every_task.config(every_task.operator, runtime={"precision": "fp32"})
    modelyard.train(config, "plain")
    modelyard.train(config, "run", ["runtime.compile=true"])
    assert list(Path("inductor").rglob("*.so"))
    assert_close("run", "plain")
