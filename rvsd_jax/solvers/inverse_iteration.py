"""The null space of a small problem, by inverse iteration.

The inverse only preconditions: each step corrects against the unsquared residual in the working
precision. A quick single-precision inverse therefore gives full accuracy unless the gap is narrow
or the noise high, and only then is a ``careful`` Cholesky factor computed in the working precision.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from rvsd_jax.backend import cpu
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import cross, inner, matmul, tolerance
from rvsd_jax.linalg.batching import chunked, if_needed
from rvsd_jax.linalg.shapes import Flag, Integer, Matrix, Scalar
from rvsd_jax.linalg.stacks import dimensions
from rvsd_jax.solvers.normal_form import Lowest, NormalForm, apply_columns, starting_block
from rvsd_jax.solvers.preconditioners import approximate_inverse

_QUICK_STEPS = 7
_MAX_STEPS = 100


class _State(NamedTuple):
    """``block`` holds the identity, the other null vectors, and a probe of the gap."""

    block: Matrix
    last: Scalar
    """The largest Rayleigh quotient of a null vector."""
    change: Scalar
    rate: Scalar
    """The ratio of the last two changes."""
    converged: Flag
    steps: Integer


def _attempt(form: NormalForm, count: int, careful: bool) -> _State:
    start = starting_block(form, count + 1)
    inverse, target = approximate_inverse(form, count, careful), tolerance(start)

    def orthonormal(x: Matrix) -> Matrix:
        return lapack.qr(jnp.concatenate([start[:, :1], x], axis=1))[0]

    def step(state: _State) -> _State:
        null, x, probe = state.block[:, :-1], state.block[:, 1:-1], state.block[:, -1:]
        image, energies = apply_columns(form, x, careful)
        residual = image - matmul(x, cross(x, image))
        solved = inverse.solve(null, jnp.concatenate([residual, probe], axis=1))
        block = orthonormal(jnp.concatenate([x - solved[:, :-1], solved[:, -1:]], axis=1))
        moved = block[:, 1:-1] - matmul(null, cross(null, block[:, 1:-1]))
        change = jnp.sqrt(inner(moved, moved))
        rate = jnp.minimum(change / state.change, 1)
        stalled = (rate == 1) & (change < target**0.5)
        last = jnp.max(energies, initial=0)
        # Noisy data do not need the last digit and a half, which would cost another step.
        accurate = change * rate <= jnp.where(last > target**0.75, 30 * target, target)
        # The Rayleigh quotients lag a step behind, so take at least two.
        converged = (accurate | stalled | (change == 0)) & (state.steps > 0)
        return _State(block, last, change, rate, converged, state.steps + 1)

    def unfinished(state: _State) -> Flag:
        limit = _MAX_STEPS if careful else _QUICK_STEPS
        # The rate is (σ_s / σ_(s+1))²: above 0.6 no number of steps will give usable blocks.
        hopeless = jnp.isnan(state.change) | ((state.steps >= 15) & (state.rate > 0.6))
        return ~state.converged & ~hopeless & (state.steps < limit)

    one = jnp.ones((), start.real.dtype)
    block = orthonormal(inverse.sharpen(start[:, 1:]))
    return lax.while_loop(
        unfinished, step, _State(block, one, one, one, jnp.asarray(False), jnp.int32(0))
    )


def chunk_size(form: NormalForm, *_: Any) -> int:
    """How many problems of this shape to factor at once. Lanes would overflow the cache."""
    return cpu.FACTOR_CHUNK_ENTRIES // dimensions(form.coupling.left).u ** 4


@cache
def _solver(count: int, escalate: bool) -> Callable[[NormalForm], Lowest]:
    careful = if_needed(lambda form: _attempt(form, count, careful=True), alone=True)

    def solve(form: NormalForm) -> Lowest:
        state = _attempt(form, count, careful=False)
        state = careful(~state.converged, state, form) if escalate else state
        following = apply_columns(form, state.block[:, -1:], False)[1][0]
        return Lowest(state.block[:, :-1], state.last, following, state.converged)

    return chunked(solve, chunk_size)


def lowest(form: NormalForm, count: int, escalate: bool) -> Lowest:
    """The ``count`` lowest eigenvectors, in O(dim U⁶) time and O(dim U⁴) memory."""
    return _solver(count, escalate)(form)
