"""Planted problems for the applications, with their true answers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvsd_jax.applications.mixtures.moments import Components
from rvsd_jax.linalg.arrays import as_key, einsum, matmul
from rvsd_jax.linalg.checks import positive_integer
from rvsd_jax.linalg.factors import orthonormal
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.text import require_known
from rvsd_jax.theory.models import gaussians


def collinear_factors(
    key: Array, shape: tuple[int, ...], rank: int, cosine: Any, dtype: Any
) -> list[Array]:
    """Factors whose unit columns all have this cosine with each other."""
    cosine, mean = jnp.asarray(cosine, dtype), np.full((rank, rank), 1 / rank, dtype)
    root = jnp.sqrt(1 - cosine) * (np.eye(rank, dtype=dtype) - mean)
    root = root + jnp.sqrt(1 + (rank - 1) * cosine) * mean
    return [matmul(orthonormal(x), root) for x in gaussians(key, [(n, rank) for n in shape], dtype)]


def mixture_samples(
    key: Array, model: str, n: int, count: int, samples: int, dtype: Any
) -> tuple[Array, Components]:
    """Samples, and their components. Low-rank covariances have rank n // count."""
    require_known("family", [model], ("spherical", "zero_mean", "low_rank"))
    require_memory(4 * samples * n * positive_integer("s", count), dtype, "these samples")
    width = {"spherical": n, "zero_mean": n + 2, "low_rank": max(1, n // count)}[model]
    first, second = jax.random.split(as_key(key))
    shapes = [(count,), (count,), (count, n), (count, n, width), (samples, width)]
    logits, sizes, means, roots, draws = gaussians(first, shapes, dtype)
    if model == "spherical":
        roots = jnp.exp(sizes / 5)[:, None, None] * jnp.eye(n, dtype=dtype)[None]
    else:
        means, roots = 0 * means, roots / width**0.5
    labels = jax.random.categorical(second, logits / 3, shape=(samples,))
    x = means[labels] + einsum("sij,pj->psi", roots, draws)[jnp.arange(samples), labels]
    return x, Components(jax.nn.softmax(logits / 3), means, matmul(roots, roots.mT))
