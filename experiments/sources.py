"""Separate mixed multidimensional sources from their lagged covariances.

Independent sources make every lagged covariance block diagonal, so unmixing is a congruence.
"""

import numpy as np
import scipy.linalg
import scipy.signal

import rvsd_jax as rv


def source(rng: np.random.Generator, dim: int, length: int) -> np.ndarray:
    """Channels that are different filters of the same white noises, and so depend on each other."""
    noise, taps = rng.normal(size=(1, dim, length)), rng.normal(size=(dim, dim, 6))
    return scipy.signal.fftconvolve(noise, taps, axes=2).sum(axis=1)


def main() -> float:
    rng, dims = np.random.default_rng(0), (1, 2, 3)
    mixing = rng.normal(size=(6, 6))
    mixed = mixing @ np.vstack([source(rng, dim, 200_000) for dim in dims])
    lagged = [mixed[:, lag:] @ mixed[:, : mixed.shape[1] - lag].T for lag in range(6)]
    found = rv.block_diagonalize(lagged, "congruence")
    ends, recovered = np.cumsum(dims)[:-1], np.linalg.inv(found.basis).T
    error = float(
        rv.match_blocks(np.split(recovered, ends, 1), np.split(mixing, ends, 1)).distances.max()
    )
    print(f"sources of dimensions {found.sizes}; the worst mixing subspace is off by {error:.1e}")
    return error


if __name__ == "__main__":
    main()
