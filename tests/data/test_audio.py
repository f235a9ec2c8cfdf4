"""Sound files as people save them, against the tone that was written."""

import io
import wave
from pathlib import Path

import av
import numpy as np
import pytest

from modelyard.data.media import audio
from modelyard.errors import SampleError

NAME = Path("clip")
FORMATS = {
    "wav": "pcm_s24le",
    "aiff": "pcm_s16be",
    "flac": "flac",
    "mp3": "libmp3lame",
    "ogg": "libopus",
    "webm": "libopus",
    "ipod": "aac",
}


def tone(rate, seconds=2):
    return 0.3 * np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate, dtype=np.float64)


def saved(form, rate=48000):
    """In stereo, with all of the tone on the left."""
    channels = np.stack([2 * tone(rate), 0 * tone(rate)]).astype(np.float32)
    frame = av.AudioFrame.from_ndarray(channels, format="fltp", layout="stereo")
    frame.sample_rate, frame.pts, buffer = rate, 0, io.BytesIO()
    with av.open(buffer, "w", form) as file:
        stream = file.add_stream(FORMATS[form], rate=rate)
        file.mux([*stream.encode(frame), *stream.encode()])
    return buffer.getvalue()


@pytest.mark.parametrize("form", FORMATS)
def test_channels_are_averaged_and_resampled_and_half_a_file_is_refused(form, tmp_path):
    (path := tmp_path / "a: b").write_bytes(data := saved(form))
    samples = audio.decode(path, None, 16000)
    assert len(samples) == np.ceil(float(audio.duration(NAME, data) * 16000))
    assert len(samples) == pytest.approx(32000, abs=400)
    np.testing.assert_allclose(samples[2000:30000], tone(16000)[2000:30000], atol=0.04)
    with pytest.raises(SampleError, match=r"clip: (cut short|unreadable audio)"):
        audio.duration(NAME, data[: len(data) // 2])


def test_samples_at_the_right_rate_are_exact():
    samples = tone(16000).astype(np.float32)
    assert np.array_equal(audio.decode(NAME, audio.as_wav(samples, 16000), 16000), samples)
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((whole := (samples * 2**15).astype("<i2")).tobytes())
    piped = bytearray(buffer.getvalue())
    piped[4:8] = piped[40:44] = b"\xff" * 4
    assert np.array_equal(audio.decode(NAME, bytes(piped), 16000), whole / 2**15)


def test_joined_files_may_change_their_rate():
    joined = saved("mp3") + saved("mp3", 22050)
    assert len(audio.decode(NAME, joined, 16000)) == pytest.approx(64000, rel=0.05)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "the file is empty"),
        (b"#EXTM3U\n#EXTINF:1,\nother.wav\n", "unreadable audio"),
        (audio.as_wav(np.zeros(0), 16000), "holds no sound"),
        (audio.as_wav(np.full(99, np.nan), 16000), "not numbers"),
    ],
)
def test_bad_files(data, cause):
    with pytest.raises(SampleError, match=cause):
        audio.duration(NAME, data)
