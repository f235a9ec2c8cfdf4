import pytest
import torch
from sklearn import metrics

from modelyard.metrics.regression import Regression


def test_merged_states_agree_with_scikit_learn_far_from_zero():
    generator = torch.Generator().manual_seed(0)
    targets = torch.randn(20, 2, generator=generator).double() + torch.tensor([0, 1e9])
    predicted = targets + torch.randn(20, 2, generator=generator) / 2
    parts = zip(predicted.split([0, 1, 12, 7]), targets.split([0, 1, 12, 7]), strict=True)
    metric, *others = (Regression("ab", [2, 2], *part) for part in parts)
    for other in others:
        metric.merge(other)
    values = metric.values()
    assert [values[key] for key in ("abs_error", "rms_error", "r2", "loss")] == pytest.approx(
        [
            metrics.mean_absolute_error(targets, predicted),
            metrics.root_mean_squared_error(targets, predicted),
            metrics.r2_score(targets, predicted),
            metrics.mean_squared_error(targets, predicted) / 4,
        ]
    )
