"""Choosing where EM starts: short runs from each candidate, then splits and merges."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rvsd_jax.applications.mixtures import em, split_merge
from rvsd_jax.applications.mixtures.frames import Frame
from rvsd_jax.applications.mixtures.moments import Components
from rvsd_jax.applications.mixtures.resolution import Resolution
from rvsd_jax.applications.mixtures.sums import Samples
from rvsd_jax.applications.starts import Start
from rvsd_jax.linalg.arrays import matmul, select

MOST_COMPONENTS = 200
"""Also the size of the pool from which the start without a model takes its means."""
_TRIAL_ROWS = 10_000
_TRIAL_TOLERANCE = 1e-3
_TRIAL_STEPS = 25
_LLOYD_STEPS = 5


class _Search(NamedTuple):
    best: em.Fit
    promising: Array
    attempts: Array
    winner: Array
    """The attempt that gave the best fit."""
    best_given: Array
    """The same among the starts that were given."""


def _spread_out(rows: int, size: int) -> np.ndarray:
    """About ``size`` rows, one from each stretch. A fixed stride could miss periodic clusters."""
    step = max(1, rows // size)
    stretches = np.arange(rows // step)
    return stretches * step + np.random.default_rng(0).integers(step, size=len(stretches))


def pool(x: Array) -> Array:
    """A few hundred of the rows, from all over."""
    return x[_spread_out(len(x), MOST_COMPONENTS)]


def _far_apart(x: Array, weights: Array, count: int) -> Components:
    """A start that assumes no model: greedy k-means++ from a fixed pool, and a few Lloyd steps."""
    some, n = pool(x), x.shape[1]
    distances = (
        jnp.sum(x**2, axis=1)[None] - 2 * matmul(some, x.T) + jnp.sum(some**2, axis=1)[:, None]
    ) * (weights / jnp.sum(weights))[None]

    def choose(nearest: Array, _: None) -> tuple[Array, Array]:
        best = jnp.argmin(jnp.sum(jnp.minimum(nearest[None], distances), axis=1))
        return jnp.minimum(nearest, distances[best]), best

    nearest, chosen = lax.scan(choose, jnp.full(len(x), jnp.inf, x.dtype), length=count)

    def lloyd_step(_: Array, means: Array) -> Array:
        labels = jnp.argmin(jnp.sum(means**2, axis=1)[:, None] - 2 * matmul(means, x.T), axis=0)
        members = jnp.where(labels[None] == jnp.arange(count)[:, None], weights[None], 0)
        totals = jnp.sum(members, axis=1, keepdims=True)
        return jnp.where(totals > 0, matmul(members, x) / totals, means)

    means = lax.fori_loop(0, _LLOYD_STEPS, lloyd_step, some[chosen])
    shape = jnp.eye(n, dtype=x.dtype) * jnp.sum(nearest) / n
    return Components(jnp.full(count, 1 / count, x.dtype), means, jnp.stack([shape] * count))


def best_start(
    x: Array,
    weights: Array,
    starts: list[Components],
    count: int,
    spherical: bool,
    ties: Resolution,
) -> tuple[Components, Array, Array]:
    """The most likely components after short runs of EM on some of the rows.

    Also returns the ``Start`` that led to them, and the index of the best of ``starts``.
    """
    rows, n = _spread_out(len(x), _TRIAL_ROWS), x.shape[1]
    x, weights = x[rows], weights[rows]
    # In units of its deviation alone, the few entries of a sparse column would outweigh the rest.
    units = jnp.sqrt(1 + jnp.max(ties.variances, axis=0) * (not spherical))
    plain = Frame(0 * units, units).original_components(_far_apart(x / units[None], weights, count))
    samples = Samples.of(ties.dither(x), weights)
    stacked = jax.vmap(em.repaired)(jax.tree.map(lambda *xs: jnp.stack(xs), *starts, plain))
    # Noise alone repays a component with about one unit of log-likelihood for each parameter.
    parameters = n + 2 if spherical else (n + 1) * (n + 2) // 2
    chance = jnp.maximum(parameters * samples.least_weight, _TRIAL_TOLERANCE)

    def given(number: Array) -> Components:
        return jax.tree.map(lambda x: x[number], stacked)

    def attempt(state: _Search) -> _Search:
        best, _, number, winner, best_given = state
        fresh = number <= len(starts)
        start = lax.cond(
            fresh,
            lambda: given(number),
            lambda: split_merge.proposal(samples, best.components, spherical),
        )
        found = em.iterate(samples, start, spherical, _TRIAL_TOLERANCE, _TRIAL_STEPS)
        # A component that collapses on tied values gains without bound, and says nothing.
        gained = (found.score > best.score + chance) & (found.collapsed <= best.collapsed)
        # Runs that reach one maximum still differ by about their tolerance.
        better = jnp.where(fresh, found.score > best.score + _TRIAL_TOLERANCE, gained)
        winner = jnp.where(better, number, winner)
        best_given = jnp.where(winner < len(starts), winner, best_given)
        return _Search(select(better, found, best), fresh | better, number + 1, winner, best_given)

    zero = jnp.int32(0)
    none = em.Fit(given(zero), jnp.full((), -jnp.inf, x.dtype), zero)
    best, _, _, winner, best_given = lax.while_loop(
        lambda state: state.promising & (state.attempts <= len(starts) + 2 * (count - 1)),
        attempt,
        _Search(none, jnp.asarray(True), zero, zero, zero),
    )
    kinds = np.array([Start.DECOMPOSITION, Start.K_MEANS, Start.REARRANGED], np.int32)
    return best.components, jnp.asarray(kinds)[jnp.sign(winner - len(starts)) + 1], best_given
