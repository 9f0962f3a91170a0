"""The least-squares model B_i ≈ N · Λ_i · Z, with every Λ_i block diagonal.

N is eliminated (variable projection), so a point is the pair (Λ, Z). Gauss–Newton steps are
matrix-free: conjugate gradients at 7m matrix products an iteration.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rvsd_jax.core.whitening import (
    on_blocks,
    premultiply,
    project,
    sum_inner,
    sum_outer,
    times,
    whiten_u,
    whiten_v,
)
from rvsd_jax.linalg.arrays import add_scaled, cross, dagger, epsilon, inner, matmul
from rvsd_jax.linalg.factors import on_label, orthonormalize
from rvsd_jax.linalg.krylov import conjugate_gradients

_MAX_INNER_STEPS = 1000


class Factors(NamedTuple):
    """The stack Λ and the rows Z, or a step in them."""

    blocks: Array
    rows: Array


class Linearized(NamedTuple):
    """What one point's residual and derivatives share."""

    left: Array
    """The best N."""
    right: Array
    """Λ Z with orthonormal rows."""

    def outside(self, stack: Array) -> Array:
        """The part of a stack that no choice of N can fit."""
        return stack - premultiply(sum_outer(stack, self.right), self.right)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BlockModel:
    """Fit a stack of norm 1. At a settled point, each block of Λ and of Z has orthonormal rows."""

    data: Array
    u_labels: Array
    v_labels: Array

    def linearize(self, point: Factors) -> Linearized:
        right, v_map = whiten_v(times(*point))
        return Linearized(matmul(sum_outer(self.data, right), v_map), right)

    def _inside(self, stack: Array) -> Array:
        return on_blocks(stack, self.u_labels, self.v_labels)

    def _across_rows(self, point: Factors, stack: Array) -> Array:
        """Remove what would only mix the rows within each block of Λ."""
        stack = self._inside(stack)
        return stack - premultiply(sum_outer(stack, point.blocks), point.blocks)

    def _mixing(self, point: Factors, rows: Array) -> Array:
        return on_label(matmul(rows, dagger(point.rows)), self.u_labels)

    def _chart(self, point: Factors, step: Factors) -> Factors:
        rows = step.rows - matmul(self._mixing(point, step.rows), point.rows)
        return Factors(self._across_rows(point, step.blocks), rows)

    def zero_step(self, point: Factors) -> Factors:
        return jax.tree.map(jnp.zeros_like, point)

    def move(self, point: Factors, step: Factors) -> Factors:
        return self.normalize(add_scaled(point, 1, self._chart(point, step)))

    def normalize(self, point: Factors) -> Factors:
        """The settled point with the same fit."""
        columns = orthonormalize(dagger(point.rows), self.u_labels).basis
        blocks = times(point.blocks, on_label(matmul(point.rows, columns), self.u_labels))
        return Factors(self._inside(whiten_v(blocks)[0]), dagger(columns))

    def settle(self, point: Factors) -> Factors:
        return point

    def pull_back(self, point: Factors, at: Linearized, misfit: Array) -> Factors:
        """Jᴴ applied to a misfit that lies outside the reach of N."""
        image = project(at.left, misfit)
        step = Factors(times(image, dagger(point.rows)), sum_inner(point.blocks, image))
        return self._chart(point, step)

    def slope(self, point: Factors) -> tuple[Array, Factors]:
        at = self.linearize(point)
        # Projecting twice removes the rounding error in N, which an ill-conditioned fit amplifies.
        misfit = at.outside(at.outside(-self.data))
        return inner(misfit, misfit) / 2, self.pull_back(point, at, misfit)

    def solver(self, point: Factors) -> Callable[[Factors, Array, Array], Factors]:
        """``solve`` at one point, with its set-up shared between right sides."""
        at = self.linearize(point)
        # In these coordinates the diagonal parts of the Gauss–Newton matrix are near the identity.
        left, v_map = orthonormalize(at.left, self.v_labels)
        blocks = premultiply(on_label(cross(left, at.left), self.v_labels), point.blocks)
        u_map = whiten_u(premultiply(left, blocks))[1]
        blocks, gram, columns = times(blocks, u_map), cross(left, left), dagger(point.rows)

        def solve(gradient: Factors, damping: Array, rtol: Array) -> Factors:
            def apply(x: Factors) -> Factors:
                change = times(blocks, x.rows) + times(x.blocks, point.rows)
                image = premultiply(gram, at.outside(change))
                product = Factors(self._inside(times(image, columns)), sum_inner(blocks, image))
                return add_scaled(product, damping + 10 * epsilon(gram), x)

            # Conjugate gradients is quicker with the redundant directions left free, so the
            # gradient leaves the chart and the step returns to it, along those directions.
            on_rows = self._across_rows(point, gradient.blocks)
            mixing = on_label(sum_inner(point.blocks, on_rows), self.u_labels)
            rows = gradient.rows + matmul(mixing - self._mixing(point, gradient.rows), point.rows)
            b = Factors(project(v_map, on_rows), cross(u_map, rows))
            # A loose solve belongs to a poor point, where a short step serves as well.
            limit = jnp.minimum(1 / rtol, _MAX_INNER_STEPS)
            x, _ = conjugate_gradients(apply, b, rtol=rtol, max_steps=limit)
            rows = matmul(u_map, x.rows)
            moved = premultiply(v_map, x.blocks) + times(point.blocks, self._mixing(point, rows))
            return self._chart(point, Factors(moved, rows))

        return solve

    def solve(self, point: Factors, gradient: Factors, damping: Array, rtol: Array) -> Factors:
        return self.solver(point)(gradient, damping, rtol)

    def length(self, point: Factors, step: Factors) -> Array:
        return jnp.sqrt(inner(step, step) / (len(step.rows) + len(step.blocks)))
