"""What holds for rows and orders of any records."""

from functools import partial
from itertools import groupby

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from vlm_helpers import batch_of, built, chat, losses

from modelyard.tasks.vlm.data import packing

SEEDS = st.integers(0, 2**40)


def epoch(order, number):
    return [order.slot(number * order.size + place).sample for place in range(order.size)]


@given(st.lists(st.integers(1, 20), max_size=30), st.integers(20, 50), st.integers(1, 12))
def test_each_record_is_packed_once_and_a_row_closes_only_when_none_fits(lengths, capacity, window):
    rows = packing.pack(lengths, capacity, window)
    assert sorted(number for row in rows for number in row) == list(range(len(lengths)))
    for place, row in enumerate(rows):
        (own,) = {number // window for number in row}
        room = capacity - sum(lengths[number] for number in row)
        later = [number for each in rows[place + 1 :] for number in each if number // window == own]
        assert room >= 0 and all(lengths[number] > room for number in later)


@settings(max_examples=40)
@given(st.lists(st.integers(1, 99), min_size=1, max_size=70), SEEDS)
def test_sorting_by_length_keeps_each_record_and_a_resumed_run_sees_the_same(lengths, seed):
    arrangement = partial(packing.by_length, np.array(lengths))
    unbroken, resumed = (
        packing.GroupedSampler(seed, len(lengths), 1, arrangement=arrangement) for _ in "ab"
    )
    _, second = epoch(unbroken, 0), epoch(unbroken, 1)
    assert second == epoch(resumed, 1)
    assert sorted(second) == list(range(len(lengths)))
    stretch = [lengths[number] for number in second[:50]]
    assert stretch == sorted(stretch, reverse=True)


@settings(max_examples=40)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=20), SEEDS)
def test_the_records_of_a_subject_follow_each_other(names, seed):
    subjects = np.unique(names, return_inverse=True)[1]
    arrangement = partial(packing.by_subject, subjects)
    samples = epoch(packing.GroupedSampler(seed, len(names), 2, arrangement=arrangement), 3)
    assert sorted(samples) == list(range(len(names)))
    assert sorted(name for name, _ in groupby(names[n] for n in samples)) == sorted(set(names))


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize("packing", ["isolated", "joined"])
def test_a_packed_stream_gives_every_record_once_in_fuller_samples(packing):
    records = [chat(f"Add {n}", "x" * (n % 7)) for n in range(40)]
    task = {"data": {"streaming": True}, "max_length": 128}
    one_each = batch_of(built("llama", records, **task))
    alone = losses(built("llama", records, **task))["loss"][0]
    packed = built("llama", records, packing=packing, **task)
    assert len(packed.streams()["train"]) < len(one_each["rows"]) / 3
    batches = one_each, batch_of(packed)
    examples = [[each.dumps() for row in batch["rows"] for each in row] for batch in batches]
    assert len(examples[0]) == 40 and examples[0] == examples[1]
    same = torch.isclose(alone, losses(packed)["loss"][0], rtol=1e-5)
    assert same == (packing == "isolated")
    chains = packed._objective._chains(batch_of(packed), joined=True)
    assert max(sum(map(len, chain)) for chain in chains) <= 128


@pytest.mark.usefixtures("here")
def test_streamed_texts_are_joined_and_cut_into_rows():
    texts = ["a" * 9, "b" * 9, "c" * 9, "d" * 40]
    task = {"stage": "pretrain", "packing": "joined", "max_length": 36}
    vlm = built("llama", [{"text": text} for text in texts], data={"streaming": True}, **task)
    blocks = [each.ids for row in batch_of(vlm)["rows"] for each in row]
    assert max(map(len, blocks)) == 36
    whole = "".join(map(vlm.encoder.tokenizer.decode, blocks))
    assert whole == "".join(f"{text}<|im_end|>" for text in texts)
