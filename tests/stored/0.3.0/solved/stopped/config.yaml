version: 1
seed: 0
init_from:
task:
  type: multitask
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
  solve_head: true
  head: logistic
  features: pooled
  head_l2: 10.0
  audit: false
  calibrate: false
  unknown: false
  freeze_batchnorm: true
  image_size: 16
  geometry: standard
  eval_crop: 1.0
  jpeg_draft: train
  window:
  transform:
  l2:
  decode_size: 18
  projection:
  init_modules: all
  routines:
    colour:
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
      top_k: 5
      zero_init: false
      augment:
      type: classify
      label_smoothing: 0.0
      class_weights:
      weight: 1.0
      batch_size:
      eval_batch_size:
      eval_steps:
  training: interleaved
  sampler:
    type: proportional
    alpha: 1.0
    steps_per_epoch:
    total_steps:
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
  final: best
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
