"""A basis that is kept by component, and products with it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
import scipy.sparse
from jax import Array

from rvsd_jax.discovery.matrix_set import WORKING_COPIES
from rvsd_jax.discovery.thresholds import DENSE, ROUNDING
from rvsd_jax.linalg.limits import fits_in_memory, require_memory

_DENSE_FROM = 1 / 32  # BLAS multiplies some hundred times as fast as SciPy's sparse kernels.


def is_array_sized(n: int) -> bool:
    """Whether a matrix of order n is returned as an array."""
    return fits_in_memory(WORKING_COPIES * n**2, float)


def on_device(a: Any, dtype: np.dtype) -> Array:
    """A dense JAX array, also while a caller's function is traced."""
    with jax.ensure_compile_time_eval():
        return jax.device_put((a.toarray() if scipy.sparse.issparse(a) else a).astype(dtype))


def compact(columns: Any) -> tuple[np.ndarray, Any]:
    """The rows in which sparse columns have entries, and those rows: dense if they are full."""
    columns = scipy.sparse.csc_array(columns)
    used = np.zeros(columns.shape[0], bool)
    used[columns.indices] = True
    places, shape = np.cumsum(used) - 1, (int(used.sum()), columns.shape[1])
    part = scipy.sparse.csc_array((columns.data, places[columns.indices], columns.indptr), shape)
    full = part.nnz >= _DENSE_FROM * shape[0] * shape[1]
    return np.flatnonzero(used), part.toarray() if full else part


def sandwich(rows: Any, matrix: Any, columns: Any) -> scipy.sparse.csr_array:
    """rows · matrix · columns for sparse factors, less the entries that cancel.

    The long rows of one component are multiplied together, as a dense panel.
    """
    rows, matrix = scipy.sparse.csr_array(rows), scipy.sparse.csr_array(matrix)
    lengths, least = np.diff(rows.indptr), ROUNDING * np.abs(matrix.data).max(initial=0)
    firsts = np.minimum.reduceat(rows.indices, rows.indptr[:-1])
    panels = np.where(lengths**2 > DENSE, firsts, -1)
    order, parts = np.argsort(panels, kind="stable"), []
    columns = scipy.sparse.csr_array(columns)
    for chosen in np.split(order, np.flatnonzero(np.diff(panels[order])) + 1):
        support, panel = compact(rows[chosen].T)
        reached, image = compact((matrix[support] @ columns).T)
        require_memory(
            3 * len(chosen) * len(reached) * isinstance(image, np.ndarray),
            image.dtype,
            "the transformed matrix",
        )
        part = scipy.sparse.coo_array(panel.T @ image.T)
        kept = np.abs(part.data) > least
        parts.append((part.data[kept], chosen[part.row[kept]], reached[part.col[kept]]))
    values, *places = map(np.concatenate, zip(*parts, strict=True))
    return scipy.sparse.csr_array((values, tuple(places)), (rows.shape[0], columns.shape[1]))


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class SparseBasis:
    """Columns in double precision. To JAX's transformations they are a constant."""

    columns: scipy.sparse.csc_array
    rows: scipy.sparse.csr_array
    """The inverse for a similarity, and otherwise the adjoint."""
    dtype: np.dtype
    """That of the arrays made from them."""

    @cached_property
    def public(self) -> Any:
        """An array if that fits in memory, and otherwise sparse."""
        if is_array_sized(self.columns.shape[0]):
            return on_device(self.columns, self.dtype)
        return self.columns.astype(self.dtype, copy=False)

    def restrict(self, matrices: list[Any], span: slice) -> list[Any]:
        """One diagonal block of each CSR matrix, dense unless the block's columns are sparse."""
        (below, rows), (above, columns) = compact(self.rows[span].T), compact(self.columns[:, span])
        return [rows.T @ (x[below][:, above] @ columns) for x in matrices]
