"""The lowest eigenspace of AᴴA by either solver, with the derivative of its span."""

from functools import partial
from typing import NamedTuple

from jax import lax

from rvsd_jax.linalg.arrays import cross, matmul
from rvsd_jax.linalg.batching import chunked
from rvsd_jax.linalg.implicit import solve_to_rounding
from rvsd_jax.linalg.invariant import invariant_subspace
from rvsd_jax.linalg.shapes import Matrix
from rvsd_jax.solvers import inverse_iteration, lobpcg
from rvsd_jax.solvers.normal_form import Lowest, NormalForm, apply_columns
from rvsd_jax.solvers.preconditioners import factored


class Search(NamedTuple):
    """Inverse iteration if ``dense``, with its ``escalate``; or else LOBPCG, with its ``tol``."""

    dense: bool
    escalate: bool = True
    tol: float = 0.0


def lowest_eigenspace(form: NormalForm, count: int, search: Search) -> Lowest:
    """The ``count`` lowest eigenvectors."""
    fixed = lax.stop_gradient(form)
    identity = fixed.identity()
    if len(identity) == 1:
        one = lax.full((), 1, identity.real.dtype)
        found = Lowest(lax.full((1, 1), 1, identity.dtype), 0 * one, one, one > 0)
    elif search.dense:
        found = inverse_iteration.lowest(fixed, count, search.escalate)
    else:
        found = lobpcg.lowest(fixed, count, search.tol)
    solve = partial(
        _dense_sylvester if search.dense else _iterative_sylvester, fixed, found.vectors
    )
    vectors = invariant_subspace(lambda x: apply_columns(form, x)[0], found.vectors, solve)
    return found._replace(vectors=vectors)


def _sylvester(dense: bool, form: NormalForm, basis: Matrix, b: Matrix) -> Matrix:
    """Solve H x − x (basisᴴ H basis) = b across the gap, and x = b along the basis."""
    precondition = factored(form) if dense else lobpcg.preconditioner(form)
    ritz = cross(basis, apply_columns(form, basis)[0])

    def across(x: Matrix) -> Matrix:
        return x - matmul(basis, cross(basis, x))

    x = solve_to_rounding(
        lambda x: across(apply_columns(form, x)[0] - matmul(x, ritz)),
        across(across(b)),
        lambda r: across(precondition(across(r))),
        lobpcg.MAX_STEPS,
    )
    return x + b - across(b)


_dense_sylvester = chunked(partial(_sylvester, True), inverse_iteration.chunk_size)
_iterative_sylvester = partial(_sylvester, False)
