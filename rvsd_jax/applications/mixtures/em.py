"""Expectation–maximisation, on standardised samples."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.applications.mixtures.moments import Components
from rvsd_jax.applications.mixtures.resolution import Resolution
from rvsd_jax.applications.mixtures.sums import Samples
from rvsd_jax.backend.entry import standard_promotion
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import epsilon, matmul
from rvsd_jax.linalg.factors import whitening_map
from rvsd_jax.linalg.implicit import as_fixed_point


class Fit(NamedTuple):
    """Where EM stopped."""

    components: Components
    score: Array
    """The mean log-likelihood."""
    collapsed: Array
    """The number of directions, over all components, in which the samples have no spread."""


def _ridge(like: Array) -> float:
    """The share of a second moment that covers its rounding, so that a covariance is positive."""
    return max(1e-9, 100 * epsilon(like))


def _squared_distances(x: Array, means: Array) -> Array:
    return jnp.sum((x.T[None] - means[:, :, None]) ** 2, axis=1)


def _round_variances(components: Components) -> Array:
    return jnp.trace(components.covariances, axis1=1, axis2=2) / components.means.shape[1]


def _whiteners(components: Components) -> Array:
    return jax.vmap(whitening_map)(components.covariances).mT


def log_peaks(components: Components, spherical: bool, maps: Array | None = None) -> Array:
    """log(weight · density) at each component's mean. ``maps`` are its whiteners, if known."""
    n = components.means.shape[1]
    if spherical:
        scales = -n / 2 * jnp.log(_round_variances(components))
    else:
        maps = _whiteners(components) if maps is None else maps
        scales = jnp.sum(jnp.log(jnp.diagonal(maps, axis1=1, axis2=2)), axis=1)
    return jnp.log(components.weights) + scales - n / 2 * math.log(2 * math.pi)


def log_densities(components: Components, spherical: bool = False) -> Callable[[Array], Array]:
    """A function from rows to log(weight · density), with a row for each component."""
    means, variances = components.means, _round_variances(components)
    maps = None if spherical else _whiteners(components)
    constants = log_peaks(components, spherical, maps)

    def evaluate(x: Array) -> Array:
        if maps is None:
            return constants[:, None] - _squared_distances(x, means) / (2 * variances[:, None])
        white = matmul(maps, x.T[None] - means[:, :, None])
        return constants[:, None] - jnp.sum(white**2, axis=1) / 2

    return evaluate


def step(samples: Samples, components: Components, spherical: bool) -> Fit:
    """One step of EM. The score is that of the components given.

    Moments are taken about each component's own mean. About the origin, a component far narrower
    than the data would lose its variance to cancellation.
    """
    evaluate, n = log_densities(components, spherical), samples.rows.shape[2]

    def term(x: Array, weights: Array) -> tuple[Array, ...]:
        logs = evaluate(x)
        top = jnp.max(logs, axis=0)
        relative = jnp.exp(logs - top[None])
        total = jnp.sum(relative, axis=0)
        shares = relative * (weights / total)[None]
        apart = x.T[None] - components.means[:, :, None]
        weighted = apart * shares[:, None]
        if spherical:
            second = jnp.sum(shares * _squared_distances(x, components.means), axis=1)
        else:
            second = matmul(weighted, apart.mT)
        score = matmul(weights, top + jnp.log(total))
        return jnp.sum(shares, axis=1), jnp.sum(weighted, axis=2), second, score

    weights, first, second, score = samples.total(term)
    eps, ridge, identity = epsilon(weights), _ridge(weights), jnp.eye(n, dtype=weights.dtype)[None]
    weights = weights + eps**2
    shifts = first / weights[:, None]
    means = components.means + shifts
    rounding = (2 * eps * means) ** 2 + eps**4
    if spherical:
        variances = ((1 + ridge) * second / weights - jnp.sum(shifts**2, axis=1)) / n
        covariances = identity * variances[:, None, None]
        rounding = jnp.mean(rounding, axis=1, keepdims=True)
    else:
        second = (second + second.mT) / (2 * weights[:, None, None])
        covariances = second * (1 + ridge * identity) - shifts[:, :, None] * shifts[:, None]
    # Where a component's samples agree to rounding the likelihood has no maximum. The variance
    # there is a convention: a small share of the data's, which is 1.
    constant = jnp.diagonal(covariances, axis1=1, axis2=2) <= rounding
    covariances = covariances + identity * jnp.where(constant, ridge, 0)[:, None]
    return Fit(Components(weights, means, covariances), score, jnp.sum(constant, dtype=jnp.int32))


def _dependent_columns(covariances: Array) -> Array:
    """How many Cholesky pivots are no more than the ridge."""
    pivots = jnp.diagonal(jax.vmap(lapack.cholesky)(covariances), axis1=1, axis2=2)
    least = 10 * _ridge(covariances) * jnp.diagonal(covariances, axis1=1, axis2=2)
    return jnp.sum(pivots**2 < least, dtype=jnp.int32)


def repaired(start: Components) -> Components:
    """A valid mixture near an estimate from moments, whose variances may have come out negative."""
    weights, means, covariances = lax.stop_gradient(jax.tree.map(jnp.nan_to_num, start))
    values, vectors = jax.vmap(lapack.eigh)(covariances)
    values = jnp.maximum(jnp.abs(values), 1e-3 * jnp.maximum(values[:, -1:], 1e-3))
    weights = jnp.clip(weights, 0.1 / len(weights), 1)
    return Components(
        weights / jnp.sum(weights), means, matmul(vectors * values[:, None], vectors.mT)
    )


def widened(components: Components, ties: Resolution | None) -> Components:
    return components if ties is None else ties.widened(components)


def reported(components: Components, ties: Resolution | None, share: float) -> Components:
    """The final components, with this share of the floor where it still decides labels."""
    if ties is None:
        return components
    return ties.contested(components, 2 * _ridge(components.means)).widened(components, share)


def iterate(
    samples: Samples,
    start: Components,
    spherical: bool,
    tol: float,
    max_steps: int,
    ties: Resolution | None = None,
) -> Fit:
    """Steps until the mean log-likelihood changes by less than ``tol``.

    Each step shares out the samples among the components as widened to cover any ``ties``.
    """

    def unfinished(state: tuple[Fit, Array, Array]) -> Array:
        _, change, number = state
        return (change > tol) & (number < max_steps)

    def advance(state: tuple[Fit, Array, Array]) -> tuple[Fit, Array, Array]:
        previous, _, number = state
        fit = step(samples, widened(previous.components, ties), spherical)
        return fit, jnp.abs(fit.score - previous.score), number + 1

    low, zero = jnp.full((), -jnp.inf, samples.rows.dtype), jnp.int32(0)
    state = Fit(start, low, zero), -low, zero
    components, score, collapsed = lax.while_loop(unfinished, advance, state)[0]
    collapsed += _dependent_columns(components.covariances)
    return Fit(components, jnp.where(jnp.isnan(score), low, score), collapsed)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def as_maximizer(
    spherical: bool, samples: Samples, ties: Resolution | None, found: Components
) -> Components:
    """Return the components where EM stopped, with the derivatives of its fixed point."""
    return found


@as_maximizer.defjvp
@standard_promotion
def _as_maximizer_jvp(spherical: bool, primals: Any, tangents: Any) -> tuple[Any, Any]:
    ties, found = lax.stop_gradient(primals[1:])

    def fixed_point(samples: Samples) -> Components:
        return as_fixed_point(
            lambda x: step(samples, widened(x, ties), spherical).components, found
        )

    return jax.jvp(fixed_point, primals[:1], tangents[:1])
