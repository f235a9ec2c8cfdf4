"""Model Garden's results for tests/helpers/garden_cases.py, written into the folder given.

Each network also leaves its checkpoints in the working directory, and their index in that folder.
"""

import json
import shutil
import sys
from pathlib import Path

import garden_cases as cases
import numpy as np
import tensorflow as tf
import tf_keras
from official.core import exp_factory, task_factory
from official.legacy.image_classification import (
    classifier_trainer,
    optimizer_factory,
    preprocessing,
)
from official.legacy.image_classification.configs import configs
from official.modeling import hyperparams, optimization
from official.modeling.multitask import task_sampler
from official.modeling.multitask.configs import TaskSamplingConfig
from official.vision import registry_imports  # noqa: F401
from official.vision.dataloaders.classification_input import Parser
from official.vision.ops.preprocess_ops import MEAN_RGB, STDDEV_RGB


def stock_crop(pixels, size):
    parser = Parser([size, size], cases.CLASSES, decode_jpeg_only=False)
    return parser._parse_eval_image({"image/encoded": tf.io.encode_png(pixels)})


def legacy(case):
    """The model, and functions that give its logits and take a step."""
    params = configs.get_config(case["model_type"], "imagenet")
    params = hyperparams.override_params_dict(params, case["file"], is_strict=False)
    model = classifier_trainer.get_models()[case["model_type"]](
        **params.model.model_params.as_dict()
    )
    for layer in model.layers:  # VGG's has no setting.
        if isinstance(layer, tf_keras.layers.Dropout):
            layer.rate = 0.0
    rate = optimizer_factory.build_learning_rate(
        params.model.learning_rate, cases.BATCH, cases.STEPS, 1
    )
    rule = params.model.optimizer
    model.compile(
        optimizer_factory.build_optimizer(rule.name, rate, rule.as_dict(), model),
        tf_keras.losses.CategoricalCrossentropy(label_smoothing=params.model.loss.label_smoothing),
    )
    data = params.train_dataset
    view = data.image_size, 3, data.mean_subtract, data.standardize
    images = tf.stack(
        [
            preprocessing.preprocess_for_eval(tf.cast(x, tf.float32), *view)
            for x in cases.batch(case)
        ]
    )
    labels = tf.one_hot(cases.LABELS, cases.CLASSES)
    last = [layer for layer in model.layers if isinstance(layer, tf_keras.layers.Dense)][-1]
    logits = tf_keras.Model(model.input, last.output)
    return model, lambda: logits(images), lambda: model.train_on_batch(images, labels)


def stock(case):
    params = exp_factory.get_exp_config(case["experiment"])
    params = hyperparams.override_params_dict(params, case["file"], is_strict=True)
    task = task_factory.get_task(params.task)
    model, optimizer = task.build_model(), task.create_optimizer(params.trainer.optimizer_config)
    if isinstance(optimizer, optimization.ExponentialMovingAverage):
        optimizer.shadow_copy(model)
    size = params.task.model.input_size[0]
    images = tf.stack([stock_crop(pixels, size) for pixels in cases.batch(case)])
    batch = images, tf.constant(cases.LABELS)
    return model, lambda: model(images), lambda: task.train_step(batch, model, optimizer)["loss"]


def network(name, case, folder):
    tf_keras.backend.clear_session()
    model, logits, step = (stock if "experiment" in case else legacy)(case)
    # As each of the two trainers saves and restores.
    # The ResNet-18 has only `model`, as in an export.
    parts = getattr(model, "checkpoint_items", {}) if name != "stock-resnet18" else {}
    state = tf.train.Checkpoint(model=model, **parts)
    save = state.write if "experiment" in case else model.save_weights
    keys = {}
    for number, variable in enumerate(model.variables):  # Mark each one, to learn its key.
        variable.assign(tf.fill(variable.shape, float(number)))
    save(f"{name}/marked")
    graph = tf.train.load_checkpoint(f"{name}/marked")
    for key in graph.get_variable_to_shape_map():
        if "layer_with_weights" in key and "OPTIMIZER_SLOT" not in key:
            keys[key] = model.variables[int(graph.get_tensor(key).flat[0])]
    assert len(keys) == len(model.variables)
    for key, variable in keys.items():
        variable.assign(cases.seeded(key, tuple(variable.shape)))
    save(f"{name}/start")
    shutil.copy(f"{name}/start.index", folder / f"{name}.index")
    found = {"logits": logits().numpy().tolist()}
    found["losses"] = [float(step()) for _ in range(cases.STEPS)]
    save(f"{name}/end")
    changes = {"weights": [], "statistics": []}
    for key, variable in keys.items():
        kind = "statistics" if "moving" in key else "weights"
        changes[kind].append(cases.change(cases.seeded(key, tuple(variable.shape)), variable))
    print(name, found["losses"], flush=True)
    return found | {kind: cases.total(each) for kind, each in changes.items()}


def recipe(config):
    factory = optimization.OptimizerFactory(optimization.OptimizationConfig(config))
    optimizer = factory.build_optimizer(factory.build_learning_rate())
    weights = {
        name: tf.Variable(cases.seeded(name, shape), name=f"dense/{name}")
        for name, shape in cases.SHAPES.items()
    }
    for step in range(cases.UPDATES):
        gradients = [
            tf.constant(cases.seeded(f"{name} {step}", each.shape))
            for name, each in weights.items()
        ]
        optimizer.apply_gradients(list(zip(gradients, weights.values(), strict=True)))
    return np.concatenate([each.numpy().ravel() for each in weights.values()]).tolist()


def chances(config):
    sampler = task_sampler.get_task_sampler(TaskSamplingConfig(config), cases.WEIGHTS)
    sums = [sampler.task_cumulative_distribution(tf.constant(step)) for step in cases.SAMPLED_STEPS]
    return np.diff(sums, prepend=0).tolist()


def crops(height, width, size):
    pixels = cases.picture("crop", height, width)
    both = {
        "garden": preprocessing.preprocess_for_eval(tf.cast(pixels, tf.float32), size),
        "garden_vision": stock_crop(pixels, size) * STDDEV_RGB + MEAN_RGB,
    }
    return {name: np.float64(each).ravel()[::97].round(2).tolist() for name, each in both.items()}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    results = {
        "recipes": list(map(recipe, cases.RECIPES)),
        "samplers": list(map(chances, cases.SAMPLERS)),
        "crops": [crops(*each) for each in cases.CROPS],
        **{name: network(name, case, folder) for name, case in cases.NETWORKS.items()},
    }
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in results.items())
    (folder / "values.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
