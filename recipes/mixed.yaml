# modelyard pairs mixed objects textures --to mixed --per-object 6 --held-out 72
# modelyard train recipes/mixed.yaml task.data=mixed
#
# One operator that paints an object with a texture, or puts it in front of one, as a text says.
# Among 576 targets of other objects and textures it retrieves 56.8%, and its linear shortcut alone
# 43.2%. About 14 minutes on one thread of an AMD EPYC with bf16, nearly all for encoding.
task:
  type: operator
  data: mixed
  encoder: google/siglip-base-patch16-224
  model: {name: new, layers: 2, width: 256, heads: 4, shortcut: true}
  views: 1
  condition_noise: 1
  sampling: {steps: 1, guidance: 2}   # one step gives the mean result
train: {steps: 1500, batch_size: 32, log_every: 50}
optimizer: {type: adamw, lr: 1e-3}
evaluation: {every: 250, final: best}
