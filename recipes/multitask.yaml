# modelyard train recipes/multitask.yaml task.routines.flowers.data=flowers \
#   task.routines.textures.data=textures task.routines.people.data=person_crops
#
# One backbone for two classifiers and a segmenter.
# Result: TODO(lead)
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
