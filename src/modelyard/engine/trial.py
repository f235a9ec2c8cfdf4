"""A trial is a run that competes with others. Only the winner is scored on the test sets."""

import json
from typing import Any

from modelyard.config.dump import differences, outside
from modelyard.console import log
from modelyard.engine import resume
from modelyard.engine.config import Config
from modelyard.engine.launch import Launch
from modelyard.engine.ranking import Ranking
from modelyard.engine.trainer import Trainer
from modelyard.errors import InputError, listing


def open_trial(launch: Launch, search: str) -> tuple[Trainer, Ranking]:
    """A trainer that sees no test set, and what ranks its model. `search` is for messages."""
    launch.task._is_trial = True
    trainer = Trainer(launch, launch.resume_point())
    if not trainer.ranking:
        raise InputError(f"{search} compares models on validation data, and there is none.")
    return trainer, trainer.ranking


def score_winner(launch: Launch) -> None:
    """An ordinary resume, which scores the test sets."""
    log.info("The model that is kept now gets its test scores.")
    Trainer(launch, launch.resume_point()).train()


def shared_settings(config: Config[Any]) -> dict[str, Any]:
    """What the command chose for all its trials, and must choose again to resume them."""
    given = json.loads(json.dumps(resume.given(config)))
    keys = outside(given, ["train.time", *resume.harmless_keys(config, config)])
    return {key: given[key] for key in keys if given[key] != {}}


def require_same_settings(holder: str, before: dict[str, Any], now: dict[str, Any]) -> None:
    if changed := differences(before, now):
        lines = resume.change_lines(changed)
        raise InputError(f"{holder}:{listing(lines)}\nTo start afresh, choose another --out.")
