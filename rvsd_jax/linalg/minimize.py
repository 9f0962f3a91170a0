"""Least-squares polishing: Levenberg–Marquardt steps, and derivatives of the minimiser."""

from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from rvsd_jax.backend.entry import standard_promotion
from rvsd_jax.linalg.arrays import epsilon, inner, poisoned, select, tolerance
from rvsd_jax.linalg.batching import quick_first
from rvsd_jax.linalg.implicit import as_root, solve_to_rounding
from rvsd_jax.linalg.shapes import Flag, Integer, Scalar

_DERIVATIVE_STEPS = 100


class LeastSquares(Protocol):
    """A pytree that holds the data of a problem. Points and steps are pytrees too."""

    def zero_step(self, point: Any) -> Any:
        """A step of zeros."""

    def retract(self, point: Any, step: Any) -> Any:
        """A smooth chart around ``point``, which ignores any redundant part of the step."""

    def renormalize(self, point: Any) -> Any:
        """Restore exactly any normalisation that ``retract`` keeps only to first order."""

    def loss_and_gradient(self, point: Any) -> tuple[Scalar, Any]:
        """Half the squared residual, for data of norm about 1, and its gradient in the chart."""

    def solve(self, point: Any, gradient: Any, damping: Scalar, rtol: Scalar) -> Any:
        """Apply the inverse of the damped Gauss–Newton matrix, to about this accuracy."""

    def length(self, point: Any, step: Any) -> Scalar:
        """How far a step moves the answer, in relative terms."""


class Minimum(NamedTuple):
    point: Any
    converged: Flag
    loss: Scalar
    interrupted: Flag
    """Whether it ran out of steps."""


class _Proposal(NamedTuple):
    """Where a step leads."""

    point: Any
    predicted: Scalar
    """The decrease in the loss that the Gauss–Newton model predicts."""
    length: Scalar
    remaining: Scalar
    """The estimated distance from the point to the minimiser."""
    final: Flag


def _at_start(problem: LeastSquares, start: Any) -> _Proposal:
    one = jnp.ones((), jax.tree.leaves(problem.zero_step(start))[0].real.dtype)
    return _Proposal(start, one, one, one, jnp.asarray(False))


def _rounding(loss: Scalar) -> Scalar:
    return 16 * epsilon(loss) * (jnp.sqrt(loss) + epsilon(loss))


def _propose(
    problem: LeastSquares,
    point: Any,
    loss: Scalar,
    gradient: Any,
    damping: Scalar,
    previous: _Proposal,
    tol: float | Scalar,
) -> _Proposal:
    # Gauss–Newton contracts by about the size of the residual; solving finer is wasted.
    residual = jnp.sqrt(2 * loss)
    goal = jnp.maximum(tolerance(loss), tol * residual)
    needed = jnp.maximum(residual, goal / (10 * previous.remaining))
    rtol = jnp.clip(needed, jnp.maximum(4e-4, tol / 10), 0.03)
    direction = problem.solve(point, gradient, damping, rtol)
    length, predicted = problem.length(point, direction), inner(gradient, direction) / 2
    rate = jnp.clip(length / previous.length, rtol, 1)
    # Far from the minimum, most of the present residual is the start's error and not noise.
    least = jnp.sqrt(2 * jnp.maximum(loss - predicted, 0))
    accurate = length * rate <= jnp.maximum(tolerance(loss), tol * least)
    # Steps that have stopped shrinking this far down are rounding error.
    stalled = (rate == 1) & (predicted < _rounding(loss))
    moved = problem.retract(point, jax.tree.map(jnp.negative, direction))
    return _Proposal(moved, predicted, length, length * rate, accurate | stalled)


def gauss_newton(
    problem: LeastSquares, start: Any, max_steps: int | Integer, tol: float | Scalar
) -> Minimum:
    """``levenberg_marquardt`` without damping. It gives up at the first step that would need it."""
    problem, start = lax.stop_gradient((problem, start))

    def step(state: tuple[_Proposal, Scalar, Integer]) -> tuple[_Proposal, Scalar, Integer]:
        trial, before, steps = state
        loss, gradient = problem.loss_and_gradient(trial.point)
        following = _propose(problem, trial.point, loss, gradient, jnp.zeros_like(loss), trial, tol)
        return following, poisoned(loss, loss <= before + _rounding(loss)), steps + 1

    def unfinished(state: tuple[_Proposal, Scalar, Integer]) -> Flag:
        trial, loss, steps = state
        return ~trial.final & ~jnp.isnan(loss + trial.length) & (steps < max_steps)

    first = _at_start(problem, start)
    last, loss, _ = lax.while_loop(unfinished, step, (first, first.length * jnp.inf, jnp.int32(0)))
    converged = last.final & ~jnp.isnan(loss)
    return Minimum(last.point, converged, loss, ~converged)


class _State(NamedTuple):
    best: Any
    loss: Scalar
    gradient: Any
    trial: _Proposal
    damping: Scalar
    steps: Integer

    @property
    def converged(self) -> Flag:
        return self.trial.final & (self.damping < 1e-2)


def levenberg_marquardt(
    problem: LeastSquares, start: Any, max_steps: int | Integer, tol: float | Scalar
) -> Minimum:
    """Minimise from ``start``, without derivatives, to within ``tol`` times the residual.

    The result never has a larger loss than the start, beyond rounding.
    """
    problem, start = lax.stop_gradient((problem, start))

    def step(state: _State) -> _State:
        trial = state.trial
        loss, gradient = problem.loss_and_gradient(trial.point)
        rounding = _rounding(loss)
        accept = loss <= state.loss + rounding
        best, gradient = select(accept, (trial.point, gradient), (state.best, state.gradient))
        gain = (state.loss - loss + rounding) / (trial.predicted + rounding)
        damping = jnp.where(
            accept,
            state.damping * jnp.where(gain > 0.6, 0.1, jnp.where(gain > 0.25, 1, 3)),
            jnp.maximum(10 * state.damping, 1e-3),
        )
        loss = jnp.where(accept, loss, state.loss)
        trial = _propose(problem, best, loss, gradient, damping, trial, tol)
        return _State(best, loss, gradient, trial, damping, state.steps + 1)

    def unfinished(state: _State) -> Flag:
        return ~state.converged & (state.steps < max_steps) & (state.damping < 1e4)

    first, zero = _at_start(problem, start), problem.zero_step(start)
    state = _State(start, first.length * jnp.inf, zero, first, 0 * first.length, jnp.int32(0))
    state = lax.while_loop(unfinished, step, state)
    # Under heavy noise the last digits come slowly, long after they have stopped mattering.
    close = (state.damping < 1) & (state.trial.length < 0.03 * jnp.sqrt(2 * state.loss))
    point = select(state.converged, state.trial.point, state.best)
    return Minimum(
        point, state.converged | close, state.loss, ~state.converged & (state.steps == max_steps)
    )


@jax.custom_jvp
def as_minimizer(problem: LeastSquares, point: Any, quick: LeastSquares | None = None) -> Any:
    """Return a known minimiser, with its derivatives in the problem's data.

    ``quick`` is the same problem with a cheaper ``solve`` that may give NaN, for batches.
    """
    return point


def _chart(problem: LeastSquares, point: Any, step: Any) -> Any:
    return problem.renormalize(problem.retract(point, step))


def _gradient_at(problem: LeastSquares, point: Any, step: Any) -> Any:
    return problem.loss_and_gradient(_chart(problem, point, step))[1]


def _newton_step(problem: LeastSquares, guide: LeastSquares, point: Any, b: Any) -> Any:
    """Invert the Hessian, with the Gauss–Newton matrix of ``guide`` as the preconditioner."""
    zero = problem.zero_step(point)
    one = jnp.ones((), jax.tree.leaves(zero)[0].real.dtype)
    _, hessian = jax.linearize(partial(_gradient_at, problem, point), zero)
    return solve_to_rounding(
        hessian, b, lambda r: guide.solve(point, r, 0 * one, 1e-3 * one), _DERIVATIVE_STEPS
    )


def _try_newton_step(*args: Any) -> tuple[Any, Flag]:
    step = _newton_step(*args)
    return step, jnp.isfinite(inner(step, step))


_sure_newton_step = quick_first(
    _try_newton_step, lambda problem, _, point, b: _newton_step(problem, problem, point, b)
)


@as_minimizer.defjvp
@standard_promotion
def _as_minimizer_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    fixed, point, quick = lax.stop_gradient(primals)

    def solve(_: Any, b: Any) -> Any:
        if quick is None:
            return _newton_step(fixed, fixed, point, b)
        return _sure_newton_step(fixed, quick, point, b)

    def minimizer(problem: LeastSquares) -> Any:
        root = as_root(partial(_gradient_at, problem, point), fixed.zero_step(point), solve)
        return _chart(problem, point, root)

    return jax.jvp(minimizer, primals[:1], tangents[:1])
