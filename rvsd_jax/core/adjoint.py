"""Stage 1: the adjoint operator A(D, E) = (B_i D − E B_i)_i."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core import whitening
from rvsd_jax.core.options import check_operators
from rvsd_jax.core.whitening import Frame
from rvsd_jax.linalg.arrays import einsum
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.linalg.stacks import premultiply, sum_inner, sum_outer, times, to_stack


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AdjointOperator:
    """The linear map (D, E) ↦ (B_i D − E B_i)_i, applied without forming its matrix."""

    stack: Array = field(repr=False)
    """The operators, with shape (dim V, m, dim U)."""
    frame: Frame | None = field(default=None, repr=False)
    """How to undo the whitening, if there was any."""

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the dense form."""
        dim_v, m, dim_u = self.stack.shape[-3:]
        return m * dim_v * dim_u, dim_u**2 + dim_v**2

    @entry_point
    def __call__(self, d: Array, e: Array) -> Array:
        """The residuals B_i D − E B_i, with shape (m, dim V, dim U)."""
        return to_stack(times(self.stack, d) - premultiply(e, self.stack))

    @entry_point
    def transpose(self, residuals: Array) -> tuple[Array, Array]:
        """The Hermitian adjoint: (Σ B_iᴴ R_i, −Σ R_i B_iᴴ)."""
        stack = to_stack(residuals)
        return sum_inner(self.stack, stack), -sum_outer(stack, self.stack)

    @entry_point
    def gram(self) -> Array:
        """AᴴA for the dense form, without forming that."""
        b, size = self.stack, self.shape[1]
        require_memory(4 * size**2, b.dtype, "the Gram matrix of the adjoint operator")
        eye_v, eye_u = (jnp.eye(n, dtype=b.dtype) for n in b.shape[::2])
        mixed = -einsum("pia,qib->pqab", b.conj(), b).transpose(2, 3, 0, 1)
        mixed = mixed.reshape(eye_u.size, eye_v.size)
        on_d, on_e = jnp.kron(sum_inner(b, b), eye_u), jnp.kron(eye_v, sum_outer(b, b).T)
        return jnp.block([[on_d, mixed], [mixed.T.conj(), on_e]])

    @entry_point
    def dense(self) -> Array:
        """The matrix that acts on D and E, flattened by rows and concatenated."""
        rows, columns = self.shape
        require_memory(2 * rows * columns, self.stack.dtype, "the dense adjoint operator")
        eye_v, eye_u = (jnp.eye(n, dtype=self.stack.dtype) for n in self.stack.shape[::2])
        on_d = einsum("aib,cd->iacbd", self.stack, eye_u).reshape(rows, -1)
        on_e = einsum("ab,dic->iacbd", eye_v, self.stack).reshape(rows, -1)
        return jnp.concatenate([on_d, -on_e], axis=1)


@entry_point
@maskable
def adjoint_operator(operators: ArrayLike, *, whiten: bool = False) -> AdjointOperator:
    """The adjoint operator of ``operators``, an array of shape (m, dim V, dim U).

    Its null space, the adjoint algebra, holds each pair of block projectors. With ``whiten``
    it belongs to the whitened operators, and the later stages undo the change of basis.
    """
    stack = to_stack(check_operators(operators))
    return AdjointOperator(*whitening.whiten(stack)) if whiten else AdjointOperator(stack)
