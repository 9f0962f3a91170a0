"""A heavy-tailed mixture of flat ellipsoids: it polishes a partition and labels new points.

Cluster j is Student's t about its mean, with the shape S_j + λ I for its covariance S_j and a
common floor λ. A cluster with few points for its dimension fits them whatever they are, so each
point is judged by its cluster's fit to the other points. That is a downdate of rank one, and λ
maximises the same leave-one-out likelihood.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, logsumexp, softmax

from rvsd_jax.applications.clustering import constants
from rvsd_jax.discovery.thresholds import ROUNDING

_FLOORS = np.exp(np.arange(np.log(ROUNDING), 1))
"""The values of λ to try, relative to the points' squared length."""


class Flat(NamedTuple):
    """One cluster's mean and covariance. It has no variance outside the span of ``axes``."""

    size: int
    centre: np.ndarray
    axes: np.ndarray
    variances: np.ndarray

    @staticmethod
    def of(y: np.ndarray) -> Flat:
        centre = y.mean(axis=0)
        apart = (y - centre) / np.sqrt(max(len(y) - 1, 1))
        if len(y) < y.shape[1]:
            axes, deviations, _ = np.linalg.svd(apart.T, full_matrices=False)
            return Flat(len(y), centre, axes, deviations**2)
        variances, axes = np.linalg.eigh(apart.T @ apart)
        return Flat(len(y), centre, axes, np.maximum(variances, 0))

    def mahalanobis(self, y: np.ndarray, floors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The squared distances of points, with a column for each floor, and the log det."""
        apart, shape = y - self.centre, self.variances[:, None] + floors
        along = np.square(apart @ self.axes)
        squares, log_det = along @ (1 / shape), np.log(shape).sum(axis=0)
        if missing := y.shape[1] - len(shape):
            across = np.maximum(np.einsum("pi,pi->p", apart, apart) - along.sum(axis=1), 0)
            return squares + across[:, None] / floors, log_det + missing * np.log(floors)
        return squares, log_det

    def left_out(self, squares: np.ndarray, log_det: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """``mahalanobis`` of the cluster's own points, from the fit without each of them."""
        if self.size == 1:
            return squares + np.inf, log_det
        stretch = self.size / (self.size - 1)
        rest = np.maximum(1 - stretch * squares / (self.size - 1), ROUNDING)
        return stretch**2 * squares / rest, log_det + np.log(rest)


def _log_density(squares: np.ndarray, log_det: np.ndarray, n: int, freedom: float) -> np.ndarray:
    scale = gammaln((freedom + n) / 2) - gammaln(freedom / 2) - n / 2 * np.log(freedom * np.pi)
    return scale - log_det / 2 - (freedom + n) / 2 * np.log1p(squares / freedom)


class Flats(NamedTuple):
    """The mixture, in the coordinates ``(x - origin) @ projection``."""

    origin: np.ndarray
    projection: np.ndarray
    parts: list[Flat]
    floor: float

    def predict(self, x: np.ndarray) -> np.ndarray:
        """The likeliest cluster of each point."""
        labels = []
        for start in range(0, len(x), constants.SAMPLE):
            y = (x[start : start + constants.SAMPLE] - self.origin) @ self.projection
            distances = (part.mahalanobis(y, np.array([self.floor])) for part in self.parts)
            densities = np.hstack(
                [_log_density(*d, y.shape[1], constants.FREEDOM) for d in distances]
            )
            labels.append(np.argmax(densities + np.log([part.size for part in self.parts]), axis=1))
        return np.concatenate(labels)


class Fit(NamedTuple):
    """A mixture, and what it says about the points that it was fitted to."""

    parts: list[Flat]
    floor: float
    labels: np.ndarray
    """What ``Flats.predict`` gives."""
    held_out: np.ndarray
    """Shape (points, clusters). The log of weight times density, with each point left out."""

    @property
    def log_densities(self) -> np.ndarray:
        """Of each point, under the mixture that is fitted to the others."""
        return logsumexp(self.held_out, axis=1)

    @property
    def log_likelihood(self) -> float:
        return float(self.log_densities.mean())

    @property
    def overlap(self) -> np.ndarray:
        """For each cluster, the expected share of its points that belong to another."""
        shares = softmax(self.held_out, axis=1)
        own, count = shares[np.arange(len(shares)), self.labels], len(self.parts)
        sizes = np.maximum(np.bincount(self.labels, minlength=count), 1)
        return np.maximum(1 - np.bincount(self.labels, own, count) / sizes, 0)


def fit(y: np.ndarray, labels: np.ndarray, freedom: float | None = None) -> Fit:
    """The mixture of a partition whose labels skip no number."""
    n, freedom = y.shape[1], freedom or constants.FREEDOM
    members = [labels == j for j in range(labels.max() + 1)]
    parts = [Flat.of(y[rows]) for rows in members]
    floors = _FLOORS * np.mean(y**2) * n
    totals = np.zeros(len(floors))
    for part, rows in zip(parts, members, strict=True):
        if part.size > 1:
            totals += _log_density(
                *part.left_out(*part.mahalanobis(y[rows], floors)), n, freedom
            ).sum(axis=0)
    floor = floors[[np.argmax(totals)]]
    seen, held_out = np.empty((2, len(y), len(parts)))
    for j, (part, rows) in enumerate(zip(parts, members, strict=True)):
        squares, log_det = part.mahalanobis(y, floor)
        seen[:, j] = held_out[:, j] = _log_density(squares, log_det, n, freedom)[:, 0]
        held_out[rows, j] = _log_density(*part.left_out(squares[rows], log_det), n, freedom)[:, 0]
    weights = np.log([part.size / len(y) for part in parts])
    return Fit(parts, float(floor[0]), np.argmax(seen + weights, axis=1), held_out + weights)


def fingerprint(labels: np.ndarray) -> bytes:
    """The same for two numberings of one partition."""
    return np.unique(labels, return_index=True)[1][labels].tobytes()


def polish(y: np.ndarray, labels: np.ndarray, seen: set[bytes]) -> Iterator[Fit]:
    """The steps of classification EM, until one would leave a cluster empty or is in ``seen``."""
    count = labels.max() + 1
    for _ in range(constants.STEPS):
        if len(np.unique(labels)) < count or (key := fingerprint(labels)) in seen:
            return
        seen.add(key)
        yield (found := fit(y, labels))
        labels = found.held_out.argmax(axis=1)
