"""Gaussian mixtures as a scikit-learn estimator."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from scipy.special import logsumexp, softmax
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from rvsd_jax.applications.mixtures.mixture import Mixture, Model, gaussian_mixture
from rvsd_jax.applications.mixtures.search import MOST_COMPONENTS
from rvsd_jax.estimators.shared import checked_rows, in_double_precision, key_from, new_rows
from rvsd_jax.linalg.checks import positive_integer

_PATIENCE = 3
"""The search for a count ends after this many in a row that do not lower the BIC."""


class GaussianMixture(DensityMixin, BaseEstimator):
    """A Gaussian mixture started from its moments; see ``rvsd_jax.gaussian_mixture``.

    ``n_components=None`` fits one count after another, and keeps the one with the least BIC as
    ``n_components_``.
    """

    def __init__(
        self, n_components: int | None = 1, *, model: Model = "auto", random_state: Any = None
    ) -> None:
        self.n_components = n_components
        self.model = model
        self.random_state = random_state

    @in_double_precision
    def fit(self, X: Any, y: Any = None) -> GaussianMixture:
        x, key = checked_rows(self, X), key_from(self.random_state)
        if self.n_components is None:
            found = self._least_bic(x, key)
        else:
            found = gaussian_mixture(x, self.n_components, model=self.model, key=key)
        self.result_ = jax.tree.map(np.array, replace(found, fixed_point=None))
        self.weights_, self.means_ = self.result_.weights, self.result_.means
        self.covariances_, self.n_components_ = self.result_.covariances, len(self.weights_)
        return self

    def _parameters(self, count: int) -> int:
        n = self.n_features_in_
        return count * (1 + n + (1 if self.model == "spherical" else n * (n + 1) // 2)) - 1

    def _least_bic(self, x: np.ndarray, key: Any) -> Mixture:
        def bic(found: Mixture) -> float:
            penalty = self._parameters(len(found.weights)) * np.log(len(x))
            return penalty - 2 * len(x) * float(found.log_likelihood)

        # Fewer samples than this have a singular covariance, and so any likelihood at all.
        fewest = 2 if self.model == "spherical" else x.shape[1] + 1
        best = gaussian_mixture(x, 1, model=self.model, key=key)
        for count in range(2, min(len(x) // fewest, MOST_COMPONENTS) + 1):
            if count > len(best.weights) + _PATIENCE:
                break
            found = gaussian_mixture(x, count, model=self.model, key=key, check=False)
            proper = found.ok and round(len(x) * float(found.weights[-1])) >= fewest
            best = found if proper and bic(found) < bic(best) else best
        return best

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

    def bic(self, X: Any) -> float:
        """The Bayesian information criterion on these rows. Lower is better."""
        scores = self.score_samples(X)
        return float(self._parameters(self.n_components_) * np.log(len(scores)) - 2 * scores.sum())

    def aic(self, X: Any) -> float:
        """Akaike's information criterion on these rows. Lower is better."""
        total = self.score_samples(X).sum()
        return float(2 * (self._parameters(self.n_components_) - total))

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Random rows of shape (n_samples, n), grouped by component, and their components."""
        check_is_fitted(self)
        size, rng = positive_integer("n_samples", n_samples), check_random_state(self.random_state)
        labels = np.repeat(np.arange(self.n_components_), rng.multinomial(size, self.weights_))
        rows = rng.standard_normal((size, self.n_features_in_))
        for j, root in enumerate(np.linalg.cholesky(self.covariances_)):
            rows[labels == j] = self.means_[j] + rows[labels == j] @ root.T
        return rows, labels
