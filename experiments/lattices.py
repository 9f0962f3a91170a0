"""Sparse operators of spin chains and networks whose sectors are known."""

from functools import reduce
from typing import Any

import numpy as np
import scipy.sparse
from numpy.random import Generator


def spin(j: float) -> tuple[np.ndarray, np.ndarray]:
    """J_z and J₊ in the basis m = j, j − 1, ..., −j."""
    m = np.arange(j, -j - 1, -1)
    return np.diag(m), np.diag(np.sqrt(j * (j + 1) - m[1:] * (m[1:] + 1)), 1)


def placed(local: np.ndarray, first: int, sites: int, states: int) -> Any:
    """An operator on neighbouring sites of a chain, from site ``first`` on."""
    before = scipy.sparse.eye_array(states**first)
    after = scipy.sparse.eye_array(states ** (sites - first) // len(local))
    factors = before, scipy.sparse.csr_array(local), after
    return reduce(lambda a, b: scipy.sparse.kron(a, b, "csr"), factors)


def total(local: np.ndarray, sites: int) -> Any:
    """The sum of a one-site operator over a chain."""
    return sum(placed(local, i, sites, len(local)) for i in range(sites))


def heisenberg_bonds(sites: int) -> list[Any]:
    """S_i · S_{i+1} for spins ½."""
    z, up = spin(1 / 2)
    bond = np.kron(z, z) + (np.kron(up, up.T) + np.kron(up.T, up)) / 2
    return [placed(bond, i, sites, 2) for i in range(sites - 1)]


def t_jz_terms(sites: int, fields: bool = True) -> list[Any]:
    """The hopping and S^z S^z of each bond, and each site's S^z, for the states ↑, empty and ↓."""
    z, state = np.diag([1 / 2, 0, -1 / 2]), np.eye(3)
    hop = sum(np.kron(np.outer(x, state[1]), np.outer(state[1], x)) for x in state[::2])
    terms = [placed(x, i, sites, 3) for x in (hop + hop.T, np.kron(z, z)) for i in range(sites - 1)]
    return terms + [placed(z, i, sites, 3) for i in range(sites * fields)]


def network_with_motifs(rng: Generator, core: int, motifs: int) -> Any:
    """A random graph with no symmetry, and on its first nodes, in turn: twin leaves, triplet
    leaves, a triangle, and two paths of length two."""
    ring = np.arange(core)
    edges = [np.stack([ring, np.roll(ring, 1)]), rng.integers(core, size=(2, 2 * core))]
    shapes = (
        [[0, 0], [1, 2]],
        [[0, 0, 0], [1, 2, 3]],
        [[0, 0, 1], [1, 2, 2]],
        [[0, 0, 1, 2], [1, 2, 3, 4]],
    )
    n = core
    for hub in range(motifs):
        shape = np.array(shapes[hub % 4])
        edges.append(np.where(shape == 0, hub, n + shape - 1))
        n += shape.max()
    first, second = np.hstack(edges)
    half = scipy.sparse.csr_array((1.0 * (first != second), (first, second)), (n, n))
    return (half + half.T > 0).astype(float)
