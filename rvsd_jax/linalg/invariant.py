"""Dominant singular subspaces, with derivatives that survive repeated singular values.

The stock ``svd`` and ``eigh`` derivatives divide by every difference of values. A subspace
depends only on the differences across the cut, so only those are used here.
"""

import jax
import jax.numpy as jnp
from jax import Array

from rvsd_jax.backend.entry import standard_promotion
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import cross, dagger, matmul
from rvsd_jax.linalg.implicit import self_adjoint_solve


def dominant_projector(a: Array, rank: Array) -> Array:
    """The orthogonal projector onto the top left singular vectors; ``rank`` may be traced."""
    gram = matmul(a, dagger(a))
    values, vectors = lapack.eigh(gram)
    return _projector(gram, values, vectors, jnp.arange(len(gram)) >= len(gram) - rank)


@jax.custom_jvp
def _projector(gram: Array, values: Array, vectors: Array, kept: Array) -> Array:
    return matmul(jnp.where(kept[None, :], vectors, 0), dagger(vectors))


@_projector.defjvp
@standard_promotion
def _projector_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    gram, values, vectors, kept = primals
    projector = _projector(*primals)
    gaps = jnp.where(~kept[:, None] & kept[None, :], values[None, :] - values[:, None], 1)

    def across(x: Array) -> Array:
        return matmul(x - matmul(projector, x), projector)

    def sylvester(x: Array) -> Array:
        part = across(x)
        return matmul(part, gram) - matmul(gram, part) + x - part

    def solve(_: object, b: Array) -> Array:
        rotated = matmul(cross(vectors, b), vectors) / gaps
        return matmul(matmul(vectors, rotated), dagger(vectors))

    half = self_adjoint_solve(sylvester, across(tangents[0]), solve)
    return projector, half + dagger(half)


def invariant_equation(start: Array, x: Array, image: Array) -> Array:
    """Zero when the columns ``x``, with startᴴ x = I, span an invariant subspace.

    ``image`` is a Hermitian map applied to ``x``. At a root x = start the Jacobian is
    self-adjoint, and positive definite if the subspace holds the lowest eigenvalues.
    """
    shifted = image - matmul(x, cross(start, image))
    return shifted - matmul(start, cross(start, shifted - (x - start)))
