"""The levels of the frame that explains them best, checked against the frames that rival it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rvsd_jax.discovery.attempts import Attempt, Noise, View, above_noise, best_splits, carried
from rvsd_jax.discovery.fit import evaluate
from rvsd_jax.discovery.levels import Rung, climb
from rvsd_jax.discovery.split import Split
from rvsd_jax.discovery.thresholds import CHANCE, CLEAR, UNEVEN
from rvsd_jax.discovery.verdict import chance_ratio, evidence, is_concentrated

_DECISIVE = -np.log(CHANCE)


class _Answer(NamedTuple):
    """The levels in one frame, and the odds of the first of them."""

    rungs: list[Rung]
    attempt: Attempt

    @staticmethod
    def starting_at(first: Attempt, rng: np.random.Generator) -> _Answer:
        rungs = climb(first, first.view.floor, True, rng)
        fit = rungs[0].fit
        odds = max(first.evidence, evidence(fit, first.view.floor))
        return _Answer(rungs, Attempt(first.view, fit, odds))

    @property
    def sizes(self) -> list[int]:
        return sorted(self.attempt.fit.split.sizes[0].tolist())


def _disputes(rival: Attempt, answer: Attempt) -> bool:
    """Whether another frame explains its own split as well, and sees couplings in the answer."""
    if not rival.convincing:
        return False
    try:
        there, share = carried(answer, rival.view).fit, rival.fit.problem.share
        chance = chance_ratio(there.freedom * share, rival.fit.freedom * share) / UNEVEN
        if there.noise <= max(chance * rival.fit.noise, rival.view.floor):
            return False
        return bool(carried(rival, answer.view).evidence < rival.evidence + _DECISIVE)
    except np.linalg.LinAlgError:  # The blocks run into each other there.
        return False


def levels(views: Sequence[View], tol: float | None, rng: np.random.Generator) -> list[Rung]:
    """The levels of the first view's operators, coarsest first; one block if there is none.

    Noise that is not white in a frame looks heavier there than it is, and so covers real
    couplings. Frames that are about as likely must therefore agree, or the search is undecided.
    With a tolerance, every split within it stands and no other does.
    """
    base = views[0]
    operators, unknown = base.problem.operators, Noise(0.0, 1, max(base.floor, UNEVEN * (tol or 0)))
    whole = Rung(base, evaluate(base.problem, Split.whole(operators)), unknown, np.inf, np.nan)
    if min(operators.shape[1:]) == 1 or not len(above_noise(operators, unknown)):
        return [whole]
    attempts, settled = best_splits(views if tol is None else views[:1], unknown, rng)
    if not attempts:
        return [whole._replace(settled=settled)]
    first, *rivals = attempts
    whole = whole._replace(next_residual=first.residual, settled=settled)
    if first.view is base and first.fit.noise <= unknown.floor:
        return climb(first, unknown.floor, tol is None, rng)
    if tol is not None:
        return [whole]
    if not first.plausible:
        return [whole._replace(decided=not any(x.suggestive for x in attempts))]

    leader = _Answer.starting_at(first, rng)
    others = [_Answer.starting_at(x, rng) for x in rivals if _disputes(x, leader.attempt)]
    best, *rest = sorted([leader, *others], key=lambda x: -x.attempt.evidence)
    if best.attempt.contrast > 1 / CLEAR and is_concentrated(best.attempt.fit):
        return [whole]  # The misfit is neither small nor noise, so it is a real coupling.
    if not best.attempt.convincing:  # Only the finished split need be convincing.
        return [whole._replace(decided=not best.attempt.plausible)]
    close = (x for x in rest if x.attempt.evidence > best.attempt.evidence - _DECISIVE)
    agreed = all(x.sizes == best.sizes for x in close)
    return [x._replace(decided=x.decided and agreed) for x in best.rungs]
