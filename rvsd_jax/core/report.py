"""From bases to a result: the blocks, the residual, and the verdict."""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.core.eigen_split import Split
from rvsd_jax.core.problem import Plan, Problem
from rvsd_jax.core.result import Decomposition
from rvsd_jax.core.status import Margins, Status, first_failure
from rvsd_jax.linalg.arrays import dagger, epsilon, inner, safe_sqrt
from rvsd_jax.linalg.factors import inverse
from rvsd_jax.linalg.stacks import on_blocks, premultiply, times, to_stack

TRUSTED = 0.5
"""A result is ok only if its uncertainty is below this."""

# The constants below were set on planted problems; docs/limits.md gives the error rates.
_NARROW_GAP = 0.05
_ONE_BLOCK_GAP = 3e-3


class Fit(NamedTuple):
    """The model v_basis · blocks · u_basis⁺ of a problem's data, and how sure it is."""

    u_basis: Array
    u_labels: Array
    v_basis: Array
    v_labels: Array
    blocks: Array
    u_dual: Array
    """The pseudo-inverse of the algebraic ``u_basis``, where refinement starts."""
    residual: Array
    uncertainty: Array
    converged: Array
    sizes_match: Array
    balance: Array
    """The least ratio of scales that whitening or compression met."""


def _ratio(margins: Margins) -> Array:
    return jnp.maximum(margins.floor, 10 * epsilon(margins.floor)) / margins.gap


def read_blocks(problem: Problem, split: Split, margins: Margins) -> Fit:
    """Write the operators in the bases found, and drop what lies off the blocks."""
    u, v = problem.found
    full = premultiply(inverse(split.v_basis), times(problem.stack, split.u_basis))
    blocks = on_blocks(full, split.u_labels, split.v_labels)
    u_dual, v_basis = dagger(u.embed(dagger(inverse(split.u_basis)))), v.embed(split.v_basis)
    misfit = problem.data - premultiply(v_basis, times(blocks, u_dual))
    residual = safe_sqrt(inner(misfit, misfit) / inner(problem.data, problem.data))
    uncertainty = reduce(
        jnp.maximum, [1.25 * _ratio(margins), 2.5 * split.defect, u.doubt, v.doubt]
    )
    weakest = [x.weakest for x in (*problem.given, *problem.found)]
    return Fit(
        u.embed(split.u_basis),
        split.u_labels,
        v_basis,
        split.v_labels,
        blocks,
        u_dual,
        residual,
        lax.stop_gradient(jnp.asarray(uncertainty)),
        margins.converged,
        split.sizes_match,
        reduce(jnp.minimum, weakest, margins.balance),
    )


def _verdict(plan: Plan, problem: Problem, fit: Fit, margins: Margins) -> tuple[Array, Array]:
    """The uncertainty and the status. Every test is written so that NaN fails it."""
    gap, ratio, eps = margins.gap, _ratio(margins), epsilon(fit.residual)
    uncertainty = reduce(jnp.maximum, [x.doubt for x in problem.given], fit.uncertainty)
    uncertainty = jnp.where(jnp.isnan(fit.residual + ratio + uncertainty), jnp.inf, uncertainty)

    # Extra null vectors show as a gap about as small as the floor, on data that fit well.
    vanishing = 1e-3 if plan.method != "published" else min(100 * eps**0.5, 1e-3)
    unclear = (ratio > 0.1) | (uncertainty >= TRUSTED)
    if plan.method != "published":  # Squared singular values resolve only half the digits.
        unclear |= gap < 30 * eps**0.5
    fits = fit.residual < 0.01
    crowded = (gap < vanishing) & (unclear | ~fits) | unclear & fits & (gap < _NARROW_GAP)
    if plan.one_element:  # The gap is that of the blocks found: it means little unless they fit.
        uncertainty = jnp.where(crowded, jnp.maximum(uncertainty, TRUSTED), uncertainty)
        crowded &= fit.residual < 0.05
    if plan.num_blocks == 1:  # The identity is null whatever the noise, so the floor says nothing.
        crowded = gap < _ONE_BLOCK_GAP
    return uncertainty, first_failure(
        (Status.NOT_FINITE, problem.finite),
        (Status.ZERO, problem.scale > 0),
        (Status.RANK_DEFICIENT, fit.balance > 30 * eps),
        (Status.DEGENERATE, ~crowded),
        (Status.TOO_NOISY, uncertainty < TRUSTED),
        (Status.WRONG_SIZES, fit.sizes_match),
        (Status.NOT_CONVERGED, fit.converged),
    )


def report(plan: Plan, problem: Problem, fit: Fit, margins: Margins) -> Decomposition:
    """Assemble the result in the caller's coordinates and scale."""
    uncertainty, status = _verdict(plan, *lax.stop_gradient((problem, fit, margins)))
    return Decomposition(
        u_basis=problem.given[0].embed(fit.u_basis),
        u_labels=fit.u_labels,
        v_basis=problem.given[1].embed(fit.v_basis),
        v_labels=fit.v_labels,
        num_blocks=plan.num_blocks,
        dims=plan.sizes,
        blocks=to_stack(fit.blocks) * problem.scale,
        residual=fit.residual,
        floor=margins.floor,
        gap=margins.gap,
        uncertainty=uncertainty,
        status=status,
        domain_given=problem.given[0].basis is not None,
    )
