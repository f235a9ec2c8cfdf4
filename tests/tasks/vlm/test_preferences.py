"""DPO and KTO: whole runs against the same steps in plain transformers, and what they keep."""

import copy
import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from runs_helpers import assert_identical, crashing, series, weights
from torch.nn.functional import logsigmoid
from vlm_helpers import chat, config, opened, picture, stock, stock_inputs, tiny

import modelyard
from modelyard.errors import InputError, ModelyardError
from modelyard.runs.table import read_csv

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


@pytest.mark.parametrize(
    "first",
    [
        {"lora": {"rank": 2, "alpha": 64, "dropout": 0.1}, "template": "llama3", "system": "S"},
        {"lora": None, "model": {"new_tokens": ["Seven"]}},
    ],
)
def test_a_continued_run_starts_as_the_first_ended_and_that_is_its_reference(first):
    first = first | {"model": first.get("model", {}) | {"name": tiny("llama")}, "answers": None}
    steps = {"train": {"steps": 2, "batch_size": 1, "log_every": 1}, "optimizer": {"lr": 0.05}}
    pair = chat("And 4?", chosen="Seven", rejected="6")
    Path("other.jsonl").write_text(json.dumps(pair | {"rejected": "8"}))
    right = [answered(chat("And 4?"), "Seven")]
    loss = modelyard.train(config("llama", right, right, first, **steps), "first")["val"]["loss"]
    ended = -loss * opened("llama", right, **first).corpora["train"].labels

    settings = config("llama", [pair], [pair], {"stage": "dpo"}, init_from="first", **steps)
    scores = modelyard.train(settings, "second")
    reference = next(read_csv(Path("second/reference.csv")))["log_probability"]
    assert float(reference) == pytest.approx(ended, rel=1e-4)
    assert series("second", "train/loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    other = modelyard.evaluate("second", data="other.jsonl")["val"]
    assert other["chosen_reward"] == pytest.approx(scores["val"]["chosen_reward"], abs=1e-5)

    shutil.rmtree("first")
    assert modelyard.evaluate("second")["val"] == pytest.approx(scores["val"], abs=1e-5)
    Path("again.jsonl").write_text(json.dumps(chat("a", "b")))
    retrained = {"task": settings["task"] | first | {"stage": "sft", "data": "again.jsonl"}}
    modelyard.train(retrained | steps, "first")
    with pytest.raises(InputError, match="no longer the model that this run began with"):
        modelyard.evaluate("second", data="other.jsonl")


def test_a_bad_first_record_does_not_change_what_is_scored():
    records = [chat("a", "b", label=True), chat("c", "d", label=False)]
    scores = modelyard.train(
        config("llama", records, records, {"stage": "kto"}, train={"steps": 1}), "run"
    )
    Path("new.jsonl").write_text("\n".join(map(json.dumps, [{"messages": []}, *records])))
    assert modelyard.evaluate("run", data="new.jsonl")["val"] == pytest.approx(scores["val"])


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
