"""Blocks of given sizes, under any transformation: the minimum, its basis and its verdict."""

from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rvsd_jax.applications.joint.criteria import Criterion, Kind, OffBlock, Pham, transformed
from rvsd_jax.applications.joint.descent import (
    CONTRAST,
    Descent,
    Weights,
    as_covariances,
    block_labels,
    descend_off_block,
    descend_pham,
    off_block_start,
)
from rvsd_jax.applications.joint.errors import Errors, likely_errors
from rvsd_jax.applications.joint.exact import blur, refit_exact
from rvsd_jax.applications.joint.lbfgs import follow_minimum
from rvsd_jax.backend.entry import standard_promotion
from rvsd_jax.core.status import Status, first_failure
from rvsd_jax.linalg.arrays import (
    abs2,
    cross,
    dagger,
    epsilon,
    matmul,
    probe,
    safe_divide,
    safe_sqrt,
    standard_normal,
)
from rvsd_jax.linalg.batching import chunked
from rvsd_jax.linalg.factors import inverse, on_label, orient, orthonormal, whitening_map
from rvsd_jax.linalg.labels import rank_of
from rvsd_jax.linalg.no_derivative import no_derivative
from rvsd_jax.linalg.shapes import Flag, Integer, Labels, Matrix, Operators, PerBlock, Scalar, Stack
from rvsd_jax.linalg.stacks import to_operators, to_stack

_EQUILIBRATION_PASSES = 8
_LARGEST_BLUR = 0.03


class JointFit(NamedTuple):
    basis: Matrix
    labels: Labels
    residual: Scalar
    uncertainty: PerBlock
    status: Integer


class _Found(NamedTuple):
    """A minimum, without derivatives."""

    basis: Matrix
    covariances: Flag
    """Whether the criterion is Pham's."""
    frozen: Flag
    errors: Errors
    converged: Flag
    misfit: Scalar
    blur: Scalar


def off_block_share(xp: Any, transformed: Any, labels: Any) -> Any:
    """The share of each matrix that lies off the blocks, as a root mean square."""
    energy = abs2(transformed)
    totals = energy.sum(axis=(1, 2))
    outside = xp.where(labels[:, None] != labels[None, :], energy, 0).sum(axis=(1, 2))
    return (xp.sqrt if xp is np else safe_sqrt)(xp.mean(outside / xp.where(totals > 0, totals, 1)))


def _channel_scales(matrices: Operators) -> Array:
    """A diagonal congruence that brings every row's largest entry to 1 (Ruiz), whatever its unit."""
    envelope = jnp.max(jnp.abs(matrices), axis=0)
    envelope = jnp.maximum(envelope, envelope.T)

    def improve(_: Array, scales: Array) -> Array:
        largest = scales * jnp.max(envelope * scales, axis=1)
        return scales * lax.rsqrt(jnp.where(largest > 0, largest, 1))

    return lax.fori_loop(0, _EQUILIBRATION_PASSES, improve, jnp.ones_like(envelope[0]))


def _block_sums(values: Array, labels: np.ndarray) -> Array:
    """Add up the last axis within each block."""
    return matmul(values, (labels[:, None] == np.unique(labels)).astype(values.dtype))


def _in_order(end: Descent, sizes: tuple[int, ...]) -> Descent:
    """Among blocks of one size, put first those that weigh most in the first matrices."""
    labels = block_labels(sizes)
    energy = _block_sums(jnp.sum(abs2(end.criterion.stack), axis=0), labels)
    energy = safe_divide(energy, jnp.sum(energy, axis=1, keepdims=True))
    centres = matmul(jnp.sqrt(jnp.arange(len(energy), dtype=energy.dtype)), energy) / energy.sum(0)
    ranks = rank_of(jnp.asarray(sizes), jnp.nan_to_num(centres))
    slots = jnp.asarray(np.argsort(sizes, kind="stable"))[ranks]
    order = jnp.argsort(slots[labels])
    turn = jnp.eye(len(labels), dtype=end.basis.dtype)[:, order]
    return end._replace(criterion=end.criterion.seen_from(turn), basis=end.basis[:, order])


def _conclude(end: Descent, sizes: tuple[int, ...], rounding: Scalar) -> _Found:
    end = _in_order(end, sizes)
    criterion, pham = end.criterion, isinstance(end.criterion, Pham)
    basis = orthonormal(end.basis) if criterion.kind == "orthogonal" else end.basis
    errors = likely_errors(criterion, block_labels(sizes), basis, rounding)
    frozen = criterion.frozen if isinstance(criterion, OffBlock) else jnp.asarray(False)
    return _Found(basis, jnp.asarray(pham), frozen, errors, end.converged, end.misfit, rounding)


def _search(
    kind: Kind, sizes: tuple[int, ...], real: bool, matrices: Operators, weights: Weights
) -> _Found:
    identity = jnp.eye(sum(sizes), dtype=matrices.real.dtype if real else matrices.dtype)

    def off_block(matrices: Operators) -> _Found:
        start = off_block_start(to_stack(matrices), identity, kind)
        end = descend_off_block(start, sizes, weights)
        if kind != "orthogonal":
            end = refit_exact(start.criterion, end, sizes, weights)
        return _conclude(end, sizes, blur(to_stack(matrices), end))

    def in_any_units() -> _Found:
        scales = _channel_scales(matrices)
        found = off_block(matrices * scales * scales[:, None])
        return found._replace(basis=scales[:, None] * found.basis)

    if kind != "congruence":
        return off_block(matrices)
    start, suitable = as_covariances(matrices, weights, identity)
    return lax.cond(
        suitable, lambda: _conclude(descend_pham(start, sizes), sizes, jnp.zeros_like(start.loss)), in_any_units
    )


@cache
def _batched_search(kind: Kind, sizes: tuple[int, ...], real: bool) -> Any:
    """On a CPU a batch is a loop, in which no problem waits for a slower one."""
    return chunked(partial(_search, kind, sizes, real), lambda *_: 1)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _moved(kind: Kind, sizes: tuple[int, ...], stack: Stack, covariances: Flag, frozen: Flag) -> Matrix:
    """The identity, as the minimiser for a stack that is already in its best basis."""
    return jnp.eye(len(stack), dtype=stack.dtype)


@_moved.defjvp
@standard_promotion
def _moved_jvp(kind: Kind, sizes: tuple[int, ...], primals: Any, tangents: Any) -> Any:
    (stack, covariances, frozen), labels = primals, block_labels(sizes)
    inside, one = labels[:, None] == labels, jnp.ones((), stack.real.dtype)

    def pham(stack: Stack) -> Matrix:
        hermitian = (stack + stack.transpose(2, 1, 0).conj()) / 2
        return follow_minimum(Pham(hermitian, inside, 0 * one, len(sizes) == len(stack)), stack)

    def off_block(stack: Stack) -> Matrix:
        return follow_minimum(OffBlock(stack, inside, CONTRAST * one, 0 * one, frozen, kind), stack)

    follow = partial(lax.cond, covariances, pham, off_block) if kind == "congruence" else off_block
    return jax.jvp(follow, (stack,), tangents[:1])


def _normalised(
    basis: Matrix, stack: Stack, sizes: Array, labels: np.ndarray, covariances: Flag
) -> Matrix:
    """Scale the blocks of a congruence: to unit mean covariance, or else to unit mean square.

    ``sizes`` are the norms that the matrices of the stack had. What remains free in each block is a
    rotation, which is fixed so that the basis is a smooth function of the data.
    """
    largest = jnp.max(sizes)
    stack = transformed(stack, basis, "congruence") * (sizes / largest)[:, None]
    mean, identity = on_label(jnp.mean(stack, axis=1), labels), jnp.eye(len(basis), dtype=basis.dtype)
    whitener = whitening_map(jnp.where(covariances, (mean + dagger(mean)) / 2, identity))
    energy = on_label(jnp.mean(abs2(stack), axis=1), labels).sum(axis=0)
    energy = (_block_sums(energy, labels) / np.bincount(labels).astype(energy.dtype))[labels]
    basis = matmul(basis, whitener) * jnp.where(covariances | (energy == 0), 1, energy) ** -0.25
    overlap = on_label(cross(basis, probe(basis.shape, basis.dtype, stream=1)), labels)
    return matmul(basis, orthonormal(overlap, labels)) * lax.rsqrt(largest)


def fit_blocks(
    matrices: Operators, kind: Kind, sizes: tuple[int, ...], key: Array | None
) -> JointFit:
    """The basis that best makes the matrices block diagonal, with blocks of these sizes."""
    labels, m = block_labels(sizes), len(matrices)
    largest = lax.stop_gradient(jnp.max(jnp.abs(matrices), axis=(1, 2)))
    unit = safe_divide(matrices, largest[:, None, None])
    weights = probe((2, m), largest.dtype) if key is None else standard_normal(key, (2, m), largest)
    found = _batched_search(kind, sizes, False)(lax.stop_gradient(unit), weights)

    stack = to_stack(unit)
    moved = _moved(kind, sizes, transformed(stack, found.basis, kind), found.covariances, found.frozen)
    basis = matmul(found.basis, moved)
    if kind == "congruence":
        basis = _normalised(basis, stack, largest, labels, found.covariances)
    else:
        basis = orient(basis, labels)
    scaled = basis / lax.stop_gradient(jnp.max(jnp.abs(basis)))
    residual = off_block_share(jnp, to_operators(transformed(stack, scaled, kind)), labels)

    change = lax.stop_gradient(on_label(matmul(inverse(found.basis), scaled), labels))
    errors = matmul(inverse(change), matmul(found.errors.samples, change))
    squares = _block_sums(jnp.mean(jnp.sum(abs2(errors), axis=1), axis=0), labels)
    uncertainty = jnp.minimum(jnp.sqrt(squares / np.array(sizes, squares.dtype)), 1)
    # A similarity can shrink a coupling that runs one way only, by scaling the blocks apart.
    slight = epsilon(basis) ** 0.25
    shrunk = (residual > slight) & (found.misfit < slight * residual) & (kind == "similarity")
    status = first_failure(
        (Status.NOT_FINITE, jnp.all(jnp.isfinite(largest))),
        (Status.ZERO, jnp.any(largest > 0)),
        (Status.RANK_DEFICIENT, (found.blur < _LARGEST_BLUR) & ~shrunk),
        (Status.DEGENERATE, found.errors.identified),
        (Status.NOT_CONVERGED, found.converged),
    )
    uncertainty = no_derivative("uncertainty", uncertainty, matrices)
    return JointFit(basis, jnp.asarray(labels), residual, uncertainty, status)
