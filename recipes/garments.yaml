# modelyard train recipes/garments.yaml task.data.train=tables
#
# Which garments a person wears, from 899 street-fashion crops (Yang, Luo and Lin).
# A mean AP of 37.0% over 31 garments, where a constant gets 15.5%. benchmarks/routines.py writes
# the tables.
task:
  type: multilabel
  data: {train: tables, label_columns: [garments]}   # as in: bag;coat;jeans
  eval_crop: whole   # so that hats and shoes are not cut off
  head: best         # on frozen DINOv2 features, with no gradient steps
