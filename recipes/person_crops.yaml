# modelyard train recipes/person_crops.yaml task.data=person_crops
#
# A thin inpainting GAN on 899 street-fashion crops (Yang, Luo and Lin), at 72x40.
# DINOv2 KID 10.8 on 100 others, where OpenCV's inpainting, a mean fill and the anonymiser's blur
# get about 24, in 14.5 minutes of one AMD EPYC core's time. Its people are rough figures.
task:
  type: anonymize
  data: person_crops
  image_size: [72, 40]   # a quarter of FDH's size each way
  generator: {width: 8, max_multiplier: 4, z_size: 64, w_size: 64}
  discriminator: {width: 8, max_multiplier: 4}
  loss: {r1: 0.3, reconstruction: 4}   # the usual loss alone needs millions of images
  metrics: {during: [], final: [kid_dinov2, fd_dinov2, diversity_dinov2]}
train: {steps: 3600, batch_size: 4, log_every: 50}
optimizer: {lr: 0.008}   # four times the usual rate, for so short a run
schedule: {type: linear, warmup: 0, floor: 0.25}
evaluation: {every: 400}
