"""Singular values and largest eigenvalues, with finite derivatives at ties."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from rvsd_jax.backend.entry import standard_promotion
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import abs2, cross, matmul, safe_divide
from rvsd_jax.linalg.shapes import Labels, Matrix, PerBlock, Vector


@jax.custom_jvp
def _eigh(a: Array) -> tuple[Array, Array]:
    """``eigh`` whose derivative leaves out rotations between exactly equal values."""
    return lapack.eigh(a)


@_eigh.defjvp
@standard_promotion
def _eigh_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    values, vectors = _eigh(*primals)
    change = matmul(cross(vectors, tangents[0]), vectors)
    mixing = change * safe_divide(jnp.ones_like(values)[None], values[None, :] - values[:, None])
    return (values, vectors), (jnp.diagonal(change).real, matmul(vectors, mixing))


@jax.custom_jvp
def singular_values(a: Matrix) -> Vector:
    """The singular values of a tall matrix, descending. NaN in gives NaN out."""
    return lapack.svd(a)[1] + 0 * jnp.sum(jnp.abs(a))


@singular_values.defjvp
@standard_promotion
def _singular_values_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (a,), values = primals, singular_values(*primals)
    right = _eigh(cross(a, a))[1][:, ::-1]
    slopes = jnp.sum(matmul(a, right).conj() * matmul(tangents[0], right), axis=0).real
    return values, safe_divide(slopes, values)


def eigenvalues(hermitian: Matrix) -> Vector:
    """The eigenvalues, ascending."""
    return _eigh(hermitian)[0]


def largest_eigenvalues(gram: Matrix, labels: Labels, numbers: Int[Array, " s"]) -> PerBlock:
    """For each of ``numbers``, the norm of the diagonal block of ``gram`` with that label.

    ``gram`` is positive semidefinite and ``labels`` is sorted. One eigendecomposition serves
    all the blocks: each is scaled to trace 1 and shifted clear of the others.
    """
    members = labels[None, :] == numbers[:, None]
    traces = jax.lax.stop_gradient(jnp.sum(members * jnp.diagonal(gram).real[None, :], axis=1))
    scaled = jnp.where(labels[:, None] == labels[None, :], gram, 0)
    scaled = safe_divide(scaled, traces[labels][:, None].astype(gram.dtype))
    _, vectors = _eigh(scaled + jnp.diag(2 * labels).astype(gram.dtype))
    top = jnp.where(members.T, vectors[:, jnp.cumsum(members.sum(axis=1)) - 1], 0)
    quotients = jnp.sum(top.conj() * matmul(gram, top), axis=0).real
    return quotients / jnp.sum(abs2(top), axis=0)
