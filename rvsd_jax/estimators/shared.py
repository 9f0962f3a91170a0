"""What the estimators share."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import numpy as np
import scipy.sparse
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from rvsd_jax.linalg.inputs import as_numbers, as_scipy, is_sparse


def in_double_precision(method: Callable[..., Any]) -> Callable[..., Any]:
    """Enable float64 for this call and this thread alone."""

    @wraps(method)
    def call(*args: Any, **options: Any) -> Any:
        with jax.enable_x64(True):
            return method(*args, **options)

    return call


def key_from(random_state: Any) -> jax.Array | None:
    """None stands for one fixed key, as everywhere in the package."""
    if random_state is None:
        return None
    return jax.random.key(check_random_state(random_state).randint(2**31 - 1))


def checked_rows(estimator: Any, x: Any, **options: Any) -> Any:
    """scikit-learn's ``validate_data``, in float64."""
    return validate_data(estimator, for_sklearn(x), dtype=np.float64, **options)


def for_sklearn(x: Any) -> Any:
    """Convert what scikit-learn misreads: it drops masks, and does not know JAX's sparse types.

    All else is left to it, so that column names and its own errors are kept.
    """
    if is_sparse(x) and not scipy.sparse.issparse(x):
        return as_scipy(x)
    items = x if isinstance(x, list | tuple) else [x]
    return as_numbers(x, "X") if any(map(np.ma.isMaskedArray, items)) else x


def new_rows(estimator: Any, x: Any, **options: Any) -> Any:
    """Check rows for a fitted estimator."""
    check_is_fitted(estimator)
    return checked_rows(estimator, x, reset=False, **options)
