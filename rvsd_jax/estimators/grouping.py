"""Subspace clustering and Gaussian mixtures as scikit-learn estimators."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from scipy.special import logsumexp, softmax
from sklearn.base import BaseEstimator, ClusterMixin, DensityMixin
from sklearn.exceptions import ConvergenceWarning

from rvsd_jax.applications.clustering.cluster import CAUSES, cluster_subspaces
from rvsd_jax.applications.mixtures.mixture import Model, gaussian_mixture
from rvsd_jax.core.status import Status
from rvsd_jax.estimators.shared import (
    checked_rows,
    in_double_precision,
    key_from,
    new_rows,
)


class SubspaceClustering(ClusterMixin, BaseEstimator):
    """Clusters of points near subspaces; see ``rvsd_jax.cluster_subspaces``.

    By scikit-learn's convention an unclear split is a ``ConvergenceWarning``, not an error.
    """

    def __init__(
        self,
        n_clusters: int | None = None,
        *,
        dims: Sequence[int] | None = None,
        affine: bool | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.dims = dims
        self.affine = affine
        self.random_state = random_state

    @in_double_precision
    def fit(self, X: Any, y: Any = None) -> "SubspaceClustering":
        x, key = checked_rows(self, X), key_from(self.random_state)
        found = cluster_subspaces(
            x, self.n_clusters, dims=self.dims, affine=self.affine, key=key, check=False
        )
        if not found.ok:
            warnings.warn(CAUSES[Status(int(found.status))], ConvergenceWarning, stacklevel=3)
        self.result_ = jax.tree.map(np.array, found)
        self.labels_, self.bases_ = self.result_.labels, self.result_.bases
        self.offsets_, self.n_clusters_ = self.result_.offsets, len(found.bases)
        return self

    def predict(self, X: Any) -> np.ndarray:
        x = new_rows(self, X)
        return np.array(self.result_.predict(x))


class GaussianMixture(DensityMixin, BaseEstimator):
    """A Gaussian mixture started from its moments; see ``rvsd_jax.gaussian_mixture``."""

    def __init__(
        self, n_components: int = 1, *, model: Model = "auto", random_state: Any = None
    ) -> None:
        self.n_components = n_components
        self.model = model
        self.random_state = random_state

    @in_double_precision
    def fit(self, X: Any, y: Any = None) -> "GaussianMixture":
        x, key = checked_rows(self, X), key_from(self.random_state)
        found = gaussian_mixture(x, self.n_components, model=self.model, key=key)
        self.result_ = jax.tree.map(np.array, found)
        self.weights_, self.means_ = self.result_.weights, self.result_.means
        self.covariances_ = self.result_.covariances
        return self

    @in_double_precision
    def _log_densities(self, X: Any) -> np.ndarray:
        x = new_rows(self, X)
        return np.asarray(self.result_.log_densities(x))

    def predict(self, X: Any) -> np.ndarray:
        return self._log_densities(X).argmax(axis=1)

    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        return self.fit(X).predict(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        return softmax(self._log_densities(X), axis=1)

    def score_samples(self, X: Any) -> np.ndarray:
        return logsumexp(self._log_densities(X), axis=1)

    def score(self, X: Any, y: Any = None) -> float:
        return float(self.score_samples(X).mean())
