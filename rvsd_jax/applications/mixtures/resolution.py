"""How finely each column locates its samples, as its ties show.

A density gives two samples the same value with probability 0. Where they do share one, as in
counts, flags, or a measurement that is often exactly 0, a component can narrow onto it and gain
likelihood without bound. So a tied value stands for an interval of width w, and has that
interval's variance w² / 12. For a flag, this makes one component for each value no more likely
than one for both. Widths are distances within a column, so they follow its unit and origin.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.applications.mixtures.moments import Components
from rvsd_jax.linalg.arrays import probe

_ATOMS = 2  # A floor and a ceiling, as of a sensor that saturates.
# Under a smooth density, the sample after the k-th nearest is t times as far with probability
# t⁻ᵏ. A jump rarer than this, and larger than a step of rounding makes, leads to another cluster.
_RARE = 1e-3
_LEAST_JUMP = 4
_REACH = 3  # In deviations.


class Resolution(NamedTuple):
    """The variance that rounding gives to each column, and to its most frequent values."""

    rounding: Array
    atoms: Array
    """A row for each of the most frequent values."""
    variances: Array
    """Of each atom."""

    def dither(self, x: Array) -> Array:
        """The samples, with each tied value spread evenly over its interval."""
        own = jnp.max(jnp.where(x[:, None] == self.atoms[None], self.variances[None], 0), axis=1)
        draws = probe(x.shape, x.dtype) * jnp.where(x[:1] < 0, -1, 1)  # As the column's sign.
        return x + jnp.sqrt(jnp.maximum(own, self.rounding[None])) * draws

    def widened(self, components: Components, share: float = 1) -> Components:
        """With at least this share of the variance of the ties that each component sits on.

        An atom that holds half a component or more lies within one deviation of its mean. No floor
        is above the column's own variance, 1.
        """
        weights, means, covariances = components
        variances = jnp.diagonal(covariances, axis1=1, axis2=2)
        holds = (means[:, None] - self.atoms[None]) ** 2 <= variances[:, None]
        own = jnp.max(jnp.where(holds, self.variances[None], 0), axis=1)
        floor = share * jnp.minimum(jnp.maximum(own, self.rounding[None]), 1)
        lacking = jax.vmap(jnp.diag)(jnp.maximum(floor - variances, 0))
        return Components(weights, means, covariances + lacking)

    def contested(self, components: Components, least_variance: float) -> Resolution:
        """Without the atoms that only one component reaches, if it has a spread of its own there.

        Once the samples are shared out, such a component takes nothing from another by being as
        narrow as its samples are.
        """
        variances = jnp.diagonal(components.covariances, axis1=1, axis2=2)[:, None]
        reaches = (components.means[:, None] - self.atoms[None]) ** 2 <= _REACH**2 * variances
        collapsed = jnp.any(reaches & (variances <= least_variance), axis=0)
        shared = jnp.sum(reaches, axis=0) > 1
        return self._replace(variances=jnp.where(shared | collapsed, self.variances, 0))


def _by_chance(count: Array, like: Array) -> Array:
    """The ratio by which the next sample rarely extends the range of so many."""
    return _RARE ** (-1 / count.astype(like.dtype))


def _width(atom: Array, values: Array) -> Array:
    """The range of as many neighbours as an atom has samples, short of a jump.

    It reaches to the atom itself only as far as chance would, so an atom that stands apart is a
    cluster as wide as the nearest one.
    """
    offsets = (values - atom)[jnp.argsort(jnp.abs(values - atom))]
    distances = jnp.abs(offsets)
    ties = jnp.sum(distances == 0)
    order = jnp.arange(len(values)) - ties
    ratios = jnp.maximum(_by_chance(jnp.maximum(order, 1), values), _LEAST_JUMP)
    jumps = (order > 0) & (distances > ratios * jnp.roll(distances, 1))
    near = (order >= 0) & (order < ties) & (jnp.cumsum(jumps) == 0) & (ties > 1)
    whole, own = (jnp.ptp(jnp.where(near, offsets, x)) for x in (0, offsets[ties]))
    return jnp.where(own > 0, jnp.minimum(whole, own * _by_chance(near.sum() - 1, own)), whole)


def _of_column(values: Array) -> Resolution:
    values = jnp.sort(values)
    ties = jnp.sum(values[None] == values[:, None], axis=0)
    gaps = jnp.diff(values)
    gaps = jnp.where(gaps > 0, gaps, jnp.inf)
    # A column is rounded if its closest two values are both repeated.
    rounded = jnp.any((gaps < 1.5 * jnp.min(gaps)) & (ties[1:] > 1) & (ties[:-1] > 1))
    first = jnp.concatenate([jnp.ones(1, bool), jnp.isfinite(gaps)])
    atoms = values[lax.top_k(jnp.where(first, ties, 0), _ATOMS)[1]]
    step = jnp.where(rounded, jnp.min(gaps), 0)
    widths = jnp.maximum(jax.vmap(_width, (0, None))(atoms, values) - step, step)
    return Resolution(step**2 / 12, atoms, widths**2 / 12)


def resolution(x: Array, pool: Array) -> Resolution:
    """That of the columns of standardised samples, judged on a pool of some hundreds of them."""
    x, pool = lax.stop_gradient((x, pool))
    # A column can be so sparse that the pool holds little but its atom.
    low, high = jnp.min(x, axis=0), jnp.max(x, axis=0)
    pool = pool.at[0].set(jnp.where(high > -low, high, low))
    return jax.vmap(_of_column, 1, -1)(pool)
