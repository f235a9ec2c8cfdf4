"""Temperature scaling, the test for unknown images, and heat maps."""

import numpy as np
import pytest
import timm
import torch
from scipy.optimize import minimize_scalar
from sklearn.metrics import log_loss
from sklearn.neighbors import NearestNeighbors

from modelyard.errors import InputError
from modelyard.tasks.image.classify.model import Classifier
from modelyard.vision import explain, unknown
from modelyard.vision.heads.temperature import fit_temperature


def test_the_temperature_minimises_scikit_learns_log_loss():
    torch.manual_seed(0)
    logits = 2 * torch.randn(3000, 5).double()
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    best = minimize_scalar(lambda t: log_loss(labels, (3 * logits / t).softmax(1)), bounds=(1, 9))
    assert fit_temperature(3 * logits, labels) == pytest.approx(best.x, rel=0.005)
    assert best.x == pytest.approx(3, rel=0.05)


def test_a_set_without_mistakes_does_not_make_the_model_certain():
    labels = torch.arange(50) % 2
    logits = 4 * torch.eye(2)[labels]
    assert 0.98 < (logits / fit_temperature(logits, labels)).softmax(1).max() < 0.995


def test_distances_are_those_of_scikit_learns_neighbours():
    torch.manual_seed(0)
    references, queries = torch.nn.functional.normalize(torch.randn(40, 8)), torch.randn(9, 8)
    found = NearestNeighbors(n_neighbors=3, metric="cosine").fit(references).kneighbors(queries)
    assert unknown.distances(queries, references).numpy() == pytest.approx(found[0].mean(1), 1e-4)


@pytest.mark.parametrize(("count", "rate"), [(19, 0.05), (59, 0.05), (99, 0.2)])
def test_false_alarms_come_at_the_rate_that_was_asked_for(count, rate):
    draws = np.sort(np.random.default_rng(0).random((2000, count)))
    limits = [unknown.threshold({"held_out": each, "rate": rate}) for each in draws.tolist()]
    assert 1 - np.mean(limits) == pytest.approx(rate, abs=0.004)
    with pytest.raises(InputError, match=f"comes from {count} images"):
        unknown.threshold({"held_out": draws[0].tolist(), "rate": rate}, 0.001)


def classifier(architecture, size, **options):
    torch.manual_seed(0)
    view = {"mean": [0.5] * 3, "std": [0.25] * 3}
    spec = {"library": "timm", "architecture": architecture, "options": options}
    model = Classifier({"backbone": spec, "input": view, "classes": ["a", "b"]}).eval()
    return model, torch.randint(256, (2, size, size, 3), dtype=torch.uint8)


def test_on_a_mean_pooled_network_a_heat_map_is_the_class_activation_map():
    model, images = classifier("test_resnet", 128)
    with torch.no_grad():
        pixels = model.normalise(images)
        chosen = model(pixels).argmax(1)
        rows = model.head.weight[chosen] - model.head.weight[1 - chosen]
        expected = torch.einsum(
            "nchw,nc->nhw", model.backbone.forward_features(pixels), rows
        ).relu()
    found = explain.heat_maps(model, explain.layer_of(model, 128), "head", images)
    torch.testing.assert_close(found, expected / expected.amax((1, 2), keepdim=True))
    assert all(each.grad is None for each in model.parameters()) and torch.is_grad_enabled()


def test_on_a_class_token_a_heat_map_says_what_fading_each_patch_would_cost():
    model, images = classifier("test_vit", 48, img_size=48)
    model.double().normalise = lambda x: x.permute(0, 3, 1, 2).double() / 128 - 1
    model.classify = model.head.forward  # Its own computes in fp32.
    layer = explain.layer_of(model, 48)
    assert isinstance(layer, timm.layers.LayerNorm | torch.nn.LayerNorm)

    @torch.no_grad()
    def margin(token):
        fade = 1 - 1e-5 * (torch.arange(10) == token).double()[:, None]
        with layer.register_forward_hook(lambda _, __, output: output * fade):
            return model(model.normalise(images[:1]))[0].diff().abs()

    costs = torch.cat([margin(-1) - margin(token) for token in range(1, 10)]).relu()
    found = explain.heat_maps(model, layer, "head", images)[0]
    torch.testing.assert_close(found.flatten(), costs / costs.max(), atol=1e-3, rtol=0)
