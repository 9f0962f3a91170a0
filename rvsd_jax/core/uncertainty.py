"""How far noise moves the blocks, to first order: the Cramér–Rao error and error bars."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Inexact

from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.blocks import Blocks, Subspaces, as_blocks, check_fit
from rvsd_jax.core.options import check_operators
from rvsd_jax.core.result import Decomposition
from rvsd_jax.core.weights import check_weights, weighted
from rvsd_jax.linalg.arrays import (
    cross,
    dagger,
    epsilon,
    inner,
    matmul,
    probe,
    safe_sqrt,
    tolerance,
)
from rvsd_jax.linalg.factors import left_inverse, on_label, orthonormalize
from rvsd_jax.linalg.shapes import Matrix, Operators, PerBlock, Scalar, Stack, Weights
from rvsd_jax.linalg.spectra import largest_eigenvalues
from rvsd_jax.linalg.stacks import on_blocks, premultiply, times, to_stack
from rvsd_jax.solvers.variable_projection import BlockModel, Factors

_RTOL = 3e-4  # Enough for an error bar, but too rough for finite differences.
_SMOOTH_UP_TO = 32  # Up to this dim U, the public estimates go on until they are smooth.
_LEAK = 0.3  # Operators with more than this share of their norm across U do not vanish there.
_SAMPLES = 12
_SAMPLED_DIMENSIONS = 128


def responses(
    model: BlockModel, point: Factors, changes: Inexact[Array, "k v m u"], count: int, rtol: float
) -> tuple[Float[Array, "k s"], Float[Array, " k"]]:
    """For each change in the data, the distance that one Gauss–Newton step moves each U_j.

    Also returns the squared norm of what each step leaves unexplained.
    """
    at, solve = model.linearize(point), model.differentiable_solver(point, rtol)
    dual = dagger(left_inverse(dagger(point.rows)))
    basis, transform = orthonormalize(dual, model.u_labels)

    def respond(change: Stack) -> tuple[PerBlock, Scalar]:
        misfit = at.outside(at.outside(change))
        gradient = model.pull_back(point, at, misfit)
        step = solve(gradient)
        # The derivative of the pseudo-inverse of Z.
        beyond = step.rows - matmul(matmul(step.rows, dual), point.rows)
        moved = cross(beyond, cross(dual, dual)) - matmul(dual, matmul(step.rows, dual))
        moved = matmul(moved, transform)
        moved = moved - matmul(basis, on_label(cross(basis, moved), model.u_labels))
        squares = largest_eigenvalues(cross(moved, moved), model.u_labels, jnp.arange(count))
        return safe_sqrt(squares), inner(misfit, misfit) - inner(gradient, step)

    return lax.map(respond, changes)


def predicted_errors(
    model: BlockModel, point: Factors, count: int, samples: int, keep: Matrix | None = None
) -> PerBlock:
    """Each U_j's likely distance from the truth, or 1. ``keep`` projects the data's columns."""
    return _at_most_one(_predicted(model, point, count, samples, keep, _RTOL))


def _at_most_one(errors: PerBlock) -> PerBlock:
    return jnp.where(errors < 1, errors, 1)


def _public_rtol(point: Factors) -> float:
    return tolerance(point.rows) ** 0.7 if len(point.rows) <= _SMOOTH_UP_TO else _RTOL


def _predicted(
    model: BlockModel, point: Factors, count: int, samples: int, keep: Matrix | None, rtol: float
) -> PerBlock:
    """The errors, or NaN where they cannot be computed.

    The distance to the least-squares fit and that fit's own error are uncorrelated, so they add
    in squares. The second is sampled, with white noise at the level of the residual.
    """
    data, dim_u = model.data, len(point.rows)
    # The larger the problem, the less its error varies from one sample to the next.
    samples = min(samples, max(1, _SAMPLED_DIMENSIONS // dim_u))
    noise = probe((samples, *data.shape), data.dtype, stream=3)
    if jnp.iscomplexobj(data):
        noise = (noise + 1j * probe(noise.shape, data.dtype, stream=4)) / 2**0.5
    noise = noise if keep is None else matmul(noise, keep)
    changes = jnp.concatenate([data[None], noise])
    distances, unexplained = responses(model, point, changes, count, rtol)
    # The squared misfit that unit noise leaves estimates the degrees of freedom.
    freedom = jnp.maximum(jnp.mean(unexplained[1:]), 1e-3)
    variance = jnp.maximum(unexplained[0], 0) / freedom + epsilon(data) ** 2 / (4 * data.size)
    typical = jnp.exp(jnp.mean(jnp.log(distances[1:]), axis=0))
    return jnp.sqrt(distances[0] ** 2 + variance * typical**2 + epsilon(data) ** 2)


def _model_at(stack: Stack, blocks: Blocks) -> tuple[BlockModel, Factors, Scalar]:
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


def _stack_for(operators: ArrayLike, blocks: Blocks) -> Stack:
    array = check_operators(operators)
    check_fit(array, blocks)
    return to_stack(array).astype(blocks.u_basis.dtype)


@entry_point
def error_estimate(
    operators: ArrayLike,
    result: Blocks | tuple[Subspaces, Subspaces],
    *,
    weights: ArrayLike | None = None,
) -> PerBlock:
    """The predicted distance of each U_j from the truth, from the noisy data alone.

    It holds for any method, includes rounding, and assumes noise of equal size in every entry of
    the weighted operators. Works under jit, vmap and grad.

    Args:
        operators: The noisy operators, with shape (m, dim V, dim U).
        result: A :class:`Decomposition`, a :class:`Split`, or any start of :func:`refine`.
        weights: Shape (m,): 1 over each operator's noise level, up to a common factor. If None,
            they are those that the decomposition was made with.

    Returns:
        Shape (s,): the likely :func:`subspace_distance` of each block, at most 1.

    >>> import rvsd_jax as rv
    >>> truth = rv.planted(jax.random.key(0), dims=(2, 3), kappa=10, noise=1e-4)
    >>> out = rv.decompose(truth.operators, 2)
    >>> bool(1e-5 < error_estimate(truth.operators, out).max() < 1e-3)
    True
    """
    array, blocks = check_operators(operators), as_blocks(result, "result")
    if weights is None and isinstance(blocks, Decomposition):
        weights = blocks.weights
    if weights is not None:
        array, weights = check_weights(array, weights)
    return _estimate(array, blocks, weights)


@jax.jit
def _estimate(operators: Operators, result: Blocks, weights: Weights | None) -> PerBlock:
    return _at_most_one(_uncapped(operators, result, weights))


@maskable
def _uncapped(operators: Operators, result: Blocks, weights: Weights | None) -> PerBlock:
    if weights is not None:
        operators = weighted(operators, weights)
        if isinstance(result, Decomposition):
            result = replace(result, blocks=weighted(result.blocks, weights))
    stack, keep = _stack_for(operators, result), None
    if isinstance(result, Decomposition) and result.domain_given:
        # Operators that vanish across U reveal the error in the domain; others say nothing of it.
        span, stack = orthonormalize(result.u_basis).basis, stack / jnp.max(jnp.abs(stack))
        inside = times(stack, span)
        leaks = inner(inside, inside) < (1 - _LEAK**2) * inner(stack, stack)
        keep = jnp.where(leaks, matmul(span, dagger(span)), jnp.eye(len(span), dtype=span.dtype))
        stack = times(stack, keep)
    model, point, _ = _model_at(stack, result)
    return _predicted(model, point, result.num_blocks, _SAMPLES, keep, _public_rtol(point))


@jax.jit
def first_order_error(clean: ArrayLike, perturbed: ArrayLike, truth: Blocks) -> PerBlock:
    """The distance that one Gauss–Newton step from the true factors moves each U_j."""
    clean, perturbed = (_stack_for(x, truth) for x in (clean, perturbed))
    model, point, norm = _model_at(clean, truth)
    change = ((perturbed - clean) / norm)[None]
    return responses(model, point, change, truth.num_blocks, _public_rtol(point))[0][0]
