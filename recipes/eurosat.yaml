task:
  type: classify
  data: eurosat
  model:
    name: resnet10t
    pretrained: false
    options: {channels: [32, 64, 128, 192]}   # a narrow ResNet: 64 px needs no more
  augment: {crop_scale: [0.7, 1.0], vflip: 0.5, rotate90: true}   # satellite tiles have no up
  label_smoothing: 0.1
train: {epochs: 30, batch_size: 32}
optimizer: {type: adamw, lr: 3e-3}
evaluation: {every: 5 epochs}
