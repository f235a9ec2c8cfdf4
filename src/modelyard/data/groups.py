"""Groups of samples, such as a patient's, that must stay on one side of every split."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import TypeVar

import numpy as np

from modelyard.errors import InputError, listing

T = TypeVar("T")


def root_of(item: T, parents: dict[T, T]) -> T:
    """The find of a union-find, with path halving. An item without a parent is its own root."""
    while (parent := parents.get(item, item)) != item:
        parents[item] = parents.get(parent, parent)
        item = parents[item]
    return item


def group_in(name: str, pattern: str, what: str = "group") -> str:
    """What the pattern's parentheses capture in a sample's path, or else all that it matches."""
    if not (match := re.search(pattern, name)):
        raise InputError(
            f"task.data.{what}_pattern, {pattern}, matches nothing in {name}. "
            f"Every sample needs a {what}."
        )
    return "/".join(filter(None, match.groups())) or match[0]


def require_apart(groups: Mapping[str, Collection[str]]) -> None:
    """Refuse splits that came with the data, if one of the `groups` of each is in another too."""
    homes: dict[str, list[str]] = {}
    for split, names in groups.items():
        for name in set(names):
            homes.setdefault(name, []).append(split)
    if shared := sorted(f"{name}: {' and '.join(s)}" for name, s in homes.items() if len(s) > 1):
        raise InputError(
            "These groups are in more than one split. Move each to one side, or remove "
            f"task.data.group_column or group_pattern to accept that:{listing(shared)}"
        )


def hold_out_groups(
    labels: np.ndarray, groups: np.ndarray, digests: np.ndarray, fraction: float
) -> np.ndarray:
    """A mask of whole groups, with about `fraction` of each class. Each class keeps a sample.

    `groups` has a hash of each sample's group. Groups that share an image stay together.
    """
    groups = join_groups(groups, digests)
    members: dict[int, Counter[int]] = defaultdict(Counter)
    for group, label in zip(groups.tolist(), labels.tolist(), strict=True):
        members[group][label] += 1
    sizes, held, chosen = np.bincount(labels).tolist(), Counter[int](), []

    def gain(counts: Counter[int]) -> float:
        """How much closer the classes come to their shares, in squared error."""
        if any(held[label] + count == sizes[label] for label, count in counts.items()):
            return -math.inf
        missing = ((n / sizes[c], fraction - held[c] / sizes[c]) for c, n in counts.items())
        return sum(share * (2 * short - share) for share, short in missing)

    for group in sorted(members):
        if gain(members[group]) > 0:
            held.update(members[group])
            chosen.append(group)
    if (
        not chosen
        and gain(members[best := max(members, key=lambda g: gain(members[g]))]) > -math.inf
    ):
        chosen.append(best)
    return np.isin(groups, np.array(chosen, groups.dtype))


def join_groups(groups: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """Each sample's group, once those that share an image are one."""
    while True:
        joined = _least(_least(groups, digests), groups)
        if np.array_equal(joined, groups):
            return groups
        groups = joined


def _least(values: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """For each sample, the least value among those with its key."""
    order = np.lexsort((values, keys))
    unique, first = np.unique(keys[order], return_index=True)
    return values[order][first][np.searchsorted(unique, keys)]
