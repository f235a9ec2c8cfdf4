"""Writing an image model as an ONNX graph, running one, and checking an export."""

import json
import logging
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from modelyard.errors import InputError, import_extra
from modelyard.runs.weights import CARD_KEY, encode_card
from modelyard.vision.spec import ImageCard
from modelyard.vision.trunk import Trunk, WithDistances

Outputs = Callable[[Tensor], list[Tensor]]
"""From uint8 NHWC images to a model's outputs."""

TOLERANCE = 1e-3
"""The largest `gap` that an export may have."""
HEAD = "head/"
"""Starts the name of each node outside the backbone, which quantising leaves alone."""
_FOLDER_OF_WEIGHTS = "session.model_external_initializers_file_folder_path"


def gap(ours: Tensor, exported: Tensor) -> float:
    """The greatest difference, as a share of our largest value."""
    return float((ours - exported).abs().max() / ours.abs().max().clamp_min(1))


def normalise(card: ImageCard, images: Tensor) -> Tensor:
    """From uint8 NHWC images to an export's input."""
    # In NumPy, since torch's idle threads would spin on the cores that onnxruntime needs next.
    mean, std = np.array([card["input"]["mean"], card["input"]["std"]], np.float32)[..., None, None]
    pixels = np.ascontiguousarray(images.numpy().transpose(0, 3, 1, 2), np.float32)
    return torch.from_numpy((pixels / 255 - mean) / std)


def feed(card: ImageCard, images: Tensor) -> dict[str, np.ndarray]:
    return {"pixel_values": normalise(card, images).numpy()}


def noise(card: ImageCard, count: int) -> Tensor:
    """Images on which an export is traced and checked."""
    size, generator = card["input"]["size"], torch.Generator().manual_seed(0)
    return torch.randint(256, (count, size, size, 3), dtype=torch.uint8, generator=generator)


def distances(card: ImageCard) -> list[str]:
    """Values of the graph that are not among its outputs, since programs unpack those by number."""
    return [f"distance.{head}" for head in sorted(card.get("unknown", ()))]


def write(
    model: Trunk, card: ImageCard, path: Path, outputs: Sequence[str], **metadata: str
) -> None:
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx", "An ONNX export")
    logger = logging.getLogger("torch.onnx")
    with warnings.catch_warnings(), ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        warnings.simplefilter("ignore", FutureWarning)  # from inside torch
        program = torch.onnx.export(
            WithDistances(model).eval(),
            (model.normalise(noise(card, 2)).contiguous(),),
            input_names=["pixel_values"],
            output_names=[*outputs, *distances(card)],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program
    for _ in distances(card):
        program.model.graph.outputs.pop()
    for node in program.model.graph.all_nodes():
        scopes = node.metadata_props.get("pkg.torch.onnx.name_scopes")
        if scopes and "'model.backbone" not in scopes:
            node.name = f"{HEAD}{node.name}"
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props.update(
        {CARD_KEY: encode_card(dict(card)), **metadata, "preprocessing": json.dumps(card["input"])}
    )
    program.save(path)


def open_onnx(card: ImageCard, path: Path, device: str = "auto") -> Outputs:
    if device not in ("auto", "cpu"):
        raise InputError(f"an ONNX export runs on the CPU. For {device}, predict with its run.")
    runtime = import_extra("onnxruntime", "onnx", "An ONNX model")
    options = runtime.SessionOptions()
    options.add_session_config_entry(_FOLDER_OF_WEIGHTS, str(path.parent))
    onnx = import_extra("onnx", "onnx", "An ONNX model")
    try:
        model = onnx.load(path, load_external_data=False)
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, distances(card)))
        session = runtime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
    except Exception as error:  # onnxruntime's errors share no narrower class
        raise InputError(f"{path} cannot be run as ONNX: {error}\nExport the run again.") from error

    # Dynamic int8 takes its ranges from the whole input, so images would sway each other.
    singly = any(node.op_type == "DynamicQuantizeLinear" for node in model.graph.node)

    def outputs(images: Tensor) -> list[Tensor]:
        parts = images.split(1 if singly else len(images))
        found = [session.run(None, feed(card, part)) for part in parts]
        return [torch.from_numpy(np.concatenate(each)) for each in zip(*found, strict=True)]

    return outputs
