"""The noise that a fit's residual implies, overall and where each term lies.

Real noise is rarely white. It is correlated along a mode, stronger in some slices, or has outliers,
and a spare term goes wherever it is strongest. So each term is compared with the noise along its
own columns and under its own entries. The fit has absorbed part of just that noise, and the
estimates are corrected for this as leverage corrects the residuals of a regression.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from rvsd_jax.applications.tensors.model import CPModel, Factors, column_norms, contractions
from rvsd_jax.linalg.arrays import abs2, cross, epsilon, safe_divide

_ROUNDS = 3
"""Of correcting each mode's gain by the others'. Where the noise is close to rank one the
corrections grow without a limit, and more rounds would refuse terms that stand clear of it."""


def deviation(model: CPModel, point: Factors, squared_error: Array) -> Array:
    """The deviation of one entry, scaled as if the known entries stood in for all."""
    size = float(model.data.size)
    known = size if model.mask is None else jnp.sum(model.mask, dtype=squared_error.dtype)
    freedom = jnp.maximum(known - model.parameters(point), 1)
    # An exact fit can leave less than the rounding of the factors themselves.
    squared_error = jnp.maximum(squared_error, (100 * epsilon(squared_error)) ** 2)
    return jnp.sqrt(squared_error / freedom * (size / known))


def strongest_noise(sides: tuple[int, ...]) -> float:
    """White noise of deviation 1 has no part of rank one much above this (Chevet's inequality)."""
    return sum(side**0.5 for side in sides) + 1


def concentration(values: Array, point: Factors) -> Array:
    """For each term, the mean of ``values`` weighted by its squares, over their plain mean."""
    squares = [abs2(x / column_norms(x)) for x in point]
    means = jnp.sum(squares[0] * contractions(values, squares)[0], axis=0, keepdims=True)
    return safe_divide(means, jnp.mean(values))


def product_of_others(rows: Array) -> Array:
    """For each index of the first axis, the product over all its other indices."""
    return jnp.stack([jnp.prod(jnp.delete(rows, n, 0), axis=0) for n in range(len(rows))])


def _unabsorbed(shares: Array) -> Array:
    """The share of the noise that fitting a term leaves, if its n-th column holds ``shares[n]``.

    The fit absorbs the term's tangent space, where all columns but at most one are the term's.
    """
    tangent = jnp.sum(product_of_others(shares), axis=0) - (len(shares) - 1) * jnp.prod(shares, 0)
    return jnp.maximum(1 - tangent, epsilon(shares))


def _gains(misfit: Array, units: Sequence[Array]) -> Array:
    """For each mode and term, the noise's variance along the column, over its mean variance.

    They come after the first round of correction, and after the last.
    """
    unfoldings = (jnp.moveaxis(misfit, n, 0).reshape(len(x), -1) for n, x in enumerate(units))
    along = [jnp.mean(abs2(cross(x, e)), axis=1) for x, e in zip(units, unfoldings, strict=True)]
    seen = safe_divide(jnp.stack(along), jnp.mean(abs2(misfit)))
    sides, gains = jnp.asarray(misfit.shape, seen.dtype)[:, None], [jnp.ones_like(seen)]
    for _ in range(_ROUNDS):
        left = [_unabsorbed((gains[-1] / sides).at[n].set(1)) for n in range(len(units))]
        gains.append(jnp.clip(seen / jnp.stack(left), 1, sides))
    return jnp.stack([gains[1], gains[-1]])


def local_scales(model: CPModel, point: Factors) -> Array:
    """For each mode and term, the deviation of the noise in the term's fibre, over the overall one.

    It is the larger of two estimates. For noise with a Kronecker covariance, the variance is the
    product of the other modes' gains. For independent entries of unequal size, it is the mean
    square of the term's leave-one-out residuals, which the largest residual caps.

    Returns the scales if the term is real, and if it is spare and so took the noise's own shape.
    """
    misfit, units = model.misfit(point), [x / column_norms(x) for x in point]
    squares = abs2(misfit)
    left = _unabsorbed(jnp.stack([jnp.sum(abs2(x) ** 2, axis=0) for x in units]))
    largest = safe_divide(jnp.max(squares), jnp.mean(squares))
    under = jnp.minimum(concentration(squares, point) / left[None] ** 2, largest)
    across = jax.vmap(product_of_others)(_gains(misfit, units))
    return jnp.sqrt(jnp.maximum(across, under[None]))
