"""What is asked of each stored run, by the release that stored it and by every later one."""

from pathlib import Path

import numpy as np
from PIL import Image

import modelyard

PHOTO = "data/shapes/val/images/red/2.png"
FORMATS = {
    "classify": "hf",
    "photos": "safetensors",
    "solved": "safetensors",
    "private": "onnx",
    "multitask": "safetensors",
    "student": "safetensors",
    "vlm": "hf",
    "preferred": "hf",
    "anonymize": "safetensors",
    "operator": "pops",
}
# The inputs and options of a prediction, if not the photo alone.
_QUESTIONS = {
    "photos": (["data/photos/red/002.jpg"], {}),
    "solved": (["data/photos/red/002.jpg"], {}),
    "student": (["data/photos/red/002.jpg"], {}),
    "vlm": ([PHOTO], {"prompt": "Colour?"}),
    "preferred": ([PHOTO], {"prompt": "Colour?"}),
    "anonymize": (["data/crops/val/out-000000.tar"], {"to": "painted"}),
    "operator": (["data/pairs/a0.png", "data/pairs/b1.png"], {}),
}


def predict(name, path):
    """The first result, as JSON that holds no path."""
    if (Path(path) / "learned_prior.pth").exists():
        result = modelyard.compose("op({}, {})".format(*_QUESTIONS[name][0]), {"op": path})[0]
    else:
        inputs, options = _QUESTIONS.get(name, ([PHOTO], {}))
        result = next(modelyard.load(path, **options).stream(inputs))
    if "files" in result:
        return {"pixels": np.array(Image.open(result["files"][0])).ravel().tolist()}
    if "embedding" in result:
        return {"embedding": [float(each) for each in result["embedding"]]}
    return {key: value for key, value in result.items() if key != "input"}
