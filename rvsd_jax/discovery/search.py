"""The finest blocks that the data support, whatever their noise."""

from typing import NamedTuple

import numpy as np

from rvsd_jax.discovery.attempts import View, above_noise
from rvsd_jax.discovery.classes import classify
from rvsd_jax.discovery.findings import Findings, level, ordered
from rvsd_jax.discovery.fit import Fit, Problem, evaluate, polish
from rvsd_jax.discovery.frames import norms, traceless
from rvsd_jax.discovery.kernels import directions, set_aside
from rvsd_jax.discovery.levels import Rung, block_operators
from rvsd_jax.discovery.precision import DOUBLE, Precision, is_short
from rvsd_jax.discovery.rivals import levels
from rvsd_jax.discovery.split import KEEPS_IDENTITY, Kind, Split, rms
from rvsd_jax.discovery.thresholds import CLEAR, LIGHT, MOST_OPERATORS, UNEVEN
from rvsd_jax.discovery.verdict import is_strongly_coupled, predicted_error, uneven_noise
from rvsd_jax.discovery.views import Scaled, views


class _Outcome(NamedTuple):
    """The levels found once a kernel was set aside."""

    scaled: Scaled
    outer: Split
    """Block 0 is the rest, and block 1 the kernel."""
    base: View
    rungs: list[Rung]

    @property
    def chosen(self) -> Rung:
        """The finest level, unless another has a clear and wider gap above its noise."""
        gaps = [min(x.next_noise, 1) / x.noise.typical for x in self.rungs]
        return self.rungs[int(np.argmax(gaps)) if max(gaps) > CLEAR * UNEVEN**2 else -1]

    @property
    def splits(self) -> bool:
        return self.chosen.fit.split.count > 1


def _live(outer: Split) -> Split:
    u, v = outer.u_labels == 0, outer.v_labels == 0
    return Split(outer.basis[:, u], outer.rows[v], outer.u_labels[u], outer.v_labels[v])


def _climb_all(
    given: Scaled,
    kind: Kind,
    precision: Precision,
    tol: float | None,
    weigh: bool,
    rng: np.random.Generator,
) -> _Outcome:
    """Set exact kernels aside; then a noisy one, if it is no stronger than the noise elsewhere."""

    def attempt(scaled: Scaled, sides: tuple, cut: float) -> _Outcome:
        outer = set_aside(sides[0], sides[1], kind, cut)
        seen = views(scaled, _live(outer), kind, scaled.floor(precision), weigh, rng)
        return _Outcome(scaled, outer, seen[0], levels(seen, tol, rng))

    scaled = given.without_units(kind, precision)
    sides = directions(scaled.operators, kind)
    floor = max(scaled.floor(precision), tol or 0)
    whole = attempt(scaled, sides, min(floor * UNEVEN, 1 / 2))
    if (
        kind in KEEPS_IDENTITY
        or tol is not None
        or (whole.splits and whole.chosen.noise.size <= floor)
    ):
        return whole
    for frame in (scaled, given)[: 1 + (scaled is not given)]:
        sides = sides if frame is scaled else directions(frame.operators, kind)
        sizes = np.sort(np.append(*(x.sizes[x.sizes > floor * UNEVEN] for x in sides)))
        k = np.argmax(sizes[1:] / sizes[:-1]) if len(sizes) > 1 else None
        # Across a narrower gap, it may as well be the weak direction of an ill-conditioned block.
        if k is None or sizes[k + 1] < CLEAR**0.5 * sizes[k]:
            continue
        if whole.splits and sizes[k] > CLEAR * whole.chosen.noise.size:
            continue
        trimmed = attempt(frame, sides, sizes[k])
        noise = _plain_noise(trimmed, trimmed.chosen)
        # White noise fills every direction alike, and dropping it leaves the rest no noisier.
        alike = sizes[k] / UNEVEN <= noise <= sizes[0] * UNEVEN**2
        if alike and not noise > UNEVEN**2 * _plain_noise(whole, whole.chosen):
            return trimmed
    return whole


def _plain_noise(outcome: _Outcome, rung: Rung) -> float:
    """A level's noise beside operators of size 1, with only the units taken out."""
    if rung.fit.split.count == 1:
        return np.nan
    if rung.view is outcome.base:
        return rung.noise.size
    split = rung.view.frame.leave(rung.fit.split).normalized(rung.fit.problem.kind)
    return Fit(outcome.base.problem, split, least_squares=False).noise


def _is_empty(rung: Rung, j: int) -> bool:
    """Whether block j holds only noise. Heavy noise comes near real blocks, so it gets no slack."""
    block, noise = block_operators(rung.fit, j), rung.noise
    light = noise.size < LIGHT * rms(rung.fit.problem.operators)
    quiet = light or rms(block) <= noise.limit(block.size) / UNEVEN
    return quiet and not len(above_noise(block, noise))


def _with_dust_cut(rung: Rung) -> tuple[Fit, np.ndarray]:
    """Cut multiples of the identity into 1×1 blocks, where the kind allows; else mark the zeros."""
    fit, split = rung.fit, rung.fit.split
    empty = np.array([_is_empty(rung, j) for j in range(split.count)])
    if fit.problem.kind not in KEEPS_IDENTITY:
        return fit, empty
    dust = {
        int(j): Split(*[np.eye(d)] * 2, *[np.arange(d)] * 2)
        for j, d in zip(np.flatnonzero(empty), split.sizes[0][empty], strict=True)
        if d > 1
    }
    fit = evaluate(fit.problem, split.refined(dust)) if dust else fit
    return fit, np.zeros(fit.split.count, bool)


def _restored(
    outcome: _Outcome, view: View, inner: Split, classes: np.ndarray, zero: np.ndarray
) -> tuple[Split, np.ndarray]:
    """In the user's coordinates, with all zeros as 1×1 blocks while both sides last."""
    inner, outer, live = view.frame.leave(inner), outcome.outer, _live(outcome.outer)
    numbers, count = np.where(zero, -1, np.cumsum(~zero) - 1), int(np.sum(~zero))
    labels = [
        np.append(numbers[x], np.full(np.sum(y), -1))
        for x, y in zip(inner[2:], outer[2:], strict=True)
    ]
    zeros = [int(np.sum(x < 0)) for x in labels]
    for x, total in zip(labels, zeros, strict=True):
        x[x < 0] = count + np.arange(total)
    whole = Split(
        np.hstack([live.basis @ inner.basis, outer.basis[:, outer.u_labels == 1]]),
        np.vstack([inner.rows @ live.rows, outer.rows[outer.v_labels == 1]]),
        *labels,
    )
    zero_classes = len(classes) + (np.arange(max(zeros)) >= min(zeros))
    return ordered(outcome.scaled.leave(whole), np.append(classes[~zero], zero_classes))


def _findings(outcome: _Outcome, near: float | None, rng: np.random.Generator) -> Findings:
    rung, listed = outcome.chosen, []
    for each in outcome.rungs:
        fit, zero = _with_dust_cut(each)
        split, _ = _restored(outcome, each.view, fit.split, np.arange(len(zero)), zero)
        listed.append(level(split, _plain_noise(outcome, each)))
        if near is not None and (len(listed) == 1 or listed[-1].noise <= near * UNEVEN):
            rung = each
    (fit, zero), view = _with_dust_cut(rung), rung.view
    kind, exact = fit.problem.kind, rung.noise.size <= view.floor
    if len(view.frame.operators) > MOST_OPERATORS and not exact:
        everything = Problem(traceless(view.frame.operators, kind), kind)
        fit = polish(Fit(everything, fit.split, least_squares=False), view.floor)
    noise = rung.noise._replace(size=max(rung.noise.size, 0 if exact else uneven_noise(fit)))
    inner, classes = classify(fit, noise, ~zero, rng)
    error = predicted_error(fit, np.where(zero, -1, classes), rung.noise.size, view.floor, rng)
    split, classes = _restored(outcome, view, inner, classes, zero)
    return Findings(
        split,
        classes,
        _plain_noise(outcome, rung),
        tuple(listed),
        rung.next_residual,
        error,
        exact,
        classes[-1] + 1 == split.count == np.sum(~zero),
        rung.settled,
        rung.decided and not is_strongly_coupled(fit, ~zero),
    )


def search(
    operators: np.ndarray,
    kind: Kind,
    rng: np.random.Generator,
    *,
    tol: float | None = None,
    precision: Precision = DOUBLE,
    weigh: bool = False,
) -> Findings:
    """The blocks of finite operators, which must not all be zero.

    Args:
        operators: Shape (m, dim V, dim U), in double precision.
        tol: The relative size of the noise. If None it is read from the data.
        precision: How finely the operators were stored.
        weigh: Whether a small operator may hold the same noise as a large one.
    """
    if tol:
        free = _search(operators, kind, rng, None, precision, weigh, near=tol)
        # Noise is a larger share of a small operator than of the stack that a user would measure.
        if tol / CLEAR <= free.noise <= tol * CLEAR**0.5:
            return free
        forced = _search(operators, kind, rng, tol, precision, weigh)
        return forced._replace(levels=free.levels)
    return _search(operators, kind, rng, tol, precision, weigh)


def _search(
    operators: np.ndarray,
    kind: Kind,
    rng: np.random.Generator,
    tol: float | None,
    precision: Precision,
    weigh: bool,
    near: float | None = None,
) -> Findings:
    largest = np.abs(operators).max(axis=(1, 2), keepdims=True)
    nonzero = largest.ravel() > 0
    operators, largest = operators[nonzero], largest[nonzero]
    unit = operators / largest
    sizes = norms(unit)
    given = Scaled.of(unit / sizes, sizes * largest)
    # What should be zero but was computed is tiny. So is an operator in other units: that one
    # is no short difference of large numbers, and it leaves some structure as clean as it was.
    tiny = given.sizes.ravel() <= precision.arithmetic * given.sizes.max()
    cancelled = np.array([small and is_short(b) for small, b in zip(tiny, operators, strict=True)])

    def without(dropped: np.ndarray) -> _Outcome:
        kept = given._replace(operators=given.operators[~dropped], sizes=given.sizes[~dropped])
        return _climb_all(kept, kind, precision, tol, weigh, rng)

    dropped, outcome = cancelled, without(cancelled)
    if np.any(tiny & ~cancelled):
        rest = without(tiny)
        noisier = rest.splits and outcome.chosen.noise.typical > CLEAR * rest.chosen.noise.typical
        if noisier or not (outcome.splits and outcome.chosen.view is outcome.base):
            dropped, outcome = tiny, rest
    scaled, weights = outcome.scaled, np.zeros((len(nonzero), 1, 1))
    weights[np.flatnonzero(nonzero)[~dropped]] = 1 / scaled.sizes
    return _findings(outcome, near, rng)._replace(units=(scaled.left, scaled.right, weights))
