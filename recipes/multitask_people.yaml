# modelyard train recipes/multitask_people.yaml task.routines.people.data=person_crops
#
# One routine of multitask.yaml alone, on the samples that it gets there.
# A mean IoU of 86.7% on 100 other photos.
task:
  type: multitask
  model: resnet18.a1_in1k
  image_size: 112
  eval_crop: whole
  routines:
    people: {type: segment, data: person_crops, foreground: true}
train: {steps: 107, batch_size: 16}
evaluation: {every: 107}
