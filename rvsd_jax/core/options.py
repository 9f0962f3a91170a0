"""Checks on shapes and options. All of them run at trace time."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from jax import Array

from rvsd_jax.backend.cpu import DENSE_UP_TO
from rvsd_jax.linalg.checks import check_choice, positive_integer
from rvsd_jax.linalg.inputs import as_inexact
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.linalg.shapes import Sizes

Method = Literal["published", "spectral", "refined"]
Solver = Literal["auto", "dense", "iterative"]
Dims = Sequence[int | Sequence[int]]


def check_operators(operators: Any) -> Array:
    """The operators as an inexact array of shape (m, dim V, dim U)."""
    array = as_inexact(operators, "operators")
    if array.ndim != 3 or array.size == 0:
        hint = "; use jax.vmap for a batch" if array.ndim > 3 else ""
        raise ValueError(
            f"operators must have a non-empty shape (m, dim V, dim U), not {array.shape}{hint}"
        )
    return array


def check_count(num_blocks: Any, dim_u: int, dim_v: int) -> int:
    """Require a number of blocks that the spaces can hold."""
    if isinstance(num_blocks, list | tuple):
        raise ValueError(f"num_blocks is a count; pass block sizes as dims={num_blocks}")
    count = positive_integer("num_blocks", num_blocks)
    if count > min(dim_u, dim_v):
        raise ValueError(
            f"{count} blocks do not fit in dim U = {dim_u} and dim V = {dim_v}: "
            "each block needs at least one dimension of each"
        )
    return count


def check_tol(tol: float | None) -> float | None:
    """Require a relative size of the noise, or None."""
    if tol is not None and not 0 <= tol < 1:
        raise ValueError(f"tol must be a relative size from 0 to below 1, not {tol}")
    return None if tol is None else float(tol)


def block_sizes(dims: Dims) -> Sizes:
    """Read sizes such as (3, 4) or ((2, 3), (4, 4)) as (dim U_j, dim V_j) pairs."""
    if not np.iterable(dims) or isinstance(dims, str) or len(dims) == 0:
        raise ValueError(f"dims must list each block's size, such as (3, 4), not {dims!r}")
    sizes = []
    for entry in dims:
        pair: Any = entry if np.iterable(entry) else (entry, entry)
        if len(pair) != 2:
            raise ValueError(f"each of dims must be a size or a pair (dim U, dim V), not {entry!r}")
        sizes.append((positive_integer("dims", pair[0]), positive_integer("dims", pair[1])))
    return tuple(sizes)


def choose_solver(solver: Solver, shape: tuple[int, ...], dtype: Any, vectors: int) -> Solver:
    """Resolve "auto", and refuse a solver whose ``vectors`` null vectors cannot fit in memory."""
    check_choice("solver", solver, Solver)
    dim_u = shape[2]
    if solver == "dense" or (solver == "auto" and dim_u <= DENSE_UP_TO):
        advice = 'use solver="iterative"'
        require_memory(3 * dim_u**4, dtype, f"the dense solver at dim U = {dim_u}", advice)
        return "dense"
    stack = max(shape[0], dim_u) ** 2 * shape[1]
    require_memory(12 * (vectors + 1) * stack, dtype, "the iterative solver")
    return "iterative"
