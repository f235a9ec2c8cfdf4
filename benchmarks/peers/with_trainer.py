"""Hugging Face Trainer, with no clipping, logging or checkpoints."""

import flowers
import torch
import transformers as hf

options = flowers.options()
dataset = flowers.images(options.data, "train")
curve = flowers.Curve(options, len(dataset) // options.batch)
model = hf.AutoModelForImageClassification.from_pretrained(
    f"timm/{options.model}", num_labels=len(dataset.classes), ignore_mismatched_sizes=True
).to(memory_format=options.layout)


class Scoring(hf.TrainerCallback):
    def on_step_end(self, *_, **__):
        curve.after_step(model)


def collate(samples):
    pixels, labels = torch.utils.data.default_collate(samples)
    return {"pixel_values": pixels.contiguous(memory_format=options.layout), "labels": labels}


arguments = hf.TrainingArguments(
    "output",
    num_train_epochs=flowers.EPOCHS,
    per_device_train_batch_size=options.batch,
    learning_rate=flowers.RATE,
    weight_decay=flowers.DECAY,
    lr_scheduler_type="cosine",
    optim="adamw_torch_fused",
    max_grad_norm=0,
    bf16=options.bf16,
    use_cpu=not torch.cuda.is_available(),
    dataloader_drop_last=True,
    dataloader_num_workers=options.workers,
    dataloader_persistent_workers=options.workers > 0,
    seed=options.seed,
    remove_unused_columns=False,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
hf.Trainer(model, arguments, collate, dataset, callbacks=[Scoring()]).train()
curve.report()
