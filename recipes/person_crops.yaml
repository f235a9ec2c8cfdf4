# modelyard train recipes/person_crops.yaml task.data=person_crops
#
# A thin inpainting GAN on 899 street-fashion crops (Yang, Luo and Lin), at 72x40.
# DINOv2 KID 5.1 on 100 others, where OpenCV's inpainting, a mean fill and the anonymiser's blur
# get about 24, in about 20 minutes on one thread of an AMD EPYC. Its people are rough figures.
task:
  type: anonymize
  data: person_crops
  image_size: [72, 40]   # a quarter of FDH's size each way
  generator: {width: 8, max_multiplier: 8, z_size: 64, w_size: 64}
  discriminator:
    projected:
      backbones: [{name: resnet18.a1_in1k, size: [144, 80], stages: 3}]   # not DINOv2, which scores
      width: 32
      head_width: 64
      augment: []
  loss: {reconstruction: 0.5, feature_matching: 2}   # both speed up so short a run
  metrics: {during: [], final: [kid_dinov2, fd_dinov2, diversity_dinov2]}
train: {steps: 3600, batch_size: 8, log_every: 50}
optimizer: {lr: 0.004}   # twice the usual rate
schedule: {type: linear, warmup: 0, floor: 0.25}
evaluation: {every: 600}
