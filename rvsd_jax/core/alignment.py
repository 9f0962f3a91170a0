"""Large problems, second half: all s null vectors at once, held as one pair of bases.

For projectors written in bases that are orthonormal within each block, Σ_j ‖A(P_j, Π_j)‖² is
twice the squared off-block part of the operators in those bases. Minimising it over the bases
takes the place of computing s separate null vectors, in O(m n²) memory.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.core.adjoint import AdjointOperator
from rvsd_jax.core.eigen_split import Split, arrange, lift
from rvsd_jax.core.element import image_clusters, rough_clusters
from rvsd_jax.core.status import Margins
from rvsd_jax.core.whitening import balance
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import (
    abs2,
    cross,
    dagger,
    epsilon,
    inner,
    matmul,
    probe,
    single_precision,
)
from rvsd_jax.linalg.factors import inverse, off_label, orient, orthonormalize
from rvsd_jax.linalg.krylov import Filtered, conjugate_gradients, filter_null
from rvsd_jax.linalg.minimize import Minimum, as_minimizer, levenberg_marquardt
from rvsd_jax.linalg.shapes import Sizes
from rvsd_jax.linalg.stacks import on_blocks, project, sum_inner, sum_outer, tall, times
from rvsd_jax.solvers.coupling import Coupling, QuickCoupling, couple, eliminate, substitute
from rvsd_jax.solvers.tiles import make_tiling

_STEPS = 10
_ROUNDS = 8
_MAX_INNER_STEPS = 1000
_NARROW = 1e-4  # An eigenvalue below this needs the working precision.

Bases = tuple[Array, Array]
"""A basis of U, and the dual of a basis of V, both as columns."""
_Round = tuple[Minimum, Coupling, Array, Array]


def _transform(stack: Array, point: Bases) -> Array:
    return project(point[1], times(stack, point[0]))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OffBlock:
    """Minimise the off-block part of dualᴴ · B_i · basis."""

    stack: Array
    u_labels: Array
    v_labels: Array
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

    def loss_and_gradient(self, point: Bases) -> tuple[Array, Bases]:
        full = _transform(self.stack, point)
        outside = full - on_blocks(full, self.u_labels, self.v_labels)
        x, y = sum_inner(full, outside), sum_outer(outside, full)
        # The diagonal blocks of x and y act through the orthonormalisation in ``retract``.
        (x_across, y_across), (u_gram, v_gram) = self.across((x, y)), (cross(b, b) for b in point)
        x, y = self.across((x - matmul(u_gram, x - x_across), matmul(y - y_across, v_gram) - y))
        return inner(outside, outside) / (2 * len(full)), (x / len(full), y / len(full))

    def solve(self, point: Bases, gradient: Bases, damping: Array, rtol: Array) -> Bases:
        reduced, e = eliminate(self.coupling, *self.across(gradient))
        d, _ = conjugate_gradients(
            lambda d: self.coupling.schur(d) + damping * d,
            reduced,
            rtol=rtol,
            max_steps=_MAX_INNER_STEPS,
        )
        x, y = self.across(substitute(self.coupling, d, e))
        scale = len(self.stack) / (1 + damping)
        return x * scale, y * scale

    def length(self, point: Bases, step: Bases) -> Array:
        return jnp.sqrt(inner(step, step) / (len(step[0]) + len(step[1])))


def block_gap(coupling: QuickCoupling, members: Array) -> Array:
    """The smallest singular value of the blocks' adjoint operator, their projectors aside.

    A filtered random matrix dies away unless something is nearly null, and its Rayleigh
    quotient falls toward the smallest eigenvalue.
    """
    unit = lapack.inverse(coupling.u_map)
    weights = members.astype(unit.dtype)
    norms = matmul(weights, jnp.sum(abs2(unit), axis=0).astype(unit.dtype))

    def projectors_part(d: Array) -> Array:
        amounts = matmul(weights, jnp.sum(unit.conj() * d, axis=0)) / norms
        return unit * matmul(amounts, weights)[None, :]

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        start, _, number = state
        quick = coupling._replace(rough=number == 0)
        resolution = jnp.where(number == 0, _NARROW / 2, 30 * epsilon(unit))

        def proceed(x: Filtered) -> Array:
            return (x.norm > 1e-3) & (x.quotient > resolution) & (x.steps < _MAX_INNER_STEPS)

        rest, found = filter_null(lambda d: quick.schur(d) + projectors_part(d), start, proceed)
        return rest, found.quotient, number + 1

    _, quotient, _ = lax.while_loop(
        lambda state: (state[2] == 0) | ((state[2] == 1) & (state[1] < _NARROW)),
        attempt,
        (probe(unit.shape, unit.dtype, stream=2), jnp.ones((), unit.real.dtype), jnp.int32(0)),
    )
    return jnp.sqrt(jnp.where(quotient > 30 * epsilon(unit), quotient, 0))


def _floor(full: Array, u_labels: Array, v_labels: Array, numbers: Array) -> Array:
    """About the largest ‖A P_j‖ / ‖P_j‖, from the operators in the bases found."""
    inside = on_blocks(full, u_labels, v_labels)
    members = (u_labels[None, :] == numbers).astype(full.real.dtype)
    lost, kept = (matmul(members, jnp.sum(abs2(tall(x)), axis=0)) for x in (full - inside, inside))
    return jnp.sqrt(2 * jnp.max(lost / kept))


def _align(
    stack: Array,
    start: Bases,
    u_labels: Array,
    v_labels: Array,
    count: int,
    sizes: Sizes | None,
    precision: float,
) -> tuple[OffBlock, Bases, Array, Array]:
    """The problem, its minimiser, the gap, and whether the descent converged.

    Steps keep the Gauss–Newton matrix of their start, and renew it if they are slow.
    """
    tiling = make_tiling(u_labels, v_labels, count, sizes)
    members = u_labels[None, :] == jnp.arange(count)[:, None]

    def problem(exact: Coupling, gap: Array) -> OffBlock:
        coupling = QuickCoupling.of(exact, tiling)._replace(rough=gap**2 > _NARROW)
        return OffBlock(stack, u_labels, v_labels, coupling)

    def run(state: _Round) -> _Round:
        point = state[0].point
        exact = couple(on_blocks(_transform(stack, point), u_labels, v_labels))
        gap = block_gap(QuickCoupling.of(exact, tiling), members)
        return (
            levenberg_marquardt(problem(exact, gap), point, _STEPS, precision),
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
    return problem(exact, gap), found.point, gap, found.converged


def split_large(
    operator: AdjointOperator, count: int, sizes: Sizes | None, precision: float, key: Array | None
) -> tuple[Split, Margins]:
    """Stages 2 and 3 for a whitened operator, without ever holding s null vectors."""
    assert operator.frame is not None
    stack = lax.stop_gradient(operator.stack)
    clusters = rough_clusters(stack, count, key)
    basis = orthonormalize(clusters.vectors, clusters.labels).basis
    rows, v_found = image_clusters(stack, basis, clusters.labels, count)

    numbers = jnp.arange(count)[:, None]
    in_u, in_v = clusters.labels[None, :] == numbers, v_found[None, :] == numbers
    ranks_u, ranks_v = (jnp.sum(x, axis=1, dtype=jnp.int32) for x in (in_u, in_v))
    rough = basis.astype(single_precision(basis))
    diagonals = matmul(in_u.astype(rough.real.dtype), (rough.T * lapack.inverse(rough)).real)
    slots, u_labels, v_labels, sizes_match = arrange(ranks_u, ranks_v, diagonals, len(stack), sizes)
    basis = basis[:, jnp.argsort(slots[clusters.labels])]
    dual = orthonormalize(dagger(rows[jnp.argsort(slots[v_found])]), v_labels).basis

    fixed, point, gap, converged = _align(
        stack, (basis, dual), u_labels, v_labels, count, sizes, precision
    )
    problem = replace(fixed, stack=operator.stack)
    floor = _floor(_transform(stack, point), u_labels, v_labels, numbers)
    basis, dual = as_minimizer(problem, point)
    u_basis, v_basis = lift(operator.frame, basis, inverse(dagger(dual)))
    defect = jnp.where(jnp.all(ranks_v > 0), 0, 1).astype(floor.dtype)
    split = Split(
        orient(u_basis, u_labels),
        u_labels,
        orient(v_basis, v_labels),
        v_labels,
        defect,
        sizes_match,
    )
    return split, Margins(floor, gap, converged, balance(*operator.frame))
