"""Midpoint–radius arithmetic on matrices: each result encloses the exact one, despite rounding.

docs/certificates.md proves the rules, under "Rounding". Radii are constants to a derivative.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from rvsd_jax.backend import cpu
from rvsd_jax.linalg import factors, lapack
from rvsd_jax.linalg.arrays import cross, dagger, epsilon, eye_like, inner, matmul, safe_sqrt
from rvsd_jax.linalg.shapes import Labels, Matrix, Scalar
from rvsd_jax.theory.extremes import eigenvalue, smallest_eigenvalue_by_lanczos


def gamma(terms: int, like: Array) -> float:
    """γ: the error of a real or complex sum of products, over the sum of their absolute values."""
    level = (terms + 4) * epsilon(like)
    return level if level <= 0.25 else float("nan")


def round_up(x: Array) -> Array:
    """At least the exact value of a positive formula of up to 60 roundings without cancellation."""
    return x * (1 + 32 * epsilon(x))


def round_down(x: Array) -> Array:
    """At most the exact value of such a formula."""
    return x * (1 - 32 * epsilon(x))


def _underflow(like: Array) -> float:
    """More than underflow can lose in a sum of products, and large enough to be squared."""
    return 2**20 * float(jnp.finfo(like.dtype).tiny) ** 0.5


class Ball(NamedTuple):
    """The arrays whose entries are each within ``radius`` of ``mid``."""

    mid: Array
    radius: Array

    def map(self, move: Callable[[Array], Array]) -> Ball:
        """Apply a function that only moves, conjugates or zeroes entries."""
        return Ball(move(self.mid), move(self.radius))


def exact(a: Array) -> Ball:
    """The ball that holds one array."""
    return Ball(a, jnp.zeros_like(a.real))


def _ball(mid: Array, radius: Array) -> Ball:
    return Ball(mid, lax.stop_gradient(round_up(radius) + _underflow(mid)))


def scaled(a: Array, dtype: DTypeLike, axis: int | None = None) -> Ball:
    """``a`` over its largest entries along the axis, in a dtype that is at least as wide."""
    wide = a.astype(dtype)
    largest = lax.stop_gradient(jnp.max(jnp.abs(wide), axis=axis, keepdims=True))
    mid = wide / largest
    flushed = 2 * float(jnp.finfo(a.dtype).tiny) / largest  # Subnormal entries may be read as 0.
    return _ball(mid, gamma(1, mid) * jnp.abs(mid) + flushed)


def where(condition: Array, a: Ball, b: Ball) -> Ball:
    """Entries of ``a`` where the condition holds, and of ``b`` elsewhere."""
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


def difference(a: Ball, b: Ball) -> Ball:
    """a − b."""
    mid = a.mid - b.mid
    return _ball(mid, a.radius + b.radius + epsilon(mid) * jnp.abs(mid))


def product(a: Ball, b: Ball, multiply: Callable[[Array, Array], Array] = matmul) -> Ball:
    """A product that sums over the last axis of ``a``."""
    level = gamma(a.mid.shape[-1], a.mid)
    left, right = (jnp.abs(lax.stop_gradient(x.mid)) for x in (a, b))
    radius = multiply(left, b.radius + level * right) + multiply(a.radius, right + b.radius)
    return _ball(multiply(a.mid, b.mid), (1 + 2 * level) * radius)


def _norm(a: Array) -> Scalar:
    """An upper bound on the Frobenius norm. Two short sums lose less than one long one."""
    rows = a.reshape(-1, a.shape[-1])
    squares = jnp.sum(jax.vmap(inner)(rows, rows))
    return (safe_sqrt(squares) + _underflow(a)) * (1 + gamma(sum(rows.shape), a))


def frobenius_norm(a: Ball) -> Scalar:
    """An upper bound for every array in the ball."""
    return round_up(_norm(a.mid) + _norm(a.radius))


def _defect(a: Ball) -> tuple[Ball, Scalar]:
    """I − a, and a bound δ on its norm. δ is NaN unless it is at most 1/2."""
    residual = jax.tree.map(lax.stop_gradient, difference(exact(eye_like(a.mid)), a))
    size = frobenius_norm(residual)
    return residual, jnp.where(size <= 0.5, size, jnp.nan)


def inverse(a: Ball) -> Ball:
    """With W the computed inverse and R = I − W a, the exact one is W + R W + R² (I − R)⁻¹ W."""
    mid = factors.inverse(a.mid)
    guess = exact(lax.stop_gradient(mid))
    residual, size = _defect(product(guess, a))
    first = product(residual, guess)
    return _ball(mid, jnp.abs(first.mid) + first.radius + 2 * size**2 * _norm(guess.mid))


def orthonormal(a: Ball, labels: Labels | None = None) -> Ball:
    """Encloses an orthonormal basis of exactly the span of each group of columns.

    That basis is the polar factor of the nearly orthonormal a T, for a computed T.
    """
    labels = jnp.zeros(a.mid.shape[1], jnp.int32) if labels is None else labels
    transform = factors.on_label(factors.orthonormalize(a.mid, labels).transform, labels)
    near = product(a, exact(transform))
    gram = product(near.map(dagger), near).map(lambda x: factors.on_label(x, labels))
    residual, size = _defect(gram)
    first = product(near, residual)
    return _ball(near.mid, near.radius + (jnp.abs(first.mid) + first.radius) / 2 + size**2)


def eigenvalue_floor(a: Matrix) -> Scalar:
    """A proved lower bound on the eigenvalues of a Hermitian matrix, or else −∞.

    An estimate only proposes the shift. The proof is that Cholesky's method then runs to its end.
    """
    level, diagonal = gamma(len(a), a), lax.stop_gradient(jnp.diagonal(a).real)
    if len(a) <= cpu.DENSE_EIGENVALUES_UP_TO:
        estimate = eigenvalue(a, 0)
    else:
        estimate = 0.99 * smallest_eigenvalue_by_lanczos(a)
    shift = estimate - level * jnp.sum(jnp.abs(diagonal)) - _underflow(a)
    fixed = lax.stop_gradient(shift)
    pivots = jnp.diagonal(lapack.cholesky(a - fixed * eye_like(a))).real
    lost = 2 * level * jnp.sum(diagonal - fixed) + 2 * epsilon(a) * jnp.abs(fixed) + _underflow(a)
    return jnp.where(jnp.all((pivots > 0) & jnp.isfinite(pivots)), shift - lost, -jnp.inf)


def spectral_norm(a: Ball) -> Scalar:
    """An upper bound for every square matrix in the ball."""
    formed = gamma(len(a.mid), a.mid) * _norm(lax.stop_gradient(a.mid)) ** 2
    return round_up(jnp.sqrt(formed - eigenvalue_floor(-cross(a.mid, a.mid))) + _norm(a.radius))
