"""timm's own loader, model, optimiser and schedule in a plain loop."""

import flowers
import timm
import torch
from timm.data import create_dataset, create_loader, resolve_model_data_config
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler

options = flowers.options()
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.backends.cudnn.benchmark = True  # as in timm's train.py
dataset = create_dataset("", options.data, "train")
classes = len(dataset.reader.class_to_idx)
model = timm.create_model(options.model, pretrained=not options.random, num_classes=classes)
model.to(device, memory_format=options.layout)
loader = create_loader(
    dataset,
    batch_size=options.batch,
    is_training=True,
    scale=(0.35, 1.0),
    color_jitter=None,
    num_workers=options.workers,
    persistent_workers=options.workers > 0,
    device=device,
    **resolve_model_data_config(model),
)
extra = {"fused": True} if options.tuned else {}
optimizer = create_optimizer_v2(
    model, "adamw", lr=flowers.RATE, weight_decay=flowers.DECAY, **extra
)
schedule = CosineLRScheduler(optimizer, flowers.EPOCHS * len(loader), t_in_epochs=False)
forward = torch.compile(model) if options.compile else model
curve = flowers.Curve(options, len(loader))

for images, labels in (batch for _ in range(flowers.EPOCHS) for batch in loader):
    with torch.autocast(device.type, torch.bfloat16, enabled=options.bf16):
        logits = forward(images.contiguous(memory_format=options.layout))
        loss = torch.nn.functional.cross_entropy(logits, labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    curve.after_step(model)
    schedule.step_update(curve.step)
curve.report()
