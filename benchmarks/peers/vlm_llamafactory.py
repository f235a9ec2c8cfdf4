"""LLaMA-Factory on SmolVLM, with the records and the settings of vlm_trainer.py.

It has no template or plugin for SmolVLM, so the smallest ones are registered here. They write the
model's own text, and process each image once, which its own plugins do again at every step.
"""

import argparse
import json
from pathlib import Path

import torch
import transformers as hf
from llamafactory.data.formatter import EmptyFormatter, StringFormatter
from llamafactory.data.mm_plugin import BasePlugin
from llamafactory.data.template import register_template
from llamafactory.model.model_utils.visual import _register_composite_model
from llamafactory.train.tuner import run_exp
from vlm_trainer import picture


class SmolVlmPlugin(BasePlugin):
    def process_messages(self, messages, images, videos, audios, processor):
        processor.image_processor.do_image_splitting = False
        tokens, _ = picture(processor, images[0])
        return [each | {"content": each["content"].replace("<image>", tokens)} for each in messages]

    def get_mm_inputs(self, images, *others):
        processor = others[-1]
        return {"pixel_values": torch.stack([picture(processor, path)[1] for path in images])}


class InFp32(hf.TrainerCallback):
    """LLaMA-Factory keeps the checkpoint's bf16, which is slow on a CPU that lacks it."""

    def on_train_begin(self, *_, model, **__):
        model.float()


def register():
    register_template(
        "smolvlm",
        format_prefix=EmptyFormatter(slots=["<|im_start|>"]),
        format_user=StringFormatter(slots=["User:{{content}}<end_of_utterance>\nAssistant:"]),
        format_assistant=StringFormatter(slots=[" {{content}}<end_of_utterance>\n"]),
        mm_plugin=SmolVlmPlugin("<image>", None, None),
    )
    parts = ["model.connector"], ["vision_model"], ["text_model", "lm_head"]
    _register_composite_model("idefics3", *parts)


def train(options):
    entry = {"file_name": str(options.records), "formatting": "sharegpt"}
    entry["columns"] = {"messages": "messages", "images": "images"}
    entry["tags"] = {f"{tag}_tag": tag for tag in ("role", "content", "user", "assistant")}
    Path("dataset_info.json").write_text(json.dumps({"charts": entry}))
    micro = options.micro or options.batch
    keys = {
        "model_name_or_path": options.model,
        "do_train": True,
        "template": "smolvlm",
        "dataset": "charts",
        "dataset_dir": ".",
        "lora_rank": 8,
        "lora_alpha": 16,
        "num_train_epochs": options.epochs,
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": options.batch // micro,
        "learning_rate": options.lr,
        "lr_scheduler_type": "cosine",
        "optim": "adamw_torch_fused",
        "bf16": options.bf16,
        "use_cpu": not torch.cuda.is_available(),
        "train_sampling_strategy": "group_by_length" if options.grouped else "random",
        "disable_gradient_checkpointing": True,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "output_dir": options.out,
    }
    run_exp(keys, [] if options.bf16 else [InFp32()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("records", type=Path)
    parser.add_argument("--out", default="adapter")
    parser.add_argument("--lr", type=float, default=5e-4)
    for name, default in (("epochs", 1), ("batch", 8), ("micro", None)):
        parser.add_argument(f"--{name}", type=int, default=default)
    for name in ("bf16", "grouped"):
        parser.add_argument(f"--{name}", action="store_true")
    register()
    train(parser.parse_args())
