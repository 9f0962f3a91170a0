"""Choosing the number of terms, in a plain call.

Measured data have no exact rank: every further term fits some of the model's error. So the rank is
where the gain from one more term drops abruptly, or drops to what noise alone would give. Data
that show neither have no rank to choose.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvsd_jax.applications.tensors import diagnostics, slices
from rvsd_jax.applications.tensors.alternating import alternate, require_room
from rvsd_jax.applications.tensors.model import CPModel, Factors
from rvsd_jax.applications.tensors.noise import strongest_noise
from rvsd_jax.linalg.arrays import epsilon, is_traced, rounding_level
from rvsd_jax.lowrank.rank import leading_gap
from rvsd_jax.lowrank.svd import svd

_HIGHEST = 40
_ELBOW = 10
"""A term that gains this many times more than the next marks a rank."""
_ELBOW_AT_NOISE = 3
"""The same, if the next is noise."""
_VAST = 100
"""A ratio of singular values that marks a rank whatever follows it."""
_CONSISTENT = 50
"""The least core consistency of a model whose terms do not interact."""
_PATIENCE = 3
"""The search ends after this many ranks in a row that are not consistent."""
_FIRST_WIDTH = 8
"""Ranks up to this share one compiled fit, with zeros for the columns that they do not use."""


class Choice(NamedTuple):
    rank: int
    doubt: str | None = None
    """Why the rank is only a guess."""


class _Rung(NamedTuple):
    """The best fit of one rank."""

    rank: int
    residual: float
    gain: float
    """What its last term takes off the squared residual."""
    above_noise: bool
    consistent: bool


def _rank_of_unfolding(data: Array) -> int | None:
    """The widest gap in the row unfolding's spectrum, if it is vast or only noise lies below it."""
    groups, most = slices.grouping(data.shape)
    folded = slices.fold(data, groups)
    unfolding = folded.reshape(len(folded), -1)
    count = min(most + 1, _HIGHEST + 1, *unfolding.shape)
    u, values, vt = map(np.asarray, svd(unfolding, count, tol=1e-2, check=False))
    rank, ratio = leading_gap(values, count * epsilon(data) * values[0], _VAST)
    rest = np.asarray(unfolding) - u[:, :rank] * values[:rank] @ vt[:rank]
    sides = len(rest) - rank, rest.shape[1] - rank
    if ratio >= _VAST:
        return min(rank, most)
    # A few singular values say too little about the noise.
    if ratio**2 < _ELBOW_AT_NOISE or min(sides) <= rank:
        return None
    by_noise = np.linalg.norm(rest) / np.prod(sides) ** 0.5 * strongest_noise(sides)
    return min(rank, most) if values[rank] <= by_noise else None


@jax.jit
def _fit(model: CPModel, start: Factors) -> tuple[Factors, Array, Array]:
    swept = alternate(model, start, 1e-5, 200)
    point = model.normalize(swept.point)
    fitted = diagnostics.Fitted(model, point, jnp.ones_like(swept.loss))
    return point, 2 * swept.loss, diagnostics.core_consistency(fitted)


def _ladder(model: CPModel, most: int) -> Iterator[_Rung]:
    """Each rank in turn, from the fit below it with one more term, and from a fresh start."""
    shape, dtype, rng = model.data.shape, model.data.dtype, np.random.default_rng(0)
    known = model.data.size if model.mask is None else int(np.sum(model.mask))
    below, before, width = [np.zeros((side, 0)) for side in shape], 1.0, _FIRST_WIDTH
    for rank in range(1, most + 1):
        width = 2 * width if rank > width else width
        require_room(model, width)
        fresh = [rng.normal(size=(side, rank)) / side**0.5 for side in shape]
        fresh = [x**4 for x in fresh] if model.nonnegative else fresh
        grown = [np.hstack([x, y[:, -1:]]) for x, y in zip(below, fresh, strict=True)]
        grown[0][:, -1] = 0
        starts = (
            [np.pad(x, ((0, 0), (0, width - rank))).astype(dtype) for x in start]
            for start in (grown, fresh)
        )
        point, error, consistency = min(
            (jax.device_get(_fit(model, start)) for start in starts), key=lambda fit: fit[1]
        )
        below, freedom = [x[:, :rank] for x in point], known - rank * (sum(shape) - len(shape) + 1)
        if freedom <= 0:
            return
        by_noise = max(error / freedom * strongest_noise(shape) ** 2, rounding_level(model.data))
        gain, before = before - float(error), float(error)
        yield _Rung(rank, before**0.5, gain, gain > by_noise, consistency >= _CONSISTENT)


def _climb(model: CPModel, most: int) -> Choice:
    """The last elbow of the ladder, looking on as far as twice its rank."""
    rungs: list[_Rung] = []
    elbow = 0
    for rung in _ladder(model, min(most, _HIGHEST) + 1):
        drop = rungs[-1].gain / max(rung.gain, epsilon(model.data)) if rungs else np.inf
        if not rung.above_noise:
            return Choice(elbow if elbow and drop < _ELBOW_AT_NOISE else max(len(rungs), 1))
        # The first term of data with a mean always gains far more than the second.
        if len(rungs) > 1 and drop >= _ELBOW:
            elbow = len(rungs)
        rungs.append(rung)
        interacting = not any(x.consistent for x in rungs[-_PATIENCE:])
        if interacting or (elbow and rung.rank >= max(2 * elbow, _FIRST_WIDTH)):
            break
    if elbow:
        return Choice(elbow)
    errors = ", ".join(f"{x.residual:.3g}" for x in rungs)
    return Choice(
        min(max((x.rank for x in rungs if x.consistent), default=1), most),
        f"no rank stands out: from rank 1 on, the relative errors are {errors or 'unknown'}; give "
        "the rank, or mask the entries that follow no such model",
    )


def choose_rank(tensor: Array, mask: Array | None, nonnegative: bool) -> Choice:
    """A complete tensor may show its rank in an unfolding. Otherwise compare fits."""
    if is_traced(tensor, mask):
        raise ValueError("give rank under jit, vmap or grad; a plain call chooses it")
    (data, norm), most = slices.to_unit(tensor, mask), slices.grouping(tensor.shape)[1]
    if most == 1 or not 0 < norm < np.inf:
        return Choice(1)
    if mask is None and (rank := _rank_of_unfolding(data)):
        return Choice(rank)
    return _climb(CPModel(data, mask, nonnegative=nonnegative), most)
