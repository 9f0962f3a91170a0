"""Top singular vectors by block Lanczos iteration with thick restarts.

Only products with the matrix touch the data, so sharded input stays where it is: a step keeps
O(n k) numbers and reduces O(n k) across the devices.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import abs2, cross, dagger, epsilon, matmul, safe_divide
from rvsd_jax.lowrank.maps import Map

_WINDOW = 4
_KEPT = 2
_POLISHING_STEPS = 40


def block_width(rank: int) -> int:
    return rank + max(4, rank // 5)


def fits_window(rank: int, n: int) -> bool:
    """Whether a space of dimension n has room for the Krylov basis."""
    return (_WINDOW + 1) * block_width(rank) <= n


def _norms(x: Array) -> Array:
    return jnp.sqrt(jnp.sum(abs2(x), axis=0))


class _State(NamedTuple):
    basis: Array
    images: Array
    block: Array
    filled: Array
    values: Array
    vectors: Array
    errors: Array
    steps: Array


def right_vectors(
    a: Map, rank: int, start: Array, tol: float, max_steps: int
) -> tuple[Array, Array, Array]:
    """Singular values, right vectors, and the largest residual over its value, without derivatives.

    A value so small that rounding hides its residual counts as converged.
    """
    n, width = start.shape
    size, eps = _WINDOW * width, epsilon(start)
    start = lapack.qr(start)[0]
    first = lax.stop_gradient(a(start))
    scale = jnp.maximum(jnp.max(jnp.abs(first)), jnp.finfo(first.dtype).tiny)
    # Products with an implicit mean are rounded on the scale of the mean.
    offset = 0 if a.mean is None else jnp.linalg.norm(a.mean / scale) * a.shape[0] ** 0.5
    offset = lax.stop_gradient(offset)

    def forward(x: Array) -> Array:
        return lax.stop_gradient(a(x)) / scale

    def backward(y: Array) -> Array:
        return lax.stop_gradient(a.adjoint(y)) / scale

    def extend(state: _State, image: Array) -> _State:
        corner = (0 * state.filled, state.filled * width)
        basis = lax.dynamic_update_slice(state.basis, state.block, corner)
        images = lax.dynamic_update_slice(state.images, image, corner)
        used = jnp.arange(size) < (state.filled + 1) * width
        small = cross(basis, images)
        values, rotation = lapack.eigh(small - jnp.diag(~used * (jnp.trace(small).real + 1)))
        values, rotation = values[::-1], rotation[:, ::-1][:, : _KEPT * width]
        vectors, moved = matmul(basis, rotation), matmul(images, rotation)
        errors = _norms(moved[:, :rank] - vectors[:, :rank] * values[None, :rank])
        # The second pass also repairs the arbitrary columns that complete a dependent block.
        block = image
        for _ in range(2):
            block = lapack.qr(block - matmul(basis, cross(basis, block)))[0]
            block = block + eps * start
        block = lapack.qr(block - matmul(basis, cross(basis, block)))[0]
        full, padding = state.filled + 1 == _WINDOW, ((0, 0), (0, size - _KEPT * width))
        return _State(
            jnp.where(full, jnp.pad(vectors, padding), basis),
            jnp.where(full, jnp.pad(moved, padding), images),
            block,
            jnp.where(full, _KEPT, state.filled + 1),
            jnp.maximum(values[:rank], 0),
            vectors[:, :width],
            errors,
            state.steps + 1,
        )

    def unfinished(state: _State) -> Array:
        top = state.values[0]
        floor = 30 * eps * (top + offset * jnp.sqrt(top))
        return jnp.any(state.errors > tol * state.values + floor) & (state.steps < max_steps)

    zeros, zero = jnp.zeros((n, size), start.dtype), jnp.int32(0)
    blank = jnp.zeros(rank, start.real.dtype)
    state = extend(
        _State(zeros, zeros, start, zero, blank, start, blank, zero), backward(first / scale)
    )
    state = lax.while_loop(unfinished, lambda x: extend(x, backward(forward(x.block))), state)

    # AᴴA hides values below the root of epsilon. Subspace iteration on graded columns finds them.
    def polish(carry: Any) -> Any:
        *_, block, number = carry
        image = forward(block)
        lengths = _norms(image)
        unit = safe_divide(image, lengths[None])
        squares, axes = lapack.eigh(cross(unit, unit))
        root = jnp.sqrt(jnp.maximum(squares, 0))[:, None] * dagger(axes) * lengths[None]
        _, values, rows = lapack.svd(root)
        vectors = matmul(block, dagger(rows))
        back = backward(safe_divide(matmul(image, dagger(rows)), values[None]))
        apart = back - matmul(vectors, cross(vectors, back))
        floor = 100 * eps * (values[0] + offset)
        errors = safe_divide(jnp.maximum(_norms(apart) - floor, 0), values)
        residual = jnp.max(jnp.where(values > floor, errors, 0)[:rank])
        return values[:rank], vectors, residual, lapack.qr(back)[0], number + 1

    blur = jnp.maximum(state.errors, 30 * eps * state.values[0])
    residual = jnp.max(jnp.where(state.values[0] > 0, blur / state.values, 0))
    values, vectors, residual, _, _ = lax.while_loop(
        lambda carry: (carry[2] > tol) & (carry[4] < _POLISHING_STEPS),
        polish,
        (jnp.sqrt(state.values), state.vectors, residual, state.vectors, zero),
    )
    return values * scale, vectors[:, :rank], residual + 0 * jnp.sum(state.errors)
