"""From algebraic factors to a least-squares fit, with the derivatives of a minimiser."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.applications.starts import Start
from rvsd_jax.applications.tensors.model import CPModel, Factors, column_norms, contractions
from rvsd_jax.applications.tensors.noise import concentration, strongest_noise
from rvsd_jax.applications.tensors.ridge import ridge_fit
from rvsd_jax.linalg.arrays import epsilon, inner, probe, select
from rvsd_jax.linalg.batching import anywhere
from rvsd_jax.linalg.minimize import as_minimizer, levenberg_marquardt

_MAX_STEPS = 200
_PRECISION = 1e-7
LARGEST_WEIGHTS = 1e4
"""Squared weights beyond this, for a tensor of norm 1, are terms that grow and cancel."""
_MOST_EXCHANGES = 10
_FRESH_STARTS = 20
_HIDDEN = 1 / 4
"""A term hides in the gaps if the known entries hold less than this of their fair share of it."""
_SAME_LOSS = 1e-3
"""Fits whose losses agree to this share count as one minimum."""
_SCARCE = 4
"""With fewer known entries than this for each parameter, local minima are the rule."""
_REPEATS_IF_SCARCE = 3


class _Search(NamedTuple):
    best: Factors
    loss: Array
    left_over: Factors
    """The strongest term that the best fit leaves."""
    unsettled: Array
    attempts: Array
    start: Array
    repeats: Array
    """How many fresh starts have reached the best fit again."""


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


def polished(model: CPModel, start: Factors) -> Factors:
    """The nearest least-squares fit."""
    return as_minimizer(model, levenberg_marquardt(model, start, _MAX_STEPS, _PRECISION).point)


def best_fit(model: CPModel, start: Factors, doubtful: Array) -> tuple[Factors, Array, Array]:
    """Descend; then, if the start was doubtful and the fit is poor, try exchanging each term.

    Data that are far from a sum of this many terms have several minima. Missing entries add more,
    which nothing in the residual tells from noise. So there a poor fit also starts again from
    ridge fits of pseudo-random factors, until they reach the best fit so far.

    Returns the best fit; whether it is trapped: not reached again, with scarce data or a term in
    the gaps; and the ``Start`` that gave it.
    """
    fixed, start = lax.stop_gradient((model, start))
    exchanges = min(start[0].shape[1], _MOST_EXCHANGES)
    last = exchanges + (0 if model.mask is None else _FRESH_STARTS)
    scarce = model.mask is not None and jnp.sum(model.mask) < _SCARCE * model.parameters(start)

    def next_start(best: Factors, left_over: Factors, number: Array) -> Factors:
        chosen = [x.at[:, number - 1].set(y[:, 0]) for x, y in zip(best, left_over, strict=True)]
        if model.mask is not None:
            draws = [probe((_FRESH_STARTS, *x.shape), x.dtype, 20 + n) for n, x in enumerate(best)]
            fresh = [x[number % _FRESH_STARTS] / x[0].size ** 0.5 for x in draws]
            fresh = lax.cond(anywhere(number > exchanges), partial(ridge_fit, fixed), list, fresh)
            chosen = select(number > exchanges, fixed.start_from(fresh), chosen)
        return select(number == 0, best, chosen)

    def attempt(state: _Search) -> _Search:
        best, loss, left_over, _, number, origin, repeats = state
        point = next_start(best, left_over, number)
        found = levenberg_marquardt(fixed, point, _MAX_STEPS, _PRECISION)
        bounded = inner(found.point[0], found.point[0]) < LARGEST_WEIGHTS
        better = (number == 0) | (bounded & (found.loss < loss * (1 - 1e-6)))
        again = (number > exchanges) & (jnp.abs(found.loss - loss) < _SAME_LOSS * loss)
        repeats = jnp.where(again, repeats + 1, jnp.where(better, 0, repeats))
        best, loss = select(better, (found.point, found.loss), (best, loss))
        left_over = lax.cond(
            anywhere(doubtful & better), lambda: _left_over(fixed, best), lambda: left_over
        )
        confirmed = repeats >= jnp.where(scarce, _REPEATS_IF_SCARCE, 1)
        unsettled = doubtful & _is_poor(fixed, loss, left_over) & ~confirmed
        kind = jnp.where(number > exchanges, int(Start.RANDOM), int(Start.REARRANGED))
        origin = jnp.where(better & (number > 0), kind, origin)
        return _Search(best, loss, left_over, unsettled, number + 1, origin, repeats)

    nothing, zero = [jnp.zeros_like(x[:, :1]) for x in start], jnp.zeros((), start[0].real.dtype)
    none = jnp.int32(0)
    search = lax.while_loop(
        lambda state: state.unsettled & (state.attempts <= last),
        attempt,
        _Search(
            start, zero, nothing, jnp.asarray(True), none, jnp.int32(Start.DECOMPOSITION), none
        ),
    )
    hides = jnp.asarray(False)
    if model.mask is not None:
        hides = jnp.min(concentration(model.mask.astype(zero.dtype), search.best)) < _HIDDEN
    trapped = search.unsettled & (search.repeats == 0) & (hides | scarce)
    return as_minimizer(model, search.best), trapped, search.start
