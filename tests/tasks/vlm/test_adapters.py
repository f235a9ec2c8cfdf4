"""DoRA, rsLoRA, PiSSA, OFT, trained modules and new tokens, against plain peft."""

import json
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from runs_helpers import assert_identical, crashing, series, weights
from safetensors.torch import load_file
from vlm_helpers import (
    built,
    chat,
    config,
    losses,
    mixed,
    opened,
    stock,
    stock_answer,
    stock_losses,
    tiny,
)

import modelyard
from modelyard.errors import InputError
from modelyard.runs.weights import finish_export
from modelyard.tasks.vlm.export import card_of
from modelyard.tasks.vlm.task import VlmTask

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings("ignore::UserWarning")]

LAYERS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
TOKENS = {"new_tokens": ["Ten"], "new_special_tokens": ["<sum>"]}
TEXTS = [chat("Add 1 and 2", "3"), chat("Add <sum> 5", "<sum>6", "And 4?", "Ten, in all")]
BOTH = ["embed_tokens", "lm_head"]


def records(kind, tokens=()):
    return TEXTS if tokens else mixed(kind)[:3]


def settings(kind, lora, tokens=(), **task):
    return {"model": {"name": tiny(kind), **dict(tokens)}, "lora": lora, **task}


def plain_base(kind, vlm=None):
    """The published model and its processor. With a task, they get its new tokens."""
    model, processor = stock(tiny(kind))
    if vlm and vlm.config.task.model.new_tokens:
        tokenizer = getattr(processor, "tokenizer", processor)
        tokenizer.add_tokens(TOKENS["new_tokens"])
        tokenizer.add_tokens(TOKENS["new_special_tokens"], special_tokens=True)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return model, processor


def trained(model):
    named = model.named_parameters()
    return {n.removeprefix("base_model.model."): p for n, p in named if p.requires_grad}


@torch.no_grad()
def shake(*models):
    """Move the trained weights of each model by the same amounts."""
    for model in models:
        generator = torch.Generator().manual_seed(0)
        for _, parameter in sorted(trained(model).items()):
            parameter += 0.05 * torch.randn(parameter.shape, generator=generator)


def stock_loss(model, processor, given):
    return sum(stock_losses(model, processor, given)[0])


def lora(**options):
    return peft.LoraConfig(r=2, lora_alpha=4, **{"target_modules": LAYERS, **options})


def oft(**options):
    return peft.OFTConfig(oft_block_size=4, target_modules=LAYERS, **options)


NEW = [263, 264]
CASES = {
    "dora": ("qwen2", {"rank": 2, "method": "dora"}, (), lora(use_dora=True)),
    "rslora": ("qwen2", {"rank": 2, "rank_stabilized": True}, (), lora(use_rslora=True)),
    "pissa": (
        "qwen2",
        {"rank": 2, "init": "pissa", "rank_stabilized": True},
        (),
        lora(init_lora_weights="pissa", use_rslora=True),
    ),
    "oft": ("qwen2", {"method": "oft", "block_size": 4}, (), oft()),
    "modules, tied": (
        "llama",
        {"rank": 2, "train_modules": [*BOTH, "**.0.mlp", "norm"]},
        (),
        lora(modules_to_save=[*BOTH, "0.mlp", "model.norm"]),
    ),
    "projector": (
        "idefics3",
        {"rank": 2, "train_modules": ["connector"]},
        (),
        lora(target_modules=".*text_model.*_proj", modules_to_save=["connector"]),
    ),
    "tokens, tied": ("llama", {"rank": 2}, TOKENS, lora(trainable_token_indices=NEW)),
    "tokens, untied": (
        "mistral",
        {"rank": 2},
        TOKENS,
        lora(trainable_token_indices=dict.fromkeys(BOTH, NEW)),
    ),
    "tokens, oft": ("llama", {"method": "oft", "block_size": 4}, TOKENS, oft(modules_to_save=BOTH)),
}


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradients_equal_plain_pefts(case, fast_path):
    kind, ours, tokens, theirs = CASES[case]
    given = records(kind, tokens)
    vlm = built(kind, given, **settings(kind, ours, tokens, fast_path=fast_path))
    model, processor = plain_base(kind, vlm)
    model = peft.get_peft_model(model, theirs)
    own, twins = trained(vlm.model), trained(model)
    assert own.keys() == twins.keys()
    if case == "pissa":
        torch.testing.assert_close(own, twins)
    for name, twin in twins.items():
        twin.data.copy_(own[name])
    shake(vlm.model, model)
    total, expected = losses(vlm)["loss"][0], stock_loss(model, processor, given)
    (total + expected).backward()
    torch.testing.assert_close(total, expected, atol=0, rtol=1e-5)
    assert all(each.grad.any() for name, each in own.items() if "k_proj.bias" not in name)
    gradients = ({name: p.grad for name, p in each.items()} for each in (own, twins))
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-3)


def export(vlm, folder, **options):
    card = vlm.card() | {"task": "vlm"}
    stored = vlm.model.state_dict().keys() - set(vlm.borrowed(vlm.model))
    Path(folder).mkdir()
    VlmTask.export(
        card, {n: vlm.model.state_dict()[n] for n in stored}, Path(folder), "hf", **options
    )
    finish_export(Path(folder), card)


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_exports_give_the_same_loss_in_plain_peft_and_when_continued(case):
    kind, ours, tokens, _ = CASES[case]
    given = records(kind, tokens)
    vlm = built(kind, given, **settings(kind, ours, tokens))
    shake(vlm.model)
    expected = losses(vlm)["loss"][0]
    export(vlm, "adapter")
    export(vlm, "merged", merge=True)
    adapted = peft.PeftModel.from_pretrained(plain_base(kind, vlm)[0], "adapter")
    found = [
        stock_loss(adapted, transformers.AutoProcessor.from_pretrained("adapter"), given),
        stock_loss(*stock("merged"), given),
        losses(built(kind, given, lora={"adapter": "adapter"}))["loss"][0],
    ]
    torch.testing.assert_close(found, [expected] * 3, atol=0, rtol=1e-5)


def answers(path):
    return [each["answer"] for each in modelyard.load(path).predict("val.jsonl")]


@pytest.mark.parametrize(
    ("kind", "ours"),
    [
        ("llama", {"init": "pissa_niter_1", "dropout": 0.1, "train_modules": ["norm"]}),
        ("llama", None),
        pytest.param("mistral", None, marks=pytest.mark.slow),
        pytest.param("qwen2", {"method": "dora", "rank_stabilized": True}, marks=pytest.mark.slow),
        pytest.param("qwen2", {"method": "oft", "block_size": 4}, marks=pytest.mark.slow),
    ],
)
def test_a_run_with_new_tokens_resumes_exactly_and_predicts_as_it_was_scored(kind, ours):
    sections = {"train": {"steps": 4, "batch_size": 1, "ema": 0.5}, "checkpoint": {"every": 2}}
    task = settings(kind, ours, TOKENS)
    file = config(kind, TEXTS, TEXTS, task, optimizer={"lr": 0.01}, **sections)
    scores = modelyard.train(file, "whole")
    with crashing(4):
        modelyard.train(file, "broken")
    modelyard.train(file, "broken")
    assert_identical("whole", "broken")
    assert modelyard.evaluate("whole") == scores
    modelyard.export("whole", "merged", "hf", merge=bool(ours))
    modelyard.export("whole", "export", "hf")
    model, processor = stock("merged")
    sums, counts = stock_losses(model, processor, TEXTS)
    assert sum(sums).item() / sum(counts) == pytest.approx(scores["val"]["loss"], rel=1e-5)
    expected = [stock_answer(model, processor, record) for record in TEXTS]
    assert answers("whole") == answers("merged") == answers("export") == expected
    snippet = {}
    exec(
        Path("export/README.md")
        .read_text()
        .split("```python")[1]
        .split("```")[0]
        .replace(f'"./{kind}"', repr(tiny(kind))),
        snippet,
    )
    torch.testing.assert_close(stock_loss(snippet["model"], processor, TEXTS), sum(sums))
    if ours and "init" in ours:
        assert max(map(torch.numel, weights("whole").values())) < 300  # no whole embeddings
        with pytest.raises(InputError, match="trained with PiSSA"):
            modelyard.train(file, "next", ["init_from=whole", "task.lora.init=true"])


@pytest.mark.parametrize(
    "ours", [{"init": "pissa_niter_0"}, {"method": "dora", "dropout": 0.5}, {"method": "oft"}]
)
@torch.no_grad()
def test_a_new_adapter_leaves_the_model_as_it_was(ours):
    given = records("qwen2")
    vlm = built("qwen2", given, lora=ours)
    vlm.model.eval()
    torch.testing.assert_close(losses(vlm)["loss"][0], stock_loss(*stock(tiny("qwen2")), given))


def test_a_trained_copy_of_attention_keeps_packed_records_apart():
    vlm = built("llama", records("llama"), lora={"train_modules": ["layers.1"]})
    expected = stock_loss(*stock(tiny("llama")), records("llama"))
    torch.testing.assert_close(losses(vlm)["loss"][0], expected)
    assert sum(".layers.1." in name for name in trained(vlm.model)) == 9


def test_a_new_token_starts_as_the_mean_of_its_old_spelling():
    vlm = built("mistral", TEXTS, **settings("mistral", None, TOKENS))
    model, tokenizer = stock(tiny("mistral"))
    expected = model.lm_head.weight[tokenizer.encode("Ten")].mean(0)
    assert vlm.encoder.tokenizer.encode("Ten<sum>") == NEW
    torch.testing.assert_close(vlm.model.lm_head.weight[NEW[0]], expected)
    with pytest.raises(InputError, match="new tokens cannot be learnt"):
        built("mistral", TEXTS, **settings("mistral", None, TOKENS, freeze={"train_layers": 1}))


@pytest.mark.parametrize(
    "theirs", [lora(modules_to_save=BOTH), lora(trainable_token_indices=NEW)], ids=["whole", "rows"]
)
@torch.no_grad()
def test_an_adapter_that_peft_saved_with_new_tokens_opens_without_a_run(theirs, caplog):
    model, tokenizer = plain_base("llama", opened("llama", TEXTS, **settings("llama", 2, TOKENS)))
    if theirs.modules_to_save:
        model.resize_token_embeddings(pad_to_multiple_of=64, mean_resizing=False)
    model = peft.get_peft_model(model, theirs)
    shake(model)
    for each in (model, tokenizer):
        each.save_pretrained("adapter")
    expected = stock_loss(model, tokenizer, TEXTS)
    vlm = built("llama", TEXTS, lora={"adapter": "adapter"})
    torch.testing.assert_close(losses(vlm)["loss"][0], expected)
    assert "replaces weights" not in caplog.text

    file = config("llama", TEXTS, task={"lora": {"adapter": "adapter"}})
    card, tensors = card_of(modelyard.load_config(file).task)
    Path("merged").mkdir()
    VlmTask.export(card, tensors, Path("merged"), "hf", merge=True)
    torch.testing.assert_close(stock_loss(*stock("merged"), TEXTS), expected)
    found = VlmTask.predictor(card, tensors, precision="fp32").predict("train.jsonl")
    assert [each["answer"] for each in found] == [stock_answer(model, tokenizer, r) for r in TEXTS]


def test_a_continued_adapter_is_dpos_reference_in_training_and_in_eval():
    export(built("llama", TEXTS[:1], lora={"init": False, "dropout": 0.5}), "adapter")
    good, bad = ({"role": "assistant", "content": text} for text in ("good", "bad"))
    pairs, task = [chat("U", chosen=good, rejected=bad)], {"stage": "dpo", "answers": None}
    task["lora"] = {"adapter": "adapter"}
    scores = modelyard.train(config("llama", pairs, pairs, task, train={"steps": 1}), "run")
    assert series("run", "train/loss")[1] == pytest.approx(math.log(2))
    assert modelyard.evaluate("run") == scores


def test_a_base_alone_opens_without_a_run():
    given = records("idefics3")
    card, tensors = card_of(modelyard.load_config(config("idefics3", given)).task)
    found = VlmTask.predictor(card, tensors, precision="fp32").predict("train.jsonl")
    expected = [stock_answer(*stock(tiny("idefics3")), record) for record in given]
    assert [each["answer"] for each in found] == expected


def test_a_merge_has_the_bases_type_and_is_rounded_once(caplog):
    base = shutil.copytree(tiny("llama"), Path("base").absolute())
    stock(base)[0].bfloat16().save_pretrained(base)
    vlm = built("llama", TEXTS[:1], model=str(base), lora={"init": False, "method": "dora"})
    for dtype in (None, "fp32", "fp16"):
        export(vlm, str(dtype), merge=True, dtype=dtype)
    exact = load_file("fp32/model.safetensors")
    for folder, dtype in (("None", torch.bfloat16), ("fp16", torch.float16)):
        rounded = {name: tensor.to(dtype) for name, tensor in exact.items()}
        torch.testing.assert_close(
            load_file(f"{folder}/model.safetensors"), rounded, atol=0, rtol=0
        )
        assert stock(folder)[0].dtype == dtype
    assert "rounding changes it" not in caplog.text
    vlm = built("llama", TEXTS[:1], model=str(base))
    for name, parameter in trained(vlm.model).items():
        parameter.data += 1e-4 * ("lora_B" in name)
    export(vlm, "small", merge=True)
    assert "small for bfloat16: rounding changes it" in caplog.text


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "cannot be made again"),
        ({"peft_type": "IA3"}, "IA3"),
    ],
)
def test_adapters_that_cannot_be_continued_are_refused(stored, message):
    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text(json.dumps({"peft_type": "LORA", **stored}))
    with pytest.raises(InputError, match=message):
        opened("llama", TEXTS, lora={"adapter": "adapter"})


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"lora": {"method": "oft", "rank": 4}}, "rank means nothing to oft"),
        ({"lora": {"block_size": 8}}, "for the method oft"),
        ({"lora": {"method": "dora", "init": "pissa"}}, "not both"),
        ({"lora": {"init": "olora"}}, "must be true, false"),
        ({"model": {"new_tokens": ["a", "a"]}}, "twice"),
        ({"model": {"quantize": {"bits": 8, "type": "fp4"}}}, "for 4 bits only"),
    ],
)
def test_keys_that_would_be_ignored_are_refused(task, message):
    with pytest.raises(InputError, match=message):
        modelyard.load_config(config("llama", [], task=task))
