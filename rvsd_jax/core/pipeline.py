"""``decompose``: the stages in order."""

from functools import partial
from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.adjoint import AdjointOperator, adjoint_operator
from rvsd_jax.core.alignment import split_large
from rvsd_jax.core.eigen_split import eigen_split
from rvsd_jax.core.null_space import NullSpace, null_space
from rvsd_jax.core.options import Dims, Method, Solver, check_tol
from rvsd_jax.core.problem import Plan, Problem, check_arrays, make_plan, prepare
from rvsd_jax.core.refinement import refine
from rvsd_jax.core.report import Fit, read_blocks, report
from rvsd_jax.core.result import Decomposition, DecompositionError, checked
from rvsd_jax.core.status import Margins
from rvsd_jax.core.unknown_count import discover, doubt_of
from rvsd_jax.linalg.stacks import to_stack


def split_algebra(
    plan: Plan, problem: Problem, algebra: NullSpace, key: Array | None, evenness: Any = 0.0
) -> tuple[Fit, Margins]:
    """Stage 3, and the fit of the blocks that it finds."""
    split = eigen_split(algebra, dims=plan.sizes, key=key, evenness=evenness)
    margins = Margins(algebra.floor, algebra.gap, algebra.converged, algebra.balance)
    return read_blocks(problem, split, margins), margins


def _find_blocks(
    plan: Plan, problem: Problem, adjoint: AdjointOperator, key: Array | None, evenness: Any = 0.0
) -> tuple[Fit, Margins]:
    if plan.one_element:
        precision = 1e-4 if plan.method == "refined" else plan.precision
        split, margins = split_large(adjoint, plan.num_blocks, plan.sizes, precision, key)
        return read_blocks(problem, split, margins), margins
    algebra = null_space(adjoint, plan.num_blocks, solver=plan.solver)
    return split_algebra(plan, problem, algebra, key, evenness)


@partial(jax.jit, static_argnums=0)
def run(
    plan: Plan, operators: Array, domain: Array | None, codomain: Array | None, key: Array | None
) -> Decomposition:
    """The compiled pipeline."""
    problem = prepare(plan, operators, domain, codomain)
    if plan.method == "refined":
        fit, margins = refine(_find_blocks, plan, problem, key)
    else:
        adjoint = adjoint_operator(to_stack(problem.stack), whiten=plan.method == "spectral")
        fit, margins = _find_blocks(plan, problem, adjoint, key)
    return report(plan, problem, fit, margins)


@entry_point
@maskable
def decompose(
    operators: ArrayLike,
    num_blocks: int | None = None,
    *,
    dims: Dims | None = None,
    domain: ArrayLike | None = None,
    codomain: ArrayLike | None = None,
    method: Method = "refined",
    solver: Solver = "auto",
    tol: float | None = None,
    key: Array | None = None,
    check: bool = True,
) -> Decomposition:
    """Find direct sums U = ⊕U_j and V = ⊕V_j with B_i U_j ⊆ V_j, from noisy operators B_i.

    Works under jit, vmap and both modes of differentiation, to any order.

    Args:
        operators: Shape (m, dim V, dim U), real or complex. The result has the same dtype.
        num_blocks: The number of blocks, static. Their sizes are found from the data. With
            neither this nor ``dims``, a plain call finds the finest blocks, repeated and zero
            blocks included: see ``classes`` and ``noise`` in the result.
        dims: Static block sizes, as (3, 4) or as (dim U_j, dim V_j) pairs; the blocks come in
            this order. If they add up to less than the shape, U and V are dominant subspaces.
        domain: Columns that span a noisy U inside the operators' input space.
        codomain: Columns that span a noisy V inside their output space.
        method: "published" is the algorithm of Chandra, Garg, Kayal, Mittal and Sinha
            (ITCS 2024). "spectral" whitens first and spaces the eigenvalues evenly. "refined"
            then fits least squares, which is as accurate as the data allow.
        solver: "dense" factorises, "iterative" is matrix-free, "auto" picks by size.
        tol: With no count, the relative size of the noise, which picks one of the result's
            ``levels``. If None it is read from the data; 0 accepts only exact blocks.
        key: A JAX random key. None stands for one fixed key, so results repeat.
        check: Whether a failure raises (plain call) or gives NaN bases (under a
            transformation). With False it returns the best effort; read ``status``.

    Raises:
        ValueError: A shape or an option is wrong, or the problem cannot fit in memory.
        DecompositionError: The blocks cannot be trusted.

    >>> import rvsd_jax as rv
    >>> truth = rv.planted(jax.random.key(0), dims=(2, 3), kappa=10, noise=1e-4)
    >>> rv.decompose(truth.operators, 2).sizes.tolist()
    [[2, 2], [3, 3]]
    """
    if num_blocks is None and dims is None:
        check_arrays(operators, domain, codomain, method, solver)
        options: dict[str, Any] = {"method": method, "solver": solver, "key": key, "check": False}

        def solve(count: int, b: Any, u: Any, v: Any) -> Decomposition:
            return decompose(b, count, domain=u, codomain=v, **options)

        result = discover(operators, domain, codomain, check_tol(tol), key, solve)
        if check and (doubt := doubt_of(result)):
            raise DecompositionError(result, doubt)
    elif tol is not None:
        raise ValueError("tol picks among the counts that the data support: give it or the count")
    else:
        plan, arrays = make_plan(operators, num_blocks, dims, domain, codomain, method, solver)
        result = run(plan, *arrays, key)
    return checked(result) if check else result
