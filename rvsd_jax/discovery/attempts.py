"""The best split of one block: fit each proposal in each frame, and weigh its evidence."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rvsd_jax.discovery.eigenspaces import components, strongest_links
from rvsd_jax.discovery.fit import Fit, Problem, evaluate, polish
from rvsd_jax.discovery.frames import Frame, principal
from rvsd_jax.discovery.proposals import Proposer
from rvsd_jax.discovery.split import Split, rms
from rvsd_jax.discovery.thresholds import CHANCE, CLEAR, LARGEST_NOISE, LIGHT, UNEVEN
from rvsd_jax.discovery.verdict import chance_ratio, evidence, is_collapsed, is_even, is_two_sided


class View(NamedTuple):
    """A frame in which the noise may be white, and the size of rounding in it."""

    frame: Frame
    problem: Problem
    floor: float
    even: bool = False
    """Whether the frame is only right if the misfit is alike in all operators."""


class Attempt(NamedTuple):
    """A fitted split, and the logarithm of the odds that it is real."""

    view: View
    fit: Fit
    evidence: float

    @property
    def contrast(self) -> float:
        """The noise over the size of the operators."""
        return self.fit.noise / rms(self.fit.problem.operators)

    @property
    def residual(self) -> float:
        """The share of the operators that lies off the blocks."""
        return self.fit.misfit**0.5 / float(np.linalg.norm(self.fit.problem.operators))

    @property
    def convincing(self) -> bool:
        return self.evidence > -math.log(CHANCE) and self.contrast < LARGEST_NOISE

    @property
    def basis_entries(self) -> float:
        """How many numbers were fitted to part the blocks."""
        turns = self.fit.problem.absorbed(self.fit.split) * self.fit.problem.share
        return float(turns.sum() - np.trace(turns))

    @property
    def plausible(self) -> bool:
        """Whether it would be convincing if its bases had cost less: too likely to dismiss."""
        return self._replace(evidence=self.evidence + self.basis_entries / 2).convincing

    @property
    def suggestive(self) -> bool:
        """Whether it is clean, and only the cost of its bases keeps the odds below even.

        Few or ill-conditioned operators have such splits with and without blocks.
        """
        return self.contrast < 1 / CLEAR and self.evidence + self.basis_entries > 0


class Noise(NamedTuple):
    """A level of noise, and the degrees of freedom that it was measured with."""

    size: float
    freedom: float
    floor: float
    """Rounding, or the user's tolerance."""

    def limit(self, freedom: float, tries: float = 1) -> float:
        """The largest estimate with these degrees of freedom that is still of this level."""
        return max(self.floor, self.size * chance_ratio(freedom, self.freedom, tries))

    @property
    def typical(self) -> float:
        return max(self.floor, self.size)


def above_noise(operators: np.ndarray, noise: Noise) -> np.ndarray:
    """The orthogonal combinations of the operators that noise of this level does not reach."""
    m, entries = len(operators), operators[0].size
    return principal(operators, noise.limit(entries) * (1 + (m / entries) ** 0.5))


def cleanest_cuts(fit: Fit, noise: Noise) -> Fit:
    """Keep the cuts that are as clean as the cleanest, so that levels are met in order."""
    couplings, count = fit.pair_noise, fit.split.count
    freedom = (
        2 * fit.problem.share * fit.problem.freedom(fit.split)[~np.eye(count, dtype=bool)].min()
    )
    weakest = strongest_links(couplings)[0]
    limit = max(noise.limit(freedom, count**2), weakest * chance_ratio(freedom, 1 / CHANCE))
    groups = components(couplings > limit)
    if groups.max() + 1 == count:
        return fit
    return polish(evaluate(fit.problem, fit.split.relabelled(groups)), noise.floor)


def _weighed(view: View, fit: Fit) -> Attempt:
    like_noise = is_two_sided(fit) and (is_even(fit) or not view.even)
    return Attempt(view, fit, evidence(fit, view.floor) if like_noise else -np.inf)


def _attempt(view: View, start: Split, noise: Noise, hopeful: bool) -> Attempt | None:
    try:
        rough = fit = evaluate(view.problem, start)
        if hopeful:
            fit = cleanest_cuts(polish(fit, view.floor / CLEAR), noise)
        if is_collapsed(fit, noise.typical):
            # Copies of a block drift together, but gain no more by it than noise gives.
            as_good = rough.noise <= UNEVEN**2 * min(fit.noise, noise.typical)
            if not as_good or is_collapsed(rough, noise.typical):
                return None
            fit = rough
    except np.linalg.LinAlgError:  # So collapsed that its bases are singular.
        return None
    return _weighed(view, fit)


def carried(attempt: Attempt, view: View) -> Attempt:
    """The same blocks, fitted in another frame."""
    split = view.frame.enter(attempt.view.frame.leave(attempt.fit.split))
    return _weighed(view, polish(evaluate(view.problem, split), view.floor / CLEAR))


def _ranked(found: list[Attempt], new: Attempt) -> list[Attempt]:
    """The likeliest attempt of each view, likeliest first."""
    best = {id(x.view): x for x in sorted([new, *found[::-1]], key=lambda x: x.evidence)}
    return sorted(best.values(), key=lambda x: -x.evidence)


def best_splits(
    views: Sequence[View], noise: Noise, rng: np.random.Generator, quiet: bool = False
) -> tuple[list[Attempt], bool]:
    """The likeliest split in each view, likeliest first. A clear one ends the search.

    Also returns whether the proposals were complete. With ``quiet``, splits under heavy noise
    are not wanted.
    """
    base, settled = views[0], True
    found: list[Attempt] = []
    rotation = base.problem.kind == "orthogonal"
    one_angle = rotation and base.problem.pairs.dim_u == 2  # One optimum.
    # Inside a level of light noise, a split that leaves far more may be a real coupling.
    level = noise.size / rms(base.problem.operators)
    light = noise.size > noise.floor and level < LIGHT
    enough = max(LIGHT / UNEVEN, UNEVEN**2 * level) if light else 1 / CLEAR
    reach = LARGEST_NOISE / 2 if light and rotation else 2 * LARGEST_NOISE
    for source in (view for view in views if view is base or view.even):
        operators = above_noise(source.problem.operators, noise)
        most_noise = 2 / CLEAR if quiet else np.inf
        proposer = Proposer(operators, base.problem.kind, noise.typical, rng, most_noise)
        for frame, start in proposer:
            split = frame.leave(start.split)
            for view in views if source is base else [source]:
                moved = split if view is source else view.frame.enter(split)
                # A least-squares fit can recover from almost any start.
                hopeful = start.noise < reach or view.problem.has_least_squares or one_angle
                attempt = _attempt(view, moved, noise, hopeful)
                if attempt is None:
                    continue
                if view is base and attempt.fit.noise <= noise.floor:
                    return [attempt], True
                split = attempt.fit.split if view is source else split
                found = _ranked(found, attempt)
            # Any cut through a weak block leaves little, but not in the frame that made it strong.
            clear = start.noise**2 < 1 / CLEAR
            if found and (
                one_angle or (clear and found[0].convincing and found[0].contrast < enough)
            ):
                return found, True
        settled = settled and proposer.settled
    return found, settled
