"""The head as a convex problem on frozen features, solved by L-BFGS."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from modelyard.console import log, progress
from modelyard.errors import ModelyardError

_ITERATIONS = 1000
_LOGITS_AT_ONCE = 2**24


def solve(
    features: Tensor,
    labels: Tensor,
    counted: Tensor,
    class_weights: Tensor,
    l2: float,
    label_smoothing: float = 0,
) -> tuple[Tensor, Tensor]:
    """The weight and bias of an L2-regularised logistic regression."""

    def loss(logits: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(
            logits, targets, class_weights, reduction="sum", label_smoothing=label_smoothing
        )

    return fit(features[counted > 0], labels[counted > 0], len(class_weights), loss, l2)


def fit(
    features: Tensor,
    targets: Tensor,
    outputs: int,
    loss: Callable[[Tensor, Tensor], Tensor],
    l2: float,
) -> tuple[Tensor, Tensor]:
    """The linear layer on standardised features that minimises a summed loss plus an L2 term.

    The standardisation is folded into the result, which so applies to the features as they are.
    """
    features = features.float()
    if not features.isfinite().all():
        raise ModelyardError("the backbone's features are not finite. Try runtime.precision=fp32.")
    mean, std = features.mean(0), features.std(0, correction=0)
    # A feature that hardly varies here may do so later, and must not be blown up.
    std = std.clamp_min(max(0.05 * float(std.mean()), 1e-8))
    features = features.sub_(mean).div_(std)
    weight = torch.zeros(outputs, features.shape[1], requires_grad=True)
    bias = torch.zeros(outputs, requires_grad=True)
    solver = torch.optim.LBFGS(
        [weight, bias], max_iter=_ITERATIONS, history_size=20, line_search_fn="strong_wolfe"
    )
    rows = max(1, _LOGITS_AT_ONCE // outputs)

    def objective() -> Tensor:
        solver.zero_grad()
        total = l2 / 2 * weight.square().sum() / len(features)
        total.backward()
        for x, y in zip(features.split(rows), targets.split(rows), strict=True):
            part = loss(torch.addmm(bias, x, weight.T), y) / len(features)
            part.backward()
            total = total.detach() + part.detach()
        advance(1)
        return total

    with progress("solving the head", None, "passes") as advance:
        solver.step(objective)
    if solver.state[weight]["n_iter"] >= _ITERATIONS:
        log.warning(f"the head has not converged in {_ITERATIONS} iterations; raise task.head_l2")
    folded = weight.detach() / std
    return folded, bias.detach() - folded @ mean
