"""What the estimators share."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import numpy as np
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data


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


def new_rows(estimator: Any, x: Any, **options: Any) -> Any:
    """Check rows for a fitted estimator."""
    check_is_fitted(estimator)
    return validate_data(estimator, x, reset=False, dtype=np.float64, **options)
