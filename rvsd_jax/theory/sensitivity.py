"""How far a change in the operators moves the U_j, to first order and at finite size."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.distance import match_blocks
from rvsd_jax.core.options import Dims, Method, OwnMethod
from rvsd_jax.core.pipeline import run
from rvsd_jax.core.plan import Plan, make_plan
from rvsd_jax.core.result import Decomposition, checked
from rvsd_jax.linalg.arrays import abs2, cross, inner, is_traced, matmul, poisoned, probe, select
from rvsd_jax.linalg.checks import positive_integer
from rvsd_jax.linalg.factors import on_label
from rvsd_jax.solvers.lanczos import top_eigenvector

_EXACT_MAP = 600  # Up to this many derivatives, a map takes one for each entry of the basis.


class Sensitivity(NamedTuple):
    """A small change ε · ``worst_direction`` moves the U_j by ε · ``condition_number``."""

    condition_number: Array
    """The largest ratio of (Σ_j squared chordal distance of U_j)^½ to ‖ΔB‖_F."""
    worst_direction: Array
    """The change that attains it, with Frobenius norm 1."""
    relative: Array
    """``condition_number`` times ‖B‖_F: the error for each unit of relative noise."""


class SensitivityMap(NamedTuple):
    """How fast the U_j move with each entry, and the root sum of squares over each operator."""

    entries: Array
    operators: Array


class WorstPerturbation(NamedTuple):
    """A change in the operators, and the root of the summed squared chordal distances it causes."""

    perturbation: Array
    distance: Array


class _Jacobian(NamedTuple):
    """The derivative of the U_j, for operators scaled to norm 1."""

    result: Decomposition
    linear: Callable[[Array], Array]
    norm: Array

    def forward(self, change: Array) -> Array:
        """The part of each block's motion that leaves the block."""
        return self._across(self.linear(change))

    def backward(self, motion: Array, like: Array) -> Array:
        (change,) = jax.linear_transpose(self.linear, like)(self._across(motion).conj())
        return change.conj()

    def _across(self, moved: Array) -> Array:
        basis = self.result.u_basis
        return moved - matmul(basis, on_label(cross(basis, moved), self.result.u_labels))


def _jacobian(plan: Plan, operators: Array, key: Array | None) -> _Jacobian:
    def solve(b: Array) -> tuple[Array, Decomposition]:
        result = run(plan, b, None, None, key)
        return result.u_basis, result

    largest = lax.stop_gradient(jnp.max(jnp.abs(operators)))
    norm = largest * jnp.linalg.norm((operators / largest).ravel())
    unit = operators / jnp.where(norm > 0, norm, 1)
    _, linear, result = jax.linearize(solve, unit, has_aux=True)
    return _Jacobian(result, linear, norm)


@partial(jax.jit, static_argnums=0)
def _sensitivity(
    plan: Plan, operators: Array, key: Array | None
) -> tuple[Sensitivity, Decomposition]:
    jacobian = _jacobian(plan, operators, key)
    fixed = lax.stop_gradient(jacobian)
    start = probe(operators.shape, operators.dtype, stream=5)
    direction = top_eigenvector(lambda x: fixed.backward(fixed.forward(x), x), start)
    # At a maximum the direction's own derivative drops out, so this has the right gradient.
    motion, ok = jacobian.forward(direction), fixed.result.ok
    relative = poisoned(jnp.sqrt(inner(motion, motion)), ok)
    return Sensitivity(relative / jacobian.norm, poisoned(direction, ok), relative), fixed.result


@entry_point
@maskable
def sensitivity(
    operators: ArrayLike,
    num_blocks: int | None = None,
    *,
    dims: Dims | None = None,
    method: Method | OwnMethod = "refined",
    key: Array | None = None,
) -> Sensitivity:
    """The condition number of a method's U_j, and the change in the operators that attains it.

    Matrix-free: Lanczos iteration on the jvp and vjp of ``decompose``, whose arguments these are.
    Works under jit and vmap, and the condition number has a first derivative. If the
    decomposition fails, a plain call raises and a traced one gives NaN.
    """
    plan, (array, _, _) = make_plan(operators, num_blocks, dims, None, None, method, "auto")
    found, result = _sensitivity(plan, array, key)
    checked(result)
    return found


@partial(jax.jit, static_argnums=(0, 3))
def _map(
    plan: Plan, operators: Array, key: Array | None, samples: int | None
) -> tuple[SensitivityMap, Decomposition]:
    jacobian = _jacobian(plan, lax.stop_gradient(operators), key)
    shape, dtype = jacobian.result.u_basis.shape, operators.dtype
    size = shape[0] * shape[1]
    if samples is None and size <= _EXACT_MAP:
        motions = jnp.eye(size, dtype=dtype).reshape(size, *shape)
    else:
        motions = probe((samples or 64, *shape), dtype, stream=6) / (samples or 64) ** 0.5
    if jnp.iscomplexobj(operators):
        motions = jnp.concatenate([motions, 1j * motions]) / 2**0.5
    squares, _ = lax.scan(
        lambda total, motion: (total + abs2(jacobian.backward(motion, operators)), None),
        jnp.zeros_like(operators.real),
        motions,
    )
    scale = poisoned(1 / jacobian.norm, jacobian.result.ok)
    found = SensitivityMap(jnp.sqrt(squares) * scale, jnp.sqrt(squares.sum(axis=(1, 2))) * scale)
    return found, jacobian.result


@entry_point
def sensitivity_map(
    operators: ArrayLike,
    num_blocks: int | None = None,
    *,
    dims: Dims | None = None,
    method: Method | OwnMethod = "refined",
    key: Array | None = None,
    samples: int | None = None,
) -> SensitivityMap:
    """The sensitivity of the U_j to each entry and to each operator.

    It is exact up to dim U = 24. Beyond that, or if ``samples`` is given, it is estimated from
    that many random vjps (64 by default, for about 9% error in each entry). For complex
    operators it is the root mean square over the phase of the change.
    """
    plan, (array, _, _) = make_plan(operators, num_blocks, dims, None, None, method, "auto")
    found, result = _map(plan, array, key, samples and positive_integer("samples", samples))
    checked(result)
    return found


@partial(jax.jit, static_argnums=(0, 4))
def _worst(
    plan: Plan, operators: Array, key: Array | None, size: Array, steps: int
) -> tuple[WorstPerturbation, Decomposition]:
    import optax  # Importing optax takes half a second.

    first_order, clean = _sensitivity(plan, lax.stop_gradient(operators), key)
    radius = size * first_order.relative / first_order.condition_number

    def unit(x: Array) -> Array:
        return x / jnp.sqrt(inner(x, x))

    def moved(direction: Array) -> Array:
        result = run(plan, operators + radius * unit(direction), None, None, key)
        return jnp.sqrt(jnp.sum(match_blocks(result, clean).squared))

    optimizer = optax.chain(
        optax.normalize_by_update_norm(),
        optax.sgd(optax.cosine_decay_schedule(0.2, steps), momentum=0.5),
    )

    def step(_: Array, carry: tuple) -> tuple:
        direction, state, best = carry
        distance, gradient = jax.value_and_grad(moved)(direction)
        best = select(
            distance > best.distance, WorstPerturbation(radius * direction, distance), best
        )
        update, state = optimizer.update(-jnp.nan_to_num(gradient).conj(), state)
        return unit(direction + update), state, best

    def climb(best: WorstPerturbation, start: Array) -> tuple[WorstPerturbation, None]:
        return lax.fori_loop(0, steps, step, (start, optimizer.init(start), best))[2], None

    # The two signs agree only to first order.
    start = first_order.worst_direction
    nothing = WorstPerturbation(radius * start, 0 * radius)
    return lax.scan(climb, nothing, jnp.stack([start, -start]))[0], clean


@entry_point
def worst_perturbation(
    operators: ArrayLike,
    num_blocks: int | None = None,
    *,
    noise: ArrayLike,
    dims: Dims | None = None,
    method: Method | OwnMethod = "refined",
    key: Array | None = None,
    steps: int = 50,
) -> WorstPerturbation:
    """The change with ‖ΔB‖_F = ``noise`` · ‖B‖_F that moves the U_j furthest.

    Gradient ascent on the sphere starts from both signs of the first-order worst direction. The
    result is a local maximum, and so a lower bound on the worst case.
    """
    plan, (array, _, _) = make_plan(operators, num_blocks, dims, None, None, method, "auto")
    size = jnp.asarray(noise, array.real.dtype)
    if not is_traced(size) and not 0 < size < jnp.inf:
        raise ValueError(f"noise must be positive and finite, not {noise}")
    found, result = _worst(plan, array, key, size, positive_integer("steps", steps))
    checked(result)
    return found
