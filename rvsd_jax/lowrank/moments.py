"""The mean and the scatter of rows, in one pass and without cancellation."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rvsd_jax.linalg.arrays import dagger, is_traced, matmul
from rvsd_jax.linalg.inputs import working_dtype
from rvsd_jax.lowrank.maps import CHUNK_ENTRIES, is_sharded, row_chunks


class Sums(NamedTuple):
    """Of the rows less ``shift``, which is close to their mean, over ``scale``."""

    shift: Array
    scale: Array
    first: Array
    second: Array


@partial(jax.jit, static_argnums=1)
def _start(rows: Array, full: bool) -> Sums:
    rows = lax.stop_gradient(rows)
    shift, n = jnp.mean(rows, axis=0), rows.shape[1]
    largest = jnp.max(jnp.abs(rows))
    second = jnp.zeros((n, n) if full else n, rows.dtype)
    return Sums(shift, jnp.where(largest > 0, largest, 1), 0 * shift, second)


@jax.jit
def _add(sums: Sums, rows: Array) -> Sums:
    rows = (rows - sums.shift[None]) * (1 / sums.scale)
    full = sums.second.ndim == 2
    second = matmul(dagger(rows), rows) if full else jnp.sum(rows.conj() * rows, axis=0)
    first = matmul(jnp.ones(len(rows), rows.dtype), rows)
    return sums._replace(first=sums.first + first, second=sums.second + second)


@partial(jax.jit, static_argnums=(1, 2))
def _on_device(x: Array, full: bool, in_chunks: bool) -> Sums:
    step = CHUNK_ENTRIES // x.shape[1]
    if not in_chunks or step < 64 or len(x) < 2 * step:
        return _add(_start(x, full), x)

    def add(k: Array, sums: Sums) -> Sums:
        return _add(sums, lax.dynamic_slice_in_dim(x, k * step, step))

    whole = len(x) // step
    sums = lax.fori_loop(0, whole, add, _start(x[::whole], full))
    return _add(sums, x[whole * step :])


@partial(jax.jit, static_argnums=1)
def _finish(sums: Sums, count: int) -> tuple[Array, Array, Array]:
    mean = sums.first / float(count)
    part = jnp.outer(mean.conj(), sums.first) if sums.second.ndim == 2 else mean.conj() * sums.first
    return sums.shift + mean * sums.scale, sums.second - part, sums.scale


def mean_and_scatter(x: Any, full: bool) -> tuple[Array, Array, Array]:
    """The mean row, Σ (x − mean)ᴴ (x − mean) / scale² or only its diagonal, and the scale.

    A NumPy array or memory map streams through in chunks. Sharded rows are summed where they
    lie, and only the sums are reduced.
    """
    if isinstance(x, np.ndarray):
        dtype = working_dtype(x.dtype)
        sums = _start(np.asarray(x[:: max(1, len(x) // 256)], dtype), full)
        for rows in row_chunks(x):
            # Waiting for the step before last bounds the memory, and lets copying overlap work.
            previous, sums = sums, _add(sums, np.asarray(x[rows], dtype))
            jax.block_until_ready(previous.first)
    else:
        # A traced array may turn out to be sharded, and chunks would then gather it.
        plain = jax.device_count() == 1 or not (is_sharded(x) or is_traced(x))
        sums = _on_device(x, full, plain and jax.default_backend() == "cpu")
    return _finish(sums, len(x))
