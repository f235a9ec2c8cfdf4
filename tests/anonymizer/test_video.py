import json
import tracemalloc
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from cover_helpers import MASK, RED, anonymize, coco, find_red, is_red

from modelyard.anonymizer.video import pace
from modelyard.anonymizer.video_config import VideoConfig

GREEN = (40, 160, 90)


@pytest.fixture(autouse=True)
def shown(here, monkeypatch):
    return find_red(monkeypatch)


def film(name, codec="libx264", sound=None, times=range(0, 1200, 100), size=(96, 64), **more):
    """A red person who walks on green. Times are in ms."""
    options = {"movflags": "faststart"} if name.endswith(".mp4") else {}
    with av.open(name, "w", options=options) as file:
        file.metadata.update(location="+48.85+002.35/", title="SECRET")
        stream = file.add_stream(codec, 25 if codec == "mpeg2video" else 10)
        stream.width, stream.height = size
        stream.pix_fmt = more.get("pix_fmt", "yuv420p")
        stream.codec_context.colorspace = more.get("colorspace", 2)
        if codec == "libx264" and not name.endswith(".avi"):
            stream.codec_context.time_base = Fraction(1, 1000)
        if "rotation" in more:
            stream.set_display_rotation(more["rotation"], hflip=more.get("mirror", False))
        voice = sound and file.add_stream(sound, 48000, layout="mono")
        for index, time in enumerate(times):
            pixels = np.full((size[1], size[0], 3), GREEN, np.uint8)
            pixels[11:41, 7 + 2 * (index % 20) : 27 + 2 * (index % 20)] = RED
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.colorspace = stream.codec_context.colorspace
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            file.mux(stream.encode(frame))
            if voice:
                wave = np.sin(np.arange(4800, dtype=np.float32) / 9)[None]
                tone = av.AudioFrame.from_ndarray(wave, "fltp", "mono")
                tone.sample_rate, tone.pts = 48000, 4800 * index
                file.mux(voice.encode(tone))
        for each in file.streams:
            file.mux(each.encode(None))


def frames(path):
    with av.open(path) as file:
        return list(file.decode(video=0))


def rgb(path):
    return np.stack([frame.to_ndarray(format="rgb24") for frame in frames(path)])


def facts(path):
    with av.open(path) as file:
        video = file.streams.video[0].codec_context
        kind = file.format.name, video.codec.canonical_name, video.pix_fmt, video.colorspace
        sound = [bytes(p) for p in file.demux(audio=0)] if file.streams.audio else []
        start = Fraction(file.start_time, av.time_base)
    decoded = frames(path)
    times = sorted(round(float(f.pts * f.time_base - start), 4) for f in decoded)
    return kind, sound, times, {(f.width, f.height, f.rotation) for f in decoded}


@pytest.mark.parametrize(
    ("name", "codec", "more"),
    [
        ("a.mp4", "libx264", {"sound": "aac", "times": [0, 33, 70, 400, 433, 1500, 1533]}),
        ("a.MOV", "libx264", {"sound": "pcm_s16le", "rotation": -90, "colorspace": 1}),
        ("a.mp4", "libx264", {"pix_fmt": "yuv420p10le", "colorspace": 9, "rotation": 180}),
        ("a.mp4", "libx265", {}),
        ("a.mkv", "libx264", {"sound": "aac", "pix_fmt": "yuv444p", "size": (95, 63)}),
        ("a.webm", "libvpx-vp9", {"sound": "libopus", "size": (95, 63)}),
        ("a.avi", "mpeg4", {"sound": "pcm_s16le"}),
        ("a.avi", "libx264", {}),
        ("a.avi", "mjpeg", {"pix_fmt": "yuvj422p"}),
        ("a.ts", "libx264", {"sound": "aac"}),
        ("a.mpg", "mpeg2video", {"times": range(0, 480, 40)}),
    ],
)
def test_video_keeps_its_format_timing_rotation_and_sound(name, codec, more, shown):
    film(name, codec, **more)
    assert anonymize(name, "--to", "out", *MASK) == 0
    assert facts(f"out/{name}") == facts(name)
    with av.open(name) as before, av.open(f"out/{name}") as after:
        assert name == "a.mpg" or abs(after.duration - before.duration) < 50_000  # MPEG-PS has none
        assert not {"location", "title"} & {key.lower() for key in after.metadata}
    before, after = rgb(name).astype(int), rgb(f"out/{name}")
    assert np.abs(after[is_red(before)].astype(int) - 127).mean() < 5
    assert np.abs(after - before)[:, 48:].mean() < 3
    assert shown[0] == before.shape[1:3][:: -1 if more.get("rotation") == -90 else 1]


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "bgr0"])
def test_lossless_video_changes_inside_the_regions_only(pix_fmt):
    film("a.mkv", "ffv1", pix_fmt=pix_fmt)
    assert anonymize("a.mkv", "--to", "out", "--method", "pixelate") == 0
    before, after = rgb("a.mkv"), rgb("out/a.mkv")
    assert np.array_equal(before[:, 48:], after[:, 48:]) and not np.array_equal(before, after)


def test_missed_frames_are_bridged_and_the_export_repeats_the_result(monkeypatch):
    film("a.mp4", sound="aac", times=range(0, 2000, 100))
    shown = find_red(monkeypatch, lambda pixels: len(shown) in (4, 5, 6, 7, 15, 16, 17))
    assert anonymize("a.mp4", "--to", "out", *MASK, "--no-sound", "video.every=1") == 0
    assert not is_red(rgb("out/a.mp4")).any()
    assert facts("out/a.mp4")[1] == []
    exported = json.loads(Path("out/detections.json").read_text())
    assert [image["frame"] for image in exported["images"]] == [0, 3, 4, 5, 6, 14, 15, 16]
    assert [each["track_id"] for each in exported["annotations"]] == [1] * 7

    given = "--detections", "out/detections.json"
    assert anonymize("a.mp4", "--to", "again", *MASK, *given, "video.every=1") == 0
    assert np.array_equal(rgb("again/a.mp4"), rgb("out/a.mp4"))
    assert anonymize("a.mp4", "--to", "again", *MASK, *given, "video.bridge=0") == 0
    assert is_red(rgb("again/a.mp4")).any((1, 2)).sum() == 13
    assert "0.0 to 0.2, 0.7 to 1.3, 1.7 to 1.9" in Path("again/review.html").read_text()


def test_a_video_that_is_cut_short_has_no_output(capsys):
    film("a.mp4", times=range(0, 6000, 100))
    Path("a.mp4").write_bytes(Path("a.mp4").read_bytes()[:-500])
    assert anonymize("a.mp4", "--to", "out") == 2
    assert "a.mp4: " in capsys.readouterr().err
    assert not list(Path("out").glob("*.mp4*"))


def test_a_playlist_is_not_followed():
    film("other.mp4")
    Path("list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    assert anonymize("list.mp4", "--to", "out") == 2


def test_frames_are_not_kept(shown):
    peaks = []
    for length in (90, 90, 250):
        film("a.mp4", times=range(0, 100 * length, 100), size=(192, 128))
        tracemalloc.start()
        assert anonymize("a.mp4", "--to", f"out{len(peaks)}", *MASK) == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


def test_a_matroska_file_that_is_cut_short_has_no_output():
    film("a.mkv", "ffv1", times=range(0, 6000, 100))
    whole = Path("a.mkv").read_bytes()
    Path("a.mkv").write_bytes(whole[: len(whole) // 2])
    assert anonymize("a.mkv", "--to", "out") == 2


@pytest.mark.parametrize(("rotation", "mirror"), [(90, False), (-90, False), (0, True), (90, True)])
def test_detections_are_in_the_frame_as_it_is_shown(rotation, mirror):
    film("a.mp4", times=[0], rotation=rotation, mirror=mirror)
    shown = np.rot90(is_red(rgb("a.mp4")[0]), rotation // 90)[:, :: -1 if mirror else 1]
    rows, columns = np.nonzero(shown)
    box = [int(each) for each in (columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1)]
    given = coco({"a.mp4": [{"bbox": box}]}, frame=0, height=shown.shape[0], width=shown.shape[1])
    assert anonymize("a.mp4", "--to", "out", *MASK, *given) == 0
    assert not is_red(rgb("out/a.mp4")).any()


@pytest.mark.parametrize("bridge", [0, 0.2, 1])
def test_the_export_of_a_sparse_search_repeats_the_result(bridge, shown):
    film("a.mp4", times=range(0, 3000, 100))
    assert anonymize("a.mp4", "--to", "out", *MASK, f"video.bridge={bridge}") == 0
    assert (len(shown) < 20) == (bridge > 0) and not is_red(rgb("out/a.mp4")).any()
    given = "--detections", "out/detections.json", f"video.bridge={bridge}"
    assert anonymize("a.mp4", "--to", "again", *MASK, *given) == 0
    assert np.array_equal(rgb("again/a.mp4"), rgb("out/a.mp4"))


@pytest.mark.parametrize(
    ("name", "codec", "sound"),
    [
        ("a.mp4", "libx264", "aac"),
        ("a.mov", "libx265", "pcm_s16le"),
        ("a.webm", "libvpx-vp9", "libopus"),
        ("a.avi", "mpeg4", "pcm_s16le"),
        ("a.ts", "libx264", "aac"),
    ],
)
def test_the_output_holds_only_the_span_and_its_sound(name, codec, sound):
    def packets(path):
        """Each packet of sound, by its time from the first frame."""
        with av.open(path) as file:
            first = frames(path)[0].time
            return [(bytes(p), p.pts * p.time_base - first) for p in file.demux(audio=0) if p.size]

    film(name, codec, sound, times=range(0, 2000, 100))
    span = "video.start=0:00.55", "video.end=1.45s"
    assert anonymize(name, "--to", "out", *span, *coco({name: []}, frame=0)) == 0
    places = [is_red(each).any(0).argmax() for each in rgb(f"out/{name}")]
    assert len(places) == 9 and np.allclose(places, 7 + 2 * np.arange(6, 15), atol=1)
    assert json.loads(Path("out/detections.json").read_text())["images"][0]["frame"] == 6
    with av.open(f"out/{name}") as file:
        assert 0.85e6 < file.duration < 0.95e6
    before, after = packets(name), packets(f"out/{name}")
    assert 0.7 < after[-1][1] < 0.85
    assert b"".join(data for data, _ in after) in b"".join(data for data, _ in before)
    for data, time in after if name != "a.mov" else ():  # MOV cuts PCM into packets anew.
        assert any(data == old and abs(then - 0.6 - time) < 0.025 for old, then in before)


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_a_span_may_be_one_frame(codec):
    film("a.mp4", codec, "aac")
    assert anonymize("a.mp4", "--to", "out", "video.start=0.5", "video.end=0.6") == 0
    assert [frame.time for frame in frames("out/a.mp4")] == [0]


@pytest.mark.parametrize("span", [["video.start=5"], ["video.start=0.51", "video.end=0.59"]])
def test_a_span_without_frames_has_no_output(span, capsys):
    film("a.mp4")
    assert anonymize("a.mp4", "--to", "out", *span) == 2
    assert "video.start" in capsys.readouterr().err and not Path("out/a.mp4").exists()


def test_given_detections_keep_the_inputs_frame_numbers(capsys):
    film("a.mp4", times=range(0, 2000, 100))
    assert anonymize("a.mp4", "--to", "all", *MASK, "video.bridge=0") == 0
    given = *MASK, "--detections", "all/detections.json", "video.bridge=0"
    assert anonymize("a.mp4", "--to", "out", *given, "video.start=0.7", "video.end=1") == 0
    assert len(part := rgb("out/a.mp4")) == 3 and not is_red(part).any()

    # Someone who is listed just before the span is bridged into it.
    given = coco({"a.mp4": [{"bbox": [5, 9, 50, 34]}]}, frame=5, searched_seconds=[0.5, 1])
    assert anonymize("a.mp4", "--to", "near", *MASK, *given, "video.start=.7", "video.end=1") == 0
    assert not is_red(rgb("near/a.mp4")).any()
    for wider in (["video.start=0.7"], ["video.end=1"]):
        assert anonymize("a.mp4", "--to", "wider", *given, *wider) == 2
        assert "video.start=0.5 and video.end=1" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    [90, "90", "1:30", "01:30", "0:01:30", "00:01:30,000", "90s", "1m30s", "1.5 min", "1m 30s"],
)
def test_times_are_read_as_people_type_them(text):
    assert VideoConfig(start=text).start == 90


@pytest.mark.parametrize("text", ["", "1:75", "1:3", "1h30", "0:01:30:12", "-5", "1,500", "soon"])
def test_an_unclear_time_is_refused(text):
    with pytest.raises(ValueError, match="1:30"):
        VideoConfig(start=text)


@pytest.mark.parametrize(("search", "write", "known"), [(1, 0.01, 0), (1, 1, 0.3), (0.01, 1, 0.3)])
def test_progress_follows_the_time_spent_whichever_pass_is_slow(search, write, known, monkeypatch):
    """What writing costs is `known` only once the search is ahead, here by a quarter."""
    now, shown = 0, []
    monkeypatch.setattr(pace, "time", SimpleNamespace(monotonic=lambda: now))
    bar = pace.Pace(200, lambda step: shown.append((now, step)))
    for frame in range(250):
        if frame < 200:
            now += search
            bar.searched()
        if frame >= 50:
            with bar.writing():
                now += write
    times, steps = np.transpose(shown)
    assert steps.sum() == 200 and steps.min() == 0
    assert np.abs(steps.cumsum() / 200 - times / now)[times >= known * now].max() < 0.05
