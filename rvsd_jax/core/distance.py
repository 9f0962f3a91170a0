"""Distances between subspaces, and matching estimated blocks to true ones."""

from collections.abc import Sequence
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from rvsd_jax.backend import cpu
from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.blocks import Blocks, Subspaces, as_columns, independent_basis, joined
from rvsd_jax.linalg.arrays import abs2, cross, matmul, safe_sqrt
from rvsd_jax.linalg.inputs import converts
from rvsd_jax.linalg.shapes import Labels, Matrix, PerBlock, Scalar
from rvsd_jax.linalg.spectra import eigenvalues, largest_eigenvalues, singular_values


def _compare(a: ArrayLike, b: ArrayLike) -> tuple[Matrix, Matrix, int]:
    """The smaller basis's parts along and across the larger space, and the excess dimension."""
    small, large = sorted((as_columns(a), as_columns(b)), key=lambda x: x.shape[1])
    if len(small) != len(large):
        raise ValueError(
            f"the subspaces lie in different spaces: {len(small)} and {len(large)} rows"
        )
    dtype = jnp.result_type(small, large)
    small, large = independent_basis(small.astype(dtype)), independent_basis(large.astype(dtype))
    along = cross(large, small)
    return along, small - matmul(large, along), large.shape[1] - small.shape[1]


@entry_point
@maskable
@converts("a", "b")
@jax.jit
def principal_angles(a: ArrayLike, b: ArrayLike) -> Float[Array, " angles"]:
    """The principal angles between two subspaces.

    Small angles come from sines and large ones from cosines, so all are accurate.

    Args:
        a: Shape (n, p): independent columns that span one subspace. A vector is one column.
        b: Shape (n, q): those of the other.

    Returns:
        Shape (min(p, q),), ascending, in radians. NaN if the columns are dependent.

    >>> jnp.degrees(principal_angles([1, 0], [1, 1])).round().tolist()
    [45.0]
    """
    along, across, _ = _compare(a, b)
    return jnp.arctan2(singular_values(across)[::-1], singular_values(along))


@entry_point
@maskable
@converts("a", "b")
@jax.jit
def subspace_distance(a: ArrayLike, b: ArrayLike) -> Scalar:
    """The sine of the largest principal angle between two subspaces.

    This is the spectral norm of the difference of their orthogonal projectors, so it is 1 for
    unequal dimensions. It has a kink at 0: train with :func:`squared_distance`.

    Args:
        a: Shape (n, p): independent columns that span one subspace. A vector is one column.
        b: Shape (n, q): those of the other.

    Returns:
        A scalar from 0 to 1, or NaN if the columns are dependent.

    >>> round(float(subspace_distance(jnp.array([1.0, 0.0]), jnp.array([1.0, 1.0]))), 4)
    0.7071
    """
    _, across, excess = _compare(a, b)
    return jnp.clip(singular_values(across)[0], min(excess, 1), 1)


@entry_point
@maskable
@converts("a", "b")
@jax.jit
def squared_distance(a: ArrayLike, b: ArrayLike) -> Scalar:
    """The squared chordal distance Σ sin²θ = ‖P_a − P_b‖_F² / 2, which is smooth everywhere.

    Args:
        a: Shape (n, p): independent columns that span one subspace. A vector is one column.
        b: Shape (n, q): those of the other.

    Returns:
        A scalar from 0 to (p + q) / 2, or NaN if the columns are dependent.

    >>> round(float(squared_distance([1, 0], [1, 1])), 4)
    0.5
    """
    _, across, excess = _compare(a, b)
    return jnp.sum(abs2(across)) + excess / 2


class Matching(NamedTuple):
    """A pairing of two sets of s blocks, in the order of the reference.

    Attributes:
        order: Shape (s,). Block j of the reference goes with block ``order[j]`` of the estimate.
        distances: Shape (s,). The :func:`subspace_distance` of each pair.
        squared: Shape (s,). The :func:`squared_distance` of each pair.
    """

    order: Int[Array, " s"]
    distances: PerBlock
    squared: PerBlock


class _Side(NamedTuple):
    """One basis with its labels, or a basis of each block and no labels."""

    bases: list[Matrix]
    labels: Labels | None

    def joined(self) -> tuple[Matrix, Labels]:
        return joined(self.bases) if self.labels is None else (self.bases[0], self.labels)


def _side(blocks: Any, side: str) -> tuple[_Side, int, int]:
    """The blocks, their number, and the size of the largest if that is static, or else 0."""
    if hasattr(blocks, "num_blocks"):
        basis, labels = (getattr(blocks, f"{side}_{x}") for x in ("basis", "labels"))
        sizes = [x[side == "v"] for x in getattr(blocks, "dims", None) or ()]
        return _Side([basis], labels), blocks.num_blocks, max(sizes, default=0)
    if not isinstance(blocks, Sequence) and getattr(blocks, "ndim", 0) != 3:
        raise ValueError("blocks must be a list or stack of bases, or a decomposition")
    bases = [as_columns(basis) for basis in blocks]
    return _Side(bases, None), len(bases), max((x.shape[1] for x in bases), default=0)


@entry_point
@maskable
def match_blocks(
    estimate: Blocks | Subspaces,
    reference: Blocks | Subspaces,
    *,
    side: str = "u",
) -> Matching:
    """Pair up two sets of blocks so that the summed squared chordal distance is least.

    Works under jit, vmap and grad.

    Args:
        estimate: A :class:`Decomposition`, a :class:`Split`, an :class:`Instance`, or a list or
            stack of s bases.
        reference: Likewise, with as many blocks in the same space.
        side: "u" compares the U_j, and "v" the V_j.

    Returns:
        A :class:`Matching`, whose arrays have shape (s,).

    >>> match_blocks([[0, 1], [1, 0.01]], [[1, 0], [0, 1]]).order.tolist()
    [1, 0]
    """
    if side not in ("u", "v"):
        raise ValueError(f'side must be "u" or "v", not {side!r}')
    (found, count, _), (true, other, widest) = _side(estimate, side), _side(reference, side)
    return _match(found, true, count, other, widest)


def _assignment(cost: Matrix) -> Int[Array, " s"]:
    """The column for each row that makes the total cost least."""
    count = len(cost)
    if count <= cpu.PERMUTATIONS_UP_TO:
        orders = np.array(list(permutations(range(count))), np.int32)
        chosen = np.eye(count, dtype=cost.dtype)[orders].reshape(len(orders), -1)
        return jnp.asarray(orders)[jnp.argmin(matmul(chosen, cost.ravel()))]
    from optax.assignment import hungarian_algorithm  # Importing optax takes half a second.

    rows, columns = hungarian_algorithm(cost)
    return jnp.zeros(count, jnp.int32).at[rows].set(columns.astype(jnp.int32))


def _squared_norms(a: Matrix, labels: Labels, count: int, widest: int) -> PerBlock:
    """The squared spectral norm of each group of columns."""
    numbers = jnp.arange(count)
    if not 0 < count * widest <= 2 * len(labels):  # Padding to one size would cost too much.
        return largest_eigenvalues(cross(a, a), labels, numbers)

    def padded(number: Array) -> Scalar:
        start = jnp.sum(labels < number)
        columns, own = (lax.dynamic_slice_in_dim(x, start, widest, -1) for x in (a, labels))
        columns = jnp.where(own[None] == number, columns, 0)
        return eigenvalues(cross(columns, columns))[-1]

    return jax.vmap(padded)(numbers)


@partial(jax.jit, static_argnums=(2, 3, 4))
def _match(found: _Side, true: _Side, count: int, other: int, widest: int) -> Matching:
    (a, a_labels), (b, b_labels) = found.joined(), true.joined()
    if count != other or a.shape[:-1] != b.shape[:-1] or a.ndim != 2:
        raise ValueError(
            f"cannot match {count} blocks with bases of shape {a.shape} to {other} with shape "
            f"{b.shape}; use jax.vmap for a batch"
        )
    dtype, numbers = jnp.result_type(a, b), jnp.arange(count)
    a, b, real = a.astype(dtype), b.astype(dtype), jnp.finfo(dtype).dtype
    in_a, in_b = ((x[None, :] == numbers[:, None]).astype(real) for x in (a_labels, b_labels))
    overlap = cross(a, b)
    cost = -matmul(matmul(in_b, abs2(overlap).T), in_a.T)
    order = _assignment(jnp.nan_to_num(lax.stop_gradient(cost)))

    across = b - matmul(a, jnp.where(a_labels[:, None] == order[b_labels][None, :], overlap, 0))
    excess = in_a.sum(axis=1)[order] - in_b.sum(axis=1)
    squared = matmul(in_b, jnp.sum(abs2(across), axis=0)) + excess / 2
    distances = safe_sqrt(_squared_norms(across, b_labels, count, widest))
    distances = jnp.clip(distances, jnp.minimum(jnp.abs(excess), 1), 1)
    return Matching(order, jnp.where(jnp.isnan(squared), jnp.nan, distances), squared)
