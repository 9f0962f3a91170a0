"""The models that a config can name.

A model is a pure function of a key and of keyword parameters with defaults. Parameters whose
default is a float are traced, so their values share one compilation; the others are static. It
returns either an ``Instance`` to add noise to and decompose, or a dict of its own measurements.
"""

from collections.abc import Callable
from itertools import cycle, islice
from typing import Any

from jax import Array

from rvsd_jax.core.options import Sizes, size_labels
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.text import parse_dims
from rvsd_jax.theory import models


def _sizes(dims: str, s: int) -> Sizes:
    """The block sizes, repeated in turn until there are ``s`` blocks unless that is 0."""
    if s < 0:
        raise ValueError(f"s must be a number of blocks, or 0 to follow dims, not {s}")
    require_memory(s**2, float, f"an instance with s = {s}")
    sizes = parse_dims(dims)
    return tuple(islice(cycle(sizes), s or len(sizes)))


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
    sizes = _sizes(dims, s)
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
        key, _sizes(dims, s), m, smoothing=smoothing, hardness=hardness, kappa=kappa, dtype=dtype
    )


MODELS: dict[str, Callable[..., Any]] = {"planted": planted, "smoothed": smoothed}
