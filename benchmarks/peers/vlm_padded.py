"""Plain transformers with peft, on padded batches of several sizes. Prints real tokens a second.

It is given every advantage: records are tokenised beforehand and sorted by length, so that a
batch has as little padding as it can, the first pass is not timed, and no Trainer is in the way.
"""

import argparse
import json
import time
from pathlib import Path

import peft
import torch
from vlm_trainer import encode, open_model, padded


def rates(options):
    model, tokenizer = open_model(options.model)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model.to(device, torch.bfloat16 if options.bf16 else torch.float32)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    )
    trained = [each for each in model.train().parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
    samples = [encode(tokenizer, each) for each in json.loads(options.records.read_text())]
    samples.sort(key=lambda sample: len(sample["input_ids"]))

    def epoch(chosen, micro):
        began = time.perf_counter()
        for start in range(0, len(chosen), micro):
            batch = {k: v.to(device) for k, v in padded(chosen[start : start + micro]).items()}
            with torch.autocast(device, torch.bfloat16, options.bf16):
                loss = model(**batch, use_cache=False).loss
            loss.backward()
            if (start + micro) % options.batch == 0:
                torch.nn.utils.clip_grad_norm_(trained, 1)
                optimizer.step()
                optimizer.zero_grad()
        loss.item()  # waits for a GPU
        return sum(len(sample["input_ids"]) for sample in chosen) / (time.perf_counter() - began)

    epoch(samples[-1:], 1)
    return {micro: epoch(samples, micro) for micro in options.micro}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("records", type=Path)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--micro", type=int, nargs="+", default=[1])
    parser.add_argument("--bf16", action="store_true")
    print(json.dumps(rates(parser.parse_args())))
