"""The null space by matrix-free LOBPCG (Knyazev's locally optimal block conjugate gradients)."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import abs2, cross, matmul, tolerance
from rvsd_jax.linalg.shapes import Flag, Integer, Matrix, Scalar, Vector
from rvsd_jax.solvers.normal_form import Lowest, NormalForm, apply_columns, starting_block

MAX_STEPS = 3000
_PATIENCE = 30


def preconditioner(form: NormalForm) -> Callable[[Matrix], Matrix]:
    """The inverse of AᴴA on columns, with the Schur complement taken as the identity."""
    return lambda x: form.precondition(lambda rows: rows, x.T).T


class _State(NamedTuple):
    x: Matrix
    previous: Matrix
    residual: Matrix
    ritz_values: Vector
    error: Scalar
    best: Scalar
    idle: Integer
    """The steps since the error last fell clearly below the ``best``."""
    steps: Integer


def lowest(form: NormalForm, count: int, tol: float) -> Lowest:
    """The ``count`` lowest eigenvectors, to within ``tol`` times their largest singular value."""
    # Beside the identity: the other null vectors, and one that probes the gap.
    start = starting_block(form, 3 * count + 1)
    identity, width = start[:, :1], count
    precondition, target = preconditioner(form), tolerance(start)

    def step(state: _State) -> _State:
        trial = [identity, state.x, precondition(state.residual), state.previous]
        basis = lapack.qr(jnp.concatenate(trial, axis=1))[0][:, 1:]
        image, _ = apply_columns(form, basis)
        values, rotation = lapack.eigh(cross(basis, image))
        rotation = rotation[:, :width]
        x = matmul(basis, rotation)
        residual = matmul(image, rotation) - x * values[None, :width]
        norms = jnp.sqrt(jnp.sum(abs2(residual), axis=0))
        # An error bound for the null vectors; the probe needs only a digit.
        error = jnp.maximum(
            jnp.max(norms[:-1], initial=0),
            jnp.where(norms[-1] < values[width - 1] / 4, 0, norms[-1]),
        )
        previous = matmul(basis[:, width:], rotation[width:])
        idle = jnp.where(error < 0.9 * state.best, 0, state.idle + 1)
        best = jnp.where(idle == 0, error, state.best)
        return _State(x, previous, residual, values[:width], error, best, idle, state.steps + 1)

    def accurate(state: _State) -> Flag:
        last = jnp.max(state.ritz_values[:-1], initial=0)
        goal = jnp.maximum(target, tol * jnp.sqrt(last))
        return state.error <= goal * (state.ritz_values[-1] - last)

    def unfinished(state: _State) -> Flag:
        stalled = (state.idle > _PATIENCE / 10) & (state.error < target)
        hopeless = state.idle > _PATIENCE + state.steps // 2
        return ~(accurate(state) | stalled | hopeless | jnp.isnan(state.error)) & (
            state.steps < MAX_STEPS
        )

    one, zero = jnp.ones((), start.real.dtype), jnp.int32(0)
    x, previous, residual = jnp.split(start[:, 1:], 3, axis=1)
    state = _State(
        x, previous, residual, jnp.zeros(width, one.dtype), one, one * jnp.inf, zero, zero
    )
    state = lax.while_loop(unfinished, step, state)
    _, energies = apply_columns(form, state.x)
    vectors = jnp.concatenate([identity / jnp.linalg.norm(identity), state.x[:, :-1]], axis=1)
    converged = accurate(state) | (state.error < 30 * target)
    return Lowest(vectors, jnp.max(energies[:-1], initial=0), energies[-1], converged)
