"""CUR decomposition: an approximation from real columns and rows."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax
from jax.experimental import sparse

from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import (
    abs2,
    as_key,
    cross,
    dagger,
    epsilon,
    is_traced,
    matmul,
    probe,
    safe_divide,
)
from rvsd_jax.linalg.checks import check_choice, positive_integer, require_finite
from rvsd_jax.lowrank import svd
from rvsd_jax.lowrank.cur_core import fit_core
from rvsd_jax.lowrank.maps import Map, as_map

Method = Literal["pivot", "leverage", "norm"]
Core = Literal["optimal", "intersection"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CUR:
    """a ≈ c · u · r, with c = a[:, columns] and r = a[rows]. Both are sparse if ``a`` is.

    Attributes:
        c: The chosen columns of ``a``.
        u: The core between them.
        r: The chosen rows.
        rows: Their numbers in ``a``.
        columns: The numbers of the chosen columns.
    """

    c: Any = field(repr=False)
    u: Array = field(repr=False)
    r: Any = field(repr=False)
    rows: Array
    columns: Array

    @property
    def ok(self) -> Array:
        """Whether the data are finite."""
        return jnp.all(jnp.isfinite(self.u), axis=(-2, -1))

    @property
    @entry_point
    @maskable
    def approximation(self) -> Array:
        """The dense product."""
        c, r = (x.todense() if hasattr(x, "todense") else x for x in (self.c, self.r))
        return matmul(matmul(jnp.asarray(c), self.u), jnp.asarray(r))


def _take(a: Map, indices: Array) -> Array:
    """Some columns, dense."""
    if a.is_dense:
        return dagger(a.data[indices]) if a.flipped else a.data[:, indices]
    return a((jnp.arange(a.shape[1])[:, None] == indices[None, :]).astype(a.dtype))


def _greedy(a: Map, target: Array, count: int) -> Array:
    """Pivot on the column that explains most of what is left of ``target``'s columns."""
    norms = a.column_squares()

    def step(k: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        chosen, basis, left, overlaps = state
        # Downdated norms are rounding error below this.
        usable = left > 100 * epsilon(left) * norms
        gains = jnp.where(usable, safe_divide(jnp.sum(abs2(overlaps), axis=1), left), 0)
        best = jnp.argmax(gains.at[chosen].set(-1, mode="drop")).astype(chosen.dtype)
        column = _take(a, best[None])
        for _ in range(2):
            column = column - matmul(basis, cross(basis, column))
        column = safe_divide(column, jnp.linalg.norm(column)) * usable[best]
        row = a.adjoint(column)
        overlaps = overlaps - row * cross(column, target)
        basis = basis.at[:, k].set(column[:, 0])
        return chosen.at[k].set(best), basis, left - abs2(row[:, 0]), overlaps

    none = jnp.full(count, a.shape[1], jnp.int32)
    start = none, jnp.zeros((a.shape[0], count), a.dtype), norms, a.adjoint(target)
    return lax.fori_loop(0, count, step, start)[0]


def _sample(key: Array, weights: Array, count: int) -> Array:
    """Distinct indices, each drawn in proportion to its weight."""
    logs = jnp.log(jnp.maximum(weights / jnp.max(weights), 1e-30))
    scores = jnp.nan_to_num(logs) + jax.random.gumbel(key, logs.shape, logs.dtype)
    return lax.top_k(scores, count)[1]


def _choose(
    a: Map, rank: int, counts: tuple[int, int], method: Method, key: Array
) -> tuple[Array, Array]:
    keys = jax.random.split(key)
    if method == "pivot":
        # A rough basis of the dominant columns is target enough.
        sketch = probe((a.shape[1], min(2 * counts[1] + 4, *a.shape)), a.dtype, stream=8)
        sketch = lapack.qr(a.adjoint(lapack.qr(a(sketch))[0]))[0]
        columns = _greedy(a, a(sketch), counts[1])
        kept = a.adjoint(lapack.qr(_take(a, columns))[0])
        return _greedy(a.adjoint, kept, counts[0]), columns
    weights = a.adjoint.column_squares(), a.column_squares()
    if method == "leverage":
        u, _, vt = svd.solve(a, rank, "auto", 1e-2, 50, None)
        weights = jnp.sum(abs2(u), axis=1), jnp.sum(abs2(vt), axis=0)
    return _sample(keys[0], weights[0], counts[0]), _sample(keys[1], weights[1], counts[1])


@partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _cur(
    a: Map, rank: int, counts: tuple[int, int], method: Method, core: Core, key: Array | None
) -> CUR:
    fixed = lax.stop_gradient(a)
    largest = jnp.max(jnp.abs(fixed.data if a.is_dense else fixed.data.data), initial=0)
    unit = Map(fixed.data * safe_divide(jnp.ones_like(largest), largest))
    rows, columns = _choose(unit, rank, counts, method, as_key(key))
    c, r = _take(a, columns), dagger(_take(a.adjoint, rows))
    # W⁺ = W⁺ W W⁺, so the intersection W gives its core by the same fit.
    u = fit_core(c, a, r) if core == "optimal" else fit_core(c[rows], Map(c[rows]), c[rows])
    return CUR(c, u + 0 * largest, r, rows, columns)


@entry_point
@maskable
def cur(
    a: Any,
    rank: int,
    *,
    num_rows: int | None = None,
    num_columns: int | None = None,
    method: Method = "pivot",
    core: Core = "optimal",
    key: Array | None = None,
    check: bool = True,
) -> CUR:
    """Approximate a matrix by some of its own columns and rows.

    Dense input works under jit, vmap and grad; the indices count as constants.

    Args:
        a: An array, or a SciPy or JAX sparse matrix.
        rank: The rank to compete with, and the default for the next two.
        num_rows: How many distinct rows to take.
        num_columns: How many distinct columns to take.
        method: "pivot" greedily takes what reduces the error most, and needs no key. "leverage"
            samples by the leverage scores of this rank. "norm" samples by squared norm, in O(m n).
        core: "optimal" is C⁺ A R⁺. "intersection" is the pseudo-inverse of ``a[rows][:, columns]``,
            which reads nothing else of ``a`` but can be far less accurate.
        key: For the sampling methods. None stands for one fixed key.
        check: Whether a plain call raises if the data are not finite. Otherwise ``u`` is NaN.

    Returns:
        A :class:`CUR`. For ``a`` of shape (m, n), ``c`` has shape (m, num_columns), ``u`` has
        (num_columns, num_rows) and ``r`` has (num_rows, n).

    >>> table = jnp.outer(jnp.arange(1.0, 5.0), jnp.arange(1.0, 4.0))
    >>> bool(jnp.allclose(cur(table, 1).approximation, table))
    True
    """
    check_choice("method", method, Method)
    check_choice("core", core, Core)
    matrix = as_map(np.asarray(a) if isinstance(a, np.memmap) else a)
    if matrix.free is not None:
        raise ValueError("cur needs the entries of a, so it cannot be matrix-free")
    rank = svd.check_rank(rank, matrix.shape)
    rows, columns = (
        rank if count is None else positive_integer(name, count)
        for name, count in (("num_rows", num_rows), ("num_columns", num_columns))
    )
    if rows > matrix.shape[0] or columns > matrix.shape[1]:
        raise ValueError(
            f"a has shape {matrix.shape}, too small for {rows} rows and {columns} columns"
        )
    found = _cur(matrix, rank, (rows, columns), method, core, key)
    if is_traced(found):
        return found
    if check:
        require_finite("the data", found.u)
    if matrix.is_dense:
        return found
    compress: Any = scipy.sparse.csr_array if scipy.sparse.issparse(a) else sparse.BCOO.fromdense
    c, r = (compress(np.asarray(x)) for x in (found.c, found.r))
    return CUR(c, found.u, r, found.rows, found.columns)
