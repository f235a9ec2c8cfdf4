"""The lines of Python in an ONNX export's card, which need only onnxruntime and Pillow."""

from modelyard.runs.export.snippets import quoted
from modelyard.runs.weights import ONNX
from modelyard.vision.spec import ImageCard, has_draft
from modelyard.vision.transforms import EvalTransform

_OPEN = """\
import json

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession({path})
view = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
image = ImageOps.exif_transpose(Image.open("photo.jpg")).convert("RGB")"""
_REDUCE = """\
if (scale := view["decode_size"] / min(image.size)) < 1:
    image = image.resize([round(side * scale) for side in image.size], Image.BICUBIC)"""
_CROP = """\
side = round(min(image.size) * view["crop"])
left, top = (image.width - side) // 2, (image.height - side) // 2
image = image.crop((left, top, left + side, top + side))"""
_FEED = """\
image = image.resize((view["size"], view["size"]), Image.BICUBIC)
pixels = (np.asarray(image) / 255 - view["mean"]) / view["std"]
outputs = session.run(None, {"pixel_values": pixels.transpose(2, 0, 1)[None].astype("float32")})"""
_CLASS = """\
labels = json.loads(session.get_modelmeta().custom_metadata_map["labels"])
odds = np.exp(outputs[0][0] - outputs[0].max())
print(labels[odds.argmax()], odds.max() / odds.sum())"""
_HEADS = """\
print({each.name: output[0] for each, output in zip(session.get_outputs(), outputs)})"""


def onnx_snippet(card: ImageCard, name: str) -> tuple[str, str]:
    """The code for the export of this name, and what it leaves to modelyard."""
    view = card["input"]
    parts = [
        _OPEN.format(path=quoted(f"{name}/{ONNX}")),
        view["decode_size"] and _REDUCE,
        view["crop"] != "whole" and _CROP,
        _FEED,
        _CLASS if "classes" in card else _HEADS,
    ]
    further = {
        "reads transparency, colour profiles and 16-bit images as the run did": True,
        "applies the run's `window`": "window" in view,
        "decodes large JPEGs in draft mode": has_draft(view),
        "resizes as Model Garden does, which moves the scores a little": (
            EvalTransform.of(view).geometry != "standard"
        ),
        "tells unknown images": "unknown" in card,
    }
    done = "; it ".join(what for what, applies in further.items() if applies)
    remark = f"`modelyard predict` runs this folder too. It {done}."
    return "\n".join(part for part in parts if isinstance(part, str)), remark
