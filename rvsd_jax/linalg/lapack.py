"""Factorisations of one matrix. None has a derivative."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from rvsd_jax.backend import cpu
from rvsd_jax.linalg.arrays import eye_like, matmul
from rvsd_jax.linalg.shapes import Matrix, Scalar, Vector


def _kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    call = jax.jit(function)
    return lambda *args: call(*lax.stop_gradient(args))


def _finite(a: Matrix) -> Matrix:
    """Iterative LAPACK routines may fail to return on entries that are not finite."""
    return jnp.where(jnp.isfinite(a), a, 0)


@_kernel
def cholesky(a: Matrix) -> Matrix:
    """The upper factor R of a Hermitian a = Rᴴ R; NaN unless it is positive definite."""
    # LAPACK stores columns, so these transposes are the ones that move no data.
    return lax.linalg.cholesky(lax.optimization_barrier(a).T, symmetrize_input=False).T


@_kernel
def cholesky_solve(factor: Matrix, rows: Matrix) -> Matrix:
    """Solve Rᴴ R x = b for each row b."""
    return jax.scipy.linalg.cho_solve((factor.T, True), rows.T.conj()).T.conj()


@_kernel
def inverse_cholesky(a: Matrix) -> Matrix:
    """The upper triangular T with Tᴴ a T = I; NaN unless ``a`` is positive definite."""
    factor = lax.linalg.cholesky(a, symmetrize_input=False)
    return lax.linalg.triangular_solve(
        factor, eye_like(a), lower=True, transpose_a=True, conjugate_a=True
    )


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
