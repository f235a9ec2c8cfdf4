"""QLoRA against LoRA, and what a merge in bf16 loses, with SmolLM2 on chartqa's questions.

BENCH_QUESTIONS and BENCH_VAL set the numbers of records.
"""

import itertools
import json
import sys
from functools import cache
from pathlib import Path
from typing import Any

from harness import MODELYARD, main, measure
from results import ratio, record
from vlm import LLM, charts, ours, scratch, size, turns, written

_LINEAR_BYTES = """
import json, sys, torch
from modelyard.runs.weights import read_card
from modelyard.tasks.vlm.model import VlmModel, settings_of
from pathlib import Path
card = read_card(Path(sys.argv[1]))
model = VlmModel(settings_of(card), card).assemble(False, torch.bfloat16)
layers = [each.base_layer for each in model.modules() if hasattr(each, "base_layer")]
held = sum(t.nbytes for each in layers for t in (*each.parameters(), *each.buffers()))
print(json.dumps({"held": held, "bf16": sum(2 * n.in_features * n.out_features for n in layers)}))
"""
_MERGES = """
import json, sys, torch, transformers
def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
base, exact, rounded = map(load, sys.argv[1:4])
tokenizer, found = transformers.AutoTokenizer.from_pretrained(sys.argv[2]), {}
chats = [each["messages"] for each in json.load(open(sys.argv[4]))]
torch.set_grad_enabled(False)
for name, model in (("fp32", exact), ("bf16", rounded)):
    losses = []
    for chat in chats:
        ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"][:, :-1]
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)
        start = len(prompt["input_ids"])
        logits = model(ids).logits[0, start - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, ids[0, start:], reduction="none")
    found[name] = float(sum(losses) / len(losses))
error = update = lost = changed = 0
for old, new, kept in zip(base.parameters(), exact.parameters(), rounded.parameters()):
    error += float((kept - new).square().sum())
    update += float((new - old).square().sum())
    lost += int(((kept == old) & (new != old)).sum())
    changed += int((new != old).sum())
print(json.dumps(found | {"error": (error / update) ** 0.5, "lost": lost / changed}))
"""


def questions(data: Path, split: str, count: int) -> Path:
    records = itertools.islice(itertools.chain(*charts(data, split)), count)
    return written([{"messages": turns([each])} for each in records])


@cache
def validation(data: Path) -> Path:
    return questions(data, "val", size("VAL", 96))


@cache
def trained(data: Path, quantize: str) -> tuple[Path, Any]:
    settings = [f"task.model.quantize={quantize}", f"task.data.val={validation(data)}"]
    settings += [
        "task.answers={before: false, limit: 1, max_new_tokens: 1}",
        "evaluation.every=999",
    ]
    records, out = questions(data, "train", size("QUESTIONS", 192)), scratch()
    return out, ours(LLM, records, *settings, "optimizer.lr=3e-4", out=out)


def qlora(data: Path) -> None:
    """one epoch of LoRA on a 4-bit base, and on the published one"""
    losses = {}
    for name, quantize in (("LoRA", "null"), ("4 bits", "4")):
        out, run = trained(data, quantize)
        loss = json.loads((out / "run.json").read_text())["results"]["val"]["loss"]
        losses[name] = record(f"{name}: validation loss", "", loss)
        record(f"{name}: training", "tokens/s", run.result["tokens_per_second"])
        record(f"{name}: peak memory", "MB", run.peak_mb)
    ratio("validation loss over LoRA's", losses["4 bits"] / losses["LoRA"], "under 1.05")
    found = measure(sys.executable, "-c", _LINEAR_BYTES, out).result
    ratio("linear layers' bytes over bf16", found["held"] / found["bf16"], "under 0.3")


def merge(data: Path) -> None:
    """that LoRA run, merged in fp32 and in bf16; both scored in fp32 by plain transformers"""
    run, folders = trained(data, "null")[0], {"fp32": scratch(), "bf16": scratch()}
    for dtype, to in folders.items():
        measure(*MODELYARD, "export", run, "--to", to, "--format=hf", "--merge", "--dtype", dtype)
    found = measure(sys.executable, "-c", _MERGES, LLM, *folders.values(), validation(data)).result
    for dtype in folders:
        record(f"{dtype}: validation loss", "", found[dtype])
    record("rounding error, of the update's norm", "%", 100 * found["error"])
    record("updated weights that round back to the base's", "%", 100 * found["lost"])


if __name__ == "__main__":
    main(qlora, merge)
