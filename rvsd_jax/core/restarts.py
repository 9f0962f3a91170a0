"""Stage 4 for the default method, which tries further starts while its fit is in doubt."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.core import verdict
from rvsd_jax.core.eigen_split import Split
from rvsd_jax.core.fit import Fit, report
from rvsd_jax.core.plan import Plan
from rvsd_jax.core.problem import Problem
from rvsd_jax.core.refine import LONG_FIT, Attempt, Stop, at_minimum, in_chunks, judged, minimize
from rvsd_jax.core.result import Decomposition
from rvsd_jax.linalg.arrays import as_key, select
from rvsd_jax.linalg.shapes import Flag, Integer, Operators, Scalar
from rvsd_jax.solvers.variable_projection import Factors

_SHORT_FIT = 60  # For restarts, and for problems too large to restart.


class Start(NamedTuple):
    """The arguments of stages 1 to 3 that differ from one start to the next."""

    key: Array | None
    passes: int | Integer = 1
    evenness: float | Scalar = 0.0


Stages = Callable[[Plan, Operators, Start], Split]


def refine_best_start(
    plan: Plan, problem: Problem, stages: Stages, key: Array | None
) -> Decomposition:
    """:func:`refine` from the split that ``stages`` give, and from others while it is in doubt."""
    found = in_chunks(_from_best_start, plan, stages)(lax.stop_gradient(problem), key)
    return report(problem, at_minimum(problem, *found))


def _numbered_start(plan: Plan, key: Array | None, number: Integer, dtype: Any) -> Start:
    """Under heavy noise each amount of whitening leads to its own fit, and the sizes scatter.

    So the starts cycle through 1, 2, 4, 8 and 16 passes, with and without equal sizes. Number 0
    is the "spectral" answer.
    """
    first = as_key(key)
    key = lax.cond(number == 0, lambda: first, lambda: jax.random.fold_in(first, number))
    evenness = (number % 3 > 0).astype(dtype) if plan.sizes is None else 0.0
    return Start(key, 1 << number % 5, evenness)


def _from_best_start(
    plan: Plan, stages: Stages, problem: Problem, key: Array | None
) -> tuple[Fit, Factors]:
    """Try starts until one is sure, or until several agree on the best fit."""
    if plan.starts == 1:
        split = stages(plan, problem.operators, Start(key))
        only = minimize(plan, problem, split, Stop(_SHORT_FIT, plan.tol))
        return judged(problem, only, jnp.asarray(True))

    @jax.jit
    def attempt(number: Integer) -> Attempt:
        start = _numbered_start(plan, key, number, problem.scale.dtype)
        stop = Stop(jnp.where(number == 0, LONG_FIT, _SHORT_FIT), plan.tol)
        return minimize(plan, problem, stages(plan, problem.operators, start), stop)

    def again(state: Any) -> Any:
        best, margins, votes, tried = state
        new = attempt(tried)
        same = jnp.abs(new.score - best.score) < 1e-3
        better = (tried == 0) | (~same & (new.score < best.score))
        margins = select(tried == 0, new.start.split.margins, margins)
        return select(better, new, best), margins, jnp.where(better, 1, votes + same), tried + 1

    def unfinished(state: Any) -> Flag:
        (start, _, _, residual, _), _, votes, tried = state
        more = verdict.worth_restarting(
            problem, start.split, start.uncertainty, residual, votes, tried
        )
        return (tried == 0) | (more & (tried < plan.starts))

    zero = jnp.int32(0)
    blank = jax.tree.map(jnp.zeros_like, attempt.eval_shape(zero))
    state = blank, blank.start.split.margins, zero, zero
    best, first, votes, _ = lax.while_loop(unfinished, again, state)
    # The thresholds on the floor and the gap hold for one pass of whitening.
    margins = best.start.split.margins._replace(floor=first.floor, gap=first.gap)
    start = best.start._replace(split=replace(best.start.split, margins=margins))
    return judged(problem, best._replace(start=start), votes > 1)
