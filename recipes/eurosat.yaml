# modelyard train recipes/eurosat.yaml task.data=eurosat
#
# From scratch on a tenth of EuroSAT (Helber, Bischke, Dengel and Borth): 2,700 tiles of 64 px.
# 90.9% on 1,000 other tiles, in under ten minutes of one AMD EPYC core's time, with one thread.
task:
  type: classify
  data: eurosat
  model:
    name: resnet10t
    pretrained: false
    options: {channels: [32, 64, 128, 192]}   # a narrow ResNet: 64 px needs no more
  augment: {crop_scale: null, vflip: 0.5, rotate90: true}   # tiles have no up, and one scale
  label_smoothing: 0.1
train: {epochs: 30, batch_size: 32}
optimizer: {type: adamw, lr: 3e-3}
evaluation: {every: 5 epochs}
