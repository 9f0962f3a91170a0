"""Alternating least squares, for fits with missing entries or nonnegative factors.

With the other factors fixed, each row of a factor has its own small least-squares problem, over
the known entries of its slice. A sweep solves all of these for each factor in turn, and reads the
tensor three times. A Gauss–Newton step with gaps reads it in each of many conjugate gradients.
"""

import math
from functools import reduce
from operator import mul
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Inexact

from rvsd_jax.applications.tensors.model import (
    CPModel,
    Factors,
    column_norms,
    halves,
)
from rvsd_jax.linalg.arrays import (
    add_scaled,
    inner,
    matmul,
    rounding_level,
    row_products,
    safe_divide,
    select,
)
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.linalg.shapes import Flag, Integer, Matrix, Scalar

_RIDGE = 0.1

# The many small systems lie along the last axis, where one instruction serves several.
Grams = Inexact[Array, "rank rank #rows"]
Rows = Inexact[Array, "rank rows"]


def _times(grams: Grams, x: Rows) -> Rows:
    return jnp.sum(grams * x[None], axis=1)


def _solve(grams: Grams, b: Rows) -> Rows:
    """Gauss–Jordan elimination of semidefinite systems. An unknown that nothing fixes gets 0."""
    rank = len(b)
    grams = grams * (1 + rounding_level(b) * np.eye(rank, dtype=b.real.dtype))[:, :, None]

    def eliminate(k: Array, state: tuple[Grams, Rows]) -> tuple[Grams, Rows]:
        grams, b = state
        unit = (jnp.arange(rank) == k).astype(b.dtype)[:, None]
        ratios = safe_divide(grams[:, k] - unit, grams[k, k][None])
        return grams - ratios[:, None] * grams[k][None], b - ratios * b[k][None]

    return lax.fori_loop(0, rank, eliminate, (grams, b))[1]


def _nonnegative_step(grams: Grams, b: Rows, x: Rows) -> Rows:
    """Coordinate descent finds the entries that are positive, and a Newton step fits them."""

    def descend(k: Array, x: Rows) -> Rows:
        change = safe_divide(b[k] - jnp.sum(grams[k] * x, axis=0), grams[k, k])
        return x.at[k].set(jnp.maximum(x[k] + change, 0))

    x = lax.fori_loop(0, len(x), descend, x)
    free, downhill = x > 0, b - _times(grams, x)
    step = _solve(grams * (free[:, None] & free[None]), downhill * free)
    # The whole step, cut off at 0, can go uphill. Its part up to the first bound cannot.
    whole = jnp.maximum(x + step, 0) - x
    gains = jnp.sum(whole * (2 * downhill - _times(grams, whole)), axis=0, keepdims=True) > 0
    share = jnp.min(jnp.where(x + step < 0, -safe_divide(x, step), 1), axis=0, keepdims=True)
    return jnp.maximum(x + jnp.where(gains, whole, share * step), 0)


def _outer(factors: list[Rows]) -> Rows:
    """The Khatri–Rao product."""
    return reduce(row_products, factors)


def _contract(part: Rows, factors: list[Rows], keep: int) -> Rows:
    """Each row of ``part``, as a tensor, against that row of every factor but one."""
    part = part.reshape(len(part), -1, math.prod(x.shape[1] for x in factors[keep + 1 :]))
    if factors[keep + 1 :]:
        part = jnp.sum(part * _outer(factors[keep + 1 :])[:, None], axis=2)
    part = part.reshape(len(part), -1, factors[keep].shape[1])
    return jnp.sum(part * _outer(factors[:keep])[:, :, None], axis=1) if keep else part[:, 0]


class _Unfolded(NamedTuple):
    """A tensor as a matrix, whose rows are indexed by the modes before ``cut``."""

    data: Matrix
    known: Matrix | None
    cut: int


def _balanced(point: list[Rows]) -> list[Rows]:
    """The same terms, each with vectors of equal norm. A zero vector leaves its partners alone."""
    norms = [column_norms(x.T).T for x in point]
    mean = reduce(mul, norms) ** (1 / len(point))
    return [x * jnp.where(mean > 0, mean / norm, 1) for x, norm in zip(point, norms, strict=True)]


def _sweep(tensor: _Unfolded, point: list[Rows], ridge: Scalar, nonnegative: bool) -> list[Rows]:
    """Fit each factor in turn. The modes on one side of the cut share a pass over the tensor."""
    (data, known, cut), point, rank = tensor, list(point), len(point[0])
    first, second = np.triu_indices(rank)
    place = np.zeros((rank, rank), int)
    place[first, second] = place[second, first] = np.arange(len(first))
    below = np.tri(rank, k=-1, dtype=bool)[:, :, None]

    def conjugates(factors: list[Rows]) -> list[Rows]:
        return [x.conj() for x in factors]

    def products(factors: list[Rows]) -> list[Rows]:
        return [x[first].conj() * x[second] for x in factors]

    def against(flat: Matrix, others: list[Rows], left: bool) -> Rows:
        return matmul(_outer(others), flat.T if left else flat)

    for left, side in ((True, slice(cut)), (False, slice(cut, None))):
        others = point[cut:] if left else point[:cut]
        data_part = against(data, conjugates(others), left)
        mask_part = None if known is None else against(known, products(others), left)
        for within, mode in enumerate(range(len(point))[side]):
            b, x = _contract(data_part, conjugates(point[side]), within), point[mode]
            if mask_part is None:
                rest = point[:mode] + point[mode + 1 :]
                grams = reduce(mul, (matmul(a.conj(), a.T) for a in rest))[:, :, None]
            else:
                grams = _contract(mask_part, products(point[side]), within)[place]
                grams = jnp.where(below, grams.conj(), grams)
            grams = grams + ridge * np.eye(rank, dtype=ridge.dtype)[:, :, None]
            if nonnegative:
                point[mode] = _nonnegative_step(grams, b, x)
            else:
                point[mode] = x + _solve(grams, b - _times(grams, x))
    return _balanced(point)


def require_room(model: CPModel, rank: int) -> None:
    """Sweeps hold each column over the modes on one side, and with gaps each product of two."""
    shape = tuple(sorted(model.data.shape, reverse=True))
    rows = math.prod(shape[: halves(shape)]) + math.prod(shape[halves(shape) :])
    columns = rank if model.mask is None else rank**2
    require_memory(3 * columns * rows, model.data.dtype, f"a fit of rank {rank}")


class Swept(NamedTuple):
    point: Factors
    loss: Scalar
    settled: Flag


class _State(NamedTuple):
    best: list[Rows]
    loss: Scalar
    trial: list[Rows]
    gain: Scalar
    """The share of the loss that recent sweeps took off. One that fails only lowers it."""
    sweeps: Integer
    """Negative while the ridge is on."""


def _ridge(model: CPModel, rank: int) -> Scalar:
    """A share of the diagonal of a row's normal equations, for terms of equal weight."""
    dtype = model.data.real.dtype
    share = jnp.ones((), dtype) if model.mask is None else jnp.mean(model.mask, dtype=dtype)
    # The known entries have norm 1, so a term's squared weight is about 1 / (share · rank).
    return _RIDGE * share * (share * rank) ** (1 / model.data.ndim - 1)


def alternate(
    model: CPModel, start: Factors, tol: Scalar | float, max_sweeps: int, ridged: Integer | int = 0
) -> Swept:
    """Sweep until the loss falls by less than the share ``tol`` in each. It has no derivative.

    Each sweep starts one step beyond the last, unless that has just failed.

    So many ``ridged`` sweeps come first, which also penalise the factors' norms. With few known
    entries, least squares has many minima in which a term grows inside the gaps. That penalty, the
    analogue of the nuclear norm in matrix completion, removes most of them.
    """
    # With the longest mode first, the cut leaves the least to do on each side.
    order = np.argsort([-side for side in model.data.shape], kind="stable")
    shape = tuple(model.data.shape[mode] for mode in order)
    cut = halves(shape)

    def unfolded(tensor: Array) -> Matrix:
        return tensor.transpose(order).reshape(math.prod(shape[:cut]), -1).astype(model.data.dtype)

    data, known = unfolded(model.data), None if model.mask is None else unfolded(model.mask)

    first, zero = _balanced([start[n].T for n in order]), jnp.zeros((), data.real.dtype)

    def step(state: _State) -> _State:
        ridge = jnp.where(state.sweeps < 0, _ridge(model, len(first[0])), 0)
        found = _sweep(_Unfolded(data, known, cut), state.trial, ridge, model.nonnegative)
        misfit = matmul(_outer(found[:cut]).T, _outer(found[cut:])) - data
        misfit = misfit if known is None else misfit * known
        loss, early = inner(misfit, misfit) / 2, state.sweeps <= 0
        better = early | (loss < state.loss)
        beyond = [2 * x - y for x, y in zip(found, state.best, strict=True)]
        beyond = [jnp.maximum(x, 0) for x in beyond] if model.nonnegative else beyond
        # The ridge can shrink a weak term to nothing, from which no sweep would bring it back.
        revived = add_scaled(found, jnp.where(state.sweeps == -1, 0.01, zero), first)
        trial = select(early, revived, select(better, beyond, state.best))
        gain = jnp.where(better & ~early, 1 - loss / state.loss, 0)
        best, loss = select(better, (found, loss), (state.best, state.loss))
        return _State(best, loss, trial, jnp.maximum(gain, state.gain / 4), state.sweeps + 1)

    end = lax.while_loop(
        lambda state: ((state.gain > tol) | (state.sweeps < 2)) & (state.sweeps < max_sweeps),
        step,
        _State(first, zero, first, zero, -jnp.asarray(ridged, jnp.int32)),
    )
    point = [end.best[n].T for n in np.argsort(order)]
    return Swept(point, end.loss, end.sweeps < max_sweeps)
