"""How far another sample would move each component of a fitted mixture."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import gmres

from rvsd_jax.applications.mixtures import em
from rvsd_jax.applications.mixtures.moments import Components
from rvsd_jax.applications.mixtures.resolution import Resolution
from rvsd_jax.applications.mixtures.sums import Samples
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import add_scaled, einsum, probe
from rvsd_jax.linalg.no_derivative import no_derivative
from rvsd_jax.linalg.shapes import PerBlock

_DRAWS = 16


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FixedPoint:
    """Where EM stopped, on standardised samples."""

    samples: Samples
    components: Components
    ties: Resolution | None
    spherical: bool = field(metadata={"static": True})


@jax.jit
def standard_errors(fit: FixedPoint) -> PerBlock:
    """A linearised bootstrap of EM's fixed point, in each component's Fisher metric.

    Random changes in the samples' weights move one step of EM by some b, and so the fixed point by
    (I − J)⁻¹ b, for the step's Jacobian J. Where components overlap, J has eigenvalues near 1.
    """
    if fit.components.weights.ndim > 1:
        return jax.vmap(standard_errors)(fit)
    samples, found, ties = lax.stop_gradient((fit.samples, fit.components, fit.ties))
    roots = jax.vmap(lapack.cholesky)(found.covariances).mT
    whiteners = jax.vmap(lapack.inverse_cholesky)(found.covariances)

    def transformed(change: Components, scales: Array, maps: Array) -> Components:
        weights, means, covariances = change
        covariances = einsum("sia,sij,sjb->sab", maps, covariances, maps)
        return Components(weights * scales, einsum("si,sia->sa", means, maps), covariances)

    def step(change: Components, weights: Array) -> Components:
        """Changes are relative to each component's own weight and covariance."""
        moved = add_scaled(found, 1, transformed(change, found.weights, roots))
        reweighted = samples._replace(weights=weights / jnp.sum(weights))
        after = em.step(reweighted, em.widened(moved, ties), fit.spherical).components
        return transformed(after, 1 / found.weights, whiteners)

    zero = jax.tree.map(jnp.zeros_like, found)
    _, linear = jax.linearize(step, zero, samples.weights)
    deviations = jnp.sqrt(samples.weights * samples.least_weight)

    def squared_lengths(signs: Array) -> PerBlock:
        (weights, means, covariances), _ = gmres(
            lambda x: add_scaled(x, -1, linear(x, 0 * deviations)),
            linear(zero, jnp.where(signs, deviations, -deviations)),
            tol=1e-3,
            restart=30,
            maxiter=3,
            solve_method="incremental",
        )
        return weights**2 + jnp.sum(means**2, axis=1) + jnp.sum(covariances**2, axis=(1, 2)) / 2

    signs = probe((_DRAWS, *deviations.shape), deviations.dtype, 40) > 0
    errors = jnp.sqrt(jnp.mean(lax.map(squared_lengths, signs), axis=0))
    return no_derivative("uncertainty", errors, fit)
