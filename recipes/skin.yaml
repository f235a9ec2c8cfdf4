# modelyard train recipes/skin.yaml task.data.train=tables
#
# What percentage of a person's outline is bare skin, from 899 street-fashion crops (Yang, Luo and Lin).
task:
  type: regress
  data: {train: tables, label_columns: [skin]}
  eval_crop: whole
  head: best   # on frozen DINOv2 features, with no gradient steps
