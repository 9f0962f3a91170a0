"""The one door for input. Every public function reads its arrays through here.

Lists, NumPy arrays of any byte order, DataFrames, masked arrays and sparse matrices all become
plain arrays. Integers become floats on the host, because with x64 off JAX wraps them at 2³¹.
An entry under a mask becomes NaN if the caller allows ``missing`` entries; else it is refused.
"""

import inspect
import numbers
from collections.abc import Callable
from functools import wraps
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from rvsd_jax.backend.cpu import HOST_COPY_FROM
from rvsd_jax.backend.transfer import to_device
from rvsd_jax.linalg.limits import require_memory


def working_dtype(dtype: Any) -> np.dtype:
    """The dtype that JAX computes in, for data of this one. LAPACK has no half precision."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        wanted = np.complex64 if np.dtype(dtype).itemsize <= 8 else np.complex128
        return np.dtype(jax.dtypes.canonicalize_dtype(wanted))
    narrow = jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize <= 4
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float32 if narrow else np.float64))


def is_sparse(a: Any) -> bool:
    """Whether this is a sparse matrix of SciPy or of JAX."""
    return scipy.sparse.issparse(a) or type(a).__module__.startswith("jax.experimental.sparse")


def as_scipy(a: Any) -> scipy.sparse.coo_array:
    """A sparse matrix of JAX as one of SciPy."""
    a = a.to_bcoo() if hasattr(a, "to_bcoo") else a
    if not hasattr(a, "update_layout"):
        return scipy.sparse.coo_array(np.asarray(a.todense()))
    a = a.update_layout(n_batch=0, n_dense=0)
    values, places = np.asarray(a.data), np.asarray(a.indices)
    stored = (places < a.shape).all(axis=1)  # JAX pads with indices beyond the shape.
    return scipy.sparse.coo_array((values[stored], tuple(places[stored].T)), a.shape)


def as_numbers(a: Any, name: str = "the input", *, missing: bool = False) -> np.ndarray:
    """A dense NumPy array in the data's own numeric dtype, with nothing rounded.

    A NumPy array is not copied, so a memory map can still be streamed.
    """
    if isinstance(a, np.ma.MaskedArray):
        return _unmasked(a, name, missing)
    if is_sparse(a):
        require_memory(np.prod(a.shape, dtype=float), a.dtype, f"a dense copy of {name}")
        a = a.toarray() if scipy.sparse.issparse(a) else a.todense()
    elif hasattr(a, "to_numpy") and hasattr(a, "isna"):
        a = _from_pandas(a)
    elif isinstance(a, list | tuple) and not all(np.isscalar(x) for x in a):
        # NumPy would drop the masks of the items, and take sparse items for objects.
        a = [as_numbers(item, name, missing=missing) for item in a]
    try:
        array = a if isinstance(a, np.memmap) else np.asarray(a)
    except ValueError:
        raise ValueError(
            f"{name} must be an array of numbers, but its parts differ in shape"
        ) from None
    if array.dtype == object:
        return _from_objects(array, name)
    if not _is_numeric(array.dtype):
        raise ValueError(f"{name} must be an array of numbers, not of {array.dtype}")
    return array


def double_precision(a: Any, name: str = "the input", *, missing: bool = False) -> np.ndarray:
    """Numbers on the host as float64 or complex128, whether x64 is on or off."""
    array = as_numbers(a, name, missing=missing)
    require_memory(array.size, float, f"a copy of {name}")
    return np.asarray(array, complex if array.dtype.kind == "c" else float)


def as_inexact(a: Any, name: str, *, missing: bool = False) -> Array:
    """A JAX array of the working dtype. Traced input is allowed, in lists too."""
    array = as_argument(a, name, missing=missing)
    return array if isinstance(array, Array) else to_device(array)


def as_argument(a: Any, name: str, *, missing: bool = False) -> Any:
    """``as_inexact`` for a jitted function, which takes a small array from NumPy more quickly."""
    if isinstance(a, Array):
        dtype = working_dtype(a.dtype)
        return a if a.dtype == dtype else a.astype(dtype)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(a)):
        if is_sparse(a):
            return as_inexact(a.todense(), name)
        items = [as_inexact(item, name, missing=missing) for item in a]
        dtype = np.result_type(*(item.dtype for item in items))
        return jnp.stack([item.astype(dtype) for item in items])
    array = as_numbers(a, name, missing=missing)
    # A memory map or a broadcast view may stand for any size.
    require_memory(array.size, working_dtype(array.dtype), f"a copy of {name}")
    array = rounded(array, name)
    return array if array.nbytes < HOST_COPY_FROM else to_device(array)


def rounded(array: np.ndarray, name: str) -> np.ndarray:
    """Host numbers in the working dtype. Refuses data that would become infinite or vanish."""
    dtype, events = working_dtype(array.dtype), []
    with np.errstate(over="call", under="call", call=lambda event, _: events.append(event)):
        result = np.asarray(array, dtype)
    if events:
        largest, limits = np.abs(array[np.isfinite(array)]).max(), np.finfo(dtype)
        # Entries below epsilon times the largest may vanish: rounding would swamp them anyway.
        if not limits.tiny / limits.eps <= largest <= limits.max:
            raise ValueError(
                f"{dtype} cannot hold {name}, whose largest entry is {largest:.1e}; rescale the "
                'data, or call jax.config.update("jax_enable_x64", True)'
            )
    return result


def converts[Function: Callable[..., Any]](*names: str) -> Callable[[Function], Function]:
    """Put above ``jax.jit``, so that these arguments pass the door before JAX converts them."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)

        @wraps(function)
        def call(*args: Any, **options: Any) -> Any:
            bound = signature.bind(*args, **options)
            for name in names:
                bound.arguments[name] = as_argument(bound.arguments[name], name)
            return function(*bound.args, **bound.kwargs)

        return cast(Function, call)

    return decorate


def _is_numeric(dtype: Any) -> bool:
    # To NumPy, bfloat16 is not a number and a time span is.
    return dtype.kind in "biufc" or (dtype.kind == "V" and jnp.issubdtype(dtype, jnp.number))


def _unmasked(a: np.ma.MaskedArray, name: str, missing: bool) -> np.ndarray:
    hidden = np.ma.count_masked(a)
    if hidden and not missing:
        raise ValueError(
            f"{hidden} of the entries of {name} are masked, and this function needs every entry; "
            "fill them in or remove them"
        )
    if not hidden:
        return as_numbers(a.data, name)
    return np.where(np.ma.getmaskarray(a), np.nan, as_numbers(a.filled(0), name))


def _from_pandas(table: Any) -> np.ndarray:
    """Columns of mixed or nullable dtypes would come out as objects. NA becomes NaN."""
    columns = set(table.dtypes) if table.ndim == 2 else {table.dtype}
    dtypes = [getattr(dtype, "numpy_dtype", dtype) for dtype in columns]
    if not dtypes or not all(isinstance(x, np.dtype) and _is_numeric(x) for x in dtypes):
        return np.where(np.asarray(table.isna()), np.nan, table.to_numpy(object))
    common = np.result_type(*dtypes)
    if common.kind in "biu" and np.asarray(table.isna()).any():
        common = np.dtype(float)
    if common.kind in "fc" and any(x.kind in "iu" for x in dtypes):
        for name, column in table.items() if table.ndim == 2 else [(table.name, table)]:
            _require_resolved(column, name)
    return table.astype(common).to_numpy()


def _require_resolved(column: Any, name: Any) -> None:
    """Refuse a column of integers if doubles would round it by 1% of its range."""
    if column.dtype.kind not in "iu" or not column.count():
        return
    low, high = int(column.min()), int(column.max())
    step = np.spacing(float(max(-low, high)))
    if step > 1 and 0 < high - low < 100 * step:
        raise ValueError(
            f"column {name!r} varies by {high - low} near {high:.1e}, which a table of floats "
            "cannot resolve; subtract its offset first"
        )


def _from_objects(array: np.ndarray, name: str) -> np.ndarray:
    """Such as integers beyond 2⁶³, fractions and decimals. None becomes NaN."""
    for x in array.flat:
        if not isinstance(x, numbers.Number | np.bool_ | None):
            raise ValueError(f"{name} must be an array of numbers, but it holds {x!r:.60}")
    is_complex = any(isinstance(x, complex | np.complexfloating) for x in array.flat)
    return array.astype(complex if is_complex else float)
