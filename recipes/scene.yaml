# modelyard pairs scene objects --to scene
# modelyard train recipes/scene.yaml task.data=scene
#
# An object in front of a background, from 273 pairs. Among 144 targets of other objects and
# backgrounds it retrieves 91.0%; either input alone 16.7%, their mean 70.8%. About nine minutes of
# one AMD EPYC core's time, all but half a minute of it for encoding.
task:
  type: operator
  data: scene   # its tables name each input, so that an image in several pairs is encoded once
  encoder: google/siglip-base-patch16-224
  model: {name: new, layers: 2, width: 128, heads: 4, shortcut: true}
  views: 1
  condition_noise: 1
  # One step gives the mean result. The background fills most of a target, so the object needs help.
  sampling: {steps: 1, emphasis: {object: 2}}
train: {steps: 500, batch_size: 16, log_every: 50}
optimizer: {type: adamw, lr: 1e-4}
evaluation: {every: 100, final: best}
