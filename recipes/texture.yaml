# modelyard pairs texture objects textures --to texture
# modelyard train recipes/texture.yaml task.data=texture
#
# An object in a texture's material, from 273 pairs. Among 144 targets of other objects and textures
# it retrieves 56.3%; the object alone 11.1%, the texture 14.6%, their mean 34.0%. About nine
# minutes of one AMD EPYC core's time, all but half a minute of it for encoding.
task:
  type: operator
  data: texture   # its tables name each input, so that an image in several pairs is encoded once
  encoder: google/siglip-base-patch16-224
  model: {name: new, layers: 2, width: 128, heads: 4, shortcut: true}
  views: 1
  condition_noise: 1
  sampling: {steps: 1, guidance: 2}   # one step gives the mean result
train: {steps: 500, batch_size: 16, log_every: 50}
optimizer: {type: adamw, lr: 1e-4}
evaluation: {every: 100, final: best}
