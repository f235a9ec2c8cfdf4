"""Writing an image model as an ONNX graph, and running one."""

import json
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from modelyard.errors import import_extra
from modelyard.runs.weights import CARD_KEY, encode_card
from modelyard.vision.trunk import Trunk

Outputs = Callable[[Tensor], list[Tensor]]
"""From uint8 NHWC images to a model's outputs."""


def noise(card: Mapping[str, Any], count: int) -> Tensor:
    """Images on which an export is traced and checked."""
    size, generator = card["input"]["size"], torch.Generator().manual_seed(0)
    return torch.randint(256, (count, size, size, 3), dtype=torch.uint8, generator=generator)


def write(
    model: Trunk, card: Mapping[str, Any], path: Path, outputs: Sequence[str], **metadata: str
) -> None:
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx", "An ONNX export")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # from inside torch
        program = torch.onnx.export(
            model,
            (model.normalise(noise(card, 2)).contiguous(),),
            input_names=["pixel_values"],
            output_names=list(outputs),
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props.update(
        {CARD_KEY: encode_card(dict(card)), **metadata, "preprocessing": json.dumps(card["input"])}
    )
    program.save(path)


def open_onnx(card: Mapping[str, Any], path: Path) -> Outputs:
    runtime = import_extra("onnxruntime", "onnx", "An ONNX model")
    session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    mean, std = (torch.tensor(card["input"][key]) for key in ("mean", "std"))

    def outputs(images: Tensor) -> list[Tensor]:
        pixels = ((images / 255 - mean) / std).permute(0, 3, 1, 2).contiguous()
        return list(map(torch.from_numpy, session.run(None, {"pixel_values": pixels.numpy()})))

    return outputs
