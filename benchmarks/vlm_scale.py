"""The vlm task on random Qwen3.5 models: its speed, and what two ranks save.

BENCH_TEXTS sets the number of records, and BENCH_REPEATS the turns of `packed`.
"""

import itertools
import json
import random
import sys
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from harness import HERE, MODELYARD, SMOKE, hardware, main, measure, peer
from results import ratio, record
from vlm import BATCH, LLM, charts, scratch, size, turns, written

# Half the widths of Qwen3.5's 0.8B, with its sizes of heads, and two thirds of its layers.
DENSE = {
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 4 if SMOKE else 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "tie_word_embeddings": True,
}
MIXTURE = {key: value for key, value in DENSE.items() if key != "intermediate_size"} | {
    "num_hidden_layers": 4,
    "num_key_value_heads": 2,
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
}
TWO_RANKS = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


def random_model(kind: str, **sizes: Any) -> Path:
    """A model with SmolLM2's tokenizer, since Qwen's vocabulary alone would take 127M weights."""
    folder, tokenizer = scratch(), hf.AutoTokenizer.from_pretrained(LLM)
    hf.logging.disable_progress_bar()
    hf.set_seed(0)
    config = hf.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **sizes)
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    record("parameters", "million", model.num_parameters() / 1e6)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def conversations(data: Path, count: int) -> Path:
    """Each has 1 to 24 of chartqa's questions, without the charts."""
    questions = itertools.cycle(itertools.chain.from_iterable(charts(data, "train")))
    lengths = random.Random(0).choices([1, 1, 2, 3, 5, 8, 12, 24], k=count)
    return written([{"messages": turns(list(itertools.islice(questions, n)))} for n in lengths])


def settings(model: Path, records: Path, **task: Any) -> Path:
    task = {"type": "vlm", "model": str(model), "data": {"train": str(records)}, **task}
    task["data"]["val_fraction"] = 0
    train = {"epochs": 1, "batch_size": BATCH}
    return written({"task": task, "train": train, "optimizer": {"clip_norm": 1}})


def packed(data: Path) -> None:
    """real tokens in LoRA training of a Qwen3.5, on conversations of mixed lengths"""
    model, records = random_model("qwen3_5_text", **DENSE), conversations(data, size("TEXTS", 16))
    command = [*peer("vlm_padded.py"), model, records, f"--batch={BATCH}"]
    command += ["--bf16"] * (hardware()["precision"] == "bf16")
    rounds = []
    for _ in range(1 if SMOKE else size("REPEATS", 1)):
        found = measure(*command, "--micro", *([2] if SMOKE else [1, 2, 4])).result
        found = {f"transformers, sorted batches of {n}": rate for n, rate in found.items()}
        measure(*MODELYARD, "train", settings(model, records), "--out", out := scratch())
        speed = json.loads((out / "run.json").read_text())["speed"]
        rounds.append(found | {"modelyard": speed["tokens_per_second"]})
    rates = {name: record(name, "tokens/s", *(each[name] for each in rounds)) for name in rounds[0]}
    ratio("speed over the fastest", rates.pop("modelyard") / max(rates.values()), "1.5")


def held(config: Path, what: str, parallel: str) -> None:
    """Compare one step in fp32 on one process and on two ranks."""
    command = [HERE / "held.py", "train", config, "train={steps: 1, epochs: null}"]
    command += [f"train.batch_size={BATCH}", f"train.micro_batch_size={BATCH}"]
    command += ["runtime.precision=fp32", "runtime.device=cpu"]
    one = measure(sys.executable, *command).result[what]
    two = measure(sys.executable, *TWO_RANKS, *command, f"runtime.parallel={parallel}").result[what]
    record("one process", "MB", one / 1e6)
    record(f"the fuller of two ranks, {parallel}", "MB", two / 1e6)
    ratio("over one process", two / one, "under 0.6")


def experts(data: Path) -> None:
    """the bytes of a Qwen3.5-MoE's experts on a rank"""
    config = settings(random_model("qwen3_5_moe_text", **MIXTURE), conversations(data, BATCH))
    held(config, "experts", "{type: fsdp, expert_size: 2}")


def activations(data: Path) -> None:
    """the bytes that a rank saves for the backward pass of a Qwen3.5's row, under LoRA"""
    model = random_model("qwen3_5_text", **DENSE | {"num_hidden_layers": 4})
    held(settings(model, conversations(data, BATCH)), "activations", "{sequence_size: 2}")


if __name__ == "__main__":
    main(packed, experts, activations)
