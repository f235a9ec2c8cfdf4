"""Lightning's Trainer in its barebones mode, which its docs give for speed."""

import flowers
import lightning
import timm
import torch

options = flowers.options()
dataset = flowers.images(options.data, "train")
loader = torch.utils.data.DataLoader(
    dataset,
    options.batch,
    shuffle=True,
    drop_last=True,
    num_workers=options.workers,
    persistent_workers=options.workers > 0,
    pin_memory=torch.cuda.is_available(),
)
curve = flowers.Curve(options, len(loader))


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = timm.create_model(options.model, True, num_classes=len(dataset.classes))
        self.net.to(memory_format=options.layout)

    def training_step(self, batch):
        logits = self.net(batch[0].contiguous(memory_format=options.layout))
        return torch.nn.functional.cross_entropy(logits, batch[1])

    def on_train_batch_end(self, *_):
        curve.after_step(self.net)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(
            self.parameters(), flowers.RATE, weight_decay=flowers.DECAY, fused=options.tuned
        )
        steps = flowers.EPOCHS * len(loader)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


precision = "bf16-mixed" if options.bf16 else "32-true"
trainer = lightning.Trainer(max_epochs=flowers.EPOCHS, precision=precision, barebones=True)
trainer.fit(Classifier(), loader)
curve.report()
