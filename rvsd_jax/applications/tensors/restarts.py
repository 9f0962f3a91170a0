"""The search for a fit with missing entries or nonnegative factors.

Both add local minima, which nothing in the residual tells from noise. So a poor fit starts again
from pseudo-random factors until the best one so far is reached again.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from rvsd_jax.applications.starts import Start
from rvsd_jax.applications.tensors.alternating import alternate
from rvsd_jax.applications.tensors.model import CPModel, Factors, column_norms
from rvsd_jax.applications.tensors.noise import concentration
from rvsd_jax.applications.tensors.polish import (
    LARGEST_WEIGHTS,
    MAX_STEPS,
    POOR_LOSS,
    PRECISION,
    Polished,
    leaves_a_term,
    left_over,
)
from rvsd_jax.linalg.arrays import inner, probe, select
from rvsd_jax.linalg.batching import anywhere
from rvsd_jax.linalg.minimize import as_minimizer, levenberg_marquardt
from rvsd_jax.linalg.shapes import Flag, Integer, Scalar

_FRESH_STARTS = 30
_MAX_SWEEPS = 300
_SAME_LOSS = 1e-3
"""Fits whose losses agree to this share count as one minimum."""
_TRIAL_TOL = 1e-6
"""A start is left once a sweep gains this share of the loss. Only the best one goes on."""
_LAST_TOL = 1e-13
_HIDDEN = 1 / 4
"""A term hides in the gaps if the known entries hold less than this of their fair share of it."""
_SCARCE = 5
"""With fewer known entries than this for each parameter, local minima are the rule."""
_RIDGED_SWEEPS = 40
_REPEATS_IN_DOUBT = 3


class _Search(NamedTuple):
    best: Factors
    loss: Scalar
    start: Integer
    repeats: Integer
    """How many later starts have reached this loss."""
    searching: Flag
    finished: Flag
    attempts: Integer


def _has_unseen_term(model: CPModel, point: Factors) -> Flag:
    """Whether a term hides in the gaps, or has vanished."""
    if model.mask is None:
        return ~jnp.all(column_norms(point[0]) > 0)
    return ~jnp.all(concentration(model.mask.astype(point[0].real.dtype), point) > _HIDDEN)


def _fresh_start(model: CPModel, like: Factors, number: Integer) -> Factors:
    draws = [probe((_FRESH_STARTS, *x.shape), x.dtype, 20 + n) for n, x in enumerate(like)]
    # Positive columns are nearly parallel, unless a few entries of each stand out.
    fresh = [x[number % _FRESH_STARTS] ** (4 if model.nonnegative else 1) for x in draws]
    return model.start_from([x / column_norms(x) for x in fresh])


def restarted_fit(model: CPModel, start: Factors) -> Polished:
    """The best fit from this start and from others, with the derivatives of a minimiser."""
    fixed, start = lax.stop_gradient((model, start))
    start = [jnp.abs(x) for x in start] if model.nonnegative else start
    scarce = model.mask is not None and jnp.sum(model.mask) < _SCARCE * model.parameters(start)

    def descend(point: Factors, first: Flag, last: Flag) -> tuple[Factors, Scalar]:
        ridged = jnp.where(scarce & ~first & ~last, _RIDGED_SWEEPS, 0)
        swept = alternate(fixed, point, jnp.where(last, _LAST_TOL, _TRIAL_TOL), _MAX_SWEEPS, ridged)
        point = fixed.normalize(swept.point)
        # Sweeps crawl where columns are nearly parallel, and Gauss–Newton steps do not.
        promising = first & ~swept.settled & (swept.loss <= POOR_LOSS)
        steps = jnp.where(last | promising, MAX_STEPS, 0)
        found = levenberg_marquardt(fixed, point, steps, PRECISION)
        return found.point, jnp.minimum(found.loss, swept.loss)

    def attempt(state: _Search) -> _Search:
        first, last = state.attempts == 0, ~state.searching
        point = select(first | last, state.best, _fresh_start(fixed, start, state.attempts))
        point, loss = descend(point, first, last)
        size = inner(point[0], point[0])
        same = ~(first | last) & (jnp.abs(loss - state.loss) <= _SAME_LOSS * state.loss)
        # Of two equal fits, the far larger one has grown where entries are missing.
        smaller = 2 * size < inner(state.best[0], state.best[0])
        better = ~last & (size < LARGEST_WEIGHTS) & jnp.where(same, smaller, loss < state.loss)
        best, loss = select(first | last | better, (point, loss), (state.best, state.loss))
        origin = jnp.where(better & ~first, int(Start.RANDOM), state.start)
        repeats = jnp.where(better & ~same, 0, state.repeats + same)
        unseen = _has_unseen_term(fixed, best)
        # Ridge fits of scarce data can all lead to one minimum that is not the best.
        wanted = jnp.where(scarce | unseen, _REPEATS_IN_DOUBT, 1)
        confirmed = (repeats >= wanted) & ~(scarce & unseen)
        searching = state.searching & ~confirmed & (state.attempts < _FRESH_STARTS)
        searching &= lax.cond(
            anywhere(searching & (loss <= POOR_LOSS)),
            lambda: (loss > POOR_LOSS) | leaves_a_term(fixed, loss, left_over(fixed, best)),
            lambda: jnp.asarray(True),
        )
        return _Search(best, loss, origin, repeats, searching, last, state.attempts + 1)

    zero, yes = jnp.int32(0), jnp.asarray(True)
    loss, origin = jnp.full((), jnp.inf, start[0].real.dtype), jnp.int32(Start.DECOMPOSITION)
    end = lax.while_loop(
        lambda state: ~state.finished, attempt, _Search(start, loss, origin, zero, yes, ~yes, zero)
    )
    unseen, exhausted = _has_unseen_term(fixed, end.best), end.attempts > _FRESH_STARTS + 1
    trapped = exhausted & jnp.where(end.repeats == 0, scarce | unseen, scarce & unseen)
    return Polished(as_minimizer(model, end.best), end.start, trapped)
