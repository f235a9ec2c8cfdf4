"""The config of each point and fold, and the checks that need no data."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

from modelyard import api
from modelyard.config.job import JobConfig
from modelyard.config.section import Section
from modelyard.console import log
from modelyard.data.config import SubsetKeys
from modelyard.engine.config import Config
from modelyard.errors import InputError, listing
from modelyard.sweep.space import Point, Space, as_overrides, corners

_MOST_CHECKED = 500


@dataclass(frozen=True)
class Configs:
    """What the command gave, from which each run's config is made."""

    sources: Sequence[str]
    fixed: Sequence[str]
    space: Space
    folds: int | None = None
    dialect: str | None = None

    def of(self, point: Point) -> list[Config[Any]]:
        """A config for each fold, or else one."""
        with _without_notes():
            config = self._load(point)
        if not self.folds:
            return [config]
        paths = [path for path, _ in _data_sections(config)]
        return [
            reduce(lambda each, path: _with(each, [*path, "fold"], fold), paths, config)
            for fold in ((number + 1, self.folds) for number in range(self.folds))
        ]

    def check(self) -> Config[Any]:
        """Refuse a value that works at no point, and warn of other invalid points.

        Returns the config of the first valid point.
        """
        valid: list[tuple[Point, Config[Any]]] = []
        invalid: list[tuple[Point, InputError]] = []
        for point in itertools.islice(corners(self.space), _MOST_CHECKED):
            try:
                with _without_notes():
                    valid.append((point, self._load(point)))
            except InputError as error:
                invalid.append((point, error))
        usable = {pair for point, _ in valid for pair in point.items()}
        is_whole = len(valid) + len(invalid) < _MOST_CHECKED
        for point, fault in invalid:
            if not valid or (is_whole and not usable.issuperset(point.items())):
                raise fault
        for _, config in valid:
            self._require_sweepable(config, valid[0][1])
        if invalid:
            lines = [f"{' '.join(as_overrides(point))}: {fault}" for point, fault in invalid]
            log.warning(f"these points are invalid, and their trials will fail:{listing(lines)}")
        return self._load(valid[0][0])  # A foreign config's notes are shown this once.

    def _load(self, point: Point) -> Config[Any]:
        overrides = [*self.fixed, *as_overrides(point)]
        config, reading = api.open_config(self.sources, overrides, self.dialect)
        if isinstance(config, JobConfig) or reading.translation.action != "train":
            raise InputError("this config trains nothing, so there is nothing to sweep.")
        return config

    def _require_sweepable(self, config: Config[Any], first: Config[Any]) -> None:
        def ranked_by(each: Config[Any]) -> tuple[Any, ...]:
            return each.task.type, each.evaluation.metric, each.evaluation.goal

        if config.privacy:
            raise InputError(
                "privacy: each trial would spend the budget again, so a private run is not swept. "
                "Sweep on public data with privacy=null, and then train once."
            )
        if config.train.time:
            raise InputError("train.time runs trials of its own. To sweep, set train.time=null.")
        if ranked_by(config) != ranked_by(first):
            raise InputError(
                "all trials are ranked by one score, so task.type, evaluation.metric and "
                "evaluation.goal cannot be swept."
            )
        for path, data in _data_sections(config) if self.folds else ():
            key = ".".join(path)
            if data.val:
                raise InputError(
                    f"--folds validates on parts of the training data. Set {key}.val=null, or "
                    f"name that data as {key}.test."
                )
            usual = type(data).model_fields["val_fraction"].default
            if data.fold or data.val_fraction not in (0, usual):
                name = "fold" if data.fold else "val_fraction"
                raise InputError(f"--folds decides what is held out. Remove {key}.{name}.")


def _data_sections(config: Config[Any]) -> list[tuple[list[str], Any]]:
    """Each section that can be divided into folds, with the names that lead to it."""
    keys = (key for key in config.task.data_keys if key.endswith(".train"))
    paths = [f"task.{key}".split(".")[:-1] for key in keys]
    found = [(path, reduce(lambda node, name: dict(node)[name], path, config)) for path in paths]
    if not found or not all(isinstance(data, SubsetKeys) for _, data in found):
        raise InputError(
            f"--folds is for classify, multitask and its kinds of routine. The task "
            f"{config.task.type} cannot divide its data into folds. For a spread, sweep seed=0,1,2."
        )
    return found


def _with(node: Any, path: list[str], value: Any) -> Any:
    """A copy of a section or mapping, with a value at the end of the path."""
    name, *rest = path
    change = {name: _with(dict(node)[name], rest, value) if rest else value}
    return node.replace(**change) if isinstance(node, Section) else node | change


@contextmanager
def _without_notes() -> Iterator[None]:
    def drop(_record: logging.LogRecord) -> bool:
        return False

    log.addFilter(drop)
    try:
        yield
    finally:
        log.removeFilter(drop)
