"""The linear probe: a head that is fitted to frozen features by L-BFGS."""

import io
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils._pytree import tree_map_only

from modelyard.console import log, progress
from modelyard.data.cache import Cache
from modelyard.engine.device import memory
from modelyard.engine.features import digest_tensors
from modelyard.engine.task import Workbench
from modelyard.errors import ModelyardError, Stopped

Loss = Callable[[Tensor, Tensor], Tensor]

_ITERATIONS = 1000
_ROUND = 25
"""A stopped solve goes on from the last multiple of this many iterations."""
_LOGITS_AT_ONCE = 2**24
_FEATURES_AT_ONCE = 2**27
_ROWS_AT_ONCE = 1024


def solve(
    bench: Workbench,
    features: Tensor,
    labels: Tensor,
    counted: Tensor,
    class_weights: Tensor,
    l2: float,
    label_smoothing: float = 0,
) -> tuple[Tensor, Tensor]:
    """The weight and bias of an L2-regularised logistic regression."""
    name = f"cross-entropy {class_weights.tolist()} {label_smoothing}"
    weight = class_weights.to(bench.device)
    loss = partial(cross_entropy, weight=weight, reduction="sum", label_smoothing=label_smoothing)
    real = counted > 0
    return fit(bench, keep_rows(features, real), labels[real], len(weight), loss, name, l2)


def keep_rows(matrix: Tensor, keep: Tensor) -> Tensor:
    """`matrix[keep]`, moved up in place, since a copy of the features may not fit in memory."""
    places = keep.nonzero()[:, 0]
    if len(places) < len(matrix):
        for start in range(0, len(places), _ROWS_AT_ONCE):
            part = places[start : start + _ROWS_AT_ONCE]
            matrix[start : start + len(part)] = matrix[part]
    return matrix[: len(places)]


def statistics(features: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation by which features are standardised."""
    mean, std = features.mean(0), features.std(0, correction=0)
    if not mean.isfinite().all():
        raise ModelyardError("the backbone's features are not finite. Try runtime.precision=fp32.")
    # A feature that hardly varies here may do so later, and must not be blown up.
    return mean, std.clamp_min(max(0.05 * float(std.mean()), 1e-8))


def fit(
    bench: Workbench,
    features: Tensor,
    targets: Tensor,
    outputs: int,
    loss: Loss,
    loss_name: str,
    l2: float,
) -> tuple[Tensor, Tensor]:
    """The linear layer on standardised features that minimises a summed loss plus an L2 term.

    `features` are standardised in place. The result applies to features as they were given.
    The solver's state is cached, under a key in which `loss_name` stands for the loss.
    """
    features = features.float()
    mean, std = statistics(features)
    features = features.sub_(mean).div_(std)

    def work(check_signals: Callable[[], None]) -> tuple[Tensor, Tensor]:
        data = digest_tensors({"features": features, "targets": targets})
        key = f"head 1 {bench.arithmetic} {data} {outputs} {loss_name} {l2}"
        solver = _Solver(features, targets, outputs, loss, l2, bench.device)
        return solver.run(key, check_signals)

    weight, bias = bench.on_main(work)
    folded = weight / std
    return folded, bias - folded @ mean


class _Solver:
    """L-BFGS in rounds, between which its state can be kept."""

    def __init__(
        self,
        features: Tensor,
        targets: Tensor,
        outputs: int,
        loss: Loss,
        l2: float,
        device: torch.device,
    ) -> None:
        self.loss, self.l2, self.device, self.count = loss, l2, device, len(features)
        if features.nbytes < memory.free(device, 1) / 2:  # Otherwise each pass copies them over.
            features, targets = features.to(device), targets.to(device)
        rows = max(1, min(_LOGITS_AT_ONCE // outputs, _FEATURES_AT_ONCE // features.shape[1]))
        self.parts = list(zip(features.split(rows), targets.split(rows), strict=True))
        self.weight = torch.zeros(outputs, features.shape[1], device=device, requires_grad=True)
        self.bias = torch.zeros(outputs, device=device, requires_grad=True)
        self.lbfgs = torch.optim.LBFGS(
            [self.weight, self.bias],
            max_iter=_ROUND,
            max_eval=_ITERATIONS,
            history_size=20,
            line_search_fn="strong_wolfe",
        )

    def run(self, key: str, check_signals: Callable[[], None]) -> tuple[Tensor, Tensor]:
        cache, history = Cache(), self.lbfgs.state[self.weight]
        kept = self._state()
        if stored := cache.get(key):
            kept = torch.load(io.BytesIO(stored), weights_only=True)
            self.weight.data.copy_(kept["weight"])
            self.bias.data.copy_(kept["bias"])
            history |= _moved(_copied(kept["history"]), self.device)
        try:
            with progress("fitting the linear probe", None, "passes") as advance:
                while not kept["done"]:
                    planned = history.get("n_iter", 0) + _ROUND
                    self.lbfgs.step(partial(self._objective, check_signals, advance))
                    reached = history["n_iter"]
                    kept = self._state(reached < planned or reached >= _ITERATIONS)
        except Stopped:
            cache.put(key, _serialised(kept))
            raise
        cache.put(key, _serialised(kept))
        if history["n_iter"] >= _ITERATIONS:
            log.warning(
                f"the head has not converged in {_ITERATIONS} iterations; raise task.head_l2"
            )
        return kept["weight"].cpu(), kept["bias"].cpu()

    def _objective(self, check_signals: Callable[[], None], advance: Callable[..., None]) -> Tensor:
        self.lbfgs.zero_grad()
        total = self.l2 / 2 * self.weight.square().sum() / self.count
        total.backward()
        for x, y in self.parts:
            check_signals()
            logits = torch.addmm(self.bias, x.to(self.device), self.weight.T)
            part = self.loss(logits, y.to(self.device)) / self.count
            part.backward()
            total = total.detach() + part.detach()
        advance(1)
        return total

    def _state(self, done: bool = False) -> dict[str, Any]:
        history = self.lbfgs.state[self.weight]
        return _copied({"weight": self.weight, "bias": self.bias, "done": done}) | {
            "history": {"n_iter": history["n_iter"]} if done else _copied(history)
        }


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    """L-BFGS changes its tensors and lists in place, but never the tensors in its lists."""
    return {
        name: value.detach().clone() if isinstance(value, Tensor) else copy(value)
        for name, value in state.items()
    }


def _moved(state: dict[str, Any], device: torch.device | str) -> dict[str, Any]:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), state)


def _serialised(state: dict[str, Any]) -> bytes:
    torch.save(_moved(state, "cpu"), buffer := io.BytesIO())
    return buffer.getvalue()
