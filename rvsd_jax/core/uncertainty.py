"""How far noise moves the blocks, to first order: the Cramér–Rao error and error bars."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from rvsd_jax.backend.cpu import DENSE_UP_TO
from rvsd_jax.backend.entry import entry_point
from rvsd_jax.core.options import check_operators
from rvsd_jax.core.result import Blocks, Decomposition
from rvsd_jax.linalg.arrays import cross, dagger, epsilon, inner, matmul, probe, safe_sqrt
from rvsd_jax.linalg.factors import left_inverse, on_label, orthonormalize
from rvsd_jax.linalg.inputs import converts
from rvsd_jax.linalg.spectra import largest_eigenvalues
from rvsd_jax.linalg.stacks import on_blocks, premultiply, times, to_stack
from rvsd_jax.solvers.variable_projection import BlockModel, Factors

_RTOL = 3e-4
_LEAK = 0.3
_SAMPLES = 12


def responses(model: BlockModel, point: Factors, changes: Array, count: int) -> tuple[Array, Array]:
    """For each change in the data, the distance that one Gauss–Newton step moves each U_j.

    Also returns the squared norm of what each step leaves unexplained.
    """
    at, solve = model.linearize(point), model.solver(point)
    dual = dagger(left_inverse(dagger(point.rows)))
    basis, transform = orthonormalize(dual, model.u_labels)
    one = jnp.ones((), dual.real.dtype)

    def respond(change: Array) -> tuple[Array, Array]:
        misfit = at.outside(at.outside(change))
        gradient = model.pull_back(point, at, misfit)
        step = solve(gradient, 0 * one, _RTOL * one)
        # The derivative of the pseudo-inverse of Z.
        beyond = step.rows - matmul(matmul(step.rows, dual), point.rows)
        moved = cross(beyond, cross(dual, dual)) - matmul(dual, matmul(step.rows, dual))
        moved = matmul(moved, transform)
        moved = moved - matmul(basis, on_label(cross(basis, moved), model.u_labels))
        squares = largest_eigenvalues(cross(moved, moved), model.u_labels, jnp.arange(count))
        return safe_sqrt(squares), inner(misfit, misfit) - inner(gradient, step)

    return lax.map(respond, changes)


def predicted_errors(
    model: BlockModel, point: Factors, count: int, samples: int, keep: Array | None = None
) -> Array:
    """Each U_j's likely distance from the truth. ``keep`` projects the data's columns.

    The distance to the least-squares fit and that fit's own error are uncorrelated, so they add
    in squares. The second is sampled, with white noise at the level of the residual.
    """
    data, dim_u = model.data, len(point.rows)
    # The larger the problem, the less its error varies from one sample to the next.
    samples = min(samples, max(1, 4 * DENSE_UP_TO // dim_u))
    noise = probe((samples, *data.shape), data.dtype, stream=3)
    if jnp.iscomplexobj(data):
        noise = (noise + 1j * probe(noise.shape, data.dtype, stream=4)) / 2**0.5
    noise = noise if keep is None else matmul(noise, keep)
    distances, unexplained = responses(model, point, jnp.concatenate([data[None], noise]), count)
    # What is left of unit noise counts the degrees of freedom.
    freedom = jnp.maximum(jnp.mean(unexplained[1:]), 1e-3)
    variance = jnp.maximum(unexplained[0], 0) / freedom + epsilon(data) ** 2 / (4 * data.size)
    typical = jnp.exp(jnp.mean(jnp.log(distances[1:]), axis=0))
    total = jnp.sqrt(distances[0] ** 2 + variance * typical**2 + epsilon(data) ** 2)
    return jnp.minimum(jnp.nan_to_num(total, nan=1), 1)


def _model_at(stack: Array, blocks: Blocks) -> tuple[BlockModel, Factors, Array]:
    """The model of a stack, the point that the bases give, and the stack's norm."""
    largest = jnp.max(jnp.abs(stack))
    norm = jnp.sqrt(inner(stack / largest, stack / largest)) * largest
    model = BlockModel(stack / norm, blocks.u_labels, blocks.v_labels)
    if isinstance(blocks, Decomposition):
        full = to_stack(blocks.blocks) / jnp.max(jnp.abs(blocks.blocks))
    else:
        full = premultiply(left_inverse(blocks.v_basis), times(model.data, blocks.u_basis))
    inside = on_blocks(full, blocks.u_labels, blocks.v_labels)
    return model, model.normalize(Factors(inside, left_inverse(blocks.u_basis))), norm


def _check(operators: ArrayLike, blocks: Blocks) -> Array:
    array = check_operators(operators)
    held = blocks.v_basis.shape[:-1] + blocks.u_basis.shape[:-1]
    if array.shape[1:] != held:
        raise ValueError(f"the operators have shape {array.shape}, but the bases fit (m, *{held})")
    return to_stack(array).astype(blocks.u_basis.dtype)


@entry_point
@converts("operators")
@jax.jit
def error_estimate(operators: ArrayLike, result: Decomposition) -> Array:
    """The predicted distance of each U_j from the truth, from the noisy data alone.

    It holds for any method, includes rounding, and assumes noise of equal size in every entry.
    The result has shape (s,), is at most 1, and has no derivative.
    """
    stack, result = lax.stop_gradient((_check(operators, result), result))
    keep = None
    if result.domain_given:
        # Operators that vanish across U reveal the error in the domain; others say nothing of it.
        span, stack = orthonormalize(result.u_basis).basis, stack / jnp.max(jnp.abs(stack))
        inside = times(stack, span)
        leaks = inner(inside, inside) < (1 - _LEAK**2) * inner(stack, stack)
        keep = jnp.where(leaks, matmul(span, dagger(span)), jnp.eye(len(span), dtype=span.dtype))
        stack = times(stack, keep)
    model, point, _ = _model_at(stack, result)
    return predicted_errors(model, point, result.num_blocks, _SAMPLES, keep)


@jax.jit
def first_order_error(clean: ArrayLike, perturbed: ArrayLike, truth: Blocks) -> Array:
    """The distance that one Gauss–Newton step from the true factors moves each U_j."""
    clean, perturbed = (lax.stop_gradient(_check(x, truth)) for x in (clean, perturbed))
    model, point, norm = _model_at(clean, lax.stop_gradient(truth))
    return responses(model, point, ((perturbed - clean) / norm)[None], truth.num_blocks)[0][0]
