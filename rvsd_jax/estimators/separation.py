"""Source separation as a scikit-learn transformer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted

from rvsd_jax.applications.joint.sources import Statistic, separate_sources
from rvsd_jax.estimators.shared import (
    checked_rows,
    for_sklearn,
    in_double_precision,
    key_from,
    new_rows,
)


class SourceSeparation(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Independent sources of one or more dimensions; see ``rvsd_jax.separate_sources``.

    After ``fit``, ``components_``, ``mixing_`` and ``mean_`` are as in ``FastICA``. ``sizes_`` and
    ``uncertainty_`` have one entry for each source, and ``groups_`` gives each component's source.
    """

    def __init__(
        self,
        sizes: int | Sequence[int] | None = None,
        *,
        statistic: Statistic = "cumulants",
        count: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.sizes = sizes
        self.statistic = statistic
        self.count = count
        self.random_state = random_state

    @in_double_precision
    def fit(self, X: Any, y: Any = None) -> SourceSeparation:
        x, key = checked_rows(self, X, ensure_min_samples=2), key_from(self.random_state)
        found = separate_sources(x, self.sizes, statistic=self.statistic, count=self.count, key=key)
        self.components_, self.mixing_, self.mean_, self.groups_, self.uncertainty_ = map(
            np.array, (found.unmixing, found.mixing, found.mean, found.labels, found.uncertainty)
        )
        self.sizes_, self._n_features_out = found.sizes, sum(found.sizes)
        return self

    def transform(self, X: Any) -> np.ndarray:
        return (new_rows(self, X) - self.mean_) @ self.components_.T

    def inverse_transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return check_array(for_sklearn(X)) @ self.mixing_.T + self.mean_
