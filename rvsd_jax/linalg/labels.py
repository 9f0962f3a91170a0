"""Block numbers for the columns of a basis, where the sizes of the blocks may be traced."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from rvsd_jax.linalg.arrays import matmul
from rvsd_jax.linalg.shapes import Flag, Labels, Sizes


def size_labels(sizes: Sizes) -> tuple[np.ndarray, np.ndarray]:
    """The block number of each column of the bases of U and of V."""
    numbers = np.arange(len(sizes), dtype=np.int32)
    dims_u, dims_v = zip(*sizes, strict=True)
    return np.repeat(numbers, dims_u), np.repeat(numbers, dims_v)


def rank_of(*keys: Array) -> Int[Array, " s"]:
    """Each entry's place when sorted by the first key, then the next, and so on."""
    index = jnp.arange(len(keys[0]))
    before = index[None, :] < index[:, None]
    for key in reversed(keys):
        before = (key[None, :] < key[:, None]) | ((key[None, :] == key[:, None]) & before)
    return jnp.sum(before, axis=1, dtype=jnp.int32)


def arrange(
    ranks_u: Int[Array, " s"],
    ranks_v: Int[Array, " s"],
    diagonals: Float[Array, "s u"] | None,
    totals: tuple[int, int],
    sizes: Sizes | None,
) -> tuple[Int[Array, " s"], Labels, Labels, Flag]:
    """Number the blocks: each one's number, the column labels, and whether ``sizes`` fit.

    Blocks of equal size are ordered by where the ``diagonals`` of their projectors lie, so the
    order does not depend on the key, and input that is already block diagonal keeps its own.
    ``totals`` are dim U and dim V.
    """
    keys = [ranks_u, ranks_v]
    if diagonals is not None:
        position = matmul(diagonals, jnp.arange(totals[0], dtype=diagonals.dtype) ** 1.1)
        keys.append(jnp.nan_to_num(position))
    slots = rank_of(*keys)
    if sizes is not None:
        slots = jnp.asarray(sorted(range(len(sizes)), key=sizes.__getitem__), jnp.int32)[slots]
        u_labels, v_labels = map(jnp.asarray, size_labels(sizes))
        asked = jnp.asarray(sizes, jnp.int32)[slots]
        return slots, u_labels, v_labels, jnp.all(asked == jnp.stack([ranks_u, ranks_v], axis=1))

    def labels(ranks: Array, dim: int) -> Labels:
        ends = jnp.sum(jnp.where(slots[None, :] <= slots[:, None], ranks[None, :], 0), axis=1)
        return jnp.sum(ends[None, :] <= jnp.arange(dim)[:, None], axis=1, dtype=jnp.int32)

    return slots, labels(ranks_u, totals[0]), labels(ranks_v, totals[1]), jnp.asarray(True)
