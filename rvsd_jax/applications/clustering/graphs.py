"""Graphs on the points: spectral cuts of them are starts, and they measure any partition.

Whiten the points at the rank of their span, and independent subspaces become orthogonal. That
rank is seldom clear in measured data, and curved clusters are best not whitened at all. So each
*view* whitens to another extent, and gives two graphs: all squared cosines, and nearest neighbours.
"""

import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse

from rvsd_jax.applications.clustering import constants
from rvsd_jax.discovery.thresholds import ROUNDING
from rvsd_jax.lowrank.rank import leading_gap, widest_gap
from rvsd_jax.solvers.graph_spectrum import leading_eigenpairs

type Graph = np.ndarray | scipy.sparse.csr_array

_RESOLUTION = float(np.finfo(np.float32).eps)
"""Graphs are held in single precision."""


def unit_rows(x: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(x, axis=1, keepdims=True)
    return x / np.where(lengths > 0, lengths, 1)


class Spectrum(NamedTuple):
    """A singular value decomposition, without the values at rounding level."""

    scores: np.ndarray
    values: np.ndarray
    axes: np.ndarray

    @staticmethod
    def of(x: np.ndarray) -> Spectrum:
        u, values, rows = np.linalg.svd(x, full_matrices=False)
        kept = values > ROUNDING * max(x.shape) ** 0.5 * values[0]
        return Spectrum(u[:, kept], values[kept], rows[kept].T)


class Sample(NamedTuple):
    """The points that the starts come from, as linear and as affine subspaces would see them."""

    origin: np.ndarray
    centred: Spectrum
    """Of the points less their mean, the ``origin``."""
    linear: Spectrum
    """Of the points scaled to length 1."""

    @staticmethod
    def of(x: np.ndarray) -> Sample:
        origin = x.mean(axis=0)
        return Sample(origin, Spectrum.of(x - origin), Spectrum.of(unit_rows(x)))

    @property
    def size(self) -> int:
        return len(self.centred.scores)

    @property
    def surrounds_origin(self) -> bool:
        """Whether the mean is nearer to 0 than to a typical point."""
        return bool(np.sum(self.origin**2) * self.size < np.sum(self.centred.values**2))

    def ranks(self, count: int) -> np.ndarray:
        """Ranks to try: that of the widest gap, then from the count upwards by factors of √2."""
        top = min(len(self.centred.values), int(constants.CORE * self.size))
        gap = leading_gap(self.centred.values[: top + 1], 0, np.inf)[0]
        octaves = np.arange(0, np.log2(constants.WIDTH**2) + 1 / 2, 1 / 2)
        return np.minimum([gap, *np.round(count * 2**octaves).astype(int)], top)

    def lifted(self, rank: int) -> np.ndarray:
        """Orthonormal columns: a constant, and the scores on this many principal axes."""
        return np.column_stack([np.full(self.size, self.size**-0.5), self.centred.scores[:, :rank]])


class View(NamedTuple):
    """Coordinates of the points, and the graphs of each point's nearest neighbours in them."""

    rows: np.ndarray | None
    """Of length 1. None if nearness is Euclidean distance, and there are no cosines."""
    links: Graph
    neighbours: Graph
    linear: bool
    """Whether a point counts the same as its multiples."""


def squared_cosines(rows: np.ndarray) -> np.ndarray:
    """Between rows of length 1, and 0 between a row and itself."""
    cosines = rows @ rows.T
    np.fill_diagonal(cosines, 0)
    return np.square(cosines, out=cosines)


def _view(coordinates: np.ndarray, *, linear: bool = False, euclidean: bool = False) -> View:
    size, rows = len(coordinates), None
    if euclidean:
        lengths = np.sum(coordinates**2, axis=1)
        nearness = np.minimum(2 * coordinates @ coordinates.T - lengths - lengths[:, None], 0)
        np.fill_diagonal(nearness, -np.inf)
    else:
        nearness = squared_cosines(rows := unit_rows(coordinates).astype(np.float32))
    most = min(max(constants.NEIGHBOURS, constants.LINKS), size - 1)
    places = np.argpartition(nearness, size - most, axis=1)[:, size - most :]
    order = np.argsort(-np.take_along_axis(nearness, places, axis=1), axis=1)
    places = np.take_along_axis(places, order, axis=1)

    def graph(count: int) -> Graph:
        near = np.take_along_axis(nearness, places[:, :count], axis=1).astype(float)
        if euclidean:  # A Gaussian as wide as the last neighbour is far.
            width = np.maximum(-near[:, -1:], sys.float_info.min)
            weights = np.exp(near / width)
        else:
            weights = near**2
            weights /= weights.sum(axis=1, keepdims=True) + sys.float_info.min
        starts = np.arange(size + 1) * near.shape[1]
        half = scipy.sparse.csr_array(
            (weights.ravel(), places[:, :count].ravel(), starts), (size, size)
        )
        return (half + half.T).astype(np.float32)

    return View(rows, graph(constants.LINKS), graph(constants.NEIGHBOURS), linear)


def views(sample: Sample, count: int) -> list[View]:
    """The points as they are, truncated (shape interaction), and shrunk (ridge regression)."""
    (_, centred, linear), ranks = sample, sample.ranks(count)
    found = [
        _view(centred.scores * centred.values, euclidean=True),
        _view(linear.scores * linear.values, linear=True),
    ]
    found += [_view(sample.lifted(rank)) for rank in np.unique(ranks)]
    for ridge in np.unique(linear.values[np.minimum(ranks[1::2], len(linear.values)) - 1]):
        found.append(
            _view(linear.scores * (linear.values / np.hypot(linear.values, ridge)), linear=True)
        )
    return found


def to_cut(view: View) -> Iterator[Graph]:
    """A view's graphs for spectral clustering."""
    yield view.links
    if view.rows is not None:
        yield np.square(squared_cosines(view.rows))


def embedding(graph: Graph, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The lowest eigenvalues of the normalised Laplacian, and their vectors."""
    degrees = graph.sum(axis=1)
    scales = np.maximum(degrees, _RESOLUTION * (degrees.max() or 1)) ** -0.5
    walk = graph * scales * scales[:, None]
    values, vectors = leading_eigenpairs(
        walk if isinstance(walk, np.ndarray) else walk.tocsr(), count, rng
    )
    return np.maximum(1 - values, _RESOLUTION**0.5), vectors.astype(float)


def eigengap(graph: Graph, rng: np.random.Generator, count: int | None = None) -> tuple[int, float]:
    """The ratio of the Laplacian's eigenvalues after a count of clusters, with that count.

    With none given it is the widest ratio, for counts from 2 to the root of the number of points.
    """
    size = graph.shape[0]
    first, last = count or 2, min(count or int(np.sqrt(size)) + 1, size - 1)
    if last < first:
        return first, 1.0
    before, ratio = widest_gap(1 / embedding(graph, last + 1, rng)[0][first - 1 :])
    return first + int(before) - 1, float(ratio)


def assign(vectors: np.ndarray) -> np.ndarray:
    """Labels by pivoted QR (Damle, Minden and Ying), then spherical k-means. None is left empty."""
    count, rows = vectors.shape[1], unit_rows(vectors)
    pivots = scipy.linalg.qr(vectors.T, pivoting=True, mode="r")[1][:count]
    labels = np.abs(vectors @ scipy.linalg.polar(vectors[pivots].T)[0]).argmax(axis=1)
    labels[pivots] = np.arange(count)
    for _ in range(constants.STEPS):
        moved = (rows @ unit_rows(np.eye(count)[labels].T @ rows).T).argmax(axis=1)
        if len(np.unique(moved)) < count:
            break
        labels = moved
    return labels


def cuts(seen: list[View], partitions: list[np.ndarray], count: int) -> np.ndarray:
    """For each partition, its normalised cut of the cosines and of the neighbours.

    A partition need only be clean in one view, so each is the least over the views.
    """
    columns = np.stack(partitions, axis=1) + count * np.arange(len(partitions))
    members = np.zeros((len(columns), count * len(partitions)), np.float32)
    np.put_along_axis(members, columns, 1, axis=1)

    def normalised_cut(graph: Graph) -> np.ndarray:
        """The share of a cluster's weight that leaves it, on average over the clusters."""
        inside, total = np.einsum("pc,pc->c", graph @ members, members), graph.sum(axis=1) @ members
        shares = np.divide(inside, total, np.zeros_like(total), where=total > 0)
        return np.maximum(1 - shares.reshape(-1, count).mean(axis=1), 0)

    cosines = [normalised_cut(squared_cosines(view.rows)) for view in seen if view.rows is not None]
    neighbours = [normalised_cut(view.neighbours) for view in seen]
    return np.column_stack([np.min(cosines, axis=0) + _RESOLUTION, np.min(neighbours, axis=0)])
