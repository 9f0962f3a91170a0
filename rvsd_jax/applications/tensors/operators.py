"""From a tensor to operators, and from their blocks back to factors.

The modes are grouped into rows, columns and slices. Slice k of Σ_j a_j ⊗ b_j ⊗ c_j is
A diag(c_k) Bᵀ, so the V_j are the columns of A, and the U_j are those of the pseudo-inverse of Bᵀ.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Inexact

from rvsd_jax.applications.tensors import slices
from rvsd_jax.applications.tensors.model import Factors
from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.blocks import Blocks, check_fit
from rvsd_jax.core.result import Verdict
from rvsd_jax.core.status import Status, first_failure
from rvsd_jax.linalg.arrays import cross, einsum, epsilon, matmul
from rvsd_jax.linalg.factors import inverse, left_inverse
from rvsd_jax.linalg.shapes import Integer, Matrix, Operators, Sizes
from rvsd_jax.lowrank.dense import dominant_basis


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TensorOperators(Verdict):
    """A CP decomposition as a problem for :func:`decompose`, with one block for each term.

    Attributes:
        operators: Shape (slices, rows, columns). The tensor's own entries, with any missing ones
            estimated, so that their noise is the tensor's.
        domain: Shape (columns, rank). An orthonormal basis of U, the slices' dominant row space.
        codomain: Shape (rows, rank). The same for V, their dominant column space.
        status: ``RANK_DEFICIENT`` if U or V has fewer dimensions than the rank.
        shape: The tensor's, static.
    """

    operators: Operators = field(repr=False)
    domain: Inexact[Array, "u rank"] = field(repr=False)
    codomain: Inexact[Array, "v rank"] = field(repr=False)
    status: Integer
    shape: tuple[int, ...] = field(metadata={"static": True})

    @property
    def dims(self) -> Sizes:
        """The sizes of the blocks."""
        return ((1, 1),) * self.domain.shape[-1]

    @entry_point
    @maskable
    def recover(self, decomposition: Blocks) -> list[Array]:
        """The factors that a decomposition of these operators stands for.

        Returns:
            For each mode a matrix of shape (side, rank). The outer product of their j-th columns
            is the term of block j, and the terms add up to about the tensor.
        """
        check_fit(self.operators, decomposition)
        held = decomposition.num_blocks, decomposition.u_basis.shape, decomposition.v_basis.shape
        if held != (len(self.dims), self.domain.shape, self.codomain.shape):
            raise ValueError(
                f"the blocks must be {len(self.dims)} lines in the domain and codomain"
            )
        return _recover(self.operators, decomposition.u_basis, decomposition.v_basis, self.shape)


def _separate(columns: Matrix, sides: list[int]) -> Factors:
    """Factors whose Khatri–Rao product is nearest to the columns."""
    factors = []
    for side in sides[:-1]:
        matrices = columns.T.reshape(columns.shape[1], side, -1)
        factors.append(jax.vmap(lambda a: dominant_basis(a, 1)[0][:, 0])(matrices).T)
        columns = jnp.sum(factors[-1].T.conj()[:, :, None] * matrices, axis=1).T
    return [*factors, columns]


@partial(jax.jit, static_argnums=3)
def _recover(operators: Operators, u_basis: Matrix, a: Matrix, shape: tuple[int, ...]) -> Factors:
    b = left_inverse(u_basis).T
    # Least squares for the last factor is far less noisy than the blocks are.
    along = einsum("kir,ir->rk", matmul(operators, b.conj()), a.conj())
    c = matmul(inverse(cross(a, a) * cross(b, b)), along).T
    factors: dict[int, Array] = {}
    for group, columns in zip(slices.grouping(shape)[0], (a, b, c), strict=True):
        factors.update(zip(group, _separate(columns, [shape[n] for n in group]), strict=True))
    return [factors[mode] for mode in range(len(shape))]


def as_operators(tensor: Array) -> Operators:
    """The slices of a tensor of any order."""
    return jnp.moveaxis(slices.fold(tensor, slices.grouping(tensor.shape)[0]), 2, 0)


@partial(jax.jit, static_argnums=2)
def reduce_tensor(tensor: Array, mask: Array | None, rank: int) -> TensorOperators:
    """``tensor_operators`` for checked arguments."""
    groups = slices.grouping(tensor.shape)[0]
    folded = slices.fold(tensor, groups)
    known = None if mask is None else slices.fold(mask, groups)
    found = slices.compress(folded, known, (rank,) * 3)
    filled = folded if known is None else jnp.where(known, folded, found.expand())
    status = first_failure((Status.RANK_DEFICIENT, found.weakest > 100 * epsilon(tensor)))
    rows, columns, _ = found.bases
    return TensorOperators(jnp.moveaxis(filled, 2, 0), columns.conj(), rows, status, tensor.shape)


@entry_point
@maskable
def tensor_operators(tensor: Any, rank: int, *, mask: Any = None) -> TensorOperators:
    """The operators that :func:`cp` decomposes, with their U and V.

    Works under jit, vmap and grad.

    Args:
        tensor, mask: As in :func:`cp`.
        rank: The number of terms, static.

    Returns:
        :class:`TensorOperators`: ``operators`` of shape (slices, rows, columns), ``domain`` of
        shape (columns, rank), ``codomain`` of shape (rows, rank), and ``recover``.

    >>> import rvsd_jax as rv
    >>> truth = rv.planted_tensor(jax.random.key(0), (5, 4, 3), 2)
    >>> made = tensor_operators(truth.tensor, 2)
    >>> out = rv.decompose(made.operators, 2, domain=made.domain, codomain=made.codomain)
    >>> [factor.shape for factor in made.recover(out)]
    [(5, 2), (4, 2), (3, 2)]
    """
    array, known = slices.check_tensor(tensor, mask)
    return reduce_tensor(array, known, slices.check_rank(rank, array.shape))
