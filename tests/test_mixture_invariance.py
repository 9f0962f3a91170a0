"""A mixture depends on no column's unit or origin, and finds components of any size."""

import jax
import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score

import rvsd_jax as rv
from tests.truth import misclassified, normal

LABELS = np.arange(1000) % 2


def two_clusters(seed, distance):
    return normal(np.random.default_rng(seed), 1000, 2) + np.outer(LABELS, [distance, 0])


@pytest.mark.parametrize("units", [(1, 1e3), (1e-12, 1), (-1e9, 1e-9)])
def test_units_and_origins_change_nothing(units):
    x = two_clusters(0, 4)
    y = (x + np.array([1e4, -50])) * units
    plain, moved = rv.gaussian_mixture(x, 2), rv.gaussian_mixture(y, 2)
    assert misclassified(plain.predict(x), LABELS) < 0.04
    np.testing.assert_array_equal(moved.predict(y), plain.predict(x))
    np.testing.assert_allclose(moved.covariances / np.outer(units, units)[None], plain.covariances)
    volume = np.log(np.abs(units)).sum()
    assert float(moved.log_likelihood) + volume == pytest.approx(float(plain.log_likelihood))


@pytest.mark.parametrize("values", [1, 2, 4])
def test_a_column_of_few_values_does_not_decide_the_clusters(values):
    for seed in range(3):
        x = two_clusters(seed, 7)
        x[:, 1] = np.random.default_rng(seed).integers(values, size=len(x))
        assert misclassified(rv.gaussian_mixture(x, 2).predict(x), LABELS) < 0.01


@pytest.mark.parametrize("zeros", [0.3, 0.6, 0.9, 0.99])
@pytest.mark.parametrize(
    ("others", "distance"), [("normal", 4), ("uniform", 4), ("exponential", 7)]
)
def test_a_column_with_many_zeros_does_not_decide_the_clusters(zeros, others, distance):
    for seed in range(3):
        x, rng = two_clusters(seed, distance), np.random.default_rng(seed + 10)
        x[:, 1] = getattr(rng, others)(size=len(x)) * (rng.random(len(x)) > zeros)
        labels = rv.gaussian_mixture(x, 2).predict(x)
        assert misclassified(labels, LABELS) < 0.05
        y = (x + 3) * [1e-3, -1e6]
        np.testing.assert_array_equal(rv.gaussian_mixture(y, 2).predict(y), labels)


@pytest.mark.parametrize("distance", [10, 1e6])
def test_ties_do_not_widen_tight_clusters_of_whole_numbers(distance):
    x = np.round(0.4 * two_clusters(0, 0)) + np.outer(LABELS, [distance, 0])
    found = jax.device_get(rv.gaussian_mixture(x, 2))
    for label, j in enumerate(np.argsort(found.means[:, 0])):
        np.testing.assert_allclose(
            found.covariances[j], np.cov(x[label::2].T, bias=True), atol=1e-6
        )


def test_a_cluster_can_be_zero_throughout_a_column():
    x = two_clusters(0, 10)
    x[LABELS == 0, 0] = 0
    found = rv.gaussian_mixture(x, 2)
    assert misclassified(found.predict(x), LABELS) == 0
    np.testing.assert_allclose(np.sort(found.means[:, 0]), [0, x[1::2, 0].mean()], atol=0.02)


def test_pixels_that_are_mostly_blank():
    x, digits = load_digits(return_X_y=True)
    # scikit-learn's EM, in the pixels' own units, reaches 0.53 to 0.69.
    assert adjusted_rand_score(digits, rv.gaussian_mixture(x, 10).predict(x)) > 0.5


@pytest.mark.parametrize("weights", [(0.9, 0.07, 0.03), (0.02, 0.96, 0.02), (0.01, 0.01, 0.98)])
def test_rare_components_in_one_dimension(weights):
    for rng in map(np.random.default_rng, range(4)):
        x = 7 * rng.choice(3, (2000, 1), p=weights) + normal(rng, 2000, 1)
        means = np.sort(np.ravel(rv.gaussian_mixture(x, 3).means))
        np.testing.assert_allclose(means, [0, 7, 14], atol=0.7)


def test_rare_components_of_a_histogram():
    rng = np.random.default_rng(0)
    x = 7 * rng.choice(3, 50_000, p=[0.95, 0.04, 0.01]) + normal(rng, 50_000)
    counts, edges = np.histogram(x, 2000)
    found = rv.gaussian_mixture((edges[1:] + edges[:-1])[:, None] / 2, 3, weights=counts)
    np.testing.assert_allclose(np.ravel(found.means), [0, 7, 14], atol=0.2)


def test_a_narrow_peak_inside_a_broad_component():
    x = normal(np.random.default_rng(0), 1000, 2)
    x[:100, 0] = 0.5 + x[:100, 0] / 100
    found = rv.gaussian_mixture(x, 2)
    np.testing.assert_allclose(np.sqrt(found.covariances[:, 0, 0]), [1, 0.01], rtol=0.3)


@pytest.mark.parametrize(("distance", "offset"), [(1e3, 0), (1e5, 0), (12, 1e8), (1e3, 1e12)])
def test_float32_resolves_narrow_components_and_large_offsets(distance, offset):
    x = two_clusters(0, distance) + offset
    with jax.enable_x64(False):
        found = jax.device_get(rv.gaussian_mixture(x, 2))
        assert misclassified(found.predict(x), LABELS) == 0
    np.testing.assert_allclose(found.weights, 0.5, rtol=1e-4)
    for label, j in enumerate(np.argsort(found.means[:, 0])):
        rows = x[label::2] - offset
        np.testing.assert_allclose(found.means[j] - offset, rows.mean(axis=0), atol=0.02)
        np.testing.assert_allclose(found.covariances[j], np.cov(rows.T, bias=True), atol=0.01)


def test_what_cannot_be_fitted_is_refused():
    with jax.enable_x64(False), pytest.raises(ValueError, match="jax_enable_x64"):
        rv.gaussian_mixture(two_clusters(0, 1e9), 2)
    with pytest.raises(ValueError, match="at most 200"):
        rv.gaussian_mixture(two_clusters(0, 4), 1000)
