"""What a classifier tries with a `train.time`. Keys that the user has set limit the choice."""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

from modelyard import hub
from modelyard.config.paths import Written
from modelyard.config.stored import with_key_of
from modelyard.console import log
from modelyard.errors import InputError
from modelyard.runs.trials import Trials
from modelyard.tasks.image.classify import recipe
from modelyard.tasks.image.classify.config import (
    STEP_KEYS,
    ClassifyConfig,
    ClassifyRun,
    step_keys_of,
)
from modelyard.tasks.image.config import asks_for_rich_head, is_pretrained
from modelyard.vision.backbones import backbone

Settings = dict[str, Any]

# The default backbone and its larger kin, with the time that each takes for an image.
_BACKBONES = {"facebook/dinov2-small": 1, "facebook/dinov2-base": 3.3, "facebook/dinov2-large": 11}
_LARGEST_SIZE = 448
_PASSES_IN_A_STEP = 3.5
_FEWEST_EPOCHS, _MOST_EPOCHS = 2, 30
_MARGIN = 0.85
"""The share of the time left that a trial may be expected to take. A late one is lost."""


def trial_config(config: ClassifyRun, settings: Mapping[str, Any]) -> ClassifyRun:
    config = config.replace(train=config.train.replace(time=None))
    if "train.epochs" not in settings:
        plain = type(config)(task=ClassifyConfig(data=config.task.data))
        keys = [*STEP_KEYS, "task.solve_head"]
        config = reduce(lambda merged, key: with_key_of(merged, plain, key), keys, config)
    task = config.task.replace(tune=settings["task.tune"])
    if name := settings.get("task.model"):
        task = task.replace(model=task.model.replace(name=Written(name)))
    sizes = {key: settings[key] for key in ("task.image_size", "train.epochs") if key in settings}
    # The run's audit goes with the trial that it replaces, so one that takes steps needs its own.
    audit = {"task.audit": True} if "train.epochs" in settings else {}
    return config.replace(task=task).fill(sizes | audit)


def next_trial(config: ClassifyRun, done: Trials, left: float) -> Settings | None:
    if not is_pretrained(config):
        raise InputError("train.time starts from a pretrained model. From scratch, give epochs.")
    if config.task.teacher:
        raise InputError(
            "train.time may keep a model that takes no steps, and so never uses task.teacher. "
            "Give train.epochs instead, or give the time to the teacher's run."
        )
    if not done.trials:
        return {"task.tune": "head"}
    tried = [each.settings for each in done.trials]
    if "train.epochs" in tried[-1] and done.spent is None:
        return None  # Fine-tuning takes all the time that it can use, unless more is given later.
    planner = _Planner(config, done, left * _MARGIN)
    for settings in planner.wishes():
        if settings not in tried and _can_be_had(settings):
            return settings
    return None


def _can_be_had(settings: Settings) -> bool:
    if name := settings.get("task.model"):
        try:
            with hub.explained("train.time", name, ""):
                hub.fetch_file(name, "model.safetensors")
        except InputError as error:
            log.info(f"{name} is not tried. {str(error).strip()}")
            return False
    return True


class _Planner:
    """Changes one thing at a time in the best recipe so far."""

    def __init__(self, config: ClassifyRun, done: Trials, seconds: float) -> None:
        self.config, self.costs, self.seconds = config, done.costs, seconds
        frozen = [each for each in done.trials if each.won and "train.epochs" not in each.settings]
        self.best = frozen[-1].settings
        self.tried_models = {each.settings.get("task.model") for each in done.trials}
        self.quick_size = done.first["task.image_size"]

    def wishes(self) -> Iterator[Settings]:
        """Those that fit in the time, with the most promising first."""
        config = self.config
        if config.task.tune in ("auto", "head") and not step_keys_of(config):
            one_pass = self.costs["train"] + self.costs["final validation"]
            for settings in (*self._larger_backbone(), *self._larger_size()):
                if self._scale(settings) * one_pass <= self.seconds:
                    yield settings
        if not asks_for_rich_head(config.task):
            yield from self._fine_tuning()

    def _scale(self, settings: Settings) -> float:
        """The time for an image, over the first trial's."""
        size = settings.get("task.image_size", self.quick_size)
        return _BACKBONES.get(settings.get("task.model", ""), 1) * (size / self.quick_size) ** 2.2

    def _larger_backbone(self) -> Iterator[Settings]:
        model, names = self.config.task.model, list(_BACKBONES)
        if "name" in model.model_fields_set or model.options or self.config.init_from:
            return
        place = names.index(self.best.get("task.model", names[0]))
        for name in names[place + 1 : place + 2]:
            if name not in self.tried_models:
                yield self.best | {"task.model": name}

    def _larger_size(self) -> Iterator[Settings]:
        task = self.config.task
        if task.image_size != "auto" or self.config.init_from:
            return
        if step := recipe.size_step(backbone.look_up(task.model)):
            before = self.best.get("task.image_size", self.quick_size)
            if before < (size := round(before * 4 / 3 / step) * step) <= _LARGEST_SIZE:
                yield self.best | {"task.image_size": size}

    def _fine_tuning(self) -> Iterator[Settings]:
        task, costs = self.config.task, self.costs
        if task.tune == "head" and not step_keys_of(self.config):
            return
        epoch = _PASSES_IN_A_STEP * costs["train"] + costs["validation"]
        # The probe and the test for unknown images; the audit, calibration and two scorings.
        besides = 2 * costs["train"] + costs["validation"] + 4 * costs["final validation"]
        tuned = {"task.tune": "full" if task.tune == "auto" else task.tune}
        for start in (self.best, {}):
            settings = tuned | {"task.image_size": self.quick_size} | start | tuned
            epochs = int((self.seconds / self._scale(settings) - besides) / epoch)
            if epochs >= _FEWEST_EPOCHS:
                yield settings | {"train.epochs": min(epochs, _MOST_EPOCHS)}
