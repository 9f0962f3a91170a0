"""Problems and scores that several experiments share."""

import numpy as np
import scipy.linalg
from scipy.optimize import linear_sum_assignment


def symmetric_blocks(
    rng: np.random.Generator, dims: tuple[int, ...], m: int, noise: float
) -> np.ndarray:
    """Symmetric Gaussian blocks in a random orthonormal basis, with symmetric noise."""
    q = np.linalg.qr(rng.normal(size=(sum(dims),) * 2))[0]
    blocks = [scipy.linalg.block_diag(*(rng.normal(size=(d, d)) for d in dims)) for _ in range(m)]
    clean, direction = (x + x.mT for x in (q @ blocks @ q.T, rng.normal(size=np.shape(blocks))))
    return clean + noise * direction * np.linalg.norm(clean) / np.linalg.norm(direction)


def with_spectrum(rows: int, columns: int) -> np.ndarray:
    """A tall matrix whose singular values are close to 1, 1/2, 1/3, ..."""
    rng = np.random.default_rng(0)
    right = np.linalg.qr(rng.normal(size=(columns, columns)))[0]
    return rng.normal(size=(rows, columns)) / np.arange(1, columns + 1) @ right / rows**0.5


def percent_misclassified(found: np.ndarray, true: np.ndarray) -> float:
    """Under the best pairing of the labels."""
    table = np.zeros((np.max(found) + 1, np.max(true) + 1))
    np.add.at(table, (np.asarray(found), true), 1)
    return 100 * (1 - table[linear_sum_assignment(-table)].sum() / len(true))
