"""The adjoint operator for each kind of change of basis, and the low end of its spectrum."""

from functools import cache
from typing import NamedTuple

import numpy as np
import scipy.linalg

from rvsd_jax.discovery.split import (
    KEEPS_ADJOINTS,
    Kind,
    Split,
    gaussian,
    mirror_image,
    triangular_factor,
)
from rvsd_jax.discovery.thresholds import CLEAR, DENSE, ROUNDING, STEPS
from rvsd_jax.linalg.arrays import dagger
from rvsd_jax.linalg.limits import require_memory


class Pairs(NamedTuple):
    """The pairs (D, E) that a kind allows, as flat vectors. Leading axes are a batch.

    With ``sign`` 1 they may be elements of the adjoint algebra, and with -1 they are the steps
    that keep a change of basis within its kind.
    """

    kind: Kind
    dim_u: int
    dim_v: int
    dtype: np.dtype
    sign: int

    @staticmethod
    def of(operators: np.ndarray, kind: Kind, sign: int) -> Pairs:
        _, dim_v, dim_u = operators.shape
        return Pairs(kind, dim_u, dim_v, np.result_type(operators, float), sign)

    @property
    def size(self) -> int:
        """The length of a vector, in real numbers. Some kinds are linear over the reals only."""
        entries = self.dim_u**2 + (self.dim_v**2 if self.kind == "equivalence" else 0)
        return entries * (2 if self.dtype.kind == "c" else 1)

    def pair(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = np.ascontiguousarray(x).view(self.dtype)
        d = x[..., : self.dim_u**2].reshape(*x.shape[:-1], self.dim_u, self.dim_u)
        if self.kind == "equivalence":
            return d, x[..., self.dim_u**2 :].reshape(*x.shape[:-1], self.dim_v, self.dim_v)
        return d, self.sign * dagger(d) if self.kind == "congruence" else d

    def flat(self, d: np.ndarray, e: np.ndarray) -> np.ndarray:
        """The vector whose pair has the same inner products with all pairs as (D, E)."""
        if self.kind == "equivalence":
            x = np.concatenate([a.reshape(*a.shape[:-2], -1) for a in (d, e)], axis=-1)
        else:
            d = d + (self.sign * dagger(e) if self.kind == "congruence" else e)
            d = (d + self.sign * mirror_image(d)) / 2 if self.kind == "orthogonal" else d
            x = d.reshape(*d.shape[:-2], -1)
        return np.ascontiguousarray(x, self.dtype).view(float)

    def random(self, rng: np.random.Generator, hermitian: bool = False) -> np.ndarray:
        parts = [gaussian(rng, (n, n), self.dtype) for n in (self.dim_u, self.dim_v)]
        return self.flat(*(x + dagger(x) if hermitian else x for x in parts))

    def identities(self) -> np.ndarray:
        """Orthonormal rows that span the multiples of the identity."""
        scalars = (1, 1j) if self.dtype.kind == "c" and self.kind != "orthogonal" else (1,)
        identity = self.flat(np.eye(self.dim_u), np.eye(self.dim_v)).view(self.dtype)
        return np.array([(c * identity).view(float) for c in scalars]) / np.linalg.norm(identity)

    def between(self, split: Split) -> np.ndarray:
        """For each number of a vector, the pair of blocks that it joins, as j · count + k.

        The adjoint operator of block diagonal operators maps each such pair into itself.
        """
        numbers = np.arange(split.count**2).reshape(split.count, -1)
        numbers = np.minimum(numbers, numbers.T) if self.kind in KEEPS_ADJOINTS else numbers
        sides = [split.u_labels, *([split.v_labels] if self.kind == "equivalence" else [])]
        flat = np.concatenate([numbers[np.ix_(x, x)].ravel() for x in sides])
        return np.repeat(flat, self.size // len(flat))


@cache
def units(pairs: Pairs) -> np.ndarray:
    """Orthonormal rows that span all the pairs, each on one entry and its mirror image."""
    rows = pairs.flat(*pairs.pair(np.eye(pairs.size)))
    own = (rows != 0).argmax(axis=1) == np.arange(pairs.size)
    rows = rows[own & rows.any(axis=1)]
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


class Commutator:
    """A(D, E) = (B_i D − E B_i), with the residuals in the layout (dim V, m, dim U)."""

    def __init__(self, operators: np.ndarray, kind: Kind, sign: int = 1) -> None:
        _, dim_v, dim_u = operators.shape
        self.pairs = Pairs.of(operators, kind, sign)
        self.stack = np.ascontiguousarray(operators.swapaxes(0, 1))
        self.tall, self.wide = self.stack.reshape(-1, dim_u), self.stack.reshape(dim_v, -1)

    @property
    def is_small(self) -> bool:
        """Whether the operator is factorised rather than iterated on."""
        return self.pairs.size <= DENSE

    def __call__(self, x: np.ndarray) -> np.ndarray:
        d, e = self.pairs.pair(x)
        shape = (*x.shape[:-1], *self.stack.shape)
        return (self.tall @ d).reshape(shape) - (e @ self.wide).reshape(shape)

    def transpose(self, residuals: np.ndarray) -> np.ndarray:
        on_d = dagger(self.tall) @ residuals.reshape(self.tall.shape)
        return self.pairs.flat(on_d, -residuals.reshape(self.wide.shape) @ dagger(self.wide))


class Spectrum(NamedTuple):
    """The lowest singular values but the identity's, ascending, over the largest one."""

    values: np.ndarray
    vectors: np.ndarray
    """Their right singular vectors, as rows."""
    settled: bool
    """Whether no lower value can have been missed."""

    def gaps(self) -> np.ndarray:
        """The numbers of values below each gap, widest gap first."""
        return _widest(self.values)


def _widest(values: np.ndarray) -> np.ndarray:
    return np.argsort(values / np.append(values[1:], 1), kind="stable") + 1


def _factorised(operator: Commutator) -> Spectrum:
    basis, fixed = units(operator.pairs), operator.pairs.identities()
    images = operator(basis).reshape(len(basis), -1).view(float)
    # The identity is null for any operators. These rows move it to the top of the spectrum.
    matrix = np.vstack([images.T, 2 * np.linalg.norm(images) * fixed @ basis.T])
    _, values, vectors = np.linalg.svd(triangular_factor(matrix))
    values = np.pad(values, (0, len(vectors) - len(values)))[: len(fixed) - 1 : -1]
    values = np.maximum(values / (values[-1] or 1), ROUNDING)
    return Spectrum(values, vectors[: len(fixed) - 1 : -1] @ basis, True)


def _lanczos(operator: Commutator, start: np.ndarray) -> Spectrum:
    """Lanczos iteration on AᴴA. It sees a multiple value once, with the start's part along it."""
    pairs, fixed = operator.pairs, operator.pairs.identities()
    basis = np.empty((0, pairs.size))
    diagonal: list[float] = []
    lengths: list[float] = []
    vector, first, next_look = start, len(fixed), 1
    for k in range(first, first + STEPS + 1):
        if k >= len(basis):  # Few searches need all the steps, so room is made as they go.
            require_memory(3 * k * pairs.size, float, "the search for noisy blocks")
            basis = np.vstack([basis if len(basis) else fixed, np.empty((k, pairs.size))])
        for _ in range(2):
            vector = vector - (basis[:k] @ vector) @ basis[:k]
        vector = pairs.flat(*pairs.pair(vector)) / 2 if pairs.kind == "orthogonal" else vector
        lengths.append(float(np.linalg.norm(vector)))
        exhausted = diagonal and lengths[-1] <= ROUNDING * max(diagonal)
        # The Ritz values of a long run cost as much as a step, so they are looked at ever less.
        if exhausted or len(diagonal) >= next_look:
            next_look = min(int(len(diagonal) * (1 + 1 / CLEAR)) + 1, STEPS)
            squares = scipy.linalg.eigvalsh_tridiagonal(diagonal, lengths[1:-1])
            squares = np.maximum(squares / squares[-1], np.finfo(float).eps)
            low, high = np.append(squares, 1)[_widest(squares)[0] + np.array([-1, 0])]
            # Chebyshev's bound on what the vectors below the widest gap still hold of the rest.
            settled = exhausted or 2 * len(diagonal) * high**0.5 > np.log(pairs.size / low)
            if settled or len(diagonal) == STEPS:
                break
        basis[k] = vector / lengths[-1]
        vector = operator.transpose(operator(basis[k]))
        diagonal.append(float(basis[k] @ vector))
    vectors = scipy.linalg.eigh_tridiagonal(diagonal, lengths[1:-1], lapack_driver="stev")[1]
    return Spectrum(squares**0.5, vectors.T @ basis[first:k], bool(settled))


def low_spectrum(operator: Commutator, rng: np.random.Generator, hermitian: bool) -> Spectrum:
    """In a balanced frame, a ``hermitian`` start leads to elements with real eigenvalues."""
    if operator.is_small:
        return _factorised(operator)
    return _lanczos(operator, operator.pairs.random(rng, hermitian))
