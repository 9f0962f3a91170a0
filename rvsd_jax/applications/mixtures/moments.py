"""Mixtures from moments: each model reduces to an s × s × s tensor, whose slices are operators.

The tensor is Σ w_j a_j ⊗ a_j ⊗ a_j. The atom a_j is 1 followed by s − 1 coordinates of component
j: of its mean in a spherical mixture, and of its covariance in one of zero mean. Every basis here
is a smooth function of the moments, so the operators of two similar samples are similar.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from rvsd_jax.applications.mixtures.cumulant import covariance_span, fourth_cumulant
from rvsd_jax.applications.mixtures.sums import Samples, third_moment
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import cross, einsum, epsilon, eye_like, matmul, row_products
from rvsd_jax.linalg.factors import inverse, orient, whitening_map
from rvsd_jax.linalg.shapes import Flag
from rvsd_jax.lowrank.dense import dominant_basis

Third = Float[Array, "s s s"]
Atoms = Float[Array, "s s"]
"""One in each row."""


class Components(NamedTuple):
    """The parameters of s Gaussians in n dimensions.

    Attributes:
        weights: Shape (s,).
        means: Shape (s, n).
        covariances: Shape (s, n, n).
    """

    weights: Float[Array, " s"]
    means: Float[Array, "s n"]
    covariances: Float[Array, "s n n"]


class MeanCoordinates(NamedTuple):
    """The atoms of a spherical mixture."""

    axes: Float[Array, "n s-1"]
    """An orthonormal basis of the span of the centred means."""
    spread: Float[Array, " s"]
    """Σ w_j σ_j² a_j."""

    def of(self, components: Components) -> Float[Array, "s s-1"]:
        return matmul(components.means, self.axes)

    def components(self, weights: Array, atoms: Atoms) -> Components:
        variances = matmul(self.spread, inverse(atoms)) / weights
        identity = jnp.eye(len(self.axes), dtype=variances.dtype)[None]
        means = matmul(atoms[:, 1:], self.axes.T)
        return Components(weights, means, variances[:, None, None] * identity)


class CovarianceCoordinates(NamedTuple):
    """The atoms of a mixture of zero mean."""

    whitener: Float[Array, "n n"]
    """Of the samples."""
    axes: Float[Array, "s-1 n n"]
    """An orthonormal basis of the span of the whitened covariances, each less the identity."""

    def of(self, components: Components) -> Float[Array, "s s-1"]:
        white = einsum("ia,sij,jb->sab", self.whitener, components.covariances, self.whitener)
        return einsum("sik,aik->sa", white - eye_like(white)[None], self.axes)

    def components(self, weights: Array, atoms: Atoms) -> Components:
        back = inverse(self.whitener)
        white = eye_like(back)[None] + einsum("ja,aik->jik", atoms[:, 1:], self.axes)
        means = jnp.zeros(white.shape[:2], white.dtype)
        return Components(weights, means, einsum("ia,sij,jb->sab", back, white, back))


class Moments(NamedTuple):
    """What a model makes of the samples."""

    third: Third
    coordinates: MeanCoordinates | CovarianceCoordinates
    fits: Flag
    """Whether the lower moments have the model's form."""


def whitener_of(moment: Array) -> tuple[Array, Flag]:
    """The triangular T with Tᵀ · moment · T = I, and whether the moment is positive definite."""
    values, identity = lapack.eigvalsh(moment), eye_like(moment)
    least = 1000 * epsilon(values) * values[-1]
    shifted = moment + identity * jnp.where(values[0] > least, 0, least + 2 * jnp.abs(values[0]))
    return whitening_map(shifted), values[0] > least


def spherical(samples: Samples, covariance: Array, count: int) -> Moments:
    """After Hsu and Kakade, for centred samples: affinely independent means, any variances."""
    n = len(covariance)
    axes, values = dominant_basis(covariance, count - 1)

    def term(x: Array, weights: Array) -> tuple[Array, Array]:
        inside = matmul(x, axes)
        variance = jnp.sum((x - matmul(inside, axes.T)) ** 2, axis=1) / (n - count + 1)
        z = jnp.column_stack([jnp.ones_like(variance), inside])
        return matmul(weights * variance, z), third_moment(z, weights)

    first, third = samples.total(term)
    noise = einsum("i,jk->ijk", first, jnp.diag((jnp.arange(count) > 0).astype(first.dtype)))
    third = third - noise - noise.transpose(1, 0, 2) - noise.transpose(1, 2, 0)
    # Beside the means' span the covariance must be flat, to well within the gap below that span.
    flat = values[count - 1] - values[-1] < values[count - 2] - values[count - 1]
    return Moments(third, MeanCoordinates(axes, first), flat)


def _wick(f: Array, tensor: Array) -> Array:
    """E[q_a q_b q_c] for q_a = xᵀ F_a x − tr F_a, from Σ w c ⊗ c ⊗ c where Σ_j = c_j · (I, F)."""
    basis = jnp.concatenate([jnp.eye(f.shape[1], dtype=f.dtype)[None], f])
    p = einsum("aij,bjk->abik", f, basis)
    two = einsum("abij,cdji->abcd", p, p)
    three = einsum("abcdik,efki->abcdef", einsum("abij,cdjk->abcdik", p, p), p)
    mixed = einsum("ayz,bycz->abc", tensor[1:], two)
    mixed = mixed + mixed.transpose(1, 0, 2) + mixed.transpose(1, 2, 0)
    return tensor[1:, 1:, 1:] + 2 * mixed + 8 * einsum("xyz,axbycz->abc", tensor, three)


def zero_mean(samples: Samples, covariance: Array, count: int, precision: float) -> Moments:
    """For linearly independent covariances, of any rank, given the second moment."""
    whitener, n, k = whitener_of(covariance)[0], len(covariance), count - 1
    fitted, residual = covariance_span(fourth_cumulant(samples, whitener), k, precision)
    columns = orient(fitted.reshape(k, -1).T)
    f, roots = columns.T.reshape(k, n, n), matmul(fitted.reshape(k, -1), columns)
    traces = jnp.trace(f, axis1=1, axis2=2)

    def term(x: Array, weights: Array) -> Array:
        white = matmul(x, whitener)
        return third_moment(matmul(row_products(white, white), columns) - traces[None], weights)

    # Entries with an index 0 are the lower moments of the coordinates c; the rest are unknown.
    second = jnp.pad(cross(roots, roots), ((1, 0), (1, 0))).at[0, 0].set(1)
    known = (
        jnp.zeros((count,) * 3, f.dtype)
        .at[0]
        .set(second)
        .at[:, 0]
        .set(second)
        .at[:, :, 0]
        .set(second)
    )

    def predicted(unknown: Array) -> Array:
        return _wick(f, known.at[1:, 1:, 1:].set(unknown.reshape(k, k, k))).ravel()

    zero = jnp.zeros(k**3, f.dtype)
    unknown = matmul(
        inverse(jax.jacfwd(predicted)(zero)), samples.total(term).ravel() - predicted(zero)
    )
    third = known.at[1:, 1:, 1:].set(unknown.reshape(k, k, k))
    return Moments(third, CovarianceCoordinates(whitener, f), lax.stop_gradient(residual < 0.5))
