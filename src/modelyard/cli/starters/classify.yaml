# An image classifier. Paths count from this file, and `modelyard convert FILE` shows every key.
task:
  type: classify
  data: photos                    # a folder for each class, perhaps under train/ and val/; or a CSV
  model: facebook/dinov2-small    # or any timm name, such as resnet18.a1_in1k
  tune: auto                      # what is trained: head, last:2 or full
  # image_size: 224               # 168 for the default model, else the model's own
train:
  batch_size: 32
  # epochs: 10                    # by default the task chooses
# optimizer: {lr: 1e-4}
