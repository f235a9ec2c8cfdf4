"""After a first fine-tune: chat, sampling, and scoring exports and models from elsewhere."""

import json
from pathlib import Path

import peft
import pytest
import torch
from click.testing import CliRunner
from vlm_helpers import (
    chat,
    config,
    mixed,
    opened,
    picture,
    stock,
    stock_answer,
    stock_inputs,
    tiny,
)

import modelyard
from modelyard.cli.main import modelyard as command
from modelyard.errors import InputError
from modelyard.runs.table import read_csv

pytestmark = pytest.mark.usefixtures("here")

TRAINING = {"train": {"steps": 2, "batch_size": 2}, "optimizer": {"lr": 0.02}}
FP32 = ["runtime.precision=fp32"]


def invoke(*arguments, typed=""):
    arguments = list(map(str, arguments))
    return CliRunner().invoke(command, arguments, typed, catch_exceptions=False).stdout


def talk(model, *lines):
    options = ["--max-new-tokens=5", "--precision=fp32", "--temperature=0"]
    return invoke("chat", model, *options, typed="\n".join(lines))


def test_a_chat_remembers_its_turns_and_images_until_it_is_cleared():
    model, processor = stock(tiny("qwen2_vl"))
    image = picture("a b.png")
    first = stock_answer(model, processor, chat("<image>What?", "", images=[image]))
    second = stock_answer(model, processor, chat("<image>What?", first, "Why?", "", images=[image]))
    alone = stock_answer(model, processor, chat("Why?", ""))
    assert second != alone
    lines = ['/attach "a b.png"', "What?", "", "Why?", "/clear", "Why?", "/exit", "Unread"]
    assert talk(tiny("qwen2_vl"), *lines) == f"{first}\n{second}\n{alone}\n"
    for line, message in (("/attach gone.png", "gone.png"), ("/stop", "no command")):
        with pytest.raises(InputError, match=message):
            talk(tiny("qwen2_vl"), line)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_sampling_options(kind):
    model, tokenizer = stock(tiny(kind))
    ours = modelyard.load(tiny(kind), precision="fp32", prompt="Add 1 and 2", max_new_tokens=12)

    def answer(**options):
        return ours.predict(**options)[0]["answer"]

    inputs = stock_inputs(tokenizer, chat("Add 1 and 2", ""), prompt=True)
    output = model.generate(**inputs, max_new_tokens=12, do_sample=False, repetition_penalty=1.7)
    theirs = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    assert answer(repetition_penalty=1.7) == theirs.strip() != answer()
    assert answer(top_k=1) == answer() != answer(top_k=9)
    assert answer(temperature=1) == answer(temperature=1) != answer(temperature=1, seed=1)
    with pytest.raises(InputError, match="top_p: Input should be less than or equal to 1"):
        answer(top_p=2)


def test_a_run_its_exports_and_its_base_are_scored_alike(caplog):
    records = mixed("idefics3")
    settings = config("idefics3", records, records[1:], **TRAINING)
    Path("config.json").write_text(json.dumps(settings))
    scores = modelyard.train(settings, "run")
    modelyard.export("run", "own")
    modelyard.export("run", "adapter", "hf")
    modelyard.export("run", "merged", "hf", merge=True)
    for name in ("run", "own", "adapter", "merged"):
        found = modelyard.evaluate(name, data="val.jsonl", to=f"{name} scored")
        assert found["val"] == pytest.approx(scores["val"], rel=1e-4)
        assert found["answers"] == scores["answers"]
    rows = list(read_csv(Path("merged scored/predictions.csv")))
    predicted = modelyard.load("run").predict("val.jsonl")
    assert [row["answer"] for row in rows] == [each["answer"] for each in predicted]
    assert [rows[1][name] for name in ("question", "truth")] == ["<image>What is it?", "Noise"]
    assert rows[1]["media"].endswith("a.png")

    first = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])["val/loss"]
    metrics = ["task.answers.metrics=[cer,json_fields]", "task.answers.max_new_tokens=2"]
    base = modelyard.evaluate(tiny("idefics3"), FP32 + metrics, data="val.jsonl")
    assert base["val"]["loss"] == pytest.approx(first) and set(base["answers"]) == {"count", "cer"}
    assert caplog.text.count("json_fields will not be reported") == 1
    assert modelyard.evaluate("config.json")["val"]["loss"] == pytest.approx(first)
    assert "cer" in modelyard.evaluate("run", metrics)["answers"]
    with pytest.raises(InputError, match="has no data"):
        modelyard.evaluate(tiny("idefics3"))
    with pytest.raises(InputError, match="config for training"):
        modelyard.load("config.json")


def test_a_model_of_preferences_is_scored_on_pairs_or_on_conversations():
    pairs = [chat("Add 1 and 2", chosen="3", rejected="4"), chat("Hi", chosen="Ho", rejected="No")]
    task = {"stage": "dpo", "preference": {"beta": 0.5}}
    scores = modelyard.train(config("llama", pairs, pairs, task, **TRAINING), "run")
    assert modelyard.evaluate("run", data="val.jsonl")["val"] == pytest.approx(scores["val"])
    Path("plain.jsonl").write_text(json.dumps(chat("Hi", "Ho")))
    modelyard.export("run", "export", "hf")
    plain = [modelyard.evaluate(name, data="plain.jsonl")["val"] for name in ("run", "export")]
    assert plain[0] == pytest.approx(plain[1]) and set(plain[0]) == {"count", "loss"}
    with pytest.raises(InputError, match="holds preferences"):
        modelyard.evaluate("export", data="val.jsonl")


def test_the_files_of_llamafactory_chat_and_merge():
    model, tokenizer = stock(tiny("llama"))
    torch.manual_seed(0)
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    tuned = peft.get_peft_model(model, lora)
    tuned.save_pretrained("adapter")
    tuned.save_pretrained("with a template")
    Path("with a template/chat_template.jinja").write_text(f"Hm{tokenizer.chat_template}")
    expected = stock_answer(tuned, tokenizer, chat("Hi", "")) + "\n"
    keys = f"model_name_or_path: {tiny('llama')}\nadapter_name_or_path: adapter\ntemplate: chatml\n"
    Path("chat.yaml").write_text(keys)
    Path("merge.yaml").write_text(f"{keys}export_dir: merged\n")
    invoke("export", "merge.yaml")
    invoke("export", "merge.yaml", "export_dir=elsewhere")
    assert Path("elsewhere/config.json").exists()
    assert not Path("merged/adapter_config.json").exists()
    assert [talk(name, "Hi") for name in ("chat.yaml", "adapter", "merged")] == [expected] * 3
    tokenizer.chat_template = f"Hm{tokenizer.chat_template}"
    assert talk("with a template", "Hi") == stock_answer(tuned, tokenizer, chat("Hi", "")) + "\n"


def test_a_merge_is_used_in_a_precision_that_keeps_it_and_claims_no_scores_if_rounded(caplog):
    records = [chat("Hi", "A long answer")]
    settings = config("llama", records, records, runtime={"precision": "bf16"}, **TRAINING)
    modelyard.train(settings, "run")
    assert "longer than task.answers.max_new_tokens" in caplog.text
    for dtype in ("fp32", "bf16"):
        modelyard.export("run", dtype, "hf", merge=True, dtype=dtype)
    exact = modelyard.evaluate("fp32", FP32, data="val.jsonl")["val"]
    assert modelyard.evaluate("fp32", data="val.jsonl")["val"] == exact
    claims = [
        "Scored by the run" in Path(name, "README.md").read_text() for name in ("fp32", "bf16")
    ]
    assert claims == [True, False]
    with pytest.raises(InputError, match="--merge goes with --format hf"):
        modelyard.export("run", "plain", merge=True)
    with pytest.raises(InputError, match="hf://someone/model"):
        modelyard.load("someone/model")


def test_the_chosen_replies_of_conversations_can_be_learnt_alone():
    pair = chat("Hi", chosen={"role": "assistant", "content": "Ho"}, rejected="No")
    data = {"train": {"path": "train.jsonl", "columns": {"response": "chosen"}}}
    (record,) = opened("llama", [pair], data=data).corpora["train"].records
    assert [message.content for message in record.messages] == ["Hi", "Ho"]
