"""Frames: changes of basis, and of the operators' weights, that leave the blocks as they are."""

import math
from typing import NamedTuple

import numpy as np

from rvsd_jax.discovery.split import KEEPS_IDENTITY, Kind, Split, rms, triangular_factor
from rvsd_jax.discovery.thresholds import CLEAR, PASSES
from rvsd_jax.linalg.arrays import abs2, dagger

_EPSILON = np.finfo(float).eps


class Frame(NamedTuple):
    """``operators`` span what the ``left @ B_i @ right`` do, but for multiples of the identity."""

    operators: np.ndarray
    left: np.ndarray
    right: np.ndarray
    gain: float
    """The size that white noise of size 1 in the B_i has in these operators, at most."""

    @staticmethod
    def of(operators: np.ndarray) -> Frame:
        whole = Split.whole(operators)
        return Frame(operators, whole.rows, whole.basis, 1.0)

    def leave(self, split: Split) -> Split:
        """A split of this frame's operators, as one of the B_i."""
        return split._replace(basis=self.right @ split.basis, rows=split.rows @ self.left)

    def enter(self, split: Split) -> Split:
        """A split of the B_i, as one of this frame's operators."""
        rows = np.linalg.solve(self.left.T, split.rows.T).T
        return split._replace(basis=np.linalg.solve(self.right, split.basis), rows=rows)


def norms(operators: np.ndarray) -> np.ndarray:
    """The root mean square of each operator's entries, with shape (m, 1, 1)."""
    return np.array([rms(b) for b in operators])[:, None, None]


def traceless(operators: np.ndarray, kind: Kind) -> np.ndarray:
    """The operators less their multiples of the identity, where those say nothing of the blocks."""
    if kind not in KEEPS_IDENTITY:
        return operators
    rest = operators.copy()
    diagonals = np.einsum("kii->ki", rest)
    diagonals -= diagonals.mean(axis=1, keepdims=True)
    return rest


def principal(operators: np.ndarray, floor: float) -> np.ndarray:
    """Orthogonal combinations of the operators, strongest first, with entries above the floor.

    The mixing is unitary, so white noise stays white. It is real if the operators are
    Hermitian, as their inner products then are.
    """
    flat = operators.reshape(len(operators), -1)
    values, mixing = np.linalg.eigh(flat @ dagger(flat))
    if values[0] < _EPSILON**0.5 * values[-1]:  # The Gram matrix resolves half the digits.
        mixing = np.linalg.svd(triangular_factor(flat.T).T, full_matrices=False)[0][:, ::-1]
    mixed = (dagger(mixing[:, ::-1]) @ flat).reshape(-1, *operators.shape[1:])
    return mixed[norms(mixed).ravel() > floor]


def _power(gram: np.ndarray, exponent: float) -> np.ndarray:
    """A power of a Gram matrix, or of its diagonal if that alone is given."""
    if gram.ndim == 1:
        return np.diag(np.where(gram > 0, gram / gram.max(), 1) ** exponent)
    values, vectors = np.linalg.eigh(gram)
    return vectors * np.maximum(values / values[-1], _EPSILON) ** exponent @ dagger(vectors)


def _gram(operators: np.ndarray, diagonal: bool) -> np.ndarray:
    """Σ B_iᴴ B_i, or its diagonal."""
    tall = operators.reshape(-1, operators.shape[2])
    return abs2(tall).sum(axis=0) if diagonal else dagger(tall) @ tall


def _pass(operators: np.ndarray, kind: Kind, diagonal: bool) -> tuple[np.ndarray, np.ndarray]:
    """One step of the kind's group toward its operators of least norm, at unit determinant."""
    on_u = _gram(operators, diagonal)
    if kind == "equivalence":
        right = _power(on_u, -1 / 2)
        return _power(_gram(dagger(operators @ right), diagonal), -1 / 2), right
    on_v = _gram(dagger(operators), diagonal)
    if kind == "congruence":
        right = _power(on_u + on_v, -1 / 4)
        return right, right
    on_u, on_v = (np.diag(x) if diagonal else x for x in (on_u, on_v))
    # The shift keeps the step finite for triangular operators, whose least norm is never attained.
    shift = np.eye(len(on_u)) * np.trace(on_u).real / len(on_u) / CLEAR**2
    root, inverse = _power(on_u + shift, 1 / 2), _power(on_u + shift, -1 / 2)
    mean = inverse @ _power(root @ (on_v + shift) @ root, 1 / 2) @ inverse
    # The power 1/2 of this geometric mean is exact for dense operators, and 1/4 for a cycle.
    return _power(mean, -1 / 3), _power(mean, 1 / 3)


def log_determinant(a: np.ndarray) -> float:
    """The mean logarithm of the singular values."""
    return float(np.linalg.slogdet(a)[1]) / len(a)


def balanced(
    operators: np.ndarray, kind: Kind, passes: int = PASSES, diagonal: bool = False
) -> Frame:
    """Operator scaling, which makes the hidden blocks near orthogonal and equally strong.

    With ``diagonal`` it only undoes the units of the channels. It stops once a pass hardly
    lowers the norm: further passes would only shrink the couplings of triangular operators.
    """
    scale = rms(operators)
    frame = Frame.of(operators / scale)
    for _ in range(0 if kind == "orthogonal" else passes):
        left, right = _pass(frame.operators, kind, diagonal)
        left, right = (x / np.exp(log_determinant(x)) for x in (left, right))
        moved = left @ frame.operators @ right
        size = rms(moved)
        if size < 1:
            frame, scale = (
                Frame(moved / size, left @ frame.left, frame.right @ right, 1),
                scale * size,
            )
        if size > 1 - 1 / CLEAR:
            break
    lengths = (np.linalg.norm(x) / len(x) ** 0.5 for x in (frame.left, frame.right))
    return frame._replace(gain=math.prod(lengths) / scale)


def canonical(independent: np.ndarray, kind: Kind) -> Frame:
    """Orthogonal operators, made equally strong and balanced: units and mixing leave no trace."""
    before = norms(independent)
    frame = balanced(independent / before, kind)
    span = principal(frame.operators, 0)
    after = norms(span)
    return frame._replace(operators=span / after, gain=frame.gain / before.min() / after.min())
