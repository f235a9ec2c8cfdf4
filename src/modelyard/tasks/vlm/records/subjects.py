"""Chooses validation records that share no image or video with the training records."""

from collections.abc import Sequence

import numpy as np

from modelyard.data.groups import root_of
from modelyard.data.sampler import derive_seed

Subjects = Sequence[Sequence[str]]
"""For each record, the names of what it shows."""


def hold_out(sets: Sequence[Subjects], amount: float, seed: int) -> list[np.ndarray]:
    """A held-out mask for each set. `amount` is a fraction of the records, or a count from 1 up.

    Records that share a subject stay together, and each set keeps at least one for training.
    """
    owners = np.repeat(np.arange(len(sets)), list(map(len, sets)))
    groups = _groups([names for subjects in sets for names in subjects])
    shuffled = sorted(groups, key=lambda name: derive_seed(seed, "val", name))
    kept = set({owner: name for name in shuffled for owner in owners[groups[name]]}.values())
    free = [groups[name] for name in shuffled if name not in kept]

    missing = amount if amount >= 1 else max(1, round(amount * len(owners)))
    held = np.zeros(len(owners), bool)
    for members in free:
        if len(members) < 2 * missing:  # A larger group would overshoot by more than it helps.
            held[members] = True
            missing -= len(members)
    if free and not held.any():
        held[min(free, key=len)] = True
    return [held[owners == number] for number in range(len(sets))]


def _groups(subjects: Subjects) -> dict[str, list[int]]:
    """Group the records that share subjects, by the smallest subject name in each group."""
    parents: dict[str, str] = {}
    for names in subjects:
        for name in names[1:]:
            first, second = sorted([root_of(names[0], parents), root_of(name, parents)])
            parents[second] = first
    groups: dict[str, list[int]] = {}
    for index, names in enumerate(subjects):
        groups.setdefault(root_of(names[0], parents), []).append(index)
    return groups
