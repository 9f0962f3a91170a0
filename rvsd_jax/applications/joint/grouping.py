"""Gathering 1 × 1 blocks into larger ones, by the couplings that remain between them.

A joint diagonaliser that cannot finish leaves its misfit inside the true blocks (Cardoso 1998).
"""

import jax.numpy as jnp
import numpy as np
import scipy.cluster.hierarchy
from jax import Array, lax
from jaxtyping import Int

from rvsd_jax.applications.joint.criteria import Criterion, Pham, Table
from rvsd_jax.linalg.arrays import abs2, epsilon, matmul, rounding_level, safe_divide
from rvsd_jax.linalg.shapes import Labels

_MARGIN = 1.25


def couplings(criterion: Criterion) -> Table:
    """How far each pair of columns is from being diagonal, whatever their scales."""
    squares = abs2(criterion.weighted())
    if isinstance(criterion, Pham):  # The criterion of the pair alone.
        correlations = jnp.minimum(2 * squares.shape[1] * squares, 1 - epsilon(squares))
        coupling = -jnp.mean(jnp.log1p(-correlations), axis=1)
    else:
        energy = jnp.sum(squares, axis=1)
        energy += energy.T
        # A column's misfit counts toward its size, as the diagonal of a skew matrix is zero.
        sizes = jnp.sqrt(jnp.sum(energy, axis=0))
        coupling = safe_divide(energy, jnp.outer(sizes, sizes))
    return jnp.where(jnp.eye(len(coupling), dtype=bool), 0, (coupling + coupling.T) / 2)


def _grow(coupling: Table, sizes: tuple[int, ...]) -> Labels:
    """Fill the blocks from the largest. Each is grown from every seed, and the best one is kept.

    The best has the least coupling to the rest beside the weakest link that it was grown by, so
    exact components win over unions of smaller ones.
    """
    n, order = len(coupling), np.argsort(sizes, kind="stable")[::-1].astype(np.int32)
    seeds = jnp.eye(n, dtype=bool)

    def fill(labels: Labels, block: tuple[Array, Array]) -> tuple[Labels, None]:
        number, size = block
        free = labels < 0

        def add(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            members, links, weakest = state
            offers = jnp.where(free & ~members, links, -1)
            new = jnp.argmax(offers, axis=1)
            weakest = jnp.minimum(weakest, jnp.max(offers, axis=1))
            return members | seeds[new], links + coupling[new], weakest

        strongest = jnp.full(n, jnp.max(coupling))
        members, links, weakest = lax.fori_loop(1, size, add, (seeds, coupling, strongest))
        cut = jnp.sum(jnp.where(free & ~members, links, 0), axis=1)
        score = (cut + epsilon(cut) ** 2 * strongest) / weakest
        best = jnp.argmin(jnp.where(free, jnp.nan_to_num(score), jnp.inf))
        return jnp.where(members[best], number, labels), None

    blocks = jnp.asarray(order), jnp.asarray(sizes, jnp.int32)[order]
    return lax.scan(fill, jnp.full(n, -1, jnp.int32), blocks)[0]


def _exchange(coupling: Table, labels: Labels) -> Labels:
    """Swap two columns between blocks for as long as that lowers the coupling between blocks."""

    def swap(state: tuple[Labels, Array]) -> tuple[Labels, Array]:
        labels = state[0]
        same = labels[:, None] == labels
        links = matmul(coupling, same.astype(coupling.dtype))
        moves = links - jnp.diagonal(links)[:, None]
        gains = jnp.where(same, 0, moves + moves.T - 2 * coupling)
        a, b = jnp.unravel_index(jnp.argmax(gains), gains.shape)
        better = gains[a, b] > rounding_level(gains) * jnp.sum(coupling)
        return jnp.where(better, labels.at[a].set(labels[b]).at[b].set(labels[a]), labels), better

    return lax.while_loop(lambda state: state[1], swap, (labels, jnp.asarray(True)))[0]


def group_by_sizes(coupling: Table, sizes: tuple[int, ...]) -> Int[Array, " n"]:
    """An order of the columns that leaves little coupling between blocks of these sizes."""
    return jnp.argsort(_exchange(coupling, _grow(coupling, sizes)))


def propose_sizes(coupling: np.ndarray, by_chance: np.ndarray) -> tuple[int, ...]:
    """Block sizes, largest first, from couplings and k ≥ 2 draws of what chance alone gives.

    Columns are linked if their coupling, beside its mean by chance, is above the largest that any
    draw has beside the others. If that links them all, the links are cut at their widest gap.
    """
    pairs = np.triu_indices(len(coupling), 1)
    # Couplings are squares of relative sizes, so this is their rounding error.
    seen, draws = (x[..., *pairs] + np.finfo(float).eps ** 2 for x in (coupling, by_chance))
    others = (1 - np.eye(len(draws))) @ draws / (len(draws) - 1)
    threshold, weakness = _MARGIN * np.max(draws / others), draws.mean(axis=0) / seen
    tree = scipy.cluster.hierarchy.linkage(weakness, "single")
    heights, cut = tree[:, 2], 1 / threshold
    if heights[-1] <= cut and len(heights) > 1:
        cut = heights[np.argmax(heights[1:] / heights[:-1])]
    labels = scipy.cluster.hierarchy.fcluster(tree, cut, "distance")
    return tuple(sorted(np.bincount(labels)[1:].tolist(), reverse=True))
