# modelyard train recipes/chartqa.yaml task.data.train=chartqa/train.json task.data.val=chartqa/val.json
#
# SmolVLM-256M with LoRA on questions about charts (ChartQA: Masry, Long, Tan, Joty and Hoque).
# On 788 questions it takes 9 minutes on two cores with bf16. Relaxed accuracy on 222 others rises
# from 9.0% to 38.7%. docs/vlm.md has the method.
task:
  type: vlm
  data: {train: chartqa/train.json, val: chartqa/val.json}
  model:
    name: HuggingFaceTB/SmolVLM-256M-Instruct
    processor_options: {do_image_splitting: false}   # 64 tokens a chart, not up to 1,088
  lora: {rank: 8, alpha: 16}
  group_by_image: true   # a chart's questions share the work on its tokens
  answers: {max_new_tokens: 16}
train: {epochs: 3, batch_size: 8}
optimizer: {lr: 5e-4, weight_decay: 0, clip_norm: 1}
