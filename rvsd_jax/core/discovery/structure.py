"""What discovery returns, and helpers for partitions."""

from typing import Literal, NamedTuple

import numpy as np

Kind = Literal["orthogonal", "similarity", "congruence", "equivalence"]


class Structure(NamedTuple):
    """``rows @ B_i @ basis`` is block diagonal, with equal blocks within each class."""

    basis: np.ndarray
    rows: np.ndarray
    u_labels: np.ndarray
    v_labels: np.ndarray
    classes: np.ndarray
    """The class of each block."""
    floor: float = 0.0
    """The largest singular value of the adjoint operator that was taken as null."""
    gap: float = 1.0
    """The next one."""
    simple: bool = False
    """Whether the block projectors are known to span the whole adjoint algebra."""

    def ordered(self) -> "Structure":
        """With the blocks numbered from small to large, and each class in one run."""
        count = len(self.classes)
        sizes = [np.bincount(x, minlength=count) for x in (self.u_labels, self.v_labels)]
        order = np.lexsort((self.classes, sizes[1], sizes[0]))
        place = np.argsort(order).astype(np.int32)
        u, v = (np.argsort(place[x], kind="stable") for x in (self.u_labels, self.v_labels))
        return self._replace(
            basis=self.basis[:, u],
            rows=self.rows[v],
            u_labels=place[self.u_labels[u]],
            v_labels=place[self.v_labels[v]],
            classes=np.cumsum(np.diff(self.classes[order], prepend=-1) != 0, dtype=np.int32) - 1,
        )


def gaussian(rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Gaussian entries, complex if the dtype is."""
    x = rng.standard_normal(shape)
    return x + 1j * rng.standard_normal(shape) if dtype.kind == "c" else x


def polar(a: np.ndarray) -> np.ndarray:
    """The nearest unitary matrix."""
    u, _, vh = np.linalg.svd(a)
    return u @ vh


def block_sums(a: np.ndarray, row_labels: np.ndarray, column_labels: np.ndarray) -> np.ndarray:
    """The sum over each pair of groups, for sorted labels that skip no number."""
    starts = [np.flatnonzero(np.diff(x, prepend=-1)) for x in (row_labels, column_labels)]
    return np.add.reduceat(np.add.reduceat(a, starts[1], axis=1), starts[0], axis=0)


def cut(values: np.ndarray, tolerance: float) -> np.ndarray:
    """Labels for sorted values, which change at every gap above the tolerance."""
    return np.cumsum(np.diff(values, prepend=values[0]) > tolerance)
