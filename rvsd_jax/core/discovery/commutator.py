"""The adjoint operator for each kind of change of basis, and the low end of its spectrum."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import scipy.linalg

from rvsd_jax.core.discovery.structure import Kind, gaussian
from rvsd_jax.linalg.arrays import dagger
from rvsd_jax.linalg.limits import require_memory

_MAX_STEPS = 400
_BASIS_ENTRIES = 2**27
RESOLUTION = 1e-7
"""Singular values below this cannot be told from zero in AᴴA."""


class Commutator:
    """AᴴA on flat vectors, where the kind ties E to D.

    With ``sign`` 1 the vectors are elements of the algebra, and with -1 they are the steps that
    keep a change of basis within its kind.
    """

    def __init__(self, operators: np.ndarray, kind: Kind, sign: int = 1) -> None:
        _, self.dim_v, self.dim_u = operators.shape
        self.kind, self.sign, self.dtype = kind, sign, operators.dtype
        stack = np.ascontiguousarray(operators.swapaxes(0, 1))
        self.tall, self.wide = stack.reshape(-1, self.dim_u), stack.reshape(self.dim_v, -1)
        self.size = self.dim_u**2 + (self.dim_v**2 if kind == "equivalence" else 0)

    def pair(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        d = x[: self.dim_u**2].reshape(self.dim_u, self.dim_u)
        if self.kind == "equivalence":
            return d, x[self.dim_u**2 :].reshape(self.dim_v, self.dim_v)
        return d, self.sign * dagger(d) if self.kind == "congruence" else d

    def flat(self, d: np.ndarray, e: np.ndarray) -> np.ndarray:
        """The vector whose pair is nearest to (D, E)."""
        if self.kind == "equivalence":
            return np.append(d, e)
        d = (d + (self.sign * dagger(e) if self.kind == "congruence" else e)) / 2
        return ((d + self.sign * dagger(d)) / 2 if self.kind == "orthogonal" else d).ravel()

    def residuals(self, x: np.ndarray) -> np.ndarray:
        """B_i D − E B_i, side by side."""
        d, e = self.pair(x)
        return (self.tall @ d).reshape(self.wide.shape) - e @ self.wide

    def pull_back(self, residuals: np.ndarray) -> np.ndarray:
        on_d = dagger(self.tall) @ residuals.reshape(self.tall.shape)
        return self.flat(on_d, -residuals @ dagger(self.wide))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.pull_back(self.residuals(x))

    def random(self, rng: np.random.Generator, hermitian: bool) -> np.ndarray:
        parts = [gaussian(rng, (n, n), self.dtype) for n in (self.dim_u, self.dim_v)]
        return self.flat(*(x + dagger(x) if hermitian else x for x in parts))


class Spectrum(NamedTuple):
    """Singular values that Lanczos iteration has seen so far, ascending."""

    values: np.ndarray
    errors: np.ndarray
    """For each k, about how far the start's part along the first k + 1 values is from invariant."""
    element: Callable[[float], np.ndarray]
    """The part of the start along the values up to a threshold."""
    final: bool

    def settled(self, threshold: float) -> bool:
        """Whether it is clear what lies below the threshold, and accurately so."""
        k = np.searchsorted(self.values, threshold)
        if k in (0, len(self.values)):
            return self.final or bool(
                self.errors[k - 1 if k else 0] < 0.005 * max(threshold, self.values[0])
            )
        low, high = self.values[k - 1 : k + 1]
        noise = max(low, 1e-3 * threshold) if low > RESOLUTION else 1e-11
        return self.final or bool(self.errors[k - 1] < 0.03 * noise * high)


def lanczos(operator: Commutator, start: np.ndarray) -> Iterator[Spectrum]:
    """Ever better views of the spectrum beside the identity, which is always null."""
    steps = int(min(2 * operator.size, _MAX_STEPS, max(80, _BASIS_ENTRIES / operator.size)))
    require_memory((steps + 2) * operator.size, start.dtype, "the search for noisy blocks")
    identity = operator.flat(np.eye(operator.dim_u), np.eye(operator.dim_v)).astype(start.dtype)
    fixed = [identity, 1j * identity][: 1 + np.iscomplexobj(start)]
    # Some kinds are linear over the reals only, so complex vectors count as real ones.
    basis = np.empty((steps + len(fixed), start.view(float).size))
    basis[: len(fixed)] = np.array(fixed).view(float) / np.linalg.norm(identity)
    diagonal: list[float] = []
    lengths: list[float] = []
    vector, checkpoint = start.view(float), 8
    for k in range(len(fixed), len(basis) + 1):
        for _ in range(2):
            vector = vector - (basis[:k] @ vector) @ basis[:k]
            vector = operator.flat(*operator.pair(vector.view(start.dtype))).view(float)
        lengths.append(float(np.linalg.norm(vector)))
        final = k == len(basis) or lengths[-1] <= 1e-15 * max(diagonal, default=0)
        if diagonal and (final or len(diagonal) >= checkpoint):
            checkpoint += max(4, checkpoint // 5)
            yield _ritz(diagonal, lengths, basis[len(fixed) : k].view(start.dtype), final)
        if final:
            return
        basis[k] = vector / lengths[-1]
        vector = operator(basis[k].view(start.dtype)).view(float)
        diagonal.append(float(basis[k] @ vector))


def _ritz(diagonal: list[float], lengths: list[float], basis: np.ndarray, final: bool) -> Spectrum:
    squared, vectors = scipy.linalg.eigh_tridiagonal(diagonal, lengths[1:-1], lapack_driver="stev")
    # Values that the start hardly touches are passing through, and belong to no eigenvector yet.
    real = vectors[0] ** 2 > 1e-7 / basis.shape[1]
    values, vectors = np.sqrt(np.maximum(squared[real], RESOLUTION**2)), vectors[:, real]
    leaks = lengths[-1] * np.abs(np.cumsum(vectors[0] * vectors[-1]))

    def element(threshold: float) -> np.ndarray:
        return (vectors @ np.where(values <= threshold, vectors[0], 0)) @ basis

    return Spectrum(values, leaks / np.sqrt(np.cumsum(vectors[0] ** 2)), element, final)


def null_element(operator: Commutator, threshold: float, start: np.ndarray) -> np.ndarray | None:
    """The part of the start that is null to within the threshold; None if only the identity is."""
    for spectrum in lanczos(operator, start):
        if spectrum.settled(threshold):
            return spectrum.element(threshold) if spectrum.values[0] <= threshold else None
    return None
