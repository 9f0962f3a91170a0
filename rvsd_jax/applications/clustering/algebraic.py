"""Subspace clustering as one decomposition: pure, static and differentiable.

U is the span of the points tensored to a degree, V the same in one degree less, and the operators
are the partial derivatives. In whitened coordinates a point's row of V lies in its own V_j.
"""

import math
from functools import partial
from itertools import combinations_with_replacement
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvsd_jax.core.pipeline import decompose
from rvsd_jax.core.status import Status
from rvsd_jax.linalg.arrays import abs2, epsilon, matmul, row_products, safe_divide, safe_sqrt
from rvsd_jax.linalg.factors import inverse, orthonormal
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.lowrank.dense import dominant_basis


def monomials(n: int, degree: int) -> int:
    """The dimension of Sym^degree of an n-dimensional space."""
    return math.comb(n + degree - 1, degree)


def tensored(x: Any, degree: int) -> Any:
    """Rows whose inner products are those of ``x`` to the power ``degree``."""
    terms = np.array(list(combinations_with_replacement(range(x.shape[1]), degree)))
    repeats = [math.prod(map(math.factorial, np.bincount(term))) for term in terms]
    weights = np.sqrt(math.factorial(degree) / np.array(repeats)).astype(x.dtype)
    return math.prod((x[:, column] for column in terms.T), start=weights[None])


def derivatives(x: Any, upper: Any, lower: Any, xp: Any = jnp) -> Any:
    """The operators, from whitened coordinates of each point in U and in V."""
    product = matmul if xp is jnp else np.matmul
    return product(row_products(x, lower).T, upper).reshape(
        x.shape[1], lower.shape[1], upper.shape[1]
    )


def least_degree(dims: tuple[int, ...], n: int) -> int:
    """The first degree at which the subspaces can be independent, going by dimensions."""
    for degree in range(2, 7):
        if sum(monomials(d, degree - 1) for d in dims) <= monomials(n, degree - 1):
            return degree
    raise ValueError(f"subspaces of dimensions {dims} are dependent in R^{n} up to degree 6")


@partial(jax.jit, static_argnums=(1, 2))
def separate(
    points: Array, dims: tuple[int, ...], degree: int, key: Array | None
) -> tuple[Array, list[Array], Array, Array]:
    """Each point's label, a basis of each subspace, the status, and the adjoint operator's gap."""
    pairs = tuple((monomials(d, degree), monomials(d, degree - 1)) for d in dims)
    ranks = [sum(side) for side in zip(*pairs, strict=True)]
    n = min(points.shape[1], sum(dims))
    if len(points) < ranks[0] or monomials(n, degree - 1) < ranks[1]:
        raise ValueError(
            f"at degree {degree}, subspaces of dimensions {dims} need at least {ranks[0]} points "
            f"and room to be independent; there are {len(points)} points in R^{points.shape[1]}"
        )
    size = len(points) * max(monomials(n, degree), n * ranks[1])
    require_memory(4 * size, points.dtype, f"degree {degree}")
    points = points / jax.lax.stop_gradient(jnp.max(jnp.abs(points)))
    x = matmul(points, dominant_basis(points.T, n)[0])
    x = safe_divide(x, safe_sqrt(jnp.sum(abs2(x), axis=1, keepdims=True)))
    whitened, full = [], jnp.asarray(True)
    for power, rank in zip((degree, degree - 1), ranks, strict=True):
        features = tensored(x, power)
        basis, values = dominant_basis(features.T, rank)
        whitened.append(orthonormal(matmul(features, basis)))
        full &= values[rank - 1] > epsilon(x) ** 0.75 * values[0]
    out = decompose(derivatives(x, *whitened), dims=pairs, method="spectral", key=key, check=False)
    parts = abs2(matmul(whitened[1], inverse(out.v_basis).T))
    shares = matmul(parts, jax.nn.one_hot(out.v_labels, len(dims), dtype=parts.dtype))
    shares = safe_divide(shares, jnp.sum(shares, axis=1, keepdims=True))
    bases = [dominant_basis(points.T * shares[None, :, j], d)[0] for j, d in enumerate(dims)]
    status = jnp.where(
        full | (out.status == int(Status.NOT_FINITE)), out.status, int(Status.RANK_DEFICIENT)
    )
    return jnp.argmax(shares, axis=1).astype(jnp.int32), bases, status, out.gap


def flatten(basis: Array, centre: Array, height: Array) -> tuple[Array, Array]:
    """An affine subspace as a basis and an offset, from the span of its (x − centre, height)."""
    last = basis[-1]
    point = matmul(basis[:-1], last) / jnp.sum(abs2(last))
    directions = dominant_basis(basis[:-1] - jnp.outer(point, last), len(last) - 1)[0]
    point = centre + height * point
    return directions, point - matmul(directions, matmul(point, directions))
