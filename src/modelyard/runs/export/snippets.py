"""The lines of Python that load an export, for its model card."""

import json

TIMM = """\
import timm
from PIL import Image

model = timm.create_model({source}, pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
scores = model(transform(Image.open("photo.jpg").convert("RGB"))[None]).softmax(1)[0]
print(model.pretrained_cfg["label_names"][scores.argmax()])"""
PIPELINE = """\
from transformers import pipeline

model = pipeline("image-classification", {path})
print(model("photo.jpg"))"""
WHOLE = """\
from transformers import AutoProcessor, {kind}

processor = AutoProcessor.from_pretrained({path})
model = {kind}.from_pretrained({path})"""
ADAPTER = """\
from peft import PeftModel
from transformers import AutoProcessor, {kind}

processor = AutoProcessor.from_pretrained({path})
base = {kind}.from_pretrained({base})
{resize}model = PeftModel.from_pretrained(base, {path})"""
TREE = """\
import modelyard

print(modelyard.compose("operator({inputs})", {{"operator": {path}}}))"""
TENSORS = """\
from safetensors.torch import load_file

tensors = load_file({file})"""


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def with_modelyard(name: str, example: str | None = None, arguments: str = "") -> str:
    """Load the export of this name, and predict on an example."""
    lines = f"import modelyard\n\nmodel = modelyard.load({quoted(name)}{arguments})"
    return f'{lines}\nprint(model.predict("{example}"))' if example else lines
