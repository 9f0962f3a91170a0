"""Blocks of given sizes, under any transformation: the minimum, its basis and its verdict."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rvsd_jax.applications.joint.criteria import Pham, Task, in_field, transformed
from rvsd_jax.applications.joint.descent import (
    Descent,
    Weights,
    as_covariances,
    descend_off_block,
    descend_pham,
    off_block,
)
from rvsd_jax.applications.joint.errors import Errors, likely_errors
from rvsd_jax.applications.joint.exact import blur, refit_exact
from rvsd_jax.applications.joint.lbfgs import follow_minimum
from rvsd_jax.backend.compiling import quick_jit
from rvsd_jax.backend.entry import standard_promotion
from rvsd_jax.core.status import Status, first_failure
from rvsd_jax.discovery.matrix_set import MatrixSet
from rvsd_jax.linalg.arrays import (
    abs2,
    cross,
    dagger,
    epsilon,
    eye_like,
    matmul,
    poisoned,
    probe,
    rounding_level,
    safe_divide,
    safe_sqrt,
    standard_normal,
)
from rvsd_jax.linalg.batching import anywhere, chunked
from rvsd_jax.linalg.factors import (
    inverse,
    on_label,
    orient,
    orthonormal,
    orthonormalize,
    whitening_map,
)
from rvsd_jax.linalg.labels import rank_of
from rvsd_jax.linalg.no_derivative import no_derivative
from rvsd_jax.linalg.shapes import Flag, Integer, Labels, Matrix, Operators, PerBlock, Scalar, Stack
from rvsd_jax.linalg.stacks import permute, sum_inner, sum_outer, tall, to_stack, wide

_EQUILIBRATION_PASSES, _BALANCING_PASSES = 8, 16
_LARGEST_BLUR = 0.03
_SHRUNK = 0.01
"""A misfit below this share of the residual was reached by scaling the blocks apart."""

CAUSES = {
    Status.RANK_DEFICIENT: (
        "the blocks collapse: the matrices share a kernel, are block triangular but not block "
        "diagonal, or are too ill conditioned; remove dependent channels, or use float64"
    ),
    Status.DEGENERATE: (
        "the matrices do not identify blocks of these sizes: two blocks are equivalent; merge "
        "them into one, or give more matrices"
    ),
    Status.NOT_CONVERGED: "the fit did not converge; try other sizes, or float64",
}


class JointFit(NamedTuple):
    basis: Matrix
    labels: Labels
    residual: Scalar
    uncertainty: PerBlock
    status: Integer
    covariances: Flag
    """Whether the matrices suit Pham's criterion, if that was tried."""


class _Found(NamedTuple):
    """A minimum, without derivatives."""

    basis: Matrix
    covariances: Flag
    frozen: Flag
    errors: Errors
    converged: Flag
    misfit: Scalar
    distinct: Flag


def _off_block_share(stack: Stack, labels: Labels) -> Scalar:
    """The share of each matrix that lies off the blocks, as a root mean square."""
    outside = jnp.where((labels[:, None] == labels)[:, None, :], 0, abs2(stack))
    shares = safe_divide(jnp.sum(outside, axis=(0, 2)), jnp.sum(abs2(stack), axis=(0, 2)))
    return safe_sqrt(jnp.mean(shares))


def _channel_scales(matrices: Operators) -> Array:
    """A diagonal congruence that brings each row's largest entry to 1, in any units (Ruiz)."""
    envelope = jnp.max(jnp.abs(matrices), axis=0)
    envelope = jnp.maximum(envelope, envelope.T)

    def improve(_: Array, scales: Array) -> Array:
        largest = scales * jnp.max(envelope * scales, axis=1)
        return scales * lax.rsqrt(jnp.where(largest > 0, largest, 1))

    return lax.fori_loop(0, _EQUILIBRATION_PASSES, improve, jnp.ones_like(envelope[0]))


def _block_sums(values: Array, labels: np.ndarray) -> Array:
    """Add up the last axis within each block."""
    return matmul(values, (labels[:, None] == np.unique(labels)).astype(values.dtype))


def _in_order(task: Task, end: Descent) -> Descent:
    """Among blocks of one size, put first those that weigh most in the first matrices."""
    energy = _block_sums(jnp.sum(abs2(end.criterion.stack), axis=0), task.labels)
    if task.criterion == "pooled":  # These matrices have no order.
        places = -jnp.sum(energy, axis=0)
    else:
        energy = safe_divide(energy, jnp.sum(energy, axis=1, keepdims=True))
        places = matmul(jnp.arange(len(energy), dtype=energy.dtype) ** 0.5, energy) / energy.sum(0)
    ranks = rank_of(jnp.asarray(task.sizes), jnp.nan_to_num(places))
    order = jnp.argsort(jnp.asarray(np.argsort(task.sizes, kind="stable"))[ranks][task.labels])
    criterion = replace(end.criterion, stack=permute(end.criterion.stack, order, order))
    return end._replace(criterion=criterion, basis=end.basis[:, order])


def _conclude(task: Task, end: Descent, rounding: Scalar, distinct: Flag) -> _Found:
    criterion, basis, converged, _, misfit = _in_order(task, end)
    errors = likely_errors(criterion, task.labels, basis, rounding)
    if isinstance(criterion, Pham):
        return _Found(basis, distinct, jnp.asarray(False), errors, converged, misfit, distinct)
    basis = orthonormal(basis) if task.kind == "orthogonal" else basis
    return _Found(basis, jnp.asarray(False), criterion.frozen, errors, converged, misfit, distinct)


def _by_off_block(task: Task, matrices: Operators, weights: Weights) -> _Found:
    stack, independent = to_stack(matrices), jnp.asarray(True)
    scales = jnp.ones(len(stack), weights.dtype)
    if task.kind == "congruence":
        scales = _channel_scales(matrices)
        stack = stack * scales * scales[:, None, None]
        growth = orthonormalize(jnp.concatenate([tall(stack), dagger(wide(stack))])).transform
        independent = jnp.max(jnp.abs(growth)) * rounding_level(stack) < 1
    end = descend_off_block(task, stack, weights)
    if task.kind != "orthogonal":
        end = refit_exact(task, stack, end, weights)
    rounding = blur(stack, end)
    found = _conclude(task, end, rounding, independent & (rounding < _LARGEST_BLUR))
    return found._replace(basis=scales[:, None] * found.basis)


def _search(task: Task, matrices: Operators, weights: Weights) -> _Found:
    if task.criterion in ("off_block", "pooled"):
        return _by_off_block(task, matrices, weights)
    start, suitable = as_covariances(matrices, weights, task.identity(matrices))

    def by_pham() -> _Found:
        return _conclude(task, descend_pham(task, start), jnp.zeros_like(start.loss), suitable)

    if task.criterion == "pham":
        return by_pham()
    return lax.cond(suitable, by_pham, partial(_by_off_block, task, matrices, weights))


@cache
def _batched_search(task: Task) -> Callable[[Operators, Weights], _Found]:
    """On a CPU a batch is a loop, in which no problem waits for a slower one."""
    return chunked(partial(_search, task), lambda *_: 1)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _as_minimizer(
    task: Task, stack: Stack, basis: Matrix, covariances: Flag, frozen: Flag
) -> Matrix:
    """Return a known minimiser, with its derivatives in the stack."""
    return basis


@_as_minimizer.defjvp
@standard_promotion
def _as_minimizer_jvp(task: Task, primals: Any, tangents: Any) -> tuple[Matrix, Matrix]:
    (stack, basis, covariances, frozen), labels = primals, task.labels

    def by_pham(stack: Stack) -> Matrix:
        hermitian = (stack + stack.transpose(2, 1, 0).conj()) / 2
        inside, zero = jnp.asarray(labels[:, None] == labels), jnp.zeros((), stack.real.dtype)
        return follow_minimum(Pham(hermitian, inside, zero, task.diagonal), task.identity(stack))

    def by_off_block(stack: Stack) -> Matrix:
        return follow_minimum(off_block(task, stack, frozen), task.identity(stack))

    def follow(stack: Stack) -> Matrix:
        seen = transformed(stack, basis, task.kind)
        if task.criterion == "auto":
            return matmul(basis, lax.cond(covariances, by_pham, by_off_block, seen))
        return matmul(basis, by_pham(seen) if task.criterion == "pham" else by_off_block(seen))

    return jax.jvp(follow, (stack,), tangents[:1])


def _balanced(stack: Stack, labels: Labels) -> Matrix:
    """A change within each block that evens out the sizes of the matrices' rows and columns.

    The off-block criterion shrinks a direction that fits badly, which would hide its misfit.
    """

    def improve(change: Matrix, _: None) -> tuple[Matrix, None]:
        seen = transformed(stack, change, "congruence")
        seen = safe_divide(seen, safe_sqrt(jnp.sum(abs2(seen), axis=(0, 2)))[:, None])
        gram = on_label(sum_inner(seen, seen) + sum_outer(seen, seen), labels)
        halfway = (gram * len(gram) / jnp.trace(gram).real + eye_like(gram)) / 2
        return matmul(change, whitening_map(halfway)), None

    return lax.scan(improve, eye_like(stack), length=_BALANCING_PASSES)[0]


def _normalised(
    task: Task, basis: Matrix, stack: Stack, shares: Array, covariances: Flag
) -> Matrix:
    """Scale the blocks of a congruence: to unit mean covariance, or else to rows of mean square 1.

    ``shares`` are the sizes that the matrices had. What remains free in each block is a rotation,
    which is fixed so that the basis is a smooth function of the data.
    """
    stack, labels = transformed(stack, basis, "congruence"), jnp.asarray(task.labels)

    def whiten() -> Matrix:
        mean = in_field(on_label(jnp.mean(stack * shares[:, None], axis=1), labels), basis)
        return whitening_map(jnp.where(covariances, (mean + dagger(mean)) / 2, eye_like(basis)))

    def balance_unless_covariances() -> Matrix:
        change = _balanced(stack, labels)
        seen = transformed(stack * shares[:, None], change, "congruence")
        change *= (jnp.mean(abs2(seen)) * len(seen)) ** -0.25
        return jnp.where(covariances, whiten(), change) if task.criterion == "auto" else change

    if task.criterion == "auto":
        change = lax.cond(anywhere(~covariances), balance_unless_covariances, whiten)
    else:
        change = whiten() if task.criterion == "pham" else balance_unless_covariances()
    basis = matmul(basis, change)
    overlap = on_label(cross(basis, probe(basis.shape, basis.dtype, stream=1)), labels)
    return matmul(basis, orthonormal(overlap, labels))


def _uncertainty(task: Task, found: _Found, basis: Matrix) -> PerBlock:
    """The errors of each block's columns, in units of the columns of ``basis``."""
    change = matmul(inverse(found.basis), lax.stop_gradient(basis))
    change = on_label(change, jnp.asarray(task.labels))
    errors = matmul(inverse(change), matmul(found.errors.samples, change))
    squares = _block_sums(jnp.mean(jnp.sum(abs2(errors), axis=1), axis=0), task.labels)
    return jnp.minimum(jnp.sqrt(squares / np.array(task.sizes, squares.dtype)), 1)


@partial(quick_jit, static_argnums=0)
def fit_blocks(task: Task, matrices: Operators, key: Array | None = None) -> JointFit:
    """The basis that best makes the matrices block diagonal, with blocks of the task's sizes."""
    if task.criterion == "auto" and task.kind != "congruence":
        task = task._replace(criterion="off_block")
    labels, shape = jnp.asarray(task.labels), (2, len(matrices))
    scales = lax.stop_gradient(jnp.max(jnp.abs(matrices), axis=(1, 2)))
    largest = jnp.max(scales)
    unit = safe_divide(matrices, largest if task.criterion == "pooled" else scales[:, None, None])
    weights = probe(shape, scales.dtype) if key is None else standard_normal(key, shape, scales)
    found = _batched_search(task)(lax.stop_gradient(unit), weights)

    stack = to_stack(unit)
    basis = _as_minimizer(task, stack, found.basis, found.covariances, found.frozen)
    if task.kind == "congruence":
        basis = _normalised(task, basis, stack, scales / largest, found.covariances)
    else:
        basis = orient(basis, labels)
    residual = _off_block_share(transformed(stack, basis, task.kind), labels)
    uncertainty = no_derivative("uncertainty", _uncertainty(task, found, basis), matrices)

    distinct = found.distinct
    if task.kind == "similarity":  # It can shrink any coupling that runs one way only.
        distinct &= (residual < epsilon(basis) ** 0.25) | (found.misfit > _SHRUNK * residual)
    finite = jnp.all(jnp.isfinite(matrices))
    status = first_failure(
        (Status.NOT_FINITE, finite),
        (Status.ZERO, largest > 0),
        (Status.RANK_DEFICIENT, distinct),
        (Status.DEGENERATE, found.errors.identified),
        (Status.NOT_CONVERGED, found.converged),
    )
    basis = basis * lax.rsqrt(largest) if task.kind == "congruence" else basis
    return JointFit(
        poisoned(basis, finite), labels, residual, uncertainty, status, found.covariances
    )


def fit_concrete(task: Task, matrices: MatrixSet, dtype: np.dtype, key: Array | None) -> JointFit:
    """``fit_blocks`` for matrices on the host, compiling only the criterion that they need."""
    array: Any = matrices.dense()
    limits = np.finfo(dtype)
    largest = np.abs(array).max(axis=(1, 2))
    if np.any((largest > limits.max) | ((largest > 0) & (largest < limits.tiny / limits.eps))):
        array = matrices.normalized()
    array = array.astype(dtype, copy=False)
    if task.kind == "congruence" and (np.diagonal(array, axis1=1, axis2=2).real > 0).all():
        fit = fit_blocks(task._replace(criterion="pham"), array, key)
        if fit.covariances:
            return fit
    return fit_blocks(task._replace(criterion="off_block"), array, key)
