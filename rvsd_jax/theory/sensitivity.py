"""How far a change in the operators, or in U and V, moves the U_j: to first order, and beyond."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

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
from rvsd_jax.linalg.no_derivative import first_derivative_only, no_derivative
from rvsd_jax.linalg.shapes import Matrix, Operators, Scalar, Vector
from rvsd_jax.solvers.lanczos import top_eigenvector

_EXACT_MAP = 600  # Up to this many derivatives, a map takes one for each entry of the basis.
_INPUTS = "operators", "domain", "codomain"


class Sensitivity(NamedTuple):
    """Adding ε times the three ``worst_`` arrays moves the U_j by ε · ``condition_number``.

    Attributes:
        condition_number: The largest ratio of (Σ_j squared chordal distance of U_j)^½ to ‖ΔB‖_F.
            A change in a domain or codomain counts as one of the same relative size in B.
        worst_direction: Shape (m, dim V, dim U). The change in the operators that attains it,
            with Frobenius norm 1 if only they are noisy.
        relative: ``condition_number`` times ‖B‖_F: the error for each unit of relative noise.
        worst_domain: The change in the ``domain`` that goes with it, or None.
        worst_codomain: The change in the ``codomain``, or None.
    """

    condition_number: Scalar
    worst_direction: Operators
    relative: Scalar
    worst_domain: Matrix | None = None
    worst_codomain: Matrix | None = None


class SensitivityMap(NamedTuple):
    """How fast the U_j move with each entry.

    Attributes:
        entries: Shape (m, dim V, dim U), for each entry of the operators.
        operators: Shape (m,). The root sum of squares over each operator.
        domain: For each entry of the ``domain``, or None.
        codomain: For each entry of the ``codomain``, or None.
    """

    entries: Float[Array, "m v u"]
    operators: Float[Array, " m"]
    domain: Float[Array, "rows_u _columns"] | None = None
    codomain: Float[Array, "rows_v _columns"] | None = None


class WorstPerturbation(NamedTuple):
    """A change in the input, and how far it moves the U_j.

    Attributes:
        perturbation: Shape (m, dim V, dim U). The change in the operators.
        distance: The root of the summed squared chordal distances.
        domain: The change in the ``domain``, or None.
        codomain: The change in the ``codomain``, or None.
    """

    perturbation: Operators
    distance: Scalar
    domain: Matrix | None = None
    codomain: Matrix | None = None


class _Setup(NamedTuple):
    """What is static: the plan, and whether each of the three inputs is noisy."""

    plan: Plan
    noisy: tuple[bool, ...]


def _setup(
    arrays: tuple[Any, Any, Any], count: Any, dims: Any, method: Any, noisy: Sequence[str] | None
) -> tuple[_Setup, tuple[Any, ...]]:
    plan, arrays = make_plan(arrays[0], count, dims, arrays[1], arrays[2], method, "auto")
    given = [name for name, x in zip(_INPUTS, arrays, strict=True) if x is not None]
    names = given if noisy is None else [noisy] if isinstance(noisy, str) else list(noisy)
    if not names or not set(names) <= set(given):
        raise ValueError(f"noisy must name some of the inputs given, {given}, not {noisy!r}")
    return _Setup(plan, tuple(name in names for name in _INPUTS)), arrays


class _Inputs:
    """The inputs at norm 1. A change in the noisy ones is one flat vector."""

    def __init__(self, setup: _Setup, arrays: tuple[Any, ...], key: Array | None) -> None:
        def norm(x: Array) -> Scalar:
            largest = lax.stop_gradient(jnp.max(jnp.abs(x)))
            return largest * jnp.linalg.norm((x / largest).ravel())

        self.setup, self.key, self.norms = setup, key, jax.tree.map(norm, arrays)
        self.units = jax.tree.map(lambda x, y: x / jnp.where(y > 0, y, 1), arrays, self.norms)
        self.sizes = [
            x.size if varies else 0 for x, varies in zip(arrays, setup.noisy, strict=True)
        ]
        self.zero = jnp.zeros(sum(self.sizes), jnp.result_type(*jax.tree.leaves(arrays)))

    def split(self, change: Vector) -> tuple[Any, ...]:
        """The change in each input: zeros if it is not noisy, and None if it was not given."""

        def shaped(part: Vector, shape: tuple[int, ...]) -> Array:
            return part.reshape(shape) if part.size else jnp.zeros(shape, part.dtype)

        parts = zip(self.units, jnp.split(change, np.cumsum(self.sizes)[:-1]), strict=True)
        return tuple(None if x is None else shaped(part, x.shape) for x, part in parts)

    def unscaled(self, change: Vector) -> tuple[Any, ...]:
        """The same, in the units of the caller's arrays."""
        return jax.tree.map(jnp.multiply, self.split(change), self.norms)

    def decompose(self, change: Vector) -> Decomposition:
        operators, domain, codomain = jax.tree.map(jnp.add, self.units, self.split(change))
        return run(self.setup.plan, operators, domain, codomain, self.key)


class _Jacobian(NamedTuple):
    """The derivative of the U_j in the flat change."""

    result: Decomposition
    linear: Callable[[Vector], Matrix]

    @staticmethod
    def of(inputs: _Inputs) -> _Jacobian:
        def solve(change: Vector) -> tuple[Matrix, Decomposition]:
            result = inputs.decompose(change)
            return result.u_basis, result

        _, linear, result = jax.linearize(solve, inputs.zero, has_aux=True)
        return _Jacobian(result, linear)

    def forward(self, change: Vector) -> Matrix:
        """The part of each block's motion that leaves the block."""
        return self._across(self.linear(change))

    def backward(self, motion: Matrix, like: Vector) -> Vector:
        (change,) = jax.linear_transpose(self.linear, like)(self._across(motion).conj())
        return change.conj()

    def _across(self, moved: Matrix) -> Matrix:
        basis = self.result.u_basis
        return moved - matmul(basis, on_label(cross(basis, moved), self.result.u_labels))


def _first_order(inputs: _Inputs) -> tuple[Scalar, Vector, Decomposition]:
    """The relative condition number, the flat unit change that attains it, and the result."""
    jacobian = _Jacobian.of(inputs)
    fixed = lax.stop_gradient(jacobian)
    start = probe(inputs.zero.shape, inputs.zero.dtype, stream=5)
    direction = top_eigenvector(lambda x: fixed.backward(fixed.forward(x), x), start)
    # At a maximum the direction's own derivative drops out, so this has the right gradient.
    motion, ok = jacobian.forward(direction), fixed.result.ok
    return poisoned(jnp.sqrt(inner(motion, motion)), ok), poisoned(direction, ok), fixed.result


@partial(jax.jit, static_argnums=0)
def _sensitivity(
    setup: _Setup, arrays: Any, key: Array | None
) -> tuple[Sensitivity, Decomposition]:
    inputs = _Inputs(setup, arrays, key)
    relative, direction, result = _first_order(inputs)
    relative, norm = first_derivative_only("the condition number", relative), inputs.norms[0]
    worst = no_derivative("the worst direction", inputs.unscaled(direction / norm), arrays)
    return Sensitivity(relative / norm, worst[0], relative, *worst[1:]), result


@entry_point
@maskable
def sensitivity(
    operators: ArrayLike,
    num_blocks: int | None = None,
    *,
    dims: Dims | None = None,
    domain: ArrayLike | None = None,
    codomain: ArrayLike | None = None,
    noisy: Sequence[str] | None = None,
    method: Method | OwnMethod = "refined",
    key: Array | None = None,
) -> Sensitivity:
    """The condition number of a method's U_j, and the change in the input that attains it.

    Matrix-free: Lanczos iteration on the jvp and vjp of ``decompose``. Works under jit and vmap,
    and the condition number has a first derivative. If the decomposition fails, a plain call
    raises and a traced one gives NaN.

    Args:
        operators: Shape (m, dim V, dim U), real or complex.
        num_blocks, dims, domain, codomain, method, key: As in :func:`decompose`.
        noisy: Which of "operators", "domain" and "codomain" may change; None for all that are
            given. The noise is the root sum of squares of their relative Frobenius changes.

    Returns:
        A :class:`Sensitivity`: two scalars, and a worst change shaped like each input.

    >>> import rvsd_jax as rv
    >>> truth = rv.planted(jax.random.key(0), dims=(1, 2), kappa=10)
    >>> found = sensitivity(truth.clean, 2, method="published")
    >>> found.worst_direction.shape, bool(1 < found.relative < 1000)
    ((5, 3, 3), True)
    """
    setup, arrays = _setup((operators, domain, codomain), num_blocks, dims, method, noisy)
    found, result = _sensitivity(setup, arrays, key)
    checked(result)
    return found


@partial(jax.jit, static_argnums=(0, 3))
def _map(
    setup: _Setup, arrays: Any, key: Array | None, samples: int | None
) -> tuple[SensitivityMap, Decomposition]:
    inputs = _Inputs(setup, lax.stop_gradient(arrays), key)
    jacobian, zero = _Jacobian.of(inputs), inputs.zero
    shape = jacobian.result.u_basis.shape
    size = shape[0] * shape[1]
    if samples is None and size <= _EXACT_MAP:
        motions = jnp.eye(size, dtype=zero.dtype).reshape(size, *shape)
    else:
        motions = probe((samples or 64, *shape), zero.dtype, stream=6) / (samples or 64) ** 0.5
    if jnp.iscomplexobj(zero):
        motions = jnp.concatenate([motions, 1j * motions]) / 2**0.5
    squares, _ = lax.scan(
        lambda total, motion: (total + abs2(jacobian.backward(motion, zero)), None),
        zero.real,
        motions,
    )
    rates = inputs.split(poisoned(jnp.sqrt(squares), jacobian.result.ok))
    entries, *spaces = jax.tree.map(jnp.divide, rates, inputs.norms)
    each = jnp.sqrt(jnp.sum(rates[0] ** 2, axis=(1, 2))) / inputs.norms[0]
    found = SensitivityMap(entries, each, *spaces)
    return no_derivative("sensitivity_map", found, arrays), jacobian.result


@entry_point
def sensitivity_map(
    operators: ArrayLike,
    num_blocks: int | None = None,
    *,
    dims: Dims | None = None,
    domain: ArrayLike | None = None,
    codomain: ArrayLike | None = None,
    method: Method | OwnMethod = "refined",
    key: Array | None = None,
    samples: int | None = None,
) -> SensitivityMap:
    """The sensitivity of the U_j to each entry of the operators, the domain and the codomain.

    For complex input it is the root mean square over the phase of the change. Works under jit
    and vmap, and has no derivative.

    Args:
        operators: Shape (m, dim V, dim U), real or complex.
        num_blocks, dims, domain, codomain, method, key: As in :func:`decompose`.
        samples: Estimate the map from this many random vjps. With None it is exact up to
            dim U = 24, and beyond that takes 64, for about 9% error in each entry.

    Returns:
        A :class:`SensitivityMap`: an array shaped like each input, and a total for each operator.

    >>> import rvsd_jax as rv
    >>> truth = rv.planted(jax.random.key(0), dims=(1, 2), kappa=10)
    >>> sensitivity_map(truth.clean, 2, method="published").operators.shape
    (5,)
    """
    setup, arrays = _setup((operators, domain, codomain), num_blocks, dims, method, None)
    count = None if samples is None else positive_integer("samples", samples)
    found, result = _map(setup, arrays, key, count)
    checked(result)
    return found


@partial(jax.jit, static_argnums=(0, 4))
def _worst(
    setup: _Setup, arrays: Any, key: Array | None, size: Scalar, steps: int
) -> tuple[WorstPerturbation, Decomposition]:
    import optax  # Importing optax takes half a second.

    inputs, radius = _Inputs(setup, lax.stop_gradient(arrays), key), lax.stop_gradient(size)
    relative, start, clean = _first_order(inputs)

    def unit(x: Vector) -> Vector:
        return x / jnp.sqrt(inner(x, x))

    def moved(direction: Vector) -> Scalar:
        result = inputs.decompose(radius * unit(direction))
        return jnp.sqrt(jnp.sum(match_blocks(result, clean).squared))

    optimizer = optax.chain(
        optax.normalize_by_update_norm(),
        optax.sgd(optax.cosine_decay_schedule(0.2, steps), momentum=0.5),
    )

    def step(_: Array, carry: tuple) -> tuple:
        direction, state, best = carry
        distance, gradient = jax.value_and_grad(moved)(direction)
        best = select(distance > best[1], (direction, distance), best)
        update, state = optimizer.update(-jnp.nan_to_num(gradient).conj(), state)
        return unit(direction + update), state, best

    def climb(best: tuple, start: Vector) -> tuple[tuple, None]:
        return lax.fori_loop(0, steps, step, (start, optimizer.init(start), best))[2], None

    # The two signs agree only to first order.
    (direction, distance), _ = lax.scan(climb, (start, 0 * relative), jnp.stack([start, -start]))
    change, *spaces = inputs.unscaled(radius * direction)
    found = WorstPerturbation(change, distance, *spaces)
    return no_derivative("worst_perturbation", found, (arrays, size)), clean


@entry_point
def worst_perturbation(
    operators: ArrayLike,
    num_blocks: int | None = None,
    *,
    noise: ArrayLike,
    dims: Dims | None = None,
    domain: ArrayLike | None = None,
    codomain: ArrayLike | None = None,
    noisy: Sequence[str] | None = None,
    method: Method | OwnMethod = "refined",
    key: Array | None = None,
    steps: int = 50,
) -> WorstPerturbation:
    """The change of a given size that moves the U_j furthest.

    Gradient ascent on the sphere starts from both signs of the first-order worst direction. The
    result is a local maximum, and so a lower bound on the worst case. Works under jit and vmap,
    and has no derivative.

    Args:
        operators: Shape (m, dim V, dim U), real or complex.
        num_blocks, dims, domain, codomain, method, key: As in :func:`decompose`.
        noise: ‖ΔB‖_F / ‖B‖_F, or the root sum of squares of such ratios over the noisy inputs.
        noisy: As in :func:`sensitivity`.
        steps: Of each ascent, static.

    Returns:
        A :class:`WorstPerturbation`: a change shaped like each input, and the scalar distance.

    >>> import rvsd_jax as rv
    >>> truth = rv.planted(jax.random.key(0), dims=(1, 2), kappa=10)
    >>> found = worst_perturbation(truth.clean, 2, noise=1e-4, method="published", steps=2)
    >>> bool(1e-4 < found.distance < 0.1)
    True
    """
    setup, arrays = _setup((operators, domain, codomain), num_blocks, dims, method, noisy)
    size = jnp.asarray(noise, arrays[0].real.dtype)
    if not is_traced(size) and not 0 < size < jnp.inf:
        raise ValueError(f"noise must be positive and finite, not {noise}")
    found, result = _worst(setup, arrays, key, size, positive_integer("steps", steps))
    checked(result)
    return found
