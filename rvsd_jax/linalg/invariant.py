"""Invariant subspaces, with derivatives that survive repeated eigenvalues.

The stock ``svd`` and ``eigh`` derivatives divide by every difference of values. A subspace
depends only on the differences across the cut, so only those are used here.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from rvsd_jax.backend.entry import standard_promotion
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import cross, dagger, matmul
from rvsd_jax.linalg.implicit import as_root, self_adjoint_solve
from rvsd_jax.linalg.shapes import Matrix


def invariant_subspace(
    apply: Callable[[Matrix], Matrix], basis: Matrix, solve: Callable[[Matrix], Matrix]
) -> Matrix:
    """A known orthonormal basis of the lowest eigenspace of H, with the derivatives of its span.

    ``apply`` is the Hermitian map H on columns, and the derivatives are in what it closes over.
    The columns X that are returned solve H X = X (basisᴴ H X) with basisᴴ X = I. ``solve(b)``
    inverts that equation's Jacobian, which is positive definite: across the basis it solves
    H x − x (basisᴴ H basis) = b, and along the basis x = b.
    """

    def equation(x: Matrix) -> Matrix:
        image = apply(x)
        shifted = image - matmul(x, cross(basis, image))
        return shifted - matmul(basis, cross(basis, shifted - (x - basis)))

    return as_root(equation, basis, lambda _, b: solve(b))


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
