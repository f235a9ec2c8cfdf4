"""Model Garden's stock classification task on a file, which prints a line a step.

step_garden.py FILE PRECISION [xla]
"""

import itertools
import sys

import tensorflow as tf
import tf_keras
from official.core import exp_factory, task_factory
from official.modeling import hyperparams
from official.vision import registry_imports  # noqa: F401

file, precision, *xla = sys.argv[1:]
params = exp_factory.get_exp_config("resnet_imagenet")
params = hyperparams.override_params_dict(params, file, is_strict=True)
params.task.train_data.dtype = precision
tf_keras.mixed_precision.set_global_policy({"bfloat16": "mixed_bfloat16"}.get(precision, precision))
task = task_factory.get_task(params.task)
model, optimizer = task.build_model(), task.create_optimizer(params.trainer.optimizer_config)
step = tf.function(lambda batch: task.train_step(batch, model, optimizer), jit_compile=bool(xla))
for batch in itertools.islice(task.build_inputs(params.task.train_data), 1000):
    float(step(batch)["loss"])
    print("step", flush=True)
