"""Principal axes from the scatter matrix, each variance to its own relative accuracy.

``eigh`` errs by epsilon times the largest eigenvalue, and the scatter is itself rounded on that
scale. So only the variances above sqrt(eps) times the largest are accepted. If more are wanted,
the data are read again in the coordinates of the axes found. There the small variances have
columns of their own, the accepted axes are eliminated from those, and ``eigh`` is applied to the
Schur complement. Each such pass resolves a further factor of 1 / sqrt(eps).
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import abs2, cross, dagger, epsilon, is_traced, matmul, safe_divide
from rvsd_jax.lowrank.centring import HostRows
from rvsd_jax.lowrank.derivatives import known_svd, moving_subspace
from rvsd_jax.lowrank.moments import Moments, scatter_along

_MOST_PASSES = 10  # Enough for every exponent of float32.


class _Spectrum(NamedTuple):
    """Eigenpairs, of which the first ``accepted`` are final. Values at rounding level are 0."""

    values: Array
    vectors: Array
    accepted: Array
    passes: Array


def _accept(values: Array, vectors: Array, reference: Array, noise: Array) -> _Spectrum:
    """Judge eigenpairs of a matrix of size ``reference``, given each column's rounding noise."""
    eps = epsilon(values)
    floor = matmul(noise, abs2(vectors))
    doubtful = (values < eps**0.5 * reference) & (values + 4 * eps * reference > floor)
    accepted = jnp.sum(jnp.cumsum(doubtful) == 0, dtype=jnp.int32)
    return _Spectrum(jnp.where(values > floor, values, 0), vectors, accepted, jnp.int32(1))


@partial(jax.jit, static_argnums=1)
def _first_pass(scatter: Array, rotated_on_host: bool) -> tuple[_Spectrum, Array]:
    scatter, eps = lax.stop_gradient(scatter), epsilon(scatter)
    # A constant column has no noise, but nothing below that of the least other can be resolved.
    sizes = jnp.diagonal(scatter).real
    sizes = jnp.maximum(sizes, jnp.min(jnp.where(sizes > 0, sizes, jnp.max(sizes))))
    # Rows that are rotated before they are rounded keep digits far below their columns' epsilon.
    noise = (4 * eps) ** 2 * (eps**0.5 if rotated_on_host else 1) * sizes
    values, vectors = lapack.eigh(scatter)
    return _accept(values[::-1], vectors[:, ::-1], values[-1], noise), noise


@jax.jit
def _next_pass(old: _Spectrum, scatter: Array, noise: Array) -> _Spectrum:
    """``scatter`` is that of the coordinates along ``old.vectors``."""
    done, diagonal = jnp.arange(len(scatter)) < old.accepted, jnp.diagonal(scatter).real
    pivots = (done & (old.values > 0))[:, None] & ~done[None, :]
    leaks = jnp.where(pivots, safe_divide(scatter, diagonal[:, None]), 0)
    # The leaks are below sqrt(eps), so this elimination is also a rotation, to rounding.
    turn = jnp.eye(len(scatter), dtype=scatter.dtype) - leaks + dagger(leaks)
    reference = jnp.max(jnp.where(done, 0, diagonal))
    rest = ~done[:, None] & ~done[None, :]
    schur = jnp.where(rest, safe_divide(cross(turn, matmul(scatter, turn)), reference), 0)
    # A large diagonal keeps the accepted axes apart, and first in order.
    values, rotation = lapack.eigh(schur + jnp.diag(done * (1 + jnp.linalg.norm(schur))))
    values = jnp.where(done, old.values, values[::-1] * reference)
    rotation = jnp.where(rest, rotation[:, ::-1], jnp.diag(done))
    reference = jnp.maximum(reference, jnp.max(jnp.where(done, 0, values)))
    vectors = matmul(old.vectors, matmul(turn, rotation))
    new = _accept(values, vectors, jnp.where(done, 0, reference), noise)
    return new._replace(passes=old.passes + 1)


@partial(jax.jit, static_argnums=2)
def _differentiable(found: _Spectrum, scatter: Array, rank: int) -> tuple[Array, Array, Array]:
    order = jnp.argsort(-found.values)
    values, vectors = found.values[order], found.vectors[:, order]
    # Only the scatter's derivative is used: its value is less accurate than the eigenpairs.
    change = scatter - lax.stop_gradient(scatter)

    def in_eigenbasis(x: Array) -> Array:
        return values[:, None] * x + cross(vectors, matmul(change, matmul(vectors, x)))

    identity = jnp.diag(1 + 0 * values).astype(vectors.dtype)  # Batched, as its derivative is.
    span = moving_subspace(in_eigenbasis, identity, values, rank, rounding=0.0)
    _, squares, turn = known_svd(0.0, in_eigenbasis(span), identity[:, :rank], values[:rank])
    return matmul(vectors, matmul(span, turn)), squares, jnp.diagonal(scatter).real


def principal_axes(x: Array | HostRows, found: Moments, rank: int) -> tuple[Array, Array, Array]:
    """The top axes as columns, the scatter along each, and the scatter along each column of x."""
    traced = is_traced(found)
    on_host = isinstance(x, HostRows) and x.origin is not None and not traced
    spectrum, noise = _first_pass(found.scatter, on_host)
    fixed, scale = lax.stop_gradient(x) if is_traced(x) else x, found.scale

    def unresolved(spectrum: _Spectrum, read: Callable[[Array], Any] = jnp.asarray) -> Any:
        return (read(spectrum.accepted) < rank) & (read(spectrum.passes) < _MOST_PASSES)

    def read_again(spectrum: _Spectrum) -> _Spectrum:
        return _next_pass(spectrum, scatter_along(fixed, spectrum.vectors, scale), noise)

    if traced:
        spectrum = lax.while_loop(unresolved, read_again, spectrum)
    else:  # Compiles the further passes only if they are needed.
        while unresolved(spectrum, int):
            spectrum = read_again(spectrum)
    return _differentiable(spectrum, found.scatter, rank)
