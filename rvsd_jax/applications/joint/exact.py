"""Exact blocks for which there is no canonical frame.

If the blocks are triangular, or a source is absent from most matrices, the off-block criterion has
no minimum: the descent skews the basis until it meets the data's rounding errors. Exact blocks
need no frame, so they are then fitted again with an orthonormal basis in each.
"""

import jax.numpy as jnp
from jax import lax

from rvsd_jax.applications.joint.criteria import OffBlock, Task
from rvsd_jax.applications.joint.descent import (
    ROUGH,
    Descent,
    Weights,
    advance,
    begin,
    off_block,
)
from rvsd_jax.applications.joint.grouping import couplings, group_by_sizes
from rvsd_jax.linalg.arrays import abs2, epsilon, matmul, safe_divide, select
from rvsd_jax.linalg.factors import eigenbasis, inverse, orthonormal
from rvsd_jax.linalg.shapes import Matrix, Scalar, Stack
from rvsd_jax.linalg.stacks import to_operators

_EXACT = 1000
"""A misfit within this many times the rounding error is exact."""
_GAIN = 10


def blur(given: Stack, end: Descent) -> Scalar:
    """The relative size that the rounding errors of the ``given`` matrices have in this basis."""
    rows = inverse(end.basis) if end.criterion.kind == "similarity" else end.basis
    before, after = (jnp.sum(abs2(x), axis=(0, 2)) for x in (given, end.criterion.stack))
    growth = jnp.sum(abs2(rows)) * jnp.sum(abs2(end.basis)) * jnp.max(safe_divide(before, after))
    return epsilon(given) * jnp.sqrt(growth) / len(given)


def _pencil_start(given: OffBlock, sizes: tuple[int, ...], weights: Weights) -> Matrix:
    """The eigenvectors of a pencil of the matrices, each of which lies in an exact block."""
    x, y = to_operators(matmul(weights.astype(given.stack.dtype), given.stack))
    vectors = eigenbasis(matmul(inverse(y), x))[1]
    return vectors[:, group_by_sizes(couplings(given.seen_from(vectors)), sizes)]


def refit_exact(task: Task, stack: Stack, end: Descent, weights: Weights) -> Descent:
    """An exact fit to full precision, if ``end`` has lost one; and otherwise ``end``."""
    given, labels = off_block(task, stack, frozen=True), jnp.asarray(task.labels)
    identity = task.identity(stack)
    skewed = ~(end.converged & (blur(stack, end) < epsilon(stack) ** 0.5))

    def refit(best: Descent, basis: Matrix) -> tuple[Descent, None]:
        basis = orthonormal(basis, labels)
        first = begin(given.seen_from(basis), basis)
        last = advance(first, identity, labels, True)
        rounding = _EXACT * blur(stack, last)
        exact = last.misfit < jnp.minimum(rounding, ROUGH)
        gains = _GAIN * last.misfit < first.criterion.expand(identity).misfit
        # A skewed frame also shows beside the orthonormal one, in which rounding blurs far less.
        gains |= blur(stack, last) < epsilon(stack) ** 0.25 * blur(stack, end)
        wanted = exact & (skewed | gains)
        return select(wanted, last._replace(converged=exact), best), None

    def refit_all() -> Descent:
        starts = [end.basis]
        if given.kind == "congruence":  # A start of NaN costs one step.
            starts.append(jnp.where(skewed, _pencil_start(given, task.sizes, weights), jnp.nan))
        return lax.scan(refit, end, jnp.stack(starts))[0]

    return lax.cond(skewed | (end.misfit < ROUGH), refit_all, lambda: end)
