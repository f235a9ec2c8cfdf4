"""Temperature scaling: the one number that logits are divided by to calibrate them."""

import math

from torch import Tensor

_LIMIT = math.log(20)
_HALVINGS = 30


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Minimise the log loss, which is convex in the inverse temperature, by bisection.

    Each label is doubted by 1 / (n + 2), as in Platt's scaling. Otherwise a set without mistakes
    would drive the temperature to 0, and every probability to 1.
    """
    logits = logits.double()
    wanted = logits.gather(1, labels[:, None])[:, 0].lerp(logits.mean(1), 1 / (len(labels) + 2))
    low, high = -_LIMIT, _LIMIT
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        expected = ((logits / math.exp(middle)).softmax(1) * logits).sum(1)
        low, high = (middle, high) if expected.sum() > wanted.sum() else (low, middle)
    return math.exp((low + high) / 2)
