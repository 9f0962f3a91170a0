"""Inverses, orthonormal bases and simple eigenvectors, differentiable to any order.

Each derivative is written with matrix products alone, so it calls no further factorisation.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Inexact

from rvsd_jax.backend.entry import standard_promotion
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import abs2, cross, dagger, epsilon, eye_like, matmul, probe
from rvsd_jax.linalg.shapes import Labels, Matrix, Vector

# One Cholesky pass loses about this many epsilons of orthogonality before another is taken.
_GROWTH_LIMIT = 64
_MAX_PASSES = 8


@jax.custom_jvp
def inverse(a: Matrix) -> Matrix:
    """The inverse of a square matrix."""
    return lapack.inverse(a)


@inverse.defjvp
@standard_promotion
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    result = inverse(*primals)
    return result, -matmul(matmul(result, tangents[0]), result)


class Orthonormalized(NamedTuple):
    """``basis = a @ transform``, with ``transform`` upper triangular and its diagonal positive."""

    basis: Inexact[Array, "rows k"]
    transform: Inexact[Array, "k k"]


def _same_label(labels: Labels | None) -> Array | bool:
    return True if labels is None else labels[:, None] == labels[None, :]


def on_label(a: Matrix, labels: Labels) -> Matrix:
    """The diagonal blocks of a square matrix."""
    return jnp.where(_same_label(labels), a, 0)


def off_label(a: Matrix, labels: Labels) -> Matrix:
    """A square matrix with its diagonal blocks set to zero."""
    return jnp.where(_same_label(labels), 0, a)


@jax.custom_jvp
@jax.jit
def orthonormalize(a: Matrix, labels: Labels | None = None) -> Orthonormalized:
    """Gram–Schmidt on the columns of ``a``, or separately on each group with one label.

    Computed by Cholesky QR, repeated while the columns are ill conditioned and shifted after a
    breakdown. Dependent columns show as a transform of size 1 / epsilon or as NaN.
    """
    identity, same = eye_like(a), _same_label(labels)
    shift = 4 * epsilon(a) * max(a.shape[1], a.shape[0] ** 0.5)

    def one_pass(state: Any) -> Any:
        rows, transform, shifted, _, count = state
        gram = jnp.where(same, matmul(rows, dagger(rows)), 0)
        norms = jnp.diagonal(gram).real
        step = lapack.inverse_cholesky(gram + identity * (shifted * shift * norms)[None, :])
        growth = jnp.sum(abs2(step) * norms[:, None]) / len(norms)
        broke = ~jnp.isfinite(growth)
        step = jnp.where(broke, identity, step)
        again = (shifted | ~(growth < _GROWTH_LIMIT)) & ~(shifted & broke)
        return cross(step, rows), matmul(transform, step), broke, again, count + 1

    # The loop holds the columns as rows, whose inner products a CPU takes up to twice as fast.
    rows, transform, broke, _, _ = lax.while_loop(
        lambda state: state[3] & (state[4] < _MAX_PASSES),
        one_pass,
        (dagger(a), identity, jnp.asarray(False), jnp.asarray(True), jnp.int32(0)),
    )
    return Orthonormalized(dagger(rows), jnp.where(broke, jnp.nan, transform))


def _upper_half(hermitian: Matrix) -> Matrix:
    """The upper triangular U with U + Uᴴ equal to the matrix."""
    return jnp.triu(hermitian) * (1 - eye_like(hermitian) / 2)


@orthonormalize.defjvp
@standard_promotion
def _orthonormalize_jvp(
    primals: tuple[Array, Array | None], tangents: tuple[Array, Array | None]
) -> tuple[Orthonormalized, Orthonormalized]:
    q, transform = result = orthonormalize(*primals)
    moved = matmul(tangents[0], transform)
    overlap = jnp.where(_same_label(primals[1]), cross(q, moved), 0)
    upper = _upper_half(overlap + dagger(overlap))
    return result, Orthonormalized(moved - matmul(q, upper), -matmul(transform, upper))


@jax.custom_jvp
def whitening_map(gram: Matrix) -> Matrix:
    """The ``transform`` of ``orthonormalize``, for columns known only by their Gram matrix."""
    return lapack.inverse_cholesky(gram)


@whitening_map.defjvp
@standard_promotion
def _whitening_map_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    transform = whitening_map(*primals)
    change = cross(transform, matmul(tangents[0], transform))
    return transform, -matmul(transform, _upper_half(change))


def orthonormalize_once(a: Matrix, labels: Labels | None = None) -> Orthonormalized:
    """One pass of ``orthonormalize``. It leaves an error of κ(a)² epsilons, or NaN."""
    transform = whitening_map(jnp.where(_same_label(labels), cross(a, a), 0))
    return Orthonormalized(matmul(a, transform), transform)


def orthonormal(a: Matrix, labels: Labels | None = None) -> Matrix:
    """The basis of ``orthonormalize``, with its last digit or two restored by Newton–Schulz."""
    q = orthonormalize(a, labels).basis
    return 1.5 * q - matmul(q, jnp.where(_same_label(labels), cross(q, q), 0)) / 2


def orient(a: Matrix, labels: Labels | None = None, stream: int = 1) -> Matrix:
    """An orthonormal basis of each group's span that depends, smoothly, on the span alone.

    In coordinates that one ``stream`` has set, its probe is no longer generic: use another.
    """
    q = orthonormal(a, labels)
    overlap = jnp.where(_same_label(labels), cross(q, probe(q.shape, q.dtype, stream)), 0)
    return matmul(q, orthonormal(overlap, labels))


def left_inverse(a: Matrix) -> Matrix:
    """The pseudo-inverse of a matrix with independent columns."""
    if a.shape[0] == a.shape[1]:
        return inverse(a)
    q, transform = orthonormalize(a)
    return matmul(transform, dagger(q))


def eigenbasis(a: Matrix) -> tuple[Vector, Matrix]:
    """Complex eigenvalues, and eigenvectors in the dtype of ``a``, without derivatives.

    For a real matrix, a conjugate pair of eigenvectors gives way to two real vectors that
    span the same plane.
    """
    values, vectors = lapack.eig(a)
    return values, vectors if jnp.iscomplexobj(a) else vectors.real + vectors.imag


@jax.custom_jvp
def simple_eigenvectors(a: Matrix) -> tuple[Vector, Matrix, Matrix]:
    """Distinct eigenvalues, the eigenvectors as columns, and their inverse.

    The derivative holds for quantities that do not depend on how each vector is scaled. A real
    matrix with complex eigenvalues gives their real parts, equal within each pair.
    """
    values, vectors = eigenbasis(a)
    return values if jnp.iscomplexobj(a) else values.real, vectors, lapack.inverse(vectors)


@simple_eigenvectors.defjvp
@standard_promotion
def _simple_eigenvectors_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array, Array], tuple[Array, Array, Array]]:
    values, vectors, dual = result = simple_eigenvectors(*primals)
    change = matmul(matmul(dual, tangents[0]), vectors)
    gaps = values[None, :] - values[:, None]
    mixing = change * jnp.where(gaps == 0, 0, 1 / jnp.where(gaps == 0, 1, gaps))
    return result, (jnp.diagonal(change), matmul(vectors, mixing), -matmul(mixing, dual))
