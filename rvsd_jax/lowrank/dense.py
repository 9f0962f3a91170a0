"""Singular values and subspaces of a dense matrix, by LAPACK."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import cross, dagger, matmul
from rvsd_jax.linalg.factors import orient
from rvsd_jax.lowrank.derivatives import moving_subspace


def right_spectrum(a: Array) -> tuple[Array, Array]:
    """All the singular values, and the right singular vectors."""
    _, values, rows = lapack.svd(lapack.qr(a)[1] if a.shape[0] > 2 * a.shape[1] else a)
    return values + 0 * jnp.max(jnp.abs(lax.stop_gradient(a))), dagger(rows)


@partial(jax.jit, static_argnums=1)
def dominant_basis(a: Array, rank: int) -> tuple[Array, Array]:
    """An orthonormal basis of the top left singular subspace, and all the singular values.

    The basis is a smooth function of the subspace, not the singular vectors themselves.
    """
    values, vectors = right_spectrum(dagger(a))
    basis = moving_subspace(lambda x: matmul(a, cross(a, x)), vectors, values**2, rank)
    return orient(basis, stream=50), values
