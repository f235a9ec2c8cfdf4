# modelyard train recipes/multitask_flowers.yaml task.routines.flowers.data=flowers
#
# One routine of multitask.yaml alone, on the samples that it gets there.
# 83.6% on 250 other photos.
task:
  type: multitask
  model: resnet18.a1_in1k
  image_size: 112
  eval_crop: whole
  routines:
    flowers: {type: classify, data: flowers}
train: {steps: 107, batch_size: 16}
evaluation: {every: 107}
