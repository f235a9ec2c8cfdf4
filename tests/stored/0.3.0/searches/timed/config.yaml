version: 1
seed: 0
init_from:
task:
  type: classify
  model:
    name: stored/backbone
    pretrained: true
    dropout: 0.0
    options: {}
    mean:
    std:
  tune: head
  solve_head: true
  head: best
  features: best
  head_l2: 10.0
  audit: true
  calibrate: true
  unknown: 0.05
  freeze_batchnorm: true
  image_size: 32
  geometry: standard
  eval_crop: 1.0
  jpeg_draft: train
  window:
  transform:
  l2:
  data:
    group_pattern:
    group_column:
    exclude:
    fold:
    path_column:
    images:
    label_columns: []
    train: ../../data/many
    val:
    test:
    val_fraction: 0.2
    on_error: skip
    scan: auto
    label_column:
    label_pattern:
    num_classes:
    train_count:
    val_count:
    label_offset:
    train_split:
    val_split:
  decode_size: 32
  augment:
    crop_scale:
    - 0.35
    - 1.0
    crop_ratio:
    - 0.75
    - 1.3333333333333333
    hflip: 0.5
    vflip: 0.0
    rotate90: false
    randaugment:
    policy:
    color: 0.0
    brightness: multiply
    blur: 0.0
    mixup:
    cutmix:
    start_size:
  label_smoothing: 0.0
  smooth_eval_loss: false
  log_accuracy: false
  log_top5: false
  class_weights:
  teacher:
train:
  epochs:
  steps: 0
  time:
  batch_size: 32
  batch_sizes: {}
  micro_batch_size:
  log_every: 10
  ema:
  recovery:
optimizer:
  type: adamw
  lr: 0.001
  weight_decay: 0.05
  no_decay:
  - biases
  - norms
  no_adaptation:
  momentum:
  nesterov:
  betas:
  eps:
  options: {}
  clip_value:
  clip_tensor_norm:
  clip_norm:
  lookahead: false
  lr_scale: {}
optimizers: {}
schedule:
  type: cosine
  warmup: 0.1
  warmup_from: 0.0
  warmup_to: peak
  warmup_power:
  start:
  end:
  floor: 0.0
  power:
  gamma:
  milestones: []
  values: []
  staircase: false
  cycle: false
  cooldown:
  ceiling:
evaluation:
  every: "1 epoch"
  limit:
  sets: {}
  metric:
  goal: auto
  patience:
  final: best
privacy:
checkpoint:
  every: "10m"
  keep: 3
  keep_best: 1
tracking:
  to: []
  project: modelyard
  weight_images: false
runtime:
  device: auto
  precision: fp32
  workers: auto
  threads: auto
  compile: auto
  convolution: auto
  deterministic: false
  tf32: false
  profile:
  parallel:
    type: ddp
    shard_size:
    expert_size: 1
    sequence_size: 1
    units: []
    param_dtype:
    reduce_dtype: fp32
    reduce_every: step
    cpu_offload: false
    meta_init: false
    recompute: false
    offload_activations: false
    sync_batchnorm: false
    timeout: 15
