"""Derivatives for singular vectors that a solver has already found."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.backend.entry import standard_promotion
from rvsd_jax.linalg.arrays import cross, dagger, epsilon, matmul, rounding_level, safe_divide
from rvsd_jax.linalg.implicit import solve_to_rounding
from rvsd_jax.linalg.invariant import invariant_subspace

_MAX_STEPS = 2000
_PARTING = 4e-9
"""The most by which a derivative changes a tied value, relative to it: nothing in float32."""


def moving_subspace(
    gram: Callable[[Array], Array],
    vectors: Array,
    values: Array,
    rank: int,
    tol: float = 0.0,
    rounding: float | None = None,
) -> Array:
    """The top ``rank`` eigenvectors of a semidefinite map, with the derivative of their span.

    Only the gaps across the cut enter. Further eigenvectors, if given, make the solve direct;
    the map must then vanish on whatever they leave out. ``tol`` is the vectors' own accuracy.
    Values up to ``rounding`` times the largest count as zero.
    """
    start, rest, top = vectors[:, :rank], vectors[:, rank:], values[None, :rank]
    if rank == len(vectors):
        return lax.stop_gradient(start)  # The whole space cannot move.
    tiny = (rounding_level(values) ** 2 if rounding is None else rounding) * values[0]
    weights = jnp.where(top > tiny, safe_divide(jnp.ones_like(top), top), 0)

    def solve(b: Array) -> Array:
        def across(x: Array) -> Array:
            return x - matmul(start, cross(start, x))

        inside = b - across(b)
        if not rest.size:
            return inside + solve_to_rounding(
                lambda x: across(x * top - gram(x)),
                across(across(b)) * (weights > 0),
                lambda r: across(r) * weights,
                _MAX_STEPS,
                tol / 1e4,
            )
        beside, gaps = cross(rest, b), top - values[rank:, None]
        beyond = across(b) - matmul(rest, beside)
        return inside + matmul(rest, safe_divide(beside, gaps) * (weights > 0)) + beyond * weights

    return _stays_orthonormal(invariant_subspace(lambda x: -gram(x), start, solve))


def _stays_orthonormal(basis: Array) -> Array:
    """The same columns, with the derivatives of their polar factor.

    The root is a graph over its start, and so orthonormal only to first order. Each Newton–Schulz
    step doubles the order, and none divides by a gap.
    """
    for _ in range(2):
        gram = cross(basis, basis)
        basis = basis - matmul(basis, gram - lax.stop_gradient(gram)) / 2
    return basis


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def known_svd(rounding: float, y: Array, u: Array, s: Array) -> tuple[Array, Array, Array]:
    """The factors (u, s, v = I) of y = u · diag(s), with their derivatives in y.

    Values up to ``rounding`` times the largest count as zero. Vectors of tied values have no
    derivative: what is returned for them is right for their span, for u vᴴ and for s.
    """
    # A constant v would stay unbatched under vmap, and then not fit its batched derivative.
    return u, s, jnp.diag(1 + 0 * s).astype(u.dtype)


def _parted(s: Array) -> Array:
    """Spread each group of tied values evenly about its place.

    A perturbation turns the vectors of tied values at an infinite rate, so no finite derivatives
    of u, s and v add up to that of u · diag(s) · vᴴ. Those of a matrix this near do.
    """
    fixed, numbers = lax.stop_gradient(s), jnp.arange(len(s))
    tied = jnp.abs(fixed[:, None] - fixed[None, :]) <= _PARTING * fixed[:, None]
    sides = jnp.where(tied, jnp.sign(numbers[None, :] - numbers[:, None]), 0).astype(s.dtype)
    return s * (1 + _PARTING * safe_divide(sides.sum(axis=1), tied.sum(axis=1, dtype=s.dtype)))


@known_svd.defjvp
@standard_promotion
def _known_svd_jvp(
    rounding: float, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[tuple, tuple]:
    u, s, v = known_svd(rounding, *primals)
    s = _parted(s)
    fixed = lax.stop_gradient(s)
    alive, larger = fixed > rounding * fixed[0], jnp.maximum(fixed[:, None], fixed[None, :])
    either = (alive[:, None] | alive[None, :]) & ~jnp.eye(len(s), dtype=bool)
    # Over a narrower gap, the rounding of the rotation would swamp the derivative of the span.
    apart = either & (jnp.abs(fixed[:, None] - fixed[None, :]) > 100 * epsilon(s) * larger)

    moved = matmul(tangents[0], v)
    change = cross(u, moved)
    # Splitting the rotations this way keeps the product exact however close two values are.
    together = _quotient((change + dagger(change)) / 2, s[None, :] - s[:, None], apart)
    against = _quotient((change - dagger(change)) / 2, s[None, :] + s[:, None], either)
    phases = jnp.diag(_quotient(jnp.diagonal(change) - jnp.diagonal(change).real, s, alive))
    across = _quotient(moved - matmul(u, change), s[None, :], alive[None, :])
    du = matmul(u, together + against + phases) + across
    return (u, s, v), (du, jnp.diagonal(change).real, matmul(v, together - against))


def _quotient(a: Array, b: Array, where: Array) -> Array:
    """a / b or 0. JAX's own derivative forms 1 / b², which overflows long before the result."""
    b = jnp.where(where, b, 1)
    size = lax.stop_gradient(b)
    return jnp.where(where, a, 0) * (1 / size) * (1 / (b / size))
