"""Least-squares polishing: Levenberg–Marquardt steps, and derivatives of the minimiser."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from rvsd_jax.backend.entry import standard_promotion
from rvsd_jax.linalg.arrays import add_scaled, epsilon, inner, select, tolerance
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


class _State(NamedTuple):
    best: Any
    loss: Scalar
    gradient: Any
    trial: Any
    predicted: Scalar
    """The decrease in the loss that the Gauss–Newton model predicts for the trial point."""
    damping: Scalar
    length: Scalar
    remaining: Scalar
    """The estimated distance from the trial point to the minimiser."""
    converged: Flag
    steps: Integer


def levenberg_marquardt(
    problem: LeastSquares, start: Any, max_steps: int | Integer, tol: float | Scalar
) -> Minimum:
    """Minimise from ``start``, without derivatives, to within ``tol`` times the residual.

    The result never has a larger loss than the start, beyond rounding.
    """
    problem, start = lax.stop_gradient((problem, start))
    zero = problem.zero_step(start)
    like = jax.tree.leaves(zero)[0]
    eps = epsilon(like)

    def step(state: _State) -> _State:
        loss, gradient = problem.loss_and_gradient(state.trial)
        rounding = 16 * eps * (jnp.sqrt(loss) + eps)
        accept = loss <= state.loss + rounding
        best, gradient = select(accept, (state.trial, gradient), (state.best, state.gradient))
        gain = (state.loss - loss + rounding) / (state.predicted + rounding)
        damping = jnp.where(
            accept,
            state.damping * jnp.where(gain > 0.6, 0.1, jnp.where(gain > 0.25, 1, 3)),
            jnp.maximum(10 * state.damping, 1e-3),
        )
        loss = jnp.where(accept, loss, state.loss)
        # Gauss–Newton contracts by about the size of the residual; solving finer is wasted.
        residual = jnp.sqrt(2 * loss)
        goal = jnp.maximum(tolerance(like), tol * residual)
        needed = jnp.maximum(residual, goal / (10 * state.remaining))
        rtol = jnp.clip(needed, jnp.maximum(4e-4, tol / 10), 0.03)
        direction = problem.solve(best, gradient, damping, rtol)
        length, predicted = problem.length(best, direction), inner(gradient, direction) / 2
        rate = jnp.clip(length / state.length, rtol, 1)
        # Far from the minimum, most of the present residual is the start's error and not noise.
        least = jnp.sqrt(2 * jnp.maximum(loss - predicted, 0))
        accurate = length * rate <= jnp.maximum(tolerance(like), tol * least)
        # Steps that have stopped shrinking this far down are rounding error.
        stalled = (rate == 1) & (predicted < rounding)
        converged = (damping < 1e-2) & (accurate | stalled)
        return _State(
            best=best,
            loss=loss,
            gradient=gradient,
            trial=problem.retract(best, add_scaled(zero, -1, direction)),
            predicted=predicted,
            damping=damping,
            length=length,
            remaining=length * rate,
            converged=converged,
            steps=state.steps + 1,
        )

    def unfinished(state: _State) -> Flag:
        return ~state.converged & (state.steps < max_steps) & (state.damping < 1e4)

    one = jnp.ones((), like.real.dtype)
    state = _State(
        start, one * jnp.inf, zero, start, one, 0 * one, one, one, jnp.asarray(False), jnp.int32(0)
    )
    state = lax.while_loop(unfinished, step, state)
    # Under heavy noise the last digits come slowly, long after they have stopped mattering.
    close = (state.damping < 1) & (state.length < 0.03 * jnp.sqrt(2 * state.loss))
    point = select(state.converged, state.trial, state.best)
    return Minimum(
        point, state.converged | close, state.loss, ~state.converged & (state.steps == max_steps)
    )


@jax.custom_jvp
def as_minimizer(problem: LeastSquares, point: Any) -> Any:
    """Return a known minimiser, with its derivatives in the problem's data."""
    return point


@as_minimizer.defjvp
@standard_promotion
def _as_minimizer_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    fixed, point = lax.stop_gradient(primals)
    zero = fixed.zero_step(point)
    one = jnp.ones((), jax.tree.leaves(zero)[0].real.dtype)

    def solve(hessian: Any, b: Any) -> Any:
        return solve_to_rounding(
            hessian, b, lambda r: fixed.solve(point, r, 0 * one, 1e-3 * one), _DERIVATIVE_STEPS
        )

    def minimizer(problem: LeastSquares) -> Any:
        def chart(step: Any) -> Any:
            return problem.renormalize(problem.retract(point, step))

        return chart(as_root(lambda step: problem.loss_and_gradient(chart(step))[1], zero, solve))

    return jax.jvp(minimizer, primals[:1], tangents[:1])
