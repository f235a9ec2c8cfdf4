"""The anonymiser on video: what it covers, its tracks, its speed and its memory."""

import json
import os
import shutil
import tempfile
from collections import defaultdict
from itertools import islice
from pathlib import Path

import av
import numpy as np
from harness import HERE, MODELYARD, PEERS, SMOKE, alternate, main, measure
from PIL import Image, ImageDraw
from results import ratio, record
from scipy import ndimage

from modelyard.data.media.regions import area, intersection, iou, outward, slices

BODIES = ["--target", "bodies"]
BLACK = ["--method", "mask", "fill=black"]
# The first and last frames of one_by_one.mp4 that show any of a person, model-labelled.
PRESENT = [(60, 200), (227, 449)]
PEOPLE = json.loads((HERE / "labels/pedestrians.json").read_text())["people"]


def centerface():
    """The arguments for deface's own detector."""
    (weights,) = PEERS.parents[1].glob("lib/*/site-packages/deface/centerface.onnx")
    return [f"faces.detector={weights}", "--target", "faces"]


def decoded(path):
    with av.open(path) as file:
        return [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]


def covered(source, folder, *options):
    """The frames, the mask of each one's covers, and the detections by frame."""
    frames = decoded(source)[: 3 if SMOKE else None]
    # Lossless and free of pure black, so that black is what was covered.
    copy = folder / "video.mkv"
    with av.open(copy, "w") as file:
        stream = file.add_stream("ffv1", 10, pix_fmt="bgr0")
        stream.height, stream.width = frames[0].shape[:2]
        for pixels in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.maximum(pixels, 1))))
        file.mux(stream.encode(None))
    run = measure(*MODELYARD, "anonymize", copy, "--to", folder / "out", *BODIES, *BLACK, *options)
    record(f"{' '.join(options) or 'defaults'}: time", "s", run.seconds)
    masks = [~each.any(-1) for each in decoded(folder / "out" / copy.name)]
    listed = json.loads((folder / "out/detections.json").read_text())
    numbers = {image["id"]: image["frame"] for image in listed["images"]}
    return frames, masks, [(numbers[each["image_id"]], each) for each in listed["annotations"]]


def labelled(frame, width=0.4, height=1.0):
    """Each person's box, whose sides are these shares of their height."""
    boxes = {}
    for name, points in PEOPLE.items():
        numbers, *columns = np.transpose(points)
        if numbers[0] <= frame:
            x, y, size = (np.interp(frame, numbers, column) for column in columns)
            across, down = width * size / 2, height * size / 2
            boxes[name] = intersection(
                (x - across, y - down, x + across, y + down), (0, 0, 768, 576)
            )
    return boxes


def empty_scene(frames):
    """The median of each pixel over the frames in which no one is labelled there."""
    samples = np.stack(frames[::3]).astype(np.float32)
    for index, sample in enumerate(samples):
        for box in labelled(3 * index, 0.6, 1.1).values():
            sample[slices(outward(box))] = np.nan
    samples.sort(0)  # The median, where someone never leaves, is the pavement's grey.
    middle = np.isfinite(samples).sum(0, keepdims=True) // 2
    return np.nan_to_num(np.take_along_axis(samples, middle, 0)[0], nan=190)


def score_covers(frames, masks, scene, title=""):
    """A person's pixels are those around their label that differ from the empty scene."""
    people, background = [], []
    for number, (pixels, mask) in enumerate(zip(frames, masks, strict=True)):
        differs = ndimage.binary_opening(abs(pixels - scene).max(-1) > 50, np.ones((2, 2)))
        empty = np.ones_like(mask)
        for box in labelled(number, 0.7, 1.1).values():
            window = slices(outward(box))
            empty[window] &= ~differs[window]
            if differs[window].sum() > 20:
                people.append(mask[window][differs[window]])
        background.append(mask[empty].mean())
    record(f"{title}pixels of people", "%", 100 * np.concatenate(people).mean())
    record(f"{title}pixels of background", "%", 100 * np.mean(background))
    exposed = sum(each.mean() < 0.9 for each in people)
    unit = f"of {len(people)} in all frames"
    record(f"{title}people under 90% covered", unit, int(exposed), target="0")


def score_tracks(detections):
    on_people, owners = defaultdict(list), defaultdict(set)
    for frame, each in detections:
        x, y, width, height = each["bbox"]
        box, people = (x, y, x + width, y + height), labelled(frame)
        shared = {name: area(intersection(box, other)) for name, other in people.items()}
        on_people[each["track_id"]].append(max(shared.values()) > area(box) / 2)
        held = [name for name in people if shared[name] > 0.3 * area(people[name])]
        if each["score"] >= 0.7 and len(held) == 1 and iou(box, people[held[0]]) > 0.5:
            owners[each["track_id"]].add(held[0])
    tracks = int(sum(np.mean(each) >= 0.5 for each in on_people.values()))
    record("frames searched", "frames", len({frame for frame, _ in detections}))
    record("tracks on people", "a person", tracks / len(PEOPLE), target="at most 1.5")
    record("tracks on other things", "tracks", len(on_people) - tracks)
    swaps = sum(len(each) > 1 for each in owners.values())
    record("tracks that pass from one person to another", "tracks", swaps, target="0")


def contact_sheets(name, frames, masks):
    """With BENCH_SHEETS=FOLDER, every frame with its covers tinted, to look at."""
    if not (folder := os.environ.get("BENCH_SHEETS")):
        return
    height, width = (side // 2 for side in masks[0].shape)
    for first in range(0, len(frames), 20):
        sheet = Image.new("RGB", (4 * width, 5 * height))
        for index, pixels in enumerate(frames[first : first + 20]):
            tinted = np.where(masks[first + index][..., None], pixels // 4 + [191, 0, 191], pixels)
            tile = Image.fromarray(tinted.astype(np.uint8)).resize((width, height))
            ImageDraw.Draw(tile).text((4, 4), str(first + index), "yellow", font_size=20)
            sheet.paste(tile, (index % 4 * width, index // 4 * height))
        sheet.save(Path(folder, f"{name}-{first:03}.png"))


def pedestrians(data):
    """Covers and tracks of the bodies in pedestrians.mp4, with the defaults."""
    with tempfile.TemporaryDirectory() as scratch:
        source = data / "people_video/pedestrians.mp4"
        frames, masks, detections = covered(source, Path(scratch))
    score_covers(frames, masks, empty_scene(frames))
    score_tracks(detections)
    contact_sheets("pedestrians", frames, masks)


def shapes(data):
    """Boxes against outlines, on the first 40 frames of pedestrians.mp4."""
    source = data / "people_video/pedestrians.mp4"
    scene = empty_scene(decoded(source))
    for shape in ("box", "outline"):
        with tempfile.TemporaryDirectory() as scratch:
            part = clip(source, Path(scratch), 40)
            frames, masks, _ = covered(part, Path(scratch), f"bodies.shape={shape}")
        score_covers(frames, masks, scene, f"bodies.shape={shape}: ")


def person(data):
    """Frames of one_by_one.mp4 with a person and no cover."""
    with tempfile.TemporaryDirectory() as scratch:
        source = data / "people_video/one_by_one.mp4"
        frames, masks, detections = covered(source, Path(scratch))
    present = {i for first, last in PRESENT for i in range(first, last + 1) if i < len(masks)}
    empty = set(range(len(masks))) - present
    record("uncovered", f"of {len(present)} frames", sum(not masks[i].any() for i in present))
    record(
        "with a cover but no person", f"of {len(empty)}", int(sum(masks[i].any() for i in empty))
    )
    record("tracks", "for 2 people", len({each["track_id"] for _, each in detections}))
    contact_sheets("one_by_one", frames, masks)


def bodies(data):
    """Frames/s of the whole command on 10 s, from an empty cache."""
    frames = 2 if SMOKE else 100
    with tempfile.TemporaryDirectory() as folder:
        source = clip(data / "people_video/pedestrians.mp4", Path(folder), frames)
        run = measure(*MODELYARD, "anonymize", source, "--to", "o", *BODIES)
    record("modelyard", "frames/s", frames / run.seconds)


def clip(source, folder, frames=None, times=1):
    """The first packets of a video, perhaps repeated."""
    target = folder / f"{source.stem}-{frames}x{times}.mp4"
    if frames is None and times == 1:
        return Path(shutil.copy(source, target))
    with av.open(target, "w") as output:
        stream, offset = None, 0
        for _ in range(times):
            with av.open(source) as container:
                stream = stream or output.add_stream_from_template(container.streams.video[0])
                packets = [each for each in islice(container.demux(video=0), frames) if each.size]
                end = max(packet.pts + packet.duration for packet in packets)
                for packet in packets:
                    packet.pts, packet.dts = packet.pts + offset, packet.dts + offset
                    packet.stream = stream
                    output.mux(packet)
                offset += end
    return target


def faces(data):
    """Frames/s of the whole command: CenterFace at the video's size, threshold 0.2, blur."""
    frames = 3 if SMOKE else 100
    deface = [PEERS, "-m", "deface.deface"]
    tuned = [
        "--boxes",
        "--ffmpeg-config",
        '{"codec":"libx264","output_params":["-preset","veryfast"]}',
    ]
    with tempfile.TemporaryDirectory() as scratch:
        source = clip(data / "people_video/pedestrians.mp4", Path(scratch), frames)
        commands = {
            "modelyard": [
                *MODELYARD,
                "anonymize",
                source,
                "--to",
                "o",
                *centerface(),
                "faces.threshold=0.2",
            ],
            "deface": [*deface, source, "-o", "o.mp4"],
            "deface with boxes and our encoder preset": [*deface, source, "-o", "o.mp4", *tuned],
        }
        rates = alternate(
            "pedestrians",
            "frames/s",
            {
                name: lambda c=command: frames / measure(*c).seconds
                for name, command in commands.items()
            },
            3,
        )
    ours = rates.pop("modelyard")
    for name, rate in rates.items():
        ratio(f"speed over {name}", ours / rate, "1.7" if name == "deface" else "")


def memory(data):
    """Peak MB on a video and on one ten times as long, with CenterFace at a short side of 288."""
    peaks = []
    with tempfile.TemporaryDirectory() as scratch:
        for times in (1, 10):
            source = clip(
                data / "people_video/pedestrians.mp4", Path(scratch), 3 if SMOKE else 100, times
            )
            command = ["anonymize", source, "--to", "o", *centerface(), "faces.size=288"]
            peaks.append(measure(*MODELYARD, *command, "faces.threshold=0.1").peak_mb)
    ratio("ten times as long", peaks[1] / record("100 frames", "MB", peaks[0]))


if __name__ == "__main__":
    main(pedestrians, shapes, person, bodies, faces, memory)
