"""The leading eigenvectors of a graph's normalised adjacency matrix, in NumPy.

Each separate part of a graph repeats the eigenvalue 1, and Lanczos iteration would find one copy.
So this is subspace iteration with a Chebyshev filter (Zhou and Saad), whose steps cost little more
than the products. It stops at about three digits, which is all that a cut needs.
"""

from typing import Any

import numpy as np
import scipy.linalg

from rvsd_jax.backend import cpu

_MOST_ROUNDS = 8
_MOST_DEGREE = 24
_GROWTH = 1e3
"""What one filter may multiply a vector by, and so the inverse of the accuracy."""


def leading_eigenpairs(
    matrix: Any, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Descending eigenvalues and their vectors, for a symmetric matrix with a norm of at most 1."""
    size, width = matrix.shape[0], 2 * count + 4
    if size <= cpu.DENSE_GRAPH_UP_TO + 4 * width:
        dense = matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
        values, vectors = scipy.linalg.eigh(dense, subset_by_index=[size - count, size - 1])
        return values[::-1], vectors[:, ::-1]
    block = matrix @ rng.standard_normal((size, width), matrix.dtype)
    for _ in range(_MOST_ROUNDS):
        basis = scipy.linalg.qr(block, mode="economic", check_finite=False)[0]
        image = matrix @ basis
        values, turn = np.linalg.eigh(basis.T @ image)
        values, basis, image = values[::-1], basis @ turn[:, ::-1], image @ turn[:, ::-1]
        if np.linalg.norm((image - basis * values)[:, :count], axis=0).max() * _GROWTH < 1:
            break
        # The filter stays below 1 from −1 up to the block's last value, and grows fastest beyond.
        edge = float(np.clip(values[-1], 0, 1 - 1 / _GROWTH))
        centre, radius = (edge - 1) / 2, (edge + 1) / 2
        degree = min(int(np.log(_GROWTH) / np.arccosh((1 - centre) / radius)) + 1, _MOST_DEGREE)
        before, block = basis, (image - centre * basis) / radius
        for _ in range(degree - 1):
            before, block = block, (matrix @ block - centre * block) * (2 / radius) - before
    return values[:count], basis[:, :count]
