"""Families of matrices with known blocks, and the disguises that real data wear."""

from collections.abc import Callable
from itertools import permutations
from typing import NamedTuple

import numpy as np
import scipy.linalg
from numpy.random import Generator

Blocks = list[np.ndarray]
"""Each has shape (m, rows, columns). Copies of a block are the same object."""

KINDS = ("orthogonal", "similarity", "congruence", "equivalence")


class Problem(NamedTuple):
    kind: str
    matrices: np.ndarray
    sizes: list[int]
    coordinates: np.ndarray
    """Takes a vector to the blocks' own coordinates."""
    classes: np.ndarray
    """The class of each such coordinate."""


def block_sizes(rng: Generator) -> list[int]:
    return rng.integers(1, 7, rng.integers(2, 5)).tolist()


def heavy_tailed(rng: Generator) -> Blocks:
    return [rng.standard_t(3, (6, d, d)) for d in block_sizes(rng)]


def complex_entries(rng: Generator) -> Blocks:
    return [rng.normal(size=(4, d, d, 2)) @ [1, 1j] for d in block_sizes(rng)]


def covariances(rng: Generator) -> Blocks:
    factors = [rng.normal(size=(8, d, 3 * d)) for d in block_sizes(rng)]
    return [x @ x.mT / x.shape[2] for x in factors]


def chains(rng: Generator) -> Blocks:
    """Tight-binding Hamiltonians: nearest-neighbour hopping, and disorder on the sites."""
    blocks = []
    for d in block_sizes(rng):
        hopping = rng.uniform(0.5, 1.5, (5, d, 1)) * np.eye(d, k=1)
        blocks.append(hopping + hopping.mT + rng.normal(size=(5, d, 1)) * np.eye(d))
    return blocks


def many_matrices(rng: Generator) -> Blocks:
    return [rng.uniform(-1, 1, (60, d, d)) for d in block_sizes(rng)]


def large(rng: Generator) -> Blocks:
    return [rng.normal(size=(4, d, d)) for d in rng.integers(3, 14, 4)]


def graded(rng: Generator) -> Blocks:
    return [rng.normal(size=(5, d, d)) * 0.2**j for j, d in enumerate(block_sizes(rng))]


def rectangular(rng: Generator) -> Blocks:
    return [rng.normal(size=(6, d + rng.integers(-1, 2), d)) for d in rng.integers(2, 6, 3)]


def symmetric_group(rng: Generator) -> Blocks:
    """All of S₄ in a sum of its irreducible representations: standard, twice, and signed."""
    matrices = np.eye(4)[list(permutations(range(4)))]
    basis = scipy.linalg.null_space(np.ones((1, 4)))
    standard, signs = basis.T @ matrices @ basis, np.linalg.det(matrices)[:, None, None]
    return [standard] * rng.integers(1, 3) + [standard * signs, signs, signs**2]


FAMILIES: dict[Callable[[Generator], Blocks], tuple[str, ...]] = {
    heavy_tailed: KINDS,
    complex_entries: KINDS,
    covariances: KINDS,
    chains: KINDS,
    many_matrices: KINDS,
    large: KINDS,
    graded: KINDS,
    rectangular: ("equivalence",),
    symmetric_group: ("orthogonal", "similarity"),
}


def basis(rng: Generator, n: int, kappa: float) -> np.ndarray:
    """A random matrix of this condition."""
    left, right = (np.linalg.qr(rng.normal(size=(n, n)))[0] for _ in range(2))
    return left * np.geomspace(1, kappa, n) @ right


def hidden(rng: Generator, kind: str, blocks: Blocks, kappa: float, noise: float) -> Problem:
    """The blocks in a random basis of the kind, with white noise that keeps their symmetry."""
    diagonal = np.array([scipy.linalg.block_diag(*x) for x in zip(*blocks, strict=True)])
    right = basis(rng, diagonal.shape[2], 1 if kind == "orthogonal" else kappa)
    left = {"congruence": right.T, "equivalence": basis(rng, diagonal.shape[1], kappa)}
    clean = left.get(kind, np.linalg.inv(right)) @ diagonal @ right
    error = rng.normal(size=(*clean.shape, 2)) @ [1, 1j if np.iscomplexobj(clean) else 0]
    if clean.shape[1] == clean.shape[2] and np.allclose(clean, clean.mT):
        error += error.mT
    matrices = clean + noise * error * np.linalg.norm(clean) / np.linalg.norm(error)
    sizes = [x.shape[2] for x in blocks]
    firsts = [[y is x for y in blocks].index(True) for x in blocks]
    return Problem(kind, matrices, sizes, right, np.repeat(firsts, sizes))


def as_given(rng: Generator, problem: Problem) -> Problem:
    return problem


def single_precision(rng: Generator, problem: Problem) -> Problem:
    dtype = np.complex64 if np.iscomplexobj(problem.matrices) else np.float32
    return problem._replace(matrices=problem.matrices.astype(dtype))


def matrix_units(rng: Generator, problem: Problem) -> Problem:
    units = 10 ** rng.uniform(-9, 3, (len(problem.matrices), 1, 1))
    return problem._replace(matrices=problem.matrices * units)


def one_channel_in_other_units(rng: Generator, problem: Problem) -> Problem:
    units = np.ones(problem.matrices.shape[2])
    units[rng.integers(len(units))] = 1 if problem.kind == "orthogonal" else 1e6
    left = {"similarity": 1 / units[:, None], "congruence": units[:, None]}.get(problem.kind, 1)
    return problem._replace(
        matrices=left * problem.matrices * units, coordinates=problem.coordinates * units
    )


def shuffled_with_repeats(rng: Generator, problem: Problem) -> Problem:
    b = problem.matrices
    return problem._replace(matrices=rng.permutation([*b, b[0], -2 * b[1], b[0] + b[2], 0 * b[0]]))


DISGUISES = (
    as_given,
    single_precision,
    matrix_units,
    one_channel_in_other_units,
    shuffled_with_repeats,
)
