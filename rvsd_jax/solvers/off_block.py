"""Joint block diagonalisation by Gauss–Newton steps on the off-block norm.

For projectors written in bases that are orthonormal within each block, Σ_j ‖A(P_j, Π_j)‖² is
twice the squared off-block part of the operators in those bases. Minimising it over the bases
takes the place of computing s separate null vectors, in O(m n²) memory.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool

from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import abs2, cross, dagger, inner, matmul, probe, rounding_level
from rvsd_jax.linalg.factors import off_label, orthonormalize
from rvsd_jax.linalg.krylov import Filtered, conjugate_gradients, filter_null
from rvsd_jax.linalg.minimize import Minimum, levenberg_marquardt
from rvsd_jax.linalg.shapes import Flag, Integer, Labels, OnU, OnV, Scalar, Stack
from rvsd_jax.linalg.stacks import dimensions, on_blocks, project, sum_inner, sum_outer, tall, times
from rvsd_jax.solvers.coupling import Coupling, QuickCoupling, couple, eliminate, substitute
from rvsd_jax.solvers.mixed_precision import escalate
from rvsd_jax.solvers.tiles import Tiling

_STEPS = 10
_ROUNDS = 8
_MAX_INNER_STEPS = 1000
_NARROW = 1e-4  # An eigenvalue below this needs the working precision.

Bases = tuple[OnU, OnV]
"""A basis of U, and the dual of a basis of V, both as columns."""
_Round = tuple[Minimum, Coupling, Scalar, Integer]


def _transform(stack: Stack, point: Bases) -> Stack:
    return project(point[1], times(stack, point[0]))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OffBlock:
    """Minimise the off-block part of dualᴴ · B_i · basis."""

    stack: Stack
    u_labels: Labels
    v_labels: Labels
    coupling: QuickCoupling
    """Of the blocks at the start. Their AᴴA is the Gauss–Newton matrix."""

    def across(self, step: Bases) -> Bases:
        return off_label(step[0], self.u_labels), off_label(step[1], self.v_labels)

    def zero_step(self, point: Bases) -> Bases:
        return jnp.zeros_like(point[0]), jnp.zeros_like(point[1])

    def retract(self, point: Bases, step: Bases) -> Bases:
        (basis, dual), (x, y) = point, self.across(step)
        moved = basis + matmul(basis, x), dual - matmul(dual, dagger(y))
        # One Newton–Schulz step: what it leaves is of second order in the step.
        grams = cross(moved[0], moved[0]), cross(moved[1], moved[1])
        on_u, on_v = (
            1.5 * b - matmul(b, gram - across) / 2
            for b, gram, across in zip(moved, grams, self.across(grams), strict=True)
        )
        return on_u, on_v

    def renormalize(self, point: Bases) -> Bases:
        basis, dual = point
        return orthonormalize(basis, self.u_labels).basis, orthonormalize(dual, self.v_labels).basis

    def loss_and_gradient(self, point: Bases) -> tuple[Scalar, Bases]:
        full = _transform(self.stack, point)
        outside = full - on_blocks(full, self.u_labels, self.v_labels)
        x, y = sum_inner(full, outside), sum_outer(outside, full)
        # The diagonal blocks of x and y act through the orthonormalisation in ``retract``.
        (x_across, y_across), (u_gram, v_gram) = self.across((x, y)), (cross(b, b) for b in point)
        x, y = self.across((x - matmul(u_gram, x - x_across), matmul(y - y_across, v_gram) - y))
        energy = dimensions(full).v  # The squared norm of a whitened stack.
        return inner(outside, outside) / (2 * energy), (x / energy, y / energy)

    def solve(self, point: Bases, gradient: Bases, damping: Scalar, rtol: Scalar) -> Bases:
        reduced, e = eliminate(self.coupling, *self.across(gradient))
        d, _ = conjugate_gradients(
            lambda d: self.coupling.schur(d) + damping * d,
            reduced,
            rtol=rtol,
            max_steps=_MAX_INNER_STEPS,
        )
        x, y = self.across(substitute(self.coupling, d, e))
        scale = dimensions(self.stack).v / (1 + damping)
        return x * scale, y * scale

    def length(self, point: Bases, step: Bases) -> Scalar:
        return jnp.sqrt(inner(step, step) / (len(step[0]) + len(step[1])))


def block_gap(
    coupling: QuickCoupling, members: Bool[Array, "s u"], may_escalate: bool = True
) -> Scalar:
    """The smallest singular value of the blocks' adjoint operator, their projectors aside.

    The projectors are shifted to the top of the spectrum. Filtering a random matrix then makes
    its Rayleigh quotient fall toward the smallest eigenvalue, until little of the matrix is left.
    """
    unit = lapack.inverse(coupling.u_map)
    weights = members.astype(unit.dtype)
    norms = matmul(weights, jnp.sum(abs2(unit), axis=0).astype(unit.dtype))

    def projectors_part(d: Array) -> Array:
        amounts = matmul(weights, jnp.sum(unit.conj() * d, axis=0)) / norms
        return unit * matmul(amounts, weights)[None, :]

    def filtered(start: OnU, rough: bool) -> tuple[OnU, Scalar]:
        quick = coupling._replace(rough=None if rough else jnp.asarray(False))
        resolution = _NARROW / 2 if rough else rounding_level(unit)

        def proceed(x: Filtered) -> Flag:
            return (x.norm > 1e-3) & (x.quotient > resolution) & (x.steps < _MAX_INNER_STEPS)

        rest, found = filter_null(lambda d: quick.schur(d) + projectors_part(d), start, proceed)
        return rest, found.quotient

    found = filtered(probe(unit.shape, unit.dtype, stream=2), rough=True)
    if may_escalate:
        found = escalate(found, ~(found[1] < _NARROW), lambda x: filtered(x[0], rough=False))
    quotient = found[1]
    return jnp.sqrt(jnp.where(quotient > rounding_level(unit), quotient, 0))


def floor_at(stack: Stack, point: Bases, u_labels: Labels, v_labels: Labels, count: int) -> Scalar:
    """About the largest ‖A P_j‖ / ‖P_j‖, for the projectors P_j onto the blocks of these bases."""
    full, numbers = _transform(stack, point), jnp.arange(count)[:, None]
    inside = on_blocks(full, u_labels, v_labels)
    members = (u_labels[None, :] == numbers).astype(full.real.dtype)
    lost, kept = (matmul(members, jnp.sum(abs2(tall(x)), axis=0)) for x in (full - inside, inside))
    return jnp.sqrt(2 * jnp.max(lost / kept))


def margins_at(
    stack: Stack, point: Bases, u_labels: Labels, v_labels: Labels, count: int
) -> tuple[Scalar, Scalar]:
    """The floor and the gap at bases that were found by other means."""
    exact = couple(on_blocks(_transform(stack, point), u_labels, v_labels))
    gap = block_gap(QuickCoupling.of(exact, None), u_labels[None, :] == jnp.arange(count)[:, None])
    return floor_at(stack, point, u_labels, v_labels, count), gap


def minimize(
    stack: Stack,
    start: Bases,
    u_labels: Labels,
    v_labels: Labels,
    count: int,
    tiling: Tiling | None,
    tol: float,
    may_escalate: bool,
) -> tuple[OffBlock, Bases, Scalar, Flag]:
    """The problem, its minimiser, the gap, and whether the descent converged.

    Steps keep the Gauss–Newton matrix of their start, and renew it if they are slow.
    """
    members = u_labels[None, :] == jnp.arange(count)[:, None]

    def problem(exact: Coupling, gap: Array) -> OffBlock:
        rough = gap**2 > _NARROW if may_escalate else None
        coupling = QuickCoupling.of(exact, tiling)._replace(rough=rough)
        return OffBlock(stack, u_labels, v_labels, coupling)

    def run(state: _Round) -> _Round:
        point = state[0].point
        exact = couple(on_blocks(_transform(stack, point), u_labels, v_labels))
        gap = block_gap(QuickCoupling.of(exact, tiling), members, may_escalate)
        return (
            levenberg_marquardt(problem(exact, gap), point, _STEPS, tol),
            exact,
            gap,
            state[3] + 1,
        )

    def again(state: _Round) -> Array:
        found, _, gap, number = state
        # The error of the rough start can pass for a narrow gap where there is none.
        return (found.interrupted & (number < _ROUNDS)) | ((number == 1) & (gap**2 < _NARROW))

    zero, no = jnp.zeros((), stack.real.dtype), jnp.asarray(False)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(couple, stack))
    found, exact, gap, _ = lax.while_loop(
        again,
        run,
        (Minimum(start, no, zero, ~no), blank, zero, jnp.int32(0)),
    )
    converged = found.converged & (may_escalate | (gap**2 > _NARROW))
    return problem(exact, gap), found.point, gap, converged
