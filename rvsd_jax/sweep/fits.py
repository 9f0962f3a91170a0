"""Exponents of power laws, with 95% bootstrap intervals.

Trial k draws the same random numbers at every point of a grid, so the points are not independent.
The bootstrap therefore resamples whole trials: the same ones at every point.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_RESAMPLES = 500


class Estimate(NamedTuple):
    """An exponent and its interval; NaN where the data give none."""

    value: float
    low: float
    high: float


def _bootstrap(statistic: Callable[[np.ndarray], float], values: np.ndarray) -> Estimate:
    rng, trials = np.random.default_rng(0), values.shape[1]
    with np.errstate(all="ignore"):
        if not np.isfinite(value := statistic(values)):
            return Estimate(np.nan, np.nan, np.nan)
        draws = [statistic(values[:, rng.integers(trials, size=trials)]) for _ in range(_RESAMPLES)]
    low, high = np.nanquantile(draws, [0.025, 0.975], method="nearest")
    return Estimate(float(value), float(low), float(high))


def medians(values: np.ndarray) -> np.ndarray:
    """The median of each row's numbers, as in the summary."""
    middle = np.maximum(np.sum(~np.isnan(values), axis=1, keepdims=True) - 1, 0) // 2
    return np.take_along_axis(np.sort(values, axis=1), middle, axis=1)[:, 0]


def has_logarithm(values: np.ndarray) -> np.ndarray:
    """Which of the values can lie on a log scale."""
    return (values > 0) & (values < np.inf)


def power_exponent(x: np.ndarray, values: np.ndarray) -> Estimate:
    """The p in median ∝ x^p, by least squares on log scales. ``values`` has a row for each x."""
    if len(x) < 2:
        return Estimate(np.nan, np.nan, np.nan)
    centred = np.log(x) - np.log(x).mean()
    return _bootstrap(lambda y: centred @ np.log(medians(y)) / (centred @ centred), values)


def tail_exponent(values: np.ndarray, share: float, upper: bool) -> Estimate:
    """The α in P(value < t) ∝ t^α, or in P(value > t) ∝ t^−α, from this share of each row.

    It is Hill's estimator (1975): beyond a threshold, the logarithms of a power law's values are
    exponential with mean 1/α. That maximises the likelihood, where a line through a few quantiles
    gives most weight to the least certain. Each row has its own threshold, and all share α.
    """

    def hill(rows: np.ndarray) -> float:
        logs = np.sort(-np.log(rows) if upper else np.log(rows), axis=1)
        counts = (share * np.sum(~np.isnan(logs), axis=1)).astype(int)
        if not len(counts) or counts.min() < 2:
            return np.nan
        excess = np.mean([np.mean(x[k] - x[:k]) for x, k in zip(logs, counts, strict=True)])
        return 1 / excess if np.isfinite(excess) else np.nan

    return _bootstrap(hill, values)
