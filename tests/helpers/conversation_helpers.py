"""Record files and their media, made on the spot."""

import json
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

from modelyard.tasks.vlm.records.config import RecordsConfig
from modelyard.tasks.vlm.records.sets import open_train


def chat(*texts, **fields):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return {"messages": messages, **fields}


def numbered(count, prefix="q"):
    return [chat(f"{prefix}{number}", "a") for number in range(count)]


def write(name, rows):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    path.write_text(lines if path.suffix == ".jsonl" else json.dumps(rows, indent=1))
    return str(path)


def write_image(name, shade=0, size=(40, 32)):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, (shade, 0, 0)).save(name)
    return name


def film(name, ticks, rate=25, rotation=0, mirrored=False):
    """Frames at these ticks. Frame i has the grey 2i on its right, and is white on its left."""
    with av.open(name, "w") as container:
        stream = container.add_stream("libx264", rate=rate, options={"crf": "8", "threads": "1"})
        stream.width, stream.height = 64, 32
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        for number, tick in enumerate(ticks):
            pixels = np.full((32, 64, 3), 2 * number, np.uint8)
            pixels[:, :16] = 255
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = tick, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return name


def opened(train, purpose="sft", seed=0, val_fraction=0, **keys):
    return open_train(RecordsConfig(train=train, val_fraction=val_fraction, **keys), purpose, seed)


def questions(records):
    return [record.messages[0].content for record in records]
