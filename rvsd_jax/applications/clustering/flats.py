"""A heavy-tailed mixture of flat ellipsoids: it polishes a partition and labels new points."""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

_FREEDOM = 4
_CHUNK = 2**14


class Flats(NamedTuple):
    """Student's t in a projection of the space. ``maps[j]`` whitens cluster j."""

    origin: np.ndarray
    projection: np.ndarray
    centres: np.ndarray
    maps: np.ndarray
    constants: np.ndarray

    def evaluate(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For projected points: the log density and the squared distance from each cluster."""
        squares = np.square((y - self.centres[:, None]) @ self.maps).sum(axis=2).T
        return self.constants - (_FREEDOM + y.shape[1]) / 2 * np.log1p(squares / _FREEDOM), squares

    def predict(self, x: np.ndarray) -> np.ndarray:
        chunks = (x[start : start + _CHUNK] for start in range(0, len(x), _CHUNK))
        densities = (self.evaluate((chunk - self.origin) @ self.projection)[0] for chunk in chunks)
        return np.concatenate([density.argmax(axis=1) for density in densities])


def fit(
    x: np.ndarray, projection: np.ndarray, labels: np.ndarray, count: int, steps: int = 8
) -> tuple[Flats, np.ndarray, float]:
    """EM from a partition: the model, the labels, and the mean log density for each dimension."""
    origin = x.mean(axis=0)
    y = (x - origin) @ projection
    n, shares = y.shape[1], np.eye(count)[labels]
    weights = shares
    for _ in range(steps):
        sizes, totals = shares.sum(axis=0) + 1e-12, weights.sum(axis=0)[:, None] + 1e-12
        centres = weights.T @ y / totals
        apart = y - centres[:, None]
        values, axes = np.linalg.eigh((apart.mT * weights.T[:, None]) @ apart / totals[:, None])
        # A small cluster cannot measure its weaker directions, so they share one variance.
        weakest = np.maximum(n - sizes // 3 - 1, 0).astype(int)
        floor = np.median(values[np.arange(count), weakest] * np.where(weakest > 0, 1, 0.01))
        values = np.maximum(values, 0) + max(floor, 1e-15 * np.mean(y**2) * n, 1e-300)
        constants = np.log(sizes / len(y)) - np.log(values).sum(axis=1) / 2
        model = Flats(origin, projection, centres, axes / np.sqrt(values)[:, None], constants)
        densities, squares = model.evaluate(y)
        shares = softmax(densities, axis=1)
        weights = shares * (_FREEDOM + n) / (_FREEDOM + squares)
    return model, densities.argmax(axis=1), float(densities.max(axis=1).mean() / n)
