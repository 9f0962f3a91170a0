"""Equitable partitions: symmetry that shows in the pattern and the values of sparse matrices.

In such a partition, all the coordinates of a cell have the same entries toward each cell, in
every matrix and in its transpose. The vectors that are constant on each cell are then an
invariant subspace, the quotient, and so are those that sum to zero on each cell.
"""

import numpy as np
import scipy.sparse

from rvsd_jax.discovery.entries import Entries
from rvsd_jax.discovery.thresholds import STEPS


def _hashed(x: np.ndarray) -> np.ndarray:
    """The SplitMix64 output function of Steele, Lea and Flood. Its arithmetic wraps."""
    x = x.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _links(entries: Entries) -> scipy.sparse.csc_array:
    """A hash, for each two coordinates, of all the entries between them."""
    codes = _hashed(2 * entries.which + (entries.rows == entries.columns))
    for part in (entries.values.real, entries.values.imag):
        codes = _hashed(codes ^ (part + 0.0).view(np.uint64))  # The sum turns -0.0 into 0.0.
    places, shape = (entries.rows, entries.columns), (entries.n, entries.n)
    forward, backward = (
        scipy.sparse.coo_array((x, places), shape).tocsr() for x in (codes, _hashed(codes))
    )
    return scipy.sparse.csc_array(forward + backward.T)


def refined_colours(entries: Entries) -> np.ndarray:
    """The cell of each coordinate, by colour refinement. Equal components get equal colours.

    Each round looks only at the neighbours of what changed colour. A long chain needs a round
    for each link, so after too many every coordinate gets a cell of its own.
    """
    links, n = _links(entries), entries.n
    colours, sizes, count = np.zeros(n, np.int64), np.zeros(n + 1, np.int64), 1
    changed, differences, sizes[0] = np.arange(n), _hashed(colours), n
    for _ in range(10 * STEPS):
        part = links[:, changed]
        touched, places = np.unique(part.indices, return_inverse=True)
        sums = np.zeros(len(touched), np.uint64)
        np.add.at(sums, places, part.data * np.repeat(differences, np.diff(part.indptr)))
        old = colours[touched]
        _, firsts, groups, members = np.unique(sums + _hashed(~old), True, True, True)
        # If every member of a cell was touched, its largest group keeps the colour.
        cells = old[firsts]
        order = np.lexsort((-members, cells))
        starts = np.flatnonzero(np.diff(cells[order], prepend=-1))
        moves = np.ones(len(cells), bool)
        moves[order[starts]] = np.add.reduceat(members[order], starts) < sizes[cells[order[starts]]]
        if not moves.any():
            return colours
        numbers, moved = count - 1 + np.cumsum(moves), moves[groups]
        np.subtract.at(sizes, cells[moves], members[moves])
        sizes[numbers[moves]], count = members[moves], count + int(moves.sum())
        changed = touched[moved]
        colours[changed] = numbers[groups[moved]]
        differences = _hashed(colours[changed]) - _hashed(old[moved])
    return np.arange(n)


def cell_basis(cells: np.ndarray) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """An orthogonal matrix of Haar wavelets on each cell, and which columns are the constant ones.

    A cell of k coordinates takes its own k columns, and about k log₂ k entries.
    """
    n, order = len(cells), np.argsort(cells, kind="stable")
    starts = np.flatnonzero(np.diff(cells[order], prepend=-1))
    lengths = np.diff(starts, append=n)
    places, low, width = np.arange(n), np.repeat(starts, lengths), np.repeat(lengths, lengths)
    parts = [(places, low, width**-0.5)]
    while (longer := width > 1).any():
        places, low, width = places[longer], low[longer], width[longer]
        middle = low + width // 2
        half = np.where(places < middle, width // 2, width - width // 2)
        heights = np.sqrt((width - half) / (half * width))
        parts.append((places, middle, np.where(places < middle, heights, -heights)))
        low, width = np.where(places < middle, low, middle), half
    rows, columns, values = map(np.concatenate, zip(*parts, strict=True))
    basis = scipy.sparse.csr_array((values, (order[rows], order[columns])), (n, n))
    return basis, np.isin(np.arange(n), order[starts])
