"""Proved lower bounds on the least singular value of (X, Y) ↦ (L_i X − Y R_i)_i.

L and R are diagonal blocks of one stack. Blocks of like size are padded to one shape, so that few
shapes are compiled, and so that the sizes may be traced.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Int

from rvsd_jax.linalg.arrays import einsum, safe_sqrt
from rvsd_jax.linalg.shapes import Flag, Scalar, Sizes
from rvsd_jax.linalg.stacks import dimensions, sum_inner, sum_outer
from rvsd_jax.theory import enclosure
from rvsd_jax.theory.enclosure import Ball, exact, frobenius_norm, round_down, round_up


class Group(NamedTuple):
    """Blocks that share a padded shape, as (columns, rows); and the same for their complements."""

    numbers: tuple[int, ...]
    shape: tuple[int, int]
    complement: tuple[int, int]


def groups(sizes: Sizes | None, count: int, dim_u: int, dim_v: int) -> tuple[Group, ...]:
    """Sizes up to 4, up to 8, up to 16 and so on; or, if they are unknown, room for any."""
    if sizes is None:
        largest = max(dim_u - count + 1, 1), max(dim_v - count + 1, 1)
        return (Group(tuple(range(count)), largest, (dim_u - 1, dim_v - 1)),)
    table = np.maximum(sizes, 1)
    octaves = np.ceil(np.log2(np.maximum(table.max(axis=1), 4)))
    found = []
    for octave in np.unique(octaves):
        numbers = np.flatnonzero(octaves == octave)
        (low_u, low_v), (high_u, high_v) = table[numbers].min(0), table[numbers].max(0)
        rest = max(dim_u - int(low_u), 1), max(dim_v - int(low_v), 1)
        found.append(Group(tuple(numbers.tolist()), (int(high_u), int(high_v)), rest))
    return tuple(found)


def laid_out(layout: tuple[Group, ...], sizes: Int[Array, "s 2"], totals: tuple[int, ...]) -> Flag:
    """Whether blocks of these sizes are nonzero, fill U and V, and fit in their padded shapes."""
    rest, holds = np.array(totals) - sizes, [sizes.sum(axis=0) == np.array(totals), sizes > 0]
    for group in layout:
        numbers = np.array(group.numbers)
        holds += [
            sizes[numbers] <= np.array(group.shape),
            rest[numbers] <= np.array(group.complement),
        ]
    return jnp.all(jnp.concatenate([x.ravel() for x in holds]))


def unknowns(left: tuple[int, int], right: tuple[int, int]) -> int:
    """The number of entries in X and Y, for blocks of these padded shapes."""
    return left[0] * right[0] + left[1] * right[1]


class Window(NamedTuple):
    """A block of a stack padded with zeros, and which of its columns and rows are the block's."""

    block: Ball
    columns: Bool[Array, " columns"]
    rows: Bool[Array, " rows"]


def window(
    stack: Ball, columns: Bool[Array, " u"], rows: Bool[Array, " v"], shape: tuple[int, int]
) -> Window:
    """The marked columns and rows, moved to the front of a block of this shape."""
    on_u, on_v = (jnp.argsort(~x)[:n] for x, n in zip((columns, rows), shape, strict=True))
    columns, rows = columns[on_u], rows[on_v]
    inside = rows[:, None, None] & columns
    return Window(stack.map(lambda x: jnp.where(inside, x[on_v][:, :, on_u], 0)), columns, rows)


def separation(left: Window, right: Window, same: Flag | bool = False) -> Scalar:
    """A lower bound on the least singular value for all blocks in the balls; 0 if none is proved.

    If the two are the ``same`` block, it is over (X, Y) orthogonal to the null vector (I, I).
    """
    a, b = left.block.mid, right.block.mid
    (m, a_columns, a_rows), (_, b_columns, b_rows) = dimensions(a), dimensions(b)
    mixed = -einsum("aib,cid->bdac", a.conj(), b).reshape(a_columns * b_columns, -1)
    on_x = jnp.kron(sum_inner(a, a), jnp.eye(b_columns, dtype=a.dtype))
    on_y = jnp.kron(jnp.eye(a_rows, dtype=a.dtype), sum_outer(b, b).T)
    gram = jnp.block([[on_x, mixed], [mixed.T.conj(), on_y]])

    def flat(x: Array, y: Array) -> Array:
        return jnp.concatenate([x.ravel(), y.ravel()])

    # Lift the null vector and the padding to ``top``, which no eigenvalue exceeds.
    top = lax.stop_gradient(frobenius_norm(exact(a)) ** 2 + frobenius_norm(exact(b)) ** 2)
    used = flat(left.columns[:, None] & right.columns, left.rows[:, None] & right.rows)
    identity = flat(jnp.eye(a_columns, b_columns, dtype=bool), jnp.eye(a_rows, b_rows, dtype=bool))
    null = identity & used & same
    gram = gram + jnp.where(null[:, None] & null, top / jnp.maximum(jnp.sum(null), 1), 0)
    gram = jnp.where(used[:, None] & used, gram, top * jnp.eye(len(used), dtype=a.dtype))

    formed = 2 * enclosure.gamma(m * max(a_rows, b_columns), a) * top
    floor = round_down(safe_sqrt(enclosure.eigenvalue_floor(gram) - formed))
    moved = round_up(jnp.add(*(frobenius_norm(exact(x.block.radius)) for x in (left, right))))
    return jnp.where(floor > moved, round_down(floor - moved), 0)
