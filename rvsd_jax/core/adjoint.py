"""Stage 1: the adjoint operator A(D, E) = (B_i D − E B_i)_i."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Inexact

from rvsd_jax.backend.compiling import quick_jit
from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.options import check_operators
from rvsd_jax.linalg import stacks, whitening
from rvsd_jax.linalg.arrays import is_traced
from rvsd_jax.linalg.checks import positive_integer
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.linalg.shapes import Integer, OnU, OnV, Operators, Stack
from rvsd_jax.linalg.whitening import Frame

_whiten = quick_jit(whitening.whiten, static_argnums=1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AdjointOperator:
    """The linear map (D, E) ↦ (B_i D − E B_i)_i, applied without forming its matrix.

    Call it with D of shape (dim U, dim U) and E of shape (dim V, dim V).

    Attributes:
        stack: The operators, with shape (dim V, m, dim U).
        frame: How to undo the whitening, or None if there was none.
    """

    stack: Stack = field(repr=False)
    frame: Frame | None = field(default=None, repr=False)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the dense form."""
        m, dim_u, dim_v = stacks.dimensions(self.stack)
        return m * dim_v * dim_u, dim_u**2 + dim_v**2

    @entry_point
    def __call__(self, d: OnU, e: OnV) -> Operators:
        """The residuals B_i D − E B_i, with shape (m, dim V, dim U)."""
        return stacks.to_operators(stacks.residual_map(self.stack, d, e))

    @entry_point
    def transpose(self, residuals: Operators) -> tuple[OnU, OnV]:
        """The Hermitian adjoint: (Σ B_iᴴ R_i, −Σ R_i B_iᴴ)."""
        return stacks.residual_map_transpose(self.stack, stacks.to_stack(residuals))

    @entry_point
    def gram(self) -> Inexact[Array, "u*u+v*v u*u+v*v"]:
        """AᴴA for the dense form, without forming that."""
        b, size = self.stack, self.shape[1]
        require_memory(4 * size**2, b.dtype, "the Gram matrix of the adjoint operator")
        eye_u, eye_v = stacks.identities(b)
        mixed = -stacks.kronecker_sum(b, b).reshape(eye_v.size, eye_u.size)
        on_d = jnp.kron(stacks.sum_inner(b, b), eye_u)
        on_e = jnp.kron(eye_v, stacks.sum_outer(b, b).T)
        return jnp.block([[on_d, mixed.T.conj()], [mixed, on_e]])

    @entry_point
    def dense(self) -> Inexact[Array, "m*v*u u*u+v*v"]:
        """The matrix that acts on D and E, flattened by rows and concatenated."""
        rows, columns = self.shape
        require_memory(2 * rows * columns, self.stack.dtype, "the dense adjoint operator")
        return stacks.residual_map_matrix(self.stack)


@entry_point
@maskable
def adjoint_operator(operators: ArrayLike, *, whiten: int | Integer = False) -> AdjointOperator:
    """The map (D, E) ↦ (B_i D − E B_i)_i, whose null space holds each pair of block projectors.

    That null space is the adjoint algebra.

    Args:
        operators: Shape (m, dim V, dim U), real or complex.
        whiten: Whether to change the bases of U and of V first, so that the hidden blocks are
            nearly orthogonal; :func:`eigen_split` changes them back. A number repeats that. If
            it is traced, it must be at least 1, and there is no reverse-mode derivative.

    Returns:
        An :class:`AdjointOperator` of shape (m · dim V · dim U, dim U² + dim V²).

    >>> adjoint = adjoint_operator(jnp.ones((4, 3, 2)))
    >>> adjoint.shape, bool(adjoint(jnp.eye(2), jnp.eye(3)).any())
    ((24, 13), False)
    """
    stack = stacks.to_stack(check_operators(operators))
    if is_traced(whiten):
        return AdjointOperator(*whitening.whiten(stack, jnp.asarray(whiten, jnp.int32)))
    if not whiten:
        return AdjointOperator(stack)
    return AdjointOperator(
        *_whiten(stack, 1 if whiten == 1 else positive_integer("whiten", whiten))
    )
