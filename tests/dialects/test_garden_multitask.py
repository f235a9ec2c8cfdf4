import json
from pathlib import Path

import pytest
from record_helpers import imagenet, tfds
from runs_helpers import checkpoints, photos

import modelyard
from modelyard.api import open_config
from modelyard.config.interval import Pace
from modelyard.optim.schedule import Schedule

pytestmark = pytest.mark.usefixtures("here")

SAMPLE = Path(__file__).with_name("samples") / "garden/multitask.yaml"
SHARED = Path(__file__).parents[3] / "shared"
SIMCLR = SHARED / "configs/garden/simclr/imagenet_simclr_multitask_tpu.yaml"
needs_simclr = pytest.mark.skipif(not SIMCLR.is_file(), reason="Garden's own files are absent")
TINY = ["task.model.name=test_resnet", "task.image_size=32", "runtime.threads=1"]


def task(name):
    data = {"input_path": f"{name}/train*", "global_batch_size": 4}
    return {"train_data": data, "validation_data": data | {"input_path": f"{name}/valid*"}}


def write(optimization=(), **sections):
    routines = [{"task_name": name, "task_config": task(name)} for name in "ab"]
    plain = {"optimizer": {"type": "sgd"}, "learning_rate": {"type": "constant"}}
    trainer = {"train_steps": 4, "optimizer_config": plain | dict(optimization)}
    content = {"task": {"task_routines": routines}, "trainer": trainer} | sections
    Path("experiment.yaml").write_text(json.dumps(content))
    return "experiment.yaml"


def load(*arguments, **optimization):
    return modelyard.load_config(write(optimization), arguments)


def choice(name, **settings):
    return {"type": name, name: settings}


def rate(name, initial, **settings):
    return choice(name, initial_learning_rate=initial, **settings)


@pytest.mark.parametrize(
    ("schedule", "warmup", "expected"),
    [
        (
            rate("cosine", 4.8, decay_steps=32000),
            choice("linear", warmup_steps=3200),
            {0: 0, 1600: 2.341268, 3200: 4.682536, 16000: 2.4, 40000: 0},
        ),
        (
            rate("polynomial", 0.1, decay_steps=1000),
            choice("polynomial", warmup_steps=100, power=2),
            {0: 9.001e-6, 50: 0.0225025, 100: 0.09001, 2000: 0.0001},
        ),
        (
            rate("exponential", 0.1, decay_rate=0.5, decay_steps=1000, offset=100),
            None,
            {0: 0.1071773, 600: 0.07071068, 2100: 0.025},
        ),
        (rate("power_linear", 1, total_decay_steps=100), None, {4: 0.5, 95: 0.05129892, 100: 0}),
        (
            rate("power_with_offset", 1, offset=10, pre_offset_learning_rate=0.5),
            None,
            {3: 0.5, 11: 0.5, 26: 0.25},
        ),
        (rate("power", 2, power=-1), None, {0: 2, 1: 2, 8: 0.25}),
        (
            rate("polynomial", 1, decay_steps=10, end_learning_rate=0, cycle=True),
            None,
            {0: 1, 10: 0, 15: 0.25, 21: 0.3},
        ),
        (rate("cosine", 1, decay_steps=1, alpha=0.1), None, {0: 1, 1: 0.1}),
        (
            choice("stepwise", boundaries=[5, 9], values=[1, 2, 0.5], offset=1),
            choice("linear", warmup_steps=2, warmup_learning_rate=0.5),
            {0: 0.5, 1: 0.75, 6: 1, 7: 2, 11: 0.5},
        ),
        (
            choice("step_cosine_with_offset", boundaries=[0, 10, 30], values=[1, 0.5, 0.1]),
            None,
            {0: 1, 5: 0.75, 10: 0.5, 20: 0.3, 30: 0.1, 99: 0.1},
        ),
        (choice("constant"), None, {0: 0.1, 99: 0.1}),
    ],
)
def test_the_worked_rates(schedule, warmup, expected):
    config = load(learning_rate=schedule, warmup=warmup)
    share = Schedule(config.schedule, 50_000, Pace(1, 1))
    ours = [config.optimizer.lr * share(step) for step in expected]
    assert ours == pytest.approx(list(expected.values()))


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (choice("sgd", decay=0.1), {"momentum": 0, "options": {"lr_decay": 0.1}}),
        (choice("sgd_experimental", momentum=0.5, nesterov=True), {"nesterov": True}),
        (choice("rmsprop", centered=True), {"options": {"rho": 0.9, "centered": True}}),
        (choice("adam", clipvalue=2, clipnorm=3), {"clip_value": 2, "clip_tensor_norm": 3}),
        (choice("adamw"), {"type": "keras_adam", "clip_norm": 1, "no_decay": (), "eps": 1e-7}),
        (choice("adamw", gradient_clip_norm=0), {"clip_norm": None}),
        (
            choice(
                "adamw",
                exclude_from_weight_decay=["LayerNorm", "gamma|beta", "bias"],
                include_in_weight_decay=["bias"],
            ),
            {"no_decay": ("norms",)},
        ),
        (choice("adamw_experimental", weight_decay=0.1), {"weight_decay": 0.1, "clip_norm": 1}),
        (choice("adagrad"), {"options": {"initial_accumulator": 0.1, "legacy": True}}),
        (choice("lamb", exclude_from_layer_adaptation=["bias"]), {"no_adaptation": ("biases",)}),
        (choice("adafactor_keras", epsilon_1=1e-20), {"type": "keras_adafactor", "eps": 1e-20}),
        ({"type": "adam", "lars": {"momentum": 0.1}}, {"type": "keras_adam", "momentum": None}),
    ],
)
def test_optimisers(optimizer, expected):
    assert load(optimizer=optimizer).optimizer.model_dump(include=set(expected)) == expected


def test_the_average_is_on_once_its_section_is_there():
    assert load().train.ema is None
    assert load(ema={}).train.ema.decay == 0.99
    ema = load(ema={"start_step": 5, "trainable_weights_only": False}).train.ema
    assert (ema.start, ema.buffers) == (5, "average")


def test_the_privacy_block_becomes_real_privacy(caplog):
    caplog.set_level("INFO", "modelyard")
    key = "task.differential_privacy_config"
    privacy = load(f"{key}={{clipping_norm: 2, noise_multiplier: 0.5}}").privacy
    assert (privacy.clip, privacy.noise_multiplier) == (2, 0.5)
    assert "clips whole batches" in caplog.text
    assert load(f"{key}.noise_multiplier=1").privacy.clip == 1
    clipped = load(f"{key}.clipping_norm=2")
    assert (clipped.privacy, clipped.optimizer.clip_norm) == (None, 2)


def test_privacy_leaves_batchnorm_to_the_task_and_has_no_l2_term():
    model = "task.model={l2_weight_decay: 0.01, norm_activation: {use_sync_bn: true}}"
    config = load(model, "task.differential_privacy_config.noise_multiplier=1")
    assert (config.task.freeze_batchnorm, config.runtime.parallel.sync_batchnorm) == ("auto", False)
    assert (config.task.l2, config.optimizer.weight_decay) == (None, 0.01)


def test_samplers_and_joint_training():
    weight = "task.task_routines.1.task_weight=3"
    joint = load(weight, "trainer.trainer_type=joint", "trainer.task_sampler.type=uniform").task
    assert (joint.training, joint.routines["b"].weight) == ("joint", 3)
    assert load(weight, "trainer.task_sampler.type=uniform").task.routines["b"].weight == 1
    sampler = load("trainer.task_sampler.type=annealing").task.sampler
    assert (sampler.steps_per_epoch, sampler.total_steps) == (5, 20)


@pytest.mark.parametrize(
    ("mode", "action", "arguments"),
    [("train", "train", {}), ("eval", "eval", {}), ("continuous_eval", "watch", {"timeout": 3600})],
)
def test_modes(mode, action, arguments):
    asked = open_config([write()], [f"--mode={mode}", "--model_dir=m"], None)[1].translation
    assert (asked.action, asked.arguments, asked.out) == (action, arguments, "m")


OPTIMIZER = "trainer.optimizer_config.optimizer"


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("task.task_routines.1.task_name=a", "two tasks are named a"),
        ("task.task_routines.1.task_weight=-1", "greater than or equal to 0"),
        ("task.task_routines.0.task_config.train_data.input_path=''", "input_path or a tfds_name"),
        ("--params_override=task.task_routines=[{task_weight:0}]", "give the task a name"),
        ("trainer.validation_steps=0", "-1 for all"),
        ("trainer.task_sampler={type: annealing, annealing: {total_steps: 5}}", "expected more"),
        ("--params_override=trainer.optimizer_config.ema.averge_decay=0.9", "average_decay\\?"),
        (f"{OPTIMIZER}.type=slide", "declares slide"),
        (f"{OPTIMIZER}.type=null", "is required"),
        (f"{OPTIMIZER}={{type: lars, lars: {{exclude_from_weight_decay: [conv]}}}}", "no_decay"),
        (f"{OPTIMIZER}={{type: lars, lars: {{exclude_from_weight_decay: ['(']}}}}", "regular"),
        ("task.model.input_size=[32,64,3]", "square"),
        ("task.model.backbone.resnet.depth_multiplier=2", "refused"),
        ("task.init_checkpoint=gs://bucket/ckpt-1", "must be on this machine"),
        ("train.batch_size=8", "global_batch_size"),
        ("--experiment=retinanet", "known ones"),
    ],
)
def test_faults_are_named(argument, message):
    with pytest.raises(modelyard.InputError, match=message):
        load(argument)


@needs_simclr
def test_what_the_simclr_file_says_under_a_list_that_merges_by_position():
    layer = "--params_override={task: {task_routines: [{eval_steps: 3}, {task_weight: 2}]}}"
    config = modelyard.load_config(SIMCLR, ["--experiment=multitask_simclr", layer])
    first, second = config.task.routines.values()
    assert (first.type, first.weight, first.eval_steps) == ("contrastive", 30, 3)
    assert (second.type, second.weight, second.eval_steps) == ("classify", 2, 24)
    assert (first.zero_labels, first.data.label_offset, first.data.num_classes) == (True, 0, 1001)
    assert (first.batch_size, second.batch_size, second.zero_init) == (4096, 1024, True)
    assert (config.optimizer.type, config.optimizer.no_decay) == ("keras_lars", ("biases", "norms"))
    assert (config.task.projection.read_layer, config.runtime.parallel.sync_batchnorm) == (1, True)


def test_a_simclr_file_trains_on_records_and_a_tfds_folder():
    imagenet(Path("data/train-0"), [0, 1, 2] * 3)
    imagenet(Path("data/validation-0"), [0, 1, 2, 0], seed=50)
    splits = {"train": [0, 1, 2] * 2, "validation": [0, 1, 2]}
    tfds(Path("data/leaves/small/1.0.0"), splits)
    small = {"task_weight": 1, "task_config": {"train_data": {"global_batch_size": 4}}}
    best = {"best_checkpoint_eval_metric": "labelled|top_2_accuracy"}
    layer = {"task": {"task_routines": [small] * 2}, "trainer": {"train_steps": 4} | best}
    flags = ["--data_dir=data", f"--params_override={json.dumps(layer)}"]
    scores = modelyard.train(SAMPLE, "run", [*flags, *TINY, "runtime.precision=fp32"])
    assert {name: each["count"] for name, each in scores.items()} == {
        "unlabelled": 4,
        "labelled": 3,
    }
    assert scores["unlabelled"]["loss"] > 0
    assert checkpoints("run") == [4]


def test_a_multi_eval_experiment_scores_one_model_on_each_set():
    data = {"input_path": str(photos(Path("train"), 9)), "global_batch_size": 3}
    others = [
        {"task_name": name, "eval_steps": steps, "task_config": {"validation_data": dict(data)}}
        for name, steps in (("some", 2), ("all", None))
    ]
    main = {
        "train_data": data,
        "validation_data": {"input_path": str(photos(Path("val"), 3, seed=1))},
    }
    best = "trainer.best_checkpoint_eval_metric=some|validation_loss"
    scores = modelyard.train(write(task=main, eval_tasks=others), "run", [*TINY, best])
    assert {name: each["count"] for name, each in scores.items()} == {
        "main": 3,
        "some": 6,
        "all": 9,
    }
