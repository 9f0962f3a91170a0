"""The mean and the scatter of rows, in one pass and without cancellation."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rvsd_jax.backend.compiling import is_plain_call
from rvsd_jax.backend.cpu import CACHED_ROW_ENTRIES
from rvsd_jax.backend.entry import standard_promotion
from rvsd_jax.linalg.arrays import dagger, is_traced, matmul
from rvsd_jax.lowrank.centring import HostRows, Mean, split_sum
from rvsd_jax.lowrank.maps import CHUNK_ENTRIES, is_sharded, row_chunks


class Moments(NamedTuple):
    mean: Mean
    scatter: Array
    """Σ (x − mean)ᴴ (x − mean) / scale², or only its diagonal."""
    scale: Array


class _Sums(NamedTuple):
    """Of the rows less ``shift``, which is close to their mean, over ``scale``."""

    shift: Array
    scale: Array
    first: Array
    second: Array


@partial(jax.jit, static_argnums=1)
def _start(rows: Array, full: bool) -> _Sums:
    rows = lax.stop_gradient(rows)
    # About the first row, so that a constant column is shifted to exactly zero.
    shift, n = rows[0] + jnp.mean(rows - rows[:1], axis=0), rows.shape[1]
    spread, largest = jnp.max(jnp.abs(rows - shift[None])), jnp.max(jnp.abs(rows))
    scale = jnp.where(spread > 0, spread, jnp.where(largest > 0, largest, 1))
    return _Sums(shift, scale, 0 * shift, jnp.zeros((n, n) if full else n, rows.dtype))


def _added(sums: _Sums, rows: Any, basis: Any, product: Callable[[Any, Any], Any]) -> _Sums:
    """For the arrays and the matrix product of JAX, or for those of NumPy."""
    rows = rows - sums.shift[None]
    rows *= 1 / sums.scale
    rows = rows if basis is None else product(rows, basis)
    full = sums.second.ndim == 2
    second = product(dagger(rows), rows) if full else (rows.conj() * rows).sum(axis=0)
    first = product(rows.__array_namespace__().ones(len(rows), rows.dtype), rows)
    return sums._replace(first=sums.first + first, second=sums.second + second)


@jax.jit
def _add(sums: _Sums, rows: Array, basis: Array | None) -> _Sums:
    return _added(sums, rows, basis, matmul)


def _on_host(start: _Sums, x: HostRows, basis: Array | None) -> _Sums:
    """NumPy uses the symmetry of the product, which XLA does not, and needs no copy of the rows."""
    sums, basis = jax.device_get((start, basis))
    wide = np.result_type(sums.first, float)  # The runs are short, so their sums are many.
    sums = sums._replace(first=sums.first.astype(wide), second=sums.second.astype(wide))
    # A run of wide rows must be long enough to be worth adding to a matrix.
    step = max(CACHED_ROW_ENTRIES // x.shape[1], x.shape[1] if sums.second.ndim == 2 else 1)
    with np.errstate(all="ignore"):  # Entries that are not finite are reported later.
        for first in range(0, x.shape[0], step):
            sums = _added(sums, x[first : first + step], basis, np.matmul)
        return jax.tree.map(lambda x, like: x.astype(like.dtype), sums, start)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _add_in_chunks(step: int, sums: _Sums, x: Array, basis: Array | None) -> _Sums:
    def add(k: Array, sums: _Sums) -> _Sums:
        return _add(sums, lax.dynamic_slice_in_dim(x, k * step, step), basis)

    whole = len(x) // step
    return _add(lax.fori_loop(0, whole, add, sums), x[whole * step :], basis)


@_add_in_chunks.defjvp
@standard_promotion
def _add_in_chunks_jvp(step: int, primals: Any, tangents: Any) -> tuple[_Sums, _Sums]:
    """Through the loop, a gradient would add an array of the size of x for every chunk."""
    return _add_in_chunks(step, *primals), jax.jvp(_add, primals, tangents)[1]


@partial(jax.jit, static_argnums=(2, 3))
def _on_device(x: Array, basis: Array | None, full: bool, in_chunks: bool) -> _Sums:
    step = CHUNK_ENTRIES // x.shape[1]
    if not in_chunks or step < 64 or len(x) < 2 * step:
        return _add(_start(x, full), x, basis)
    return _add_in_chunks(step, _start(x[:: len(x) // step], full), x, basis)


def _sums(x: Any, basis: Array | None, full: bool) -> _Sums:
    if not isinstance(x, HostRows):
        # A traced array may turn out to be sharded, and chunks would then gather it.
        plain = jax.device_count() == 1 or not (is_sharded(x) or is_traced(x))
        return _on_device(x, basis, full, plain and jax.default_backend() == "cpu")
    sums = _start(x.sample(), full)
    if is_plain_call() and jax.default_backend() == "cpu":
        return _on_host(sums, x, basis)
    for rows in row_chunks(x):
        # Waiting for the step before last bounds the memory, and lets copying overlap work.
        previous, sums = sums, _add(sums, x[rows], basis)
        jax.block_until_ready(previous.first)
    return sums


@partial(jax.jit, static_argnums=1)
def _finish(sums: _Sums, count: int) -> Moments:
    mean = sums.first / float(count)
    part = jnp.outer(mean.conj(), sums.first) if sums.second.ndim == 2 else mean.conj() * sums.first
    return Moments(split_sum(sums.shift, mean * sums.scale), sums.second - part, sums.scale)


def moments(x: Array | HostRows, full: bool) -> Moments:
    """The mean row and the scatter, which is a matrix if ``full``.

    Rows on the host stream through in chunks. Sharded rows are summed where they lie, and only
    the sums are reduced.
    """
    return _finish(_sums(x, None, full), x.shape[0])


def scatter_along(x: Array | HostRows, basis: Array, scale: Array) -> Array:
    """The scatter of the coordinates x · basis, over scale²."""
    if isinstance(x, HostRows) and x.origin is not None and not is_traced(basis):
        sums = _sums(x.along(basis), None, True)
    else:
        sums = _sums(x, basis, True)
    return _finish(sums, x.shape[0]).scatter * (sums.scale / scale) ** 2
