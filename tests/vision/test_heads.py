"""Cross-validated heads against scikit-learn, and on features whose structure is known."""

import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import rbf_kernel
from torch.nn.functional import layer_norm

from modelyard.vision.backbones import backbone, readout
from modelyard.vision.heads import folds, ridge
from modelyard.vision.heads.rich import RichHead
from modelyard.vision.heads.search import Candidate, Search
from modelyard.vision.heads.targets import Classes, Labels, Numbers

POOLED = 12
PLAIN, LAYERS, KERNEL = Candidate(POOLED, False), Candidate(24, False), Candidate(24, True)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def numbers(values):
    count = values.shape[1]
    return Numbers(values, list("abc"[:count]), [0] * count, [1] * count)


def classes(labels):
    return Classes(labels, [str(n) for n in range(int(labels.max()) + 1)])


def search(features, targets, groups=None):
    return Search(features, POOLED, targets, groups, lambda: None)


def predict(tensors, features):
    head = RichHead(RichHead.spec_of(tensors))
    head.load_state_dict(tensors)
    return head(features)


def blobs(count, spread=1.0):
    labels = torch.arange(count) % 4
    return torch.randn(count, 24) * spread + 3 * torch.eye(24)[labels], labels


@pytest.mark.parametrize(("rows", "kernel"), [(150, False), (30, False), (150, True)])
def test_ridge_and_its_folds_equal_scikit_learn(rows, kernel):
    x, y, width = torch.randn(rows + 9, 40) * 3 + 5, torch.randn(rows, 2) + 1, 40
    z = ((x - x[:rows].mean(0)) / x[:rows].std(0, correction=0)).numpy()
    fold, penalty = torch.arange(rows) % 5, 0.5

    def reference(keep, at):
        def similar(a):
            b = z[:rows][keep]
            return 1 + (rbf_kernel(a, b, gamma=1 / (2 * width)) if kernel else a @ b.T / width)

        model = KernelRidge(penalty, kernel="precomputed").fit(similar(z[:rows][keep]), y[keep])
        return model.predict(similar(at))

    ours = ridge.Ridge(x[:rows], numbers(y), fold, kernel, lambda: None)
    for places, scores in ours.out_of_fold(penalty, torch.arange(rows)):
        expected = reference(fold != fold[places[0]], z[places])
        np.testing.assert_allclose(scores, expected, atol=0.02)
    ours.leave_out(torch.arange(7))
    expected = reference(torch.arange(rows) >= 7, z[rows:])
    np.testing.assert_allclose(predict(ours.head(penalty), x[rows:]), expected, atol=0.02)


def test_a_large_set_gets_a_bounded_kernel_and_a_prediction_for_every_row(monkeypatch):
    monkeypatch.setattr(ridge, "MAX_CENTRES", 60)
    monkeypatch.setattr("modelyard.vision.heads.search._SCORED_ROWS", 100)
    x, y = blobs(400)
    fitted = search(x, classes(y)).fit(KERNEL)
    assert len(fitted.tensors["centres"]) == 60 and len(fitted.losses) == 100
    assert (fitted.predictions[:, 2] == y).float().mean() > 0.85


@pytest.mark.parametrize("expected", [PLAIN, LAYERS, KERNEL])
def test_the_plainest_head_that_explains_the_labels_is_chosen(expected):
    x = torch.randn(600, 24)
    x[:, 2:POOLED], x[:, POOLED + 1 :] = x[:, :1] + x[:, 2:POOLED] / 9, x[:, POOLED, None]
    signal = {PLAIN: x[:, 0], LAYERS: x[:, POOLED], KERNEL: x[:, 0] * x[:, POOLED]}[expected]
    found = search(x, classes((signal + torch.randn(600) / 3 > 0).long()))
    assert found.choose([found.fit(each) for each in (PLAIN, LAYERS, KERNEL)]).candidate == expected


def test_recognising_a_series_of_photos_earns_nothing():
    """Labels are random by series, so only a leak between folds could beat chance."""
    x = torch.randn(100, 24).repeat_interleave(3, 0) + torch.randn(300, 24) / 50
    y = torch.randint(2, (100,)).repeat_interleave(3)
    fitted = search(x, classes(y)).fit(KERNEL)
    assert (fitted.predictions[:, 2] == y).float().mean() < 0.65


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 12)), min_size=5, max_size=60))
def test_a_group_stays_in_one_fold_and_there_is_always_another(rows):
    strata, groups = (np.unique(each, return_inverse=True)[1] for each in zip(*rows, strict=True))
    fold = folds.deal(folds.clusters(torch.randn(len(rows), 4), strata, groups), strata).numpy()
    assert len(set(fold)) > 1
    spread = np.array([len(set(groups[strata == each])) > 1 for each in strata])
    assert len(set(zip(groups[spread], fold[spread], strict=True))) == len(set(groups[spread]))


@pytest.mark.parametrize("candidate", [PLAIN, KERNEL])
def test_wrong_labels_are_not_memorised(candidate):
    x, y = blobs(400, spread=0.6)
    given_labels, flipped = y.clone(), torch.randperm(400)[:32]
    given_labels[flipped] = (y[flipped] + torch.randint(1, 4, (32,))) % 4
    fitted = search(x, classes(given_labels)).fit(candidate)
    assert (predict(fitted.tensors, x).argmax(1)[flipped] == y[flipped]).float().mean() > 0.9
    assert fitted.left_out[flipped].sum() >= 28 and fitted.left_out.sum() <= 36


def test_a_class_that_a_fold_has_never_seen_is_not_predicted():
    x, y = blobs(200)
    solver = ridge.Ridge(x, classes(y), y, False, lambda: None)
    for places, scores in solver.out_of_fold(0.1, torch.arange(200)):
        assert not (scores.argmax(1) == y[places]).any()


def test_a_class_from_one_group_is_not_taken_for_noise():
    x, y = blobs(200, spread=0.5)
    groups = np.unique(np.where(y == 3, -1, np.arange(200)), return_inverse=True)[1]
    fitted = search(x, classes(y), groups).fit(PLAIN)
    assert not fitted.left_out.any()
    assert (predict(fitted.tensors, x).argmax(1) == y).float().mean() > 0.95


def test_probabilities_are_nearly_as_good_as_the_true_ones():
    x = torch.randn(3000, 24)
    truth = x[:, :3] * 2 - torch.tensor([0, 1, 2.0])
    y, flags = truth.softmax(1).multinomial(1)[:, 0], truth.sigmoid().bernoulli()
    one = search(x[:1000], classes(y[:1000])).fit(PLAIN)
    ours, best = (each[1000:].double().softmax(1) for each in (predict(one.tensors, x), truth))
    assert log_loss(y[1000:], ours) < log_loss(y[1000:], best) + 0.04
    many = search(x[:1000], Labels(flags[:1000].bool(), "abc")).fit(PLAIN)
    ours, best = (each[1000:].sigmoid().flatten() for each in (predict(many.tensors, x), truth))
    assert log_loss(flags[1000:].flatten(), ours) < log_loss(flags[1000:].flatten(), best) + 0.02


@pytest.mark.parametrize("candidate", [PLAIN, KERNEL])
def test_identical_images_give_the_base_rates(candidate):
    y = (torch.arange(200) % 4 == 0).long()
    fitted = search(torch.ones(200, 24), classes(y)).fit(candidate)
    assert predict(fitted.tensors, torch.ones(1, 24)).softmax(1)[0, 1] == pytest.approx(
        0.25, abs=0.05
    )


@pytest.mark.parametrize(
    ("name", "options", "depths"),
    [
        ("test_vit", {"img_size": 64, "depth": 12, "reg_tokens": 2}, [2, 5, 8, 11]),
        ("test_resnet", {}, [1, 2, 3]),
        ("test_convnext", {}, [0, 1, 2]),
    ],
)
@torch.no_grad()
def test_layers_are_the_means_of_timms_own_feature_maps(name, options, depths):
    model, x = timm.create_model(name, num_classes=0, **options).eval(), torch.randn(2, 3, 64, 64)
    maps = model.forward_intermediates(x, depths, intermediates_only=True)
    maps = [each.flatten(2).mT for each in maps]
    if "vit" in name:
        maps = [layer_norm(each, each.shape[-1:]) for each in maps]
    expected = torch.cat([model(x), *(each.mean(1) for each in maps)], 1)
    torch.testing.assert_close(readout.read(model, readout.choose(model, 64), x), expected)


@pytest.mark.parametrize(
    ("architecture", "options", "widths"),
    [
        ("vit", {"hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 2}, [24, 24]),
        ("resnet", {"hidden_sizes": [8, 16, 24], "depths": [1, 1, 1]}, [8, 16]),
    ],
)
def test_a_transformers_backbone_has_layers_too(architecture, options, widths):
    spec = {"library": "transformers", "architecture": architecture, "options": options}
    model, _ = backbone.build(spec, None)
    assert [layer["width"] for layer in readout.choose(model, 64)] == widths
