import numpy as np
import pytest
import scipy.linalg
import torch
from torchmetrics.image.kid import poly_mmd

from modelyard.metrics.distances import frechet_distance, kernel_distance, trimmed


def sets(first, second, width):
    rng = np.random.default_rng(0)
    mixed = rng.normal(0.2, 1, (second, width)) @ rng.normal(0, width**-0.5, (width, width))
    return rng.normal(0, 1, (first, width)), mixed


@pytest.mark.filterwarnings("ignore:Matrix is")
@pytest.mark.parametrize("shape", [(200, 150, 16), (10, 300, 24), (5, 7, 40), (9, 9, 1)])
def test_the_frechet_distance_equals_the_formula_with_scipys_root(shape):
    a, b = sets(*shape)
    p, q = np.atleast_2d(np.cov(a.T), np.cov(b.T))
    spread = np.trace(p + q - 2 * scipy.linalg.sqrtm(p @ q).real)
    expected = np.square(a.mean(0) - b.mean(0)).sum() + spread
    assert frechet_distance(a, b) == pytest.approx(expected, rel=1e-6)
    assert frechet_distance(a, a) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(("count", "tolerance"), [(60, 1e-9), (1200, 0.05)])
def test_the_kernel_distance_equals_torchmetrics_and_nearly_so_in_blocks(count, tolerance):
    a, b = sets(count, count, 8)
    expected = poly_mmd(torch.tensor(a), torch.tensor(b)).item()
    assert kernel_distance(a, b) == pytest.approx(expected, rel=tolerance)


def test_trimming_drops_a_hundredth_at_each_end():
    assert trimmed(np.arange(1001.0)).tolist() == list(range(10, 991))
    assert len(trimmed(np.array([1.0, 5.0]))) == 2
