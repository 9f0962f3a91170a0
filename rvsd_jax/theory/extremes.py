"""Extreme eigenvalues and singular values, with their first derivatives."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from rvsd_jax.backend.entry import standard_promotion
from rvsd_jax.core.adjoint import AdjointOperator
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import (
    cross,
    dagger,
    epsilon,
    inner,
    matmul,
    probe,
    safe_divide,
    safe_sqrt,
)
from rvsd_jax.linalg.batching import anywhere
from rvsd_jax.linalg.no_derivative import no_derivative
from rvsd_jax.linalg.shapes import Integer, Matrix, Scalar, Stack, Vector
from rvsd_jax.lowrank.dense import right_spectrum
from rvsd_jax.solvers.lanczos import top_eigenvector

_SECOND = "the derivative of an extreme eigenvalue or singular value"


@jax.custom_jvp
def with_derivative(value: Scalar, a: Matrix, left: Vector, right: Vector) -> Scalar:
    """An eigenvalue or singular value of ``a``, given the derivative Re(leftᴴ da right)."""
    return value


@with_derivative.defjvp
@standard_promotion
def _with_derivative_jvp(primals: tuple, tangents: tuple) -> tuple[Scalar, Scalar]:
    left, right = no_derivative(_SECOND, primals[2:], primals[1])
    return with_derivative(*primals), inner(left, matmul(tangents[1], right))


def eigenvalue(a: Matrix, index: int | Integer) -> Scalar:
    """One of the ascending eigenvalues of a small Hermitian matrix."""
    values, vectors = lapack.eigh(a)
    return with_derivative(values[index], a, vectors[:, index], vectors[:, index])


@jax.custom_jvp
def largest_eigenvalue(a: Matrix) -> Scalar:
    """By bisection. Only the derivative pays for an eigenvector."""
    return lapack.eigenvalue(a, -1)


@largest_eigenvalue.defjvp
@standard_promotion
def _largest_eigenvalue_jvp(primals: tuple, tangents: tuple) -> tuple[Scalar, Scalar]:
    return jax.jvp(partial(eigenvalue, index=-1), primals, tangents)


def smallest_eigenvalue_by_lanczos(a: Matrix) -> Scalar:
    """An estimate from above, by iterating on the inverse of a positive definite matrix."""
    factor = lapack.cholesky(a)
    start = probe(a.shape[:1], a.dtype, stream=7)
    vector = top_eigenvector(lambda x: lapack.cholesky_solve(factor, x[None])[0], start, 1e-6, 150)
    value = inner(vector, matmul(lax.stop_gradient(a), vector))
    return with_derivative(value, a, vector, vector)


def spectral_norm(a: Matrix) -> Scalar:
    """The largest singular value."""
    scale = lax.stop_gradient(jnp.max(jnp.abs(a)))
    a = (a if a.shape[0] >= a.shape[1] else dagger(a)) / jnp.where(scale > 0, scale, 1)
    return scale * safe_sqrt(eigenvalue(cross(a, a), -1))


def _by_svd(stack: Stack, index: int) -> Scalar:
    a = AdjointOperator(stack).dense()
    a = jnp.pad(a, ((0, max(0, a.shape[1] - len(a))), (0, 0)))
    values, vectors = right_spectrum(a)
    value, right = values[-1 - index], vectors[:, -1 - index]
    return with_derivative(value, a, safe_divide(matmul(lax.stop_gradient(a), right), value), right)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def adjoint_singular_value(stack: Stack, index: int) -> Scalar:
    """One of the ascending singular values of the adjoint operator A.

    The eigenvalues of AᴴA are quicker, so A itself is factored only if they lose half the digits.
    """
    gram = AdjointOperator(stack).gram()
    square = lapack.eigenvalue(gram, index)
    small = square < epsilon(stack) ** 0.5 * jnp.max(jnp.sum(jnp.abs(gram), axis=1))
    factored = lax.cond(anywhere(small), lambda: _by_svd(stack, index), lambda: square)
    return jnp.where(small, factored, safe_sqrt(square))


@adjoint_singular_value.defjvp
@standard_promotion
def _adjoint_singular_value_jvp(index: int, primals: tuple, tangents: tuple) -> tuple:
    return jax.jvp(partial(_by_svd, index=index), primals, tangents)
