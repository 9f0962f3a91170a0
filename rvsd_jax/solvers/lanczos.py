"""Lanczos iteration with full reorthogonalisation, for one extreme eigenvector."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import matmul, safe_divide


def top_eigenvector(
    apply: Callable[[Array], Array], start: Array, rtol: float = 1e-3, max_steps: int = 40
) -> Array:
    """The top unit eigenvector of a positive semidefinite map, by Lanczos iteration.

    The map need only be linear over the reals. The eigenvalue's error is about ``rtol`` squared.
    """
    shape, steps = start.shape, min(max_steps, start.size * (1 + jnp.iscomplexobj(start)))

    def step(state: Any) -> Any:
        basis, tridiagonal, vector, _, _, k = state
        basis = basis.at[k].set(vector)
        image = apply(vector.reshape(shape)).ravel()
        column = matmul(basis.conj(), image).real
        image = image - matmul(column, basis)
        image = image - matmul(matmul(basis.conj(), image).real, basis)
        tridiagonal = tridiagonal.at[k].set(column).at[:, k].set(column)
        values, vectors = lapack.eigh(tridiagonal)
        length = jnp.linalg.norm(image)
        unfinished = length * jnp.abs(vectors[k, -1]) > rtol * values[-1]
        return basis, tridiagonal, safe_divide(image, length), vectors[:, -1], unfinished, k + 1

    square = jnp.zeros((steps, steps), start.real.dtype)
    basis, vector = jnp.zeros((steps, start.size), start.dtype), start.ravel()
    basis, _, _, weights, _, _ = lax.while_loop(
        lambda state: state[4] & (state[5] < steps),
        step,
        (basis, square, vector / jnp.linalg.norm(vector), square[0], jnp.asarray(True), 0),
    )
    return matmul(weights, basis).reshape(shape)
