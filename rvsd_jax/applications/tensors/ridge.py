"""Alternating ridge regression: a start for a tensor with many missing entries.

With few known entries, least squares has many minima in which a term grows inside the gaps. A
penalty on the factors' norms, the analogue of the nuclear norm in matrix completion, removes most.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.applications.tensors.model import CPModel, Factors, contractions
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import einsum

_SWEEPS = 40
_RIDGE = 0.1
"""As a share of the diagonal of a row's normal equations, for terms of equal weight."""


def _row_grams(known: Array, factors: Factors, mode: int) -> Array:
    """For each row of one factor, the matrix of its normal equations: shape (side, rank, rank)."""

    def column(term: Array) -> Array:
        return contractions(known, [x * x[:, term, None].conj() for x in factors])[mode]

    return jnp.moveaxis(lax.map(column, jnp.arange(factors[0].shape[1])), 0, 2)


def ridge_fit(model: CPModel, start: Factors) -> Factors:
    """Lower ‖misfit‖² + λ Σ ‖factor‖² from this start, one factor at a time."""
    assert model.mask is not None
    known, order, rank = model.mask.astype(model.data.dtype), len(start), start[0].shape[1]
    share = jnp.mean(known.real)
    # The known entries have norm 1, so a term's squared weight is about 1 / (share · rank).
    ridge = _RIDGE * share * (share * rank) ** (1 / order - 1) * jnp.eye(rank, dtype=known.dtype)

    def sweep(_: Array, factors: Factors) -> Factors:
        for mode in range(order):
            inverses = jax.vmap(lapack.inverse)(_row_grams(known, factors, mode) + ridge[None])
            right_sides = contractions(known * model.data, factors)[mode]
            factors[mode] = einsum("iab,ib->ia", inverses, right_sides)
        return factors

    return lax.fori_loop(0, _SWEEPS, sweep, start)
