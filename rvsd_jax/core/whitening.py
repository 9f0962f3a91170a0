"""Whitening: changes of basis in U and V that even out the operators."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.linalg.arrays import cross, dagger, matmul
from rvsd_jax.linalg.factors import orthonormalize


def to_stack(operators: Array) -> Array:
    """Swap between (m, dim V, dim U) and the stack layout (dim V, m, dim U).

    In a stack, a product on either side of all the operators is one matrix product.
    """
    return jnp.swapaxes(operators, -3, -2)


def tall(stack: Array) -> Array:
    """All the operators' rows, as one matrix with dim U columns."""
    return stack.reshape(-1, stack.shape[-1])


def wide(stack: Array) -> Array:
    """The operators side by side, as one matrix with dim V rows."""
    return stack.reshape(stack.shape[0], -1)


def times(stack: Array, right: Array) -> Array:
    """The stack of B_i · right."""
    return matmul(tall(stack), right).reshape(*stack.shape[:2], -1)


def premultiply(left: Array, stack: Array) -> Array:
    """The stack of left · B_i."""
    return matmul(left, wide(stack)).reshape(-1, *stack.shape[1:])


def project(columns: Array, stack: Array) -> Array:
    """The stack of columnsᴴ · B_i."""
    return cross(columns, wide(stack)).reshape(-1, *stack.shape[1:])


def sum_inner(a: Array, b: Array) -> Array:
    """Σ A_iᴴ B_i for two stacks."""
    return cross(tall(a), tall(b))


def sum_outer(a: Array, b: Array) -> Array:
    """Σ A_i B_iᴴ for two stacks."""
    return matmul(wide(a), dagger(wide(b)))


def on_blocks(stack: Array, u_labels: Array, v_labels: Array) -> Array:
    """The stack with its entries off the blocks set to zero."""
    return jnp.where(v_labels[:, None, None] == u_labels[None, None, :], stack, 0)


def whiten_u(stack: Array) -> tuple[Array, Array]:
    """The stack B_i W with Σ (B_i W)ᴴ (B_i W) = I, and W."""
    basis, transform = orthonormalize(tall(stack))
    return basis.reshape(stack.shape), transform


def whiten_v(stack: Array) -> tuple[Array, Array]:
    """The stack W B_i with Σ (W B_i)(W B_i)ᴴ = I, and W."""
    basis, transform = orthonormalize(dagger(wide(stack)))
    return dagger(basis).reshape(stack.shape), dagger(transform)


class Frame(NamedTuple):
    """The maps that carry vectors of U and of V from whitened coordinates to the given ones."""

    u: Array
    v: Array


def whiten(stack: Array) -> tuple[Array, Frame]:
    """Whiten U, then V, so that the stack has orthonormal rows.

    This leaves the hidden blocks close to orthogonal. Repeating it to convergence would blow
    up the noise whenever the blocks differ in shape.
    """
    half, u_map = whiten_u(stack)
    full, _ = whiten_v(half)
    return full, Frame(u_map, sum_outer(half, full))


def whiten_repeatedly(stack: Array, passes: Array) -> tuple[Array, Frame]:
    """Whiten a traced number of times, without derivatives."""

    def once(_: Array, state: tuple[Array, Frame]) -> tuple[Array, Frame]:
        (white, step), frame = whiten(state[0]), state[1]
        return white, Frame(matmul(frame.u, step.u), matmul(frame.v, step.v))

    start = Frame(*(jnp.eye(n, dtype=stack.dtype) for n in stack.shape[::-2]))
    return lax.fori_loop(0, passes, once, (stack, start))


def balance(*maps: Array) -> Array:
    """The least ratio of two diagonal entries in any of these triangular whitening maps."""
    diagonals = [jnp.abs(jnp.diagonal(lax.stop_gradient(x))) for x in maps]
    return jnp.min(jnp.stack([jnp.min(x) / jnp.max(x) for x in diagonals]))
