"""``gaussian_mixture``."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rvsd_jax.applications.clustering.cluster import cluster_subspaces
from rvsd_jax.applications.mixtures import em, moments
from rvsd_jax.applications.mixtures.moments import Components
from rvsd_jax.applications.mixtures.sums import Samples
from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.result import Verdict, checked
from rvsd_jax.core.status import Status, either_failure, first_failure
from rvsd_jax.linalg.arrays import is_traced, matmul
from rvsd_jax.linalg.checks import check_choice, positive_integer
from rvsd_jax.linalg.inputs import as_inexact
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.linalg.threads import with_serial_blas

Model = Literal["auto", "spherical", "zero_mean", "low_rank"]
_TRIAL_ROWS = 10_000
_MOST_FOR_CUMULANT = 32
CAUSES = {
    Status.NOT_FINITE: "the samples have NaN or infinite entries, or a weight is negative",
    Status.ZERO: "the samples are all the same",
    Status.RANK_DEFICIENT: (
        "the moments show fewer independent components: the means are affinely dependent, the "
        "covariances are linearly dependent, or the samples are too few; try polish=True"
    ),
    Status.DEGENERATE: "the moments do not tell two components apart; try fewer, or polish=True",
    Status.TOO_NOISY: (
        "the moments do not fit this model: the samples are too few, or the model or the number "
        "of components is wrong; try polish=True"
    ),
    Status.NOT_CONVERGED: "EM reached no finite likelihood; try fewer components, or float64",
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mixture(Verdict):
    """Gaussian components, from the heaviest to the lightest."""

    weights: Array
    means: Array = field(repr=False)
    covariances: Array = field(repr=False)
    """Shape (s, n, n), whatever the model."""
    log_likelihood: Array
    """The mean over the samples. Without ``polish`` it is NaN if a covariance is not positive."""
    status: Array

    @entry_point
    @maskable
    def log_densities(self, samples: Any) -> Array:
        """log(weight · density), with a row for each sample and a column for each component."""
        x = as_inexact(samples, "samples").astype(self.means.dtype)
        if x.ndim != 2 or x.shape[1] != self.means.shape[1]:
            raise ValueError(f"samples must be rows of length {self.means.shape[1]}, not {x.shape}")
        return _log_densities(Components(self.weights, self.means, self.covariances), x)

    @entry_point
    def predict(self, samples: Any) -> Array:
        """The most probable component of each sample."""
        return jnp.argmax(self.log_densities(samples), axis=1)


@jax.jit
def _log_densities(components: Components, x: Array) -> Array:
    centre = matmul(components.weights, components.means)[None]
    return em.log_densities(components._replace(means=components.means - centre))(x - centre).T


def _from_labels(x: Array, weights: Array, labels: Array, count: int) -> Components:
    shares = jax.nn.one_hot(labels, count, dtype=x.dtype) * weights[:, None]
    totals = jnp.sum(shares, axis=0)
    seconds = lax.map(lambda share: matmul(x.T * share[None], x), (shares / totals[None]).T)
    return Components(totals / jnp.sum(totals), jnp.zeros((count, x.shape[1]), x.dtype), seconds)


def _far_apart(x: Array, covariance: Array, count: int) -> Components:
    """A start that assumes no model: greedy k-means++ with its draws replaced by a fixed pool."""
    pool = x[:: max(1, len(x) // 200)]
    distances = (
        jnp.sum(x**2, axis=1)[None] - 2 * matmul(pool, x.T) + jnp.sum(pool**2, axis=1)[:, None]
    )

    def choose(nearest: Array, _: None) -> tuple[Array, Array]:
        best = jnp.argmin(jnp.sum(jnp.minimum(nearest[None], distances), axis=1))
        return jnp.minimum(nearest, distances[best]), best

    nearest, chosen = lax.scan(choose, jnp.full(len(x), jnp.inf, x.dtype), length=count)
    shape = jnp.eye(len(covariance), dtype=x.dtype) * jnp.mean(nearest) / len(covariance)
    return Components(jnp.full(count, 1 / count, x.dtype), pool[chosen], jnp.stack([shape] * count))


def _applies(model: Model, n: int, count: int) -> bool:
    return count > 1 and (n >= count if model == "spherical" else n >= count + 2)


@partial(jax.jit, static_argnums=(3, 4, 5))
def _fit(
    x: Array,
    weights: Array,
    labels: tuple[Array, Array] | None,
    count: int,
    model: Model,
    polish: bool,
    key: Array | None,
) -> Mixture:
    n, finite = x.shape[1], jnp.all(jnp.isfinite(x)) & jnp.all(weights >= 0)
    weights = weights / jnp.sum(weights)
    centre = matmul(weights, x)[None] * (model in ("auto", "spherical"))
    largest = lax.stop_gradient(jnp.max(jnp.abs(x - centre)))
    x = (x - centre) / largest
    covariance = matmul(x.T * weights[None], x)
    # Each column gets its own unit, unless that would spoil the spheres.
    variances = lax.stop_gradient(jnp.diagonal(covariance))
    common = jnp.sqrt(jnp.mean(variances))
    own = jnp.where(variances > 0, jnp.sqrt(variances), common)
    units = jnp.full_like(own, common) if model == "spherical" else own
    ratio = units / common
    samples, plain = Samples.of(x / units[None], weights), covariance / common**2

    starts = []
    if model in ("auto", "spherical") and _applies("spherical", n, count):
        found, status = moments.spherical(
            samples._replace(rows=samples.rows * ratio), plain, count, key
        )
        starts.append(_rescaled(found, 1 / ratio))
    wanted = model == "zero_mean" or (model == "auto" and n <= _MOST_FOR_CUMULANT)
    if wanted and _applies("zero_mean", n, count):
        second, precision = plain / jnp.outer(ratio, ratio), 1e-2 if polish else 1e-8
        found, status = moments.zero_mean(samples, second, count, key, precision)
        starts.append(found)
    if labels is not None:
        starts.append(_from_labels(x / units[None], weights, labels[0], count))
        status = labels[1]

    if polish:
        step = max(1, len(x) // _TRIAL_ROWS)
        few = Samples.of(x[::step] / units[None], weights[::step])
        starts.append(_rescaled(_far_apart(x[::step] / common, plain, count), 1 / ratio))
        stacked, is_round = jax.tree.map(lambda *xs: jnp.stack(xs), *starts), model == "spherical"
        tried, scores = lax.map(
            lambda start: em.iterate(few, em.repaired(start), is_round, 1e-3, 25), stacked
        )
        best = jax.tree.map(lambda x: x[jnp.argmax(scores)], tried)
        found, score = em.iterate(samples, best, is_round, 1e-5, 300)
        status = first_failure((Status.NOT_CONVERGED, jnp.isfinite(score)))
    else:
        found = starts[0]
    evaluate = em.log_densities(lax.stop_gradient(found))
    score = lax.stop_gradient(samples).total(
        lambda z, w: matmul(w, jax.nn.logsumexp(evaluate(z), axis=0))
    )
    order, found = jnp.argsort(-found.weights), _rescaled(found, units * largest)
    early = first_failure((Status.NOT_FINITE, finite), (Status.ZERO, largest > 0))
    return Mixture(
        found.weights[order] / jnp.sum(found.weights),
        found.means[order] + centre,
        found.covariances[order],
        score - jnp.sum(jnp.log(units * largest)),
        either_failure(early, status),
    )


def _rescaled(components: Components, units: Array) -> Components:
    weights, means, covariances = components
    return Components(weights, means * units[None], covariances * jnp.outer(units, units)[None])


@entry_point
@maskable
def gaussian_mixture(
    samples: Any,
    num_components: int,
    *,
    model: Model = "auto",
    ranks: Sequence[int] | None = None,
    weights: Any = None,
    polish: bool = True,
    key: Array | None = None,
    check: bool = True,
) -> Mixture:
    """Fit a mixture of Gaussians from its moments, without random restarts.

    Args:
        samples: Real, with a row for each sample.
        num_components: Static.
        model: "spherical" has affinely independent means and needs n ≥ s. "zero_mean" has
            linearly independent covariances and needs n ≥ s + 2. "low_rank" has zero means and
            lies on subspaces. "auto" polishes the first two and keeps the more likely.
        ranks: For "low_rank": the rank of each covariance. If None they come from the data.
        weights: The weight of each sample. Quadrature nodes and weights give exact moments.
        polish: Whether EM follows; it frees the means, fits full covariances unless the model is
            "spherical", and also tries one start that assumes no model. Without it the estimate
            is the algebraic one, which works under grad as well as jit and vmap.
        key: A JAX random key. None stands for one fixed key, so results repeat.
        check: As in ``decompose``.
    """
    check_choice("model", model, Model)
    x, count = as_inexact(samples, "samples"), positive_integer("num_components", num_components)
    if x.ndim != 2 or x.size == 0 or jnp.iscomplexobj(x):
        raise ValueError(f"samples must be a real matrix with a row for each, not shape {x.shape}")
    (rows, n), given = (
        x.shape,
        np.ones(len(x)) if weights is None else as_inexact(weights, "weights"),
    )
    if rows < max(2, count) or np.shape(given) != (rows,):
        raise ValueError(
            f"{count} component(s) need more than {rows} sample(s), each with one weight"
        )
    if ranks is not None and model != "low_rank":
        raise ValueError('ranks applies only to the model "low_rank"')
    if not polish and model != "low_rank" and (model == "auto" or not _applies(model, n, count)):
        raise ValueError(
            'without polish, name a model and ask for s ≥ 2 components: "spherical" needs n ≥ s '
            f'and "zero_mean" needs n ≥ s + 2, but n = {n} and s = {count}'
        )
    require_memory(
        8 * (n**4 if model == "zero_mean" else count * n**2 + x.size), x.dtype, "this mixture"
    )
    labels = None
    if model == "low_rank":
        on_host = (polish or ranks is None) and not is_traced(x, key)
        options: dict[str, Any] = {"dims": ranks, "affine": False, "polish": on_host, "key": key}
        clusters = cluster_subspaces(x, count, check=check and not polish, **options)
        labels = clusters.labels, clusters.status
    result = with_serial_blas(
        _fit, x, jnp.asarray(given, x.dtype), labels, count, model, polish, key
    )
    return checked(result, ("weights", "means", "covariances"), CAUSES) if check else result
