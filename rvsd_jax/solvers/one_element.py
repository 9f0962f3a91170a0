"""The common eigenvectors of a commutative adjoint algebra, without holding s null vectors.

One filtered element gives rough eigenvectors, and minimising the off-block part corrects them.
Both take O(m n³) time a step and O(m n²) memory, whatever the number of blocks.
"""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import dagger, matmul, single_precision
from rvsd_jax.linalg.factors import inverse, orthonormalize
from rvsd_jax.linalg.labels import arrange
from rvsd_jax.linalg.minimize import as_minimizer
from rvsd_jax.linalg.shapes import Flag, Labels, OnU, OnV, Scalar, Sizes, Stack
from rvsd_jax.solvers import off_block
from rvsd_jax.solvers.polynomial_filter import image_clusters, rough_clusters
from rvsd_jax.solvers.tiles import make_tiling


class Eigenbasis(NamedTuple):
    """Blocks from small to large, and estimates of σ_s and σ_(s+1) of the adjoint operator."""

    u_basis: OnU
    u_labels: Labels
    v_basis: OnV
    """Its dual basis is the one that is orthonormal within each block."""
    v_labels: Labels
    floor: Scalar
    gap: Scalar
    converged: Flag


def common_eigenbasis(
    whitened: Stack, count: int, sizes: Sizes | None, tol: float, escalate: bool, key: Array | None
) -> Eigenbasis:
    """For a stack with orthonormal rows. ``sizes`` only say how to tile the products."""
    stack = lax.stop_gradient(whitened)
    clusters = rough_clusters(stack, count, escalate, key)
    basis = orthonormalize(clusters.vectors, clusters.labels).basis
    rows, v_found = image_clusters(stack, basis, clusters.labels, count)

    numbers = jnp.arange(count)[:, None]
    in_u, in_v = clusters.labels[None, :] == numbers, v_found[None, :] == numbers
    ranks_u, ranks_v = (jnp.sum(x, axis=1, dtype=jnp.int32) for x in (in_u, in_v))
    rough = basis.astype(single_precision(basis))
    diagonals = matmul(in_u.astype(rough.real.dtype), (rough.T * lapack.inverse(rough)).real)
    totals = len(basis), len(rows)
    slots, u_labels, v_labels, _ = arrange(ranks_u, ranks_v, diagonals, totals, None)
    basis = basis[:, jnp.argsort(slots[clusters.labels])]
    dual = orthonormalize(dagger(rows[jnp.argsort(slots[v_found])]), v_labels).basis

    tiling = make_tiling(u_labels, v_labels, count, sizes and tuple(sorted(sizes)))
    problem, point, gap, converged = off_block.minimize(
        stack, (basis, dual), u_labels, v_labels, count, tiling, tol, escalate
    )
    converged &= escalate | clusters.separated
    floor = off_block.floor_at(stack, point, u_labels, v_labels, count)
    basis, dual = as_minimizer(replace(problem, stack=whitened), point)
    return Eigenbasis(basis, u_labels, inverse(dagger(dual)), v_labels, floor, gap, converged)
