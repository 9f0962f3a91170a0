"""Checks on the arguments that the functions for mixtures share."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from rvsd_jax.applications.mixtures.search import MOST_COMPONENTS
from rvsd_jax.linalg.arrays import is_traced
from rvsd_jax.linalg.checks import positive_integer
from rvsd_jax.linalg.inputs import as_inexact, as_numbers, working_dtype
from rvsd_jax.linalg.limits import require_memory


def read_samples(samples: Any) -> Any:
    """Numbers on the host stay there, unrounded."""
    on_device = isinstance(samples, Array) or is_traced(samples)
    return (as_inexact if on_device else as_numbers)(samples, "samples")


def is_exact(x: Any) -> bool:
    """Whether JAX's dtype holds these samples without rounding."""
    return isinstance(x, Array) or np.can_cast(x.dtype, working_dtype(x.dtype))


def check_samples(samples: Any, weights: Any, count: Any, model: str) -> tuple[Any, Array, int]:
    """The samples, a weight for each, and the number of components."""
    x, count = read_samples(samples), positive_integer("num_components", count)
    if x.ndim != 2 or x.size == 0 or jnp.iscomplexobj(x):
        raise ValueError(f"samples must be a real matrix with a row for each, not shape {x.shape}")
    (rows, n), dtype = x.shape, working_dtype(x.dtype)
    given = as_inexact(np.ones(rows, dtype) if weights is None else weights, "weights")
    if count > MOST_COMPONENTS:
        raise ValueError(f"num_components can be at most {MOST_COMPONENTS}, not {count}")
    if rows < max(2, count) or given.shape != (rows,):
        raise ValueError(
            f"{count} component(s) need more than {rows} sample(s), each with one weight"
        )
    moment = n**4 + count**6 if model == "zero_mean" else 0
    require_memory(8 * (moment + count * n**2 + x.size), dtype, "this mixture")
    return x, given.astype(dtype), count


def model_applies(model: str, n: int, count: int) -> bool:
    """Whether the moments of this model can fix so many components in n dimensions."""
    return count > 1 and n >= {"spherical": count, "zero_mean": count + 2}.get(model, np.inf)


def require_model_applies(model: str, n: int, count: int) -> None:
    if not model_applies(model, n, count):
        raise ValueError(
            'without polish, name a model and ask for s ≥ 2 components: "spherical" needs n ≥ s '
            f'and "zero_mean" needs n ≥ s + 2, but n = {n} and s = {count}'
        )
