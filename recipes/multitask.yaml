# modelyard train recipes/multitask.yaml task.routines.flowers.data=flowers \
#   task.routines.textures.data=textures task.routines.people.data=person_crops
#
# One backbone for two classifiers and a segmenter.
# Flowers 83.6%, textures 75.0%, and a mean IoU of 85.7%; docs/multitask.md has each one alone.
task:
  type: multitask
  model: resnet18.a1_in1k
  image_size: 112
  sampler: size
  routines:
    flowers: {type: classify, data: flowers}
    textures: {type: classify, data: textures}
    people: {type: segment, data: person_crops, foreground: true}
train: {steps: 240, batch_size: 16}
evaluation: {every: 80}
