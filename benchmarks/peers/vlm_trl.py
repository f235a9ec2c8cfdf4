"""TRL's DPOTrainer with peft, on the pairs that benchmarks/vlm_preferences.py writes. Prints JSON.

It neither evaluates nor writes checkpoints, and does not recompute activations unless told to.
"""

import argparse
import json
from pathlib import Path

import datasets
import peft
import torch
import trl
from PIL import Image
from vlm_trainer import PROJECTIONS, open_model


def example(pair):
    image = Image.open(pair["images"][0]).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    question = pair["messages"][0]["content"].removeprefix("<image>")
    sides = {
        side: [{"role": "assistant", "content": pair[side]}] for side in ("chosen", "rejected")
    }
    return {"images": [image], "prompt": [{"role": "user", "content": question}], **sides}


def train(options):
    model, processor = open_model(options.model)
    model.to(torch.bfloat16 if options.bf16 else torch.float32)
    arguments = trl.DPOConfig(
        "output",
        num_train_epochs=options.epochs,
        per_device_train_batch_size=options.micro,
        gradient_accumulation_steps=options.batch // options.micro,
        learning_rate=options.lr,
        lr_scheduler_type="cosine",
        optim="adamw_torch_fused",
        bf16=options.bf16,
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=options.recompute,
        train_sampling_strategy="sequential",
        max_length=None,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    pairs = json.loads(options.records.read_text())
    trainer = trl.DPOTrainer(
        model,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(list(map(example, pairs))),
        processing_class=processor,
        peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules=PROJECTIONS),
    )
    trainer.train()
    steps = [each for each in trainer.state.log_history if "loss" in each]
    return {"losses": [each["loss"] for each in steps], "chosen": steps[0]["logps/chosen"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("records", type=Path)
    parser.add_argument("--lr", type=float, default=5e-4)
    for name, default in (("epochs", 1), ("batch", 8), ("micro", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    for name in ("bf16", "recompute"):
        parser.add_argument(f"--{name}", action="store_true")
    print(json.dumps(train(parser.parse_args())))
