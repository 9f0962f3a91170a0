"""Implicit differentiation: derivatives come from the equation, never from the iterations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.linalg.arrays import add_scaled, inner, poisoned, tolerance
from rvsd_jax.linalg.krylov import conjugate_gradients

_MOST_TERMS = 10_000

Solver = Callable[[Callable[[Any], Any], Any], Any]


def self_adjoint_solve[Tree](apply: Callable[[Tree], Tree], b: Tree, solve: Solver) -> Tree:
    """Solve ``apply(x) = b`` for a self-adjoint map, differentiably in both.

    ``solve(apply, b)`` need only be right at the present values: it is never differentiated.
    """

    def conj(tree: Any) -> Any:
        return jax.tree.map(jnp.conj, tree)

    def solve_transposed(transposed: Callable[[Any], Any], y: Any) -> Any:
        return conj(solve(lambda x: conj(transposed(conj(x))), conj(y)))

    return lax.custom_linear_solve(apply, b, solve, solve_transposed)


def as_root[Tree](equation: Callable[[Tree], Tree], solution: Tree, solve: Solver) -> Tree:
    """Return a known root of ``equation``, with its derivatives in what the equation closes over.

    The Jacobian of the equation at the root must be self-adjoint, and ``solve`` inverts it.
    """
    return lax.custom_root(
        equation,
        lax.stop_gradient(solution),
        lambda _, x: x,
        lambda jacobian, b: self_adjoint_solve(jacobian, b, solve),
    )


def as_fixed_point[Tree](update: Callable[[Tree], Tree], point: Tree) -> Tree:
    """Return a known attracting fixed point, with its derivatives in what ``update`` closes over.

    They are the Neumann series of the update's Jacobian, or NaN if that does not converge.
    """

    def series(apply: Callable[[Tree], Tree], b: Tree) -> Tree:
        goal = tolerance(jax.tree.leaves(b)[0]) ** 1.6

        def add_term(state: tuple[Tree, Tree, Array]) -> tuple[Tree, Tree, Array]:
            total, term, count = state
            term = add_scaled(term, -1, apply(term))
            return add_scaled(total, 1, term), term, count + 1

        def converged(total: Tree, term: Tree) -> Array:
            return inner(term, term) <= goal * inner(total, total)

        total, term, _ = lax.while_loop(
            lambda x: ~converged(*x[:2]) & jnp.isfinite(inner(x[1], x[1])) & (x[2] < _MOST_TERMS),
            add_term,
            (b, b, jnp.int32(0)),
        )
        return jax.tree.map(lambda x: poisoned(x, converged(total, term)), total)

    return lax.custom_root(
        lambda x: add_scaled(x, -1, update(x)),
        lax.stop_gradient(point),
        lambda _, x: x,
        lambda jacobian, b: lax.custom_linear_solve(jacobian, b, series, series),
    )


def solve_to_rounding[Tree](
    apply: Callable[[Tree], Tree],
    b: Tree,
    precondition: Callable[[Tree], Tree],
    max_steps: int,
    enough: float = 0.0,
) -> Tree:
    """Conjugate gradients for a derivative: NaN, not a wrong value, if it does not converge.

    ``enough`` is a residual at which to stop early, because the root itself is no more accurate.
    """
    target = tolerance(jax.tree.leaves(b)[0])
    x, remaining = conjugate_gradients(
        apply, b, precondition=precondition, rtol=max(target**0.8, enough), max_steps=max_steps
    )
    poison: Array = jnp.where(remaining <= max(target**0.5, enough), 1, jnp.nan)
    return jax.tree.map(lambda leaf: leaf * poison.astype(leaf.dtype), x)
