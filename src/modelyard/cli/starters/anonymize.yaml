# A generator that repaints people, for `modelyard anonymize --run RUN`. Paths count from this file,
# and `modelyard convert FILE` shows every key.
task:
  type: anonymize
  data:
    train: crops               # from: modelyard pack PHOTOS --to crops --crops 288x160
    boxes: 0.5                 # half of the holes are boxes, as the default detector gives
  image_size: [72, 40]         # height and width; the published 288x160 needs GPUs
  generator: {width: 16}       # 64 as published
  discriminator: {width: 16}   # 80 as published
  loss: {reconstruction: 4}    # steadies a short run, and costs variety
train:
  batch_size: 16
  steps: 20000
evaluation: {every: 1000}
