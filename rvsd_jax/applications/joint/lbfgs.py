"""L-BFGS in relative coordinates, preconditioned by the Hessian of each pair of columns.

Measured matrices are far from diagonal, so that Hessian alone converges slowly. The memory supplies
what it lacks, as in Picard (Ablin, Cardoso and Gramfort 2018).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Inexact

from rvsd_jax.applications.joint.criteria import Criterion, Expansion, retract, solve_pairs
from rvsd_jax.linalg.arrays import (
    epsilon,
    inner,
    matmul,
    rounding_level,
    select,
    tolerance,
)
from rvsd_jax.linalg.implicit import as_root, solve_to_rounding
from rvsd_jax.linalg.shapes import Flag, Integer, Matrix, Scalar

_MEMORY = 8
_LONGEST_STEP = 0.5
_BACKTRACK = 0.4
_DERIVATIVE_STEPS = 2000


class _Memory(NamedTuple):
    """The last steps s and changes y of the gradient, in compact form (Byrd, Nocedal, Schnabel)."""

    steps: Inexact[Array, "k n*n"]
    changes: Inexact[Array, "k n*n"]
    products: Float[Array, " k"]
    """⟨s_i, y_i⟩."""
    inverse: Float[Array, "k k"]
    """The inverse of R, which holds ⟨s_i, y_j⟩ where i is no later than j, and else 0."""
    stored: Integer

    def with_pair(self, step: Matrix, change: Matrix, wanted: Flag) -> _Memory:
        """Replace the oldest pair, if the new one is wanted and has positive curvature."""
        product, slot = inner(step, change), self.stored % _MEMORY
        wanted &= product > 0
        step, change = (jnp.where(wanted, x.ravel(), 0) for x in (step, change))
        here = jnp.arange(_MEMORY) == slot
        kept = jnp.where(here[:, None] | here, 0, self.inverse)
        column = here - matmul(kept, matmul(self.steps.conj(), change).real)
        return _Memory(
            self.steps.at[slot].set(step),
            self.changes.at[slot].set(change),
            jnp.where(here, jnp.where(wanted, product, 0), self.products),
            jnp.where(here & wanted, column[:, None] / product, kept),
            self.stored + wanted,
        )

    def solve(self, precondition: Callable[[Matrix], Matrix], gradient: Matrix) -> Matrix:
        """Apply the inverse of the Hessian that the pairs imply."""
        first = matmul(self.inverse, matmul(self.steps.conj(), gradient.ravel()).real)
        x = precondition(gradient - matmul(first, self.changes).reshape(gradient.shape))
        second = self.products * first - matmul(self.changes.conj(), x.ravel()).real
        return x + matmul(matmul(second, self.inverse), self.steps).reshape(gradient.shape)


class Minimum(NamedTuple):
    basis: Matrix
    at: Expansion
    converged: Flag
    steps: Integer


def preconditioner(criterion: Criterion, at: Expansion) -> Callable[[Matrix], Matrix]:
    """The inverse of the pairs' Hessian, damped so that no entry of a Newton step exceeds 1."""
    slopes = jnp.abs(at.gradient)
    own = at.own + slopes + slopes.T + rounding_level(at.own) * (at.own + jnp.mean(at.own))
    return lambda b: criterion.free(solve_pairs(own, at.mutual, criterion.free(b)))


def minimize(
    criterion: Criterion, start: Matrix, max_steps: int | Integer, tol: float | Scalar
) -> Minimum:
    """Descend from ``start`` until a step is within ``tol`` times the misfit, or is rounding."""

    def iterate(state: tuple[Minimum, Matrix, _Memory]) -> tuple[Minimum, Matrix, _Memory]:
        best, step, memory = state
        basis = retract(best.basis, step, criterion.kind)
        at = criterion.expand(basis)
        accept = at.loss <= best.at.loss + rounding_level(step) * (len(step) + jnp.abs(at.loss))
        memory = memory.with_pair(step, at.gradient - best.at.gradient, accept)
        basis, at = select(accept, (basis, at), (best.basis, best.at))
        direction = -memory.solve(preconditioner(criterion, at), at.gradient)
        length = jnp.max(jnp.abs(direction))
        converged = length <= jnp.maximum(tolerance(step), tol * at.misfit)
        converged |= jnp.max(jnp.abs(at.gradient)) <= 4 * epsilon(step) * jnp.max(at.own)
        step = jnp.where(
            accept, direction / jnp.maximum(1, length / _LONGEST_STEP), _BACKTRACK * step
        )
        return Minimum(basis, at, converged & accept, best.steps + 1), step, memory

    def unfinished(state: tuple[Minimum, Matrix, _Memory]) -> Flag:
        best, step, _ = state
        moving = (jnp.max(jnp.abs(step)) > epsilon(step)) | (best.steps == 0)
        return ~best.converged & (best.steps < max_steps) & moving

    zero, real = jnp.zeros_like(start), start.real.dtype
    table, pairs = jnp.zeros(start.shape, real), jnp.zeros((_MEMORY, start.size), start.dtype)
    infinite = jnp.asarray(jnp.inf, real)
    nowhere = Expansion(infinite, zero, table, table, infinite)
    memory = _Memory(
        pairs, pairs, jnp.zeros(_MEMORY, real), jnp.zeros((_MEMORY, _MEMORY), real), jnp.int32(0)
    )
    first = Minimum(start, nowhere, jnp.asarray(False), jnp.int32(0))
    end, step, _ = lax.while_loop(unfinished, iterate, (first, zero, memory))
    # On exact data the last step, too small to need a check, still gains digits.
    short = end.converged & (jnp.max(jnp.abs(step)) < epsilon(step) ** 0.5)
    return end._replace(basis=end.basis + matmul(end.basis, jnp.where(short, step, 0)))


def relative_gradient(criterion: Criterion, step: Matrix) -> Matrix:
    """The gradient at one step from the identity. At a minimum its Jacobian is the Hessian."""
    identity = jnp.eye(len(step), dtype=step.dtype)
    return criterion.expand(retract(identity, criterion.free(step), criterion.kind)).gradient


def follow_minimum(criterion: Criterion, like: Matrix) -> Matrix:
    """The identity, which minimises ``criterion``, with the minimiser's derivatives in the data."""
    identity = jnp.eye(len(like), dtype=like.dtype)

    def solve(hessian: Callable[[Matrix], Matrix], b: Matrix) -> Matrix:
        fixed = jax.lax.stop_gradient(criterion)
        precondition = preconditioner(fixed, fixed.expand(identity))
        return solve_to_rounding(hessian, b, precondition, _DERIVATIVE_STEPS)

    step = as_root(lambda e: relative_gradient(criterion, e), jnp.zeros_like(identity), solve)
    return retract(identity, criterion.free(step), criterion.kind)
