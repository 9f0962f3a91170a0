"""Checks on shapes and options. All of them run at trace time."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from jax import Array

from rvsd_jax.linalg.checks import positive_integer
from rvsd_jax.linalg.inputs import as_inexact
from rvsd_jax.linalg.shapes import Matrix, Operators, Sizes

Method = Literal["published", "spectral", "refined"]
Solver = Literal["auto", "dense", "iterative", "element"]
OwnMethod = Callable[[Operators, int, Array], Any]
"""From the operators, the number of blocks and a key to bases of the blocks."""
Dims = Sequence[int | Sequence[int]]


def check_operators(operators: Any) -> Operators:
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


def check_sizes(dims: Dims | None, held: tuple[int, ...]) -> Sizes | None:
    """Require sizes that add up to the (blocks, dim U, dim V) of a null space."""
    if dims is None:
        return None
    sizes = block_sizes(dims)
    asked = (len(sizes), *map(sum, zip(*sizes, strict=True)))
    if asked != held:
        raise ValueError(f"dims give (blocks, dim U, dim V) = {asked}; the space has {held}")
    return sizes


def check_dimension(
    space: str, name: str, ambient: int, columns: Matrix | None, asked: int | None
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


def check_tol(tol: float | None) -> float | None:
    """Require a relative size, or None."""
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
