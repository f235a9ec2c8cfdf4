"""Two operators on embeddings, composed to reach an image that neither was trained on."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw

from modelyard.cli.demos import call, keep, shapes
from modelyard.console import log

_SIDE = 224
_PLACES = ("stripes", "tiles", "night")
_CONFIG = """\
task:
  type: operator
  data: {{train: pictures/{0}-train.csv, val: pictures/{0}-val.csv}}
  encoder: google/siglip-base-patch16-224
  model: {{name: new, width: 64}}   # a solved linear map, and a transformer that corrects it
  views: 1
  sampling: {{steps: 1}}   # the mean result
train: {{steps: 200, batch_size: 16, log_every: 10}}
optimizer: {{lr: 3e-4}}
evaluation: {{every: 50}}
"""


def _background(place: str) -> Image.Image:
    image = Image.new("RGB", (_SIDE, _SIDE), "#0b1030" if place == "night" else "white")
    draw = ImageDraw.Draw(image)
    for x, y in itertools.product(range(0, _SIDE, 28), repeat=2):
        if place == "night":
            draw.circle((x + y * 5 % 23, y + x * 3 % 19), 1, "white")
        elif (x if place == "stripes" else x + y) % 56:
            draw.rectangle((x, y, x + 27, y + 27), "pink" if place == "stripes" else "grey")
    return image


def _draw(folder: Path) -> None:
    """The images, and for each operator a table to train on and one that is held out."""
    tables = {f"paint-{split}": ["shape,colour,target"] for split in ("train", "val")}
    tables |= {f"place-{split}": ["object,background,target"] for split in ("train", "val")}
    white = Image.new("RGB", (_SIDE, _SIDE), "white")
    pairs = itertools.product(enumerate(shapes.COLOURS.items()), enumerate(shapes.SHAPES))
    for (row, (colour, paint)), (column, shape) in pairs:
        split, mask = "val" if row == column else "train", shapes.outline(shape, _SIDE)
        thing = f"gallery/{colour}-{shape}"
        keep(folder / f"{shape}.png", shapes.painted(white, mask, (0, 0, 0)))
        keep(folder / f"{colour}.png", Image.new("RGB", white.size, paint))
        keep(folder / f"{thing}.png", shapes.painted(white, mask, paint))
        tables[f"paint-{split}"].append(f"{shape}.png,{colour}.png,{thing}.png")
        for place in _PLACES:
            background = _background(place)
            keep(folder / f"{place}.png", background)
            keep(folder / f"{thing}-on-{place}.png", shapes.painted(background, mask, paint))
            tables[f"place-{split}"].append(f"{thing}.png,{place}.png,{thing}-on-{place}.png")
    for name, rows in tables.items():
        keep(folder / f"{name}.csv", "\n".join(rows) + "\n")


def show(out: Path, overrides: Sequence[str]) -> tuple[Path, Path]:
    folder = out / "pictures"
    _draw(folder)
    for name in ("paint", "place"):
        config = keep(out / f"{name}.yaml", _CONFIG.format(name))
        call("train", config, *overrides, "--out", out / name)
    star, yellow, night = (f'"{folder / name}.png"' for name in ("star", "yellow", "night"))
    call(
        *("compose", f"place(paint({star}, {yellow}), {night})"),
        *("--operator", f"paint={out / 'paint'}", "--operator", f"place={out / 'place'}"),
        *("--gallery", folder / "gallery", "--to", out / "composed"),
    )
    log.info("Neither operator has seen a yellow star. The result is an embedding.")
    log.info("To train an operator that draws its results, start from: modelyard init operator")
    log.info(f"The sheet in {out / 'composed'} shows which of 64 images are nearest to it.")
    return out / "place.yaml", out / "place"
