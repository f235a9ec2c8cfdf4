"""A trained network as one ONNX graph, with an output for each head."""

import json
import logging
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from modelyard.console import log
from modelyard.errors import ModelyardError, import_extra
from modelyard.runs.weights import CARD_KEY, ONNX, encode_card, load_strictly
from modelyard.tasks.multitask.model import Network, output_names

Outputs = Callable[[Tensor], list[Tensor]]
"""From uint8 NHWC images to what `output_names` lists."""

_TOLERANCE = 1e-3  # of an output's largest value


def restore(card: Mapping[str, Any], tensors: dict[str, Tensor]) -> Network:
    return load_strictly(Network(card), tensors).eval()


@torch.no_grad()
def to_onnx(card: Mapping[str, Any], tensors: dict[str, Tensor], folder: Path) -> None:
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx", "An ONNX export")
    model, names = restore(card, tensors), output_names(card["routines"])
    size, generator = card["input"]["size"], torch.Generator().manual_seed(0)
    images = torch.randint(256, (3, size, size, 3), dtype=torch.uint8, generator=generator)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # from inside torch
        program = torch.onnx.export(
            model,
            (model.normalise(images[:2]).contiguous(),),
            input_names=["pixel_values"],
            # The graph's own values have plain names, such as `linear`, which a routine may share.
            output_names=[f"output.{name}" for name in names],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props.update(
        {CARD_KEY: encode_card(dict(card)), "preprocessing": json.dumps(card["input"])}
    )
    program.save(folder / ONNX)

    exported = open_onnx(card, folder / ONNX)(images)
    for name, ours, theirs in zip(names, model(model.normalise(images)), exported, strict=True):
        gap = float((ours - theirs).abs().max() / ours.abs().max().clamp_min(1))
        if not gap <= _TOLERANCE:
            raise ModelyardError(f"under onnxruntime, the output {name} is off by {gap:.2g}")
    log.info(f"checked under onnxruntime: {', '.join(names)} agree to {_TOLERANCE:.0e}")


def open_onnx(card: Mapping[str, Any], path: Path) -> Outputs:
    runtime = import_extra("onnxruntime", "onnx", "An ONNX model")
    session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    mean, std = (torch.tensor(card["input"][key]) for key in ("mean", "std"))

    def outputs(images: Tensor) -> list[Tensor]:
        pixels = ((images / 255 - mean) / std).permute(0, 3, 1, 2).contiguous()
        return list(map(torch.from_numpy, session.run(None, {"pixel_values": pixels.numpy()})))

    return outputs
