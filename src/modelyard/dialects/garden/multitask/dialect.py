"""The TensorFlow Model Garden's experiments: multitask, multi-eval, SimCLR and classification."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from modelyard.dialects.garden.flags import lay_flags, lay_params_override
from modelyard.dialects.garden.multitask import stock
from modelyard.dialects.garden.multitask.optimization import read_optimization
from modelyard.dialects.garden.multitask.routines import Mode, plain_name, read_place, read_routine
from modelyard.dialects.garden.multitask.trunk import read_start, read_trunk
from modelyard.dialects.garden.shared import (
    TUNING,
    Dtype,
    adapt_to_privacy,
    read_runtime,
    refuse_native_batch,
)
from modelyard.dialects.keys import Amount, Keys, Positive, agreed, given
from modelyard.dialects.source_config import SourceConfig, Translation

_ACTIONS: dict[str, Any] = {
    "train": "train",
    "train_and_eval": "train",
    "train_and_validate": "train",
    "train_and_post_eval": "train",
    "continuous_train_and_eval": "follow",
    "eval": "eval",
    "continuous_eval": "watch",
}
_SIMCLR = ("multitask_simclr", "simclr_pretraining", "simclr_finetuning")
_SIMCLR_SIGNS = ("heads", "projection_head", "mode", "supervised_head")
_UNCLIPPED = 1e8
_Steps = Annotated[int, Field(ge=-1)]


def recognises(file: SourceConfig) -> bool:
    signs: tuple[str, ...] = ("task.task_routines", "eval_tasks", "trainer.optimizer_config")
    signs += ("task.model.backbone", "task.train_data", "task.losses")
    return "experiment" in file.flags or any(file.peek(key) for key in signs)


def translate(file: SourceConfig) -> Translation:
    lay_flags(file, {"tpu": ["runtime.tpu"]})
    lay_params_override(file)
    lay_flags(
        file, {"log_steps": ["trainer.steps_per_loop"], "run_eagerly": ["runtime.run_eagerly"]}
    )
    root, folder = Keys(file), file.flag("data_dir")
    task, trainer = root / "task", root / "trainer"
    mode = file.flag("mode") or "train_and_eval"
    if mode not in _ACTIONS:
        file.error("", f"--mode={mode}: expected one of {', '.join(_ACTIONS)}.")
    experiment = file.flag("experiment") or ""
    if experiment in stock.EXPERIMENTS:
        stock.lay_defaults(root, experiment)
    elif experiment and not experiment.startswith(_SIMCLR):
        known = ", ".join([*stock.EXPERIMENTS, *_SIMCLR])
        file.error(
            "",
            f"--experiment={experiment}: the known ones are {known}. Without the flag, each task "
            "is a classifier unless its mode is pretrain.",
        )
    configs = [entry / "task_config" for entry in task.items("task_routines")] or [task]
    is_stock = experiment in stock.EXPERIMENTS or any(map(stock.is_stock, configs))
    if is_stock and not experiment:
        file.note(
            "the defaults are those of --experiment=image_classification. Garden's example files "
            "are meant for resnet_imagenet or resnet_rs_imagenet."
        )
    eval_steps = trainer.get("validation_steps", _Steps, -1)
    if eval_steps == 0:
        trainer.error("validation_steps", "expected a number of batches, or -1 for all.")

    section = _task(root, experiment, is_stock, folder, eval_steps)
    init_from, modules = read_start(task, "all" if is_stock else "backbone_projection")
    if mode == "continuous_train_and_eval" and not init_from:
        task.error("init_checkpoint", f"the mode {mode} needs a run to follow. Name it here.")
    optimizer, schedule, ema = read_optimization(trainer / "optimizer_config")
    runtime, _ = read_runtime(
        root / "runtime", root.get("runtime.mixed_precision_dtype", Dtype, "fp32")
    )
    holders = [task, *configs] if is_stock else [task]
    synchronised = [each.key("model.norm_activation.use_sync_bn") for each in holders]
    runtime["parallel"] = {"sync_batchnorm": agreed(file, synchronised, bool, False)}
    train = _train(trainer) | given(ema=ema)
    train["batch_size"] = next(iter(section["routines"].values()))["batch_size"]
    evaluation = _evaluation(trainer)
    evaluation["sets"] = _eval_sets(root, section["routines"], folder, eval_steps)
    if mode in ("train", "train_and_post_eval", "continuous_train_and_eval"):
        trainer.ignored(f"the mode {mode} evaluates only the last step", "validation_interval")
        evaluation["every"] = train["steps"] or 1
    config = given(
        init_from=init_from,
        task=section | given(init_modules=modules),
        train=train,
        privacy=_privacy(task / "differential_privacy_config", optimizer),
        optimizer=optimizer,
        schedule=schedule,
        evaluation=evaluation,
        checkpoint={
            "every": trainer.get("checkpoint_interval", PositiveInt, 1000),
            "keep": trainer.get("max_to_keep", PositiveInt, 5),
        },
        tracking={"to": ["tensorboard"]},
        runtime=runtime,
    )
    refuse_native_batch(root, "each task's train_data.global_batch_size")
    adapt_to_privacy(root, config)
    arguments = {}
    if mode.startswith("continuous"):
        arguments["timeout"] = trainer.get("continuous_eval_timeout", Amount, 3600)
    else:
        trainer.ignored("the mode is not a continuous one", "continuous_eval_timeout")
    return Translation(config, file.flag("model_dir"), _ACTIONS.get(mode, "train"), arguments)


def _task(
    root: Keys, experiment: str, is_stock: bool, folder: str | None, eval_steps: int
) -> dict[str, Any]:
    task = root / "task"
    entries, heads = task.items("task_routines"), task.items("model.heads")
    has_signs = any(task.peek(f"model.{sign}") for sign in _SIMCLR_SIGNS)
    simclr = not is_stock and (bool(experiment) or has_signs)
    classes = 1001 if simclr or experiment.endswith("imagenet") else None
    if not (is_stock or simclr):
        root.file.note(
            "no key shows which of Garden's tasks this is, so images are prepared as for SimCLR's "
            "fine-tuning. For the stock classifier, add --experiment=image_classification."
        )

    def routine_of(config: Keys, head: Keys | None, mode: Mode) -> dict[str, Any]:
        if is_stock:
            return stock.read_routine(config, classes, folder)
        return read_routine(config, head, mode, classes, folder)

    def trunk_of(configs: list[Keys]) -> dict[str, Any]:
        return stock.read_trunk(task, configs) if is_stock else read_trunk(task, configs, simclr)

    if not entries:
        pretrains = simclr and "finetuning" not in experiment
        routine = routine_of(task, None, "pretrain" if pretrains else "finetune")
        routine["eval_steps"] = eval_steps if eval_steps > 0 else None
        routines = {plain_name(task.get("name", str) or "main"): routine}
        return {"type": "multitask", "routines": routines} | trunk_of([task])

    task.ignored("it is only a label", "name")
    # SimCLR's experiment has two default routines, which a list of two overrides.
    pair = simclr and len(entries) == 2
    names = _names(entries, ("pretrain_simclr", "finetune_simclr") if pair else ())
    by_name = _heads(heads, names)
    routines = {}
    for number, (name, entry) in enumerate(zip(names, entries, strict=True)):
        config, first = entry / "task_config", pair and number == 0
        config.ignored("Garden ignores it in a routine too", "differential_privacy_config")
        config.only("init_checkpoint", "", "all tasks share a model. Set task.init_checkpoint.")
        config.ignored("task.init_checkpoint_modules applies", "init_checkpoint_modules")
        routines[name] = routine_of(
            config, by_name.get(name), "pretrain" if first else "finetune"
        ) | {
            "weight": entry.get("task_weight", Amount, 2 if first else 1),
            "eval_steps": _eval_steps(entry, eval_steps),
        }
    if not any(routine["weight"] for routine in routines.values()):
        task.error("task_routines", "every task_weight is 0. Give at least one a weight above 0.")
    trunk = trunk_of([entry / "task_config" for entry in entries])
    turns = _turns(root / "trainer", entries, routines)
    return {"type": "multitask", "routines": routines} | trunk | turns


def _names(entries: Sequence[Keys], usual: Sequence[str], taken: Sequence[str] = ()) -> list[str]:
    names: list[str] = []
    for number, entry in enumerate(entries):
        own, other = entry.get("task_name", str), entry.get("task_config.name", str)
        name = plain_name(own or other or (usual[number] if usual else ""))
        if not name:
            entry.error("task_name", "give the task a name.")
        elif name in names or name in taken:
            entry.error("task_name", f"two tasks are named {name}. Rename one.")
        names.append(name)
    return names


def _heads(heads: Sequence[Keys], names: Sequence[str]) -> dict[str, Keys]:
    found: dict[str, Keys] = {}
    for number, head in enumerate(heads):
        name = plain_name(head.get("task_name", str) or "".join(names[number : number + 1]))
        if name not in names or name in found:
            head.error("task_name", f"expected each of {', '.join(names)} at most once.")
            head.ignored("refused", "")
        found.setdefault(name, head)
    return found


def _eval_steps(entry: Keys, usual: int) -> int | None:
    steps = entry.get("eval_steps", _Steps) or usual
    return steps if steps > 0 else None


def _turns(trainer: Keys, entries: Sequence[Keys], routines: dict[str, Any]) -> dict[str, Any]:
    if trainer.get("trainer_type", Literal["interleaving", "joint"]) == "joint":
        trainer.ignored("joint training draws no task", "task_sampler")
        return {"training": "joint"}
    choice = trainer / "task_sampler"
    kind = choice.one_of(("uniform", "proportional", "annealing"), "proportional")
    sampler: dict[str, Any] = {"type": kind}
    if kind == "proportional":
        sampler["alpha"] = choice.get("proportional.alpha", float, 1)
    elif kind == "annealing":
        sampler["steps_per_epoch"] = choice.get("annealing.steps_per_epoch", PositiveInt, 5)
        sampler["total_steps"] = choice.get("annealing.total_steps", PositiveInt, 20)
        if sampler["total_steps"] <= sampler["steps_per_epoch"]:
            choice.error("annealing.total_steps", "expected more than steps_per_epoch.")
    else:
        for entry in entries:
            entry.ignored("the sampler is uniform", "task_weight")
        for routine in routines.values():
            routine["weight"] = 1
    return {"training": "interleaved", "sampler": sampler}


def _train(trainer: Keys) -> dict[str, Any]:
    loops = ("train_tf_while_loop", "train_tf_function", "eval_tf_function", "eval_tf_while_loop")
    trainer.ignored(TUNING, *loops, "allow_tpu_summary")
    trainer.ignored("each loop goes to one log", "summary_interval", "validation_summary_subdir")
    trainer.ignored("a stop signal always saves", "preemption_on_demand_checkpoint")
    return given(
        steps=trainer.get("train_steps", NonNegativeInt, 0),
        log_every=trainer.get("steps_per_loop", PositiveInt, 1000),
        recovery=_recovery(trainer),
    )


def _recovery(trainer: Keys) -> dict[str, Any] | None:
    attempts = trainer.get("recovery_max_trials", _Steps, 0)
    if attempts < 0:
        trainer.ignored("recovery is off", "loss_upper_bound", "recovery_begin_steps")
        trainer.file.note("a NaN loss stops the run, where Garden without recovery would go on.")
        return None
    bound = trainer.get("loss_upper_bound", Positive)
    start = trainer.get("recovery_begin_steps", NonNegativeInt, 0)
    if not (attempts or bound or start):
        return None
    return {"attempts": attempts, "max_loss": bound or 1e6, "max_loss_from": start}


def _evaluation(trainer: Keys) -> dict[str, Any]:
    section = {"every": trainer.get("validation_interval", PositiveInt, 1000), "final": "last"}
    trainer.ignored("the run keeps it as --checkpoint best", "best_checkpoint_export_subdir")
    better = trainer.get("best_checkpoint_metric_comp", Literal["higher", "lower"], "higher")
    if path := trainer.get("best_checkpoint_eval_metric", str):
        name, bar, metric = path.rpartition("|")
        metric = re.sub(r"^top_(\d+)_accuracy$", r"top\1", metric.removeprefix("validation_"))
        section["metric"] = plain_name(name) + bar + metric
        section["goal"] = "max" if better == "higher" else "min"
    return section


def _eval_sets(
    root: Keys, routines: dict[str, Any], folder: str | None, eval_steps: int
) -> dict[str, Any]:
    entries = root.items("eval_tasks")
    if entries and len(routines) > 1:
        root.error("eval_tasks", "these go with a single task, not with task_routines.")
    main, routine = next(iter(routines.items()))
    sets = {}
    for name, entry in zip(_names(entries, (), [main]), entries, strict=True):
        config, data = entry / "task_config", entry / "task_config.validation_data"
        entry.ignored("the task is only evaluated", "task_weight", "task_config.train_data")
        same = ("model", "loss", "losses", "evaluation", "init_checkpoint", "allow_image_summary")
        config.ignored("the trained model is scored, as for its own task", *same)
        data.ignored("the trained model is scored, as for its own task", "parser")
        place = read_place(data, False, None if data.peek("input_path") else folder)
        size = data.get("global_batch_size", NonNegativeInt) or routine["batch_size"]
        if place is None:
            data.error("input_path", "give an input_path or a tfds_name.")
            continue
        if place.split and place.split != routine["data"].get("val_split", "validation"):
            data.refuse("tfds_split", "it must be the split that the task's validation_data has.")
        steps = _eval_steps(entry, eval_steps)
        sets[name] = given(data=place.location, routine=main, limit=steps and steps * size)
    return sets


def _privacy(keys: Keys, optimizer: dict[str, Any]) -> dict[str, Any] | None:
    clip = keys.get("clipping_norm", Amount, _UNCLIPPED) or _UNCLIPPED
    if noise := keys.get("noise_multiplier", Amount):
        keys.file.note(
            "Garden's differential_privacy_config clips whole batches and keeps no budget, which "
            "is not private. It becomes `privacy`: DP-SGD, which clips each example, samples "
            "batches at random and reports epsilon."
        )
        if clip >= _UNCLIPPED:
            keys.file.note("without a clipping_norm the noise would be near 1e8, so it is 1.")
        return {"noise_multiplier": noise, "clip": clip if clip < _UNCLIPPED else 1}
    if clip < _UNCLIPPED:
        keys.file.note("clipping_norm without noise is not private; it sets optimizer.clip_norm.")
        optimizer["clip_norm"] = min(clip, optimizer.get("clip_norm", clip))
    return None
