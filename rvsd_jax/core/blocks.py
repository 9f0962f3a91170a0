"""The one record for bases whose columns are labelled by block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Inexact, Int

from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.linalg.arrays import is_traced, matmul, rounding_level
from rvsd_jax.linalg.factors import left_inverse, orthonormalize
from rvsd_jax.linalg.inputs import as_argument
from rvsd_jax.linalg.labels import arrange, size_labels
from rvsd_jax.linalg.shapes import Flag, Labels, Matrix, Operators, Sizes

Subspaces = Sequence[Any] | Array | np.ndarray
"""A basis of each block: a list of matrices, or an array with one in each slice."""


def as_columns(a: Any) -> Matrix:
    """A basis as a matrix; a vector stands for one column. It may still be on the host."""
    array = as_argument(a, "a basis")
    array = array[:, None] if array.ndim == 1 else array
    if array.ndim != 2 or not 0 < array.shape[1] <= array.shape[0]:
        raise ValueError(
            f"a basis must be a matrix of independent columns, but this has shape {array.shape}"
        )
    return array


def independent_basis(a: Matrix, labels: Labels | None = None) -> Matrix:
    """Orthonormal columns; NaN if the given ones are dependent, and so span no one subspace."""
    a = a / lax.stop_gradient(jnp.max(jnp.abs(a), axis=0, keepdims=True))
    basis, transform = orthonormalize(a, labels)
    independent = jnp.max(jnp.abs(transform)) * rounding_level(a) < 1
    return basis * jnp.where(independent, 1, jnp.nan).astype(a.dtype)


@jax.jit
def joined(bases: list[Matrix]) -> tuple[Matrix, Labels]:
    """The bases side by side, each orthonormal, and their labels."""
    if len({len(basis) for basis in bases}) != 1:
        raise ValueError(f"the bases must lie in one space, not {[b.shape for b in bases]}")
    labels = jnp.asarray(np.repeat(np.arange(len(bases)), [b.shape[1] for b in bases]), jnp.int32)
    if len({basis.shape for basis in bases}) == 1:
        return jnp.hstack(jax.vmap(independent_basis)(jnp.stack(bases))), labels
    return independent_basis(jnp.hstack(bases), labels), labels


def _over_batch(function: Callable[[Array, Array], Array], basis: Matrix, labels: Labels) -> Array:
    function = entry_point(maskable(function))  # Inside the batch, where each trial fails alone.
    for _ in range(basis.ndim - 2):
        function = jax.vmap(function)
    return function(basis, labels)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Blocks:
    """Direct sums U = ⊕U_j and V = ⊕V_j. Splits, decompositions and instances all are these.

    Attributes:
        u_basis: Shape (dim U, dim U), or taller if U lies in a larger space. The columns are
            grouped by block, and orthonormal within each block.
        u_labels: Shape (dim U,). The block number of each column of ``u_basis``, ascending.
        v_basis: Like ``u_basis``, for V.
        v_labels: Like ``u_labels``, for V.
        num_blocks: The number s of blocks, static.
        dims: The static (dim U_j, dim V_j) pairs, or None if only the labels hold them.
    """

    u_basis: Inexact[Array, "rows_u u"] = field(repr=False)
    u_labels: Int[Array, " u"] = field(repr=False)
    v_basis: Inexact[Array, "rows_v v"] = field(repr=False)
    v_labels: Int[Array, " v"] = field(repr=False)
    num_blocks: int = field(metadata={"static": True})
    dims: Sizes | None = field(metadata={"static": True})

    @staticmethod
    @entry_point
    def from_subspaces(u_subspaces: Subspaces, v_subspaces: Subspaces) -> Blocks:
        """Blocks from any basis of each U_j and of each V_j.

        Args:
            u_subspaces: s matrices of independent columns; a vector stands for one column.
            v_subspaces: s such matrices, in the same order.

        Returns:
            :class:`Blocks` with the same spans, in the same order.

        >>> Blocks.from_subspaces([[1, 0], [1, 1]], [[2, 0], [0, 1]]).dims
        ((1, 1), (1, 1))
        """
        u, v = ([as_columns(x) for x in side] for side in (u_subspaces, v_subspaces))
        if not u or len(u) != len(v):
            raise ValueError(f"each block needs a basis in U and in V, not {len(u)} and {len(v)}")
        sizes = tuple((a.shape[1], b.shape[1]) for a, b in zip(u, v, strict=True))
        (u_basis, u_labels), (v_basis, v_labels) = joined(u), joined(v)
        return Blocks(u_basis, u_labels, v_basis, v_labels, len(sizes), sizes)

    @property
    @entry_point
    def sizes(self) -> Int[Array, "s 2"]:
        """The (dim U_j, dim V_j) pairs, as an array of shape (s, 2)."""
        numbers = jnp.arange(self.num_blocks)
        counts = [
            jnp.sum(jnp.equal(*jnp.broadcast_arrays(labels[..., None], numbers)), axis=-2)
            for labels in (self.u_labels, self.v_labels)
        ]
        return jnp.stack(counts, axis=-1)

    @property
    def u_projectors(self) -> Inexact[Array, "s rows_u rows_u"]:
        """The projector onto each U_j along the other blocks and along U's complement."""
        return _over_batch(self._projectors, self.u_basis, self.u_labels)

    @property
    def v_projectors(self) -> Inexact[Array, "s rows_v rows_v"]:
        """The projector onto each V_j along the other blocks and along V's complement."""
        return _over_batch(self._projectors, self.v_basis, self.v_labels)

    def u_subspaces(self) -> list[Matrix]:
        """An orthonormal basis of each U_j. Under jit or vmap this needs ``dims``."""
        return self._subspaces(self.u_basis, self.u_labels, 0)

    def v_subspaces(self) -> list[Matrix]:
        """An orthonormal basis of each V_j. Under jit or vmap this needs ``dims``."""
        return self._subspaces(self.v_basis, self.v_labels, 1)

    def _projectors(self, basis: Matrix, labels: Labels) -> Array:
        members = labels[None, None, :] == jnp.arange(self.num_blocks)[:, None, None]
        return matmul(basis[None] * members, left_inverse(basis))

    @entry_point
    def _subspaces(self, basis: Matrix, labels: Labels, side: int) -> list[Matrix]:
        if self.dims is not None:
            known = size_labels(self.dims)[side]
        elif is_traced(labels) or labels.ndim > 1:
            raise ValueError(
                "block sizes are not static under jit or in a batch: pass dims to decompose, or "
                "use the bases with their labels"
            )
        else:
            known = np.asarray(labels)
        ends = np.searchsorted(known, np.arange(1, self.num_blocks))
        return jnp.split(basis, ends, axis=-1)


def as_blocks(given: Any, name: str) -> Blocks:
    """Blocks as they are, or from the pair (u_subspaces, v_subspaces)."""
    return given if isinstance(given, Blocks) else Blocks.from_subspaces(*as_pair(given, name))


def as_pair(given: Any, name: str) -> tuple[Subspaces, Subspaces]:
    """Require the pair (u_subspaces, v_subspaces)."""
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    if not is_pair or not all(
        isinstance(x, tuple | list) or getattr(x, "ndim", 0) == 3 for x in given
    ):
        raise ValueError(
            f"{name} must be a Split, a Decomposition, or the pair (u_subspaces, v_subspaces) of "
            "two lists with a basis of each block"
        )
    return given[0], given[1]


def check_fit(operators: Operators, blocks: Blocks) -> None:
    """Require bases that lie in the operators' spaces, with a label for each column."""
    held = blocks.v_basis.shape[:-1] + blocks.u_basis.shape[:-1]
    if operators.shape[1:] != held:
        raise ValueError(
            f"the operators have shape {operators.shape}, but the bases fit (m, *{held})"
        )
    sides = (blocks.u_basis, blocks.u_labels), (blocks.v_basis, blocks.v_labels)
    if any(np.shape(labels) != basis.shape[1:] for basis, labels in sides):
        raise ValueError("the bases need one label for each column")


def in_order[SomeBlocks: Blocks](
    blocks: SomeBlocks, sizes: Sizes | None
) -> tuple[SomeBlocks, Array, Array, Flag]:
    """The blocks in the order of ``sizes``, or else from small to large. Ties keep their order.

    Also returns the permutations of the columns of U and of V, and whether the sizes match.
    """
    ranks_u, ranks_v = blocks.sizes.T
    totals = len(blocks.u_labels), len(blocks.v_labels)
    slots, u_labels, v_labels, sizes_match = arrange(ranks_u, ranks_v, None, totals, sizes)
    u_order, v_order = (jnp.argsort(slots[x]) for x in (blocks.u_labels, blocks.v_labels))
    ordered = replace(
        blocks,
        u_basis=blocks.u_basis[:, u_order],
        u_labels=u_labels,
        v_basis=blocks.v_basis[:, v_order],
        v_labels=v_labels,
        dims=sizes,
    )
    return ordered, u_order, v_order, sizes_match
