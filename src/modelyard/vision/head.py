"""The head as a convex problem on frozen features, solved by L-BFGS."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from modelyard.console import log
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
    """The weight and bias of an L2-regularised logistic regression on standardised features.

    The standardisation is folded into the result, which so applies to the features as they are.
    """
    features, labels = features[counted > 0].float(), labels[counted > 0]
    if not features.isfinite().all():
        raise ModelyardError("the backbone's features are not finite. Try runtime.precision=fp32.")
    mean, std = features.mean(0), features.std(0, correction=0)
    # A feature that hardly varies here may do so later, and must not be blown up.
    std = std.clamp_min(max(0.05 * float(std.mean()), 1e-8))
    features = features.sub_(mean).div_(std)
    weight = torch.zeros(len(class_weights), features.shape[1], requires_grad=True)
    bias = torch.zeros(len(class_weights), requires_grad=True)
    solver = torch.optim.LBFGS(
        [weight, bias], max_iter=_ITERATIONS, history_size=20, line_search_fn="strong_wolfe"
    )
    rows = max(1, _LOGITS_AT_ONCE // len(class_weights))

    def objective() -> Tensor:
        solver.zero_grad()
        total = l2 / 2 * weight.square().sum() / len(features)
        total.backward()
        for x, y in zip(features.split(rows), labels.split(rows), strict=True):
            logits = torch.addmm(bias, x, weight.T)
            loss = cross_entropy(
                logits, y, class_weights, reduction="sum", label_smoothing=label_smoothing
            ) / len(features)
            loss.backward()
            total = total.detach() + loss.detach()
        return total

    solver.step(objective)
    if solver.state[weight]["n_iter"] >= _ITERATIONS:
        log.warning(f"the head has not converged in {_ITERATIONS} iterations; raise task.head_l2")
    folded = weight.detach() / std
    return folded, bias.detach() - folded @ mean
