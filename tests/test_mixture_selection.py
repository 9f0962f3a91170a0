"""What a user reads off a mixture or a PCA to choose its size, beside scikit-learn."""

import numpy as np
import pytest
import scipy.sparse
import sklearn.decomposition
import sklearn.mixture

import rvsd_jax as rv
from rvsd_jax import estimators
from tests.truth import normal, relative


def two_groups(seed, apart):
    return normal(np.random.default_rng(seed), 600, 1) + apart * (np.arange(600) < 200)[:, None]


def test_the_estimator_chooses_its_count_and_agrees_with_scikit_learn(monkeypatch):
    monkeypatch.setattr(estimators.mixture, "_PATIENCE", 1)  # Each count compiles.
    x = two_groups(0, 10)
    found, peer = estimators.GaussianMixture(None).fit(x), sklearn.mixture.GaussianMixture(2).fit(x)
    assert found.n_components_ == 2
    assert found.bic(x) == pytest.approx(peer.bic(x), abs=1e-3)
    assert found.aic(x[::2]) == pytest.approx(peer.aic(x[::2]), abs=1e-3)
    rows, labels = found.set_params(random_state=0).sample(20_000)
    assert np.mean(labels) == pytest.approx(1 / 3, abs=0.01)
    for j in range(2):
        assert rows[labels == j].mean() == pytest.approx(found.means_[j, 0], abs=0.05)
        assert rows[labels == j].var() == pytest.approx(found.covariances_[j, 0, 0], rel=0.05)


@pytest.mark.parametrize("apart", [10, 3])
def test_a_components_uncertainty_is_its_error_over_new_samples(apart):
    errors, estimates = [], []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        found = rv.gaussian_mixture(normal(rng, 600, 1) + apart * (rng.random((600, 1)) < 1 / 3), 2)
        weights, means, variances = map(np.ravel, (found.weights, found.means, found.covariances))
        changes = weights * [1.5, 3] - 1, means - [0, apart], (variances - 1) / 2**0.5
        errors.append(np.sum(np.square(changes), axis=0))
        estimates.append(np.square(found.uncertainty))
    ratios = np.sqrt(np.mean(estimates, axis=0) / np.mean(errors, axis=0))
    assert ratios.min() > 0.7 and ratios.max() < 1.4


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_pca_keeps_a_share_of_the_variance(convert, monkeypatch):
    x = normal(np.random.default_rng(0), 40, 20) / np.arange(1, 21)
    if convert is not np.asarray:
        monkeypatch.setattr(estimators.reduction, "_FIRST_RANK", 1)  # As for large data.
    found, peer = estimators.PCA(0.8).fit(convert(x)), sklearn.decomposition.PCA(0.8).fit(x)
    assert found.n_components_ == peer.n_components_ > 1
    np.testing.assert_allclose(found.singular_values_, peer.singular_values_)
    assert relative(found.transform(x), peer.transform(x)) < 1e-8
    with pytest.raises(ValueError, match="share"):
        estimators.PCA(1.5).fit(x)
