"""Blocks under unknown noise: read the noise from a gap in the spectrum, then split."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rvsd_jax.core.discovery.balancing import Balanced, balance
from rvsd_jax.core.discovery.commutator import RESOLUTION, Commutator, Spectrum, lanczos
from rvsd_jax.core.discovery.finishing import classify, polish
from rvsd_jax.core.discovery.splitting import Part, finest_parts, join
from rvsd_jax.core.discovery.structure import Kind, Structure, gaussian
from rvsd_jax.linalg.arrays import dagger

# Singular values are on a scale where their mean square is 1.
_HIGHEST_FLOOR = 0.45
_BULK = 0.2
_LEAST_RATIO = 1.2
_CLEAR_RATIO = 30
_MOST_OPERATORS = 32
_LARGEST_KERNEL = 0.08
_ODDS = 3000
_LARGEST_VARIANCE = 0.07


class _View(NamedTuple):
    """One weighting of the operators, and the best gap in its spectrum."""

    balanced: Balanced
    sample: np.ndarray
    floor: float
    gap: float
    element: np.ndarray | None

    @property
    def threshold(self) -> float:
        middle = (self.floor * self.gap) ** 0.5
        # Without noise, any coupling that can be measured at all is real.
        return min(middle, 30 * RESOLUTION) if self.floor <= RESOLUTION else middle


def _best_gap(spectrum: Spectrum) -> tuple[float, float]:
    """The widest gap, or the first if the values below it are zero; no gap until it settles."""
    low, high = spectrum.values, np.append(spectrum.values[1:], max(1, spectrum.values[-1]))
    ratios = np.where(low <= _HIGHEST_FLOOR, high / low, 1)
    ratios[(low <= RESOLUTION) & (ratios > _CLEAR_RATIO)] = np.inf
    # Uneven noise makes gaps of its own, so one that ends far below the bulk counts for less.
    k = (np.log(ratios) * np.where(high < _BULK, 0.6, 1)).argmax()
    settled = ratios[k] > _LEAST_RATIO and spectrum.settled(low[k] * 1.01)
    return (low[k], high[k]) if settled else (low[0], low[0])


def _normalized(operators: np.ndarray) -> np.ndarray:
    _, dim_v, dim_u = operators.shape
    return operators * ((dim_u**2 + dim_v**2) / (dim_u + dim_v)) ** 0.5 / np.linalg.norm(operators)


def _view(balanced: Balanced, kind: Kind, tol: float | None, rng: np.random.Generator) -> _View:
    sample = _normalized(balanced.operators)
    balanced = balanced._replace(operators=sample)
    if len(sample) > _MOST_OPERATORS:
        mixing = np.linalg.qr(gaussian(rng, (len(sample), _MOST_OPERATORS), sample.dtype))[0]
        sample = _normalized(np.tensordot(mixing, sample, (0, 0)))
    if tol is not None:
        level = max(tol, RESOLUTION)
        return _View(balanced, sample, level, 4 * level, None)
    operator, found = Commutator(sample, kind), _View(balanced, sample, 1.0, 1.0, None)
    for spectrum in lanczos(operator, operator.random(rng, hermitian=False)):
        floor, gap = _best_gap(spectrum)
        found = _View(balanced, sample, floor, gap, None)
        # No wider gap can lie beyond one that reaches the bulk.
        decided = gap / floor > max(_LEAST_RATIO, (0.6 / gap) ** 2) or (gap > floor == RESOLUTION)
        if (
            spectrum.final
            or decided
            or (floor > _HIGHEST_FLOOR and spectrum.settled(_HIGHEST_FLOOR))
        ):
            return found._replace(element=spectrum.element(found.threshold))
    return found


def _weightings(operators: np.ndarray, kind: Kind) -> Iterator[np.ndarray]:
    """The noise may be alike in relative size, in absolute size, or follow the operators' span."""
    m, n = operators.shape[:2]
    largest = np.abs(operators).max(axis=(1, 2), keepdims=True)
    unit = operators / largest
    unit = unit / np.linalg.norm(unit, axis=(1, 2), keepdims=True)
    if kind in ("orthogonal", "similarity"):
        unit = unit - np.trace(unit, axis1=1, axis2=2)[:, None, None] * np.eye(n) / n
    if np.linalg.norm(unit) < 1e-14 * m**0.5:
        return
    yield unit
    if max(operators.shape[1:]) <= 128:
        _, values, span = np.linalg.svd(unit.reshape(m, -1), full_matrices=False)
        if values[-1] < 0.4 * values[0]:
            yield span[values > 1e-6 * values[0]].reshape(-1, *unit.shape[1:])
        if largest.min() < 0.2 * largest.max():
            yield unit * (largest / largest.max())


def _with_adjoints(operators: np.ndarray, kind: Kind) -> np.ndarray:
    if kind in ("similarity", "equivalence") or np.allclose(operators, dagger(operators), 0, 1e-14):
        return operators
    return np.concatenate([operators, dagger(operators)])


def _convincing(m: int, kind: Kind, parts: list[Part], residual: float) -> bool:
    """Whether operators with no structure would hardly ever leave so little off these blocks."""
    u, v = (np.bincount(labels) for labels in join(parts)[2:])
    outside = u.sum() * v.sum() - u @ v
    turns = [x.sum() ** 2 - x @ x for x in (u, v)]
    fitted = {"orthogonal": turns[0], "congruence": 2 * turns[0], "similarity": turns[0]}
    freedom = m * outside - fitted.get(kind, sum(turns))
    if residual <= RESOLUTION or freedom <= 0:
        return residual <= RESOLUTION
    # The variance of an entry off the blocks, over that of any entry.
    ratio = residual**2 / (1 + residual**2) * m * u.sum() * v.sum() / freedom
    halved = 2 if kind in ("orthogonal", "congruence") else 1
    evidence = freedom * (ratio - 1 - np.log(ratio)) - (m * outside - freedom) * np.log(m)
    return bool(ratio < _LARGEST_VARIANCE and evidence / (2 * halved) > np.log(_ODDS))


def _split(view: _View, kind: Kind, sure: bool, rng: np.random.Generator) -> Structure:
    operators, threshold = view.balanced.operators, view.threshold
    whole = [Part(*(np.eye(n, dtype=operators.dtype) for n in operators.shape[:0:-1]))]
    parts = whole
    if view.gap > view.floor:
        parts = finest_parts(view.sample, kind, threshold, rng, view.element)
    if len(parts) > 1:
        parts, residual = polish(operators, kind, parts, view.floor**2)
        if residual < 2 * threshold and (
            sure or _convincing(len(operators), kind, parts, residual)
        ):
            found = classify(view.sample, kind, parts, threshold, rng)
            return found._replace(floor=view.floor, gap=view.gap)
    basis, rows, u_labels, v_labels = join(whole)
    return Structure(basis, rows, u_labels, v_labels, np.zeros(1, int), 0.0, view.floor)


def _restore(found: Structure, balanced: Balanced) -> Structure:
    """Undo the balancing, and add the kernels as zero blocks: 1×1 while both sides last."""
    counts, first = (balanced.u_kernel.shape[1], balanced.v_kernel.shape[1]), len(found.classes)
    zeros = first + (np.arange(max(counts)) >= min(counts))
    return found._replace(
        basis=np.hstack([balanced.basis @ found.basis, balanced.u_kernel]),
        rows=np.vstack([found.rows @ balanced.rows, dagger(balanced.v_kernel)]),
        u_labels=np.append(found.u_labels, first + np.arange(counts[0])),
        v_labels=np.append(found.v_labels, first + np.arange(counts[1])),
        classes=np.append(found.classes, zeros),
        simple=found.simple and not max(counts),
    ).ordered()


def _best_split(
    operators: np.ndarray,
    kind: Kind,
    tol: float | None,
    noisy_kernel: bool,
    rng: np.random.Generator,
) -> tuple[Structure, Balanced] | None:
    """The first split among the weightings, clearest gap first; None if there is nothing to try."""
    views: list[_View] = []
    for weighted in _weightings(operators, kind):
        balanced = balance(_with_adjoints(weighted, kind), kind, noisy_kernel)
        if noisy_kernel and balanced.dropped < 1e-12:
            break
        views.append(_view(balanced, kind, tol, rng))
        if tol is not None or views[-1].gap > _CLEAR_RATIO * views[-1].floor:
            break
    outcome = None
    for view in sorted(views, key=lambda view: view.floor / view.gap):
        outcome = _split(view, kind, tol is not None, rng), view.balanced
        if len(outcome[0].classes) > 1:
            break
    return outcome


def search(
    operators: np.ndarray, kind: Kind, tol: float | None, rng: np.random.Generator
) -> Structure:
    """The finest blocks that the data support, or one block. Some operator must not be zero.

    ``tol`` is the relative size of the noise; if None it is read from the spectrum.
    """
    operators = operators[np.abs(operators).max(axis=(1, 2)) > 0]
    # Weak directions are a kernel if they are no stronger than the noise seen in the rest.
    has_kernels = kind in ("congruence", "equivalence")
    trimmed = _best_split(operators, kind, tol, True, rng) if has_kernels else None
    if trimmed is not None and trimmed[1].dropped > _LARGEST_KERNEL:
        trimmed = None
    plausible = trimmed is not None and trimmed[1].dropped < _CLEAR_RATIO * trimmed[0].floor
    if trimmed is not None and plausible and trimmed[1].dropped < 1e-3:
        return _restore(*trimmed)
    whole = _best_split(operators, kind, tol, False, rng)
    if whole is None:  # Multiples of the identity.
        n = operators.shape[1]
        return Structure(np.eye(n), np.eye(n), np.arange(n), np.arange(n), np.zeros(n, int))
    if trimmed is None:
        return _restore(*whole)
    if len(whole[0].classes) == 1:
        return _restore(*(trimmed if plausible or tol is None else whole))
    return _restore(*(trimmed if plausible and trimmed[0].floor < 3 * whole[0].floor else whole))
