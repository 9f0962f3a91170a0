"""Two perturbation results for any matrix, each beside the quantity that it bounds."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from rvsd_jax.backend.entry import entry_point
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import abs2, dagger, epsilon, matmul, safe_sqrt
from rvsd_jax.linalg.checks import positive_integer
from rvsd_jax.linalg.factors import inverse, simple_eigenvectors
from rvsd_jax.linalg.inputs import as_inexact, converts
from rvsd_jax.linalg.no_derivative import no_derivative
from rvsd_jax.linalg.shapes import Flag, Matrix, Scalar, Vector
from rvsd_jax.theory.extremes import spectral_norm, with_derivative


class Link(NamedTuple):
    """One inequality: where its hypotheses hold, ``measured`` is at most ``bound``.

    Attributes:
        measured: The left side, as computed.
        bound: The right side.
    """

    measured: Scalar
    bound: Scalar


def gaps(values: Vector) -> Float[Array, "s s"]:
    """The distance between each two of the values, and infinity on the diagonal."""
    same = jnp.eye(len(values), dtype=bool)
    return jnp.where(same, jnp.inf, jnp.abs(values[:, None] - values[None, :]))


def null_space_shift(size: Array, sigma: Array) -> Array:
    """The sine by which a perturbation of this size can turn a null space."""
    return size / jnp.maximum(sigma - size, sigma / 2)


def _pair(a: ArrayLike, b: ArrayLike, names: tuple[str, str]) -> tuple[Matrix, Matrix]:
    a, b = as_inexact(a, names[0]), as_inexact(b, names[1])
    if a.ndim != 2 or a.shape != b.shape or a.size == 0:
        raise ValueError(
            f"{' and '.join(names)} must be matrices of one shape, not {a.shape} and {b.shape}"
        )
    dtype = jnp.result_type(a, b)
    return a.astype(dtype), b.astype(dtype)


class EigenvectorBound(NamedTuple):
    """The eigenvector theorem for one matrix and one perturbation.

    Attributes:
        applies: Whether κ(X) ‖E‖ < δ / 2.
        values: The largest change in an eigenvalue, and its bound.
        vectors: The largest change in a unit eigenvector, with phases aligned, and its bound.
        kappa: κ(X).
        gap: δ.
    """

    applies: Flag
    values: Link
    vectors: Link
    kappa: Scalar
    gap: Scalar


def _unit_eigenvectors(a: Matrix) -> tuple[Vector, Matrix]:
    values, vectors, _ = simple_eigenvectors(a.astype(jnp.result_type(a, 1j)))
    return values, vectors / jnp.sqrt(jnp.sum(abs2(vectors), axis=0, keepdims=True))


@entry_point
@converts("matrix", "perturbation")
@jax.jit
def eigenvector_bound(matrix: ArrayLike, perturbation: ArrayLike) -> EigenvectorBound:
    """The eigenvector theorem for A = X Λ X⁻¹ with eigenvalue gap δ, perturbed by E.

    If κ(X) ‖E‖ < δ / 2, each eigenvalue moves at most κ(X) ‖E‖ and each unit eigenvector at most
    4 κ(X) ‖E‖ / δ. X has unit columns, and ‖E‖ includes an allowance for rounding.

    Args:
        matrix: A, with shape (n, n).
        perturbation: E, with the same shape.

    Returns:
        An :class:`EigenvectorBound` of scalars, which have first derivatives.

    >>> found = eigenvector_bound([[1.0, 0.0], [0.0, 3.0]], [[0.0, 0.1], [0.0, 0.0]])
    >>> round(float(found.vectors.measured), 2), round(float(found.vectors.bound), 2)
    (0.05, 0.2)
    """
    a, e = _pair(matrix, perturbation, ("matrix", "perturbation"))
    if a.shape[0] != a.shape[1]:
        raise ValueError(f"matrix must be square, not shape {a.shape}")
    (values, moved_values), (vectors, moved) = jax.vmap(_unit_eigenvectors)(jnp.stack([a, a + e]))
    kappa, gap = spectral_norm(vectors) * spectral_norm(inverse(vectors)), jnp.min(gaps(values))
    size = spectral_norm(e) + 4 * len(a) * epsilon(a) * spectral_norm(a)
    distances = jnp.abs(values[:, None] - moved_values[None, :])
    moved = moved[:, jnp.argmin(distances, axis=1)]
    phases = jnp.exp(1j * jnp.angle(jnp.sum(moved.conj() * vectors, axis=0)))
    chord = safe_sqrt(jnp.max(jnp.sum(abs2(vectors - moved * phases[None, :]), axis=0)))
    applies = kappa * size < gap / 2
    return EigenvectorBound(
        applies,
        Link(jnp.max(jnp.min(distances, axis=1)), kappa * size),
        Link(chord, jnp.where(applies, 4 * kappa * size / gap, jnp.inf)),
        kappa,
        gap,
    )


class NullSpaceBound(NamedTuple):
    """The null-space lemma for one matrix and one perturbation.

    Attributes:
        applies: Whether the matrix has exactly the stated nullity, to rounding.
        distance: The distance between the null space and its estimate, and its bound.
        sigma: The smallest singular value beyond the null space.
    """

    applies: Flag
    distance: Link
    sigma: Scalar


@entry_point
def null_space_bound(matrix: ArrayLike, perturbed: ArrayLike, nullity: int) -> NullSpaceBound:
    """The null-space lemma: with a = ‖A − Ã‖, the null space turns by at most a / (σ − a).

    Args:
        matrix: A, with shape (rows, columns) and a null space of dimension ``nullity``.
        perturbed: Ã. Its ``nullity`` lowest right singular vectors estimate that null space.
        nullity: Static.

    Returns:
        A :class:`NullSpaceBound` of scalars. The bound and σ have first derivatives.

    >>> found = null_space_bound([[2.0, 0.0]], [[2.0, 0.1]], 1)
    >>> round(float(found.distance.measured), 3), round(float(found.distance.bound), 3)
    (0.05, 0.053)
    """
    a, b = _pair(matrix, perturbed, ("matrix", "perturbed"))
    rank = a.shape[1] - positive_integer("nullity", nullity)
    if rank < 1:
        raise ValueError(f"nullity must be less than the {a.shape[1]} columns, not {nullity}")
    both = jnp.pad(jnp.stack([a, b]), ((0, 0), (0, max(0, a.shape[1] - len(a))), (0, 0)))
    (left, _), (values, _), (rows, moved) = jax.vmap(lapack.svd)(both)
    rounding, floor = 4 * max(a.shape) * epsilon(a) * values[0], values[rank]
    sigma = with_derivative(values[rank - 1], both[0], left[:, rank - 1], rows[rank - 1].conj())
    bound = null_space_shift(spectral_norm(a - b) + rounding + floor, sigma)
    measured = spectral_norm(matmul(rows[:rank], dagger(moved[rank:])))
    return NullSpaceBound(
        (floor <= rounding) & (sigma > rounding) & jnp.isfinite(bound),
        Link(no_derivative("the measured distance of null_space_bound", measured, both), bound),
        sigma,
    )
