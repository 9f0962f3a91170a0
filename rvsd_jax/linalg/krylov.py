"""Conjugate gradients, as a solver and as a polynomial filter."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rvsd_jax.linalg.arrays import add_scaled, inner, safe_divide
from rvsd_jax.linalg.batching import anywhere


class Iterate(NamedTuple):
    """The state of conjugate gradients; ``size`` is the squared preconditioned residual."""

    x: Any
    residual: Any
    direction: Any
    size: Array
    steps: Array


def _step(
    apply: Callable[[Any], Any],
    precondition: Callable[[Any], Any] | None,
    state: Iterate,
    active: Array | bool = True,
) -> Iterate:
    image = apply(state.direction)
    length = safe_divide(state.size * active, jnp.maximum(inner(state.direction, image), 0))
    residual = add_scaled(state.residual, -length, image)
    smoothed = residual if precondition is None else precondition(residual)
    size = inner(residual, smoothed)
    # Polak–Ribière, which tolerates a preconditioner that is itself inexact.
    memory = size if precondition is None else -length * inner(image, smoothed)
    return Iterate(
        x=add_scaled(state.x, length, state.direction),
        residual=residual,
        direction=add_scaled(smoothed, safe_divide(memory * active, state.size), state.direction),
        size=jnp.where(length > 0, size, state.size * ~jnp.asarray(active)),
        steps=state.steps + 1,
    )


def conjugate_gradients[Tree](
    apply: Callable[[Tree], Tree],
    b: Tree,
    *,
    precondition: Callable[[Tree], Tree] | None = None,
    guess: Tree | None = None,
    rtol: Array | float,
    max_steps: Array | int,
) -> tuple[Tree, Array]:
    """Solve a positive definite system; return x and the relative residual reached.

    The iteration ends early at a direction of zero or negative curvature.
    """
    # Unit scale keeps squares in range whatever the size of a tangent.
    scale = jnp.max(jnp.stack([jnp.max(jnp.abs(x)) for x in jax.tree.leaves(b)]))
    b, guess = jax.tree.map(lambda x: safe_divide(x, scale), (b, guess))
    direction = b if precondition is None else precondition(b)
    start = inner(b, direction)
    first = Iterate(jax.tree.map(jnp.zeros_like, b), b, direction, start, jnp.int32(0))
    if guess is not None:
        residual = add_scaled(b, -1, apply(guess))
        direction = residual if precondition is None else precondition(residual)
        first = Iterate(guess, residual, direction, inner(residual, direction), first.steps)

    def active(state: Iterate) -> Array:
        return (state.size > rtol**2 * start) & (state.steps < max_steps)

    # In a batch, a finished solve takes steps of length 0, which is cheaper than masking it.
    end = lax.while_loop(
        lambda state: anywhere(active(state)),
        lambda state: _step(apply, precondition, state, active(state)),
        first,
    )
    remaining = jnp.sqrt(jnp.abs(safe_divide(end.size, start)))
    return jax.tree.map(lambda x: x * scale, end.x), remaining


class Filtered(NamedTuple):
    """The squared norm of a filtered x, and its energy xᴴ H x now and one step earlier."""

    norm: Array
    energy: Array
    previous: Array
    steps: Array

    @property
    def quotient(self) -> Array:
        """The Rayleigh quotient."""
        return safe_divide(self.energy, self.norm)


def filter_null(
    apply: Callable[[Array], Array], x: Array, proceed: Callable[[Filtered], Array]
) -> tuple[Array, Filtered]:
    """Damp all of ``x`` but its part in the null space of a positive semidefinite map H.

    This is conjugate gradients on H x = 0: the best polynomial filter with value 1 at 0, for
    whatever spectrum H has. Left to run, it also removes components that are only nearly null,
    so ``proceed`` must say when to stop.
    """

    def measure(state: Iterate, previous: Array) -> tuple[Iterate, Filtered]:
        energy = -inner(state.x, state.residual)
        return state, Filtered(inner(state.x, state.x), energy, previous, state.steps)

    residual = -apply(x)
    size = inner(residual, residual)
    state, report = lax.while_loop(
        lambda carry: proceed(carry[1]) & (carry[0].size > 0),
        lambda carry: measure(_step(apply, None, carry[0]), carry[1].energy),
        measure(Iterate(x, residual, residual, size, jnp.int32(0)), size + jnp.inf),
    )
    return state.x, report
