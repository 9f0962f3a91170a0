"""Splits worth trying. Nothing here decides: see ``verdict``."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.linalg

from rvsd_jax.discovery.commutator import Commutator, Spectrum, low_spectrum
from rvsd_jax.discovery.eigenspaces import (
    Eigenspaces,
    components,
    spanning_lengths,
    strongest_links,
)
from rvsd_jax.discovery.fit import Fit, Problem
from rvsd_jax.discovery.frames import Frame, balanced, canonical, norms, traceless
from rvsd_jax.discovery.split import KEEPS_ADJOINTS, Kind, Split, gaussian
from rvsd_jax.discovery.thresholds import CLEAR, ELEMENTS, GAPS, ROUNDING
from rvsd_jax.linalg.arrays import dagger


class Proposal(NamedTuple):
    """A split of a frame's operators."""

    frame: Frame
    fit: Fit


def _combination(operators: np.ndarray, kind: Kind, rng: np.random.Generator) -> np.ndarray:
    """A Gaussian element of the span, with the adjoints if the kind keeps them."""
    weights = gaussian(rng, (2, len(operators)), operators.dtype) / len(operators) ** 0.5
    element = np.tensordot(weights[0], operators, 1)
    if kind in KEEPS_ADJOINTS:
        element = element + dagger(np.tensordot(weights[1], operators, 1))
    return element


def generic_element(
    operators: np.ndarray, kind: Kind, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray | None]:
    """A square matrix that leaves every U_j invariant, and the map from U_j to V_j if any."""
    first, second = (_combination(operators, kind, rng) for _ in range(2))
    if kind == "orthogonal":  # The square is there for skew operators.
        return first + dagger(first) + dagger(second) @ second / np.linalg.norm(second), None
    if kind == "similarity":
        return first, None
    return np.linalg.solve(second, first), second


def _fit(problem: Problem, split: Split) -> Fit:
    return Fit(problem, split.normalized(problem.kind), least_squares=False)


def _is_collapsed(basis: np.ndarray, kind: Kind, noise: float) -> bool:
    """Whether the subspaces are so close that the noise could have parted them, as it does the
    eigenvectors of a Jordan block."""
    return kind != "orthogonal" and not np.linalg.cond(basis, "fro") / len(basis) < noise**-0.5


def from_eigenvectors(problem: Problem, noise: float, rng: np.random.Generator) -> Iterator[Fit]:
    """The eigenspaces of one generic element, joined wherever the operators couple them.

    This is the direct solution of one matrix or one pencil, and serves any number of blocks. It
    bears little noise, because close eigenvalues of different blocks mix their vectors.
    """
    operators, kind = problem.operators, problem.kind
    element, to_v = generic_element(operators, kind, rng)
    error = 2 * noise * len(element) ** 0.5
    if to_v is not None:
        error *= np.linalg.norm(np.linalg.inv(to_v), 2) * (1 + np.linalg.norm(element, 2))
    spaces = Eigenspaces(element, kind == "orthogonal")
    labels = spaces.clusters(error)
    if labels.max() == 0:
        return
    basis = spaces.basis(labels)
    if _is_collapsed(basis, kind, ROUNDING**2):
        return
    rows = dagger(basis) if to_v is None else np.linalg.inv(to_v @ basis)
    finest = _fit(problem, Split(basis, rows, np.sort(labels), np.sort(labels)))
    couplings = np.maximum(finest.pair_noise, noise)
    lengths = np.append(strongest_links(couplings), 1)
    widest = lengths[np.argmin(lengths[:-1] / lengths[1:])]
    yield _fit(problem, finest.split.relabelled(components(couplings > widest)))


def _cut(
    problem: Problem, spaces: list[Eigenspaces], labels: np.ndarray, noise: float
) -> Fit | None:
    """The split for clusters of D's eigenvalues. E's eigenvalues follow the nearest of them."""
    on_u, on_v = spaces[0], spaces[-1]
    v_labels = labels[np.abs(on_v.values[:, None] - on_u.values).argmin(axis=1)]
    v_labels = labels if on_v is on_u else v_labels
    if labels.max() == 0 or len(np.unique(v_labels)) <= labels.max():
        return None
    basis, image = on_u.basis(labels), on_v.basis(v_labels)
    if any(_is_collapsed(x, problem.kind, noise) for x in (basis, image)):
        return None
    rows = dagger(basis) if on_v is on_u else np.linalg.inv(image)
    return _fit(problem, Split(basis, rows, np.sort(labels), np.sort(v_labels)))


def from_algebra(
    problem: Problem, spectrum: Spectrum, count: int, noise: float, rng: np.random.Generator
) -> Iterator[Fit]:
    """Splits by random elements from the span of the ``count`` lowest singular vectors.

    One cuts at the widest gap between eigenvalues, and one at all that the noise cannot close.
    """
    low, high = np.append(spectrum.values, 1)[count - 1 : count + 1]
    noise = min(noise, CLEAR**-2)  # Heavier noise shows in ``low``.
    if high <= noise:
        return
    best: dict[bool, Fit] = {}
    for _ in range(1 if count == 1 else ELEMENTS):
        weights = rng.standard_normal(count)
        pair = problem.pairs._replace(sign=1).pair(weights @ spectrum.vectors[:count])
        sides = pair if problem.kind == "equivalence" else pair[:1]
        spaces = [Eigenspaces(x, problem.kind == "orthogonal") for x in sides]
        error = np.linalg.norm(pair[0], 2) * max(low, noise) / high
        distances = spaces[0].distances
        halves = components(distances < spanning_lengths(distances)[-1])
        finest = spaces[0].clusters(error)
        # A Jordan block would be cut in half too, but for this: low noise leaves it to ``finest``.
        for fine, labels in ((True, finest), (False, halves))[: 1 + (high < CLEAR * low)]:
            fit = _cut(problem, spaces, labels, noise)
            if fit is not None and (fine not in best or _promise(fit) > _promise(best[fine])):
                best[fine] = fit
    yield from best.values()


def _promise(fit: Fit) -> float:
    """Roughly the logarithm of how seldom operators of size 1 would fit so well by chance."""
    return -fit.freedom * np.log(max(fit.noise, ROUNDING))


class Proposer:
    """The proposals for independent operators, surest first. None leaves over ``most_noise``."""

    def __init__(
        self,
        operators: np.ndarray,
        kind: Kind,
        noise: float,
        rng: np.random.Generator,
        most_noise: float,
    ) -> None:
        self.operators, self.kind, self.noise, self.rng = operators, kind, noise, rng
        self.most_noise = most_noise
        self.settled = True
        """Whether every iteration so far converged."""

    def _frames(self) -> Iterator[Frame]:
        """The canonical frame amplifies white noise, so lighter ones follow it."""
        yield canonical(self.operators, self.kind)
        yield balanced(self.operators, self.kind, passes=2)
        sizes = norms(self.operators).ravel()
        if len(sizes) > 3 and sizes[0] > CLEAR * sizes[-1]:  # Three are the fewest that can tell.
            yield canonical(self.operators[:3], self.kind)

    def __iter__(self) -> Iterator[Proposal]:
        settled: list[bool] = []
        for frame in self._frames():
            problem, noise = Problem(frame.operators, self.kind), self.noise * frame.gain
            for fit in self._in_frame(problem, noise, settled):
                if not fit.noise > self.most_noise:
                    yield Proposal(frame, fit)
        self.settled = any(settled)

    def _in_frame(self, problem: Problem, noise: float, settled: list[bool]) -> Iterator[Fit]:
        try:
            if problem.pairs.dim_u == problem.pairs.dim_v:
                yield from from_eigenvectors(problem, noise, self.rng)
        except np.linalg.LinAlgError:
            pass  # A singular pencil has no eigenvectors.
        operator = Commutator(problem.operators, self.kind)
        for attempt in range(ELEMENTS):
            spectrum = low_spectrum(operator, self.rng, hermitian=attempt % 2 == 0)
            settled.append(spectrum.settled)
            # The projector on an orthogonal block has a Rayleigh quotient of at most the noise.
            if self.kind == "orthogonal" and spectrum.values[0] > self.most_noise:
                break
            for count in spectrum.gaps()[:GAPS]:
                yield from from_algebra(problem, spectrum, count, noise, self.rng)
            # Lanczos iteration finds one element of the null space, which may split nothing.
            if operator.is_small or spectrum.values[0] > 1 / CLEAR**2:
                break


def is_tightly_coupled(values: np.ndarray, couplings: np.ndarray, bound: float = 1 / CLEAR) -> bool:
    """Whether a generic element rules out any split with little noise, at the cost of O(n³).

    Args:
        values: The element's eigenvalues. Copies of a block would repeat every one of them.
        couplings: The squared entries of another element in its eigenvectors. Distinct blocks
            would leave this graph a weak cut, and so its Laplacian a small second eigenvalue.
    """
    n, weights = len(values), couplings * (1 - np.eye(len(values)))
    order = np.argsort(values.real + values.imag / np.pi)
    steps = np.abs(np.diff(values[order]))
    nearest = np.minimum(np.append(steps, np.inf), np.append(np.inf, steps))
    if np.median(nearest) <= bound / n * max(np.std(values), (weights.sum() / n) ** 0.5):
        return False
    weights /= max(couplings.mean(), np.var(values) / n)
    # Noise mixes eigenvectors in inverse proportion to their gap, so close ones prove less.
    trust = np.clip(nearest * n / (np.pi * np.std(values)), 3 * bound, 1)[np.argsort(order)]
    weights *= np.minimum.outer(trust, trust) ** 2
    # Positive definite exactly if that eigenvalue is above the bound.
    shifted = np.diag(weights.sum(axis=1) - n * bound**2) - weights + 1
    return scipy.linalg.get_lapack_funcs("potrf", (shifted,))(shifted, overwrite_a=True)[1] == 0


def rules_out_quiet_splits(
    operators: np.ndarray, kind: Kind, noise: float, rng: np.random.Generator
) -> bool:
    """:func:`is_tightly_coupled` for square operators."""
    if operators.shape[1] != operators.shape[2]:
        return False
    try:
        element, to_v = generic_element(operators, kind, rng)
        # Rectangular blocks can make a pencil singular, and then noise sets its eigenvalues.
        if to_v is not None and CLEAR * noise * np.linalg.norm(np.linalg.inv(to_v)) > 1:
            return False
        values, basis = np.linalg.eigh(element) if kind == "orthogonal" else np.linalg.eig(element)
        image = traceless(_combination(operators, kind, rng)[None], kind)[0] @ basis
        if kind == "orthogonal":
            moved = dagger(basis) @ image
        else:
            moved = np.linalg.solve(basis if to_v is None else to_v @ basis, image)
            moved -= np.trace(moved) / len(moved) * np.eye(len(moved))
    except np.linalg.LinAlgError:
        return False
    return is_tightly_coupled(values, np.abs(moved * moved.T))
