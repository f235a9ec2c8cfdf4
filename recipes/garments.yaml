# modelyard train recipes/garments.yaml task.data.train=tables
#
# Which garments a person wears, from 899 street-fashion crops (Yang, Luo and Lin).
task:
  type: multilabel
  data: {train: tables, label_columns: [garments]}   # as in: bag;coat;jeans
  eval_crop: whole   # so that hats and shoes are not cut off
  head: best         # on frozen DINOv2 features, with no gradient steps
