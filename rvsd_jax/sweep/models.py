"""The models that a config can name.

A model is a pure function of a key and of keyword parameters with defaults. Parameters whose
default is a float are traced, so their values share one compilation; the others are static. It
returns either an ``Instance`` to add noise to and decompose, or a dict of its own measurements.
"""

import math
from collections.abc import Callable
from itertools import cycle, islice
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rvsd_jax.applications.clustering.cluster import cluster_subspaces
from rvsd_jax.applications.clustering.planted import planted_subspaces
from rvsd_jax.applications.mixtures.mixture import gaussian_mixture
from rvsd_jax.applications.mixtures.planted import planted_mixture
from rvsd_jax.applications.tensors.cp import cp
from rvsd_jax.applications.tensors.planted import planted_tensor
from rvsd_jax.core.distance import match_blocks
from rvsd_jax.linalg.arrays import matmul
from rvsd_jax.linalg.factors import orthonormal
from rvsd_jax.linalg.labels import size_labels
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.linalg.shapes import Sizes
from rvsd_jax.lowrank.cur import cur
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


def _least_total(costs: Array) -> Array:
    """The entries of the cheapest pairing of rows with columns."""
    from optax.assignment import hungarian_algorithm  # Importing optax takes half a second.

    return costs[hungarian_algorithm(jnp.nan_to_num(costs, nan=1))]


def clustering(
    key: Array,
    dims: str = "2,2,2",
    s: int = 0,
    n: int = 6,
    points: int = 50,
    degree: int = 2,
    smoothing: float = 10.0,
    noise: float = 0.0,
    dtype: str = "float64",
) -> dict[str, Array]:
    """Subspaces of R^n that are ``smoothing`` apart, with this many points on each."""
    sizes = tuple(u for u, _ in _sizes(dims, s))
    truth = planted_subspaces(key, sizes, n, points, smoothing=smoothing, noise=noise, dtype=dtype)
    found = cluster_subspaces(truth.points, dims=sizes, degree=degree, polish=False, check=False)
    assert found.decomposition is not None
    members = jax.nn.one_hot(found.labels, len(sizes), dtype=dtype).reshape(len(sizes), points, -1)
    return {
        "error": jnp.nan_to_num(jnp.max(match_blocks(found.bases, truth.bases).distances), nan=1),
        "misclassified": jnp.mean(_least_total(1 - members.mean(axis=1))),
        "gap": found.decomposition.gap,
        "ok": found.ok,
    }


def tensor(
    key: Array,
    n: int = 10,
    order: int = 3,
    rank: int = 4,
    cosine: float = 0.0,
    noise: float = 0.0,
    polish: bool = False,
    dtype: str = "float64",
) -> dict[str, Array]:
    """CP of a cube whose factors have this cosine between columns."""
    if not 0 < rank <= n or order < 3:
        raise ValueError("this model needs a rank from 1 to n and an order of at least 3")
    require_memory(8 * float(n) ** min(order, 64), float, "this tensor")
    truth = planted_tensor(key, (n,) * order, rank, cosine=cosine, noise=noise, dtype=dtype)
    found = cp(truth.tensor, rank, polish=polish, check=False)
    matching = match_blocks(list(found.factors[0].T), list(truth.factors[0].T))
    error = jnp.nan_to_num(jnp.max(matching.distances), nan=1)
    return {"error": error, "residual": found.residual, "ok": found.ok}


def mixture(
    key: Array,
    family: Any = "spherical",
    n: int = 8,
    s: int = 3,
    samples: int = 10_000,
    polish: bool = False,
    dtype: str = "float64",
) -> dict[str, Array]:
    """A Gaussian mixture. The error is that of all the means and covariances, in relative terms."""
    truth = planted_mixture(key, s, n, samples, model=family, dtype=dtype)
    ranks = [max(1, n // s)] * s if family == "low_rank" else None
    found = gaussian_mixture(
        truth.samples, s, model=family, ranks=ranks, polish=polish, check=False
    )
    a, b = (jnp.hstack([c.means, c.covariances.reshape(s, -1)]) for c in (found, truth))
    costs = jnp.sum((a[:, None] - b[None]) ** 2, axis=2) / jnp.sum(b**2)
    return {"error": jnp.sqrt(jnp.sum(_least_total(costs))), "ok": found.ok}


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
    return {"error": error, "bound": optimal + epsilon, "holds": error <= optimal + epsilon}


MODELS: dict[str, Callable[..., Any]] = {
    model.__name__: model
    for model in (planted, smoothed, clustering, tensor, mixture, cur_guarantee)
}
