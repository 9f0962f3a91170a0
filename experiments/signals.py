"""Multidimensional sources, the textbook ways to unmix them, and measures of the error.

Signals are rows of samples, and an unmixing matrix has one row for each source.
"""

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.signal


def heavy_tailed(rng: np.random.Generator, sizes: tuple[int, ...], samples: int) -> np.ndarray:
    """Spherical sources with unlike tails, whose strengths differ by up to 100 times."""
    radii = (
        lambda: rng.exponential(size=(samples, 1)) ** 0.5,
        lambda: rng.chisquare(9, size=(samples, 1)) ** -0.5,
        lambda: rng.lognormal(sigma=0.45, size=(samples, 1)),
    )
    parts = [rng.normal(size=(samples, d)) * radii[rng.integers(3)]() for d in sizes]
    return np.hstack([x * 10 ** rng.uniform(-1, 1) for x in parts])


def filtered(rng: np.random.Generator, sizes: tuple[int, ...], samples: int) -> np.ndarray:
    """Each source is six random taps on its own Student t noises, with a strength as above."""

    def source(d: int) -> np.ndarray:
        noise, taps = rng.standard_t(5, size=(1, d, samples)), rng.normal(size=(d, d, 6))
        return scipy.signal.fftconvolve(noise, taps, axes=2).sum(axis=1).T[:samples]

    return np.hstack([source(d) * 10 ** rng.uniform(-1, 1) for d in sizes])


def whitener(x: np.ndarray) -> np.ndarray:
    return np.linalg.inv(np.linalg.cholesky(np.cov(x.T, bias=True)))


def cumulant_slices(white: np.ndarray) -> np.ndarray:
    """JADE's matrices."""
    identity = np.eye(white.shape[1])
    slices = []
    for a, b in zip(*np.triu_indices(len(identity)), strict=True):
        moment = (white.T * white[:, a] * white[:, b]) @ white / len(white)
        pair = np.outer(identity[a], identity[b])
        slices.append((moment - identity * (a == b) - pair - pair.T) * (1 if a == b else 2**0.5))
    return np.array(slices)


def lagged_covariances(x: np.ndarray, lags: int = 10) -> np.ndarray:
    """At lags 0 to ``lags``, not symmetrised."""
    return np.array([x[k:].T @ x[: len(x) - k] / len(x) for k in range(lags + 1)])


def jade_or_sobi(x: np.ndarray, statistic: str) -> np.ndarray:
    """Whitening, and then pyRiemann's Jacobi rotations."""
    from pyriemann.geometry.ajd import rjd

    to_white = whitener(x)
    white = (x - x.mean(axis=0)) @ to_white.T
    matrices = cumulant_slices(white) if statistic == "cumulants" else lagged_covariances(white)[1:]
    return rjd(matrices + matrices.mT, eps=1e-5, n_iter_max=1000)[0].T @ to_white


def amari_index(gains: np.ndarray) -> float:
    """0 for a scaled permutation, and at most 1. Rows are scaled to norm 1 first."""
    size, n = np.abs(gains) / np.linalg.norm(gains, axis=1, keepdims=True), len(gains)
    spread = sum((size / size.max(axis=k, keepdims=True)).sum() - n for k in (0, 1))
    return float(spread / (2 * n * (n - 1)))


def interference(
    gains: np.ndarray, sources: np.ndarray, sizes: tuple[int, ...], regroup: bool = False
) -> float:
    """The root mean square share of other sources in each, for gains = unmixing · mixing.

    With ``regroup``, the rows are first given to the sources in the way that suits the truth best.
    """
    labels, ends = np.repeat(np.arange(len(sizes)), sizes), np.cumsum(sizes)[:-1]
    members = labels[:, None] == np.arange(len(sizes))
    covariance = np.cov(sources.T) * (labels[:, None] == labels)
    gains = gains @ np.linalg.cholesky(covariance)
    if regroup:
        shares = abs(gains) ** 2 @ members / np.sum(abs(gains) ** 2, axis=1, keepdims=True)
        gains = gains[np.argsort(scipy.optimize.linear_sum_assignment(-shares[:, labels])[1])]
    rows = np.vstack([scipy.linalg.orth(x.T).T for x in np.split(gains, ends)])
    leaks = members.T @ abs(rows) ** 2 @ ~members + len(labels) * np.not_equal.outer(sizes, sizes)
    return float(np.sqrt(leaks[scipy.optimize.linear_sum_assignment(leaks)].sum() / len(labels)))


def pham_criterion(covariances: np.ndarray, basis: np.ndarray) -> float:
    """For 1 × 1 blocks, as qndiag defines it."""
    seen = basis.conj().T @ covariances @ basis
    volumes = np.log(np.diagonal(seen, axis1=1, axis2=2).real).sum(axis=1)
    return float(np.mean(volumes - np.linalg.slogdet(seen)[1]) / 2)
