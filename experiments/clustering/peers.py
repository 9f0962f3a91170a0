"""Three standard methods of subspace clustering, each at a few settings."""

import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
from sklearn.cluster import SpectralClustering, spectral_clustering
from sklearn.preprocessing import normalize


def nearest_neighbours(points: np.ndarray, count: int, neighbours: int) -> np.ndarray:
    model = SpectralClustering(
        count, affinity="nearest_neighbors", n_neighbors=neighbours, random_state=0
    )
    with warnings.catch_warnings(action="ignore"):  # Clean clusters leave the graph disconnected.
        return model.fit_predict(points)


def _cut(coefficients: np.ndarray, count: int) -> np.ndarray:
    affinity = np.abs(normalize(coefficients))
    with warnings.catch_warnings(action="ignore"):
        return spectral_clustering(affinity + affinity.T, n_clusters=count, random_state=0)


def least_squares(points: np.ndarray, count: int, ridge: float) -> np.ndarray:
    """Each point as a ridge regression on the others (Lu and others, 2012)."""
    u, values, _ = np.linalg.svd(normalize(points), full_matrices=False)
    hat = u * (values**2 / (values**2 + ridge)) @ u.T
    np.fill_diagonal(hat, 0)
    return _cut(hat, count)


def elastic_net(points: np.ndarray, count: int, gamma: float, sparsity: float = 0.9) -> np.ndarray:
    """Each point as an elastic-net regression on the others (You and others, 2016), by ADMM."""
    x = normalize(points).astype(np.float32)
    u, values, _ = np.linalg.svd(x, full_matrices=False)
    weight = gamma * sparsity / np.abs(x @ x.T - np.eye(len(x), dtype=x.dtype)).max(axis=1)[:, None]
    step = 20.0
    shrink = weight * values**2 / (weight * values**2 + step)
    sparse, dual = np.zeros((2, len(x), len(x)), x.dtype)
    for _ in range(100):
        target = sparse - dual
        dual += target + ((u - target @ u) * shrink) @ u.T
        sparse = (dual - dual.clip(-sparsity / step, sparsity / step)) / (1 + (1 - sparsity) / step)
        np.fill_diagonal(sparse, 0)
        dual -= sparse
    return _cut(sparse.astype(float), count)


PEERS: dict[str, list[Callable[[np.ndarray, int], np.ndarray]]] = {
    "nearest neighbours": [partial(nearest_neighbours, neighbours=k) for k in (5, 10)],
    "least squares": [partial(least_squares, ridge=x) for x in (0.001, 0.1, 10)],
    "elastic net": [partial(elastic_net, gamma=x) for x in (5, 50)],
}
