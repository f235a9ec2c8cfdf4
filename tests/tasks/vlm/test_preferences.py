"""DPO and KTO: whole runs against the same steps in plain transformers, and what they keep."""

import copy
import math
from pathlib import Path

import pytest
import torch
from runs_helpers import assert_identical, crashing, series, weights
from torch.nn.functional import logsigmoid
from vlm_helpers import chat, config, opened, picture, stock, stock_inputs, tiny

import modelyard
from modelyard.errors import InputError, ModelyardError

pytestmark = pytest.mark.usefixtures("here")

RATE = 0.01
SGD = {
    "optimizer": {"type": "sgd", "lr": RATE, "momentum": 0, "weight_decay": 0},
    "schedule": {"type": "constant", "warmup": 0},
}


def pairs():
    image = picture("a.png")
    return [
        chat("<image>What is it?", images=[image], chosen="Noise", rejected="A cat on a mat"),
        chat("Add 1 and 2", "3", "And 4?", chosen="Seven", rejected="6"),
        chat("<image>What for?", images=[image], chosen="A test", rejected="A toast"),
    ]


def answered(record, reply):
    return record | {"messages": [*record["messages"], {"role": "assistant", "content": reply}]}


def labelled():
    sides = ("chosen", "rejected", "chosen")
    return [
        answered(pair, pair[side]) | {"label": side == "chosen", "chosen": None, "rejected": None}
        for pair, side in zip(pairs(), sides, strict=True)
    ]


def log_probability(model, processor, record):
    """Of the last reply, and that reply's number of tokens."""
    inputs = stock_inputs(processor, record)
    inputs["labels"][:, : stock_inputs(processor, record, prompt=True)["input_ids"].shape[1]] = -100
    count = (inputs["labels"] >= 0).sum()
    return -model(**inputs).loss * count, count


def two_steps(kind, loss_of):
    """The model after two steps of SGD, and their losses. `loss_of` gets a function of a record."""
    model, processor = stock(tiny(kind))
    reference, losses = copy.deepcopy(model).requires_grad_(False), []
    trained = [*model.get_decoder().parameters(), *model.lm_head.parameters()]
    optimizer = torch.optim.SGD(dict.fromkeys(trained), RATE)

    def scored(record):
        log, count = log_probability(model, processor, record)
        return log, log - log_probability(reference, processor, record)[0], count

    for _ in range(2):
        optimizer.zero_grad()
        (loss := loss_of(scored)).backward()
        optimizer.step()
        losses.append(loss.item())
    return model, losses


def assert_same_run(kind, records, task, model, losses):
    task = {"lora": None, "shuffle": False, **task}
    train = {"steps": 2, "batch_size": 3, "micro_batch_size": 2, "log_every": 1}
    modelyard.train(config(kind, records, task=task, train=train, **SGD), "run")
    assert list(series("run", "train/loss").values()) == pytest.approx(losses, rel=1e-4)
    for name, tensor in weights("run").items():
        torch.testing.assert_close(tensor, model.state_dict()[name], atol=2e-5, rtol=1e-4)


def _odds(mean):
    return mean.exp() / (1 - mean.exp())


@pytest.mark.parametrize(
    "preference, formula",
    [
        (
            {"label_smoothing": 0.2, "sft_weight": 0.5},
            lambda h, _, a, __: -0.8 * logsigmoid(0.1 * h) - 0.2 * logsigmoid(-0.1 * h) - 0.5 * a,
        ),
        ({"loss": "hinge", "beta": 0.3}, lambda h, *_: (1 - 0.3 * h).clamp(min=0)),
        ("ipo", lambda _, per_token, *__: (per_token - 5) ** 2),
        ("orpo", lambda _, __, a, b: -a - 0.1 * logsigmoid((_odds(a) / _odds(b)).log())),
        ({"loss": "simpo", "beta": 2}, lambda _, __, a, b: -logsigmoid(2 * (a - b) - 0.5)),
    ],
    ids=["sigmoid", "hinge", "ipo", "orpo", "simpo"],
)
def test_each_loss_on_pairs(preference, formula):
    def loss_of(scored):
        losses = []
        for pair in pairs():
            a, b = (scored(answered(pair, pair[side])) for side in ("chosen", "rejected"))
            losses.append(formula(a[1] - b[1], a[1] / a[2] - b[1] / b[2], a[0] / a[2], b[0] / b[2]))
        return torch.stack(losses).mean()

    task = {"stage": "dpo", "preference": preference}
    assert_same_run("idefics3", pairs(), task, *two_steps("idefics3", loss_of))


@pytest.mark.parametrize("kind", ["qwen2_vl", "gemma3"])
def test_kto_takes_its_baseline_over_the_whole_step(kind):
    records, baselines = labelled(), []

    def loss_of(scored):
        others = [records[number - 1]["messages"][-1] for number in range(3)]
        mismatched = (
            record | {"messages": [*record["messages"][:-1], other]}
            for record, other in zip(records, others, strict=True)
        )
        baselines.append(z := max(0, sum(scored(each)[1].item() for each in mismatched) / 3))
        good, bad, also_good = (0.1 * (scored(record)[1] - z) for record in records)
        return (3 * (2 - good.sigmoid() - also_good.sigmoid()) + 1 - (-bad).sigmoid()) / 3

    task = {"stage": "kto", "preference": {"desirable_weight": 3}}
    assert_same_run(kind, records, task, *two_steps(kind, loss_of))
    assert baselines[1] > 0
    assert list(series("run", "train/kl").values()) == pytest.approx(baselines, abs=1e-3)


def test_a_resumed_run_keeps_its_reference_and_eval_finds_it_again():
    sections = {"train": {"steps": 4, "batch_size": 2, "log_every": 1}, "checkpoint": {"every": 1}}
    settings = config("idefics3", pairs(), pairs()[1:], {"stage": "dpo"}, **sections)
    settings["optimizer"] = {"lr": 0.01}
    scores = modelyard.train(settings, "whole")
    assert series("whole", "train/loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    assert scores["val"]["accuracy"] == 1 and scores["val"]["loss"] < 0.6
    assert scores["answers"]["count"] == 2
    for name in ("resumed", "damaged"):
        with crashing(3):
            modelyard.train(settings, name)
    modelyard.train(settings, "resumed")
    assert_identical("whole", "resumed")
    assert modelyard.evaluate("whole")["val"] == pytest.approx(scores["val"], abs=1e-5)
    Path("damaged/reference.csv").unlink()
    with pytest.raises(ModelyardError, match=r"reference.csv lacks a record"):
        modelyard.train(settings, "damaged")


def test_the_reference_of_a_continued_run_is_where_that_run_began():
    steps = {"train": {"steps": 2, "batch_size": 3, "log_every": 1}, "optimizer": {"lr": 0.05}}
    modelyard.train(config("llama", [chat("And 4?", "Seven")], **steps), "first")
    settings = config("llama", pairs()[1:2], pairs()[1:2], {"stage": "dpo"}, **steps)
    scores = modelyard.train(settings | {"init_from": "first"}, "second")
    assert series("second", "train/loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    assert modelyard.evaluate("second")["val"] == pytest.approx(scores["val"], abs=1e-5)


def test_labels_of_one_kind_or_none(caplog):
    opened("llama", [chat("a", "b", kto_tag="TRUE"), chat("c", "d", label=1)], stage="kto")
    assert "KTO needs both kinds" in caplog.text
    for record, message in ((chat("a", "b"), "columns.label"), (chat("a", "b", label=2), "only 0")):
        with pytest.raises(InputError, match=message):
            opened("llama", [record], stage="kto")


@pytest.mark.parametrize(
    "task, message",
    [
        ({"preference": "ipo"}, "the stage sft does not use preference.loss"),
        ({"stage": "kto", "preference": {"sft_weight": 1}}, "does not use preference.sft_weight"),
        ({"stage": "dpo", "preference": {"margin": 1}}, "sigmoid does not use preference.margin"),
        ({"stage": "dpo", "packing": "isolated"}, "cannot be packed"),
        ({"stage": "dpo", "data": {"streaming": True}}, "data.streaming"),
        ({"stage": "kto", "lora": {"dropout": 0.1}}, "Leave out lora.dropout"),
        ({"stage": "rm", "token_loss": "dft"}, "token_loss dft"),
    ],
)
def test_options_that_would_mean_nothing_are_refused(task, message):
    with pytest.raises(InputError, match=message):
        modelyard.load_config(config("llama", [], task=task))


def test_dft_weighs_each_token_by_its_probability():
    records = [chat("Add 1 and 2", "3"), chat("Add 1 and 5", "6", "And 4?", "Ten")]
    model, tokenizer = stock(tiny("llama"))
    chosen = []
    for inputs in (stock_inputs(tokenizer, record) for record in records):
        logs, labels = model(**inputs).logits[0, :-1].log_softmax(1), inputs["labels"][0, 1:]
        chosen.append(logs[labels >= 0].gather(1, labels[labels >= 0, None]))
    logs = torch.cat(chosen)
    (-(logs * logs.exp().detach()).mean()).backward()
    task, train = {"lora": None, "token_loss": "dft"}, {"steps": 1, "batch_size": 2}
    modelyard.train(config("llama", records, task=task, train=train, **SGD), "run")
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(weights("run")[name], parameter - RATE * parameter.grad)
