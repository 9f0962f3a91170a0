"""Subspace clustering as a scikit-learn estimator."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.exceptions import ConvergenceWarning

from rvsd_jax.applications.clustering.cluster import CAUSES, cluster_subspaces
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
    def fit(self, X: Any, y: Any = None) -> SubspaceClustering:
        x, key = checked_rows(self, X), key_from(self.random_state)
        found = cluster_subspaces(
            x, self.n_clusters, dims=self.dims, affine=self.affine, key=key, check=False
        )
        if not found.ok:
            warnings.warn(CAUSES[Status(int(found.status))], ConvergenceWarning, stacklevel=3)
        self.result_ = jax.tree.map(np.array, found)
        self.labels_, self.bases_ = self.result_.labels, self.result_.bases
        self.offsets_, self.n_clusters_ = self.result_.offsets, len(found.bases)
        self.uncertainty_, self.overlap_ = self.result_.uncertainty, self.result_.overlap
        return self

    def predict(self, X: Any) -> np.ndarray:
        x = new_rows(self, X)
        return np.array(self.result_.predict(x))
