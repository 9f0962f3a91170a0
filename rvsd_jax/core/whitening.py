"""Whitening: changes of basis in U and V that even out the operators."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.linalg.arrays import matmul
from rvsd_jax.linalg.stacks import sum_outer, whiten_u, whiten_v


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
