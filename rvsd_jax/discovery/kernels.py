"""Common kernels, which become zero blocks."""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from rvsd_jax.discovery.split import KEEPS_ADJOINTS, Kind, Split, triangular_factor
from rvsd_jax.linalg.arrays import dagger


class Directions(NamedTuple):
    """Orthonormal columns, and the size of the operators' entries along each, descending."""

    sizes: np.ndarray
    columns: np.ndarray

    @staticmethod
    def of(operators: np.ndarray) -> Directions:
        tall = operators.reshape(-1, operators.shape[2])
        _, values, vectors = np.linalg.svd(triangular_factor(tall))
        values = np.pad(values, (0, len(vectors) - len(values)))
        return Directions(values / len(tall) ** 0.5, dagger(vectors))


def directions(operators: np.ndarray, kind: Kind) -> tuple[Directions, Directions]:
    """Those of U and of V."""
    if kind in KEEPS_ADJOINTS:
        both = Directions.of(np.concatenate([operators, dagger(operators)]))
        return both, both
    return Directions.of(operators), Directions.of(dagger(operators))


def set_aside(u: Directions, v: Directions, kind: Kind, floor: float) -> Split:
    """Block 0 is the rest of the space, and block 1 the directions no stronger than the floor."""
    u_dead, v_dead = u.sizes <= floor, v.sizes <= floor
    if kind != "similarity":
        return Split(u.columns, dagger(v.columns), u_dead.astype(int), v_dead.astype(int))
    # A null vector that lies in the range, as in a Jordan block, is no block of its own.
    right, left = u.columns[:, u_dead], v.columns[:, v_dead]
    on_left, cosines, on_right = np.linalg.svd(dagger(left) @ right)
    count = int(np.sum(cosines > floor**0.5))
    rest = scipy.linalg.null_space(dagger(left @ on_left[:, :count])) if count else u.columns
    basis = np.hstack([rest, right @ dagger(on_right[:count])])
    labels = (np.arange(len(basis)) >= len(basis) - count).astype(int)
    return Split(basis, np.linalg.inv(basis), labels, labels)
