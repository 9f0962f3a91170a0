"""Mixtures from moments: each model reduces to an s × s × s tensor for the decomposition."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.applications.mixtures.cumulant import covariance_span, fourth_cumulant
from rvsd_jax.applications.mixtures.sums import Samples, third_moment
from rvsd_jax.core.pipeline import decompose
from rvsd_jax.core.status import Status, either_failure, first_failure
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import cross, einsum, epsilon, eye_like, matmul, row_products
from rvsd_jax.linalg.factors import inverse, orthonormalize, whitening_map
from rvsd_jax.lowrank.dense import dominant_basis


class Components(NamedTuple):
    weights: Array
    means: Array
    covariances: Array


def _whitener(moment: Array) -> tuple[Array, Array]:
    """The triangular T with Tᵀ · moment · T = I, and whether the moment is positive definite."""
    values, identity = lapack.eigvalsh(moment), eye_like(moment)
    least = 1000 * epsilon(values) * values[-1]
    shifted = moment + identity * jnp.where(values[0] > least, 0, least + 2 * jnp.abs(values[0]))
    return whitening_map(shifted), values[0] > least


def _atoms(third: Array, key: Array | None) -> tuple[Array, Array, Array]:
    """From Σ w_j a_j ⊗ a_j ⊗ a_j, where a_j[0] = 1: the w_j, the a_j as rows, and the status."""
    # Whitening by the second moment, which is the first slice, makes the terms orthogonal.
    whitener, independent = _whitener(third[0])
    white = einsum("ijk,ia,jb,kc->abc", third, *[whitener] * 3)
    out = decompose(white, dims=(1,) * len(third), method="spectral", key=key, check=False)
    atoms = matmul(inverse(whitener).T, out.v_basis)
    atoms = atoms / atoms[:1]
    dual = inverse(atoms)
    weights = jnp.sum(matmul(dual, third[0]) * dual, axis=1)
    status = jnp.where(independent, out.status, int(Status.RANK_DEFICIENT))
    return weights / jnp.sum(weights), atoms.T, status


def spherical(
    samples: Samples, covariance: Array, count: int, key: Array | None
) -> tuple[Components, Array]:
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
    weights, atoms, status = _atoms(third, key)
    variances = matmul(first, inverse(atoms)) / weights
    covariances = variances[:, None, None] * jnp.eye(n, dtype=variances.dtype)[None]
    # Beside the means' span the covariance must be flat, to well within the gap below that span.
    flat = values[count - 1] - values[-1] < values[count - 2] - values[count - 1]
    valid = first_failure((Status.TOO_NOISY, flat & jnp.all((variances > 0) & (weights > 0))))
    found = Components(weights, matmul(atoms[:, 1:], axes.T), covariances)
    return found, either_failure(status, valid)


def _wick(f: Array, tensor: Array) -> Array:
    """E[q_a q_b q_c] for q_a = xᵀ F_a x − tr F_a, from Σ w c ⊗ c ⊗ c where Σ_j = c_j · (I, F)."""
    basis = jnp.concatenate([jnp.eye(f.shape[1], dtype=f.dtype)[None], f])
    p = einsum("aij,bjk->abik", f, basis)
    two = einsum("abij,cdji->abcd", p, p)
    three = einsum("abcdik,efki->abcdef", einsum("abij,cdjk->abcdik", p, p), p)
    mixed = einsum("ayz,bycz->abc", tensor[1:], two)
    mixed = mixed + mixed.transpose(1, 0, 2) + mixed.transpose(1, 2, 0)
    return tensor[1:, 1:, 1:] + 2 * mixed + 8 * einsum("xyz,axbycz->abc", tensor, three)


def zero_mean(
    samples: Samples, covariance: Array, count: int, key: Array | None, precision: float = 1e-8
) -> tuple[Components, Array]:
    """For linearly independent covariances, of any rank, given the second moment."""
    whitener, n, k = _whitener(covariance)[0], len(covariance), count - 1
    fitted, residual = covariance_span(fourth_cumulant(samples, whitener), k, precision)
    columns = orthonormalize(fitted.reshape(k, -1).T).basis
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
    weights, atoms, status = _atoms(known.at[1:, 1:, 1:].set(unknown.reshape(k, k, k)), key)
    back = inverse(whitener)
    white = jnp.eye(n, dtype=f.dtype)[None] + einsum("ja,aik->jik", atoms[:, 1:], f)
    found = Components(
        weights, jnp.zeros((count, n), f.dtype), einsum("ia,sij,jb->sab", back, white, back)
    )
    fits = lax.stop_gradient(residual < 0.5) & jnp.all(weights > 0)
    return found, either_failure(status, first_failure((Status.TOO_NOISY, fits)))
