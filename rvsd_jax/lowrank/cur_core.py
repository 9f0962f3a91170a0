"""The core of a CUR decomposition: C⁺ A R⁺, as far as the product C U R can be computed.

With C = Σ σ_i q_i v_iᴴ and R = Σ τ_j w_j p_jᴴ, the core is Σ (q_iᴴ A p_j) / (σ_i τ_j) · v_i w_jᴴ.
Term (i, j) removes an error of |q_iᴴ A p_j|. But C v_i and w_jᴴ R come from cancellation, so
rounding the term adds that error back, times epsilon and both factors of cancellation. Only the
terms that gain are kept. Truncating each pseudo-inverse alone would keep terms with a product of
up to 1 / eps², or else drop useful ones.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import abs2, cross, dagger, epsilon, matmul, safe_divide
from rvsd_jax.linalg.implicit import as_root
from rvsd_jax.lowrank.maps import Map


class _Span(NamedTuple):
    """columns · weights = basis, which is orthonormal but for zero columns."""

    basis: Array
    weights: Array
    survival: Array
    """The norm of each combination of the columns, over what it would be with no cancellation."""


def _span(columns: Array) -> _Span:
    columns = lax.stop_gradient(columns)
    basis, triangle = lapack.qr(columns)
    left, values, rows = lapack.svd(triangle)
    alive = values > 10 * epsilon(values) * values[0]
    terms = jnp.sqrt(matmul(abs2(rows), jnp.sum(abs2(triangle), axis=0)))
    weights = dagger(rows) * safe_divide(alive.astype(values.dtype), values)[None, :]
    return _Span(matmul(basis, left), weights, jnp.where(alive, safe_divide(values, terms), 0))


def fit_core(c: Array, a: Map, r: Array) -> Array:
    """The U that minimises ‖A − C U R‖_F, rounding included."""
    largest = lax.stop_gradient(jnp.maximum(jnp.max(jnp.abs(c)), jnp.max(jnp.abs(r))))
    unit = 1 / jnp.where(largest > 0, largest, 1)
    c, r = c * unit, dagger(r) * unit
    left, right = _span(c), _span(r)
    kept = left.survival[:, None] * right.survival[None, :] > epsilon(c)

    def normal_equations(z: Array) -> Array:
        """In bases that make their Jacobian the identity, and so are never differentiated."""
        q, p = matmul(c, left.weights), matmul(r, right.weights)
        fitted = matmul(matmul(cross(q, q), jnp.where(kept, z, 0)), cross(p, p))
        return jnp.where(kept, fitted - cross(q, a(p) * unit), z)

    z = jnp.where(kept, cross(left.basis, a(right.basis) * unit), 0)
    z = as_root(normal_equations, z, lambda _, b: b)
    return matmul(matmul(left.weights, z), dagger(right.weights)) * unit
