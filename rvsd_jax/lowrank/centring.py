"""Taking the offset out of rows on the host, before they are rounded to the working dtype."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from rvsd_jax.backend.transfer import to_device
from rvsd_jax.linalg.arrays import is_traced
from rvsd_jax.linalg.inputs import (
    as_numbers,
    as_scipy,
    double_precision,
    is_sparse,
    rounded,
    working_dtype,
)
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.lowrank.maps import as_matrix, is_sharded, row_chunks

_SAMPLE = 256


class Mean(NamedTuple):
    """A row in twice the working precision, as the sum of two."""

    rounded: Any
    remainder: Any


def split_sum(large: Array, small: Array) -> Mean:
    """The sum, with its rounding error."""
    total = large + small
    return Mean(total, (large - total) + small)


@jax.jit
def add_up(terms: Array) -> Mean:
    """The sum of rows, of which only the first can be far larger than the spread of the data."""
    return split_sum(terms[..., 0, :], jnp.sum(terms[..., 1:, :], axis=-2))


def _expansion(row: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Three rows that add up to this one exactly: 53 bits fit in three times 24."""
    first = rounded(row, "the mean of x").astype(dtype)
    second = (row - first).astype(dtype)
    return np.stack([first, second, (row - first - second).astype(dtype)])


def _split(row: np.ndarray, dtype: np.dtype) -> Mean:
    return Mean(*_expansion(row, dtype)[:2])


def _is_long_integer(x: np.ndarray) -> bool:
    return x.dtype.kind in "iu" and x.dtype.itemsize == 8


def _difference(rows: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Integers above 2⁵³, such as times in nanoseconds, are subtracted in two exact halves."""
    if not _is_long_integer(rows):
        return rows - origin
    low = rows % 2**32
    return (rows - low - origin) + low


@dataclass(frozen=True)
class HostRows:
    """(data − origin) · basis, in double precision, and rounded only as each slice is read."""

    data: Any
    """A NumPy array, or a SciPy matrix in CSR format."""
    origin: np.ndarray | None = None
    basis: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def dtype(self) -> np.dtype:
        return working_dtype(self.data.dtype)

    def __getitem__(self, rows: slice) -> np.ndarray:
        part = as_numbers(self.data[rows], "x")
        part = part if self.origin is None else _difference(part, self.origin)
        return rounded(part if self.basis is None else part @ self.basis, "x")

    def sample(self) -> np.ndarray:
        """Some hundreds of evenly spaced rows."""
        return self[:: max(1, self.shape[0] // _SAMPLE)]

    def along(self, basis: Array) -> HostRows:
        return replace(self, basis=double_precision(basis))

    def on_device(self) -> Array:
        require_memory(self.data.size, self.dtype, "a copy of x")
        if self.origin is None:
            return to_device(self[:])
        return to_device(np.concatenate([self[rows] for rows in row_chunks(self)]))


def as_rows(x: Any) -> Any:
    """An array or a sparse matrix, with nothing rounded that the host can hold."""
    integers = isinstance(x, Array) and jnp.issubdtype(x.dtype, jnp.integer)
    x = as_matrix(np.asarray(x) if integers and not (is_traced(x) or is_sharded(x)) else x, "x")
    if is_sparse(x) and not (scipy.sparse.issparse(x) or is_traced(x)) and len(x.shape) == 2:
        return as_scipy(x)
    if not (isinstance(x, np.ndarray | Array) or is_sparse(x)):
        raise ValueError("the total variance needs the entries of x, so it cannot be matrix-free")
    return x


def _would_round(x: np.ndarray) -> bool:
    return _is_long_integer(x) or not np.can_cast(x.dtype, working_dtype(x.dtype))


def _shift_full_columns(x: Any, origin: np.ndarray | None = None) -> tuple[Any, np.ndarray]:
    """Shift the columns of a SciPy matrix that are fully stored, by default to a mean of zero.

    That fills nothing in, and no other column can have a mean far above its spread.
    """
    x = scipy.sparse.coo_array(x, copy=True)
    x.sum_duplicates()
    entries, x.data = x.data, double_precision(x.data, "x")
    full = np.bincount(x.col, minlength=x.shape[1]) == x.shape[0]
    if origin is None:  # A second pass takes out the rounding of the first.
        rough = x.sum(axis=0) / x.shape[0]
        x.data = x.data - rough[x.col]
        origin = rough + x.sum(axis=0) / x.shape[0]
    origin = np.where(full, origin, 0)
    x.data = _difference(entries, origin[x.col])
    return x, origin


def near_origin(x: Any) -> tuple[Any, np.ndarray | None]:
    """The rows less a point near their mean, and terms that add up to that point exactly.

    The terms are None if the rows are best left alone.
    """
    if scipy.sparse.issparse(x):
        dtype = working_dtype(x.dtype)
        x, origin = _shift_full_columns(x)
        x.data = rounded(x.data, "x").astype(dtype)
        return x.tocsr(), _expansion(origin, dtype)
    if not isinstance(x, np.ndarray):
        return x, None
    if not _would_round(x):
        return HostRows(x), None
    sample = double_precision(x[:: max(1, len(x) // _SAMPLE)], "x")
    with np.errstate(invalid="ignore"):  # Entries that are not finite are reported later.
        origin = sample[0] + np.nan_to_num(sample - sample[0], posinf=0, neginf=0).mean(axis=0)
    return HostRows(x, origin), _expansion(origin, working_dtype(x.dtype))


def subtract(x: Any, terms: Array) -> tuple[Any, Mean]:
    """Rows less as much of a mean as is best subtracted on the host, and the rest of the mean.

    The mean is the sum of the rows of ``terms``, and may have more digits than a double.
    """
    dense = isinstance(x, np.ndarray) and x.ndim == 2 and x.size > 0
    if is_traced(terms) or terms.ndim > 2 or not (dense or scipy.sparse.issparse(x)):
        return x, add_up(terms)
    if dense and not _would_round(x):
        return HostRows(x), add_up(terms)
    first, *others = double_precision(terms)
    whole = np.asarray(sum(others, first))
    rest = sum(others, first - whole)
    if dense:
        return HostRows(x, whole), _split(rest, terms.dtype)
    dtype = np.result_type(working_dtype(x.dtype), terms.dtype)
    x, origin = _shift_full_columns(x, whole)
    x.data = rounded(x.data, "x").astype(dtype)
    return x, _split(whole - origin + rest, dtype)
