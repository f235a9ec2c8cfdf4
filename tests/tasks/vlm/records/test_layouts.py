import base64
import json
import logging
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conversation_helpers import chat, opened, questions, write, write_image

from modelyard.data.ledger import Ledger
from modelyard.errors import InputError
from modelyard.tasks.vlm.records.record import Message, ToolCall
from modelyard.tasks.vlm.records.sets import open_inputs

pytestmark = pytest.mark.usefixtures("here")


def user(content, **keys):
    return {"role": "user", "content": content, **keys}


def reply(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def read(row, purpose="sft", **options):
    return opened({"path": write("a.json", [row]), **options}, purpose)[0][0]


def texts(record):
    return [message.content for message in record.messages]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user("q")], "completion": [reply("a")], "image": "x.png"},
        {"prompt": [user([{"type": "image"}, {"type": "text", "text": "q"}])], "completion": "a"}
        | {"images": ["x.png"]},
        {"prompt": "q", "completion": "a", "image": "x.png"},
        {"messages": [user("q"), reply("a")], "image_path": "x.png"},
        {"messages": json.dumps([user("q"), reply("a")]), "images": '["x.png"]'},
        {"conversations": {"from": ["human", "gpt"], "value": ["q", "a"]}, "image": "x.png"},
        {"conversation": [{"human": "q", "assistant": "a"}], "images": ["x.png"]},
        {"texts": [{"user": "q", "assistant": "a", "source": "s"}], "images": ["x.png"]},
        {"query": "<image>q", "response": "a", "images": ["x.png"], "channel": "c"},
        {"Question": "q", "Answer": "a", "Image Path": "x.png"},
        {"imgname": "x.png", "query": "q", "label": "a"},
        {"image": "x.png", "query": "q", "label": ["a"], "human_or_machine": 0},
        {"file_name": "x.png", "question": "q", "answers": ["b", "a", "a"]},
        {"image": "x.png", "question": "q", "answers": [{"answer": "a", "answer_id": 1}]},
        {"image": "x.png", "prefix": "q", "suffix": "a"},
        {"question_id": 1, "image": "x.png", "text": "q", "label": "a"},
        {"image_id": "x", "question": "q", "answer": "a"},
        {"scan": "x.png", "problem": "q", "solution": "a"},
    ],
)
def test_layouts_of_one_question_read_alike(row):
    write_image("images/x.png")
    record = read(row)
    assert record.messages == (Message("user", "<image>q"), Message("assistant", "a"))
    assert [Path(image.path) for image in record.images] == [Path("images/x.png").absolute()]


def test_history_context_captions_and_several_images():
    row = {"system_prompt": "s", "query": "q", "response": "a", "history": [["h", "i"]]}
    assert (read(row).system, texts(read(row))) == ("s", ["h", "i", "q", "a"])
    squad = {"context": "c", "question": "q", "answers": {"text": ["a"], "answer_start": [0]}}
    assert texts(read(squad)) == ["c\nq", "a"]
    data = Path(write_image("x.png")).read_bytes()
    assert texts(read({"file_name": "x.png", "text": "A cat."})) == ["<image>", "A cat."]
    row = {"question": "q", "answer": True, "image_2": base64.b64encode(data).decode()}
    record = read(row | {"image_1": "x.png", "image_3": None})
    assert texts(record) == ["<image><image>q", "true"]
    assert [image.data for image in record.images] == [None, data]
    assert not read(chat("q", "a", file_name="notes.txt", source="x.png")).images


def test_one_line_says_how_a_file_was_read(caplog):
    caplog.set_level(logging.INFO)
    rows = [{"id": n, "messages": [user("q", name="Ann"), reply("a")]} for n in range(3)]
    opened(write("a.jsonl", rows))
    assert caplog.messages == [
        f"Read {Path('a.jsonl').absolute()} as conversations: 3 records; fields used: messages; "
        "not used: id, a message's name."
    ]


@pytest.mark.parametrize(
    ("row", "message", "keys", "result"),
    [
        (
            {"question": "q", "prompt": "p", "answer": "a"},
            "question or prompt could be the question.*columns.prompt=question",
            {"prompt": "prompt"},
            ["p", "a"],
        ),
        (
            {"question": "q", "response": "r", "answer": "a"},
            "columns.response=response",
            {"response": "answer"},
            ["q", "a"],
        ),
        ({"question": "q", "label": 0}, "columns.response", {"response": "label"}, ["q", "0"]),
        (
            {"prompt": "q", "chosen": "a", "rejected": "b"},
            "task.stage=dpo.*columns.response=chosen",
            {"response": "chosen"},
            ["q", "a"],
        ),
        (
            {"chosen": [user("q"), reply("a")], "rejected": [user("q"), reply("b")]},
            "columns.messages=chosen",
            {"messages": "chosen"},
            ["q", "a"],
        ),
        (
            chat("q", "a", rejected_response="b"),
            "task.stage=dpo.*columns.rejected=null",
            {"rejected": None},
            ["q", "a"],
        ),
        (chat("q", "a", weight=2.5), "columns.weight=null", {"weight": None}, ["q", "a"]),
        (chat("q", "a", label=False), "columns.label=null", {"label": None}, ["q", "a"]),
        (
            {"question": "q", "answer": "a", "left": "x.png", "right": "y.png"},
            "left or right could be the image",
            {"images": None},
            ["q", "a"],
        ),
    ],
)
def test_a_doubtful_record_stops_with_the_key_that_settles_it(row, message, keys, result):
    with pytest.raises(InputError, match=message):
        read(row)
    assert texts(read(row, columns=keys)) == result


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [user("q"), reply("a", loss_scale=2.0)]}, "loss_scale is 2.0"),
        ({"messages": [user("q"), reply("a", weight=0)]}, "none of its replies"),
        (chat("Find <ref-object>", "<bbox>", objects={"ref": ["a"]}), "objects are not put"),
        (chat("q", "a", positive_messages=[[user("p")]]), "embedding or ranking"),
        ({"prompt": "q", "completions": ["a"], "labels": [False]}, "no field holds the answer"),
        ({"question": "q", "answer": [1, 2, 3, 4]}, "Write it as the text"),
        ({"question": "q", "answers": "['a' 'b']"}, "Write it as JSON"),
        ({"question": "q", "answer": "a", "image_id": 7}, "missing media"),
        ({"question": "q", "answer": ""}, "no field holds the answer"),
        ({"question": "", "answer": "a"}, "its question is empty"),
        ({"text": "words"}, "task.stage=pretrain"),
    ],
)
def test_what_cannot_be_honoured_is_refused(row, message):
    with pytest.raises(InputError, match=message):
        read(row)


@pytest.mark.parametrize("flags", [(True, False), (1, 0), ("True", "False")])
def test_bad_examples_of_unpaired_preferences_are_left_out(flags, caplog):
    rows = [{"prompt": str(flag), "completion": "a", "label": flag} for flag in flags]
    train, _ = opened(write("a.json", rows), on_error="fail")
    assert questions(train) == [str(flags[0])]
    assert "Left out 1 record. " in caplog.text
    assert texts(read(chat("q", "a", label=0))) == ["q", "a"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"prompt": [user("q")], "chosen": [reply("a")], "rejected": [reply("b")]},
        {"chosen": [user("q"), reply("a")], "rejected": [user("q"), reply("b")]},
        chat("q", "a", prompt="q", chosen=[user("q"), reply("a")])
        | {"rejected": [user("q"), reply("b")]},
        chat("q", "a", rejected_response="b"),
        chat("q", "a", rejected_messages=[user("q"), reply("b")]),
        {"query": "q", "response": "a", "rejected_response": "b"},
    ],
)
def test_ranked_pairs_read_alike(row):
    record = read(row, "rm")
    assert (texts(record), record.chosen.content, record.rejected.content) == (["q"], "a", "b")
    with pytest.raises(InputError, match="margin is not supported"):
        read(row | {"margin": 0.5}, "rm")


def test_plain_text_as_trl_and_swift_write_it():
    for row in ({"prompt": "It is", "completion": " blue."}, {"messages": [reply("It is blue.")]}):
        assert texts(read(row, "pretrain")) == ["It is blue."]


@pytest.mark.parametrize(
    ("offered", "answers", "learnt"),
    [
        ({"choices": ["x", "y"]}, [0, 1], ["A", "B"]),
        ({"options": "['x', 'y']"}, ["2", "1"], ["B", "A"]),
        ({"options": ["A. x", "B. y"]}, ["B", "A"], ["B", "A"]),
        ({"A": "x", "B": "y", "C": None}, ["y", "x"], ["y", "x"]),
        ({"option_1": "x", "option_2": "y"}, [1, 2], ["A", "B"]),
        ({"choices": {"label": ["A", "B"], "text": ["x", "y"]}}, ["A", "B"], ["A", "B"]),
    ],
)
def test_choices_are_lettered_below_the_question(offered, answers, learnt):
    rows = [{"question": "q", **offered, "answer": answer} for answer in answers]
    train, _ = opened(write("a.json", rows))
    assert list(map(texts, train)) == [["q\nA. x\nB. y", each] for each in learnt]


def test_a_position_that_could_count_from_0_or_1_needs_its_key():
    row = {"question": "q", "choices": ["x", "y"], "answer": 1}
    with pytest.raises(InputError, match="choice_answers to from_0 or from_1"):
        read(row)
    assert [texts(read(row, choice_answers=way))[1] for way in ("from_0", "from_1")] == ["B", "A"]
    assert texts(open_inputs("a.json")[0])[0] == "q\nA. x\nB. y"


def test_swift_gives_each_tool_call_a_message():
    calls = [{"role": "tool_call", "content": f'{{"name": "{name}"}}'} for name in "fg"]
    result = {"role": "tool_response", "content": "ok"}
    record = read({"messages": [user("q"), reply("Wait."), *calls, result, reply("a")]})
    assert record.messages[1] == Message(
        "assistant", "Wait.", (ToolCall("f", {}), ToolCall("g", {}))
    )
    assert record.messages[2] == Message("tool", "ok")


def test_tools_in_parquet_keep_their_own_arguments_alone():
    rows = []
    for name, key, value in (("dim", "percent", 5), ("play", "title", "Tune")):
        call = {"type": "function", "function": {"name": name, "arguments": {key: value}}}
        tool = {"name": name, "parameters": {"properties": {key: {"type": "any"}}}}
        messages = [user("q"), reply(None, tool_calls=[call])]
        rows.append({"messages": messages, "tools": [{"type": "function", "function": tool}]})
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    for record, row in zip(opened("a.parquet")[0], rows, strict=True):
        assert list(record.tools) == row["tools"]
        assert record.messages[1].calls == (
            ToolCall(**row["messages"][1]["tool_calls"][0]["function"]),
        )


def test_images_and_class_names_as_datasets_stores_them():
    data = Path(write_image("x.png")).read_bytes()
    features = {"question": datasets.Value("string"), "picture": datasets.Image()}
    features["answer"] = datasets.ClassLabel(names=["no", "yes"])
    columns = {"question": ["q"], "picture": [{"bytes": data, "path": None}], "answer": [1]}
    datasets.Dataset.from_dict(columns, datasets.Features(features)).to_parquet("a.parquet")
    record = opened("a.parquet")[0][0]
    assert (texts(record), record.images[0].data) == (["<image>q", "yes"], data)


def test_an_old_run_keeps_the_records_that_it_began_with():
    write_image("x.png")
    masked = {"messages": [user("masked"), reply("a", loss=False)], "label": False}
    rows = [masked, chat("unmarked", "a", images="x.png"), {"question": "flat", "answer": "a"}]
    write("set/train.jsonl", rows)
    write("set/test.jsonl", [chat("test", "a")])
    with Ledger(rules=1).active():
        train, val = opened("set")
    assert (questions(train), val) == (["test", "masked"], None)
    assert train[1].messages[1] == Message("assistant", "a")
    assert questions(opened("set")[0]) == ["<image>unmarked", "flat"]


def test_an_empty_choice_moves_no_other():
    for empty in ("", None):
        row = {"question": "q", "A": "x", "B": empty, "C": "z", "D": "", "answer": "C"}
        assert texts(read(row)) == ["q\nA. x\nC. z", "C"]
        assert texts(read(row | {"answer": 2}, choice_answers="from_0"))[1] == "C"


def test_loss_weight_and_a_kto_tag_that_is_a_number():
    row = {"messages": [user("q"), reply("bad", loss_weight=0.0), user("r"), reply("a")]}
    assert [turn.learnt for turn in read(row).messages[1::2]] == ["never", "always"]
    write("a.json", [chat(str(n), "a", kto_tag=n) for n in (0, 1)])
    assert questions(opened("a.json")[0]) == ["1"]
