"""Square matrices in any of the forms that users hold them in."""

from typing import Any

import numpy as np
import scipy.sparse
from jax import Array

from rvsd_jax.discovery.matrix_set import MatrixSet
from rvsd_jax.linalg.inputs import as_numbers, as_scipy, double_precision, is_sparse, working_dtype
from rvsd_jax.linalg.limits import require_memory


def order_of(shapes: set[tuple[int, ...]]) -> int:
    """The n of matrices with these shapes, which must all be n × n."""
    shape = min(shapes, default=())
    if len(shapes) != 1 or len(shape) != 2 or shape[0] != shape[1] or shape[0] == 0:
        raise ValueError(f"matrices must be square and of one size, not {sorted(shapes)}")
    return shape[0]


def has_sparse(matrices: Any) -> bool:
    """Whether this is a sparse array, or a list that holds one."""
    return is_sparse(matrices) or (
        isinstance(matrices, list | tuple) and any(map(is_sparse, matrices))
    )


def as_entries(a: Any, name: str = "matrices") -> scipy.sparse.coo_array:
    """Any array as a sparse one of SciPy, in the data's own dtype."""
    if scipy.sparse.issparse(a):
        return scipy.sparse.coo_array(a)
    return as_scipy(a) if is_sparse(a) else scipy.sparse.coo_array(double_precision(a, name))


def _flattened(matrices: Any) -> tuple[Any, int, np.dtype]:
    """One sparse row for each matrix."""
    if is_sparse(matrices):
        stack = as_entries(matrices)
        n = order_of({stack.shape[stack.ndim == 3 :]})
        count = stack.shape[0] if stack.ndim == 3 else 1
        which = stack.coords[0] if stack.ndim == 3 else np.zeros(stack.nnz, int)
        items = [stack]
    else:
        n, count = order_of(set(map(np.shape, matrices))), len(matrices)
        items = [as_entries(x) for x in matrices]
        which = np.repeat(np.arange(count), [x.nnz for x in items])
    places = np.concatenate([x.coords[-2].astype(np.int64) * n + x.coords[-1] for x in items])
    given = np.concatenate([x.data for x in items])
    flat = scipy.sparse.csr_array((double_precision(given), (which, places)), (count, n**2))
    return flat, n, given.dtype


def gather(matrices: Any, *, as_complex: bool = False) -> tuple[MatrixSet, np.dtype]:
    """The matrices in double precision, sparse if any is; and the dtype of results."""
    if has_sparse(matrices):
        flat, n, dtype = _flattened(matrices)
    else:
        items: Any = [matrices] if getattr(matrices, "ndim", 0) == 2 else matrices
        whole = isinstance(items, np.ndarray | Array) and len(items)
        n = order_of({items.shape[1:]} if whole else set(map(np.shape, items)))
        require_memory(2 * len(items) * n**2, float, "these matrices", "pass them as sparse")
        given = as_numbers(items, "matrices")
        flat, dtype = double_precision(given).reshape(len(given), -1), given.dtype
    if as_complex:
        flat, dtype = flat.astype(complex), np.result_type(working_dtype(dtype), np.complex64)
    return MatrixSet(flat, n), working_dtype(dtype)
