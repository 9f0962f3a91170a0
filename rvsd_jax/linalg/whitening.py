"""Whitening: changes of basis in U and V that even out the operators."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from rvsd_jax.linalg.arrays import matmul
from rvsd_jax.linalg.shapes import Integer, Matrix, OnU, OnV, Scalar, Stack
from rvsd_jax.linalg.stacks import identities, sum_outer, whiten_u, whiten_v


class Frame(NamedTuple):
    """The maps that carry vectors from whitened coordinates to the given ones.

    Attributes:
        u: Shape (dim U, dim U), upper triangular.
        v: Shape (dim V, dim V), lower triangular. The whitened operators are v⁻¹ · B_i · u.
    """

    u: OnU
    v: OnV


def whiten(stack: Stack, passes: int | Integer = 1) -> tuple[Stack, Frame]:
    """Whiten U, then V, so that the stack has orthonormal rows.

    One pass leaves the hidden blocks close to orthogonal. Passes to convergence would blow up the
    noise whenever the blocks differ in shape. A traced number has no reverse-mode derivative.
    """

    def once(stack: Stack) -> tuple[Stack, Frame]:
        half, u_map = whiten_u(stack)
        full, _ = whiten_v(half)
        return full, Frame(u_map, sum_outer(half, full))

    def again(_: object, state: tuple[Stack, Frame]) -> tuple[Stack, Frame]:
        (white, step), frame = once(state[0]), state[1]
        return white, Frame(matmul(frame.u, step.u), matmul(frame.v, step.v))

    if isinstance(passes, int) and passes == 1:
        return once(stack)
    return lax.fori_loop(0, passes, again, (stack, Frame(*identities(stack))))


def balance(*maps: Matrix) -> Scalar:
    """The least ratio of two diagonal entries in any of these triangular whitening maps."""
    diagonals = [jnp.abs(jnp.diagonal(lax.stop_gradient(x))) for x in maps]
    return jnp.min(jnp.stack([jnp.min(x) / jnp.max(x) for x in diagonals]))
