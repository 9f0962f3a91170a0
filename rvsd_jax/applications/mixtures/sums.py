"""Weighted sums over samples, a chunk at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.linalg.arrays import matmul, row_products

_CHUNK = 1024


class Samples(NamedTuple):
    """Rows in chunks, with weights that add up to 1 and are 0 in the padding."""

    rows: Array
    weights: Array

    @staticmethod
    def of(x: Array, weights: Array) -> Samples:
        count = -(-len(x) // _CHUNK)
        size = -(-len(x) // count)
        padding = (0, count * size - len(x))
        rows = jnp.pad(x, (padding, (0, 0))).reshape(count, size, -1)
        return Samples(rows, jnp.pad(weights / jnp.sum(weights), padding).reshape(count, size))

    @property
    def least_weight(self) -> Array:
        """What one observation weighs, if the weights count observations."""
        return jnp.min(jnp.where(self.weights > 0, self.weights, 1))

    def total(self, term: Callable[[Array, Array], Any]) -> Any:
        """The sum of ``term(rows, weights)`` over the chunks."""

        def add(total: Any, chunk: Samples) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, term(*chunk)), None

        zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, self.rows[0], self.weights[0]))
        return lax.scan(jax.checkpoint(add), zero, self)[0]


def third_moment(z: Array, weights: Array) -> Array:
    """Σ w z ⊗ z ⊗ z."""
    return matmul(z.T * weights[None], row_products(z, z)).reshape((z.shape[1],) * 3)
