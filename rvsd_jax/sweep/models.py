"""The models that a config can name.

A model is a pure function of a key and of keyword parameters with defaults. Parameters whose
default is a float are traced, so their values share one compilation; the others are static. It
returns an ``Instance`` to add noise to and decompose, an ``Application``, or a dict of its own
measurements.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rvsd_jax.linalg.arrays import matmul
from rvsd_jax.linalg.factors import orthonormal
from rvsd_jax.linalg.labels import size_labels
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.lowrank.cur import cur
from rvsd_jax.sweep.application_models import (
    clustering,
    independence,
    mixture,
    smoothed_mixture,
    smoothed_tensor,
    tensor,
)
from rvsd_jax.sweep.ranges import repeated_sizes
from rvsd_jax.theory import models


def planted(
    key: Array,
    dims: str = "3,3,3",
    s: int = 0,
    m: int = 5,
    kappa: float = 1.0,
    extra_dims: int = 0,
    dtype: str = "float64",
) -> models.Instance:
    """Gaussian blocks in random bases. U and V lie in spaces larger by ``extra_dims``."""
    sizes = repeated_sizes(dims, s)
    dim_u, dim_v = (len(labels) + extra_dims for labels in size_labels(sizes))
    ambient = (dim_u, dim_v) if extra_dims else None
    return models.planted(key, sizes, m, kappa=kappa, ambient=ambient, dtype=dtype)


def smoothed(
    key: Array,
    dims: str = "3,3,3",
    s: int = 0,
    m: int = 5,
    kappa: float = 1.0,
    smoothing: float = 0.1,
    hardness: Any = "isomorphic",
    dtype: str = "float64",
) -> models.Instance:
    """Nearly isomorphic blocks or nearly parallel subspaces."""
    return models.smoothed(
        key,
        repeated_sizes(dims, s),
        m,
        smoothing=smoothing,
        hardness=hardness,
        kappa=kappa,
        dtype=dtype,
    )


def cur_guarantee(
    key: Array,
    k: int = 2,
    epsilon_percent: int = 50,
    delta_percent: int = 10,
    rows: int = 4000,
    columns: int = 200,
    decay: float = 1.0,
    sampling: Any = "norm",
    core: Any = "optimal",
    dtype: str = "float64",
) -> dict[str, Array]:
    """Whether ‖A − CUR‖_F ≤ ‖A − A_k‖_F + ε ‖A‖_F, for singular values i^−decay.

    With t = log(1/δ) / ε² it takes k t columns and k² t³ rows, or all if there are fewer.
    """
    if not (0 < epsilon_percent < 100 and 0 < delta_percent < 100 and 0 < k <= columns <= rows):
        raise ValueError("the percentages must be from 1 to 99, and k ≤ columns ≤ rows")
    epsilon = epsilon_percent / 100
    t = math.log(100 / delta_percent) / epsilon**2
    require_memory(8 * rows * columns, float, "this matrix")
    first, second = jax.random.split(key)
    left, right = map(
        orthonormal, models.gaussians(first, [(rows, columns), (columns, columns)], dtype)
    )
    values = jnp.arange(1, columns + 1).astype(left.real.dtype) ** -jnp.asarray(
        decay, left.real.dtype
    )
    a = matmul(left * values[None], right)
    counts: dict[str, Any] = {
        "num_rows": min(rows, math.ceil(k**2 * t**3)),
        "num_columns": min(columns, math.ceil(k * t)),
    }
    found = cur(a, k, method=sampling, core=core, key=second, **counts)
    norm = jnp.linalg.norm(values)
    error, optimal = (
        jnp.linalg.norm(a - found.approximation) / norm,
        jnp.linalg.norm(values[k:]) / norm,
    )
    bound = optimal + epsilon
    return {"cur_error": error, "cur_bound": bound, "holds": error <= bound}


MODELS: dict[str, Callable[..., Any]] = {
    model.__name__: model
    for model in (
        planted,
        smoothed,
        clustering,
        tensor,
        smoothed_tensor,
        mixture,
        smoothed_mixture,
        independence,
        cur_guarantee,
    )
}
