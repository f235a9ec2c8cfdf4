# modelyard train recipes/multitask_textures.yaml task.routines.textures.data=textures
#
# One routine of multitask.yaml alone, on the samples that it gets there.
# 77.5% on 40 other images.
task:
  type: multitask
  model: resnet18.a1_in1k
  image_size: 112
  eval_crop: whole
  routines:
    textures: {type: classify, data: textures}
train: {steps: 26, batch_size: 16}
evaluation: {every: 26}
