import base64
import json
from pathlib import Path

import pytest
from conversation_helpers import chat, opened, write, write_image

from modelyard.errors import InputError
from modelyard.tasks.vlm.records.record import Message, ToolCall
from modelyard.tasks.vlm.records.sets import open_inputs

pytestmark = pytest.mark.usefixtures("here")

WEATHER = {"name": "weather", "arguments": {"city": "Oslo", "days": [1, 2]}}
CALL = ToolCall(**WEATHER)


def read(row, purpose="sft", **options):
    return opened({"path": write("a.json", [row]), **options}, purpose)[0][0]


def turns(record):
    return [(message.role, message.content) for message in record.messages]


def sharegpt(*pairs, **fields):
    return {"conversations": [{"from": role, "value": text} for role, text in pairs], **fields}


def test_alpaca_joins_prompt_and_query_after_the_history():
    row = {"instruction": "Add", "input": "1 2", "output": "3"}
    assert turns(read(row)) == [("user", "Add\n1 2"), ("assistant", "3")]
    record = read(row | {"input": "", "output": 0, "history": [["Hi", "Yes?"]], "system": "S"})
    assert [text for _, text in turns(record)] == ["Hi", "Yes?", "Add", "0"]
    assert record.system == "S"


def test_a_system_message_beats_the_system_column():
    talk = ("human", "q"), ("gpt", "a")
    assert read(sharegpt(("system", "inner"), *talk, system="outer")).system == "inner"
    assert read(sharegpt(*talk, system="outer")).system == "outer"
    assert read(sharegpt(*talk, system="outer"), columns={"system": None}).system is None
    assert read(chat("q", "a")).system is None


def test_columns_and_tags_are_mapped():
    row = {"talk": [{"who": "gpt", "says": " q "}, {"who": "bot", "says": "a"}]}
    tags = {"role": "who", "content": "says", "user": "gpt", "assistant": "bot"}
    options = {"columns": {"messages": "talk"}, "tags": tags}
    assert turns(read(row, **options)) == [("user", " q "), ("assistant", "a")]
    assert turns(read(row, **options, rules="mindspeed"))[0] == ("user", "q")


@pytest.mark.parametrize(
    ("text", "thought", "count"),
    [
        (json.dumps(WEATHER), "", 1),
        (json.dumps([WEATHER] * 2), "", 2),
        (
            f"<think>x</think>\n<tool_call>{json.dumps(WEATHER)}</tool_call>",
            "<think>x</think>\n",
            1,
        ),
    ],
)
def test_sharegpt_function_turns_become_calls(text, thought, count):
    talk = ("human", "q"), ("function_call", text), ("observation", "rain"), ("gpt", "a")
    record = read(sharegpt(*talk, tools='[{"name": "weather"}]'))
    assert record.messages[1] == Message("assistant", thought, (CALL,) * count)
    assert record.messages[2] == Message("tool", "rain")
    assert record.tools == ({"type": "function", "function": {"name": "weather"}},)


def test_openai_calls_results_and_reasoning():
    function = {"name": "weather", "arguments": json.dumps(WEATHER["arguments"])}
    messages = [
        {"role": "user", "content": "q"},
        {"role": "assistant", "content": "Wait.", "tool_calls": [{"function": function}]},
        {"role": "tool", "content": "rain"},
        {"role": "tool", "content": "sun"},
        {"role": "assistant", "content": "a", "reasoning_content": "hm"},
    ]
    record = read({"messages": messages})
    results = "rain\n</tool_response>\n<tool_response>\nsun"
    assert record.messages[1:] == (
        Message("assistant", "Wait.", (CALL,)),
        Message("tool", results),
        Message("assistant", "<think>\nhm\n</think>\n\na"),
    )

    messages.insert(4, {"role": "user", "content": "and?"})
    record = read({"messages": messages}, formatting="openai", rules="mindspeed")
    assert record.messages[1] == Message(
        "assistant",
        "Wait.\n\n<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
        "<parameter=days>\n[1, 2]\n</parameter>\n</function>\n</tool_call>",
    )
    assert record.messages[2].content == f"{results}\nand?"


def test_media_in_parts_and_a_bare_string():
    data = Path(write_image("one.png")).read_bytes()
    address = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    parts = [
        {"type": "image_url", "image_url": {"url": address}},
        {"type": "text", "text": "or"},
        {"type": "image", "image": "one.png"},
        {"type": "video", "video": ["one.png", "one.png"]},
    ]
    record = read(chat(parts, "a"))
    assert record.messages[0].content == "<image>or<image><video>"
    assert [image.data for image in record.images] == [data, None]
    assert len(record.videos[0]) == 2
    assert len(read(chat([{"type": "image"}], "a", images="one.png")).images) == 1


def test_media_is_found_in_its_folder_before_anywhere_else():
    for name in ("media/x.png", "x.png", "y.png"):
        write_image(name)
    record = read(chat("<image><image>", "a", images=["x.png", "y.png"]), media_dir="media")
    assert [Path(image.path) for image in record.images] == [
        Path("media/x.png").absolute(),
        Path("y.png").absolute(),
    ]


def test_ranked_pairs_plain_text_and_questions():
    replies = {name: {"from": "gpt", "value": name} for name in ("chosen", "rejected")}
    alpaca = {"instruction": "q", "chosen": "chosen", "rejected": "rejected"}
    for row in (sharegpt(("human", "q"), **replies), alpaca):
        record = read(row, "rm")
        assert turns(record) == [("user", "q")]
        assert (record.chosen.content, record.rejected.content) == ("chosen", "rejected")
    with pytest.raises(InputError, match="one reply as rejected"):
        read(alpaca | {"rejected": None}, "rm")
    for row in ({"text": "words"}, chat("words", "more")):
        assert turns(read(row, "pretrain")) == [("user", "words")]
    assert turns(open_inputs(write("ask.jsonl", [chat("q")]))[0]) == [("user", "q")]


BAD = [
    (chat("<image><image>", "a", images=["good.png"]), "placeholder count: 2 <image>"),
    (chat("<image>", "a", images=["good.png"] * 2), "placeholder count: 1 <image> in the text, 2"),
    (chat("<video>", "a"), "placeholder count: 1 <video>"),
    (chat("<image>", "a", images=["gone.png"]), "missing media: there is no file"),
    (chat("<image>", "a", images=["cut.png"]), "unreadable media"),
    (chat("<video>", "a", videos=["text.mp4"]), "unreadable media"),
    (chat("<image>", "a", images=["https://example.invalid/a.png"]), "is not fetched"),
    (chat("<image>", "a", images=[[3]]), "expected the path"),
    (chat("q"), "roles out of order"),
    (sharegpt(("gpt", "a")), "message 1: roles out of order"),
    (sharegpt(("human", "q"), ("human", "q"), ("gpt", "a")), "message 2: roles out of order"),
    (sharegpt(("human", "q"), ("system", "s"), ("gpt", "a")), "message 2: roles out of order"),
    (sharegpt(("human", "q"), ("robot", "a")), "the role 'robot'"),
    (sharegpt(("human", "q"), ("function_call", "{")), "expected JSON"),
    (sharegpt(("human", "q"), ("gpt", None)), "no text"),
    (chat("<audio>", "a"), "1 <audio> in the text, 0 in audios"),
    (chat("q", "a", audios=["a.wav"]), "missing media"),
    (chat("q", "a", audios=["text.mp4"]), "unreadable audio"),
    (chat([{"type": "input_audio"}], "a"), "1 <audio> in the text"),
    (chat("\ud83d", "a"), "surrogate"),
    ({"messages": []}, "empty"),
    ({"question": "q"}, "it has question"),
    ("text", "expected a mapping"),
]


@pytest.mark.parametrize(("row", "cause"), BAD)
def test_a_bad_record_is_named_and_skipped_or_stops_the_run(row, cause, caplog):
    Path("cut.png").write_bytes(Path(write_image("good.png")).read_bytes()[:50])
    Path("text.mp4").write_text("no video")
    write("a.jsonl", [chat("q", "a"), row])
    train, _ = opened("a.jsonl")
    assert (len(train), train.skipped) == (1, 1)
    assert "Skipped 1 of 2 records" in caplog.text
    with pytest.raises(InputError, match=rf"a\.jsonl, record 2: .*{cause}"):
        opened("a.jsonl", on_error="fail")


def test_a_set_without_a_good_record_always_stops():
    with pytest.raises(InputError, match="None of the records can be used"):
        read(chat("q"))
