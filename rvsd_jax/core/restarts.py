"""Stage 4 for the default method, which tries further starts while its fit is in doubt."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.backend.cpu import DENSE_UP_TO
from rvsd_jax.core import verdict
from rvsd_jax.core.eigen_split import Split
from rvsd_jax.core.plan import Plan
from rvsd_jax.core.problem import Problem
from rvsd_jax.core.refine import LONG_FIT, Attempt, Candidate, Stop, candidate, minimize
from rvsd_jax.linalg.arrays import select
from rvsd_jax.linalg.batching import anywhere, quick_first
from rvsd_jax.linalg.shapes import Flag, Integer, Operators, Scalar

_QUICK_FIT = 16
_SHORT_FIT = 60  # For restarts, and for large problems.


class Start(NamedTuple):
    """The arguments of stages 1 to 3 that differ from one start to the next."""

    key: Array
    passes: int | Integer = 1
    evenness: float | Scalar = 0.0
    escalate: bool = True


Stages = Callable[[Plan, Operators, Start], Split]


def _numbered_start(plan: Plan, first: Array, number: Integer, dtype: Any) -> Start:
    """Under heavy noise each amount of whitening leads to its own fit, and the sizes scatter.

    So the starts cycle through 1, 2, 4, 8 and 16 passes, with and without equal sizes. Number 0
    is the "spectral" answer. The sizes of a large problem's blocks are seldom all equal.
    """
    key = lax.cond(number == 0, lambda: first, lambda: jax.random.fold_in(first, number))
    even = number % 3 > 0 if plan.dim_u <= DENSE_UP_TO else number % 4 == 3
    evenness = even.astype(dtype) if plan.sizes is None else 0.0
    return Start(key, 1 << number % 5, evenness)


def _from_first_start(
    plan: Plan, stages: Stages, problem: Problem, key: Array
) -> tuple[Candidate, Flag]:
    """Most problems need one start, and steps in single precision. Says if this is one of them."""
    split = stages(plan, problem.operators, Start(key, escalate=False))
    sure = split.converged & verdict.is_clear(verdict.split_uncertainty(problem, split))
    only = minimize(plan, problem, split, Stop(_QUICK_FIT * sure, plan.tol), patient=False)
    return candidate(problem, only, jnp.asarray(plan.starts == 1)), only.converged


def _from_best_start(plan: Plan, stages: Stages, problem: Problem, key: Array) -> Candidate:
    """Try starts until one is sure, or until several agree on the best fit."""
    if plan.starts == 1:
        split = stages(plan, problem.operators, Start(key))
        only = minimize(plan, problem, split, Stop(_SHORT_FIT, plan.tol))
        return candidate(problem, only, jnp.asarray(True))

    # If the first start has a solver of its own, the numbered ones come after it.
    own = int(plan.for_restarts != plan)

    def numbered(number: Integer) -> Split:
        start = _numbered_start(plan, key, number, problem.scale.dtype)
        return stages(plan.for_restarts, problem.operators, start)

    @jax.jit
    def attempt(tried: Integer) -> Attempt:
        if own:
            first = partial(stages, plan, problem.operators, Start(key))
            start = lax.cond(anywhere(tried == 0), first, lambda: numbered(tried - 1))
        else:
            start = numbered(tried)
        steps = jnp.where((tried == 0) & (plan.solver != "element"), LONG_FIT, _SHORT_FIT)
        return minimize(plan, problem, start, Stop(steps, plan.tol))

    def again(state: Any) -> Any:
        best, margins, votes, tried = state
        new = attempt(tried)
        same = jnp.abs(new.score - best.score) < 1e-3
        better = (tried == 0) | (~same & (new.score < best.score))
        margins = select(tried <= own, new.split.margins, margins)
        return select(better, new, best), margins, jnp.where(better, 1, votes + same), tried + 1

    def unfinished(state: Any) -> Flag:
        (split, uncertainty, _, _, residual, _), _, votes, tried = state
        # However badly a solver of its own has done, that says nothing of the others.
        residual = jnp.where(tried <= own, 0, residual)
        more = verdict.worth_restarting(problem, split, uncertainty, residual, votes, tried - own)
        return (tried == 0) | (more & (tried < plan.starts))

    zero = jnp.int32(0)
    blank = jax.tree.map(jnp.zeros_like, attempt.eval_shape(zero))
    state = blank, blank.split.margins, zero, zero
    best, first, votes, _ = lax.while_loop(unfinished, again, state)
    # The thresholds on the floor and the gap hold for one pass of whitening.
    margins = best.split.margins._replace(
        floor=first.floor, gap=first.gap, of_blocks=first.of_blocks
    )
    best = best._replace(split=replace(best.split, margins=margins))
    found = candidate(problem, best, votes > 1)
    if plan.dim_u <= DENSE_UP_TO:
        return found
    # Unless it is examined, the fit keeps the uncertainty of its start.
    stands = found.repeated | ~verdict.needs_a_second(best.uncertainty, best.residual)
    return found._replace(doubtful=found.doubtful & stands)


best_of_starts = quick_first(_from_first_start, _from_best_start)
"""The best fit from the splits that ``stages`` give. Takes (plan, stages, problem, key)."""
