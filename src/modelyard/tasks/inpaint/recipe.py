"""StyleGAN's training defaults, for the settings that a config leaves out."""

from typing import Any

from modelyard.console import log
from modelyard.engine.config import Config
from modelyard.errors import InputError
from modelyard.optim.config import OptimizerConfig
from modelyard.tasks.inpaint.config import InpaintConfig

InpaintRun = Config[InpaintConfig]


def resolve_defaults(config: InpaintRun) -> InpaintRun:
    if config.runtime.parallel.param_dtype not in (None, "fp32"):
        raise InputError("runtime.parallel.param_dtype: a GAN's styles need fp32 parameters")
    loss, projected = config.task.loss, config.task.discriminator.projected
    if projected and loss.r1.weight:
        raise InputError("task.loss.r1: a projected discriminator takes no R1. Set it to 0.")
    if loss.adversarial == "masked_hinge" and not projected:
        raise InputError(
            "task.loss.adversarial: masked_hinge needs the patch scores of "
            "task.discriminator.projected. Set that, or use hinge."
        )
    if keys := _unused_keys(config.task):
        log.warning(f"nothing in this config uses {', '.join(keys)}")
    config = _with_optimizers(config)
    train = config.train
    ranked = config.evaluation.metric or next(iter(config.task.metrics.during), "")
    config = config.fill({"evaluation.goal": "max" if "diversity" in ranked else "min"})
    return config.fill({"train.epochs": 100} if train.steps is None else {})


def _unused_keys(task: InpaintConfig) -> list[str]:
    data, metrics = task.data, task.metrics
    surface = task.generator.embedding or task.discriminator.embedding
    posed = task.generator.keypoint_count
    has_ppl = any("ppl" in name for name in metrics.during + metrics.final)
    keys = {
        "data.embed_map": data.embed_map and not surface,
        "data.symmetry": data.symmetry and not (surface and data.hflip),
        "data.train_keypoints": data.train_keypoints and not posed,
        "data.val_keypoints": data.val_keypoints and not posed,
        "metrics.final_limit": metrics.final_limit and not metrics.final,
        "metrics.ppl_size": metrics.ppl_size and not has_ppl,
    }
    return [f"task.{key}" for key, unused in keys.items() if unused]


def _with_optimizers(config: InpaintRun) -> InpaintRun:
    """A network with no section of its own uses `optimizer`. Its own section is never rescaled."""
    r1, named = config.task.loss.r1, dict(config.optimizers)
    # Lazy regularisation: rescale the learning rate and betas as if R1 were an extra step.
    lazy = r1.every / (r1.every + 1) if r1.weight and r1.every > 1 else 1
    if {"generator", "discriminator"} - named.keys():
        for name, factor in (("generator", 1), ("discriminator", lazy)):
            named.setdefault(name, _rescaled(_filled(config.optimizer, 1), factor))
        config = config.replace(optimizer=OptimizerConfig())
    factors = {name: lazy if name == "discriminator" else 1 for name in named}
    return config.replace(optimizers={key: _filled(named[key], factors[key]) for key in named})


def _filled(section: OptimizerConfig, factor: float) -> OptimizerConfig:
    changes: dict[str, Any] = {}
    if section.weight_decay == "auto":  # which makes AdamW Adam
        changes["weight_decay"] = 0
    if section.type in ("adam", "adamw"):
        changes["lr"] = 0.002 * factor if section.lr == "auto" else section.lr
        changes["betas"] = section.betas or (0, 0.99**factor)
    return section.replace(**changes).resolve()


def _rescaled(section: OptimizerConfig, factor: float) -> OptimizerConfig:
    betas = section.betas and tuple(beta**factor for beta in section.betas)
    return section.replace(lr=float(section.lr) * factor, betas=betas)
