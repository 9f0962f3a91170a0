"""From algebraic factors to a least-squares fit, with the derivatives of a minimiser."""

import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.applications.tensors.model import CPModel, Factors, column_norms, contractions
from rvsd_jax.linalg.arrays import inner, probe, select
from rvsd_jax.linalg.minimize import as_minimizer, descend

_MAX_STEPS = 200
_PRECISION = 1e-7
LARGEST_WEIGHTS = 1e4
"""Squared weights beyond this, for a tensor of norm 1, are terms that grow and cancel."""


def _exchange(model: CPModel, point: Factors, term: Array) -> Factors:
    """Replace one term with the best rank-one fit to what all the terms leave."""
    misfit = model.misfit(point)

    def power_step(_: Array, vectors: Factors) -> Factors:
        for mode in range(len(vectors)):
            image = contractions(misfit, vectors)[mode]
            vectors[mode] = image / column_norms(image)
        return vectors

    new = lax.fori_loop(0, 8, power_step, [probe((len(x), 1), x.dtype, 11) for x in point])
    new[0] = -contractions(misfit, new)[0]
    return [x.at[:, term].set(y[:, 0]) for x, y in zip(point, new, strict=True)]


def polished(model: CPModel, start: Factors, doubtful: Array | None = None) -> Factors:
    """Descend; then, if the start was doubtful and the fit is poor, try exchanging each term.

    Data that are far from a sum of this many terms have several minima.
    """
    if doubtful is None:
        return as_minimizer(model, descend(model, start, _MAX_STEPS, _PRECISION).point)
    fixed, start = lax.stop_gradient((model, start))
    rank = start[0].shape[1]

    def attempt(state: tuple[Factors, Array, Array]) -> tuple[Factors, Array, Array]:
        best, loss, number = state
        trial = lax.cond(number == 0, lambda: best, lambda: _exchange(fixed, best, number - 1))
        found = descend(fixed, trial, _MAX_STEPS, _PRECISION)
        bounded = inner(found.point[0], found.point[0]) < LARGEST_WEIGHTS
        better = (number == 0) | (bounded & (found.loss < loss * (1 - 1e-6)))
        return *select(better, (found.point, found.loss), (best, loss)), number + 1

    def unfinished(state: tuple[Factors, Array, Array]) -> Array:
        _, loss, number = state
        return (number == 0) | (doubtful & (loss > 0.01**2 / 2) & (number <= min(rank, 10)))

    state = start, jnp.zeros((), start[0].real.dtype), jnp.int32(0)
    return as_minimizer(model, lax.while_loop(unfinished, attempt, state)[0])
