import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
from conversation_helpers import chat, numbered, opened, questions, write, write_image
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from modelyard.errors import InputError
from modelyard.tasks.vlm.records.config import RecordsConfig
from modelyard.tasks.vlm.records.sets import open_val
from modelyard.tasks.vlm.records.subjects import hold_out

pytestmark = pytest.mark.usefixtures("here")


def two_sets(*shares):
    paths = write("a.jsonl", numbered(12, "a")), write("b.json", numbered(30, "b"))
    return [
        {"path": p, "probability": s} for p, s in zip(paths, shares or (None, None), strict=True)
    ]


def test_sets_are_concatenated_and_cut():
    first, second = two_sets()
    train, val = opened([first | {"max_samples": 2}, second], max_samples=3, val="a.jsonl")
    assert (questions(train), len(val)) == (["a0", "a1", "b0"], 12)
    assert len(opened(first | {"max_samples": 1000}, max_samples=1000)[0]) == 12


@pytest.mark.parametrize(
    ("keys", "shares", "counts"),
    [
        ({"mix": "interleave_under"}, (), (12, 12)),
        ({"mix": "interleave_over"}, (), (30, 30)),
        ({"mix": "interleave_under"}, (0.75, 0.25), (12, 4)),
        ({"mix": "interleave_over"}, (0.75, 0.25), (90, 30)),
        ({"mix": "interleave_over", "max_samples": 8}, (0.75, 0.25), (6, 2)),
    ],
)
def test_interleaving_keeps_the_probabilities(keys, shares, counts):
    drawn = questions(opened(two_sets(*shares), **keys)[0])
    assert Counter(text[0] for text in drawn) == dict(zip("ab", counts, strict=True))
    for name in "ab":
        repeats = Counter(text for text in drawn if text[0] == name).values()
        assert max(repeats) - min(repeats) <= 1


def test_interleaved_sets_are_mixed_before_any_shuffle():
    drawn = [text[0] for text in questions(opened(two_sets(), mix="interleave_over")[0])]
    assert drawn != sorted(drawn)


def test_draws_depend_on_the_seed_alone():
    sets = two_sets()
    for train, keys in ((sets, {"mix": "interleave_under"}), (sets[1] | {"num_samples": 9}, {})):
        same, again, other = (opened(train, seed=seed, **keys)[0] for seed in (1, 1, 2))
        assert questions(same) == questions(again) != questions(other)
        assert same.fingerprint() == again.fingerprint() != other.fingerprint()
    repeated = Counter(questions(opened(sets[0] | {"num_samples": 30})[0]))
    assert Counter(repeated.values()) == {2: 6, 3: 6}


def test_the_fingerprint_follows_content_and_not_place():
    write_image("one/x.png")
    write("one/a.json", [chat("<image>", "a", images="x.png")])
    shutil.copytree("one", "two")
    original = opened("one/a.json")[0].fingerprint()
    assert opened("two/a.json")[0].fingerprint() == original
    assert opened({"path": "two", "rules": "mindspeed"})[0].fingerprint() != original
    write_image("two/x.png", shade=9)
    assert opened("two/a.json")[0].fingerprint() != original
    write("one/a.json", [chat("<image>", "b", images="x.png")])
    assert opened("one/a.json")[0].fingerprint() != original


def test_records_on_one_image_are_held_out_together():
    rows = [
        chat(f"<image>{shade}", "a", images=write_image(f"{shade}-{copy}.png", shade))
        for copy in range(3)
        for shade in range(10)
    ]
    write("a.json", rows)
    train, val = opened("a.json", val_fraction=0.2)
    assert (len(train), len(val)) == (24, 6)
    assert not set(questions(train)) & set(questions(val))
    config = RecordsConfig(train="a.json", val_fraction=6)
    assert questions(open_val(config, "sft", 0)) == questions(val)
    assert questions(open_val(config, "sft", 1)) != questions(val)
    write("a.json", rows[::10])
    with pytest.raises(InputError, match="same image stay together"):
        opened("a.json", val_fraction=0.2)


def test_no_repeat_of_a_held_out_record_is_trained_on():
    first, second = two_sets()
    train, val = opened(
        [first | {"num_samples": 24}, second], mix="interleave_over", val_fraction=9
    )
    assert not set(questions(train)) & set(questions(val))


SUBJECTS = st.lists(st.lists(st.sampled_from("abcdefghijkl"), min_size=1, max_size=3), min_size=1)


@settings(max_examples=30)
@given(st.lists(SUBJECTS, min_size=1, max_size=3))
def test_no_subject_is_on_both_sides_and_no_set_is_emptied(sets):
    sides = {True: set(), False: set()}
    for subjects, mask in zip(sets, hold_out(sets, 0.3, 0), strict=True):
        assert not mask.all()
        for names, held in zip(subjects, mask, strict=True):
            sides[held].update(names)
    assert not sides[True] & sides[False]


def catalogue(**entry):
    Path("data").mkdir(exist_ok=True)
    Path("data/dataset_info.json").write_text(
        json.dumps({"demo": {"file_name": "in/a.json"} | entry})
    )
    return {"path": "data", "name": "demo"}


def test_dataset_info_reads_only_the_columns_that_it_lists():
    write("data/in/a.json", [{"instruction": "q", "input": "more", "output": "a", "system": "S"}])
    record = opened(catalogue())[0][0]
    assert (record.messages[0].content, record.system) == ("q\nmore", None)
    columns = {"prompt": "instruction", "response": "output", "system": "system"}
    train, _ = opened(catalogue(columns=columns, num_samples=3))
    assert (questions(train), train[0].system) == (["q"] * 3, "S")

    write_image("data/x.png")
    write("data/in/a.json", [chat("<image>", "a", images=["x.png"])])
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user"}
    entry = {"formatting": "sharegpt", "columns": {"messages": "messages", "images": "images"}}
    assert opened(catalogue(**entry, tags=tags | {"assistant_tag": "assistant"}))[0][0].images
    with pytest.raises(InputError, match="the role 'assistant'"):
        opened(catalogue(**entry, tags=tags))


def test_an_entry_may_name_a_subset_on_the_hub(monkeypatch):
    for subset in ("en", "zh"):
        write(f"abc1234/{subset}/train.json", [{"instruction": subset, "output": "a"}])
    snapshots = {"me/sums": Path("abc1234").absolute()}
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: [])
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: snapshots[name])
    train, _ = opened(catalogue(file_name=None, hf_hub_url="me/sums", subset="zh"))
    assert questions(train) == ["zh"]


@pytest.mark.parametrize(
    ("entry", "keys", "message"),
    [
        ({}, {"name": "dmeo"}, "no entry 'dmeo'. The nearest are: demo"),
        ({}, {"name": None}, "an entry's `name`"),
        ({}, {"path": "elsewhere"}, "Cannot read .*dataset_info.json"),
        ({"file_name": None, "ms_hub_url": "a/b"}, {}, "give hf_hub_url"),
        ({"ranking": True}, {}, "the stages rm and dpo"),
        ({"columns": {"verdict": "label"}}, {}, "entry demo: columns.verdict"),
        ({"formating": "alpaca"}, {}, "unknown key formating"),
        ({"tags": ["role"]}, {}, "must be mappings"),
    ],
)
def test_a_bad_entry_is_named(entry, keys, message):
    with pytest.raises(InputError, match=message):
        opened(catalogue(**entry) | keys)


@pytest.mark.parametrize(
    "keys",
    [
        {"train": {"path": "a", "probability": 1}},
        {"train": [{"path": "a", "probability": 0.5}, "b"], "mix": "interleave_over"},
        {"train": "a", "streaming": True, "val_fraction": 0.1},
        {"train": "a", "val_fraction": 1.5},
        {"train": []},
    ],
)
def test_options_that_cannot_apply_are_refused(keys):
    with pytest.raises(ValidationError):
        RecordsConfig(**keys)
