"""The default backbone's forward pass alone, in one runtime. Prints a line for every 32 images.

    frozen_pass.py RUNTIME

`products` does as much arithmetic in large matrix products, which is the machine's limit.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack

import timm
import torch

OPERATIONS = 12 * (24 * 145 * 384**2 + 4 * 145**2 * 384) + 2 * 144 * 588 * 384
"""For one image: 12 blocks of width 384 on 145 tokens, and the patch embedding."""

torch.set_grad_enabled(False)
runtime, kind = sys.argv[1].split()
model = timm.create_model("vit_small_patch14_dinov2", num_classes=0, img_size=168).eval()
images = torch.randn(32, 3, 168, 168)
dtype = torch.bfloat16 if kind == "bf16" else torch.float32


def products() -> Callable[[], object]:
    weight = torch.randn(2048, 2048).to(dtype)
    rows = torch.randn(32 * OPERATIONS // (2 * 2048**2), 2048).to(dtype).split(2048)
    product = torch.ops.mkldnn._linear_pointwise  # On AMD, torch's own is half as fast in fp32.
    return lambda: [product(part, weight, None, "none", (), "") for part in rows]


def as_onnx() -> str:
    torch.onnx.export(model, (images,), "model.onnx", input_names=["x"], verbose=False)
    if kind != "int8":
        return "model.onnx"
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    graph = onnx.load("model.onnx")
    del graph.graph.value_info[:]  # The quantiser transposes weights, and trips over their shapes.
    quantize_dynamic(graph, "int8.onnx", op_types_to_quantize=["MatMul"])
    return "int8.onnx"


def forward() -> Callable[[], object]:
    if runtime == "onnxruntime":
        import onnxruntime

        session = onnxruntime.InferenceSession(as_onnx())
        return lambda: session.run(None, {"x": images.numpy()})
    if runtime == "OpenVINO":
        sys.modules["openvino_telemetry"] = None  # Without it, OpenVINO sends nothing.
        import openvino

        hint = {"INFERENCE_PRECISION_HINT": kind.replace("fp", "f")}
        compiled = openvino.Core().compile_model(as_onnx(), "CPU", hint)
        return lambda: compiled(images.numpy())
    if runtime == "autocast":
        return torch.autocast("cpu", dtype)(lambda: model(images))
    if runtime == "modelyard":
        from modelyard.vision.trunk import frozen_in

        stack.enter_context(frozen_in(model, dtype))
    else:
        model.to(dtype)
    return lambda: model(images.to(dtype))


with ExitStack() as stack:
    step = products() if runtime == "products" else forward()
    while True:
        step()
        print("step", flush=True)
