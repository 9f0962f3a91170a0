"""Leaving a local maximum of EM by merging two components and splitting one.

After Ueda, Nakano, Ghahramani and Hinton (2000). EM often spends two components on one large
cluster and covers two small ones with a third. Here the merge is the one, among overlapping pairs,
that lowers the likelihood least, and the split is the cut, along a few directions, that raises it
most.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import entr

from rvsd_jax.applications.mixtures import em
from rvsd_jax.applications.mixtures.moments import Components
from rvsd_jax.applications.mixtures.sums import Samples
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import epsilon, matmul, safe_divide

# A projection t of variance 1 is counted in bins that are even in t / (2 + |t|): they are narrow
# in the bulk, and still reach a rare cluster far out.
_BINS = 32
_EVEN = (2 * np.arange(_BINS) + 1) / _BINS - 1
_CENTRES = 2 * _EVEN / (1 - np.abs(_EVEN))
_WIDTHS = 4 / _BINS / (1 - np.abs(_EVEN)) ** 2


def _merged(a: Components, b: Components) -> Components:
    """Gaussians with the moments of each pair."""
    total, apart = a.weights + b.weights, a.means - b.means
    share = (a.weights / total)[:, None, None]
    within = share * a.covariances + (1 - share) * b.covariances
    between = share * (1 - share) * apart[:, :, None] * apart[:, None]
    return Components(total, b.means + share[:, 0] * apart, within + between)


def _bound(components: Components, shares: Array, weights: Array, spherical: bool) -> Array:
    """Each component's part of EM's lower bound on the log-likelihood, up to a constant."""
    peaks = em.log_peaks(components, spherical)
    return components.weights * peaks + matmul(entr(shares), weights)


def _merge(
    components: Components, shares: Array, weights: Array, spherical: bool
) -> tuple[Components, Array, Array]:
    """Put the pair that loses least in one place; also the labels, and the place set free."""
    overlap = matmul(shares * weights[None], shares.T)
    partners = jnp.argmax(jnp.where(jnp.eye(len(shares), dtype=bool), -1, overlap), axis=1)
    merged = _merged(components, jax.tree.map(lambda x: x[partners], components))
    alone = _bound(components, shares, weights, spherical)
    losses = alone + alone[partners] - _bound(merged, shares + shares[partners], weights, spherical)
    freed, labels = jnp.argmin(jnp.nan_to_num(losses, nan=jnp.inf)), jnp.argmax(shares, axis=0)
    components = jax.tree.map(lambda x, y: x.at[partners[freed]].set(y[freed]), components, merged)
    return components, jnp.where(labels == freed, partners[freed], labels), freed


def _directions(apart: Array, weights: Array, covariance: Array) -> Array:
    """Columns along which one component's samples may form two groups, scaled to variance 1.

    They are the axes, the main axis of the correlations, the direction of skewness, and those of
    least and greatest kurtosis (Peña and Prieto). None depends on the units of a column.
    """
    whitener, spreads = lapack.inverse_cholesky(covariance), jnp.sqrt(jnp.diagonal(covariance))
    white = matmul(apart, whitener)
    weighted = white * (weights * jnp.sum(white**2, axis=1))[:, None]
    matrices = jnp.stack([matmul(weighted.T, white), covariance / jnp.outer(spreads, spreads)])
    kurtosis, correlation = jax.vmap(lapack.eigh)(matrices)[1]
    unusual = jnp.column_stack([jnp.sum(weighted, axis=0), kurtosis[:, 0], kurtosis[:, -1]])
    found = jnp.column_stack(
        [jnp.diag(1 / spreads), correlation[:, -1] / spreads, matmul(whitener, unusual)]
    )
    variances = jnp.sum(found * matmul(covariance, found), axis=0, keepdims=True)
    return safe_divide(found, jnp.sqrt(variances))


def _best_cut(histogram: Array, least: Array) -> tuple[Array, Array]:
    """What two Gaussians gain over one in log-likelihood, and their masses, means and variances."""
    centres, blur = (jnp.asarray(x, histogram.dtype)[None] for x in (_CENTRES, _WIDTHS**2 / 12))

    def gaussians(members: np.ndarray) -> tuple[Array, Array]:
        counts = jnp.where(members, histogram[None], 0)
        mass = jnp.sum(counts, axis=1, keepdims=True) + epsilon(counts) ** 2
        mean = jnp.sum(counts * centres, axis=1, keepdims=True) / mass
        squares = (centres - mean) ** 2 + blur
        variance = jnp.sum(counts * squares, axis=1, keepdims=True) / mass + epsilon(counts)
        logs = jnp.log(mass) - (jnp.log(variance) + squares / variance) / 2
        return logs, jnp.hstack([mass, mean, variance])

    # One side is a single bin, for a narrow peak, or the bins up to one. The last has them all.
    side = np.vstack([np.eye(_BINS, dtype=bool), np.tri(_BINS, dtype=bool)])
    logs, sides = jax.vmap(gaussians)(np.stack([side, ~side]))
    scores = matmul(jnp.logaddexp(logs[0], logs[1]), histogram)
    gains = jnp.where(jnp.min(sides[:, :, 0], axis=0) > least, scores - scores[-1], -jnp.inf)
    return jnp.max(gains), sides[:, jnp.argmax(gains)]


def proposal(samples: Samples, components: Components, spherical: bool) -> Components:
    """A new start for EM, with one pair merged and one component split."""
    (count, n), weights = components.means.shape, samples.weights.ravel()
    x = samples.rows.reshape(-1, n)
    logs = lax.map(em.log_densities(components, spherical), samples.rows)
    shares = jax.nn.softmax(logs.swapaxes(0, 1).reshape(count, -1), axis=0)
    components, labels, freed = _merge(components, shares, weights, spherical)

    def project(projections: Array, j: Array) -> tuple[Array, Array]:
        apart, own = x - components.means[j][None], labels == j
        directions = _directions(apart, jnp.where(own, weights, 0), components.covariances[j])
        return jnp.where(own[:, None], matmul(apart, directions), projections), directions

    width = n + 4
    t, directions = lax.scan(project, jnp.zeros((len(x), width), x.dtype), jnp.arange(count))
    bins = jnp.clip((t / (2 + jnp.abs(t)) + 1) * (_BINS / 2), 0, _BINS - 1).astype(labels.dtype)
    places = (labels[:, None] * width + jnp.arange(width)[None]) * _BINS + bins
    histograms = jnp.zeros(count * width * _BINS, x.dtype).at[places].add(weights[:, None])
    # Each side needs enough samples for a covariance.
    least = (n + 1) * samples.least_weight
    gains, sides = jax.vmap(_best_cut, (0, None))(histograms.reshape(-1, _BINS), least)
    best = jnp.argmax(jnp.nan_to_num(gains, nan=-jnp.inf))
    (split, direction), (masses, offsets, variances) = jnp.divmod(best, width), sides[best].T

    # The two parts keep the regression of the other coordinates on the one that is cut.
    mass, mean, covariance = (x[split] for x in components)
    slope = matmul(covariance, directions[split, :, direction])
    parts = Components(
        mass * masses / jnp.sum(masses),
        mean[None] + jnp.outer(offsets, slope),
        covariance[None] + (variances - 1)[:, None, None] * jnp.outer(slope, slope)[None],
    )
    return jax.tree.map(lambda x, y: x.at[jnp.stack([split, freed])].set(y), components, parts)
