"""From the `task.data` section to training and validation records."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np

from modelyard.console import log
from modelyard.data.groups import require_apart
from modelyard.data.ledger import data_rules
from modelyard.data.sampler import derive_seed
from modelyard.errors import InputError
from modelyard.tasks.vlm.records.catalogue import resolve
from modelyard.tasks.vlm.records.config import RecordsConfig, SetConfig
from modelyard.tasks.vlm.records.record import Purpose
from modelyard.tasks.vlm.records.source import RecordSource
from modelyard.tasks.vlm.records.subjects import hold_out
from modelyard.tasks.vlm.records.validation import Checked, check
from modelyard.tasks.vlm.records.views import Drawn, Joined, Records

_SAMPLED_INPUTS = 32
_FEWEST_TO_SPLIT, _MOST_HELD_OUT = 20, 500


def open_train(data: RecordsConfig, purpose: Purpose, seed: int) -> tuple[Records, Records | None]:
    """An epoch's records, checked and mixed, and the validation records if there are any."""
    sets, found, test_groups = _checked_train(data, purpose, seed)
    given = _checked_val(data, purpose, seed, grouped=True) if data.val else found
    groups = {"train": _groups(sets), "val": _groups(given), "test": test_groups}
    require_apart(groups)
    parts, val = [each.records for each in sets], _joined(given)
    if _splits(data) and not given:
        parts, val = _split(sets, data.val_fraction, seed)
    elif data.val_fraction not in (0, "auto") and not data.val:
        log.info("task.data.val_fraction holds nothing out, since the data has a val split.")
    if data.mix != "concat":
        counts = quotas(list(map(len, parts)), data)
        log.info(f"An epoch draws {', '.join(f'{n:,}' for n in counts)} records from the sets.")
        parts = [
            part if count == len(part) else Drawn(part, count, derive_seed(seed, "mix", number))
            for number, (part, count) in enumerate(zip(parts, counts, strict=True))
        ]
        # Mixed here, since training may take them in order.
        parts = [Drawn(Joined(parts), sum(counts), derive_seed(seed, "mix"))]
    return Joined(parts, sum(each.skipped for each in sets)), val


def open_val(data: RecordsConfig, purpose: Purpose, seed: int) -> Records | None:
    """The validation records alone. The training sets are read only if they are to be split."""
    if data.val:
        return _joined(_checked_val(data, purpose, seed, grouped=False))
    if _splits(data):
        sets, found, _ = _checked_train(data, purpose, seed)
        return _joined(found) or _split(sets, data.val_fraction, seed)[1]
    found = []
    for config in data.train if data_rules() > 1 else ():
        source = RecordSource(config, purpose)
        if "val" in source.splits(data.streaming):
            found.append(check(source.open("val"), data.on_error))
            source.report(data.streaming)
    return _joined(found)


def layout_of(config: SetConfig, purpose: Purpose) -> dict[str, Any]:
    """How a set's records are read, apart from where they are."""
    keys = {"formatting", "columns", "tags", "rules"}
    keys |= {"choice_answers"} if config.choice_answers != "auto" else set()
    return resolve(config, purpose).model_dump(mode="json", include=keys)


def open_inputs(
    location: str, purpose: Purpose = "predict", layout: Mapping[str, Any] | None = None
) -> Records:
    """Records to answer, in a run's `layout` if the first fits it. Bad ones raise SampleError."""
    layout = fitting_layout(location, purpose, layout) if layout else None
    source = RecordSource(SetConfig(path=location, **layout or {}), purpose)
    records = source.whole()
    for index in range(min(len(records), _SAMPLED_INPUTS)):
        _reads(records, index)
    source.report()
    return records


def fitting_layout(
    location: str, purpose: Purpose, layout: Mapping[str, Any]
) -> Mapping[str, Any] | None:
    """A run's layout or the usual one, whichever reads more of the first records, or None."""
    counts = []
    for each in (layout, {}):
        records = RecordSource(SetConfig(path=location, **each), purpose).whole()
        head = range(min(len(records), _SAMPLED_INPUTS))
        counts.append(sum(_reads(records, index) for index in head))
    return (layout if counts[0] >= counts[1] else {}) if any(counts) else None


def _reads(records: Records, index: int) -> bool:
    with suppress(InputError):
        return bool(records[index])
    return False


def _limited(records: Records, config: SetConfig, seed: int) -> Records:
    if config.num_samples:
        records = Drawn(records, config.num_samples, derive_seed(seed, "num_samples"))
    return _first(records, config.max_samples)


def _first(records: Records, count: int | None) -> Records:
    return records.select(range(count)) if count and count < len(records) else records


def _checked_train(
    data: RecordsConfig, purpose: Purpose, seed: int
) -> tuple[list[Checked], list[Checked], set[str]]:
    """The training sets, the val splits that came with them, and their test splits' groups."""
    sets, found, test_groups = [], [], set()
    left = data.max_samples if data.mix == "concat" else None
    for config in data.train:
        source = RecordSource(config, purpose, groups=data)
        if left == 0:
            log.warning(f"max_samples leaves no room for {config.name or config.path}.")
        else:
            opened = source.train(data.streaming, data.on_error == "fail")
            records = _first(_limited(opened, source.config, seed), left)
            left = left and left - len(records)
            sets.append(check(records, data.on_error))
        splits = source.splits(data.streaming)
        if "val" in splits and not data.val:
            found.append(check(source.open("val"), data.on_error))
        if "test" in splits and (data.group_column or data.group_pattern):
            test_groups |= source.test_groups()
        source.report(data.streaming)
    return sets, found, test_groups


def _checked_val(data: RecordsConfig, purpose: Purpose, seed: int, grouped: bool) -> list[Checked]:
    sets = []
    for config in data.val or ():
        source = RecordSource(config, purpose, "task.data.val", data if grouped else None)
        sets.append(check(_limited(source.val(), source.config, seed), data.on_error))
        source.report()
    return sets


def _joined(sets: list[Checked]) -> Records | None:
    if not sets:
        return None
    return Joined([each.records for each in sets], sum(each.skipped for each in sets))


def _groups(sets: list[Checked]) -> set[str]:
    return {name for each in sets for names in each.groups for name in names}


def quotas(sizes: Sequence[int], data: RecordsConfig) -> list[int]:
    """How many records of each set an interleaved epoch has."""
    shares = [one.probability or 1 / len(sizes) for one in data.train]
    ends = [size / share for size, share in zip(sizes, shares, strict=True)]
    total = min(ends) if data.mix == "interleave_under" else max(ends)
    return [max(1, round(min(total, data.max_samples or total) * share)) for share in shares]


def _splits(data: RecordsConfig) -> bool:
    return bool(data.val_fraction) and not data.streaming


def _split(
    sets: list[Checked], fraction: float | Literal["auto"], seed: int
) -> tuple[list[Records], Records | None]:
    count = sum(len(each.records) for each in sets)
    amount = min(count // 10, _MOST_HELD_OUT) if fraction == "auto" else fraction
    ties = [
        [
            [*subjects, *(f"group {name}" for name in groups)]
            for subjects, groups in zip(each.subjects, each.groups, strict=True)
        ]
        for each in sets
    ]
    masks = hold_out(ties, amount, seed)
    held = sum(int(mask.sum()) for mask in masks)
    if fraction == "auto" and (count < _FEWEST_TO_SPLIT or not 0 < held <= 2 * amount):
        return [each.records for each in sets], None
    if not held:
        raise InputError(
            "val_fraction finds no record to hold out: each set keeps one, and records that show "
            "the same image stay together, as do those of a group. Set it to 0, or give val."
        )
    pairs = list(zip((each.records for each in sets), masks, strict=True))
    val = Joined([records.select(np.flatnonzero(mask)) for records, mask in pairs])
    return [records.select(np.flatnonzero(~mask)) for records, mask in pairs], val
