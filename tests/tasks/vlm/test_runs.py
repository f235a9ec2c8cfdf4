"""Whole runs: accumulation, ranks, resuming, evaluation, prediction and export."""

import json
import shutil
from pathlib import Path

import children
import peft
import pyarrow.parquet
import pytest
import transformers
from PIL import Image
from runs_helpers import assert_close, assert_identical, crashing, info, series, weights
from vlm_helpers import built, chat, config, losses, mixed, opened, stock, stock_answer, tiny

import modelyard
from modelyard import api
from modelyard.errors import InputError
from modelyard.runs.log import headline
from modelyard.tasks.vlm import recipe
from modelyard.tasks.vlm.runners import kernels
from modelyard.tasks.vlm.text.encoder import RecordEncoder

pytestmark = pytest.mark.usefixtures("here")

SGD = {"optimizer": {"type": "sgd", "lr": 0.05}, "schedule": {"type": "constant", "warmup": 0}}


def trained(vlm):
    return [name for name, parameter in vlm.model.named_parameters() if parameter.requires_grad]


def answers(path, *inputs, **options):
    return [each["answer"] for each in modelyard.load(path, **options).predict(*inputs)]


def test_what_is_trained():
    records = mixed("qwen3_vl")
    names = trained(built("qwen3_vl", records))
    assert len(names) == 2 * 7 * 2 and all(".language_model." in name for name in names)
    names = trained(built("qwen3_vl", records, freeze={"vision": False, "projector": False}))
    assert any(".visual.blocks." in name for name in names)
    assert not any("merger" in name for name in names)
    assert (
        len(trained(built("qwen3_vl", records, lora={"targets": ["q_proj", "**.1.mlp.*"]}))) == 10
    )
    for freeze, layers in (
        ({"train_layers": 1}, {"1"}),
        ({"train_layers": -1}, {"0"}),
        ({"train_layers": 1, "spread_layers": True}, {"1"}),
        ({"modules": ["lm_head", "model.layers.1", "model.norm.weight"]}, {"0"}),
    ):
        names = trained(built("llama", records[:1], lora=None, freeze=freeze))
        assert {name.split(".")[2] for name in names} == layers
    with pytest.raises(InputError, match=r"task.freeze.modules: 'visual' matches nothing"):
        built("llama", records[:1], freeze={"modules": ["visual"]})


def test_equal_batches_give_equal_runs_however_they_are_divided():
    records = [chat("U", "a" * count) for count in (1, 3, 10, 50)]
    for micro in (1, 4):
        train = {"steps": 2, "batch_size": 4, "micro_batch_size": micro}
        modelyard.train(config("llama", records, train=train, **SGD), f"run{micro}")
    assert_close("run1", "run4")


def test_a_micro_batch_without_labels_is_no_nan():
    vlm = built(
        "llama", [chat("<|im_end|>", "A")], data={"streaming": True}, loss="per_micro_batch"
    )
    total, count = losses(vlm)["loss"]
    total.backward()
    assert (total, count) == (0, 0)


def _ranks(kind, task, parallel, alternate):
    records = [mixed(kind)[number] for number in alternate]
    train = {"steps": 2, "batch_size": 2, "log_every": 1}
    task = {"shuffle": False, "answers": {"max_new_tokens": 2, "before": False}, **task}
    settings = config(kind, records, records[:3], task, train=train, **SGD)
    modelyard.train(settings, "one")
    settings["runtime"]["parallel"] = parallel
    Path("two.json").write_text(json.dumps(settings))
    children.run("train", "two.json", "--out", "two", ranks=2).ok()
    assert_close("one", "two", 1e-4)


def test_two_sharded_ranks_with_text_on_one_and_video_on_the_other():
    units = ["model.visual", "model.visual.blocks.*", "model.language_model", "**.layers.*"]
    parallel = {"type": "fsdp", "units": [*units, "lm_head"], "recompute": ["**.layers.*"]}
    task = {"lora": None, "freeze": {"vision": False, "projector": False}}
    _ranks("qwen3_vl", task | {"packing": "isolated", "pack_window": 1}, parallel, [0, 5, 2, 1])


def test_two_sharded_ranks_with_a_cached_tower():
    _ranks("idefics3", {}, {"type": "fsdp", "meta_init": True}, [0, 4, 2, 1])


def test_two_sharded_ranks_on_the_plain_path():
    task = {"packing": "isolated", "max_length": 100, "pack_window": 3}
    _ranks("gemma3", task, {"type": "fsdp"}, [0, 2, 4, 1])


@pytest.mark.parametrize(
    "task",
    [
        {"packing": "isolated", "max_length": 400, "lora": {"dropout": 0.1}},
        {"data": {"streaming": True}, "lora": None},
    ],
)
def test_a_run_resumes_exactly(task, monkeypatch):
    train = {"steps": 4, "batch_size": 2, "log_every": 1}
    settings = config("idefics3", mixed("idefics3"), None, task, train=train)
    settings["checkpoint"] = {"every": 2}
    modelyard.train(settings, "whole")
    with crashing(4):
        modelyard.train(settings, "broken")
    if "packing" in task:
        monkeypatch.setattr(RecordEncoder, "encode", None)
    modelyard.train(settings, "broken")
    assert_identical("whole", "broken")


def test_an_adapter_from_training_to_plain_transformers():
    records = mixed("idefics3")[2:4]
    model = {"name": tiny("idefics3"), "processor_options": {"do_image_splitting": False}}
    task = {"model": model, "template": "qwen3", "enable_thinking": False, "system": "S"}
    task["answers"] = {"max_new_tokens": 8}
    sections = {"train": {"steps": 70, "batch_size": 2}, "optimizer": {"lr": 0.015}}
    settings = config("idefics3", records, records, task, evaluation={"every": 70}, **sections)
    scores = modelyard.train(settings, "run")
    assert headline(scores["answers"]) == {"count": 2, "relaxed_accuracy": 1, "exact_match": 1}
    assert scores["val"]["loss"] < series("run", "val/loss")[0] / 2
    assert modelyard.evaluate("run") == scores
    assert all(".lora_" in name for name in weights("run"))
    report = Path("run/report.html").read_text()
    assert all(text in report for text in ("What for?", "before: ", "after: Noise (right)"))

    truths = ["Noise", "A test"]
    assert answers("run", "val.jsonl") == truths
    assert answers("run", Image.open("a.png"), prompt="What for?", max_new_tokens=3) == ["A t"]
    assert "error" in next(modelyard.load("run", prompt="?").stream(["missing.png"]))

    api.export("run", "adapter", "hf")
    api.export("run", "merged", "hf", merge=True)
    adapted = peft.PeftModel.from_pretrained(stock(tiny("idefics3"))[0], "adapter")
    for model, processor in (
        (adapted, transformers.AutoProcessor.from_pretrained("adapter")),
        stock("merged"),
    ):
        assert [stock_answer(model, processor, record, 8) for record in records] == truths
    assert answers("adapter", "val.jsonl") == answers("merged", "val.jsonl") == truths

    again = built("idefics3", records, **task, lora={"adapter": "adapter"})
    total, count = losses(again)["loss"]
    assert total.item() / count == pytest.approx(scores["val"]["loss"], rel=1e-4)


def test_a_fully_tuned_run_opens_without_its_data_or_its_base_weights():
    base = str(Path(shutil.copytree(tiny("llama"), "base")).absolute())
    sections = {"train": {"steps": 25, "batch_size": 1}, "optimizer": {"lr": 0.03}}
    task = {"model": base, "lora": None}
    modelyard.train(config("llama", [chat("U", "Yes")], None, task, **sections), "run")
    for file in ("train.jsonl", "base/model.safetensors"):
        Path(file).unlink()
    assert answers("run", prompt="U") == ["Yes"]
    api.export("run", "export", "hf")
    shutil.rmtree("base")
    assert (
        answers("export", prompt="U") == [stock_answer(*stock("export"), chat("U", "?"))] == ["Yes"]
    )


def test_a_reward_model_learns_its_pairs():
    good, bad = ({"role": "assistant", "content": text} for text in ("good", "bad"))
    pairs = [chat(question, chosen=good, rejected=bad) for question in "UV"]
    sections = {"train": {"steps": 8, "batch_size": 2}, "optimizer": {"lr": 0.02}}
    settings = config("llama", pairs, pairs, {"stage": "rm"}, evaluation={"every": 8}, **sections)
    assert modelyard.train(settings, "run")["val"]["accuracy"] == 1
    Path("new.json").write_text(json.dumps([chat("U", "good"), chat("U", "bad")]))
    api.export("run", "export", "hf", merge=True)
    ours, exported = (
        [each["reward"] for each in modelyard.load(path).predict("new.json")]
        for path in ("run", "export")
    )
    assert ours[0] > ours[1] + 1
    assert exported == pytest.approx(ours, abs=0.1)


def test_workers_change_nothing_in_interleaved_parquet_and_mapped_records():
    Path("b.jsonl").write_text("\n".join(json.dumps(each) for each in mixed("idefics3")))
    asked = [{"q": f"What is {n}?", "a": str(n)} for n in range(5)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(asked), "a.parquet")
    mapped = {
        "path": "a.parquet",
        "formatting": "alpaca",
        "columns": {"prompt": "q", "response": "a"},
    }
    settings = config("idefics3", [], train={"steps": 3, "batch_size": 3, "log_every": 1})
    settings["task"]["data"] = {"train": [mapped, "b.jsonl"], "mix": "interleave_over"}
    for workers in (0, 2):
        modelyard.train(settings, f"run{workers}", [f"runtime.workers={workers}"])
    assert_identical("run0", "run2")
    assert len(answers("run0", "a.parquet", max_new_tokens=1)) == 5
    assert len(answers("run0", "b.jsonl", max_new_tokens=1)) == len(mixed("idefics3"))


def test_a_streams_bad_records_are_counted_and_capped(caplog):
    def run(name, bad):
        records = [chat("<image>" if n in bad else "1234567", "A") for n in range(60)]
        Path("s.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
        settings = config("llama", [], train={"steps": 2, "batch_size": 30})
        settings["task"]["data"] = {"train": "s.jsonl", "streaming": True}
        modelyard.train(settings, name)

    run("few", [40])
    assert info("few")["unreadable"] == {"train": 1}
    assert "record at byte" in caplog.text
    with pytest.raises(InputError, match="more than 5%"):
        run("many", range(35, 60))


def test_pretraining_learns_and_its_weights_cannot_hide_under_adapters():
    texts = [{"messages": [{"role": "user", "content": "abc" * 20}]}] * 8
    task = {"stage": "pretrain", "lora": None, "max_length": 32}
    train = {"steps": 6, "batch_size": 4, "log_every": 1}
    settings = config("llama", texts, None, task, train=train, optimizer={"lr": 0.01})
    modelyard.train(settings, "whole")
    loss = series("whole", "train/loss")
    assert loss[6] < 0.8 * loss[1]
    with pytest.raises(InputError, match="never saves its base"):
        modelyard.train(settings, "adapted", ["init_from=whole", "task.lora={rank: 2}"])


def test_only_a_long_record_makes_layers_return_memory(monkeypatch):
    calls = []
    monkeypatch.setattr(kernels, "return_freed_memory", lambda: calls.append(1))
    monkeypatch.setattr(kernels, "_LONG_RECORD", 100)
    losses(built("llama", [chat(str(n), "a" * 40) for n in range(4)]))
    assert not calls
    losses(built("llama", [chat("U", "a" * 100)]))
    assert len(calls) == 2  # layers


def test_tf32_and_a_found_micro_batch_go_with_a_frozen_tower():
    file = config("idefics3", mixed("idefics3"), train={"steps": 1, "batch_size": 4})
    modelyard.train(file, "run", ["runtime.tf32=true", "train.micro_batch_size=auto"])
    assert info("run")["execution"]["micro_batch_size"] == 4


@pytest.mark.parametrize(
    "count, held_out, batch_size, epochs", [(5, 0, 5, 10), (40, 4, 8, 10), (500, 50, 8, 2)]
)
def test_a_model_and_its_data_are_enough(count, held_out, batch_size, epochs):
    vlm = opened("llama", [chat(f"Add {number}", "No") for number in range(count)])
    assert len(vlm.corpora.get("val", ())) == held_out
    assert (vlm.config.train.batch_size, vlm.config.train.epochs) == (batch_size, epochs)


def test_a_large_set_keeps_the_usual_batch_and_one_epoch():
    train = recipe.for_data(modelyard.load_config(config("llama", [])), 3200, 10).train
    assert (train.batch_size, train.epochs) == (32, 1)


def test_what_a_run_sets_beats_what_it_takes_from_init_from(caplog):
    records, first = mixed("llama"), {"lora": {"rank": 2, "alpha": 9}, "system": "S"}
    modelyard.train(config("llama", records, task=first, train={"steps": 1}), "first")

    def following(**task):
        settings = config("llama", records, task=task, init_from="first")
        return api.check(modelyard.load_config(settings), "next").task

    task = following(tune="lora:2", system=None)
    assert (task.lora.alpha, task.system) == (9, None) and "another" not in caplog.text
    assert following(lora={"alpha": 3}).system == "S"
    assert "trained with another task.lora.alpha" in caplog.text
