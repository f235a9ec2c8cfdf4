"""A trained network as one ONNX graph, with an output for each head."""

from pathlib import Path

import torch
from torch import Tensor

from modelyard.console import log
from modelyard.errors import ModelyardError
from modelyard.runs.weights import ONNX, load_strictly
from modelyard.tasks.image.multitask.model import MultitaskCard, MultitaskModel, output_names
from modelyard.vision import onnx


def restore(card: MultitaskCard, tensors: dict[str, Tensor]) -> MultitaskModel:
    return load_strictly(MultitaskModel(card), tensors).eval()


@torch.no_grad()
def to_onnx(card: MultitaskCard, tensors: dict[str, Tensor], folder: Path) -> None:
    model, names = restore(card, tensors), output_names(card["routines"])
    # The graph's own values have plain names, such as `linear`, which a routine may share.
    onnx.write(model, card, folder / ONNX, [f"output.{name}" for name in names])
    images = onnx.noise(card, 3)
    exported = onnx.open_onnx(card, folder / ONNX)(images)
    del exported[len(exported) - len(onnx.distances(card)) :]
    for name, ours, theirs in zip(names, model(model.normalise(images)), exported, strict=True):
        if not (gap := onnx.gap(ours, theirs)) <= onnx.TOLERANCE:
            raise ModelyardError(f"under onnxruntime, the output {name} is off by {gap:.2g}")
    log.info(f"checked under onnxruntime: {', '.join(names)} agree to {onnx.TOLERANCE:.0e}")
