"""``gaussian_mixture``."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rvsd_jax.applications.clustering.cluster import cluster_subspaces
from rvsd_jax.applications.mixtures import em, frames, search
from rvsd_jax.applications.mixtures.frames import Frame
from rvsd_jax.applications.mixtures.inputs import (
    check_samples,
    is_exact,
    model_applies,
    read_samples,
    require_model_applies,
)
from rvsd_jax.applications.mixtures.moments import Components
from rvsd_jax.applications.mixtures.operators import MixtureOperators, reduce_samples
from rvsd_jax.applications.mixtures.resolution import resolution
from rvsd_jax.applications.mixtures.sums import Samples
from rvsd_jax.applications.mixtures.uncertainty import FixedPoint, standard_errors
from rvsd_jax.applications.starts import Start, Started
from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.options import Method, OwnMethod
from rvsd_jax.core.pipeline import decompose
from rvsd_jax.core.result import Decomposition, Verdict, checked
from rvsd_jax.core.status import Status, either_failure, first_failure
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import eye_like, is_traced, matmul, select
from rvsd_jax.linalg.checks import check_choice
from rvsd_jax.linalg.inputs import as_inexact, working_dtype
from rvsd_jax.linalg.no_derivative import no_derivative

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
class Mixture(Verdict, Started):
    """Gaussian components, from the heaviest to the lightest.

    Attributes:
        weights: Shape (s,), adding up to 1.
        means: Shape (s, n).
        covariances: Shape (s, n, n), whatever the model.
        log_likelihood: The mean over the samples. Without ``polish`` it is NaN if a covariance is
            not positive.
        status: An integer from :class:`Status`.
        decomposition: Of the :func:`mixture_operators`, before any polish; for "auto", of the model
            that did better; for "low_rank", the clustering's. It is None if there was none, and
            with polish it has no derivative.
        start_code: ``start`` as a number, which is 0 for the decomposition.
        fixed_point: A standardised copy of the samples, and where EM stopped on them, for
            ``uncertainty``.
    """

    weights: Array
    means: Array = field(repr=False)
    covariances: Array = field(repr=False)
    log_likelihood: Array
    status: Array
    decomposition: Decomposition | None = field(default=None, repr=False)
    start_code: Array | None = field(default=None, repr=False)
    fixed_point: FixedPoint | None = field(default=None, repr=False)

    @property
    @entry_point
    def uncertainty(self) -> Array:
        """Shape (s,). The standard error of each component, relative to its own weight and shape.

        For m samples of a component that overlaps no other, with p parameters, it is about
        √(p / m). From about 1 on, the samples do not identify the component. It needs polish.
        """
        if self.fixed_point is None:
            raise ValueError("uncertainty is that of EM's fit, so it needs polish=True")
        return standard_errors(self.fixed_point)

    @entry_point
    @maskable
    def log_densities(self, samples: Any) -> Array:
        """log(weight · density), with a row for each sample and a column for each component."""
        x = read_samples(samples)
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


@jax.jit
def _log_densities(components: Components, x: Array) -> Array:
    return em.log_densities(components)(x).T


def _from_labels(x: Array, weights: Array, labels: Array, count: int) -> Components:
    shares = jax.nn.one_hot(labels, count, dtype=x.dtype) * weights[:, None]
    totals = jnp.sum(shares, axis=0)
    seconds = lax.map(lambda share: matmul(x.T * share[None], x), (shares / totals[None]).T)
    return Components(totals / jnp.sum(totals), jnp.zeros((count, x.shape[1]), x.dtype), seconds)


def _partial_spreads(x: Array, weights: Array) -> Array:
    """Each column's spread about its regression on the others.

    The means of a spherical mixture span few directions, which the regression removes. So in these
    units its components are nearly spheres again, whatever units the columns came in.
    """
    correlation = matmul(x.T * weights[None], x)
    return jnp.diagonal(lapack.inverse(correlation + 1e-3 * eye_like(correlation))) ** -0.5


class _Options(NamedTuple):
    num_components: int
    model: Model
    polish: bool


class _Standardized(NamedTuple):
    x: Array
    weights: Array
    frame: Frame
    status: Array


@partial(jax.jit, static_argnums=2)
def _reduce(
    x: Array, weights: Array, options: _Options
) -> tuple[_Standardized, list[MixtureOperators]]:
    """The standardised samples, and their operators under each model that applies."""
    (count, model, polish), n = options, x.shape[1]
    finite = jnp.all(jnp.isfinite(x)) & jnp.all(weights >= 0)
    weights = weights / jnp.sum(weights)
    x, frame, varies = frames.standardize(x, weights, model in _CENTRED, model == "spherical")
    status = first_failure((Status.NOT_FINITE, finite), (Status.ZERO, varies))
    data = _Standardized(x, weights, frame, status)

    x, weights = lax.stop_gradient((x, weights)) if polish else (x, weights)
    same, made = Frame(jnp.zeros(n, x.dtype), jnp.ones(n, x.dtype)), []
    if model in _CENTRED and model_applies("spherical", n, count):
        units = same.units if model == "spherical" else _partial_spreads(x, weights)
        spheres = same._replace(units=units)
        made.append(reduce_samples(x / units[None], weights, spheres, count, "spherical"))
    small = n <= _MOST_COLUMNS_FOR_CUMULANT and count <= _MOST_COMPONENTS_FOR_CUMULANT
    wanted = model == "zero_mean" or (model == "auto" and small)
    if wanted and model_applies("zero_mean", n, count):
        made.append(reduce_samples(x, weights, same, count, "zero_mean", 1e-2 if polish else 1e-8))
    return data, made


def _heaviest_first(found: Components) -> Components:
    order = jnp.argsort(-found.weights)
    return jax.tree.map(lambda x: x[order], found)


def _polished(
    data: _Standardized, starts: list[Components], options: _Options
) -> tuple[FixedPoint, Array, Array, Array]:
    """Where EM stops, its status and ``Start``, and the index of the best of ``starts``."""
    x, weights, starts = lax.stop_gradient((data.x, data.weights, starts))
    count, is_round = options.num_components, options.model == "spherical"
    ties = resolution(x, search.pool(x))
    first, start, best = search.best_start(x, weights, starts, count, is_round, ties)
    # On a subspace a variance of 0 is the model, and a sphere cannot narrow in one column.
    floor = None if options.model in ("low_rank", "spherical") else ties
    samples = Samples.of(data.x, data.weights)
    found, score, _ = em.iterate(lax.stop_gradient(samples), first, is_round, 1e-5, 300, floor)
    found = em.as_maximizer(is_round, samples, floor, found)
    status = first_failure((Status.NOT_CONVERGED, jnp.isfinite(score)))
    return FixedPoint(samples, _heaviest_first(found), floor, is_round), status, start, best


@partial(jax.jit, static_argnums=4)
def _finish(
    data: _Standardized,
    made: list[MixtureOperators],
    decompositions: list[Decomposition],
    clusters: tuple[Array, Array] | None,
    options: _Options,
) -> Mixture:
    """From the blocks, or from the labels and status of a clustering, to the result."""
    starts = [x.recover(out) for x, out in zip(made, decompositions, strict=True)]
    if clusters is not None:
        starts.append(_from_labels(data.x, data.weights, clusters[0], options.num_components))
    is_round, frame = options.model == "spherical", data.frame
    start, fixed_point = jnp.int32(Start.DECOMPOSITION), None
    decomposition = decompositions[0] if decompositions else None
    if options.polish:
        fixed_point, status, start, best = _polished(data, starts, options)
        found = em.reported(fixed_point.components, fixed_point.ties, _LAST_FLOOR)
        if len(decompositions) == 2:
            decomposition = select(best == 0, *decompositions)
        decomposition = no_derivative("the decomposition of a polished fit", decomposition, data)
    elif clusters is not None:
        found, status = starts[0], clusters[1]
    else:
        found, status = starts[0], either_failure(made[0].status, decompositions[0].status)
        positive = (found.weights > 0) & ((found.covariances[:, 0, 0] > 0) | (not is_round))
        status = either_failure(status, first_failure((Status.TOO_NOISY, jnp.all(positive))))
    evaluate = em.log_densities(found, is_round)
    score = Samples.of(data.x, data.weights).total(
        lambda z, w: matmul(w, jax.nn.logsumexp(evaluate(z), axis=0))
    )
    found = frame.original_components(_heaviest_first(found))
    # Squares leave the range of a dtype long before the samples do.
    variances = jnp.abs(jnp.diagonal(found.covariances, axis1=1, axis2=2))
    in_range = first_failure((Status.NOT_FINITE, jnp.all(jnp.isfinite(jnp.log(variances)))))
    return Mixture(
        found.weights / jnp.sum(found.weights),
        found.means,
        found.covariances,
        score - frame.log_volume,
        either_failure(data.status, either_failure(status, in_range)),
        decomposition,
        start,
        fixed_point,
    )


def _fit(
    x: Array,
    weights: Array,
    clusters: tuple[Array, Array] | None,
    options: _Options,
    method: Method | OwnMethod,
    key: Array | None,
) -> Mixture:
    data, made = _reduce(x, weights, options)
    outs = [decompose(b.operators, dims=b.dims, method=method, key=key, check=False) for b in made]
    return _finish(data, made, outs, clusters, options)


_compiled_fit = jax.jit(_fit, static_argnums=(3, 4))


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
    method: Method | OwnMethod | None = None,
    polish: bool = True,
    key: Array | None = None,
    check: bool = True,
) -> Mixture:
    """Fit a mixture of Gaussians from its moments, without random restarts.

    Works under jit, vmap and grad. With polish, derivatives are those of EM's fixed point.

    Args:
        samples: Real, with a row for each sample.
        num_components: Static, and at most 200.
        model: "spherical" has affinely independent means and needs n ≥ s. "zero_mean" has
            linearly independent covariances and needs n ≥ s + 2. "low_rank" has zero means and
            lies on subspaces. "auto" polishes the first two and keeps the more likely; its
            result does not depend on the unit or the origin of any column.
        ranks: For "low_rank": the rank of each covariance. If None they come from the data.
        weights: The weight of each sample. Quadrature nodes and weights give exact moments.
        method: That of :func:`decompose`, for the algebraic estimate. None is "spectral", or
            for "low_rank" the default of :func:`cluster_subspaces`.
        polish: Whether EM follows; it frees the means, fits full covariances unless the model is
            "spherical", and also tries a start that assumes no model, and merging and splitting
            components. Without it the estimate is the algebraic one.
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
    if method is not None and not callable(method):
        check_choice("method", method, Method)
    x, given, count = check_samples(samples, weights, num_components, model)
    if ranks is not None and model != "low_rank":
        raise ValueError('ranks applies only to the model "low_rank"')
    if not polish and model != "low_rank":
        require_model_applies(model, x.shape[1], count)
    labels = clusters = None
    if model == "low_rank":
        on_host = (polish or ranks is None) and not is_traced(x, key)
        options: dict[str, Any] = {"dims": ranks, "affine": False, "polish": on_host, "key": key}
        clusters = cluster_subspaces(x, count, method=method, check=check and not polish, **options)
        labels = clusters.labels, clusters.status

    def fit(x: Array) -> Mixture:
        run = _fit if callable(method) else _compiled_fit  # An own method runs outside our jit.
        return run(x, given, labels, _Options(count, model, polish), method or "spectral", key)

    if is_exact(x) or is_traced(given, key):
        result = fit(as_inexact(x, "samples"))
    else:
        result = _fit_narrowed(x, fit, model)
    if clusters is not None:
        code = jnp.asarray(result.start_code)
        code = jnp.where(code == int(Start.DECOMPOSITION), int(Start[clusters.start.upper()]), code)
        result = replace(result, decomposition=clusters.decomposition, start_code=code)
    return checked(result, ("weights", "means", "covariances"), CAUSES) if check else result
