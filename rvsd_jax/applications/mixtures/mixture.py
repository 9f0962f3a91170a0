"""``gaussian_mixture``."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rvsd_jax.applications.clustering.cluster import cluster_subspaces
from rvsd_jax.applications.mixtures import em, frames, moments, search
from rvsd_jax.applications.mixtures.frames import Frame
from rvsd_jax.applications.mixtures.moments import Components
from rvsd_jax.applications.mixtures.resolution import resolution
from rvsd_jax.applications.mixtures.sums import Samples
from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.result import Verdict, checked
from rvsd_jax.core.status import Status, either_failure, first_failure
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import eye_like, is_traced, matmul
from rvsd_jax.linalg.checks import check_choice, positive_integer
from rvsd_jax.linalg.inputs import as_inexact, as_numbers, working_dtype
from rvsd_jax.linalg.limits import require_memory

Model = Literal["auto", "spherical", "zero_mean", "low_rank"]
# The zero-mean estimate holds n⁴ numbers and solves for s³ unknowns, so "auto" skips it beyond.
_MOST_COLUMNS_FOR_CUMULANT = 32
_MOST_COMPONENTS_FOR_CUMULANT = 16
# The result keeps half of EM's floor on tied values. Its variances are then the samples' own
# wherever these really vary, and its clusters stay close to those that EM chose.
_LAST_FLOOR = 1 / 2
_CENTRED = "auto", "spherical"
CAUSES = {
    Status.NOT_FINITE: (
        "the samples have NaN or infinite entries, their variances are beyond the range of their "
        "dtype, or a weight is negative"
    ),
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
        x = _read(samples)
        if x.ndim != 2 or x.shape[1] != self.means.shape[1]:
            raise ValueError(f"samples must be rows of length {self.means.shape[1]}, not {x.shape}")
        components = Components(self.weights, self.means, self.covariances)
        dtype = working_dtype(self.means.dtype)
        if is_traced(components, x) or (isinstance(x, Array) and isinstance(self.means, Array)):
            return _log_densities(components, jnp.asarray(x, dtype))
        frame = Frame.of_mixture(components)
        standard = frame.standard_components(components), frame.standard_rows(x)
        logs = _log_densities(*jax.tree.map(lambda x: x.astype(dtype), standard))
        return logs - frame.log_volume

    @entry_point
    def predict(self, samples: Any) -> Array:
        """The most probable component of each sample."""
        return jnp.argmax(self.log_densities(samples), axis=1)


def _read(samples: Any) -> Any:
    """Numbers on the host stay there, unrounded."""
    on_device = isinstance(samples, Array) or is_traced(samples)
    return (as_inexact if on_device else as_numbers)(samples, "samples")


@jax.jit
def _log_densities(components: Components, x: Array) -> Array:
    return em.log_densities(components)(x).T


def _from_labels(x: Array, weights: Array, labels: Array, count: int) -> Components:
    shares = jax.nn.one_hot(labels, count, dtype=x.dtype) * weights[:, None]
    totals = jnp.sum(shares, axis=0)
    seconds = lax.map(lambda share: matmul(x.T * share[None], x), (shares / totals[None]).T)
    return Components(totals / jnp.sum(totals), jnp.zeros((count, x.shape[1]), x.dtype), seconds)


def _applies(model: Model, n: int, count: int) -> bool:
    return count > 1 and (n >= count if model == "spherical" else n >= count + 2)


def _partial_spreads(correlation: Array) -> Array:
    """Each column's spread about its regression on the others.

    The means of a spherical mixture span few directions, which the regression removes. So in these
    units its components are nearly spheres again, whatever units the columns came in.
    """
    return jnp.diagonal(lapack.inverse(correlation + 1e-3 * eye_like(correlation))) ** -0.5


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
    weights, is_round = weights / jnp.sum(weights), model == "spherical"
    x, frame, varies = frames.standardize(x, weights, model in _CENTRED, is_round)
    samples, covariance = Samples.of(x, weights), matmul(x.T * weights[None], x)

    starts = []
    if model in _CENTRED and _applies("spherical", n, count):
        units = jnp.ones(n, x.dtype) if is_round else _partial_spreads(covariance)
        spheres = samples._replace(rows=samples.rows / units[None, None])
        found, status = moments.spherical(spheres, covariance / jnp.outer(units, units), count, key)
        starts.append(Frame(0 * units, units).original_components(found))
    small = n <= _MOST_COLUMNS_FOR_CUMULANT and count <= _MOST_COMPONENTS_FOR_CUMULANT
    if (model == "zero_mean" or (model == "auto" and small)) and _applies("zero_mean", n, count):
        found, status = moments.zero_mean(samples, covariance, count, key, 1e-2 if polish else 1e-8)
        starts.append(found)
    if labels is not None:
        starts.append(_from_labels(x, weights, labels[0], count))
        status = labels[1]

    if polish:
        ties = resolution(x, search.pool(x))
        start = search.best_start(x, weights, starts, count, is_round, ties)
        # On a subspace a variance of 0 is the model, and a sphere cannot narrow in one column.
        widen = (lambda x, *_: x) if model in ("low_rank", "spherical") else ties.widened
        found, score, _ = em.iterate(samples, start, is_round, 1e-5, 300, widen)
        found = widen(found, _LAST_FLOOR)
        status = first_failure((Status.NOT_CONVERGED, jnp.isfinite(score)))
    else:
        found = starts[0]
    evaluate = em.log_densities(lax.stop_gradient(found), is_round)
    score = lax.stop_gradient(samples).total(
        lambda z, w: matmul(w, jax.nn.logsumexp(evaluate(z), axis=0))
    )
    order, found = jnp.argsort(-found.weights), frame.original_components(found)
    early = first_failure((Status.NOT_FINITE, finite), (Status.ZERO, varies))
    # Squares leave the range of a dtype long before the samples do.
    variances = jnp.abs(jnp.diagonal(found.covariances, axis1=1, axis2=2))
    in_range = first_failure((Status.NOT_FINITE, jnp.all(jnp.isfinite(jnp.log(variances)))))
    return Mixture(
        found.weights[order] / jnp.sum(found.weights),
        found.means[order],
        found.covariances[order],
        score - frame.log_volume,
        either_failure(early, either_failure(status, in_range)),
    )


def _fit_narrowed(x: np.ndarray, fit: Callable[[Array], Mixture], model: Model) -> Mixture:
    """Fit samples that have more digits or range than JAX's dtype: standardise, then round."""
    frame = Frame.of_rows(x, model in _CENTRED, model == "spherical")
    standard = frame.standard_rows(x)
    result = fit(as_inexact(standard, "samples"))
    found = Components(result.weights, result.means, result.covariances)
    if result.ok:
        frames.require_resolved(standard, found, result.predict)
    _, means, covariances = frames.narrowed(frame.original_components(jax.device_get(found)))
    score = jax.device_put(np.asarray(result.log_likelihood) - frame.log_volume)
    return replace(result, means=means, covariances=covariances, log_likelihood=score)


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
        num_components: Static, and at most 200.
        model: "spherical" has affinely independent means and needs n ≥ s. "zero_mean" has
            linearly independent covariances and needs n ≥ s + 2. "low_rank" has zero means and
            lies on subspaces. "auto" polishes the first two and keeps the more likely; its
            result does not depend on the unit or the origin of any column.
        ranks: For "low_rank": the rank of each covariance. If None they come from the data.
        weights: The weight of each sample. Quadrature nodes and weights give exact moments.
        polish: Whether EM follows; it frees the means, fits full covariances unless the model is
            "spherical", and also tries a start that assumes no model, and merging and splitting
            components. Without it the estimate is the algebraic one, which works under grad as
            well as jit and vmap.
        key: A JAX random key. None stands for one fixed key, so results repeat.
        check: As in ``decompose``.

    Returns:
        A :class:`Mixture`. For s components in n dimensions, ``weights`` has shape (s,), ``means``
        has (s, n) and ``covariances`` has (s, n, n).

    >>> x = np.random.default_rng(0).normal(size=(1000, 2))
    >>> x[:300] += 10
    >>> (100 * gaussian_mixture(x, 2).weights).round().tolist()
    [70.0, 30.0]
    """
    check_choice("model", model, Model)
    x, count = _read(samples), positive_integer("num_components", num_components)
    if x.ndim != 2 or x.size == 0 or jnp.iscomplexobj(x):
        raise ValueError(f"samples must be a real matrix with a row for each, not shape {x.shape}")
    (rows, n), dtype = x.shape, working_dtype(x.dtype)
    given = as_inexact(np.ones(rows, dtype) if weights is None else weights, "weights")
    if count > search.MOST_COMPONENTS:
        raise ValueError(f"num_components can be at most {search.MOST_COMPONENTS}, not {count}")
    if rows < max(2, count) or given.shape != (rows,):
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
    moment = n**4 + count**6 if model == "zero_mean" else 0
    require_memory(8 * (moment + count * n**2 + x.size), dtype, "this mixture")
    labels = None
    if model == "low_rank":
        on_host = (polish or ranks is None) and not is_traced(x, key)
        options: dict[str, Any] = {"dims": ranks, "affine": False, "polish": on_host, "key": key}
        clusters = cluster_subspaces(x, count, check=check and not polish, **options)
        labels = clusters.labels, clusters.status

    def fit(x: Array) -> Mixture:
        return _fit(x, given.astype(dtype), labels, count, model, polish, key)

    exact = isinstance(x, Array) or np.can_cast(x.dtype, dtype)
    if exact or is_traced(given, key):
        result = fit(as_inexact(x, "samples"))
    else:
        result = _fit_narrowed(x, fit, model)
    return checked(result, ("weights", "means", "covariances"), CAUSES) if check else result
