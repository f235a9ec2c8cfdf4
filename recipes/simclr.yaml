# modelyard train recipes/simclr.yaml task.data=eurosat --out pretrained
#
# SimCLR on 2,700 EuroSAT tiles (Helber, Bischke, Dengel and Borth), without their labels.
# probe.yaml then gets 81.3% of 1,000 other tiles, and 70.2% on random weights. About seven minutes
# on one thread of an AMD EPYC with bf16.
task:
  type: contrastive
  data: eurosat
  model: {name: resnet10t, pretrained: false, options: {channels: [32, 64, 128, 192]}}
  image_size: 64
  probe: false
  projection: {layers: 2}
  temperature: 0.2
  # Tiles have no up, and their colours tell much, so those are changed only a little.
  augment: {crop_scale: [0.2, 1], vflip: 0.5, rotate90: true, color: 0.2, blur: 0}
train: {epochs: 30, batch_size: 64}
optimizer: {type: adamw, lr: 3e-3}
evaluation: {every: 10 epochs}
