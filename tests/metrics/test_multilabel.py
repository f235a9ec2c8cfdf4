import pytest
import torch
from sklearn import metrics

from modelyard.metrics.multilabel import Multilabel


def test_merged_states_with_ties_agree_with_scikit_learn():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(40, 3, generator=generator).mul(2).round()
    targets = torch.rand(40, 3, generator=generator) < logits.sigmoid()
    targets[:, 2] = False
    metric = Multilabel("abc", 0.6, logits[:7], targets[:7])
    metric.merge(Multilabel("abc", 0.6, logits[7:], targets[7:]))
    values, chosen = metric.values(), logits.sigmoid() >= 0.6
    assert [values[key] for key in ("mean_ap", "f1", "exact_match", "f1/b")] == pytest.approx(
        [
            metrics.average_precision_score(targets[:, :2], logits[:, :2]),
            metrics.f1_score(targets, chosen, average="micro"),
            metrics.accuracy_score(targets, chosen),
            metrics.f1_score(targets[:, 1], chosen[:, 1]),
        ]
    )
    assert "ap/c" not in values
