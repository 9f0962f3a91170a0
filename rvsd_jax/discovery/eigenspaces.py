"""Invariant subspaces for clusters of eigenvalues, and single-linkage clustering."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np
import scipy.linalg
from scipy.cluster import hierarchy
from scipy.sparse import coo_array, csgraph
from scipy.spatial.distance import squareform

from rvsd_jax.discovery.thresholds import CLEAR, DENSE


def components(linked: np.ndarray) -> np.ndarray:
    """The connected component of each vertex of a graph."""
    if linked.size > DENSE * CLEAR:
        return csgraph.connected_components(coo_array(linked), directed=False)[1]
    # For a small graph, squaring its matrix is quicker than SciPy's set-up.
    reach = (linked | linked.T | np.eye(len(linked), dtype=bool)).astype(np.float32)
    for _ in range(max(len(linked) - 2, 0).bit_length()):
        reach = np.sign(reach @ reach)
    firsts = reach.argmax(axis=1)
    return (np.cumsum(firsts == np.arange(len(firsts))) - 1)[firsts]


def close_groups(keys: Iterable[np.ndarray], tolerance: float) -> np.ndarray:
    """Labels that ascend with the keys in turn, and part items at each gap above the tolerance."""
    labels: Any = 0
    for key in keys:
        labels = np.broadcast_to(labels, key.shape)
        order = np.lexsort((key, labels))
        gaps = (np.diff(labels[order]) > 0) | (np.diff(key[order]) > tolerance)
        labels = np.empty(len(key), int)
        labels[order] = np.append(0, np.cumsum(gaps))
    return labels


def spanning_lengths(distances: np.ndarray) -> np.ndarray:
    """The edges of a minimum spanning tree, ascending: where single linkage joins two clusters."""
    return hierarchy.linkage(squareform(distances, checks=False), "single")[:, 2]


def strongest_links(weights: np.ndarray) -> np.ndarray:
    """The edges of a maximum spanning tree, ascending. Each is the strongest link across a cut."""
    return -hierarchy.linkage(-squareform(weights, checks=False), "single")[::-1, 2]


class Eigenspaces:
    """The Schur form of a matrix. The subspaces of a real matrix are real."""

    def __init__(self, matrix: np.ndarray, hermitian: bool) -> None:
        self.hermitian = hermitian
        if hermitian:
            self.values, self.vectors = np.linalg.eigh(matrix)
            return
        self.triangle, self.vectors = scipy.linalg.schur(matrix)
        # A conjugate pair, a 2×2 block with equal diagonal entries, counts as one value twice.
        squares = np.abs(np.diagonal(self.triangle, 1) * np.diagonal(self.triangle, -1))
        imaginary = np.sqrt(np.pad(squares, (0, 1)) + np.pad(squares, (1, 0)))
        self.values = np.diagonal(self.triangle) + 1j * imaginary
        self._subspace: Callable[[bytes], tuple[np.ndarray, float]] = cache(self._reordered)

    @property
    def distances(self) -> np.ndarray:
        return np.abs(self.values[:, None] - self.values)

    def _reordered(self, chosen: bytes) -> tuple[np.ndarray, float]:
        """An orthonormal basis of an invariant subspace, and 1 over the norm of its projector."""
        select = np.frombuffer(chosen, bool)
        reorder = scipy.linalg.get_lapack_funcs("trsen", (self.triangle,))
        out = reorder(select, self.triangle, self.vectors, job="E", lwork=len(select) ** 2)
        return out[1][:, : select.sum()].copy(), out[-3]

    def basis(self, labels: np.ndarray) -> np.ndarray:
        """Columns for each cluster in turn."""
        if self.hermitian:
            return self.vectors[:, np.argsort(labels, kind="stable")]
        return np.hstack([self._subspace((labels == j).tobytes())[0] for j in np.unique(labels)])

    def clusters(self, error: float) -> np.ndarray:
        """Labels for the eigenvalues that an error of this norm in the matrix could not join.

        An error moves a cluster by its norm times that of the cluster's projector. So the
        scattered eigenvalues of a Jordan block stay together, however far apart they lie.
        """
        if self.hermitian:
            return np.cumsum(np.diff(self.values, prepend=self.values[0]) > error)
        distances = self.distances
        labels = components(distances <= error)
        while labels.max() > 0:
            members = labels == np.arange(labels.max() + 1)[:, None]
            conditions = np.array([self._subspace(x.tobytes())[1] for x in members])
            foreign = np.where(labels[:, None] == labels, np.inf, distances)
            nearest = np.array([foreign[x].min() for x in members])
            joins = (foreign == nearest[labels, None]) & (nearest * conditions <= error)[
                labels, None
            ]
            if not joins.any():
                break
            labels = components(joins | np.isinf(foreign))
        return labels
