"""The anonymiser: how much it covers, its speed against deface, and its memory."""

import json
import shutil
import tempfile
from itertools import islice
from pathlib import Path

import av
import cv2
import numpy as np
from harness import MODELYARD, PEERS, SMOKE, alternate, main, measure
from PIL import Image
from results import ratio, record

MASK = ["--method", "mask"]
SIZES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}
# The first and last frames of one_by_one.mp4 that show any of a person, model-labelled.
PRESENT = [(60, 200), (227, 449)]


def centerface():
    """The arguments for deface's own detector."""
    (weights,) = PEERS.parents[1].glob("lib/*/site-packages/deface/centerface.onnx")
    return [f"faces.detector={weights}", "--target", "faces"]


def truth(annotation, height, width):
    shape = annotation["segmentation"]
    if isinstance(shape, dict):
        runs = np.repeat(np.arange(len(shape["counts"])) % 2, shape["counts"])
        return runs.reshape(width, height).T.astype(bool)
    mask = np.zeros((height, width), np.uint8)
    for polygon in shape:
        cv2.fillPoly(mask, [np.rint(polygon).astype(np.int32).reshape(-1, 2)], 1)
    return mask.astype(bool)


def score(labels, covered):
    """Records the shares of pixels and of people, given each file name's mask of covered pixels."""
    pixels = {kind: np.zeros(2) for kind in ("people", "crowds", "background")}
    people = []
    for image in (each for each in labels["images"] if each["file_name"] in covered):
        cover = covered[image["file_name"]]
        kinds = {"people": np.zeros_like(cover), "crowds": np.zeros_like(cover)}
        for annotation in labels["annotations"]:
            if annotation["image_id"] == image["id"]:
                mask = truth(annotation, *cover.shape)
                kinds["crowds" if annotation["iscrowd"] else "people"] |= mask
                if not annotation["iscrowd"]:
                    people.append((annotation["area"], cover[mask].mean() >= 0.95))
        kinds["background"] = ~(kinds["people"] | kinds["crowds"])
        for kind, mask in kinds.items():
            pixels[kind] += cover[mask].sum(), mask.sum()
    for kind, (hidden, total) in pixels.items():
        record(f"pixels of {kind}", "%", 100 * hidden / max(total, 1))
    for name, (low, high) in (SIZES | {"over 32x32": (32**2, np.inf)}).items():
        hits = [hit for size, hit in people if low < size <= high]
        record(f"{name}, 95% covered", f"of {len(hits)}", int(sum(hits)))


def coco(data):
    """coco_people val with the default detector, threshold and margin."""
    labels = json.loads((data / "coco_people/annotations/person_keypoints_val.json").read_text())
    names = [image["file_name"] for image in labels["images"]][: 1 if SMOKE else None]
    with tempfile.TemporaryDirectory() as scratch:
        photos, out = Path(scratch, "photos"), Path(scratch, "out")
        photos.mkdir()
        for name in names:  # As PNG and free of pure black, so that black is what was covered.
            pixels = np.array(Image.open(data / "coco_people/val" / name).convert("RGB"))
            pixels[~pixels.any(-1), 2] = 1
            Image.fromarray(pixels).save(photos / f"{name}.png")
        measure(*MODELYARD, "anonymize", photos, "--to", out, *MASK, "fill=black")
        covered = {name: ~np.asarray(Image.open(out / f"{name}.png")).any(-1) for name in names}
    score(labels, covered)


def masked(source, output):
    """For each frame, whether the output has a flat grey patch where the source has none."""
    found = []
    with av.open(source) as first, av.open(output) as second:
        for pair in zip(first.decode(video=0), second.decode(video=0), strict=True):
            old, new = (frame.to_ndarray(format="rgb24") for frame in pair)
            grey = cv2.inRange(new, (122,) * 3, (132,) * 3)
            grey &= ~cv2.inRange(old, (100,) * 3, (155,) * 3)
            found.append(cv2.erode(grey, np.ones((9, 9))).any())
    return found


def person(data):
    """Frames of one_by_one.mp4 with a person and no cover."""
    with tempfile.TemporaryDirectory() as scratch:
        source = clip(data / "people_video/one_by_one.mp4", Path(scratch), 2 if SMOKE else None)
        measure(*MODELYARD, "anonymize", source, "--to", Path(scratch, "out"), *MASK)
        covered = dict(enumerate(masked(source, Path(scratch, "out", source.name))))
    present = {i for first, last in PRESENT for i in range(first, last + 1)} & covered.keys()
    record("uncovered", f"of {len(present)} frames", sum(not covered[i] for i in present))
    empty = covered.keys() - present
    record("with a cover but no person", f"of {len(empty)}", int(sum(covered[i] for i in empty)))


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


def speed(data):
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
        ratio(f"speed over {name}", ours / rate, "1.3")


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
    main(coco, person, speed, memory)
