# modelyard train recipes/probe.yaml task.data=eurosat init_from=pretrained
#
# A linear probe on the frozen backbone of simclr.yaml, which gets 81.3% of 1,000 EuroSAT tiles.
# Without init_from, the backbone's weights are random, and it gets 70.2%.
task:
  type: classify
  data: eurosat
  model: {name: resnet10t, pretrained: false, options: {channels: [32, 64, 128, 192]}}
  image_size: 64
  tune: head
  solve_head: true
  head: ridge   # linear, with a penalty from cross-validation
  features: pooled
train: {steps: 0}
