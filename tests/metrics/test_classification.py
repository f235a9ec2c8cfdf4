import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.calibration import calibration_curve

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
    confidence = probabilities.amax(1)
    right, sure = calibration_curve(guesses == labels, confidence, n_bins=15)
    sizes = np.histogram(confidence, 15, (0, 1))[0]
    values = {k: v for k, v in state.values().items() if not k.endswith(("_low", "_high"))}
    assert values == pytest.approx(
        {
            "balanced_accuracy": metrics.balanced_accuracy_score(labels, guesses),
            "macro_f1": metrics.f1_score(labels, guesses, average="macro"),
            "auc": metrics.roc_auc_score(labels, probabilities, multi_class="ovr"),
            "calibration_error": np.average(abs(right - sure), weights=sizes[sizes > 0]),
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


def scores(logits, labels):
    classes = [str(n) for n in range(logits.shape[1])]
    return Classification(classes, logits, labels, torch.arange(len(labels))).values()


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_ties_and_absent_classes_count_as_in_scikit_learn():
    torch.manual_seed(0)
    labels, logits = torch.randint(2, (60,)) * 2, torch.randint(2, (60, 4)).float()
    values, guesses, chances = scores(logits, labels), logits.argmax(1), logits.double().softmax(1)
    assert values["macro_f1"] == pytest.approx(metrics.f1_score(labels, guesses, average="macro"))
    balanced = metrics.balanced_accuracy_score(labels, guesses)
    assert values["balanced_accuracy"] == pytest.approx(balanced)
    areas = [metrics.roc_auc_score(labels == n, chances[:, n]) for n in (0, 2)]
    assert values["auc"] == pytest.approx(np.mean(areas))
    assert "auc" not in scores(logits, labels * 0)


@pytest.mark.parametrize("right", [0, 1, 37, 40])
def test_the_interval_of_accuracy_is_wilsons(right):
    labels = (torch.arange(40) >= right).long()
    values = scores(torch.tensor([[1.0, 0]] * 40), labels)
    expected = binomtest(right, 40).proportion_ci(method="wilson")
    assert (values["accuracy_low"], values["accuracy_high"]) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("strength", [1, 3])
def test_intervals_cover_the_true_score_about_95_times_in_100(strength):
    def sample(count):
        labels = torch.multinomial(torch.tensor([6.0, 3, 1]), count, True)
        return scores(torch.randn(count, 3) + strength * torch.eye(3)[labels], labels)

    torch.manual_seed(0)
    truth, samples = sample(100_000), [sample(150) for _ in range(300)]
    for name in ("accuracy", "balanced_accuracy", "macro_f1", "auc"):
        covered = np.mean([s[f"{name}_low"] <= truth[name] <= s[f"{name}_high"] for s in samples])
        assert covered >= 0.92, name
        assert covered <= 0.99 or strength == 3, name  # Near 1, they are on the safe side.
