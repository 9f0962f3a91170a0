"""Products with block-diagonal stacks that skip most of their zeros.

Neighbouring blocks are packed into a few equal tiles, so the shapes stay static even when the
block sizes are traced.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from rvsd_jax.backend import cpu
from rvsd_jax.linalg.labels import size_labels
from rvsd_jax.linalg.shapes import Labels, Sizes, Stack
from rvsd_jax.linalg.stacks import diagonal_tiles, tile_products


class Axis(NamedTuple):
    """The packing of U or V: the index in each slot of each tile, and the slot of each index."""

    indices: Array
    slots: Array


class Tiling(NamedTuple):
    u: Axis
    v: Axis
    fits: Array
    """False if some tile overflows, so that the products must be dense."""

    def pack(self, stack: Stack) -> Array:
        """The tiles of a stack, with shape (tiles, rows, m, columns)."""
        return diagonal_tiles(stack, self.u.indices, self.v.indices)


def sandwich(a: Array, x: Array, b: Array, inner: Axis, outer: Axis) -> Array:
    """Σ_i A_i X B_iᴴ for packed stacks whose columns follow ``inner`` and rows ``outer``."""
    rows, columns = inner.indices[:, :, None, None], inner.indices[None, None]
    packed = x.at[rows, columns].get(mode="fill", fill_value=0)
    product = tile_products(a, packed, b)
    tile, place = jnp.divmod(outer.slots, outer.indices.shape[1])
    return product[tile[None, :], tile[:, None], place[:, None], place[None, :]]


def make_tiling(
    u_labels: Labels, v_labels: Labels, count: int, sizes: Sizes | None
) -> Tiling | None:
    """Pack blocks with sorted labels, or return None if that would save nothing."""
    dims = len(u_labels), len(v_labels)
    tiles = min(count, cpu.MOST_TILES, min(dims) // cpu.SMALLEST_TILE)
    if tiles < 2:
        return None

    def tile_numbers(labels: Array | np.ndarray, columns: Array | np.ndarray) -> Array | np.ndarray:
        """Each block goes to the tile in which the middle of its columns falls."""
        twice_middle = (columns[None, :] < labels[:, None]).sum(1) + (
            columns[None, :] <= labels[:, None]
        ).sum(1)
        return twice_middle * tiles // (2 * dims[0])

    if sizes is None:
        # Leave room for blocks of nearly equal size, and for one that straddles a boundary.
        share = 1.05 / tiles + (1 / count if count % tiles else 0)
        room = [int(np.ceil(share * dim)) for dim in dims]
    else:
        known = size_labels(sizes)
        room = [int(np.bincount(tile_numbers(labels, known[0])).max()) for labels in known]
    tiled, dense = (x[0] * x[1] * max(x) for x in (room, dims))
    if tiles**2 * tiled > cpu.TILED_WORK_SHARE * dense:
        return None

    axes, fits = [], jnp.asarray(True)
    for labels, capacity in zip((u_labels, v_labels), room, strict=True):
        numbers = jnp.asarray(tile_numbers(labels, u_labels))
        edges = jnp.sum(numbers[None, :] < jnp.arange(tiles + 1)[:, None], axis=1)
        indices = edges[:-1, None] + jnp.arange(capacity)[None, :]
        slots = numbers * capacity + jnp.arange(len(labels)) - edges[numbers]
        axes.append(Axis(jnp.where(indices < edges[1:, None], indices, len(labels)), slots))
        fits &= jnp.max(jnp.diff(edges)) <= capacity
    return Tiling(axes[0], axes[1], fits)
