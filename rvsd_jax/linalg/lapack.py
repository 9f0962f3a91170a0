"""Factorisations of one matrix. None has a derivative."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Inexact

from rvsd_jax.backend import cpu
from rvsd_jax.linalg.arrays import eye_like, matmul
from rvsd_jax.linalg.batching import with_lanes
from rvsd_jax.linalg.shapes import Matrix, Scalar, Vector


def _kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    call = jax.jit(function)
    return lambda *args: call(*lax.stop_gradient(args))


def _finite(a: Matrix) -> Matrix:
    """Iterative LAPACK routines may fail to return on entries that are not finite."""
    return jnp.where(jnp.isfinite(a), a, 0)


@_kernel
def cholesky(a: Matrix) -> Matrix:
    """The lower factor L of a Hermitian a = L Lᴴ; NaN unless it is positive definite."""
    return lax.linalg.cholesky(a, symmetrize_input=False)


@_kernel
def cholesky_solve(factor: Matrix, rows: Matrix) -> Matrix:
    """Solve L Lᴴ x = b for each row b."""
    return jax.scipy.linalg.cho_solve((factor, True), rows.T).T


def _inverse_cholesky(a: Matrix) -> Matrix:
    return lax.linalg.triangular_solve(
        cholesky(a), eye_like(a), lower=True, transpose_a=True, conjugate_a=True
    )


def _inverse_cholesky_in_lanes(a: Inexact[Array, "n n lanes"]) -> Inexact[Array, "n n lanes"]:
    """For a = L D Lᴴ, Gaussian elimination turns [a, I] into [D Lᴴ, L⁻¹]."""
    n = len(a)
    index = np.arange(n, dtype=np.int32)[:, None, None]
    a = jnp.where(index >= index.swapaxes(0, 1), a, a.swapaxes(0, 1).conj())  # As LAPACK reads it.

    def eliminate(k: Array, rows: Array) -> Array:
        row, column = (lax.dynamic_index_in_dim(rows, k, axis) for axis in (0, 1))
        multipliers = jnp.where(index > k, column / lax.dynamic_index_in_dim(row, k, 1), 0)
        return rows - multipliers * row

    identity = jnp.broadcast_to(jnp.eye(n, dtype=a.dtype)[:, :, None], a.shape)
    rows = lax.fori_loop(jnp.int32(0), jnp.int32(n - 1), eliminate, jnp.hstack([a, identity]))
    pivots = jnp.diagonal(rows).real.T
    scales = jnp.where(jnp.all(pivots > 0, axis=0, keepdims=True), lax.rsqrt(pivots), jnp.nan)
    return rows[:, n:].swapaxes(0, 1).conj() * scales[None].astype(a.dtype)


inverse_cholesky = _kernel(
    with_lanes(_inverse_cholesky, _inverse_cholesky_in_lanes, cpu.ELIMINATION_UP_TO**2)
)
"""The upper triangular T with Tᴴ a T = I; NaN unless ``a`` is positive definite."""


@_kernel
def inverse(a: Matrix) -> Matrix:
    """The inverse by LU with partial pivoting."""
    return jnp.linalg.inv(a)


@_kernel
def log_determinant(a: Matrix) -> Scalar:
    """log |det a|, by LU."""
    return jnp.sum(jnp.log(jnp.abs(jnp.diagonal(lax.linalg.lu(a)[0]))))


@_kernel
def _householder(a: Matrix) -> tuple[Matrix, Matrix]:
    q, r = jnp.linalg.qr(a)
    return q, r


def qr(a: Matrix) -> tuple[Matrix, Matrix]:
    """The reduced Householder QR factorisation. A CPU takes a thin matrix in panels of rows."""
    (rows, columns), height = a.shape, cpu.SERIAL_QR_ENTRIES // a.shape[1]
    if rows <= height or height < 4 * columns or jax.default_backend() != "cpu":
        return _householder(a)
    count = -(-rows // height)
    height = rows // count
    a = lax.stop_gradient(a)
    q, r = jax.vmap(_householder)(a[: count * height].reshape(count, height, columns))
    top, r = qr(jnp.concatenate([r.reshape(-1, columns), a[count * height :]]))
    panels = matmul(q, top[: count * columns].reshape(count, columns, columns))
    return jnp.concatenate([panels.reshape(-1, columns), top[count * columns :]]), r


@_kernel
def eigh(a: Matrix) -> tuple[Vector, Matrix]:
    """Ascending eigenvalues and eigenvectors of a Hermitian matrix."""
    vectors, values = lax.linalg.eigh(_finite(a), symmetrize_input=False)
    return values, vectors


@_kernel
def eigvalsh(a: Matrix) -> Vector:
    """Ascending eigenvalues of a Hermitian matrix."""
    return lax.linalg.eigh(_finite(a), symmetrize_input=False)[1]


@_kernel
def _tridiagonal(a: Matrix) -> tuple[Vector, Vector]:
    return lax.linalg.tridiagonal(_finite(a))[1:3]


def eigenvalue(a: Matrix, index: int) -> Scalar:
    """One of the ascending eigenvalues of a Hermitian matrix, by bisection."""
    place = index % len(a)
    return jax.scipy.linalg.eigh_tridiagonal(
        *_tridiagonal(a), eigvals_only=True, select="i", select_range=(place, place)
    )[0]


@_kernel
def eig(a: Matrix) -> tuple[Vector, Matrix]:
    """Eigenvalues and right eigenvectors of a general matrix."""
    # geev rescales a very large or small matrix, and that of SciPy 1.17 leaves the values rescaled.
    a = _finite(a)
    largest = jnp.max(jnp.abs(a))
    scale = jnp.where(largest > 0, largest, 1)
    values, vectors = lax.linalg.eig(a / scale.astype(a.dtype), compute_left_eigenvectors=False)
    return values * scale.astype(values.dtype), vectors


@_kernel
def svd(a: Matrix) -> tuple[Matrix, Vector, Matrix]:
    """The reduced singular value decomposition (u, s, vᴴ)."""
    u, s, vh = jnp.linalg.svd(_finite(a), full_matrices=False)
    return u, s, vh
