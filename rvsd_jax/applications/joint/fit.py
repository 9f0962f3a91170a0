"""Blocks of given sizes, under any transformation."""

from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rvsd_jax.core.options import Method
from rvsd_jax.core.pipeline import decompose
from rvsd_jax.core.status import Status
from rvsd_jax.linalg.arrays import abs2, cross, dagger, matmul, safe_divide, safe_sqrt
from rvsd_jax.linalg.factors import inverse, off_label, orthonormal
from rvsd_jax.linalg.shapes import Integer, Labels, Matrix, Operators, Scalar

Kind = Literal["orthogonal", "similarity", "congruence"]
_LARGEST_RESIDUAL = 0.5


class JointFit(NamedTuple):
    basis: Matrix
    labels: Labels
    residual: Scalar
    status: Integer


def off_block_share(xp: Any, transformed: Any, labels: Any) -> Any:
    """The share of each matrix that lies off the blocks, as a root mean square."""
    energy = abs2(transformed)
    totals = energy.sum(axis=(1, 2))
    outside = xp.where(labels[:, None] != labels[None, :], energy, 0).sum(axis=(1, 2))
    return (xp.sqrt if xp is np else safe_sqrt)(xp.mean(outside / xp.where(totals > 0, totals, 1)))


def fit_blocks(
    matrices: Operators, kind: Kind, sizes: tuple[int, ...], key: Array | None
) -> JointFit:
    """The core decomposition, with the identity or the adjoints added to tie V to U."""
    largest = lax.stop_gradient(jnp.max(jnp.abs(matrices), axis=(1, 2), keepdims=True))
    unit = safe_divide(matrices, largest)
    unit = safe_divide(unit, safe_sqrt(jnp.sum(abs2(unit), axis=(1, 2), keepdims=True)))
    n, operators = unit.shape[1], [unit] if kind == "similarity" else [unit, dagger(unit)]
    if kind != "congruence":
        operators.append(jnp.eye(n, dtype=unit.dtype)[None] * (len(unit) / n) ** 0.5)
    method: Method = "spectral" if kind == "orthogonal" else "refined"
    result = decompose(jnp.concatenate(operators), dims=sizes, method=method, key=key, check=False)
    basis, labels = result.u_basis, result.u_labels
    if kind == "orthogonal":  # Turn every block equally toward orthogonality, then finish exactly.
        basis = orthonormal(basis - matmul(basis, off_label(cross(basis, basis), labels)) / 2)
    rows = inverse(basis) if kind == "similarity" else dagger(basis)
    residual = off_block_share(jnp, matmul(rows, matmul(unit, basis)), labels)
    too_noisy = result.ok & ~(residual < _LARGEST_RESIDUAL)
    return JointFit(
        basis, labels, residual, jnp.where(too_noisy, int(Status.TOO_NOISY), result.status)
    )
