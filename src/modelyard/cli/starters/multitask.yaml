# Several heads on one backbone. Paths count from this file, and `modelyard convert FILE` shows
# every key.
task:
  type: multitask
  model: resnet18.a1_in1k    # any timm name
  image_size: 224
  training: interleaved      # one routine in a step; joint takes them all
  routines:                  # the names are yours; each has a head and its own data
    kind: {type: classify, data: photos}       # a folder for each class
    outline: {type: segment, data: outlines}   # images/ and masks/
    # tags: {type: multilabel, data: tags.csv}
    # size: {type: regress, data: sizes.csv}
train:
  batch_size: 16
  epochs: 5                  # passes over the first routine's data
