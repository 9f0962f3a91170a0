"""Before splitting: set common kernels aside, and make the hidden blocks near orthogonal."""

from typing import NamedTuple

import numpy as np

from rvsd_jax.core.discovery.structure import Kind
from rvsd_jax.linalg.arrays import dagger
from rvsd_jax.lowrank.rank import widest_gap

_PASSES = {"orthogonal": 0, "similarity": 12, "congruence": 4, "equivalence": 2}
_ROUNDING = 1e-13


class Balanced(NamedTuple):
    """The operators ``rows @ B_i @ basis``, and orthonormal bases of the kernels left out."""

    operators: np.ndarray
    basis: np.ndarray
    rows: np.ndarray
    u_kernel: np.ndarray
    v_kernel: np.ndarray
    dropped: float
    """The relative size of what the kernels held."""


def _directions(operators: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The singular values and right singular vectors of all the operators' rows."""
    n = operators.shape[2]
    _, values, vectors = np.linalg.svd(np.linalg.qr(operators.reshape(-1, n), mode="r"))
    return np.pad(values, (0, n - len(values))), dagger(vectors)


def _rank(values: np.ndarray, noisy: bool) -> int:
    """Where the singular values fall to rounding, or if ``noisy`` to a plateau."""
    rank = int(np.sum(values > _ROUNDING * values[0]))
    k, ratio = widest_gap(values[:rank])
    plateau = k + 1 < rank and values[k] < 3 * values[k + 1]
    return int(k) if noisy and ratio > (4 if plateau else 30) else rank


def _power(operators: np.ndarray, exponent: float) -> np.ndarray:
    """(Σ B_iᴴ B_i) to a power."""
    values, vectors = _directions(operators)
    return vectors * np.maximum(values, _ROUNDING * values[0]) ** (2 * exponent) @ dagger(vectors)


def _similarity_step(operators: np.ndarray) -> np.ndarray:
    """Toward the basis in which Σ B_iᴴ B_i = Σ B_i B_iᴴ, which has the least norm."""
    n = operators.shape[1]
    # The identity keeps the step finite where the least norm is never attained.
    shift = np.eye(n)[None] * 0.05 * np.linalg.norm(operators) / n**0.5
    root = _power(np.concatenate([operators, shift]), 0.5)
    middle = _power(np.concatenate([dagger(operators), shift]) @ root, 0.5)
    inverse = np.linalg.inv(root)
    values, vectors = np.linalg.eigh(inverse @ middle @ inverse)
    return vectors * values**0.4 @ dagger(vectors)


def balance(operators: np.ndarray, kind: Kind, noisy_kernel: bool = False) -> Balanced:
    """For congruence the set must hold each operator's adjoint."""
    _, dim_v, dim_u = operators.shape
    u, v = (np.eye(n, dtype=operators.dtype) for n in (dim_u, dim_v))
    if kind in ("congruence", "equivalence"):
        values, u = _directions(operators)
        dim_u = _rank(values, noisy_kernel)
        values, v = _directions(dagger(operators)) if kind == "equivalence" else (values, u)
        dim_v = _rank(values, noisy_kernel)
    basis, rows = u[:, :dim_u], dagger(v[:, :dim_v])
    current = operators if kind == "orthogonal" else rows @ operators @ basis
    dropped = np.linalg.norm(operators @ u[:, dim_u:]) + np.linalg.norm(
        dagger(v[:, dim_v:]) @ operators
    )
    for _ in range(_PASSES[kind]):
        if kind == "similarity":
            right = _similarity_step(current)
            left = np.linalg.inv(right)
        elif kind == "congruence":
            left = right = _power(current, -0.25)
        else:
            right = _power(current, -0.5)
            left = _power(dagger(current @ right), -0.5)
        current, basis, rows = left @ current @ right, basis @ right, left @ rows
    return Balanced(
        current, basis, rows, u[:, dim_u:], v[:, dim_v:], float(dropped / np.linalg.norm(operators))
    )
