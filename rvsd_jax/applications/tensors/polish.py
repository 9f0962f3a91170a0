"""From algebraic factors to a least-squares fit, with the derivatives of a minimiser."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.applications.starts import Start
from rvsd_jax.applications.tensors.model import CPModel, Factors, column_norms, contractions
from rvsd_jax.applications.tensors.noise import strongest_noise
from rvsd_jax.linalg.arrays import epsilon, inner, probe, select
from rvsd_jax.linalg.batching import anywhere
from rvsd_jax.linalg.minimize import as_minimizer, levenberg_marquardt

MAX_STEPS = 200
PRECISION = 1e-7
LARGEST_WEIGHTS = 1e4
"""Squared weights beyond this, for a tensor of norm 1, are terms that grow and cancel."""
POOR_LOSS = 0.01**2 / 2
"""A fit worse than 1% may be a local minimum, whatever it leaves."""
_MOST_EXCHANGES = 10


class Polished(NamedTuple):
    point: Factors
    start: Array
    """The ``Start`` that led to it."""
    trapped: Array
    """Whether it is likely a local minimum that missing entries have made."""


class _Search(NamedTuple):
    best: Factors
    loss: Array
    rest: Factors
    """The strongest term that the best fit leaves."""
    unsettled: Array
    attempts: Array
    start: Array


def left_over(model: CPModel, point: Factors) -> Factors:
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


def leaves_a_term(model: CPModel, loss: Array, rest: Factors) -> Array:
    """Whether the strongest term left over is neither noise nor rounding."""
    by_noise = 2 * loss / model.data.size * strongest_noise(model.data.shape) ** 2
    return inner(rest[0], rest[0]) > jnp.maximum(by_noise, epsilon(loss))


def polished(model: CPModel, start: Factors) -> Factors:
    """The nearest least-squares fit."""
    return as_minimizer(model, levenberg_marquardt(model, start, MAX_STEPS, PRECISION).point)


def best_fit(model: CPModel, start: Factors, doubtful: Array) -> Polished:
    """Descend; then, if the start was doubtful and the fit is poor, try exchanging each term.

    Data that are far from a sum of this many terms have several minima.
    """
    fixed, start = lax.stop_gradient((model, start))
    exchanges = min(start[0].shape[1], _MOST_EXCHANGES)

    def attempt(state: _Search) -> _Search:
        best, loss, rest, _, number, origin = state
        exchanged = [x.at[:, number - 1].set(y[:, 0]) for x, y in zip(best, rest, strict=True)]
        point = select(number == 0, best, exchanged)
        found = levenberg_marquardt(fixed, point, MAX_STEPS, PRECISION)
        bounded = inner(found.point[0], found.point[0]) < LARGEST_WEIGHTS
        better = (number == 0) | (bounded & (found.loss < loss * (1 - 1e-6)))
        best, loss = select(better, (found.point, found.loss), (best, loss))
        rest = lax.cond(anywhere(doubtful & better), lambda: left_over(fixed, best), lambda: rest)
        unsettled = doubtful & ((loss > POOR_LOSS) | leaves_a_term(fixed, loss, rest))
        origin = jnp.where(better & (number > 0), int(Start.REARRANGED), origin)
        return _Search(best, loss, rest, unsettled, number + 1, origin)

    nothing, zero = [jnp.zeros_like(x[:, :1]) for x in start], jnp.zeros((), start[0].real.dtype)
    first = jnp.int32(Start.DECOMPOSITION)
    search = lax.while_loop(
        lambda state: state.unsettled & (state.attempts <= exchanges),
        attempt,
        _Search(start, zero, nothing, jnp.asarray(True), jnp.int32(0), first),
    )
    return Polished(as_minimizer(model, search.best), search.start, jnp.asarray(False))
