"""Expectation–maximisation, on standardised samples."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.applications.mixtures.moments import Components
from rvsd_jax.applications.mixtures.sums import Samples
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import einsum, epsilon, matmul


def variance_floor(like: Array) -> float:
    """What keeps a flat component's density finite, for data of mean variance 1."""
    return max(1e-9, 100 * epsilon(like))


def log_densities(components: Components) -> Callable[[Array], Array]:
    """A function from rows to log(weight · density), with a row for each component."""
    weights, means, covariances = components
    count, n = means.shape
    maps = jax.vmap(lapack.inverse_cholesky)(covariances).mT
    constants = jnp.log(weights) + jnp.sum(jnp.log(jnp.diagonal(maps, axis1=1, axis2=2)), axis=1)
    constants, shifts = constants - n / 2 * math.log(2 * math.pi), einsum("sij,sj->si", maps, means)

    def evaluate(x: Array) -> Array:
        white = matmul(maps.reshape(count * n, n), x.T).reshape(count, n, -1) - shifts[:, :, None]
        return constants[:, None] - jnp.sum(white**2, axis=1) / 2

    return evaluate


def maximize(
    samples: Samples, shares: Callable[[Array], tuple[Array, Array]], spherical: bool
) -> tuple[Components, Array]:
    """The best components for the shares of each row, and the mean of each row's score."""
    n = samples.rows.shape[2]

    def term(x: Array, weights: Array) -> tuple[Array, ...]:
        share, score = shares(x)
        share, z = share * weights[None], jnp.column_stack([x, jnp.ones_like(weights)])
        if spherical:
            return matmul(share, jnp.column_stack([z, jnp.sum(x**2, axis=1)])), matmul(
                weights, score
            )
        weighted = (share[:, None, :] * z.T[None]).reshape(-1, len(x))
        return matmul(weighted, z).reshape(len(share), n + 1, -1), matmul(weights, score)

    sums, score = samples.total(term)
    first, identity = sums if spherical else sums[:, n], jnp.eye(n, dtype=sums.dtype)[None]
    weights = first[:, n] + 10 * epsilon(sums)
    means = first[:, :n] / weights[:, None]
    if spherical:
        covariances = (
            identity * (sums[:, -1] / weights - jnp.sum(means**2, axis=1))[:, None, None] / n
        )
    else:
        covariances = sums[:, :n, :n] / weights[:, None, None] - means[:, :, None] * means[:, None]
    return Components(weights, means, covariances + variance_floor(sums) * identity), score


def repaired(start: Components) -> Components:
    """A valid mixture near an estimate from moments, whose variances may have come out negative."""
    weights, means, covariances = lax.stop_gradient(jax.tree.map(jnp.nan_to_num, start))
    values, vectors = jax.vmap(lapack.eigh)(covariances)
    values = jnp.maximum(jnp.abs(values), 1e-3 * jnp.maximum(values[:, -1:], 1e-3))
    weights = jnp.clip(weights, 0.1 / len(weights), 1)
    return Components(
        weights / jnp.sum(weights), means, matmul(vectors * values[:, None], vectors.mT)
    )


def iterate(
    samples: Samples, start: Components, spherical: bool, tol: float, max_steps: int
) -> tuple[Components, Array]:
    """Steps until the mean log-likelihood gains less than ``tol``; also its last value."""

    def step(
        state: tuple[Components, Array, Array, Array],
    ) -> tuple[Components, Array, Array, Array]:
        components, previous, _, number = state
        evaluate = log_densities(components)

        def shares(x: Array) -> tuple[Array, Array]:
            logs = evaluate(x)
            top = jnp.max(logs, axis=0)
            relative = jnp.exp(logs - top[None])
            total = jnp.sum(relative, axis=0)
            return relative / total[None], top + jnp.log(total)

        components, score = maximize(samples, shares, spherical)
        return components, score, score - previous, number + 1

    low = jnp.full((), -jnp.inf, samples.rows.dtype)
    components, score, _, _ = lax.while_loop(
        lambda state: (state[2] > tol) & (state[3] < max_steps),
        step,
        (start, low, -low, jnp.int32(0)),
    )
    return components, jnp.nan_to_num(score, nan=-jnp.inf)
