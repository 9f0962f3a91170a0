"""From the arguments of ``decompose`` to a static plan and a problem of unit scale."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.backend.cpu import DENSE_UP_TO
from rvsd_jax.core import options
from rvsd_jax.core.ambient import WHOLE, Span, restrict, span
from rvsd_jax.core.options import Dims, Method, Solver
from rvsd_jax.linalg.arrays import dagger
from rvsd_jax.linalg.checks import check_choice
from rvsd_jax.linalg.inputs import as_inexact
from rvsd_jax.linalg.shapes import Sizes
from rvsd_jax.linalg.stacks import tall, to_stack, wide


class Plan(NamedTuple):
    """Everything that decides what is compiled."""

    num_blocks: int
    sizes: Sizes | None
    dim_u: int
    dim_v: int
    method: Method
    solver: Solver
    one_element: bool
    """Whether to follow one element of the algebra instead of a whole basis of it."""

    @property
    def precision(self) -> float:
        """Where the last descent stops, as a share of the residual.

        Small problems go on until finite differences are good to seven digits. Where a step
        takes long, digits that far below the noise are not worth it.
        """
        if self.method == "refined":
            return 1e-8 if self.dim_u <= 128 else 1e-2
        return 1e-8 if self.dim_u < 512 else 1e-4


def _dimension(
    space: str, name: str, ambient: int, columns: Array | None, asked: int | None
) -> int:
    """The dimension of U or V, checked against the shapes."""
    available = ambient
    if columns is not None:
        if columns.ndim != 2 or len(columns) != ambient or columns.size == 0:
            raise ValueError(
                f"{name} must hold columns of length {ambient} that span {space}, "
                f"not shape {columns.shape}"
            )
        available = min(columns.shape)
    if asked is not None and asked > available:
        source = "the operators have" if columns is None else f"{name} has"
        raise ValueError(f"dims add up to dim {space} = {asked}, but {source} only {available}")
    return asked or available


def check_arrays(
    operators: Any, domain: Any, codomain: Any, method: Method, solver: Solver
) -> tuple[Array, Array | None, Array | None]:
    """Check what does not depend on the blocks, and return the arrays."""
    check_choice("method", method, Method)
    check_choice("solver", solver, Solver)
    operators = options.check_operators(operators)
    domain = None if domain is None else as_inexact(domain, "domain")
    codomain = None if codomain is None else as_inexact(codomain, "codomain")
    _dimension("U", "domain", operators.shape[2], domain, None)
    _dimension("V", "codomain", operators.shape[1], codomain, None)
    return operators, domain, codomain


def make_plan(
    operators: Any,
    num_blocks: int | None,
    dims: Dims | None,
    domain: Any,
    codomain: Any,
    method: Method,
    solver: Solver,
) -> tuple[Plan, tuple[Array, Array | None, Array | None]]:
    """Check the arguments of ``decompose``; return the plan and the arrays."""
    operators, domain, codomain = check_arrays(operators, domain, codomain, method, solver)
    sizes = None if dims is None else options.block_sizes(dims)
    if sizes is None and num_blocks is None:
        raise ValueError("give num_blocks or dims")
    asked = (None, None) if sizes is None else tuple(map(sum, zip(*sizes, strict=True)))
    m, rows, columns = operators.shape
    dim_u = _dimension("U", "domain", columns, domain, asked[0])
    dim_v = _dimension("V", "codomain", rows, codomain, asked[1])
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
    method = "spectral" if count == 1 and (method == "published" or sizes is None) else method
    large = method != "published" and dim_u > DENSE_UP_TO
    shape = (dim_v, m, dim_u)
    solver = options.choose_solver(solver, shape, operators.dtype, 1 if large else count)
    plan = Plan(count, sizes, dim_u, dim_v, method, solver, large and solver == "iterative")
    return plan, (operators, domain, codomain)


class Problem(NamedTuple):
    """The operators divided by ``scale``, in the stack layout."""

    data: Array
    """Restricted to the ``given`` domain and codomain: what the answer should fit."""
    stack: Array
    """Restricted further to the dominant subspaces ``found``, if ``dims`` leave room."""
    given: tuple[Span, Span]
    found: tuple[Span, Span]
    scale: Array
    finite: Array


def prepare(plan: Plan, operators: Array, domain: Array | None, codomain: Array | None) -> Problem:
    """Scale the input so that nothing overflows, and restrict it to U and V."""
    given = [x for x in (operators, domain, codomain) if x is not None]
    dtype = jnp.result_type(*given)
    finite = jnp.all(jnp.stack([jnp.all(jnp.isfinite(x)) for x in given]))

    def unit(x: Array) -> tuple[Array, Array]:
        scale = lax.stop_gradient(jnp.max(jnp.max(jnp.abs(x), axis=-1)))
        return (x / scale).astype(dtype), scale

    ambient, scale = unit(to_stack(operators))
    domain, codomain = (None if x is None else unit(x)[0] for x in (domain, codomain))
    u_given = WHOLE if domain is None else span(domain, plan.dim_u)
    v_given = WHOLE if codomain is None else span(codomain, plan.dim_v)
    data = restrict(ambient, u_given, v_given)
    u_found = span(dagger(tall(data)), plan.dim_u) if plan.dim_u < data.shape[2] else WHOLE
    v_found = span(wide(data), plan.dim_v) if plan.dim_v < data.shape[0] else WHOLE
    stack = restrict(data, u_found, v_found)
    return Problem(data, stack, (u_given, v_given), (u_found, v_found), scale, finite)
