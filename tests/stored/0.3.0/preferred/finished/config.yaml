version: 1
seed: 0
init_from:
task:
  type: vlm
  data:
    group_pattern:
    group_column:
    train:
    - path: ../../data/train-pairs.jsonl
      name:
      formatting: auto
      columns: {}
      tags: {}
      choice_answers: auto
      rules: standard
      media_dir:
      num_samples:
      max_samples:
      probability:
    val:
    - path: ../../data/val-pairs.jsonl
      name:
      formatting: auto
      columns: {}
      tags: {}
      choice_answers: auto
      rules: standard
      media_dir:
      num_samples:
      max_samples:
      probability:
    val_fraction: auto
    mix: concat
    max_samples:
    streaming: false
    on_error: skip
  media:
    image_max_pixels: 589824
    image_min_pixels: 1024
    video_max_pixels: 65536
    video_min_pixels: 256
    video_fps: 2.0
    video_max_frames: 128
    audio_sampling_rate:
    audio_max_seconds: 1200.0
  model:
    name: stored/vlm
    revision: "0123456789012345678901234567890123456789"
    processor:
    processor_options: {}
    attention: auto
    dtype: auto
    quantize:
    new_tokens: []
    new_special_tokens: []
  stage: dpo
  preference:
    loss: sigmoid
    beta: 0.1
    label_smoothing: 0.0
    margin: 0.5
    sft_weight: 0.0
    desirable_weight: 1.0
    undesirable_weight: 1.0
  lora:
    method: lora
    rank: 2
    alpha:
    rank_stabilized: false
    block_size: 32
    dropout: 0.0
    targets: all
    train_modules: []
    init: true
    adapter:
  freeze:
    vision: true
    projector: true
    language: false
    modules: []
    train_layers:
    spread_layers: false
  template:
  chat_template:
  system:
  enable_thinking: true
  special_tokens: refuse
  max_length: 2048
  train_on_prompt: false
  mask_history: false
  packing: none
  pack_window: 1000
  shuffle: true
  group_by_length: false
  group_by_image: false
  fast_path: true
  pad_to_multiple_of: 1
  loss: per_token
  token_loss: cross_entropy
  loss_chunk_size: 256
  router_loss: 0.0
  answers:
    limit: 256
    metrics:
    - relaxed_accuracy
    - exact_match
    max_new_tokens: 4
    before: true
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
