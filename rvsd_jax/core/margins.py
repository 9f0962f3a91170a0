"""The singular values of the adjoint operator that say whether the blocks are well defined."""

from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax import lax

from rvsd_jax.core.blocks import Blocks
from rvsd_jax.linalg.arrays import dagger, matmul
from rvsd_jax.linalg.factors import inverse, orthonormalize
from rvsd_jax.linalg.shapes import Flag, Scalar, Stack
from rvsd_jax.linalg.whitening import balance, whiten
from rvsd_jax.solvers import off_block

MARGINS = "a margin such as floor, gap, defect or uncertainty (unlike spectral_gap)"
"""What the error calls them if a gradient depends on one."""


class Margins(NamedTuple):
    """What a solver learns of the adjoint operator's spectrum, on a scale where most of it is 1.

    Attributes:
        floor: An estimate of the s-th smallest singular value, which noise lifts from 0.
        gap: An estimate of the next one, which is small if there are further blocks.
        converged: Whether the solver's iteration did.
        balance: Falls to rounding level if the operators share a kernel or do not fill V.
        reduced: Whether the values are those of the reduced form (see :func:`null_space`).
        of_blocks: Whether they were measured at given bases: ``floor`` from what lies off the
            blocks, and ``gap`` from the blocks alone.
    """

    floor: Scalar
    gap: Scalar
    converged: Flag
    balance: Scalar
    reduced: Flag
    of_blocks: Flag


class HasMargins:
    """A record with ``margins``. They are None, and read as NaN, if no solver of ours made it."""

    if TYPE_CHECKING:  # Each subclass has it as a field of its own.

        @property
        def margins(self) -> Margins | None: ...

    @property
    def floor(self) -> Scalar:
        """An estimate of the s-th smallest singular value, on a scale where typical ones are 1."""
        return jnp.asarray(jnp.nan) if self.margins is None else self.margins.floor

    @property
    def gap(self) -> Scalar:
        """An estimate of the next singular value, on the same scale."""
        return jnp.asarray(jnp.nan) if self.margins is None else self.margins.gap

    @property
    def converged(self) -> Flag:
        """False if the solver ran out of steps."""
        return jnp.asarray(True) if self.margins is None else self.margins.converged

    @property
    def balance(self) -> Scalar:
        """Falls to rounding level if the operators share a kernel or do not fill V."""
        return jnp.asarray(jnp.nan) if self.margins is None else self.margins.balance


def measure_margins(stack: Stack, bases: Blocks) -> Margins:
    """The margins of any square bases, in O(m n³) time. They have no derivative."""
    stack, bases = lax.stop_gradient((stack, bases))
    white, frame = whiten(stack)
    basis = orthonormalize(matmul(inverse(frame.u), bases.u_basis), bases.u_labels).basis
    dual = orthonormalize(dagger(matmul(inverse(bases.v_basis), frame.v)), bases.v_labels).basis
    floor, gap = off_block.margins_at(
        white, (basis, dual), bases.u_labels, bases.v_labels, bases.num_blocks
    )
    yes = jnp.asarray(True)
    return Margins(floor, gap, yes, balance(*frame), reduced=yes, of_blocks=yes)
