"""Audio in each layout of a record."""

import base64
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conversation_helpers import chat, opened, write, write_image

from modelyard.data.media.audio import as_wav
from modelyard.errors import InputError
from modelyard.tasks.vlm.records.media import load_audio

SAMPLES = np.linspace(-1, 1, 200, dtype=np.float32)
WAV = as_wav(SAMPLES, 16000)
BASE64 = base64.b64encode(WAV).decode()
QUESTION = {"type": "text", "text": "q"}


@pytest.fixture(autouse=True)
def _clip(here):
    Path("wavs").mkdir()
    Path("wavs/a.wav").write_bytes(WAV)


def read(row, purpose="sft", **options):
    return opened({"path": write("a.json", [row]), **options}, purpose)[0][0]


def assert_heard(record, *texts):
    assert [message.content for message in record.messages] == list(texts)
    (clip,) = record.audios
    assert np.array_equal(load_audio(clip, 16000), SAMPLES)


@pytest.mark.parametrize(
    "row",
    [
        chat("<audio>q", "a", audios=["a.wav"]),
        chat("q", "a", audio="wavs/a.wav"),
        chat("q", "a", speech_file="a.wav"),
        chat("q", "a", audio={"array": SAMPLES.tolist(), "sampling_rate": 16000}),
        chat([{"type": "audio"}, QUESTION], "a", audios=BASE64),
        chat([{"type": "audio", "audio": "a.wav"}, QUESTION], "a"),
        chat([{"type": "audio", "audio_url": "a.wav"}, QUESTION], "a"),
        chat([{"type": "audio_url", "audio_url": {"url": f"data:,{BASE64}"}}, QUESTION], "a"),
        chat([{"type": "input_audio", "input_audio": {"data": BASE64}}, QUESTION], "a"),
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]}
        | {"audio": "a.wav"},
        {"instruction": "<audio>q", "output": "a", "audios": ["a.wav"]},
        {"question": "q", "answer": "a", "recording": "a.wav"},
        {"prompt": "q", "text": "a", "audio": "a.wav"},
    ],
)
def test_layouts(row):
    record = read(row)
    assert_heard(record, "<audio>q", "a")
    assert not record.images


def test_transcripts_in_a_table_and_in_parquet():
    Path("metadata.csv").write_text("file_name,transcription\na.wav,007\n")
    assert_heard(opened("metadata.csv")[0][0], "<audio>", "007")
    for column in ("audio", "utterance"):
        row = {column: {"bytes": WAV, "path": None}, "sentence": "a"}
        pq.write_table(pa.Table.from_pylist([row]), f"{column}.parquet")
        assert_heard(opened(f"{column}.parquet")[0][0], "<audio>", "a")


def test_clips_beside_images_in_pairs_and_in_turns_that_are_dropped():
    write_image("x.png")
    both = read({"question": "q", "answer": "a", "image_path": "x.png", "audio_path": "a.wav"})
    assert_heard(both, "<image><audio>q", "a")
    assert_heard(read(chat("q", chosen="a", rejected="b", audio="a.wav"), "rm"), "<audio>q")
    row = chat("<audio>", "a", "<audio>", "b", audios=["a.wav"] * 2)
    row["messages"][-1]["loss"] = False
    assert_heard(read(row), "<audio>", "a")
    assert not read(chat("q", "a", audio="a.wav"), columns={"audios": None}).audios


def test_mindspeeds_records_for_qwen3_asr():
    said = [{"role": "system", "content": "s"}, *chat("<audio>unread", "a")["messages"]]
    for row in ({"prompt": "s", "text": "a"}, {"prompt": "s", "target": "a"}, {"messages": said}):
        record = read(row | {"audio": "a.wav"}, formatting="qwen3_asr")
        assert_heard(record, "<audio>", "a")
        assert record.system == "s"
    with pytest.raises(InputError, match="no field holds the transcript"):
        read({"audio": "a.wav"}, formatting="qwen3_asr")
