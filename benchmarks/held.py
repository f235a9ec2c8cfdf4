"""The real command, which then prints as JSON the most bytes that any rank holds.

`experts` are the experts' weights between steps. `activations` are what a forward pass saves for
the backward pass, without the weights.
"""

import json
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from modelyard.cli.main import main
from modelyard.engine.learner import Learner

most = {"experts": 0, "activations": 0}
step = Learner.step


def counted_step(learner: Learner, *arguments: Any) -> Any:
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = step(learner, *arguments)
    weights = [each for name, each in learner.model.named_parameters() if ".experts." in name]
    local = [each.to_local() if isinstance(each, DTensor) else each for each in weights]
    own = sum(each.untyped_storage().nbytes() for each in local), sum(saved.values())
    for name, values in zip(most, zip(*learner.world.gather(own), strict=True), strict=True):
        most[name] = max(most[name], *values)
    return output


if __name__ == "__main__":
    Learner.step = counted_step
    try:
        main(sys.argv[1:])
    finally:
        print(json.dumps(most))
