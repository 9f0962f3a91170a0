"""The "refined" method: the least-squares fit from the spectral start, and whether to trust it."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.backend import cpu
from rvsd_jax.core.adjoint import AdjointOperator
from rvsd_jax.core.evidence import weigh_evidence
from rvsd_jax.core.problem import Plan, Problem
from rvsd_jax.core.report import TRUSTED, Fit
from rvsd_jax.core.status import Margins
from rvsd_jax.core.uncertainty import predicted_errors
from rvsd_jax.core.whitening import whiten_repeatedly
from rvsd_jax.discovery.thresholds import CHANCE
from rvsd_jax.linalg.arrays import as_key, cross, dagger, epsilon, inner, matmul, safe_sqrt, select
from rvsd_jax.linalg.batching import anywhere, chunked
from rvsd_jax.linalg.factors import left_inverse, on_label, orient
from rvsd_jax.linalg.minimize import as_minimizer, levenberg_marquardt
from rvsd_jax.linalg.stacks import on_blocks, premultiply, times
from rvsd_jax.solvers.variable_projection import BlockModel, Factors

Starter = Callable[[Plan, Problem, AdjointOperator, Array | None, Any], tuple[Fit, Margins]]

_FIRST_STEPS = 300  # An ill-conditioned fit follows a long, curved valley.
_RESTART_STEPS = 60
_CERTAIN = 0.05
_LARGEST_RESIDUAL = 0.2
# Under heavy noise, each amount of whitening leads to its own start, and the sizes found scatter.
# The first start is the "spectral" answer.
_PASSES = (1, 4, 8, 3, 16, 6, 2, 5, 10, 4, 20, 3, 12, 7, 2, 30)
_EVENNESS = (0, 0, 1, 1, 1, 0, 0.4, 1, 1, 0.4, 1, 1, 1, 1, 1, 1)


class _Best(NamedTuple):
    start: Fit
    point: Factors
    converged: Array
    loss: Array
    score: Array


def _attempt(
    find: Starter, plan: Plan, problem: Problem, key: Array | None, number: Array
) -> tuple[_Best, Margins]:
    """Descend from one algebraic start."""
    if len(_passes(plan)) > 1:
        first = as_key(key)
        key = lax.cond(number == 0, lambda: first, lambda: jax.random.fold_in(first, number))
    white = whiten_repeatedly(problem.stack, jnp.asarray(_passes(plan))[number])
    evenness = jnp.asarray(_EVENNESS, problem.scale.dtype)[number] if plan.sizes is None else 0.0
    start, margins = find(plan, problem, AdjointOperator(*white), key, evenness)
    model = _model(problem.data, start)
    point = model.normalize(Factors(start.blocks, start.u_dual))
    restarts = len(_passes(plan)) > 1
    steps = jnp.where((number == 0) & restarts, _FIRST_STEPS, _RESTART_STEPS)
    point, converged, loss, _ = levenberg_marquardt(model, point, steps, plan.precision)
    # Starts may differ in their block sizes: compare them by Akaike's criterion.
    entries = jnp.sum(start.v_labels[:, None] == start.u_labels[None, :], dtype=loss.dtype)
    score = jnp.log(loss + 1e4 * epsilon(loss) ** 2) + 4 * entries / (plan.dim_u * plan.dim_v)
    return _Best(start, point, converged, loss, jnp.nan_to_num(score, nan=jnp.inf)), margins


def _passes(plan: Plan) -> tuple[int, ...]:
    return _PASSES if not plan.one_element and plan.num_blocks > 1 else _PASSES[:1]


def _model(data: Array, start: Fit) -> BlockModel:
    norm = lax.stop_gradient(jnp.sqrt(inner(data, data)))
    return BlockModel(data / norm, start.u_labels, start.v_labels)


def _search(
    find: Starter, plan: Plan, problem: Problem, key: Array | None
) -> tuple[Fit, Factors, Margins]:
    """Try starts until one is sure, or until several agree on the best fit."""
    attempt = jax.jit(partial(_attempt, find, plan, problem, key))

    def again(state: Any) -> Any:
        best, margins, votes, number = state
        new, latest = attempt(number)
        first, same = number == 0, jnp.abs(new.score - best.score) < 1e-3
        better = first | (~same & (new.score < best.score))
        votes = jnp.where(better, 1, votes + same)
        return select(better, new, best), select(first, latest, margins), votes, number + 1

    def unsure(state: Any) -> Array:
        best, _, votes, number = state
        hopeful = 2 * best.loss < jnp.where(number < 2, 1, _LARGEST_RESIDUAL**2)
        hopeful &= best.start.balance > 30 * epsilon(best.score)
        unconfirmed = (best.start.uncertainty > TRUSTED / 2) & (votes < 3)
        return (number == 0) | (hopeful & unconfirmed & (number < len(_passes(plan))))

    zero = jnp.int32(0)
    blank = jax.tree.map(jnp.zeros_like, attempt.eval_shape(zero))
    if len(_passes(plan)) == 1:
        (best, margins), confirmed = attempt(zero), jnp.asarray(True)
    else:
        best, margins, votes, _ = lax.while_loop(unsure, again, (*blank, zero, zero))
        confirmed = votes > 1
    start = best.start._replace(converged=best.converged)
    model = _model(problem.data, start)
    unjudged = start.uncertainty, start.sizes_match

    def judged() -> tuple[Array, Array]:
        """The fit's own predicted error counts if the odds favour it, however poor its start."""
        estimate = 1.5 * jnp.max(predicted_errors(model, best.point, plan.num_blocks, samples=3))
        evidence = weigh_evidence(model, best.point)
        # With few degrees of freedom, even a clear start may be chance.
        lucky = evidence.implausible & (start.uncertainty**evidence.freedom > CHANCE**2)
        clear = (start.uncertainty < TRUSTED) & ~lucky
        white = evidence.white & (2 * best.loss < _LARGEST_RESIDUAL**2)
        # Noise that is not white may lie in the worst direction, which is at most this much worse.
        estimate *= jnp.where(clear | white, 1, jnp.sqrt(evidence.freedom))
        refused = jnp.maximum(start.uncertainty, TRUSTED)
        uncertainty = jnp.where(clear | evidence.convincing, estimate, refused)
        return uncertainty, start.sizes_match | (evidence.convincing & white & confirmed)

    # Judging costs as much as several fits, so it waits until the verdict depends on it.
    doubtful = start.uncertainty > _CERTAIN * start.balance
    verdict = lax.cond(anywhere(doubtful), judged, lambda: unjudged)
    uncertainty, sizes_match = select(doubtful, verdict, unjudged)
    start = start._replace(uncertainty=uncertainty, sizes_match=sizes_match)
    return start, best.point, margins


@cache
def _batched(find: Starter, plan: Plan) -> Any:
    return chunked(
        partial(_search, find, plan), lambda problem, _: cpu.FIT_CHUNK_ENTRIES // problem.data.size
    )


def refine(find: Starter, plan: Plan, problem: Problem, key: Array | None) -> tuple[Fit, Margins]:
    """Minimise ‖data − N · blockdiag · M⁻¹‖_F. Derivatives are those of the minimiser."""
    start, point, margins = _batched(find, plan)(lax.stop_gradient(problem), key)
    data, u_labels, v_labels = problem.data, start.u_labels, start.v_labels
    model, norm = _model(data, start), lax.stop_gradient(jnp.sqrt(inner(data, data)))
    point = as_minimizer(model, point)

    left = model.linearize(point).left * norm
    u_basis = orient(dagger(left_inverse(dagger(point.rows))), u_labels)
    v_basis = orient(left, v_labels)
    on_u, on_v = matmul(point.rows, u_basis), on_label(cross(v_basis, left), v_labels)
    misfit = data - premultiply(left, times(*point))
    fit = start._replace(
        u_basis=u_basis,
        v_basis=v_basis,
        blocks=on_blocks(premultiply(on_v, times(point.blocks, on_u)), u_labels, v_labels),
        residual=safe_sqrt(inner(misfit, misfit) / inner(data, data)),
    )
    return fit, margins
