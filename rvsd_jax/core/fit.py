"""From bases to a result: the blocks, the residual, and the verdict."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from rvsd_jax.core import verdict
from rvsd_jax.core.blocks import Blocks
from rvsd_jax.core.eigen_split import Split
from rvsd_jax.core.margins import MARGINS, measure_margins
from rvsd_jax.core.problem import Problem
from rvsd_jax.core.result import Decomposition
from rvsd_jax.linalg.arrays import dagger, inner, safe_sqrt, select
from rvsd_jax.linalg.factors import inverse
from rvsd_jax.linalg.no_derivative import no_derivative
from rvsd_jax.linalg.shapes import Matrix, Scalar, Stack
from rvsd_jax.linalg.stacks import on_blocks, premultiply, times, to_operators


class Fit(NamedTuple):
    """The model v_basis · blocks · u_dual of a problem's data, and how sure it is."""

    split: Split
    """In the coordinates of the data."""
    blocks: Stack
    residual: Scalar
    uncertainty: Scalar
    u_dual: Matrix | None = None
    """The pseudo-inverse of ``split.u_basis``, if it is at hand."""


def relative_misfit(data: Stack, left: Matrix, blocks: Stack, right: Matrix) -> Scalar:
    """‖data − left · blocks · right‖_F / ‖data‖_F."""
    misfit = data - premultiply(left, times(blocks, right))
    return safe_sqrt(inner(misfit, misfit) / inner(data, data))


def read_blocks(problem: Problem, split: Split, blocks: Stack | None = None) -> Fit:
    """The fit for a split of ``problem.stack``.

    Unless the ``blocks`` are given, they are the diagonal blocks of the operators in its bases.
    """
    u, v = problem.found
    if blocks is None:
        full = premultiply(inverse(split.v_basis), times(problem.stack, split.u_basis))
        blocks = on_blocks(full, split.u_labels, split.v_labels)
    u_dual = dagger(u.embed(dagger(inverse(split.u_basis))))
    split = replace(split, u_basis=u.embed(split.u_basis), v_basis=v.embed(split.v_basis))
    residual = relative_misfit(problem.data, split.v_basis, blocks, u_dual)
    return Fit(split, blocks, residual, verdict.split_uncertainty(problem, split), u_dual)


def confirm_margins(problem: Problem, claimed: Split, bases: Blocks) -> tuple[Split, Scalar]:
    """Measure the margins at ``bases``, for a split that has none or may not belong to the data.

    Returns the split with the margins that stand, and its uncertainty.
    """
    u, v = problem.found
    square = replace(
        bases, u_basis=u.coordinates(bases.u_basis), v_basis=v.coordinates(bases.v_basis)
    )
    margins = measure_margins(problem.stack, square)
    split = replace(claimed, margins=margins, defect=jnp.zeros_like(claimed.defect))
    if claimed.margins is not None:
        split = select(verdict.contradicts(problem, split, claimed), split, claimed)
    return split, verdict.split_uncertainty(problem, split)


def report(problem: Problem, fit: Fit) -> Decomposition:
    """Assemble the result in the caller's coordinates and scale."""
    split, (u, v) = fit.split, problem.given
    judged = lax.stop_gradient((problem, split, fit.residual, fit.uncertainty))
    uncertainty, status = verdict.decide(*judged)
    floor, gap, uncertainty = no_derivative(MARGINS, (split.floor, split.gap, uncertainty), problem)
    return Decomposition(
        u_basis=u.embed(split.u_basis),
        u_labels=split.u_labels,
        v_basis=v.embed(split.v_basis),
        v_labels=split.v_labels,
        num_blocks=split.num_blocks,
        dims=split.dims,
        blocks=to_operators(fit.blocks) * problem.scale,
        residual=fit.residual,
        floor=floor,
        gap=gap,
        uncertainty=uncertainty,
        status=status,
        domain_given=u.basis is not None,
    )
