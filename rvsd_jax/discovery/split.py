"""Bases whose columns are grouped into blocks, and the kinds of change of basis."""

from typing import Literal, NamedTuple

import numpy as np
import scipy.linalg

from rvsd_jax.linalg.arrays import dagger

Kind = Literal["orthogonal", "similarity", "congruence", "equivalence"]

KEEPS_IDENTITY = ("orthogonal", "similarity")
"""The kinds under which the identity is block diagonal in every basis."""
KEEPS_ADJOINTS = ("orthogonal", "congruence")
"""The kinds under which Bᴴ is block diagonal whenever B is."""


class Split(NamedTuple):
    """``rows @ B_i @ basis`` is nearly block diagonal. Labels ascend, and skip no number."""

    basis: np.ndarray
    rows: np.ndarray
    u_labels: np.ndarray
    v_labels: np.ndarray

    @staticmethod
    def whole(operators: np.ndarray) -> Split:
        """One block."""
        u, v = (np.eye(n, dtype=operators.dtype) for n in operators.shape[:0:-1])
        return Split(u, v, np.zeros(len(u), int), np.zeros(len(v), int))

    @property
    def count(self) -> int:  # type: ignore[override]
        return int(max(self.u_labels.max(initial=-1), self.v_labels.max(initial=-1))) + 1

    @property
    def sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """Each block's dimension in U and in V."""
        return (
            np.bincount(self.u_labels, minlength=self.count),
            np.bincount(self.v_labels, minlength=self.count),
        )

    @property
    def inside(self) -> np.ndarray:
        """Which entries of a transformed operator lie on the blocks."""
        return self.v_labels[:, None] == self.u_labels

    def relabelled(self, numbers: np.ndarray) -> Split:
        """With block j renamed to ``numbers[j]``. Blocks that share a number are merged."""
        u_labels, v_labels = numbers[self.u_labels], numbers[self.v_labels]
        u, v = np.argsort(u_labels, kind="stable"), np.argsort(v_labels, kind="stable")
        return Split(self.basis[:, u], self.rows[v], u_labels[u], v_labels[v])

    def refined(self, inner: dict[int, Split]) -> Split:
        """With some blocks split further, each in its own coordinates."""
        basis, rows = self.basis.copy(), self.rows.copy()
        u_labels, v_labels, first = self.u_labels.copy(), self.v_labels.copy(), 0
        for j, (u, v) in enumerate(zip(spans(self.u_labels), spans(self.v_labels), strict=True)):
            u_labels[u], v_labels[v] = first, first
            if j in inner:
                basis[:, u], rows[v] = basis[:, u] @ inner[j].basis, inner[j].rows @ rows[v]
                u_labels[u] += inner[j].u_labels
                v_labels[v] += inner[j].v_labels
            first += inner[j].count if j in inner else 1
        return Split(basis, rows, u_labels, v_labels)

    def normalized(self, kind: Kind) -> Split:
        """With orthonormal columns in each block, and the rows that the kind ties to them.

        White noise then stays white in each block of ``rows @ B_i @ basis``, but for the length
        of the rows of a similarity.
        """
        if kind == "orthogonal":
            basis = orthonormal(self.basis)
            return self._replace(basis=basis, rows=dagger(basis))
        basis = orthonormal_blocks(self.basis, self.u_labels)
        if kind == "equivalence":
            rows = dagger(orthonormal_blocks(dagger(self.rows), self.v_labels))
        else:
            rows = np.linalg.inv(basis) if kind == "similarity" else dagger(basis)
        return self._replace(basis=basis, rows=rows)


def spans(labels: np.ndarray) -> list[slice]:
    """Where each number stands in ascending labels."""
    ends = np.cumsum(np.bincount(labels)).tolist()
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def orthonormal(columns: np.ndarray) -> np.ndarray:
    """Orthonormal columns with the same nested spans."""
    if columns.shape[1] == 1:
        return columns / np.linalg.norm(columns)
    return scipy.linalg.qr(columns, mode="economic", check_finite=False)[0]


def triangular_factor(columns: np.ndarray) -> np.ndarray:
    """The R of a QR factorisation."""
    return np.asarray(np.linalg.qr(columns, mode="r"))


def orthonormal_blocks(basis: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Orthonormal columns within each block."""
    return np.hstack([orthonormal(basis[:, x]) for x in spans(labels) if x.stop > x.start])


def block_sums(a: np.ndarray, row_labels: np.ndarray, column_labels: np.ndarray) -> np.ndarray:
    """The sum over each pair of groups, for ascending labels that skip no number."""
    starts = [np.flatnonzero(np.diff(x, prepend=-1)) for x in (row_labels, column_labels)]
    return np.add.reduceat(np.add.reduceat(a, starts[1], axis=1), starts[0], axis=0)


def gaussian(rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Gaussian entries of variance 1, complex if the dtype is."""
    x = rng.standard_normal(shape)
    return (x + 1j * rng.standard_normal(shape)) / 2**0.5 if dtype.kind == "c" else x


def mirror_image(a: np.ndarray) -> np.ndarray:
    """The adjoint of a padded copy: in the cache, rows a power of two apart evict each other."""
    padded = np.empty((*a.shape[:-1], (a.shape[-1] + 16) | 16), a.dtype)[..., : a.shape[-1]]
    padded[...] = a
    return dagger(padded)


def polar(a: np.ndarray) -> np.ndarray:
    """The nearest unitary matrix."""
    u, _, vh = np.linalg.svd(a)
    return u @ vh


def rms(a: np.ndarray) -> float:
    """The root mean square of the entries."""
    return float(np.linalg.norm(a.ravel("K")) / max(a.size, 1) ** 0.5)
