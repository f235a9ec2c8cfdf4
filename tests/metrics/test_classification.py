import pytest
import torch
from sklearn import metrics

from modelyard.metrics.classification import MISTAKES, Classification


def test_merged_states_equal_scikit_learn():
    torch.manual_seed(0)
    classes, labels = list("abcdefgh"), torch.randint(8, (200,))
    logits = torch.randn(200, 8) + torch.eye(8)[labels]
    parts = torch.arange(200).split([1, 0, 120, 79])
    state, *others = (Classification(classes, logits[i], labels[i], i) for i in parts)
    for other in others:
        state.merge(other)

    guesses, probabilities = logits.argmax(1), logits.double().softmax(1)
    precision, recall, *_ = metrics.precision_recall_fscore_support(labels, guesses)
    assert state.values() == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(labels, guesses),
            "top5": metrics.top_k_accuracy_score(labels, logits, k=5),
            "loss": metrics.log_loss(labels, probabilities),
            **{f"precision/{c}": value for c, value in zip(classes, precision, strict=True)},
            **{f"recall/{c}": value for c, value in zip(classes, recall, strict=True)},
        }
    )
    matrix = metrics.confusion_matrix(labels, guesses)
    assert state.details()["confusion"] == [
        [row, column, matrix[row, column]] for row, column in zip(*matrix.nonzero(), strict=True)
    ]
    worst = (probabilities.amax(1) * (guesses != labels)).topk(MISTAKES).indices.tolist()
    assert [row[1] for row in state.details()["mistakes"]] == worst
