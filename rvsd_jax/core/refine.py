"""Stage 4: the least-squares fit from a start."""

from dataclasses import fields, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from rvsd_jax.backend.compiling import jit_unless_plain, quick_jit
from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core import verdict
from rvsd_jax.core.blocks import Blocks, Subspaces, as_blocks, check_fit
from rvsd_jax.core.eigen_split import Split, as_split
from rvsd_jax.core.fit import Fit, confirm_margins, read_blocks, relative_misfit, report
from rvsd_jax.core.options import check_operators
from rvsd_jax.core.plan import Plan, make_plan
from rvsd_jax.core.problem import Problem, prepare
from rvsd_jax.core.result import Decomposition, checked
from rvsd_jax.core.status import Status
from rvsd_jax.core.weights import check_weights, unweighted, weighted
from rvsd_jax.linalg.arrays import cross, dagger, inner, matmul, rounding_level
from rvsd_jax.linalg.batching import if_needed, small_problems
from rvsd_jax.linalg.checks import positive_integer
from rvsd_jax.linalg.factors import left_inverse, on_label, orient
from rvsd_jax.linalg.minimize import as_minimizer, gauss_newton, levenberg_marquardt
from rvsd_jax.linalg.shapes import Flag, Integer, Operators, Scalar
from rvsd_jax.linalg.stacks import on_blocks, premultiply, times
from rvsd_jax.solvers.variable_projection import BlockModel, Factors

LONG_FIT = 300  # An ill-conditioned fit follows a long, curved valley.
_CAUSES = {
    Status.DEGENERATE: (
        "the blocks are not unique: they split further, some are equivalent, or the operators are "
        "too few to fix them; decompose finds them all if it is given no count"
    ),
    Status.WRONG_SIZES: "the blocks of this split do not have the sizes in its dims",
    Status.TOO_NOISY: (
        "the fit from this start is no clear split: the start is too far from the blocks or has "
        "the wrong sizes, or there is too much noise; try decompose, which finds its own start"
    ),
    Status.NOT_CONVERGED: "the fit did not converge; raise max_steps",
}


@entry_point
@maskable
def refine(
    operators: ArrayLike,
    start: Blocks | tuple[Subspaces, Subspaces],
    *,
    domain: ArrayLike | None = None,
    codomain: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    tol: float | None = None,
    max_steps: int = LONG_FIT,
    check: bool = True,
) -> Decomposition:
    """Minimise ‖B − N · blockdiag · M⁻¹‖_F from any bases, and judge the fit.

    The steps are Levenberg–Marquardt's, with N eliminated. Works under jit and vmap. Derivatives
    are those of the minimiser, so they are 0 in the start. A split's margins enter the verdict if
    the fit bears them out; otherwise, and for other starts, they are measured at the fit.

    Args:
        operators: Shape (m, dim V, dim U), real or complex.
        start: A :class:`Split`, a :class:`Decomposition` (of nearby operators, say), any other
            :class:`Blocks`, or the pair ``(u_subspaces, v_subspaces)`` of lists with any basis of
            each block. The blocks keep their order and sizes.
        domain: As in :func:`decompose`.
        codomain: As in :func:`decompose`.
        weights: Shape (m,), as in :func:`decompose`.
        tol: The share of the residual at which the steps stop, as in :func:`decompose`.
        max_steps: The most steps to take.
        check: Whether a failure raises (plain call) or gives NaN bases (under a transformation).

    Returns:
        A :class:`Decomposition` with bases of the start's shapes and ``blocks`` of shape
        (m, dim V, dim U). It has the operators' dtype, made complex if the start is.

    Raises:
        ValueError: A shape or an option is wrong.
        DecompositionError: The blocks cannot be trusted.

    >>> import jax, rvsd_jax as rv
    >>> truth = rv.planted(jax.random.key(0), dims=(2, 3), kappa=10, noise=1e-4)
    >>> rough = [x + 0.05 for x in truth.u_subspaces()], truth.v_subspaces()
    >>> bool(rv.match_blocks(refine(truth.operators, rough), truth).distances.max() < 1e-3)
    True
    """
    array, blocks = check_operators(operators), as_blocks(start, "start")
    check_fit(array, blocks)
    if weights is not None:
        array, weights = check_weights(array, weights)
        array = weighted(array, weights)
    if jnp.iscomplexobj(blocks.u_basis) or jnp.iscomplexobj(blocks.v_basis):
        array = array.astype(jnp.result_type(array, 1j))
    totals = blocks.u_basis.shape[1], blocks.v_basis.shape[1]
    plan, arrays = make_plan(
        array, blocks.num_blocks, blocks.dims, domain, codomain, "refined", "auto", tol, totals
    )
    if not isinstance(blocks, Split):  # Whatever else a start holds would only recompile the fit.
        blocks = Blocks(*(getattr(blocks, x.name) for x in fields(Blocks)))
    stop = Stop(positive_integer("max_steps", max_steps), plan.tol)
    result = unweighted(_refine(plan._replace(tol=0.0), *arrays, blocks, stop), weights)
    return checked(result, causes=_CAUSES) if check else result


class Stop(NamedTuple):
    """When a fit ends. Both may be traced, so that changing them compiles nothing."""

    max_steps: int | Integer
    tol: float | Scalar


@jit_unless_plain
def _refine(
    plan: Plan, operators: Operators, domain: Any, codomain: Any, start: Blocks, stop: Stop
) -> Decomposition:
    problem = prepare(plan, operators, domain, codomain)
    return conclude(problem, _from_one_start(plan, problem, start, stop))


class Attempt(NamedTuple):
    """The minimum that one start leads to."""

    split: Split
    """The start, in the coordinates of the data."""
    uncertainty: Scalar
    """That of the start."""
    point: Factors
    converged: Flag
    residual: Scalar
    score: Scalar
    """Akaike's criterion, which compares fits whose blocks differ in size."""


def _model(problem: Problem, blocks: Blocks) -> tuple[BlockModel, Scalar]:
    """The model of the data over their norm, and that norm."""
    norm = lax.stop_gradient(jnp.sqrt(inner(problem.data, problem.data)))
    return BlockModel(problem.data / norm, blocks.u_labels, blocks.v_labels), norm


def minimize(
    plan: Plan, problem: Problem, split: Split, stop: Stop, patient: bool = True
) -> Attempt:
    """Levenberg–Marquardt steps from a split, without derivatives.

    Unless ``patient``, they are solved in single precision and end at the first that fails.
    """
    start, (model, _) = read_blocks(problem, split), _model(problem, split)
    model = replace(model, patient=patient)
    assert start.u_dual is not None
    point = model.normalize(Factors(start.blocks, start.u_dual))
    descend = levenberg_marquardt if patient else gauss_newton
    tol = jnp.asarray(stop.tol, problem.scale.dtype)
    point, converged, loss, _ = descend(model, point, stop.max_steps, tol)
    entries = jnp.sum(split.v_labels[:, None] == split.u_labels[None, :], dtype=loss.dtype)
    score = jnp.log(loss + 10 * rounding_level(loss) ** 2) + 4 * entries / (plan.dim_u * plan.dim_v)
    residual, score = jnp.sqrt(2 * loss), jnp.nan_to_num(score, nan=jnp.inf)
    return Attempt(start.split, start.uncertainty, point, converged, residual, score)


class Candidate(NamedTuple):
    """A least-squares fit that awaits the verdict."""

    best: Attempt
    repeated: Flag
    """Whether another start reached the same fit, or there is no other start."""
    doubtful: Flag


def candidate(problem: Problem, best: Attempt, repeated: Flag) -> Candidate:
    """The attempt, and whether its fit must be examined."""
    doubtful = verdict.worth_examining(problem, best.split, best.uncertainty)
    return Candidate(best, repeated, doubtful)


@small_problems
def _from_one_start(plan: Plan, problem: Problem, start: Blocks, stop: Stop) -> Candidate:
    dtype, pairs = problem.data.dtype, zip(problem.given, problem.found, strict=True)
    u_basis, v_basis = (
        found.coordinates(given.coordinates(basis.astype(dtype)))
        for (given, found), basis in zip(pairs, (start.u_basis, start.v_basis), strict=True)
    )
    split = as_split(replace(start, u_basis=u_basis, v_basis=v_basis), dtype)
    best = minimize(plan, problem, split, stop)
    left = _model(problem, split)[0].linearize(best.point).left
    fitted = replace(split, u_basis=dagger(left_inverse(dagger(best.point.rows))), v_basis=left)
    split, uncertainty = confirm_margins(problem, best.split, fitted)
    best = best._replace(split=split, uncertainty=uncertainty)
    return candidate(problem, best, jnp.asarray(plan.starts == 1 or plan.solver == "element"))


def conclude(problem: Problem, found: Candidate) -> Decomposition:
    """Judge a fit, and give it the derivatives of a minimiser."""
    unexamined = found.best.uncertainty, found.best.split.sizes_match
    return _result(problem, found.best, *_examined(found.doubtful, unexamined, problem, found))


@if_needed
def _examined(problem: Problem, found: Candidate) -> tuple[Scalar, Flag]:
    split, uncertainty, point, _, residual, _ = found.best
    model, _ = _model(problem, split)
    return verdict.examine_fit(split, uncertainty, model, point, residual, found.repeated)


@quick_jit
def _result(
    problem: Problem, best: Attempt, uncertainty: Scalar, sizes_match: Flag
) -> Decomposition:
    assert best.split.margins is not None
    margins = best.split.margins._replace(converged=best.converged)
    split = replace(best.split, sizes_match=sizes_match, margins=margins)
    return report(problem, at_minimum(problem, split, uncertainty, best.point))


def at_minimum(problem: Problem, start: Split, uncertainty: Scalar, point: Factors) -> Fit:
    """The fit at a known minimiser, with the minimiser's derivatives in the data."""
    model, norm = _model(problem, start)
    point = as_minimizer(model, point, replace(model, patient=False))
    u_labels, v_labels = model.u_labels, model.v_labels
    left = model.linearize(point).left * norm
    u_basis = orient(dagger(left_inverse(dagger(point.rows))), u_labels)
    v_basis = orient(left, v_labels)
    on_u, on_v = matmul(point.rows, u_basis), on_label(cross(v_basis, left), v_labels)
    return Fit(
        split=replace(start, u_basis=u_basis, v_basis=v_basis),
        blocks=on_blocks(premultiply(on_v, times(point.blocks, on_u)), u_labels, v_labels),
        residual=relative_misfit(problem.data, left, *point),
        uncertainty=uncertainty,
    )
