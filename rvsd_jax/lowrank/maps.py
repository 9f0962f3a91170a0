"""Dense, sparse, streamed and matrix-free input behind one interface."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from jax import Array, lax
from jax.experimental import sparse

from rvsd_jax.linalg.arrays import abs2, cross, dagger, is_traced, matmul
from rvsd_jax.linalg.inputs import as_inexact, as_numbers, is_sparse, working_dtype
from rvsd_jax.linalg.limits import require_memory

CHUNK_ENTRIES = 2**19


@dataclass(frozen=True)
class LinearMap:
    """A matrix known by its products with blocks of columns.

    Attributes:
        matmul: A linear JAX function of a block of columns. It may close over traced values.
        shape: The numbers of rows and columns.
        dtype: That of the entries.
        rmatmul: Applies the conjugate transpose. If left out, it is derived from ``matmul``.
    """

    matmul: Callable[[Array], Array]
    shape: tuple[int, int]
    dtype: Any = float
    rmatmul: Callable[[Array], Array] | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Map:
    """``data``, less ``mean`` from every row, and conjugate transposed if ``flipped``."""

    data: Any
    mean: Array | None = None
    free: LinearMap | None = field(default=None, metadata={"static": True})
    """Takes the place of ``data``."""
    flipped: bool = field(default=False, metadata={"static": True})
    constant: bool = field(default=False, metadata={"static": True})
    """Whether the products run outside JAX, and so have no derivative."""

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = (self.free or self.data).shape
        return (columns, rows) if self.flipped else (rows, columns)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(jax.dtypes.canonicalize_dtype((self.free or self.data).dtype))

    @property
    def adjoint(self) -> Map:
        return replace(self, flipped=not self.flipped)

    @property
    def is_dense(self) -> bool:
        return self.free is None and not isinstance(self.data, sparse.BCOO)

    def __call__(self, x: Array) -> Array:
        y = self._backward(x) if self.flipped else self._forward(x)
        if self.mean is None:
            return y
        if self.flipped:
            return y - jnp.outer(self.mean.conj(), jnp.sum(x, axis=0))
        return y - matmul(self.mean[None], x)

    def _forward(self, x: Array) -> Array:
        if self.free is not None:
            return self.free.matmul(x)
        return matmul(self.data, x) if self.is_dense else self.data @ x

    def _backward(self, y: Array) -> Array:
        if self.is_dense:
            # Without the barrier XLA transposes the data, which slows a large SVD by a seventh.
            return dagger(lax.optimization_barrier(cross(y, self.data)))
        if self.free is None:
            return (self.data.T @ y.conj()).conj()
        if self.free.rmatmul is not None:
            return self.free.rmatmul(y)
        like = jax.ShapeDtypeStruct((self.free.shape[1], y.shape[1]), y.dtype)
        return jax.linear_transpose(self.free.matmul, like)(y.conj())[0].conj()

    def dense(self) -> Array:
        """All the entries."""
        if not self.is_dense:
            require_memory(4 * np.prod(self.shape, dtype=float), self.dtype, "a dense copy")
            side = self.adjoint if self.shape[0] < self.shape[1] else self
            full = side(jnp.eye(side.shape[1], dtype=self.dtype))
            return full if side is self else dagger(full)
        full = self.data if self.mean is None else self.data - self.mean[None]
        return dagger(full) if self.flipped else full

    def column_squares(self) -> Array:
        """The squared norm of each column of stored data. A mean may be set only if not flipped."""
        if self.is_dense:
            return jnp.sum(abs2(self.dense()), axis=0)
        place, (rows, columns) = self.data.indices[:, 1 - self.flipped], self.shape
        mean = jnp.zeros(columns, self.dtype) if self.mean is None else self.mean
        stored = jax.ops.segment_sum(abs2(self.data.data - mean[place]), place, columns)
        return stored + (rows - jnp.bincount(place, length=columns)) * abs2(mean)


def on_host(shape: tuple[int, int], dtype: Any, forward: Any, backward: Any) -> Map:
    """Products that NumPy computes."""

    def through(function: Any, rows: int) -> Callable[[Array], Array]:
        return lambda x: jax.pure_callback(
            lambda x: np.asarray(function(np.asarray(x)), x.dtype),
            jax.ShapeDtypeStruct((rows, x.shape[1]), x.dtype),
            x,
        )

    free = LinearMap(through(forward, shape[0]), shape, dtype, through(backward, shape[1]))
    return Map(None, free=free, constant=True)


def row_chunks(a: Any) -> Iterator[slice]:
    """Runs of rows small enough to stay in the processor's cache."""
    step = max(64, CHUNK_ENTRIES // a.shape[1])
    return (slice(start, start + step) for start in range(0, a.shape[0], step))


def is_streamed(a: Any) -> bool:
    """Whether this is a memory map too large to read in one chunk."""
    return isinstance(a, np.memmap) and a.size > CHUNK_ENTRIES


def streamed(a: Any) -> Map:
    """Products that read one run of rows at a time."""
    return on_host(
        a.shape,
        working_dtype(a.dtype),
        lambda x: np.concatenate([a[rows] @ x for rows in row_chunks(a)]),
        lambda y: np.conj(sum(y[rows].T.conj() @ a[rows] for rows in row_chunks(a))).T,
    )


def is_sharded(a: Any) -> bool:
    """Whether a concrete array is spread over several devices."""
    return isinstance(a, Array) and not is_traced(a) and len(a.sharding.device_set) > 1


def as_matrix(a: Any, name: str) -> Any:
    """Sparse matrices and operators as they are, and dense data as a JAX or a NumPy array."""
    if is_sparse(a) or isinstance(a, LinearMap | scipy.sparse.linalg.LinearOperator):
        return a
    return as_inexact(a, name) if isinstance(a, Array) or is_traced(a) else as_numbers(a, name)


def check_matrix(a: Any, name: str) -> tuple[int, int]:
    """Require a non-empty matrix, and return its shape."""
    if len(a.shape) != 2 or 0 in a.shape:
        raise ValueError(f"{name} must be a non-empty matrix, not shape {a.shape}")
    return a.shape


def as_map(a: Any, name: str = "a") -> Map:
    """Accept an array, a SciPy or JAX sparse matrix, a memory map, or a matrix-free operator."""
    a = as_matrix(a, name)
    shape = check_matrix(a, name)
    if isinstance(a, LinearMap):
        return Map(None, free=a)
    if isinstance(a, scipy.sparse.linalg.LinearOperator):
        return on_host(shape, working_dtype(a.dtype), a.matmat, a.rmatmat)
    if is_streamed(a):
        return streamed(a)
    if scipy.sparse.issparse(a):
        entries = scipy.sparse.coo_array(a, copy=True)
        entries.sum_duplicates()
        places = jnp.asarray(np.stack(entries.coords, axis=1))
        return Map(sparse.BCOO((as_inexact(entries.data, name), places), shape=shape))
    if isinstance(a, sparse.BCOO | sparse.BCSR):
        a = (a.to_bcoo() if isinstance(a, sparse.BCSR) else a).astype(working_dtype(a.dtype))
        if a.n_batch or a.n_dense:
            a = a.update_layout(n_batch=0, n_dense=0)
        return Map(a.sum_duplicates(nse=a.nse))
    return Map(as_inexact(a, name))
