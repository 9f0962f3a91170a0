"""Candidate partitions of a sample of points, and a measure of how well each separates subspaces.

Whiten the tensored points at the right rank, and points of different subspaces become orthogonal.
The rank is seldom clear on real data, so there are several *views*, each with one rank.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse.linalg

from rvsd_jax.applications.clustering.operators import monomials, whitened_derivatives
from rvsd_jax.core.result import Decomposition
from rvsd_jax.lowrank.rank import leading_gap, widest_gap

_MOST_DEGREE = 4
_MOST_RANKS = 14
_CLEAR_GAP = 2.5
_LARGEST_ALGEBRA = 150
_NEIGHBOURS = 6

Solve = Callable[[np.ndarray], Decomposition]


class View(NamedTuple):
    """Orthonormal columns over the points, and the gap in the singular values after them."""

    columns: np.ndarray
    gap: float = 1.0

    def cosines(self) -> np.ndarray:
        rows = unit_rows(self.columns)
        cosines = np.abs(rows @ rows.T)
        np.fill_diagonal(cosines, 0)
        return cosines


def unit_rows(x: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(x, axis=1, keepdims=True)
    return x / np.where(lengths > 0, lengths, 1)


def _at_gap(vectors: np.ndarray, values: np.ndarray, full: int) -> View:
    """Cut at the widest gap, or keep all ``full`` dimensions if there is no clear one."""
    reliable = values[: len(values) * 2 // 3 if full > len(values) else full]
    rank, ratio = leading_gap(reliable, 3e-7 * values[0], overwhelming=1e4)
    return View(vectors[:, :rank], ratio) if ratio > _CLEAR_GAP else View(vectors[:, :full])


def _kernel_spectrum(x: np.ndarray, degree: int) -> tuple[np.ndarray, np.ndarray]:
    """The left singular vectors and values of the tensored points, without forming them."""
    squares, vectors = np.linalg.eigh((x @ x.T) ** degree)
    return vectors[:, ::-1], np.sqrt(np.abs(squares[::-1]))


def tensored_views(x: np.ndarray) -> Iterator[tuple[np.ndarray, View]]:
    """For degrees 1, 2, ...: the points compressed to their span, and the view of that degree."""
    u, values, _ = np.linalg.svd(unit_rows(x), full_matrices=False)
    view = _at_gap(u, values, len(values) + (len(x) < x.shape[1]))
    # In a few dimensions a modest gap may be chance, and cutting there would lose a subspace.
    x = unit_rows(view.columns if view.gap > 30 or len(values) > 6 else u)
    yield x, view
    for degree in range(2, _MOST_DEGREE + 1):
        yield x, _at_gap(*_kernel_spectrum(x, degree), monomials(x.shape[1], degree))


def crowded_views(x: np.ndarray, count: int) -> Iterator[View]:
    """For too many subspaces to be independent: the ranks that equal dimensions would give."""
    n = x.shape[1]
    for degree in (2, 3) if n < 4 * count else ():
        ranks = [count * monomials(dim, degree) for dim in range(1, n) if count * dim > n]
        if ranks := [rank for rank in ranks if rank < min(monomials(n, degree), len(x) / 2)]:
            vectors, _ = _kernel_spectrum(unit_rows(x), degree)
            yield from (View(vectors[:, :rank]) for rank in ranks[:3])


def _decomposed(
    x: np.ndarray, upper: View, lower: View, solve: Solve
) -> tuple[np.ndarray, Decomposition]:
    """Each point's block in the decomposition of the derivatives from one view to the other."""
    found = solve(whitened_derivatives(x, upper.columns, lower.columns))
    rows = np.linalg.pinv(np.nan_to_num(np.asarray(found.v_basis, float)))
    shares = (lower.columns @ rows.T) ** 2 @ np.eye(found.num_blocks)[np.asarray(found.v_labels)]
    # A stray point is a block of its own, but no cluster.
    clusters = np.bincount(shares.argmax(axis=1), minlength=found.num_blocks) > 1
    return np.unique((shares * clusters).argmax(axis=1), return_inverse=True)[1], found


def algebraic_partitions(
    x: np.ndarray, solve: Solve
) -> Iterator[tuple[list[View], np.ndarray | None, Decomposition | None]]:
    """By rising degree: the clear views, and the partition that the decomposition finds if any."""
    lower = None
    for points, upper in tensored_views(x):
        labels = found = None
        if upper.gap == 1 and upper.columns.shape[1] > len(x) * 2 // 3:
            return
        if lower is not None and upper.gap > 1 and upper.columns.shape[1] <= _LARGEST_ALGEBRA:
            labels, found = _decomposed(points, upper, lower, solve)
        yield [view for view in (lower, upper) if view is not None], labels, found
        lower = upper


def ranked_views(x: np.ndarray, count: int) -> list[View]:
    """Views of the points with a constant appended, at ranks from 1 to 16 for each subspace."""
    u, values, _ = np.linalg.svd(x - x.mean(axis=0), full_matrices=False)
    columns = np.column_stack([np.full(len(x), len(x) ** -0.5), u[:, values > 1e-12 * values[0]]])
    near = np.geomspace(count + 1, 4 * count + 1, _MOST_RANKS)
    far = np.geomspace(5 * count, 16 * count, 6)
    ranks = np.append(near, far[(far < len(x) / 4) & (8 * far < x.shape[1])]).round().astype(int)
    return [View(columns[:, :rank]) for rank in np.unique(np.minimum(ranks, columns.shape[1]))]


def _embedding(affinity: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The lowest eigenvalues of the normalised Laplacian, and their vectors."""
    affinity = affinity + 1e-14 * (affinity.max() or 1)
    scales = affinity.sum(axis=1) ** -0.5
    first = max(0, len(affinity) - count)
    values, vectors = scipy.linalg.eigh(
        affinity * scales * scales[:, None], subset_by_index=[first, len(affinity) - 1]
    )
    return 1 - values[::-1], vectors[:, ::-1]


def _assign(vectors: np.ndarray) -> np.ndarray:
    """Labels by pivoted QR (Damle, Minden and Ying), then by spherical k-means."""
    count = vectors.shape[1]
    pivots = scipy.linalg.qr(vectors.T, pivoting=True, mode="r")[1][:count]
    labels = np.abs(vectors @ scipy.linalg.polar(vectors[pivots].T)[0]).argmax(axis=1)
    rows = unit_rows(vectors)
    for _ in range(10):
        labels = (rows @ unit_rows(np.eye(count)[labels].T @ rows).T).argmax(axis=1)
    return labels


def spectral_partitions(view: View, count: int) -> Iterator[np.ndarray]:
    """Spectral clustering of a view's kernels of degree 2 and 4, and of its nearest neighbours."""
    squares = view.cosines() ** 2
    fourth, place = squares**2, max(0, len(squares) - _NEIGHBOURS)
    near = np.where(fourth >= np.partition(fourth, place, axis=1)[:, place, None], fourth, 0)
    for affinity in (squares, fourth, near + near.T + 1e-4 * fourth):
        yield _assign(_embedding(affinity, count)[1])


def likely_count(views: list[View], most: int = 20) -> int:
    """The number of clusters with the widest gap in any view's Laplacian; 1 if none is clear."""
    best = 1.0, 1
    for view in views:
        values = np.maximum(_embedding(view.cosines() ** 4, most + 1)[0][1:], 1e-12)
        if len(values) > 1:
            before, ratio = widest_gap(1 / values)
            best = max(best, (ratio, int(before) + 1))
    return best[1] if best[0] > 5 else 1


def cuts(views: list[View], partitions: list[np.ndarray], count: int) -> np.ndarray:
    """For each partition, the least share of a cluster's affinity that leaves it, on average."""
    members = np.hstack([np.eye(count)[labels] for labels in partitions])
    least = np.ones(len(partitions))
    for view in views:
        reach = view.cosines() ** 2 @ members
        total = reach.sum(axis=0)
        shares = np.divide(
            (reach * (1 - members)).sum(axis=0), total, np.ones_like(total), where=total > 0
        )
        least = np.minimum(least, shares.reshape(-1, count).mean(axis=1))
    return np.maximum(least, 1e-20)
