"""The decomposition as a start, with its degree and ranks read from the data.

These are the operators of ``clustering_operators(whiten=True)``, made in NumPy because their shape
depends on the data. Only a gap in the spectrum of the tensored points shows dim U.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from rvsd_jax.applications.clustering import constants, graphs
from rvsd_jax.applications.clustering.graphs import Sample, unit_rows
from rvsd_jax.applications.clustering.operators import monomials, tensored, whitened_derivatives
from rvsd_jax.core.result import Decomposition
from rvsd_jax.discovery.thresholds import ROUNDING
from rvsd_jax.lowrank.rank import leading_gap

Solve = Callable[[np.ndarray, int], Decomposition | None]
"""Takes the operators, and the number of blocks that the points show."""


class Decomposed(NamedTuple):
    decomposition: Decomposition
    labels: np.ndarray
    """Each point's block. They skip no number."""
    rank: int
    """The dimension of the points' span."""

    @property
    def num_clusters(self) -> int:
        return int(self.labels.max()) + 1


def _landmarks() -> int:
    """Enough points to span the largest U several times over."""
    return constants.WIDTH * constants.LARGEST_ALGEBRA


def _rank(values: np.ndarray, size: int, floor: float) -> int:
    """Where the singular values of ``size`` points have a gap, if anywhere.

    The first gap may come from the mean, and the last ones of a nearly square matrix from chance.
    """
    rank, ratio = leading_gap(values[: int(constants.CORE * size) + 1], floor * values[0], np.inf)
    return rank if ratio > constants.CLEAR else int(np.sum(values > floor * values[0]))


def _whitened_powers(x: np.ndarray, degree: int, rng: np.random.Generator) -> np.ndarray | None:
    """Orthonormal columns for the tensored points up to their gap.

    None if they are too many, or if their spectrum sinks into rounding with no gap.
    """
    size = min(len(x), _landmarks())
    if monomials(x.shape[1], degree) <= size:
        features = tensored(x, degree)
        gram, size = features.T @ features, len(x)
    else:  # Inner products with a sample of the points span the same space (Nyström).
        rows = rng.permutation(len(x))[:size]
        features = (x @ x[rows].T) ** degree
        gram = features[rows]
    squares, vectors = np.linalg.eigh(gram)
    values = np.sqrt(np.abs(squares[::-1]))
    rank = _rank(values, size, ROUNDING**0.5)
    clear = rank == len(values) or values[rank - 1] > constants.CLEAR * values[rank]
    if not clear or rank > min(constants.LARGEST_ALGEBRA, constants.CORE * size):
        return None
    return np.linalg.qr(features @ vectors[:, -rank:])[0]


def _blocks_of_points(found: Decomposition, lower: np.ndarray) -> np.ndarray:
    """A point's power lies in its own V_j. A stray point is a block too, but no cluster."""
    parts = lower @ np.linalg.pinv(np.nan_to_num(np.asarray(found.v_basis, float))).T
    shares = parts**2 @ np.eye(found.num_blocks)[np.asarray(found.v_labels)]
    clusters = np.bincount(shares.argmax(axis=1), minlength=found.num_blocks) > 1
    return np.unique(np.where(clusters, shares, -1).argmax(axis=1), return_inverse=True)[1]


def _visible_blocks(upper: np.ndarray, count: int | None, rng: np.random.Generator) -> int:
    """Whitened powers from two blocks are orthogonal. Ruling that out spares the attempt."""
    rows = unit_rows(upper[rng.permutation(len(upper))[: _landmarks()]]).astype(np.float32)
    count, ratio = graphs.eigengap(graphs.squared_cosines(rows), rng, count)
    return count if ratio > constants.CLEAR**2 else 1


def _problems(whitened: np.ndarray, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, ...]]:
    """For each degree where U is not everything: the points, and their coordinates in U and V."""
    x, rank = unit_rows(whitened), whitened.shape[1]
    if not 1 < rank <= min(constants.LARGEST_ALGEBRA, constants.CORE * len(x)):
        return
    lower = np.linalg.qr(x)[0]
    for degree in range(2, constants.MOST_DEGREE + 1):
        if (upper := _whitened_powers(x, degree, rng)) is None:
            return
        if lower.shape[1] <= upper.shape[1] < min(monomials(rank, degree), rank * lower.shape[1]):
            yield x, upper, lower
        lower = upper


def decompositions(
    sample: Sample, count: int | None, affine: bool | None, solve: Solve, rng: np.random.Generator
) -> Iterator[Decomposed]:
    """By rising degree, as linear subspaces and then as affine ones, where new blocks may show."""
    linear = sample.linear.scores[:, : _rank(sample.linear.values, sample.size, 0)]
    lifted = sample.lifted(_rank(sample.centred.values, sample.size, 0))
    finest = 1
    for whitened in {None: (linear, lifted), False: (linear,), True: (lifted,)}[affine]:
        for x, upper, lower in _problems(whitened, rng):
            if not finest < (visible := _visible_blocks(upper, count, rng)) <= lower.shape[1]:
                continue
            if (found := solve(whitened_derivatives(x, upper, lower), visible)) is not None:
                yield (each := Decomposed(found, _blocks_of_points(found, lower), x.shape[1]))
                finest = max(finest, each.num_clusters)
