"""From the arguments of ``decompose`` to a static plan. Its choices by size are all made here."""

from typing import Any, NamedTuple

import jax

from rvsd_jax.backend.cpu import DENSE_UP_TO, NULL_VECTOR_ENTRIES, QUICK_FIT_UP_TO
from rvsd_jax.core import options
from rvsd_jax.core.options import Dims, Method, OwnMethod, Solver
from rvsd_jax.linalg.checks import check_choice
from rvsd_jax.linalg.inputs import as_inexact
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.linalg.shapes import Matrix, Operators, Sizes
from rvsd_jax.linalg.stacks import Dimensions

START_TOL = 0.03
"""The ``tol`` of a null space that is only the start of a least-squares fit."""
_ALGEBRA_TOL = 1e-4
MOST_STARTS, _MOST_LARGE_STARTS = 16, 6

Arrays = tuple[Operators, Matrix | None, Matrix | None]
"""The operators, the domain and the codomain."""


@jax.tree_util.register_static
class Plan(NamedTuple):
    """Everything that decides what is compiled. JAX takes it for a static argument."""

    num_blocks: int
    sizes: Sizes | None
    dim_u: int
    dim_v: int
    method: Method | OwnMethod
    solver: Solver
    tol: float
    """Where the last iteration stops, as a share of the residual."""

    @property
    def algebra_tol(self) -> float | None:
        """The ``tol`` of the null space."""
        if self.method == "refined":
            return START_TOL if self.dim_u > DENSE_UP_TO else None
        return min(self.tol, _ALGEBRA_TOL) if self.solver == "element" else None

    @property
    def starts(self) -> int:
        """The most starts that the refined method tries."""
        if self.num_blocks == 1:
            return 1
        return _MOST_LARGE_STARTS if self.solver == "element" else MOST_STARTS

    @property
    def for_restarts(self) -> Plan:
        """Heavy noise hides the blocks of one element, but not those of all s null vectors."""
        affordable = self.num_blocks * self.dim_u**2 <= NULL_VECTOR_ENTRIES
        return (
            self._replace(solver="iterative") if self.solver == "element" and affordable else self
        )


def default_tol(dim_u: int) -> float:
    """1e-8 up to dim U = 128, rising as a power of dim U to 1e-2 at 256, and 0.3 from 303.

    At 1e-8, finite differences of the answer are good to seven digits. Where a step takes long,
    digits that far below the noise are not worth their time.
    """
    return min(1e-8 * max(dim_u / QUICK_FIT_UP_TO, 1) ** 20, 0.3)


def choose_solver(solver: Solver, shape: Dimensions, dtype: Any, count: int) -> Solver:
    """Resolve "auto" for a stack of this shape, and refuse a solver that cannot fit in memory."""
    check_choice("solver", solver, Solver)
    m, dim_u, dim_v = shape
    if solver == "dense" or (solver == "auto" and dim_u <= DENSE_UP_TO):
        advice = 'use solver="iterative"'
        require_memory(3 * dim_u**4, dtype, f"the dense solver at dim U = {dim_u}", advice)
        return "dense"
    vectors, entries = 0 if solver == "element" else count, max(dim_v, dim_u) ** 2
    require_memory(24 * (vectors + m) * entries, dtype, "the iterative solver")
    return "element" if solver == "element" else "iterative"


def check_arrays(
    operators: Any, domain: Any, codomain: Any, method: Method | OwnMethod, solver: Solver
) -> Arrays:
    """Check what does not depend on the blocks, and return the arrays."""
    if not callable(method):
        check_choice("method", method, Method)
    check_choice("solver", solver, Solver)
    if (method, solver) == ("published", "element"):
        raise ValueError('the published method holds all s null vectors: use solver="iterative"')
    operators = options.check_operators(operators)
    domain = None if domain is None else as_inexact(domain, "domain")
    codomain = None if codomain is None else as_inexact(codomain, "codomain")
    options.check_dimension("U", "domain", operators.shape[2], domain, None)
    options.check_dimension("V", "codomain", operators.shape[1], codomain, None)
    return operators, domain, codomain


def make_plan(
    operators: Any,
    num_blocks: int | None,
    dims: Dims | None,
    domain: Any,
    codomain: Any,
    method: Method | OwnMethod,
    solver: Solver,
    tol: float | None = None,
    totals: tuple[int | None, int | None] = (None, None),
) -> tuple[Plan, Arrays]:
    """Check the arguments of ``decompose``; return the plan and the arrays.

    ``totals`` are dim U and dim V, if they are known although ``dims`` is not.
    """
    operators, domain, codomain = check_arrays(operators, domain, codomain, method, solver)
    sizes = None if dims is None else options.block_sizes(dims)
    if sizes is None and num_blocks is None:
        raise ValueError("give num_blocks or dims")
    if sizes is not None:
        totals = sum(u for u, _ in sizes), sum(v for _, v in sizes)
    m, rows, columns = operators.shape
    dim_u = options.check_dimension("U", "domain", columns, domain, totals[0])
    dim_v = options.check_dimension("V", "codomain", rows, codomain, totals[1])
    count = options.check_count(
        len(sizes or ()) if num_blocks is None else num_blocks, dim_u, dim_v
    )
    if sizes is not None and count != len(sizes):
        raise ValueError(f"num_blocks is {count}, but dims lists {len(sizes)} blocks")
    if dim_u > m * dim_v or dim_v > m * dim_u:
        raise ValueError(
            f"{m} operator(s) cannot tie dim U = {dim_u} to dim V = {dim_v}: one is more than {m} "
            "times the other; pass dims that add up to the true dimensions"
        )
    # One block is the whole space by any method, and whitening judges that best.
    if count == 1 and (method == "published" or (method == "refined" and sizes is None)):
        method = "spectral"
    if method != "published" and solver != "dense" and dim_u > DENSE_UP_TO:
        solver = "element"
    solver = choose_solver(solver, Dimensions(m, dim_u, dim_v), operators.dtype, count)
    tol = options.check_tol(tol)
    plan = Plan(
        count, sizes, dim_u, dim_v, method, solver, default_tol(dim_u) if tol is None else tol
    )
    return plan, (operators, domain, codomain)
