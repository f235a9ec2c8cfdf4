"""fastai's `fine_tune`: one epoch for its head and BatchNorm, then two for everything.

Without scores it is timed for equal arithmetic, and so trains everything from the first step.
"""

import flowers
from fastai.vision import all as fastai

options = flowers.options()
fastai.set_seed(options.seed)
loaders = fastai.ImageDataLoaders.from_folder(
    options.data,
    valid="val",
    bs=options.batch,
    item_tfms=[fastai.RandomResizedCrop(flowers.SIZE, min_scale=0.35), fastai.FlipItem()],
    num_workers=options.workers,
)
curve = flowers.Curve(options, len(loaders.train))


class Scoring(fastai.Callback):
    def before_batch(self):
        self.learn.xb = tuple(x.contiguous(memory_format=options.layout) for x in self.xb)

    def after_batch(self):
        curve.after_step(self.model)

    def before_validate(self):
        raise fastai.CancelValidException  # the curve scores it, as it does the other peers


learner = fastai.vision_learner(loaders, options.model, cbs=Scoring())
learner.model.to(memory_format=options.layout)
if options.bf16:
    learner.to_bf16()
with learner.no_bar(), learner.no_logging():
    if options.scores == "none":
        learner.unfreeze()
        learner.fit_one_cycle(flowers.EPOCHS)
    else:
        learner.fine_tune(flowers.EPOCHS - 1)
curve.report()
