"""Restricting the operators to U and V inside larger spaces."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.linalg.arrays import matmul
from rvsd_jax.linalg.stacks import project, times
from rvsd_jax.lowrank.dense import dominant_basis


class Span(NamedTuple):
    """An orthonormal basis of U or V (None for the whole space), and how well it is defined."""

    basis: Array | None
    weakest: Array | float
    """The last singular value kept, over the first."""
    doubt: Array | float
    """The rough error of the subspace, judged from the singular values dropped."""

    def embed(self, columns: Array) -> Array:
        return columns if self.basis is None else matmul(self.basis, columns)


WHOLE = Span(None, 1.0, 0.0)


def span(columns: Array, rank: int) -> Span:
    """The dominant subspace of the columns."""
    basis, values = dominant_basis(columns, rank)
    values = lax.stop_gradient(values)
    kept, dropped = values[rank - 1], jnp.max(values[rank:], initial=0)
    return Span(basis, kept / values[0], dropped * kept / (kept**2 - dropped**2))


def restrict(stack: Array, u: Span, v: Span) -> Array:
    """The operators as maps from one span to the other."""
    stack = stack if u.basis is None else times(stack, u.basis)
    return stack if v.basis is None else project(v.basis, stack)
