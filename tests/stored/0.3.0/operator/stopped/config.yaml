version: 1
seed: 0
init_from:
task:
  type: operator
  mode: table
  data:
    group_pattern:
    group_column:
    train:
    - ../../data/pairs
    val:
    test:
    val_fraction: 0.1
    backgrounds:
    randoms:
    on_error: fail
  encoder:
    name: stored/prior
    processor:
    text:
    tokenizer:
  model:
    name: stored/prior
    weights:
    layers:
    width:
    heads:
    shortcut:
  tune: "lora:2"
  views: 2
  condition_dropout: 0.1
  condition_noise: 0.0
  text_weight: 10.0
  adjectives:
  styles:
  sampling:
    steps: 3
    guidance: 1.0
    emphasis: {}
  previews:
    count: 1
    every:
    size: 128
    a:
    b:
    decoder:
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
