"""Derivatives for singular vectors that a solver has already found."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.backend.entry import standard_promotion
from rvsd_jax.linalg.arrays import cross, dagger, epsilon, matmul, safe_divide
from rvsd_jax.linalg.implicit import as_root, solve_to_rounding
from rvsd_jax.linalg.invariant import invariant_equation

_MAX_STEPS = 2000


def moving_subspace(
    gram: Callable[[Array], Array], vectors: Array, values: Array, rank: int, tol: float = 0.0
) -> Array:
    """The top ``rank`` eigenvectors of a semidefinite map, with the derivative of their span.

    Only the gaps across the cut enter. Further eigenvectors, if given, make the solve direct;
    the map must then vanish on whatever they leave out. ``tol`` is the vectors' own accuracy.
    """
    start, rest, top = vectors[:, :rank], vectors[:, rank:], values[None, :rank]
    tiny = (30 * epsilon(values)) ** 2 * values[0]
    weights = jnp.where(top > tiny, safe_divide(jnp.ones_like(top), top), 0)

    def solve(_: object, b: Array) -> Array:
        def across(x: Array) -> Array:
            return x - matmul(start, cross(start, x))

        inside = b - across(b)
        if not rest.size and rank < len(b):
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

    return as_root(lambda x: invariant_equation(start, x, -gram(x)), start, solve)


@jax.custom_jvp
def known_svd(y: Array, u: Array, s: Array) -> tuple[Array, Array, Array]:
    """The factors (u, s, v = I) of y = u · diag(s), with their derivatives in y.

    Vectors of tied values have no derivative, though their span and the product do. So ties are
    parted by about the root of epsilon, and the derivative is that of the nearby matrix.
    """
    # A constant v would stay unbatched under vmap, and then not fit its batched derivative.
    return u, s, jnp.diag(1 + 0 * s).astype(u.dtype)


@known_svd.defjvp
@standard_promotion
def _known_svd_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[tuple, tuple]:
    u, s, v = known_svd(*primals)
    fixed, step = lax.stop_gradient(s), epsilon(s) ** 0.5 / 8
    alive = fixed > 30 * epsilon(s) * fixed[0]
    ladder = step * jnp.arange(len(s), dtype=s.dtype)
    logs = jnp.log(jnp.where(alive, fixed, 1)) + ladder
    s = s * jnp.where(alive, jnp.exp(lax.cummin(logs) - logs), 1)

    moved = matmul(tangents[0], v)
    change = cross(u, moved)
    usable = (alive[:, None] | alive[None, :]) & ~jnp.eye(len(s), dtype=bool)

    def over(numerator: Array, denominator: Array) -> Array:
        return jnp.where(usable, safe_divide(numerator, denominator), 0)

    # Splitting the rotations this way keeps the product exact however close two values are.
    together = over((change + dagger(change)) / 2, s[None, :] - s[:, None])
    against = over((change - dagger(change)) / 2, s[None, :] + s[:, None])
    inverse = jnp.where(alive, safe_divide(jnp.ones_like(s), s), 0)
    phases = jnp.diag((jnp.diagonal(change) - jnp.diagonal(change).real) * inverse)
    du = matmul(u, together + against + phases) + (moved - matmul(u, change)) * inverse[None, :]
    return (u, s, v), (du, jnp.diagonal(change).real, matmul(v, together - against))
