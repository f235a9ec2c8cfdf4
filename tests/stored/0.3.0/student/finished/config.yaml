version: 1
seed: 0
init_from:
task:
  type: classify
  model:
    name: test_resnet
    pretrained: false
    dropout: 0.0
    options:
      channels:
      - 4
      - 4
      - 4
      - 4
      stem_width: 4
    mean:
    std:
  tune: full
  solve_head: false
  head: logistic
  features: pooled
  head_l2: 10.0
  audit: false
  calibrate: false
  unknown: false
  freeze_batchnorm: false
  image_size: 16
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
    train: ../../data/photos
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
  decode_size: 18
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
    run: ../../data/teacher
    temperature: 4.0
    weight: 0.9
    similarity: 8.0
    group_size: 4
    unlabelled:
train:
  epochs:
  steps: 4
  time:
  batch_size: 4
  batch_sizes: {}
  micro_batch_size:
  log_every: 1
  ema:
  recovery:
optimizer:
  type: adamw
  lr: 0.01
  weight_decay: 0.05
  no_decay:
  - biases
  - norms
  no_adaptation:
  momentum:
  nesterov:
  betas:
  eps: 0.001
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
  every: 2
  limit:
  sets: {}
  metric:
  goal: auto
  patience:
  final: last
privacy:
checkpoint:
  every: "10m"
  keep: 1
  keep_best: 1
tracking:
  to: []
  project: modelyard
  weight_images: false
runtime:
  device: cpu
  precision: fp32
  workers: 0
  threads: 1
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
