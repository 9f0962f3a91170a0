"""The least-squares model B_i ≈ N · Λ_i · Z, with every Λ_i block diagonal.

N is eliminated (variable projection), so a point is the pair (Λ, Z). Gauss–Newton steps are
matrix-free: conjugate gradients at 7m matrix products an iteration.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.backend import cpu
from rvsd_jax.linalg.arrays import (
    add_scaled,
    cross,
    dagger,
    inner,
    matmul,
    poisoned,
    rounding_level,
    single_precision,
)
from rvsd_jax.linalg.factors import on_label, orthonormalize, orthonormalize_once
from rvsd_jax.linalg.implicit import self_adjoint_solve
from rvsd_jax.linalg.krylov import conjugate_gradients
from rvsd_jax.linalg.shapes import Labels, Matrix, Scalar, Stack
from rvsd_jax.linalg.stacks import (
    GramSchmidt,
    off_row_space,
    on_blocks,
    premultiply,
    project,
    sum_inner,
    sum_outer,
    tall,
    times,
    whiten_u,
    whiten_v,
    wide,
)
from rvsd_jax.solvers.mixed_precision import in_single

_MAX_INNER_STEPS = 1000
_ROUGH_STEPS = 100


class Factors(NamedTuple):
    """The stack Λ and the rows Z, or a step in them."""

    blocks: Stack
    rows: Matrix


class Linearized(NamedTuple):
    """What one point's residual and derivatives share."""

    left: Matrix
    """The best N."""
    right: Stack
    """Λ Z with orthonormal rows."""

    def outside(self, stack: Stack) -> Stack:
        """The part of a stack that no choice of N can fit."""
        return off_row_space(stack, self.right)


class _Normal(NamedTuple):
    """The Gauss–Newton matrix on flat steps, with each factor laid out as its product reads it."""

    blocks: Array
    blocks_h: Array
    rows: Array
    rows_h: Array
    right: Array
    right_h: Array
    gram: Array
    inside: Array

    @staticmethod
    def of(model: BlockModel, blocks: Array, rows: Array, right: Array, gram: Array) -> _Normal:
        inside = on_blocks(jnp.ones_like(blocks), model.u_labels, model.v_labels).ravel()
        a, z, r = tall(blocks), rows, wide(right)
        return _Normal(a, dagger(a), z, dagger(z), r, dagger(r), gram, inside)

    def apply(self, shift: Array, x: Factors) -> Factors:
        change = matmul(self.blocks, x.rows.reshape(self.rows.shape)).ravel()
        change += matmul(x.blocks.reshape(self.blocks.shape), self.rows).ravel()
        change -= matmul(matmul(change.reshape(self.right.shape), self.right_h), self.right).ravel()
        image = matmul(self.gram, change.reshape(self.right.shape)).reshape(len(self.blocks), -1)
        inside = matmul(image, self.rows_h).ravel() * self.inside
        product = Factors(inside, matmul(self.blocks_h, image).ravel())
        return add_scaled(product, shift.astype(image.real.dtype) + rounding_level(image) / 3, x)

    def solve(self, b: Factors, damping: Scalar, rtol: Scalar, patient: bool) -> Factors:
        """A large system is solved in single precision, and then finished if that fell short.

        Unless ``patient``, a solve that is slow gives NaN.
        """
        # Far from the minimum rtol is large, and a truncated solve gives as good a step.
        limit = jnp.minimum(1 / rtol, _MAX_INNER_STEPS)
        short, flat = jnp.minimum(limit, _ROUGH_STEPS), jax.tree.map(jnp.ravel, b)
        guess, dtype = None, self.gram.dtype
        if self.right.size > cpu.ARITHMETIC_BOUND_ENTRIES and dtype != single_precision(self.gram):
            rough, part = in_single((self, flat))
            guess, _ = conjugate_gradients(
                partial(rough.apply, damping), part, rtol=0.8 * rtol, max_steps=short
            )
            guess = jax.tree.map(lambda x: jnp.nan_to_num(x).astype(dtype), guess)
        x, remaining = conjugate_gradients(
            partial(self.apply, damping),
            flat,
            guess=guess,
            rtol=rtol,
            max_steps=limit if patient else short,
        )
        if not patient:
            x = jax.tree.map(partial(poisoned, ok=(remaining <= 2 * rtol) | (limit == short)), x)
        return jax.tree.map(lambda x, like: x.reshape(like.shape), x, b)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BlockModel:
    """Fit a stack of norm 1. A normalised point has orthonormal rows in each block of Λ and Z."""

    data: Stack
    u_labels: Labels
    v_labels: Labels
    patient: bool = field(default=True, metadata={"static": True})
    """If not, a step is solved in single precision, and is NaN if that is slow."""

    @property
    def _gram_schmidt(self) -> GramSchmidt:
        return orthonormalize if self.patient else orthonormalize_once

    def linearize(self, point: Factors) -> Linearized:
        right, v_map = whiten_v(times(*point), self._gram_schmidt)
        return Linearized(matmul(sum_outer(self.data, right), v_map), right)

    def _inside(self, stack: Stack) -> Stack:
        return on_blocks(stack, self.u_labels, self.v_labels)

    def _across_rows(self, point: Factors, stack: Stack) -> Stack:
        """Remove what would only mix the rows within each block of Λ."""
        return off_row_space(self._inside(stack), point.blocks)

    def _mixing(self, point: Factors, rows: Matrix) -> Matrix:
        """The change of basis within each block that a step in Z holds."""
        return on_label(matmul(rows, dagger(point.rows)), self.u_labels)

    def _chart(self, point: Factors, step: Factors) -> Factors:
        """The step without the changes of basis within blocks, which leave the fit as it is."""
        rows = step.rows - matmul(self._mixing(point, step.rows), point.rows)
        return Factors(self._across_rows(point, step.blocks), rows)

    def zero_step(self, point: Factors) -> Factors:
        return jax.tree.map(jnp.zeros_like, point)

    def retract(self, point: Factors, step: Factors) -> Factors:
        return self.normalize(add_scaled(point, 1, self._chart(point, step)))

    def normalize(self, point: Factors) -> Factors:
        """The normalised point with the same fit."""
        columns = self._gram_schmidt(dagger(point.rows), self.u_labels).basis
        blocks = times(point.blocks, on_label(matmul(point.rows, columns), self.u_labels))
        return Factors(self._inside(whiten_v(blocks, self._gram_schmidt)[0]), dagger(columns))

    def renormalize(self, point: Factors) -> Factors:
        return point

    def pull_back(self, point: Factors, at: Linearized, misfit: Stack) -> Factors:
        """Jᴴ applied to a misfit that lies outside the reach of N."""
        image = project(at.left, misfit)
        step = Factors(times(image, dagger(point.rows)), sum_inner(point.blocks, image))
        return self._chart(point, step)

    def loss_and_gradient(self, point: Factors) -> tuple[Scalar, Factors]:
        at = self.linearize(point)
        # Projecting twice removes the rounding error in N, which an ill-conditioned fit amplifies.
        misfit = at.outside(at.outside(-self.data))
        return inner(misfit, misfit) / 2, self.pull_back(point, at, misfit)

    def solver(self, point: Factors) -> Callable[[Factors, Array, Array], Factors]:
        """``solve`` at one point, with its set-up shared between right sides."""
        at, dtype = self.linearize(point), point.rows.dtype
        if not self.patient:
            point, at = in_single((point, at))
        # In these coordinates the diagonal parts of the Gauss–Newton matrix are near the identity.
        left, v_map = self._gram_schmidt(at.left, self.v_labels)
        blocks = premultiply(on_label(cross(left, at.left), self.v_labels), point.blocks)
        u_map = whiten_u(premultiply(left, blocks), self._gram_schmidt)[1]
        normal = _Normal.of(self, times(blocks, u_map), point.rows, at.right, cross(left, left))

        def solve(gradient: Factors, damping: Scalar, rtol: Scalar) -> Factors:
            gradient = jax.tree.map(lambda x: x.astype(point.rows.dtype), gradient)
            # Conjugate gradients is quicker with the redundant directions left free, so the
            # gradient leaves the chart and the step returns to it, along those directions.
            on_rows = self._across_rows(point, gradient.blocks)
            mixing = on_label(sum_inner(point.blocks, on_rows), self.u_labels)
            rows = gradient.rows + matmul(mixing - self._mixing(point, gradient.rows), point.rows)
            b = Factors(project(v_map, on_rows), cross(u_map, rows))
            x = normal.solve(b, damping, rtol, self.patient)
            rows = matmul(u_map, x.rows)
            moved = premultiply(v_map, x.blocks) + times(point.blocks, self._mixing(point, rows))
            return jax.tree.map(lambda x: x.astype(dtype), self._chart(point, Factors(moved, rows)))

        return solve

    def differentiable_solver(self, point: Factors, rtol: float) -> Callable[[Factors], Factors]:
        """The undamped step for a gradient, with its derivatives in the point and in the data."""
        at, (fixed, here) = self.linearize(point), lax.stop_gradient((self, point))
        solve, one = fixed.solver(here), jnp.ones((), self.data.real.dtype)

        def normal(x: Factors) -> Factors:
            """JᴴJ on the chart, and the identity on the changes of basis that it leaves out."""
            step = self._chart(point, x)
            change = times(step.blocks, point.rows) + times(point.blocks, step.rows)
            image = self.pull_back(point, at, at.outside(premultiply(at.left, change)))
            return add_scaled(image, 1, add_scaled(x, -1, step))

        def inverse(_: object, b: Factors) -> Factors:
            inside = fixed._chart(here, b)
            return add_scaled(solve(inside, 0 * one, rtol * one), 1, add_scaled(b, -1, inside))

        return lambda gradient: self_adjoint_solve(normal, gradient, inverse)

    def solve(self, point: Factors, gradient: Factors, damping: Scalar, rtol: Scalar) -> Factors:
        return self.solver(point)(gradient, damping, rtol)

    def length(self, point: Factors, step: Factors) -> Scalar:
        return jnp.sqrt(inner(step, step) / (len(step.rows) + len(step.blocks)))
