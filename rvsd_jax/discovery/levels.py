"""Nested splits: refine at one level of noise until nothing splits, then go on to the next."""

from typing import NamedTuple

import numpy as np

from rvsd_jax.discovery.attempts import (
    Attempt,
    Noise,
    View,
    above_noise,
    best_splits,
    cleanest_cuts,
)
from rvsd_jax.discovery.eigenspaces import components
from rvsd_jax.discovery.fit import Fit, Problem, evaluate, polish
from rvsd_jax.discovery.frames import Frame, norms, principal, traceless
from rvsd_jax.discovery.proposals import rules_out_quiet_splits
from rvsd_jax.discovery.split import Kind, Split, rms
from rvsd_jax.discovery.thresholds import CLEAR, ELEMENTS, LIGHT, ROUNDING, UNEVEN
from rvsd_jax.discovery.verdict import uneven_noise
from rvsd_jax.linalg.arrays import dagger


class Rung(NamedTuple):
    """The finest split at one level of noise."""

    view: View
    fit: Fit
    noise: Noise
    next_noise: float
    """The noise that the best further split would imply; infinite if none was proposed."""
    next_residual: float
    """The share of its block that this split leaves off, or NaN."""
    settled: bool = True
    """Whether every iteration converged."""
    decided: bool = True
    """Whether no split was too likely to reject and too unlikely to accept."""


class _Candidate(NamedTuple):
    """The best split of one block. Its bases are in the coordinates of the whole problem."""

    split: Split | None = None
    noise: float = np.inf
    residual: float = np.nan
    freedom: float = 0.0
    strength: float = 0.0
    """The size of the block's entries."""
    convincing: bool = False
    plausible: bool = False
    settled: bool = True
    refitted: bool = False
    """Whether ``noise`` is that of the whole fit."""

    def limit(self, noise: Noise, freedom: float) -> float:
        """Where heavy noise leaves no clear gap to real couplings, it must be even too."""
        heavy = noise.size * CLEAR > self.strength
        return noise._replace(size=noise.size / (UNEVEN if heavy else 1)).limit(freedom)


def block_operators(fit: Fit, j: int) -> np.ndarray:
    """What is left to split in block j, scaled to keep the noise of the whole problem."""
    u, v = (slice(*np.searchsorted(x, (j, j + 1))) for x in fit.split[2:])
    return traceless(fit.blocks[:, v, u] / fit.gains[j] ** 0.5, fit.problem.kind)


def _candidate(
    fit: Fit, j: int, noise: Noise, floor: float, rng: np.random.Generator
) -> _Candidate:
    operators, kind = block_operators(fit, j), fit.problem.kind
    if min(operators.shape[1:]) == 1 or not len(strong := above_noise(operators, noise)):
        return _Candidate()
    quiet = noise.typical * operators.shape[1] * CLEAR**2 < rms(operators)
    # One element can be so ill conditioned that noise parts its repeated eigenvalues.
    draws = range(1 if kind == "orthogonal" else 3)
    if quiet and all(rules_out_quiet_splits(strong, kind, noise.typical, rng) for _ in draws):
        return _Candidate()
    independent = principal(operators, floor)
    view = View(Frame.of(independent), Problem(independent, kind), floor)
    attempts, settled = best_splits([view], noise, rng, quiet)
    if not attempts:
        return _Candidate(settled=settled)
    attempt = attempts[0]
    inner, outer = attempt.fit.split, fit.split
    split = inner._replace(
        basis=outer.basis[:, outer.u_labels == j] @ inner.basis,
        rows=inner.rows @ outer.rows[outer.v_labels == j],
    )
    freedom = attempt.fit.freedom * view.problem.share
    return _Candidate(
        split,
        attempt.fit.noise,
        attempt.residual,
        freedom,
        rms(operators),
        attempt.convincing,
        attempt.plausible,
        settled,
    )


def has_light_split(operators: np.ndarray, kind: Kind, rng: np.random.Generator) -> bool:
    """Whether operators that are exactly one block have a further level worth listing."""
    problem = Problem(operators / rms(operators), kind)
    whole = evaluate(problem, Split.whole(operators))
    found = _candidate(whole, 0, Noise(0.0, 1, ROUNDING), ROUNDING, rng)
    return found.convincing and found.noise <= LIGHT


def _applied(view: View, fit: Fit, splits: dict[int, Split]) -> Fit:
    """The fit with some blocks split, polished as a whole."""
    outer, inner = fit.split, {}
    for j, split in splits.items():
        inner[j] = split._replace(
            basis=dagger(outer.basis[:, outer.u_labels == j]) @ split.basis,
            rows=split.rows @ np.linalg.pinv(outer.rows[outer.v_labels == j]),
        )
    return polish(evaluate(view.problem, outer.refined(inner)), view.floor / CLEAR)


def _rise(coarse: Fit, fine: Fit, floor: float) -> Noise:
    """The noise that would explain what a finer split adds to the misfit."""
    freedom = max(fine.freedom - coarse.freedom, 1)
    variance = max(fine.misfit - coarse.misfit, 0) / freedom
    return Noise(variance**0.5, freedom * fine.problem.share, floor)


class _Climber:
    """A fit that is being refined, and the best split of each of its blocks once it is known."""

    def __init__(self, view: View, fit: Fit, floor: float, rng: np.random.Generator) -> None:
        self.view, self.fit, self.floor, self.rng = view, fit, floor, rng
        self.previous = evaluate(view.problem, Split.whole(view.problem.operators))
        self.worst = fit.noise
        """The most noise that a split accepted so far has implied."""
        self.known: list[_Candidate | None] = [None] * fit.split.count
        self.rejoined = 0

    @property
    def noise(self) -> Noise:
        """Measured on the cuts of the current level alone."""
        return _rise(self.previous, self.fit, self.floor)

    def accept(self, splits: dict[int, Split], fit: Fit | None = None) -> None:
        self.fit = fit or _applied(self.view, self.fit, splits)
        self.worst = max(
            self.worst, *(x.noise for j, x in enumerate(self.known) if x and j in splits)
        )
        self.known = [
            x
            for j, known in enumerate(self.known)
            for x in ([None] * splits[j].count if j in splits else [known])
        ]

    def candidates(self) -> list[tuple[int, Split, _Candidate]]:
        """The blocks that have a split, the one with the least noise first."""
        noise = self.noise
        self.known = [
            x or _candidate(self.fit, j, noise, self.view.floor, self.rng)
            for j, x in enumerate(self.known)
        ]
        found = [(j, x.split, x) for j, x in enumerate(self.known) if x and x.split is not None]
        return sorted(found, key=lambda x: x[2].noise)

    def refine(self) -> bool:
        """Accept the splits that the noise of this level explains. Returns whether any did."""
        candidates, noise = self.candidates(), self.noise
        alone = noise._replace(size=0.0) if self.fit.least_squares else noise
        quiet = {j: split for j, split, x in candidates if x.noise <= x.limit(alone, x.freedom)}
        if quiet:
            self.accept(quiet)
            return True
        # In a least-squares fit the blocks share their noise, so only the whole fit can tell.
        for j, split, x in candidates:
            if (
                self.fit.least_squares
                and not x.refitted
                and x.noise <= noise.limit(x.freedom) * UNEVEN**2
            ):
                finer = _applied(self.view, self.fit, {j: split})
                rise = _rise(self.fit, finer, self.floor)
                self.known[j] = x._replace(noise=rise.size, refitted=True)
                if rise.size <= x.limit(noise, rise.freedom):
                    self.accept({j: split}, finer)
                    return True
        return False

    def further(self) -> list[tuple[int, Split, _Candidate]]:
        """The splits that chance does not explain, the one with the least noise first.

        A small block alone proves little. But where the noise is uneven, it may be noise too.
        """
        reach = CLEAR**0.5 * uneven_noise(self.fit)
        return [
            (j, split, x)
            for j, split, x in self.candidates()
            if x.convincing or x.noise <= min(reach, x.strength / CLEAR)
        ]

    def rejoin(self) -> bool:
        """Merge blocks that the operators couple once they are all made equally strong.

        A wide cut dilutes one weak coupling among many entries, so it may have passed. Returns
        whether any did. The merged blocks are searched again, but only so often.
        """
        fit, noise = self.fit, self.noise
        sizes = norms(fit.problem.operators)
        strong = sizes.ravel() > CLEAR**0.5 * noise.typical
        if fit.least_squares or noise.size <= noise.floor or not strong.any():
            return False
        equal = Problem(fit.problem.operators[strong] / sizes[strong], fit.problem.kind)
        limit = noise.limit(np.sum(strong) - 1, fit.split.count**2) * rms(1 / sizes[strong])
        groups = components(Fit(equal, fit.split, False).pair_noise > max(limit, 2 / CLEAR))
        if not 0 < groups.max() < fit.split.count - 1:
            return False
        merged = evaluate(fit.problem, fit.split.relabelled(groups))
        self.fit, self.rejoined = polish(merged, self.view.floor / CLEAR), self.rejoined + 1
        members = (np.flatnonzero(groups == j) for j in range(groups.max() + 1))
        fresh = None if self.rejoined < ELEMENTS else _Candidate()
        self.known = [self.known[x[0]] if len(x) == 1 else fresh for x in members]
        return True

    def retreat(self) -> bool:
        """Start again from the cleanest cuts, if the first split was no match for them.

        A weak coupling can be proposed before the true blocks are. Returns whether it was.
        """
        fit, noise = self.fit, self.noise
        if not fit.least_squares or noise.size <= noise.floor or self.rejoined:
            return False
        clean = cleanest_cuts(fit, Noise(0.0, 1, self.floor))
        if noise.size <= CLEAR**0.5 * _rise(self.previous, clean, self.floor).typical:
            return False
        self.fit, self.worst, self.rejoined = clean, clean.noise, 1
        self.known = [None] * clean.split.count
        return True

    def rung(self) -> Rung:
        known = [x for x in self.known if x]
        best = min(known, key=lambda x: x.noise)
        near = [x for x in known if x.noise <= self.noise.limit(x.freedom) * UNEVEN]
        return Rung(
            self.view,
            self.fit,
            self.noise,
            best.noise,
            best.residual,
            all(x.settled for x in known),
            not any(x.plausible for x in near),
        )


def climb(first: Attempt, floor: float, nested: bool, rng: np.random.Generator) -> list[Rung]:
    """The levels in one frame, coarsest first, from a first split.

    Args:
        floor: The noise up to which every split stands.
        nested: Whether to go on to splits with more noise than the first.
    """
    climber = _Climber(first.view, first.fit, floor, rng)
    # Real data hold weak couplings at every strength, so heavy white noise gets less leeway.
    light = LIGHT * rms(first.view.problem.operators)
    rungs: list[Rung] = []
    while True:
        while climber.refine():
            pass
        if climber.rejoin() or (not rungs and climber.retreat()):
            if rungs and climber.fit.split.count <= climber.previous.split.count:
                return rungs
            continue
        real = climber.further() if nested else []
        uneven = uneven_noise(climber.fit)
        worst = max(climber.noise.typical, climber.worst, uneven)
        leeway = np.clip(np.inf if uneven else light / worst, UNEVEN**2, CLEAR**0.5)
        if real and real[0][2].noise <= leeway * worst:
            climber.accept({real[0][0]: real[0][1]})
            continue
        rungs.append(climber.rung())
        if not real or real[0][2].noise > light:
            return rungs
        climber.previous = climber.fit
        climber.accept({real[0][0]: real[0][1]})
        climber.known = [x if x and x.split is not None else None for x in climber.known]
