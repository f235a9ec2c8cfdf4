"""Makes an ONNX export smaller: its backbone in int8 or fp16, and its heads still in fp32."""

import logging
import statistics
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization
from torch import Tensor

from modelyard.errors import InputError
from modelyard.runs.weights import CARD_KEY, encode_card
from modelyard.vision import onnx as exporting
from modelyard.vision.spec import ImageCard

_LARGE = 2**16
"""A head's tensor of this size, such as the features of training images, is stored in fp16."""
_TIMED = 15


def quantize(
    card: ImageCard, source: Path, target: Path, kind: str, samples: Iterable[Tensor] | None
) -> str:
    """Returns the method. `samples` are batches of uint8 images. A private model has none."""
    model = onnx.load(source)
    outputs = len(model.graph.output)
    # As outputs, the distances are neither pruned nor rounded.
    model.graph.output.extend(
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch"])
        for name in exporting.distances(card)
    )
    del model.graph.value_info[:]  # The exporter's shapes of weights stop the quantiser.
    heads = [node.name for node in model.graph.node if node.name.startswith(exporting.HEAD)]
    operations = Counter(node.op_type for node in model.graph.node if node.name not in heads)
    spared = heads + [f"{name}_MatMul" for name in heads]  # as the quantiser renames a Gemm
    # Seven bits, since x86 without VNNI saturates on eight, and would score lower than the card.
    shared = {"nodes_to_exclude": spared, "per_channel": True, "reduce_range": True}
    with ExitStack() as stack:
        root = logging.getLogger()
        stack.callback(root.removeHandler, quiet := logging.NullHandler())
        root.addHandler(quiet)  # or the quantiser's advice would configure the host's logging
        if kind == "fp16":
            method, model = "fp16", _halved(model, heads)
        elif operations["Conv"] > operations["MatMul"] + operations["Gemm"]:
            if samples is None:
                raise InputError(
                    "privacy: int8 for a convolutional net stores the ranges that held-out images "
                    "give, without noise. Use --quantize fp16."
                )
            feeds = (exporting.feed(card, images) for images in samples)
            quantization.quantize_static(
                model,
                target,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                activation_type=quantization.QuantType.QUInt8,
                **shared,
            )
            method, model = "int8, static", onnx.load(target)
        else:
            quantization.quantize_dynamic(model, target, ["MatMul", "Gemm"], **shared)
            method, model = "int8, dynamic", onnx.load(target)
    del model.graph.output[outputs:]
    _store_heads_in_fp16(model.graph)
    onnx.save(model, target)
    return method


def _halved(model: Any, heads: list[str]) -> Any:
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = convert_float_to_float16(model, keep_io_types=True, node_block_list=heads)
    # Up to onnxruntime 1.30 at least, a value gets the same cast again for each node that reads it.
    nodes = {tuple(node.output): node for node in model.graph.node}
    del model.graph.node[:]
    model.graph.node.extend(nodes.values())
    editor = OnnxModel(model)
    editor.remove_cascaded_cast_nodes()  # those between one node of a head and the next
    editor.topological_sort()
    return editor.model


def _store_heads_in_fp16(graph: Any) -> None:
    """A cast restores them as the model is loaded."""
    read = {
        name for node in graph.node if node.name.startswith(exporting.HEAD) for name in node.input
    }
    for tensor in graph.initializer:
        if (name := tensor.name) in read and tensor.data_type == onnx.TensorProto.FLOAT:
            values = onnx.numpy_helper.to_array(tensor)
            if values.size >= _LARGE and abs(values).max() < np.finfo(np.float16).max:
                tensor.CopyFrom(onnx.numpy_helper.from_array(values.astype("f2"), f"{name}.fp16"))
                cast = onnx.helper.make_node(
                    "Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT
                )
                graph.node.insert(0, cast)


def replace_card(path: Path, card: ImageCard) -> None:
    model = onnx.load(path)
    next(each for each in model.metadata_props if each.key == CARD_KEY).value = encode_card(
        {**card}
    )
    onnx.save(model, path)


def latency(card: ImageCard, path: Path) -> float:
    """The median seconds that one image takes."""
    run, image, seconds = exporting.open_onnx(card, path), exporting.noise(card, 1), []
    for _ in range(_TIMED):
        began = time.perf_counter()
        run(image)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)
