import jax
import numpy as np
import pytest
import sklearn.decomposition
from sklearn.datasets import load_iris
from sklearn.utils.estimator_checks import check_estimator

from rvsd_jax.estimators import CUR, PCA, GaussianMixture, SubspaceClustering
from tests.truth import misclassified, subspaces


@pytest.mark.parametrize("estimator", [PCA(), CUR()], ids=["pca", "cur"])
def test_scikit_learn_accepts_the_transformers(estimator):
    assert {x["status"] for x in check_estimator(estimator, on_skip=None)} <= {"passed", "skipped"}


def test_estimators_compute_in_float64_whatever_jax_is_set_to():
    x, (points, labels, _) = load_iris().data, subspaces(0, (1, 2), 4)
    with jax.enable_x64(False):
        expected = sklearn.decomposition.PCA(2).fit_transform(x)
        np.testing.assert_allclose(PCA(2).fit_transform(x + 1e6), expected, atol=1e-8)
        assert misclassified(SubspaceClustering(2).fit(points[::2]).predict(points), labels) == 0
        mixture = GaussianMixture(3).fit(x)
        assert misclassified(mixture.predict(x), load_iris().target) < 0.05
        assert mixture.score(x) > -1.21
