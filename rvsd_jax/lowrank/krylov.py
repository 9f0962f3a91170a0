"""Top singular vectors by block Lanczos iteration with thick restarts.

Only products with the matrix touch the data, so sharded input stays where it is: a step keeps
O(n k) numbers and reduces O(n k) across the devices.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import abs2, cross, epsilon, matmul, safe_divide
from rvsd_jax.lowrank.maps import Map

_WINDOW = 4
_KEPT = 2


def block_width(rank: int) -> int:
    """A few vectors to spare, up to a multiple of 8, which a processor multiplies as quickly."""
    return -(-(rank + max(3, rank // 6)) // 8) * 8


def fits_window(rank: int, n: int) -> bool:
    """Whether a space of dimension n has room for the Krylov basis."""
    return (_WINDOW + 1) * block_width(rank) <= n


class _Run(NamedTuple):
    """Eigenpairs of AᴴA / scale², with the norms of their residuals."""

    basis: Array
    images: Array
    block: Array
    filled: Array
    scale: Array
    values: Array
    vectors: Array
    errors: Array
    steps: Array


class _Found(NamedTuple):
    """The first ``locked`` singular values and vectors are final; the other vectors are zero."""

    values: Array
    vectors: Array
    locked: Array
    residual: Array
    steps: Array


def _extend(a: Map, locked: Array, start: Array, run: _Run) -> _Run:
    """Multiply by one more block, across the locked vectors, and restart if the basis is full."""
    width, size, rank = start.shape[1], run.basis.shape[1], locked.shape[1]

    def across(x: Array, *bases: Array) -> Array:
        for basis in bases:
            x = x - matmul(basis, cross(basis, x))
        return x

    half = lax.stop_gradient(a(run.block))
    first = jnp.maximum(jnp.max(jnp.abs(half)), jnp.finfo(half.dtype).tiny)
    scale = jnp.where(run.filled == 0, first, run.scale)
    image = across(lax.stop_gradient(a.adjoint(half / scale)) / scale, locked, locked)

    corner = (0 * run.filled, run.filled * width)
    basis = lax.dynamic_update_slice(run.basis, run.block, corner)
    images = lax.dynamic_update_slice(run.images, image, corner)
    small, unused = cross(basis, images), jnp.arange(size) >= (run.filled + 1) * width
    values, rotation = lapack.eigh(small - jnp.diag(unused * (jnp.trace(small).real + 1)))
    values, rotation = values[::-1][:rank], rotation[:, ::-1][:, : _KEPT * width]
    vectors, moved = matmul(basis, rotation), matmul(images, rotation)
    errors = jnp.sqrt(jnp.sum(abs2(moved[:, :rank] - vectors[:, :rank] * values[None]), axis=0))

    # Later passes repair the arbitrary columns that complete a dependent block.
    block = lapack.qr(across(image, basis))[0]
    for _ in range(2):
        block = lapack.qr(across(block + epsilon(start) * start, locked, basis))[0]
    full, padding = run.filled + 1 == _WINDOW, ((0, 0), (0, size - _KEPT * width))
    return _Run(
        basis=jnp.where(full, jnp.pad(vectors, padding), basis),
        images=jnp.where(full, jnp.pad(moved, padding), images),
        block=block,
        filled=jnp.where(full, _KEPT, run.filled + 1),
        scale=scale,
        values=jnp.maximum(values, 0),
        vectors=vectors[:, :rank],
        errors=errors,
        steps=run.steps + 1,
    )


def right_vectors(
    a: Map, rank: int, start: Array, tol: float, max_steps: int
) -> tuple[Array, Array, Array]:
    """Singular values, right vectors, and the largest residual over its value, without derivatives.

    AᴴA hides values below the root of epsilon times the largest. So each run locks the vectors
    that it can resolve, and the next works across them. Residuals at rounding level count as 0.
    """
    eps, numbers, zero = epsilon(start), jnp.arange(rank), jnp.int32(0)
    # Products with an implicit mean are rounded on the scale of the mean.
    offset = 0 if a.mean is None else jnp.linalg.norm(lax.stop_gradient(a.mean)) * a.shape[0] ** 0.5

    def lock_more(found: _Found) -> _Found:
        wanted = numbers < rank - found.locked

        def excess(run: _Run) -> Array:
            rounding = 4 * eps * (found.values[0] + offset) / run.scale
            floor = 30 * eps * run.values[0] + rounding * (jnp.sqrt(run.values[0]) + rounding)
            return jnp.where(wanted, jnp.maximum(run.errors - floor, 0), 0)

        def unfinished(run: _Run) -> Array:
            inaccurate = jnp.max(excess(run)) > tol * run.values[rank - found.locked - 1]
            return (run.filled == 0) | (inaccurate & (run.steps < max_steps))

        block = lapack.qr(start - matmul(found.vectors, cross(found.vectors, start)))[0]
        empty, blank = (
            jnp.zeros((len(start), _WINDOW * start.shape[1]), start.dtype),
            0 * found.values,
        )
        run = _Run(empty, empty, block, zero, blank[0], blank, found.vectors, blank, found.steps)
        run = lax.while_loop(unfinished, partial(_extend, a, found.vectors, start), run)

        values = jnp.sqrt(run.values) * run.scale
        resolved = run.values >= min(max(30 * eps / max(tol, eps), 1e-4), 0.01) * run.values[0]
        hopeless = ~(values[0] > 10 * eps * (found.values[0] + offset)) | (run.steps >= max_steps)
        new = wanted & (resolved | hopeless)
        worst = jnp.max(jnp.where(new, safe_divide(excess(run), run.values), 0))
        return _Found(
            found.values + jnp.roll(jnp.where(new, values, 0), found.locked),
            found.vectors + jnp.roll(jnp.where(new[None], run.vectors, 0), found.locked, axis=1),
            found.locked + jnp.sum(new, dtype=jnp.int32),
            jnp.maximum(found.residual, worst) + 0 * jnp.sum(run.errors),
            run.steps,
        )

    values = jnp.zeros(rank, start.real.dtype)
    found = _Found(values, jnp.zeros_like(start[:, :rank]), zero, values[0], zero)
    found = lax.while_loop(lambda found: found.locked < rank, lock_more, found)
    order = jnp.argsort(-found.values)
    return found.values[order], found.vectors[:, order], found.residual
