"""Two perturbation results for any matrix, each beside the quantity that it bounds."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from rvsd_jax.backend.entry import entry_point
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import cross, dagger, epsilon, matmul
from rvsd_jax.linalg.checks import positive_integer
from rvsd_jax.linalg.inputs import as_inexact, converts


class Link(NamedTuple):
    """One inequality: where its hypotheses hold, ``measured`` is at most ``bound``."""

    measured: Array
    bound: Array


def spectral_norm(a: Array) -> Array:
    """The largest singular value, without a derivative."""
    scale = jnp.max(jnp.abs(a))
    a = (a if a.shape[0] >= a.shape[1] else dagger(a)) / jnp.where(scale > 0, scale, 1)
    return scale * jnp.sqrt(lapack.eigvalsh(cross(a, a))[-1])


def smallest_gap(values: Array) -> Array:
    """The least distance between two of the values; infinite if there is only one."""
    distances = jnp.abs(values[:, None] - values[None, :])
    return jnp.min(jnp.where(jnp.eye(len(values), dtype=bool), jnp.inf, distances))


def eigenvector_shift(kappa: Array, size: Array, gap: Array) -> Array:
    """How far a perturbation of this size moves a unit eigenvector; infinite unless it is small."""
    return jnp.where(kappa * size < gap / 2, 4 * kappa * size / gap, jnp.inf)


def null_space_shift(size: Array, sigma: Array, floor: Array | float = 0.0) -> Array:
    """The sine by which a perturbation turns the singular vectors with values up to ``floor``."""
    return (2 * size + floor) / sigma


def _pair(a: ArrayLike, b: ArrayLike, names: tuple[str, str]) -> tuple[Array, Array]:
    a, b = as_inexact(a, names[0]), as_inexact(b, names[1])
    if a.ndim != 2 or a.shape != b.shape or a.size == 0:
        raise ValueError(
            f"{' and '.join(names)} must be matrices of one shape, not {a.shape} and {b.shape}"
        )
    dtype = jnp.result_type(a, b)
    return lax.stop_gradient((a.astype(dtype), b.astype(dtype)))


class EigenvectorBound(NamedTuple):
    """The largest change in an eigenvalue and in a unit eigenvector, with phases aligned."""

    applies: Array
    values: Link
    vectors: Link
    kappa: Array
    gap: Array


@entry_point
@converts("matrix", "perturbation")
@jax.jit
def eigenvector_bound(matrix: ArrayLike, perturbation: ArrayLike) -> EigenvectorBound:
    """The eigenvector theorem for A = X Λ X⁻¹ with eigenvalue gap δ, perturbed by E.

    If κ(X) ‖E‖ < δ / 2, each eigenvalue moves at most κ(X) ‖E‖ and each unit eigenvector at most
    4 κ(X) ‖E‖ / δ. X has unit columns, and ‖E‖ includes an allowance for rounding.
    """
    a, e = _pair(matrix, perturbation, ("matrix", "perturbation"))
    if a.shape[0] != a.shape[1]:
        raise ValueError(f"matrix must be square, not shape {a.shape}")
    (values, moved_values), (vectors, moved) = jax.vmap(lapack.eig)(jnp.stack([a, a + e]))
    kappa, gap = (
        spectral_norm(vectors) * spectral_norm(lapack.inverse(vectors)),
        smallest_gap(values),
    )
    size = spectral_norm(e) + 4 * len(a) * epsilon(a) * spectral_norm(a)
    distances = jnp.abs(values[:, None] - moved_values[None, :])
    moved = moved[:, jnp.argmin(distances, axis=1)]
    phases = jnp.exp(1j * jnp.angle(jnp.sum(moved.conj() * vectors, axis=0)))
    shift = eigenvector_shift(kappa, size, gap)
    return EigenvectorBound(
        jnp.isfinite(shift),
        Link(jnp.max(jnp.min(distances, axis=1)), kappa * size),
        Link(jnp.max(jnp.linalg.norm(vectors - moved * phases[None, :], axis=0)), shift),
        kappa,
        gap,
    )


class NullSpaceBound(NamedTuple):
    """The distance between two null spaces, and the first singular value beyond the true one."""

    applies: Array
    distance: Link
    sigma: Array


@entry_point
def null_space_bound(matrix: ArrayLike, perturbed: ArrayLike, nullity: int) -> NullSpaceBound:
    """The null-space lemma: the ``nullity`` lowest right singular vectors turn by 2 ‖A − Ã‖ / σ.

    It applies when A has exactly that nullity, to rounding. σ is A's next singular value.
    """
    a, b = _pair(matrix, perturbed, ("matrix", "perturbed"))
    rank = a.shape[1] - positive_integer("nullity", nullity)
    if rank < 1:
        raise ValueError(f"nullity must be less than the {a.shape[1]} columns, not {nullity}")
    both = jnp.pad(jnp.stack([a, b]), ((0, 0), (0, max(0, a.shape[1] - len(a))), (0, 0)))
    _, (values, _), (rows, moved) = jax.vmap(lapack.svd)(both)
    rounding = 4 * max(a.shape) * epsilon(a) * values[0]
    sigma, floor = values[rank - 1], values[rank]
    bound = null_space_shift(spectral_norm(a - b) + rounding, sigma, floor)
    return NullSpaceBound(
        (floor <= rounding) & (sigma > rounding) & jnp.isfinite(bound),
        Link(spectral_norm(matmul(rows[:rank], dagger(moved[rank:]))), bound),
        sigma,
    )
