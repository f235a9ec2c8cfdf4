"""Folds keep the rules of the hold-out."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import write
from sklearn.model_selection import StratifiedKFold

from modelyard.data.config import DataConfig
from modelyard.data.dataset.load import open_splits
from modelyard.data.folds import folds_of, folds_of_groups
from modelyard.errors import InputError

pytestmark = pytest.mark.usefixtures("here")


def test_the_classes_are_shared_out_as_scikit_learn_does():
    labels = np.repeat([0, 1, 2], [23, 7, 11])
    folds = folds_of(labels, np.arange(len(labels)), 5)
    for number, (_, held) in enumerate(StratifiedKFold(5).split(labels, labels), 1):
        assert np.flatnonzero(folds == number).tolist() == held.tolist()


@given(st.lists(st.tuples(*(st.integers(0, top) for top in (2, 9, 40))), min_size=1, max_size=40))
def test_copies_and_groups_stay_whole_and_every_class_is_trained(samples):
    labels, groups, digests = np.array(samples).T
    plain, grouped = folds_of(labels, digests, 3), folds_of_groups(labels, groups, digests, 3)
    for folds, ties in ((plain, digests), (grouped, digests), (grouped, groups)):
        for held in (folds == number for number in (1, 2, 3)):
            assert not set(ties[held]) & set(ties[~held])
            assert set(labels[~held]) == set(labels)


@pytest.mark.parametrize("keys", [{}, {"group_pattern": r"p\d+"}])
def test_each_training_image_is_held_out_once(keys, caplog):
    names = [f"{'ab'[p % 2]}/p{p}_{n}.png" for p in range(6) for n in range(2)]
    write([*(f"train/{name}" for name in names), "val/a/p9.png"])
    held = []
    for number in (1, 2, 3):
        splits = open_splits(DataConfig(train="data", fold=(number, 3), **keys), 8)
        assert sorted(splits.sets["val"].labels) == [0, 0, 1, 1]
        held += [row["name"] for row in splits.records() if row["split"] == "val"]
    assert sorted(held) == sorted(names)
    assert "own val split is not used" in caplog.text
    with pytest.raises(InputError, match=r"fills only \d+ of 13 folds"):
        open_splits(DataConfig(train="data", fold=(1, 13), **keys), 8)
    with pytest.raises(InputError, match=r"Set task\.data\.val=null"):
        open_splits(DataConfig(train="data", val="data", fold=(1, 3)), 8)
