version: 1
seed: 0
init_from:
task:
  type: anonymize
  data:
    group_pattern:
    train: ../../data/crops
    val:
    val_fraction: 0.0
    on_error: skip
    hflip: 0.5
    boxes: 0.0
    embed_map:
    symmetry:
    stored_condition: false
    train_keypoints:
    val_keypoints:
  image_size:
  - 16
  - 8
  subject: bodies
  generator:
    type: stylegan
    width: 2
    max_multiplier: 8
    min_size: 8
    middle_blocks: 0
    z_size: 6
    w_size: 5
    clamp: 256.0
    embedding: false
    keypoints: []
    round_keypoints: false
    limbs: false
    outline: false
    mask_output: true
    scale_grad: true
    legacy_skips: false
    blocks: 2
    layer_scale: true
    noise: true
  discriminator:
    width: 2
    max_multiplier: 8
    min_size: 8
    clamp: 256.0
    condition: true
    embedding: false
    legacy_skips: true
    group: 2
    strided_groups: false
    projected:
  loss:
    adversarial: logistic
    r1:
      weight: 5.0
      every: 2
      hole_only: false
      per_pixel: false
      times_size: false
    drift: 0.001
    reconstruction: 0.0
    feature_matching: 0.0
  metrics:
    during: []
    final: []
    final_limit:
    ppl_size:
    networks:
      inception:
      clip: openai/clip-vit-base-patch32
      vgg: timm/vgg16.tv_in1k
      dinov2: facebook/dinov2-small
      siglip: google/siglip-base-patch16-224
train:
  epochs:
  steps: 4
  time:
  batch_size: 4
  batch_sizes: {}
  micro_batch_size:
  log_every: 1
  ema:
    decay: 0.9977843871238888
    warmup: true
    ramp: 0.05
    start: 0
    modules:
    - generator
    buffers: copy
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
optimizers:
  generator:
    type: adamw
    lr: 0.002
    weight_decay: 0.0
    no_decay:
    - biases
    - norms
    no_adaptation:
    momentum:
    nesterov:
    betas:
    - 0.0
    - 0.99
    eps: 0.001
    options: {}
    clip_value:
    clip_tensor_norm:
    clip_norm:
    lookahead: false
    lr_scale: {}
  discriminator:
    type: adamw
    lr: 0.0013333333333333333
    weight_decay: 0.0
    no_decay:
    - biases
    - norms
    no_adaptation:
    momentum:
    nesterov:
    betas:
    - 0.0
    - 0.9933221725495059
    eps: 0.001
    options: {}
    clip_value:
    clip_tensor_norm:
    clip_norm:
    lookahead: false
    lr_scale: {}
schedule:
  type: constant
  warmup: 0.0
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
  goal: min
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
