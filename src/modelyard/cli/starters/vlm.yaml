# A vision-language model. Paths count from this file, and `modelyard convert FILE` shows every key.
task:
  type: vlm
  data:
    # One conversation a line, such as:
    # {"messages": [{"role": "user", "content": "<image>What is this?"},
    #               {"role": "assistant", "content": "A kite."}], "images": ["kite.jpg"]}
    train: conversations.jsonl
    # val: held_out.jsonl    # without it, a tenth of train is held out
  model:
    name: HuggingFaceTB/SmolVLM-256M-Instruct
    processor_options: {do_image_splitting: false}   # 64 tokens an image, not up to 1,088
  lora: {rank: 8}            # null trains the weights themselves
train:
  batch_size: 8
  epochs: 3
optimizer: {lr: 2e-4}
