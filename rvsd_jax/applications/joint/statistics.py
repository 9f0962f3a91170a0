"""Matrices of white signals that are block diagonal where the sources are independent.

Each is a mean of z zᴴ in some sense, for signals z in the rows of an array.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Inexact

from rvsd_jax.linalg.arrays import abs2, einsum, epsilon, matmul, row_products
from rvsd_jax.linalg.shapes import Matrix, Operators

type Signals = Inexact[Array, "t n"]
_STRETCH = 1024
"""Fourth moments are summed over this many samples at a time."""


def _padded(z: Array, length: int) -> Array:
    return jnp.pad(z, [(0, length - len(z))] + [(0, 0)] * (z.ndim - 1))


def _definite(covariances: Operators) -> Operators:
    """A source may be silent in a segment or a band; this floor keeps its likelihood finite."""
    identity = jnp.eye(covariances.shape[-1], dtype=covariances.dtype)
    return covariances + epsilon(covariances) ** 0.5 * identity


def segment_covariances(z: Signals, count: int) -> Operators:
    """The covariances of consecutive segments, whose lengths differ by at most one."""
    ends = np.arange(count + 1) * len(z) // count
    rows = ends[:-1, None] + np.arange(np.diff(ends).max())
    segments = _padded(z, len(z) + 1)[np.where(rows < ends[1:, None], rows, len(z))]
    return _definite(einsum("kta,ktb->kab", segments, segments.conj()) * (count / len(z)))


def band_covariances(z: Signals, lags: int) -> Operators:
    """Spectral matrices: Fourier sums of the covariances at lags up to ``lags`` (Bartlett).

    The errors of lagged covariances are strongly correlated, while those of separate bands are
    nearly independent. So Pham's criterion on these is Whittle's likelihood.
    """
    padded = _padded(z, len(z) + lags)

    def lagged(lag: Array) -> Matrix:
        return matmul(lax.dynamic_slice_in_dim(padded, lag, len(z)).T, z.conj()) / len(z)

    covariances, half = lax.map(lagged, jnp.arange(lags + 1)), lags // 2 + 1
    frequencies = (np.arange(2 * half if jnp.iscomplexobj(z) else half) + 0.5) * np.pi / half
    window = np.append(0.5, 1 - np.arange(1, lags + 1) / (lags + 1))
    waves = window * np.exp(-1j * np.outer(frequencies, np.arange(lags + 1)))
    sums = einsum("fk,kab->fab", waves.astype(np.result_type(z.dtype, 1j)), covariances)
    return _definite(sums + sums.mT.conj())


def cumulant_slices(z: Signals) -> Operators:
    """The n (n + 1) / 2 slices of the fourth cumulant, with samples weighted by exp(−‖z‖² / 2n).

    That weight is a product over the sources, so they stay independent under it. It takes the
    variance that rare large samples give to a cumulant, and leaves typical samples about equal.
    """
    n, (first, second) = z.shape[1], np.triu_indices(z.shape[1])
    weights = jnp.exp(-jnp.sum(abs2(z), axis=1) / (2 * n))
    weights /= jnp.sum(weights)
    z = z - matmul(weights.astype(z.dtype), z)
    covariance, pseudo = (matmul(z.T * weights, x) for x in (z.conj(), z))

    def add(total: Matrix, stretch: tuple[Array, ...]) -> tuple[Matrix, None]:
        weights, z = stretch
        products = row_products(z, z.conj())
        return total + matmul(products[:, first * n + second].T * weights, products), None

    count = -(-len(z) // _STRETCH)
    length = -(-len(z) // count)
    stretches = [
        _padded(x, count * length).reshape(count, length, *x.shape[1:]) for x in (weights, z)
    ]
    moments = lax.scan(add, jnp.zeros((len(first), n * n), z.dtype), tuple(stretches))[0]
    gaussian = (
        covariance[first, second, None, None] * covariance
        + covariance.T[second, :, None] * covariance[first, None, :]
        + pseudo[first, :, None] * pseudo.conj()[second, None, :]
    )
    # With these factors, a rotation of the signals only rotates the slices among themselves.
    factors = np.where(first == second, 1, 2**0.5).astype(weights.dtype)
    return (moments.reshape(-1, n, n) - gaussian) * factors[:, None, None]
