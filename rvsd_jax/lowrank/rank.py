"""Choosing a rank from singular values."""

from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rvsd_jax.backend.entry import entry_point
from rvsd_jax.linalg.arrays import epsilon, is_traced
from rvsd_jax.linalg.checks import check_choice, require_finite
from rvsd_jax.linalg.inputs import as_inexact

Rule = Literal["energy", "gap", "noise"]


def widest_gap(values: Any, floor: Any = 0.0) -> tuple[Any, Any]:
    """How many descending values precede the largest ratio of neighbours, and that ratio.

    Values count as at least ``floor``. A lone value has the ratio 1.
    """
    xp = jnp if is_traced(values, floor) else np
    values = xp.maximum(values, floor)
    drops = xp.append(values[:-1] / values[1:], xp.ones_like(values[:1]))
    return xp.argmax(drops) + 1, xp.max(drops)


def leading_gap(values: np.ndarray, floor: float, overwhelming: float) -> tuple[int, float]:
    """``widest_gap`` for data with a mean, whose first gap counts only if it is overwhelming."""
    rank, ratio = widest_gap(values, floor)
    if rank == 1 and ratio <= overwhelming and len(values) > 1:
        rank, ratio = widest_gap(values[1:], floor)
        rank += 1
    return int(rank), float(ratio)


@entry_point
def effective_rank(
    values: ArrayLike,
    rule: Rule = "gap",
    *,
    energy: float = 0.99,
    shape: tuple[int, int] | None = None,
    noise: float | None = None,
) -> Array:
    """The number of singular values that matter. Works under jit and vmap.

    Args:
        values: All the singular values of a matrix, or the matrix itself.
        rule: "energy" keeps that share of the squared norm. "gap" cuts at the largest ratio of
            neighbours. "noise" keeps what stands above white noise, by the optimal hard threshold
            of Gavish and Donoho (2014).
        energy: For the rule "energy".
        shape: Of the matrix, for the rule "noise" when only its values are given.
        noise: The standard deviation of each entry's noise; if None, from the median value.

    Returns:
        An integer scalar.

    >>> int(effective_rank(jnp.array([9.0, 7.0, 0.1, 0.09])))
    2
    """
    check_choice("rule", rule, Rule)
    s = as_inexact(values, "values")
    if s.ndim not in (1, 2) or s.size == 0 or not 0 < energy <= 1:
        raise ValueError("give a matrix or its singular values, and an energy above 0 and up to 1")
    # Plain calls stay in NumPy, which has nothing to compile for each new size.
    xp, eps = jnp if is_traced(s) else np, epsilon(s)
    if xp is np:
        require_finite("the values", s)
    if s.ndim == 2:
        s, shape = xp.linalg.svd(s, compute_uv=False), (s.shape[0], s.shape[1])
    s = xp.sort(xp.abs(s))[::-1]
    top = xp.maximum(s[0], np.finfo(s.dtype).tiny)
    s, rounding = s / top, max(shape or s.shape) * eps
    count = xp.sum(s > rounding)
    if rule == "energy":
        count = xp.minimum(count, xp.sum(xp.cumsum(s**2) < energy * xp.sum(s**2)) + 1)
    elif rule == "gap" and len(s) > 1:
        rank, ratio = widest_gap(s, rounding)
        count = xp.where(ratio > 1, rank, count)
    elif rule == "noise":
        if shape is None:
            raise ValueError('the rule "noise" needs the matrix or its shape')
        ratio = min(shape) / max(shape)
        if noise is None:
            level = (0.56 * ratio**3 - 0.95 * ratio**2 + 1.82 * ratio + 1.43) * xp.median(s)
        else:
            square = 2 * (ratio + 1) + 8 * ratio / (ratio + 1 + (ratio**2 + 14 * ratio + 1) ** 0.5)
            level = (square * max(shape)) ** 0.5 * noise / top
        count = xp.minimum(count, xp.sum(s > level))
    return jnp.asarray(count)
