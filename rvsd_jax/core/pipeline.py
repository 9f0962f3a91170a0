"""``decompose``: the stages in order."""

from dataclasses import replace
from typing import Any

from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from rvsd_jax.backend.compiling import jit_unless_plain, quick_jit
from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.adjoint import adjoint_operator
from rvsd_jax.core.eigen_split import Split, eigen_split
from rvsd_jax.core.fit import read_blocks, report
from rvsd_jax.core.null_space import null_space
from rvsd_jax.core.options import Dims, Method, OwnMethod, Solver, check_tol
from rvsd_jax.core.own_method import run_own_method
from rvsd_jax.core.plan import Plan, check_arrays, make_plan
from rvsd_jax.core.problem import prepare
from rvsd_jax.core.refine import conclude
from rvsd_jax.core.restarts import Start, best_of_starts
from rvsd_jax.core.result import Decomposition, DecompositionError, checked
from rvsd_jax.core.unknown_count import discover, search_failure
from rvsd_jax.core.weights import check_weights, unweighted, weighted
from rvsd_jax.linalg.arrays import as_key
from rvsd_jax.linalg.shapes import Matrix, Operators


def find_blocks(plan: Plan, operators: Operators, start: Start) -> Split:
    """Stages 1 to 3. The "published" method leaves each of their improvements off."""
    improved = plan.method != "published"
    adjoint = adjoint_operator(operators, whiten=improved and start.passes)
    algebra = null_space(
        adjoint,
        plan.num_blocks,
        reduced=improved,
        solver=plan.solver,
        dims=plan.sizes,
        tol=plan.algebra_tol,
        escalate=start.escalate,
        key=start.key,
    )
    return eigen_split(
        algebra, dims=plan.sizes, spaced=improved, evenness=start.evenness, key=start.key
    )


@quick_jit
def _algebraic(
    plan: Plan, operators: Operators, domain: Any, codomain: Any, key: Array
) -> Decomposition:
    problem = prepare(plan, operators, domain, codomain)
    return report(problem, read_blocks(problem, find_blocks(plan, problem.operators, Start(key))))


@jit_unless_plain
def _refined(
    plan: Plan, operators: Operators, domain: Any, codomain: Any, key: Array
) -> Decomposition:
    """refine(operators, find_blocks(...)), repeated while in doubt."""
    problem = prepare(plan, operators, domain, codomain)
    return conclude(problem, best_of_starts(plan, Partial(find_blocks), problem, key))


def run(
    plan: Plan,
    operators: Operators,
    domain: Matrix | None,
    codomain: Matrix | None,
    key: Array | None,
) -> Decomposition:
    """Carry out a plan on checked arrays. A failure shows only in the result's status."""
    if callable(plan.method):
        return run_own_method(plan.method, plan, operators, domain, codomain, key)
    stages = _refined if plan.method == "refined" else _algebraic
    return stages(plan, operators, domain, codomain, as_key(key))


@entry_point
@maskable
def decompose(
    operators: ArrayLike,
    num_blocks: int | None = None,
    *,
    dims: Dims | None = None,
    domain: ArrayLike | None = None,
    codomain: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    method: Method | OwnMethod = "refined",
    solver: Solver = "auto",
    tol: float | None = None,
    key: Array | None = None,
    check: bool = True,
) -> Decomposition:
    """Find direct sums U = ⊕U_j and V = ⊕V_j with B_i U_j ⊆ V_j, from noisy operators B_i.

    With a count or ``dims`` it works under jit, vmap and both modes of differentiation, to any
    order.

    Args:
        operators: Shape (m, dim V, dim U), real or complex. The result has the same dtype.
        num_blocks: The number of blocks, static. Their sizes are found from the data. With
            neither this nor ``dims``, a plain call finds the finest blocks, repeated and zero
            blocks included: see ``classes`` and ``noise`` in the result.
        dims: Static block sizes, as (3, 4) or as (dim U_j, dim V_j) pairs; the blocks come in
            this order. If they add up to less than the shape, U and V are dominant subspaces.
        domain: Columns that span a noisy U inside the operators' input space.
        codomain: Columns that span a noisy V inside their output space.
        weights: Shape (m,), positive. The fit minimises Σ w_i² ‖B_i − model_i‖_F², so the best
            w_i is 1 over the standard deviation of the noise in B_i. Only their ratios matter.
        method: "published" is the algorithm of Chandra, Garg, Kayal, Mittal and Sinha
            (ITCS 2024). "spectral" whitens first and spaces the eigenvalues evenly. "refined"
            then fits least squares, which is as accurate as the data allow. Your own
            ``method(operators, num_blocks, key)`` returns anything that :func:`refine` takes
            as a start; its blocks are ordered and judged, but not changed.
        solver: Of :func:`null_space`. Unless it is "dense", the spectral and refined methods
            take "element" above dim U = 32.
        tol: Static. With a count or ``dims``, the last iteration stops within this share of the
            residual from its limit; exact data are always solved to rounding. None stands for
            1e-8, which suits finite differences, relaxed smoothly from dim U = 128 to reach 0.3
            at 303. With no count it is instead the relative size of the noise, which picks one of
            the result's ``levels``: None reads it from the data, and 0 accepts only exact blocks.
        key: A JAX random key. None stands for one fixed key, so results repeat.
        check: Whether a failure raises (plain call) or gives NaN bases (under a
            transformation). With False it returns the best effort; read ``status``.

    Returns:
        A :class:`Decomposition`, with ``u_basis`` of shape (dim U, dim U), ``v_basis`` of shape
        (dim V, dim V), ``blocks`` of shape (m, dim V, dim U), and the verdict.

    Raises:
        ValueError: A shape or an option is wrong, or the problem cannot fit in memory.
        DecompositionError: The blocks cannot be trusted.

    >>> import jax, rvsd_jax as rv
    >>> truth = rv.planted(jax.random.key(0), dims=(2, 3), kappa=10, noise=1e-4)
    >>> rv.decompose(truth.operators, 2).sizes.tolist()
    [[2, 2], [3, 3]]
    """
    if weights is not None:
        operators, weights = check_weights(operators, weights)
        operators = weighted(operators, weights)

    def solve(count: int | None, b: Any, u: Any, v: Any, tol: float | None = None) -> Decomposition:
        plan, arrays = make_plan(b, count, dims, u, v, method, solver, tol)
        return run(plan, *arrays, key)

    if num_blocks is not None or dims is not None:
        result = unweighted(solve(num_blocks, operators, domain, codomain, tol), weights)
        return checked(result) if check else result

    check_arrays(operators, domain, codomain, method, solver)
    result = discover(operators, domain, codomain, check_tol(tol), key, solve)
    if weights is not None and result.ok and result.copies is None:
        # The search may have fitted in units of its own choice, but the weights prescribe them.
        fitted = solve(result.num_blocks, operators, domain, codomain)
        if fitted.ok:
            result = replace(fitted, levels=result.levels, next_residual=result.next_residual)
    result = unweighted(result, weights)
    if check and (cause := search_failure(result)):
        raise DecompositionError(result, cause)
    return checked(result) if check else result
