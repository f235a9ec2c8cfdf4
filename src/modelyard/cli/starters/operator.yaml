# An operator on image embeddings. Paths count from this file, and `modelyard convert FILE` shows
# every key.
#
# This one tunes Kandinsky 2.2's prior, whose decoder draws the results. That is up to 17 GB to
# download, and needs a GPU with about 24 GB. On a CPU, add the overrides below. They train a small
# prior on SigLIP, whose results cannot be drawn, but only looked up among your own images:
#   task.model=new task.tune=full task.sampling.steps=1 task.previews.decoder=null
task:
  type: operator
  # From: modelyard pairs texture OBJECTS TEXTURES --to pairs
  # Or a CSV with a column for each input image, and one named target.
  data: pairs
  model: kandinsky-community/kandinsky-2-2-prior
  tune: lora:16
  views: 1                   # encode each image once, before step 1
  previews: {count: 2, decoder: kandinsky-community/kandinsky-2-2-decoder}   # for the report
train:
  batch_size: 16
  steps: 2000
evaluation: {every: 500, final: best}
