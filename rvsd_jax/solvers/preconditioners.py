"""Approximate inverses of AᴴA, which drive inverse iteration toward the null space."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array

from rvsd_jax.backend import cpu
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import epsilon, matmul, poisoned, rounding_level, single_precision
from rvsd_jax.linalg.krylov import Filtered, conjugate_gradients, filter_null
from rvsd_jax.linalg.shapes import Matrix
from rvsd_jax.linalg.stacks import dimensions
from rvsd_jax.solvers.coupling import Coupling
from rvsd_jax.solvers.normal_form import NormalForm, ReducedForm, repeated

_MAX_STEPS = 30


class Inverse(NamedTuple):
    """Both act on columns, and give NaN if they break down."""

    sharpen: Callable[[Matrix], Matrix]
    """Magnifies the part in the null space."""
    solve: Callable[[Matrix, Matrix], Matrix]
    """Given nearly null orthonormal columns, inverts AᴴA on columns that lie across them."""


def factored(form: NormalForm, careful: bool = True) -> Callable[[Matrix], Matrix]:
    """By a Cholesky factor of the Schur complement.

    Unless ``careful``, it has single precision and a shift so small that it may break down.
    """
    stack = form.coupling.left
    dtype = stack.dtype if careful else single_precision(stack)
    coupling = form.coupling.astype(dtype)
    margin = 32 if careful else 2 if dtype == stack.dtype else 0.5
    shift = margin * (dimensions(stack).u + 4) * epsilon(coupling.left)
    factor = lapack.cholesky(coupling.dense_schur(shift))

    def solve(rows: Array) -> Array:
        return lapack.cholesky_solve(factor, rows.astype(dtype)).astype(rows.dtype)

    return lambda x: form.precondition(solve, x.T).T


def _matrix_free(form: NormalForm, count: int) -> Inverse:
    """By conjugate gradients in single precision. It gives up unless the gap is wide."""
    dtype, shape = form.coupling.left.dtype, form.coupling.u_map.shape
    single = single_precision(form.coupling.left)
    copies = repeated(form.coupling.astype(single), count)

    def schur(coupling: Coupling, x: Array) -> Array:
        return coupling.schur(x.reshape(shape)).ravel()

    def proceed(x: Filtered) -> Array:
        return (x.energy < 0.8 * x.previous) & (x.quotient > 1e-10) & (x.steps < _MAX_STEPS)

    def sharpen(x: Array) -> Array:
        rows, _ = filter_null(lambda x: jax.vmap(schur)(copies, x), x.T.astype(single), proceed)
        return rows.T.astype(dtype)

    def solve(null: Array, x: Array) -> Array:
        null = null.astype(single)

        def one(coupling: Coupling, b: Array) -> Array:
            def apply(y: Array) -> Array:
                along = matmul(null, matmul(y, null.conj()))
                return schur(coupling, y) + along + rounding_level(y) * y

            y, remaining = conjugate_gradients(apply, b, rtol=3e-5, max_steps=_MAX_STEPS)
            return poisoned(y, remaining < 1e-3)

        return jax.vmap(one)(copies, x.T.astype(single)).T.astype(dtype)

    return Inverse(sharpen, solve)


def _worth_iterating(form: NormalForm, count: int) -> bool:
    """Whether the gap is likely to be wide, and iterating then quicker than factorising."""
    m, dim_u, dim_v = dimensions(form.coupling.left)
    cheaper = cpu.MATRIX_FREE_COST * count * m * dim_v * (dim_u + dim_v) < dim_u**5
    return isinstance(form, ReducedForm) and m > 3 and cheaper


def approximate_inverse(form: NormalForm, count: int, careful: bool) -> Inverse:
    """For ``count`` columns at a time. Only a ``careful`` one never breaks down."""
    if not careful and _worth_iterating(form, count):
        return _matrix_free(form, count)
    solve = factored(form, careful)
    return Inverse(solve, lambda _, x: solve(x))
