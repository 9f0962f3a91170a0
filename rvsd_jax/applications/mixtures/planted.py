"""Random mixtures whose components are known."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from rvsd_jax.applications.mixtures.moments import Components
from rvsd_jax.applications.mixtures.operators import mixture_operators
from rvsd_jax.backend.entry import entry_point
from rvsd_jax.linalg.arrays import as_key, einsum, matmul
from rvsd_jax.linalg.checks import check_choice, positive_integer
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.theory.models import (
    Instance,
    add_noise,
    check_dtype,
    check_levels,
    gaussians,
    perturbed_copies,
)

Family = Literal["spherical", "zero_mean", "low_rank"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PlantedMixture:
    """Samples and their answer.

    Attributes:
        samples: Shape (samples, n), with the noise added.
        labels: The component that each sample came from.
        weights: Shape (s,).
        means: Shape (s, n).
        covariances: Shape (s, n, n), without the noise.
        model: Static.
    """

    samples: Float[Array, "samples n"] = field(repr=False)
    labels: Int[Array, " samples"] = field(repr=False)
    weights: Float[Array, " s"]
    means: Float[Array, "s n"] = field(repr=False)
    covariances: Float[Array, "s n n"] = field(repr=False)
    model: Family = field(metadata={"static": True})

    def instance(self) -> Instance:
        """What :func:`mixture_operators` gives, with the clean operators and the true blocks.

        Sampling error is part of the operators' noise. A low-rank mixture counts as of zero mean.
        """
        model: Any = "spherical" if self.model == "spherical" else "zero_mean"
        made = mixture_operators(self.samples, len(self.weights), model=model)
        return made.instance(Components(self.weights, self.means, self.covariances))


@partial(jax.jit, static_argnums=(1, 2, 3, 4, 5))
def _planted_mixture(
    key: Array, count: int, n: int, rows: int, model: Family, dtype: Any, smoothing: Any, noise: Any
) -> PlantedMixture:
    width = {"spherical": n, "zero_mean": n + 2, "low_rank": max(1, n // count)}[model]
    first, second = jax.random.split(as_key(key))
    shapes = [(count,), (count,), (count, n), (count, n, width), (rows, width)]
    logits, sizes, means, roots, draws = gaussians(first, shapes, dtype)
    common, direction = gaussians(jax.random.fold_in(first, 1), [(1, n, width), (rows, n)], dtype)
    if model == "spherical":
        means = means if smoothing is None else means * jnp.asarray(smoothing, dtype)
        roots = jnp.exp(sizes / 5)[:, None, None] * jnp.eye(n, dtype=dtype)[None]
    else:
        means, roots = 0 * means, perturbed_copies(common, roots, smoothing) / width**0.5
    labels = jax.random.categorical(second, logits / 3, shape=(rows,))
    x = means[labels] + einsum("sij,pj->psi", roots, draws)[jnp.arange(rows), labels]
    truth = jax.nn.softmax(logits / 3), means, matmul(roots, roots.mT)
    return PlantedMixture(add_noise(x, direction, noise), labels, *truth, model)


@entry_point
def planted_mixture(
    key: Array,
    num_components: int,
    n: int,
    samples: int,
    *,
    model: Family = "spherical",
    smoothing: ArrayLike | None = None,
    noise: ArrayLike = 0.0,
    dtype: Any = None,
) -> PlantedMixture:
    """Draw a mixture of Gaussians with unequal weights, and samples from it.

    Args:
        key: A JAX random key.
        num_components: The number s of components.
        n: The dimension.
        samples: How many to draw.
        model: "spherical" has standard Gaussian means and deviations near 1. "zero_mean" has
            covariances R Rᵀ, for Gaussian R with n + 2 columns, and "low_rank" with n // s.
        smoothing: If given, all the means begin at 0, or all the R as one matrix. Each is then
            perturbed by Gaussian entries of this size, beside the deviations or the entries of R.
        noise: The relative Frobenius size of white noise that is added to the samples.
        dtype: Real; JAX's default float if None.

    ``smoothing`` and ``noise`` may be traced.

    Returns:
        A :class:`PlantedMixture`: ``samples`` of shape (samples, n), the true ``labels``,
        ``weights``, ``means`` and ``covariances``, and the ``instance()`` that bounds take.

    >>> truth = planted_mixture(jax.random.key(0), 2, 6, 5000)
    >>> truth.samples.shape, truth.instance().operators.shape
    ((5000, 6), (2, 2, 2))
    """
    check_choice("model", model, Family)
    count, dtype = positive_integer("num_components", num_components), check_dtype(dtype)
    n, rows = positive_integer("n", n), positive_integer("samples", samples)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise ValueError(f"a mixture's dtype must be real, not {dtype}")
    check_levels(noise=noise, **{} if smoothing is None else {"smoothing": smoothing})
    require_memory(4 * (rows + n) * n * count, dtype, "these samples")
    return _planted_mixture(key, count, n, rows, model, dtype, smoothing, noise)
