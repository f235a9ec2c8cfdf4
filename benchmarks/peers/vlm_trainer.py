"""Hugging Face Trainer with peft, on the records that benchmarks/vlm.py writes. Prints JSON.

It is given every advantage: records and images are processed once, before training, and it
neither evaluates nor writes checkpoints.
"""

import argparse
import functools
import json
import time
from pathlib import Path

import peft
import torch
import transformers as hf
from PIL import Image
from stopwatch import Stopwatch

LOADING = {"dtype": torch.float32, "use_kernels": False}
PROJECTIONS = r".*(text_model|^model)\.layers\.\d+\.\w+\.\w+_proj"


def open_model(name):
    if "VLM" not in name:
        model = hf.AutoModelForCausalLM.from_pretrained(name, **LOADING)
        return model, hf.AutoTokenizer.from_pretrained(name)
    processor = hf.AutoProcessor.from_pretrained(name)
    processor.image_processor.do_image_splitting = False
    return hf.AutoModelForImageTextToText.from_pretrained(name, **LOADING), processor


@functools.cache
def picture(processor, path):
    """The text of an image's tokens, and its pixels, with transparent parts white."""
    image = Image.open(path).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    output = processor(text="<image>", images=[image], return_tensors="pt")
    return processor.decode(output["input_ids"][0]), output["pixel_values"][0]


def encode(processor, record, prompt=False):
    """The model's own chat template, with the replies as labels."""
    tokenizer, sample = getattr(processor, "tokenizer", processor), {}
    messages, slot = record["messages"], "<image>"
    if "images" in record:
        slot, sample["pixel_values"] = picture(processor, record["images"][0])
        first = [{"type": "image"}, {"type": "text", "text": messages[0]["content"][7:]}]
        messages = [{"role": "user", "content": first}, *messages[1:]]
    ids, labels, done = [], [], 0
    for end in range(1, len(messages) + (not prompt)):
        asking = messages[end - 1]["role"] == "user"
        text = processor.apply_chat_template(
            messages[:end], add_generation_prompt=asking, tokenize=False
        )
        new = tokenizer.encode(text[done:].replace("<image>", slot), add_special_tokens=False)
        ids, labels, done = ids + new, labels + ([-100] * len(new) if asking else new), len(text)
    return {"input_ids": ids[:2048], "labels": labels[:2048], **sample}


def padded(samples):
    def column(name, filler):
        rows = [torch.tensor(sample[name]) for sample in samples]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=filler)

    ids = column("input_ids", -1)
    batch = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}
    if "pixel_values" in samples[0]:
        batch["pixel_values"] = torch.stack([sample["pixel_values"] for sample in samples])
    return batch | {"labels": column("labels", -100)}


class Timer(hf.TrainerCallback):
    def __init__(self, batch):
        self.batch, self.watch = batch, Stopwatch()

    def on_step_end(self, *_, **__):
        self.watch.after_step()
        self.watch.exit_if_done(self.batch)


def train(options):
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would build a kernel for each new length.
    model, processor = open_model(options.model)
    model.to(torch.bfloat16 if options.bf16 else torch.float32)  # peft keeps its adapters in fp32
    model.config.use_cache = model.config.get_text_config().use_cache = False
    hf.set_seed(0)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=8, lora_alpha=16, target_modules=PROJECTIONS)
    )
    began = time.perf_counter()
    samples = [encode(processor, each) for each in json.loads(options.records.read_text())]
    micro = options.micro or options.batch
    arguments = hf.TrainingArguments(
        "output",
        num_train_epochs=options.epochs,
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=options.batch // micro,
        learning_rate=options.lr,
        lr_scheduler_type="cosine",
        optim="adamw_torch_fused",
        bf16=options.bf16,
        use_cpu=not torch.cuda.is_available(),
        train_sampling_strategy="group_by_length" if options.grouped else "random",
        remove_unused_columns=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **({"activation_checkpointing": True} if options.recompute else {}),
    )
    collate = hf.DataCollatorWithFlattening() if options.flattened else padded
    outcome = hf.Trainer(
        model, arguments, collate, samples, callbacks=[Timer(options.batch)]
    ).train()
    seconds = time.perf_counter() - began
    model.save_pretrained(options.out)
    tokens = options.epochs * sum(len(sample["input_ids"]) for sample in samples)
    rate = tokens / outcome.metrics["train_runtime"]
    return {"seconds": seconds, "tokens_per_second": rate, "loss": outcome.training_loss}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("records", type=Path)
    parser.add_argument("--out", default="adapter")
    parser.add_argument("--lr", type=float, default=5e-4)
    for name, default in (("epochs", 1), ("batch", 8), ("micro", None)):
        parser.add_argument(f"--{name}", type=int, default=default)
    for name in ("bf16", "grouped", "flattened", "recompute"):
        parser.add_argument(f"--{name}", action="store_true")
    print(json.dumps(train(parser.parse_args())))
