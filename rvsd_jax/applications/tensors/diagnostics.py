"""What an analyst reads off a CP fit: whether the model suits, which slices stand out, how sure."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from rvsd_jax.applications.tensors import slices
from rvsd_jax.applications.tensors.model import CPModel, Factors, column_norms, contractions
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import (
    abs2,
    dagger,
    inner,
    poisoned,
    probe,
    rounding_level,
    safe_divide,
)
from rvsd_jax.linalg.krylov import conjugate_gradients
from rvsd_jax.linalg.shapes import Matrix, PerBlock, Scalar

_DRAWS = 8


class Fitted(NamedTuple):
    """A tensor and its terms, at unit scale."""

    model: CPModel
    point: Factors
    norm: Scalar

    @staticmethod
    def of(tensor: Array, mask: Array | None, weights: Array, factors: Factors) -> Fitted:
        data, norm = slices.to_unit(tensor, mask)
        point = [factors[0] * (weights / norm)[None], *factors[1:]]
        return Fitted(CPModel(data, mask), point, norm)


def _range(factor: Matrix) -> tuple[Matrix, Array]:
    """The left singular vectors and the singular values, with zeros for those that are rounding."""
    vectors, values, _ = lapack.svd(factor)
    kept = values > rounding_level(values) * values[0]
    return poisoned(vectors * kept[None], jnp.all(jnp.isfinite(factor))), values * kept


def core_consistency(fitted: Fitted) -> Scalar:
    """100 (1 − ‖G − I‖² / rank), for the least-squares Tucker core G (Bro and Kiers, 2003).

    Each weight is shared out evenly over the modes. G − I is then the core that fits the misfit.
    """
    model, point, _ = fitted
    weights = column_norms(point[0])
    even = [safe_divide(x, column_norms(x)) * weights ** (1 / len(point)) for x in point]
    bases, values = zip(*map(_range, even), strict=True)

    def onto_core(tensor: Array) -> Array:
        return slices.multiply_modes(tensor, list(map(dagger, bases)))

    core, mask = onto_core(model.misfit(point)), model.mask
    if mask is not None:
        core, _ = conjugate_gradients(
            lambda x: onto_core(jnp.where(mask, slices.multiply_modes(x, bases), 0)),
            core,
            rtol=1e-4,
            max_steps=100,
        )
    core = slices.multiply_modes(core, [jnp.diag(safe_divide(jnp.ones_like(x), x)) for x in values])
    return 100 * (1 - inner(core, core) / jnp.sum(weights > 0))


def leverages(fitted: Fitted) -> list[Float[Array, " _side"]]:
    """The diagonal of the projector onto each factor's columns."""
    units = (safe_divide(x, column_norms(x)) for x in fitted.point)
    return [jnp.sum(abs2(_range(x)[0]), axis=1) for x in units]


def slice_residuals(fitted: Fitted) -> list[Float[Array, " _side"]]:
    """The root mean square of the misfit over each slice's known entries."""
    model = fitted.model
    squares = abs2(model.misfit(fitted.point))
    known = jnp.ones_like(squares) if model.mask is None else model.mask.astype(squares.dtype)
    others = [[n for n in range(squares.ndim) if n != mode] for mode in range(squares.ndim)]
    return [fitted.norm * jnp.sqrt(safe_divide(squares.sum(x), known.sum(x))) for x in others]


def uncertainty(fitted: Fitted) -> PerBlock:
    """The standard error of each term's direction, by a linearised wild bootstrap.

    The misfit under random signs stands for another draw of the noise, and one Gauss–Newton step
    shows where that would move the terms. A sign for each entry allows for noise of uneven size.
    A sign for each slice of one mode also allows for any correlation within a slice. Each vector
    takes the largest of these variances.
    """
    model, point, _ = fitted
    misfit, order = model.misfit(point), len(point)
    zero = jnp.zeros((), misfit.real.dtype)
    known = misfit.size if model.mask is None else jnp.sum(model.mask, dtype=zero.dtype)
    entries = probe(misfit.shape, zero.dtype, 30)
    rows = [jnp.sign(probe((_DRAWS, len(x)), zero.dtype, 31 + n)) for n, x in enumerate(point)]

    def squared_angles(number: Array) -> Float[Array, "order rank"]:
        scheme, draw = jnp.divmod(number, _DRAWS)
        signs = jnp.sign(jnp.roll(entries.ravel(), 7919 * draw)).reshape(misfit.shape)
        for mode, x in enumerate(rows):
            along = jnp.expand_dims(x[draw], tuple(np.delete(np.arange(order), mode)))
            signs = jnp.where(scheme == mode, along, signs)
        gradient = model.gradient(point, contractions(misfit * signs, point))
        step = model.solve(point, gradient, zero, zero + 1e-3)
        # The first factor carries the weights, so its step also has a part along it.
        weights = column_norms(point[0])
        unit, first = point[0] / weights, step[0] / weights
        first = first - unit * jnp.sum(unit.conj() * first, axis=0, keepdims=True)
        return jnp.stack([jnp.sum(abs2(d), axis=0) for d in (first, *step[1:])])

    squares = lax.map(squared_angles, jnp.arange((order + 1) * _DRAWS))
    variances = squares.reshape(order + 1, _DRAWS, order, -1).mean(axis=1).max(axis=0)
    absorbed = known / jnp.maximum(known - model.parameters(point), 0)
    return jnp.sqrt(jnp.sum(variances, axis=0) * absorbed).astype(zero.dtype)
