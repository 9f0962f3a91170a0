"""PCA and CUR as scikit-learn transformers."""

from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import jax
import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.validation import check_array, check_is_fitted

from rvsd_jax.estimators.shared import (
    checked_rows,
    for_sklearn,
    in_double_precision,
    key_from,
    new_rows,
)
from rvsd_jax.lowrank.cur import Method, cur
from rvsd_jax.lowrank.pca import Mode, pca

_FIRST_RANK = 32


class _AcceptsSparse(BaseEstimator):
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _explaining(x: Any, share: float, mode: Mode) -> Any:
    """The fewest components that explain more than this share. Large data need not give all."""
    if not 0 < share < 1:
        raise ValueError(f"n_components must be a count, or a share between 0 and 1, not {share}")
    most = min(x.shape)
    rank = most if most <= 16 * _FIRST_RANK else _FIRST_RANK
    while True:
        found = jax.device_get(replace(pca(x, rank, mode=mode), data=None))
        enough = np.cumsum(found.explained_variance_ratio) > share
        if enough.any() or rank == most:
            return found.leading(int(np.argmax(enough)) + 1 if enough.any() else rank)
        rank = min(4 * rank, most)


class PCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _AcceptsSparse):
    """Principal components; see ``rvsd_jax.pca``.

    ``n_components`` is a count, None for all, or a share of the variance between 0 and 1, which
    keeps the fewest components that explain more.
    """

    def __init__(
        self, n_components: float | None = None, *, whiten: bool = False, mode: Mode = "auto"
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.mode = mode

    @in_double_precision
    def fit(self, X: Any, y: Any = None) -> PCA:
        x = checked_rows(self, X, accept_sparse="csr", ensure_min_samples=2)
        rank: Any = min(x.shape) if self.n_components is None else self.n_components
        if isinstance(rank, Real) and not isinstance(rank, Integral):
            found = _explaining(x, float(rank), self.mode)
        else:
            found = pca(x, rank, mode=self.mode)
        self.result_ = jax.tree.map(np.asarray, replace(found, data=None))
        self.components_, self.mean_ = self.result_.components, self.result_.mean
        self.explained_variance_ = self.result_.explained_variance
        self.explained_variance_ratio_ = self.result_.explained_variance_ratio
        self.singular_values_ = np.sqrt(self.explained_variance_) * (x.shape[0] - 1) ** 0.5
        self.n_components_ = self._n_features_out = len(self.components_)
        return self

    @in_double_precision
    def transform(self, X: Any) -> np.ndarray:
        x = new_rows(self, X, accept_sparse="csr")
        return np.array(self.result_.transform(x, whiten=self.whiten))

    @in_double_precision
    def inverse_transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return np.array(
            self.result_.inverse_transform(check_array(for_sklearn(X)), whiten=self.whiten)
        )


class CUR(SelectorMixin, _AcceptsSparse):
    """Selects the columns of a CUR decomposition; see ``rvsd_jax.cur``.

    After ``fit``, ``columns_``, ``rows_`` and ``core_`` hold the whole decomposition.
    ``n_components=None`` takes half of what the shape allows.
    """

    def __init__(
        self, n_components: int | None = None, *, method: Method = "pivot", random_state: Any = None
    ) -> None:
        self.n_components = n_components
        self.method = method
        self.random_state = random_state

    @in_double_precision
    def fit(self, X: Any, y: Any = None) -> CUR:
        x = checked_rows(self, X, accept_sparse="csr")
        if self.n_components is not None and self.n_components > min(x.shape):
            raise ValueError(
                f"n_components is too many for {x.shape[0]} sample(s) and {x.shape[1]} feature(s)"
            )
        rank = max(1, min(x.shape) // 2) if self.n_components is None else self.n_components
        found = cur(x, rank, method=self.method, key=key_from(self.random_state))
        self.columns_, self.rows_, self.core_ = map(
            np.asarray, (found.columns, found.rows, found.u)
        )
        return self

    def transform(self, X: Any) -> Any:
        return super().transform(for_sklearn(X))

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self)
        return np.isin(np.arange(self.n_features_in_), self.columns_)
