"""For the tests of the review page and of corrections."""

import json
import re
from pathlib import Path

import av
import numpy as np
from cover_helpers import RED, is_red, load, scene

LEFT, RIGHT = [10, 8, 26, 40], [40, 8, 56, 40]


def pair(seed=0):
    """A scene with a person at LEFT and one at RIGHT."""
    pixels = scene(person=LEFT, seed=seed)
    pixels[8:40, 40:56] = RED
    return pixels


def visible(path):
    """How much of each of the pair is left to see, from 0 to 1."""
    red = is_red(load(path))
    return [red[top:bottom, left:right].mean() for left, top, right, bottom in (LEFT, RIGHT)]


def walkers(path, clock=0):
    """Three seconds at 10 frames a second, of two people in the upper and in the lower half."""
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", 10, {"crf": "10"})
        stream.width, stream.height = 128, 96
        for index in range(30):
            pixels = np.full((96, 128, 3), (40, 160, 90), np.uint8)
            pixels[8:32, 4 + 2 * index : 20 + 2 * index] = RED
            pixels[64:88, 108 - 2 * index : 124 - 2 * index] = RED
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = 10 * clock + index
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))


def frames_showing(path):
    """The numbers of the frames that show the upper walker, and of those that show the lower."""
    with av.open(path) as file:
        red = np.stack([is_red(each.to_ndarray(format="rgb24")) for each in file.decode(video=0)])
    return [np.flatnonzero(half.sum((1, 2)) > 20).tolist() for half in np.split(red, 2, axis=1)]


def on_page(page="out/review.html"):
    """What the page's script is told of each file, by name and in the page's order."""
    [data] = re.findall(r'id="review">(.*?)</script>', Path(page).read_text())
    return {each["name"]: each for each in json.loads(data)["files"]}
