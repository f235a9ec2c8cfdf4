"""Small cases that Model Garden and modelyard both run. The peer has no torch."""

import zlib

import numpy as np

STEPS, BATCH, CLASSES = 3, 4, 10
LABELS = [0, 3, 3, 9]


def _legacy(name, size, model, **dataset):
    """The recipe of the network's example file, at one step an epoch."""
    dataset |= {"builder": "records", "image_size": size, "batch_size": BATCH}
    model["loss"] = {"label_smoothing": 0.1}
    file = {"train_dataset": dataset, "validation_dataset": dataset, "model": model}
    return {
        "model_type": name,
        "side": size + 32,
        "file": file | {"train": {"epochs": STEPS, "steps": 1}},
    }


def _stock(experiment, backbone, **model):
    schedule = {"type": "cosine", "cosine": {"initial_learning_rate": 0.01, "decay_steps": 10}}
    warmup = {"type": "linear", "linear": {"warmup_steps": 2, "warmup_learning_rate": 0.002}}
    recipe = {"optimizer": {"type": "sgd", "sgd": {"momentum": 0.9}}, "learning_rate": schedule}
    model |= {"num_classes": CLASSES, "input_size": [112, 112, 3], "dropout_rate": 0.0}
    data = {"input_path": "train*", "global_batch_size": BATCH}
    task = {
        "model": model | {"backbone": backbone},
        "losses": {"l2_weight_decay": 1e-4, "one_hot": True, "label_smoothing": 0.1},
        "train_data": data,
    }
    trainer = {"train_steps": STEPS, "optimizer_config": recipe | {"warmup": warmup}}
    return {"experiment": experiment, "side": 128, "file": {"task": task, "trainer": trainer}}


def choice(name, **settings):
    return {"type": name, name: settings}


_NORMALISED = {"mean_subtract": True, "standardize": True}
_MOMENTUM = {
    "model_params": {"num_classes": CLASSES},
    "optimizer": {"name": "momentum", "momentum": 0.9, "epsilon": 0.001},
}
_WITHOUT_DROPOUT = {"num_classes": CLASSES, "dropout_rate": 0.0, "drop_connect_rate": 0.0}
_RMSPROP = {
    "model_params": {"model_name": "efficientnet-b0", "overrides": _WITHOUT_DROPOUT},
    "optimizer": {"name": "rmsprop", "momentum": 0.9, "decay": 0.9},
    "learning_rate": {"name": "exponential"},
}
NETWORKS = {
    "resnet50": _legacy("resnet", 224, _MOMENTUM, **_NORMALISED),
    "vgg16": _legacy("vgg", 224, _MOMENTUM, **_NORMALISED),
    "efficientnet-b0": _legacy("efficientnet", 224, _RMSPROP),
    "stock-resnet18": _stock("image_classification", choice("resnet", model_id=18)),
    "stock-resnet50": _stock("resnet_imagenet", choice("resnet", model_id=50)),
    "stock-resnet-rs50": _stock("resnet_rs_imagenet", choice("resnet", model_id=50)),
    "stock-efficientnet-b0": _stock(
        "image_classification",
        choice("efficientnet", model_id="b0", se_ratio=0.25),
        norm_activation={"activation": "swish"},
    ),
}
# Each is the `optimizer_config` of an experiment.
_CONSTANT = choice("constant", learning_rate=0.05)
_DECAY = {"weight_decay_rate": 0.1, "exclude_from_weight_decay": ["bias"]}
_RULES = [
    choice("sgd", momentum=0.9, nesterov=True, clipnorm=1.0),
    choice("sgd_experimental", momentum=0.9, global_clipnorm=1.0),
    choice("rmsprop"),
    choice("rmsprop", momentum=0.9, centered=True, epsilon=0.001),
    choice("adam", amsgrad=True, clipvalue=0.5),
    choice("adam_experimental"),
    choice("adamw", **_DECAY),
    choice("adamw_experimental", weight_decay=0.1),
    choice("adagrad"),
    choice("adagrad", initial_accumulator_value=0.0, epsilon=0.01),
    choice("lamb", **_DECAY),
    choice("lars", eeta=0.1, **_DECAY),
    choice("lars", eeta=0.1, classic_momentum=False, nesterov=True),
    choice("adafactor_keras"),
]
_START = {"initial_learning_rate": 0.1}
_RATES = [
    choice("stepwise", boundaries=[2, 4], values=[0.1, 0.01, 0.001], offset=1),
    choice("exponential", **_START, decay_steps=2, decay_rate=0.5, staircase=True),
    choice("polynomial", **_START, decay_steps=3, power=2.0, cycle=True),
    choice("cosine", **_START, decay_steps=5, alpha=0.1, offset=1),
    choice("power", **_START),
    choice("power_linear", **_START, total_decay_steps=7, linear_decay_fraction=0.5),
    choice("power_with_offset", **_START, offset=3, pre_offset_learning_rate=0.08),
    choice("step_cosine_with_offset", boundaries=[0, 3, 9], values=[0.1, 0.05, 0.0]),
]
_WARMUPS = [choice("linear", warmup_steps=2), choice("polynomial", warmup_steps=2, power=2.0)]
RECIPES = [
    *({"optimizer": rule, "learning_rate": _CONSTANT} for rule in _RULES),
    *(
        {"optimizer": choice("sgd", momentum=0.9), "learning_rate": rate, "warmup": _WARMUPS[n % 2]}
        for n, rate in enumerate(_RATES)
    ),
]
UPDATES = 8
SHAPES = {"kernel": (3, 2), "bias": (2,)}
SAMPLERS = [
    choice("uniform"),
    choice("proportional", alpha=0.7),
    choice("annealing", steps_per_epoch=5, total_steps=40),
]
WEIGHTS, SAMPLED_STEPS = {"a": 1.0, "b": 2.5, "c": 6.0}, (0, 4, 5, 22, 39)
CROPS = [(75, 100, 24), (101, 64, 32), (20, 33, 48)]  # height, width and the size to reach


def generator(name):
    return np.random.RandomState(zlib.crc32(name.encode()))  # NumPy never changes its numbers.


def seeded(name, shape):
    """A tensor's values, from its name in a checkpoint."""
    values = generator(name).uniform(-1, 1, shape)
    if "kernel" in name:
        values *= np.sqrt(3 / np.prod(shape[: 2 if "depthwise" in name else -1]))
    elif "gamma" in name or "beta" in name:
        # Few units are cut off. Otherwise a deep random network blows up each rounding error.
        values = values / 8 + (0.4 if "gamma" in name else 0.8)
    else:
        values = values / 20 + 0.2 * ("variance" in name)
    return values.astype(np.float32)


def picture(name, height, width):
    """Blocks of colour with some noise, as uint8."""
    rng = generator(name)
    blocks = rng.randint(0, 224, (height // 16 + 1, width // 16 + 1, 3)).repeat(16, 0).repeat(16, 1)
    return (blocks[:height, :width] + rng.randint(0, 32, (height, width, 3))).astype(np.uint8)


def batch(case):
    return [picture(f"image {n}", case["side"], case["side"]) for n in range(BATCH)]


def change(before, after):
    """Of one tensor, in any order of axes: the norm of its change, and a weighted sum of it."""
    before, step = np.float64(before), np.float64(after) - before
    weights = np.sin(1e4 * before)  # as good as random, and tied to each weight
    return [float(np.linalg.norm(step)), float((step * weights).sum())]


def total(changes):
    norms, sums = np.transpose(changes)
    return [float(np.linalg.norm(norms)), float(sums.sum())]
