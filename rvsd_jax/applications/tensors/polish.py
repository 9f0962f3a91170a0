"""From algebraic factors to a least-squares fit, with the derivatives of a minimiser."""

import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.applications.tensors.identifiability import strongest_noise
from rvsd_jax.applications.tensors.model import CPModel, Factors, column_norms, contractions
from rvsd_jax.linalg.arrays import epsilon, inner, probe, select
from rvsd_jax.linalg.batching import anywhere
from rvsd_jax.linalg.minimize import as_minimizer, levenberg_marquardt

_MAX_STEPS = 200
_PRECISION = 1e-7
LARGEST_WEIGHTS = 1e4
"""Squared weights beyond this, for a tensor of norm 1, are terms that grow and cancel."""
_Search = tuple[Factors, Array, Factors, Array]
"""The best point, its loss, the term that it leaves over, and the number of attempts."""


def _left_over(model: CPModel, point: Factors) -> Factors:
    """The best rank-one fit to what all the terms leave, with its weight in the first factor."""
    misfit = model.misfit(point)

    def power_step(_: Array, vectors: Factors) -> Factors:
        for mode in range(len(vectors)):
            image = contractions(misfit, vectors)[mode]
            vectors[mode] = image / column_norms(image)
        return vectors

    new = lax.fori_loop(0, 8, power_step, [probe((len(x), 1), x.dtype, 11) for x in point])
    new[0] = -contractions(misfit, new)[0]
    return new


def _is_poor(model: CPModel, loss: Array, left_over: Factors) -> Array:
    """Whether the fit is worse than 1%, or leaves a term that is neither noise nor rounding."""
    by_noise = 2 * loss / model.data.size * strongest_noise(model.data.shape) ** 2
    weight = inner(left_over[0], left_over[0])
    return (loss > 0.01**2 / 2) | (weight > jnp.maximum(by_noise, epsilon(loss)))


def polished(model: CPModel, start: Factors, doubtful: Array | None = None) -> Factors:
    """Descend; then, if the start was doubtful and the fit is poor, try exchanging each term.

    Data that are far from a sum of this many terms have several minima.
    """
    if doubtful is None:
        return as_minimizer(model, levenberg_marquardt(model, start, _MAX_STEPS, _PRECISION).point)
    fixed, start = lax.stop_gradient((model, start))
    rank = start[0].shape[1]

    def attempt(state: _Search) -> _Search:
        best, loss, left_over, number = state
        exchanged = [x.at[:, number - 1].set(y[:, 0]) for x, y in zip(best, left_over, strict=True)]
        found = levenberg_marquardt(
            fixed, select(number == 0, best, exchanged), _MAX_STEPS, _PRECISION
        )
        bounded = inner(found.point[0], found.point[0]) < LARGEST_WEIGHTS
        better = (number == 0) | (bounded & (found.loss < loss * (1 - 1e-6)))
        best, loss = select(better, (found.point, found.loss), (best, loss))
        left_over = lax.cond(
            anywhere(doubtful & better), lambda: _left_over(fixed, best), lambda: left_over
        )
        return best, loss, left_over, number + 1

    def unfinished(state: _Search) -> Array:
        _, loss, left_over, number = state
        again = doubtful & _is_poor(fixed, loss, left_over) & (number <= min(rank, 10))
        return (number == 0) | again

    nothing = [jnp.zeros_like(x[:, :1]) for x in start]
    state = start, jnp.zeros((), start[0].real.dtype), nothing, jnp.int32(0)
    return as_minimizer(model, lax.while_loop(unfinished, attempt, state)[0])
