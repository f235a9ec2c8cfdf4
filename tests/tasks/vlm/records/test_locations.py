import csv
import gzip
import shutil
from pathlib import Path

import huggingface_hub
import pandas as pd
import pytest
from conversation_helpers import chat, numbered, opened, questions, write, write_image
from hypothesis import given, settings
from hypothesis import strategies as st

from modelyard.errors import InputError
from modelyard.tasks.vlm.records.config import RecordsConfig
from modelyard.tasks.vlm.records.sets import open_inputs, open_val

pytestmark = pytest.mark.usefixtures("here")

TEXT = st.text(' ab,;\t|"=\n[1.\u200bé', min_size=1, max_size=8).filter(str.strip)


def pairs(records):
    return [tuple(message.content for message in record.messages) for record in records]


@settings(max_examples=40, deadline=None)
@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_cells_stay_as_they_were_written(rows, delimiter):
    with Path("a.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=delimiter).writerows([("Question", "Answer"), *rows])
    assert pairs(opened("a.csv")[0]) == rows


@pytest.mark.parametrize(
    "text",
    [
        'sep=;\nMy questions;;\n\nimage;question;answer;\nx.png;"Cost; all?";007;\n;;;\n',
        'image, question, answer\nx.png, "Cost; all?", 007\nimage, question, answer\n',
        "image\tquestion\tanswer\nx.png\tCost; all?\t007",
    ],
)
def test_tables_as_people_save_them(text):
    write_image("x.png")
    Path("a.csv").write_text(text, "utf-16")
    assert pairs(opened("a.csv", on_error="fail")[0]) == [("<image>Cost; all?", "007")]


def test_lists_and_long_cells_in_a_table_from_pandas():
    limit = csv.field_size_limit()
    pd.DataFrame([chat("q" * 200_000, "it's", images=[write_image("x.png")])]).to_csv("a.csv.gz")
    assert pairs(opened("a.csv.gz")[0]) == [("<image>" + "q" * 200_000, "it's")]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('question,answer\nq,a\nq,"open\nq,a\n', "line 3: a quote is not closed"),
        ("question,answer\nq,one, two\n", "line 2: too many cells"),
        ("question,answer,answer\nq,a,b\n", "two columns are named answer"),
        ("Frage;Antwort\nq;a\n", "it has Frage, Antwort.*columns.prompt"),
    ],
)
def test_a_faulty_table_is_named(text, message):
    Path("a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        opened("a.csv")


@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "validation.jsonl", "test.jsonl"),
        ("train/a.json", "dev/a.json", "test/a.json"),
        ("x/data/train-00000-of-00001.json", "x/data/val-0.json", "x/data/test-0.json"),
        ("train_human.json", "val_aug.json", "TestSet.json"),
        ("qa.jsonl", "qa_val.jsonl", "qa_test.jsonl"),
        ("my_test_set/train.json", "my_test_set/val.json", "my_test_set/test.json"),
    ],
)
def test_splits_are_found_and_test_is_never_trained_on(names):
    for name, split in zip(names, ("train", "val", "test"), strict=True):
        write(f"set/{name}", numbered(1, split))
    for location in ("set", "set/**/*.json*", shutil.make_archive("set", "zip", ".", "set")):
        train, val = opened(location)
        assert (questions(train), questions(val)) == (["train0"], ["val0"])
        assert open_val(RecordsConfig(train=location), "sft", 0).fingerprint() == val.fingerprint()
    assert questions(opened("set", val="set")[1]) == ["val0"]
    assert questions(opened(f"set/{names[2]}")[0]) == ["test0"]
    assert len(open_inputs("set")) == 3


def test_files_that_are_not_splits(caplog):
    for name in ("a/bullet_train.json", "a/car.json", "b/train.json", "b/extra.json"):
        write(name, numbered(1))
    assert len(opened("a")[0]) == len(opened("b")[0]) == 2
    write("b/test.json", numbered(1))
    assert len(opened("b")[0]) == 1
    assert "b/extra.json" in caplog.text
    with pytest.raises(InputError, match="no val split"):
        opened("a", val="b")
    write("c/data/test-0.json", numbered(1))
    write("d/test/a.json", numbered(1))
    for folder in "cd":
        with pytest.raises(InputError, match="no train split, only test"):
            opened(folder)
    assert len(opened("d/test")[0]) == 1


def test_a_field_gives_the_split():
    splits = ["train", "test", "Validation", "train"]
    write("a.jsonl", [chat(str(n), "a", split=split) for n, split in enumerate(splits)])
    assert list(map(questions, opened("a.jsonl"))) == [["0", "3"], ["2"]]
    assert len(opened({"path": "a.jsonl", "columns": {"split": None}})[0]) == 4
    with pytest.raises(InputError, match="a stream cannot be divided"):
        opened("a.jsonl", streaming=True)
    write("a.jsonl", [chat("q", "a", split=split) for split in [*splits, "restval"]])
    with pytest.raises(InputError, match=r"'restval'.*columns\.split=null"):
        opened("a.jsonl")


def test_an_imagefolder_on_the_hub(monkeypatch):
    for shade, split in enumerate(("train", "validation")):
        write_image(f"abc1234/{split}/x.png", shade)
        Path(f"abc1234/{split}/metadata.csv").write_text(
            f"file_name,question,answer\nx.png,q,{split}"
        )
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: [])
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda *_, **__: Path("abc1234").absolute()
    )
    train, val = opened("hf://datasets/me/charts")
    assert pairs([*train, *val]) == [("<image>q", "train"), ("<image>q", "validation")]
    assert Path(val[0].images[0].path).parent.name == "validation"


def test_a_gzipped_file_finds_the_images_beside_it_and_a_document_its_records():
    write_image("set/x.png")
    plain = Path(write("set/a.jsonl", [chat("q", "a", image="x.png")]))
    Path("set/a.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes()))
    for location in ("set/a.jsonl.gz", "set"):
        assert pairs(opened(location)[0]) == [("<image>q", "a")]
    Path("a.json").write_text('{"version": 1, "data": [{"question": "q", "answers": ["a"]}]}')
    assert pairs(opened("a.json")[0]) == [("q", "a")]


@pytest.mark.parametrize("keys", [{"group_column": "patient"}, {"group_pattern": r"p(\d)_"}])
def test_a_group_stays_on_one_side(keys):
    rows = [
        {
            "image": write_image(f"p{n % 5}_{n}.png", n),
            "question": n % 5,
            "answer": n,
            "patient": n % 5,
        }
        for n in range(20)
    ]
    write("a.json", rows)
    for seed in range(3):
        train, val = opened("a.json", seed=seed, val_fraction=0.2, **keys)
        assert len(val) == 4
        assert not set(questions(train)) & set(questions(val))
    write("set/train.json", rows[:3])
    write("set/test.json", [rows[7] | {"answer": None}])
    with pytest.raises(InputError, match="2: train and test"):
        opened("set", **keys)
    with pytest.raises(InputError, match="2: train and val"):
        opened("set/train.json", val=write("b.json", rows[7:9]), **keys)
    with pytest.raises(InputError, match=r"record 1: .*task\.data\.group_"):
        opened(write("b.json", numbered(2)), **keys)


@pytest.mark.parametrize("name", ["heldout", "held-out"])
def test_other_names_for_test_data_are_not_trained_on(name):
    write("a.jsonl", [chat("q", "a", split=split) for split in ("train", name)])
    with pytest.raises(InputError, match=r"columns\.split=null"):
        opened("a.jsonl")


def test_an_index_beside_the_records_is_left_out():
    write("set/a.jsonl", numbered(1))
    Path("set/metadata.csv").write_text("file_name,licence\nx.png,CC0")
    assert len(opened("set", on_error="fail")[0]) == 1
