"""QLoRA: bases in 4 and 8 bits, against transformers with bitsandbytes and peft."""

import json
import re
import shutil
import sys
from pathlib import Path

import children
import pytest
import torch
import transformers
from runs_helpers import assert_close, assert_identical, crashing
from safetensors.torch import load_file, save_file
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
from modelyard.optim.bitsandbytes import import_bitsandbytes
from modelyard.tasks.vlm.quantization.layers import QuantizedLinear

bnb = import_bitsandbytes("The tests")
import peft  # noqa: E402

pytestmark = pytest.mark.usefixtures("here")

SGD = {"optimizer": {"type": "sgd", "lr": 0.05}, "schedule": {"type": "constant", "warmup": 0}}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
FP4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}


def on(kind, quantize=4, **task):
    return {"model": {"name": tiny(kind), "quantize": quantize}, **task}


def stock_quantized(kind, **options):
    model, processor = stock(tiny(kind))
    settings = transformers.BitsAndBytesConfig(**options)
    model = type(model).from_pretrained(tiny(kind), quantization_config=settings, device_map="cpu")
    return model.train(), processor


def gradients(vlm):
    vlm.model.zero_grad()
    total = losses(vlm)["loss"][0]
    total.backward()
    return total, {name: p.grad for name, p in vlm.model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize(
    ("kind", "ours", "theirs", "task"),
    [
        ("qwen2", 4, NF4, {}),
        ("qwen2", {"type": "fp4", "double": False}, FP4, {"fast_path": False}),
        ("llama", 8, {"load_in_8bit": True}, {}),
        ("llama", 4, NF4, {"lora": {"method": "dora", "init": False}}),
        ("llama", 4, NF4, {"lora": {"method": "oft", "block_size": 4, "init": False}}),
        ("idefics3", 4, NF4, {"lora": {"targets": ["v_proj"], "init": False}}),
    ],
)
def test_loss_and_gradients_equal_those_of_bitsandbytes_own_layers(kind, ours, theirs, task):
    records = mixed(kind)[:3]
    vlm = built(kind, records, **on(kind, ours, **{"lora": {"init": False}} | task))
    whole = ["lm_head", "model.vision_model", "model.connector"]
    model, processor = stock_quantized(kind, **theirs, llm_int8_skip_modules=whole)
    peft.inject_adapter_in_model(peft.PeftConfig.from_peft_type(**vlm.vlm_model.adapter), model)
    twins = {name: each for name, each in model.named_parameters() if each.requires_grad}
    for name, twin in twins.items():
        twin.data.copy_(vlm.model.get_parameter(name))
    expected = sum(stock_losses(model, processor, records)[0])
    expected.backward()
    total, found = gradients(vlm)
    torch.testing.assert_close(total, expected, atol=0, rtol=1e-5)
    torch.testing.assert_close(found, {n: p.grad for n, p in twins.items()}, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("bits", [4, 8])
def test_an_evaluation_gives_the_training_loss_and_leaves_the_gradients(
    bits, fast_path, monkeypatch
):
    """bitsandbytes is told that the CPU is one on which it would repack its weights."""
    monkeypatch.setattr(bnb.nn.modules, "has_avx512bf16", lambda: True)
    task = on("llama", bits, fast_path=fast_path, lora={"init": False})
    vlm = built("llama", mixed("llama"), **task)
    vlm.model.train()
    before = gradients(vlm)
    vlm.model.eval()
    with torch.no_grad():
        torch.testing.assert_close(losses(vlm)["loss"][0], before[0])
    vlm.model.train()
    torch.testing.assert_close(gradients(vlm), before, atol=0, rtol=0)
    assert all(each.any() for each in before[1].values())


def test_only_frozen_layers_of_the_language_model_are_packed_and_none_is_kept_unpacked():
    lora = {"train_modules": ["**.1.mlp"], "targets": ["q_proj"]}
    vlm = built("qwen2_vl", mixed("qwen2_vl")[:3], **on("qwen2_vl", lora=lora))
    packed = [name for name, each in vlm.model.named_modules() if isinstance(each, QuantizedLinear)]
    assert len(packed) == 11 and all("language_model.layers" in name for name in packed)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each), lambda _: None):
        losses(vlm)
    assert sum(each.dtype == torch.uint8 for each in kept) == 9  # two inputs need no gradient
    assert not any(each.shape in ((24, 24), (12, 24), (24, 12)) for each in kept)


def test_a_run_resumes_exactly_predicts_as_scored_and_merges_into_the_original(caplog):
    records = [chat("U", "Yes"), chat("V", "YesYes")]
    task = on("llama", lora={"init": "pissa", "rank": 4, "train_modules": ["norm"]})
    task["model"]["new_tokens"] = ["Yes"]
    sections = {"train": {"steps": 4, "batch_size": 2}, "checkpoint": {"every": 2}}
    file = config("llama", records, records, task, optimizer={"lr": 0.03}, **sections)
    scores = modelyard.train(file, "whole")
    with crashing(4):
        modelyard.train(file, "broken")
    modelyard.train(file, "broken")
    assert_identical("whole", "broken")
    assert modelyard.evaluate("whole") == scores
    modelyard.export("whole", "adapter", "hf")
    modelyard.export("whole", "merged", "hf", merge=True)
    assert caplog.text.count("answers may shift") == 2
    base = stock_quantized("llama", **NF4)[0]
    base.resize_token_embeddings(264, mean_resizing=False)
    model = peft.PeftModel.from_pretrained(base, "adapter")
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False
    processor = transformers.AutoProcessor.from_pretrained("adapter")
    sums, counts = stock_losses(model, processor, records)
    assert sum(sums).item() / sum(counts) == pytest.approx(scores["val"]["loss"], rel=1e-5)
    answers = [stock_answer(model, processor, record) for record in records]
    for path in ("whole", "adapter"):
        found = modelyard.load(path).predict("val.jsonl")
        assert [each["answer"] for each in found] == answers
    original, merged = stock(tiny("llama"))[0], stock("merged")[0]
    original.resize_token_embeddings(264, mean_resizing=False)
    expected = peft.PeftModel.from_pretrained(original, "adapter").merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), expected.state_dict())
    assert modelyard.load("merged").predict(prompt="U")


@pytest.mark.parametrize(
    "options",
    [NF4 | {"bnb_4bit_quant_storage": torch.bfloat16}, {"load_in_8bit": True}],
    ids=["4", "8"],
)
def test_a_base_that_is_stored_quantised_trains_and_merges(options, caplog):
    records, base = mixed("idefics3")[:3], str(Path("base").absolute())
    model, processor = stock_quantized("idefics3", **options)
    for each in (model, processor):
        each.save_pretrained(base)
    task = {"model": base, "answers": None}
    with torch.no_grad():
        expected = sum(stock_losses(model, processor, records)[0])
        found = losses(built("idefics3", records, **task))["loss"][0]
    torch.testing.assert_close(found, expected)
    scores = modelyard.train(
        config("idefics3", records, records, task, train={"steps": 1}, **SGD), "run"
    )
    modelyard.export("run", "merged", "hf", merge=True)
    assert "exported at full size" in caplog.text
    sums, counts = stock_losses(*stock("merged"), records)
    assert sum(sums).item() / sum(counts) == pytest.approx(scores["val"]["loss"], rel=1e-5)
    with pytest.raises(InputError, match="quantised already"):
        opened("idefics3", records, model={"name": base, "quantize": 4})


def stored_as(kind, **stored):
    file = shutil.copytree(tiny(kind), Path("base")) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": stored}))
    return "base"


def in_words(numbers, bits, order):
    """Each run of numbers in a row as one int32, in which `order` goes from the lowest bits up."""
    runs = numbers.reshape(len(numbers), -1, len(order))[..., order]
    return (runs << torch.arange(0, 32, bits)).sum(-1).int()


@pytest.mark.parametrize(
    ("kind", "stored"),
    [
        ("qwen2_vl", {"quant_method": "gptq", "bits": 4}),
        ("qwen2", {"quant_method": "gptq", "bits": 8, "checkpoint_format": "gptq_v2"}),
        ("qwen2", {"quant_method": "awq", "bits": 4, "version": "GEMM"}),
    ],
)
def test_gptq_and_awq_bases_train_as_their_unpacked_weights_do(kind, stored):
    """The layouts are those that gptqmodel 7.7 writes."""
    bits, awq = stored["bits"], stored["quant_method"] == "awq"
    order = [0, 2, 4, 6, 1, 3, 5, 7] if awq else list(range(32 // bits))
    file = Path(stored_as(kind, group_size=8, **stored), "model.safetensors")
    tensors, plain = load_file(file), load_file(file)
    torch.manual_seed(0)
    for name in [n[:-6] for n in plain if re.search(r"layers.*(q|o|up|down)_proj.weight", n)]:
        outputs, inputs = tensors.pop(f"{name}weight").shape
        groups = (torch.arange(inputs) if awq else torch.randperm(inputs)) // 8
        codes = torch.randint(2**bits, (inputs, outputs))
        zeros = torch.randint(1, 2**bits, (inputs // 8, outputs))
        scales = ((torch.rand(zeros.shape) + 0.5) / 2**bits).half()
        plain[f"{name}weight"] = ((codes - zeros[groups]) * scales.float()[groups]).T.contiguous()
        words = in_words(codes, bits, order) if awq else in_words(codes.T, bits, order).T
        less = int(not awq and "checkpoint_format" not in stored)
        own = {"qweight": words, "qzeros": in_words(zeros - less, bits, order), "scales": scales}
        own |= {} if awq else {"g_idx": groups.int()}
        tensors |= {name + key: each.contiguous() for key, each in own.items()}
    save_file(tensors, file)
    save_file(plain, shutil.copytree(tiny(kind), Path("plain")) / file.name)
    found = []
    for base in ("plain", "base"):
        torch.manual_seed(0)
        vlm = built(kind, mixed(kind)[:3], model=base, lora={"init": False})
        found.append(gradients(vlm))
    torch.testing.assert_close(*found)
    assert sum(isinstance(each, QuantizedLinear) for each in vlm.model.modules()) == 8


@pytest.mark.parametrize(
    ("stored", "named"),
    [
        ({"quant_method": "fp8"}, "fp8"),
        ({"quant_method": "gptq", "bits": 3}, "gptq in 3 bits"),
        ({"quant_method": "awq", "version": "gemv"}, "awq in 4 bits and the format gemv"),
    ],
)
def test_other_quantised_bases_are_refused_by_name(stored, named):
    with pytest.raises(InputError, match=f"is quantised with {named}"):
        opened("llama", mixed("llama"), model=stored_as("llama", **stored))


def test_a_quantised_base_needs_adapters_and_bitsandbytes(monkeypatch):
    with pytest.raises(InputError, match="they need adapters"):
        opened("llama", mixed("llama"), **on("llama", lora=None))
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(InputError, match=r"needs bitsandbytes.*8bit"):
        opened("llama", mixed("llama"), **on("llama"))


def test_fused_experts_are_reported(caplog):
    vlm = built("qwen3_moe", mixed("qwen3_moe"), **on("qwen3_moe"))
    assert "fused experts" in caplog.text and gradients(vlm)[0].isfinite()


def test_bitsandbytes_cannot_reach_the_package_that_fetches_kernels(monkeypatch):
    Path("bitsandbytes.py").write_text(
        "try:\n  from kernels import get_kernel\nexcept ImportError:\n  get_kernel = None"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "bitsandbytes")
    monkeypatch.setitem(sys.modules, "kernels", kernels := type(sys)("kernels"))
    kernels.get_kernel = print
    assert import_bitsandbytes("A test").get_kernel is None
    assert sys.modules["kernels"] is kernels


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bits", "lora"),
    [(4, {"init": "pissa", "train_modules": ["connector"]}), (8, {"method": "dora"})],
)
def test_two_sharded_ranks_equal_one_process(bits, lora):
    records = mixed("idefics3")[:4]
    task = on("idefics3", bits, lora=lora, shuffle=False, answers={"max_new_tokens": 2})
    task["model"]["new_tokens"] = ["Add"]
    train = {"steps": 2, "batch_size": 2, "log_every": 1}
    file = config("idefics3", records, records[:3], task, train=train, **SGD)
    modelyard.train(file, "one")
    file["runtime"]["parallel"] = {"type": "fsdp", "recompute": True}
    Path("two.json").write_text(json.dumps(file))
    children.run("train", "two.json", "--out", "two", ranks=2).ok()
    assert_close("one", "two", 1e-4)
