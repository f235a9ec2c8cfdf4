# modelyard train recipes/skin.yaml task.data.train=tables
#
# What percentage of a person is bare skin, from 899 street-fashion crops (Yang, Luo and Lin).
# A mean error of 3.2 points, where the median has 7.3. benchmarks/routines.py writes the tables.
task:
  type: regress
  data: {train: tables, label_columns: [skin]}
  eval_crop: whole
  head: best   # on frozen DINOv2 features, with no gradient steps
