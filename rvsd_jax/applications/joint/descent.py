"""From the data to a minimum: a frame, eigenvectors, 1 × 1 blocks, and then their groups.

Each stage depends only on the matrices that the last one left, so the path, and with it the choice
among local minima, is the same in whatever basis the data come.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from rvsd_jax.applications.joint.criteria import (
    Criterion,
    OffBlock,
    Pham,
    Task,
    diagonals,
    in_field,
    transformed,
)
from rvsd_jax.applications.joint.grouping import couplings, group_by_sizes
from rvsd_jax.applications.joint.lbfgs import minimize
from rvsd_jax.linalg import lapack
from rvsd_jax.linalg.arrays import (
    abs2,
    cross,
    dagger,
    einsum,
    epsilon,
    matmul,
    safe_divide,
    select,
)
from rvsd_jax.linalg.shapes import Flag, Labels, Matrix, Operators, Scalar, Stack
from rvsd_jax.linalg.stacks import sum_inner, sum_outer, to_operators, to_stack

_CONTRAST = 3000.0
"""Matrices whose misfit is below 1 / √3000 count equally, and the others by their misfit."""
_FIRST_CONTRASTS = 300.0, 30.0, 3000.0
"""Those at which 1 × 1 blocks are fitted and grouped, in one attempt each."""
_MOST_STEPS, _ROUGH_STEPS = 5000, 200
ROUGH = 1e-3
"""The tolerance of a stage that only prepares the next; also a misfit that ends the attempts."""
_NEGLIGIBLE_SKEW = 1e-2

Weights = Float[Array, "2 m"]
"""Random coefficients for two combinations of the matrices."""


class Descent(NamedTuple):
    """A basis, and the criterion as seen from it."""

    criterion: Criterion
    basis: Matrix
    converged: Flag
    loss: Scalar
    misfit: Scalar


def begin(criterion: Criterion, basis: Matrix) -> Descent:
    infinite = jnp.full((), jnp.inf, basis.real.dtype)
    return Descent(criterion, basis, jnp.asarray(False), infinite, infinite)


def advance(last: Descent, start: Matrix, labels: Labels, rough: Flag | bool) -> Descent:
    """One minimisation, for blocks with these labels."""
    criterion = replace(last.criterion, inside=labels[:, None] == labels)
    tol = jnp.where(rough, ROUGH, epsilon(start) ** 0.5).astype(start.real.dtype)
    end = minimize(criterion, start, jnp.where(rough, _ROUGH_STEPS, _MOST_STEPS), tol)
    seen, basis = criterion.seen_from(end.basis), matmul(last.basis, end.basis)
    return Descent(seen, basis, end.converged, end.at.loss, end.at.misfit)


def _stay(last: Descent) -> Matrix:
    return jnp.eye(len(last.basis), dtype=last.basis.dtype)


def _grouped(sizes: tuple[int, ...], last: Descent) -> Matrix:
    return _stay(last)[:, group_by_sizes(couplings(last.criterion), sizes)]


class Covariances(NamedTuple):
    """Matrices seen from the start of a descent on Pham's criterion, if that suits them."""

    start: Descent
    suitable: Flag


def as_covariances(matrices: Operators, weights: Weights, like: Matrix) -> Covariances:
    """Start where the arithmetic and the harmonic mean are diagonal, each matrix of determinant 1.

    The criterion suits positive definite matrices whose skew parts are negligible beside the
    differences between them. The basis has the dtype of ``like``.
    """
    (m, n, _), hermitian = matrices.shape, (matrices + dagger(matrices)) / 2
    roots = jax.vmap(lapack.inverse_cholesky)(hermitian)
    inflation = jnp.sum(diagonals(to_stack(hermitian)).real * abs2(roots).sum(axis=2), axis=1)
    scales = jnp.exp(2 * jnp.mean(jnp.log(diagonals(to_stack(roots)).real), axis=1))
    whitener = lapack.inverse_cholesky(in_field(einsum("i,iab->ab", scales, hermitian) / m, like))
    # Slightly unequal weights part the eigenvalues that a symmetric design would tie.
    roots = to_stack(roots * jnp.sqrt((1 + 1e-4 * weights[0]) / scales)[:, None, None])
    precision = in_field(sum_outer(roots, roots), like)
    root = cross(whitener, lapack.inverse_cholesky(precision))
    basis = matmul(whitener, lapack.eigh(matmul(root, dagger(root)))[1])

    stack = transformed(to_stack(matrices) * scales[:, None], basis, "congruence")
    skew = (stack - stack.transpose(2, 1, 0).conj()) / 2
    stack -= skew
    levels = jnp.mean(diagonals(stack).real, axis=1)[:, None]
    differences = jnp.sum(abs2(stack - jnp.eye(n, dtype=stack.dtype)[:, None] * levels))
    suitable = jnp.all(inflation < 1 / (n * epsilon(like)))
    suitable &= jnp.sum(abs2(skew)) <= _NEGLIGIBLE_SKEW**2 * differences
    stack = jnp.where(suitable, stack, jnp.nan)  # This ends a descent at once.
    criterion = Pham(stack, jnp.eye(n, dtype=bool), 2 * lapack.log_determinant(basis), True)
    return Covariances(begin(criterion, basis), suitable)


def descend_pham(task: Task, start: Descent) -> Descent:
    """Minimise Pham's criterion."""
    end = advance(start, _stay(start), jnp.arange(sum(task.sizes)), not task.diagonal)
    if task.diagonal:
        return end
    assert isinstance(end.criterion, Pham)
    end = end._replace(criterion=replace(end.criterion, diagonal=False))
    return advance(end, _grouped(task.sizes, end), jnp.asarray(task.labels), False)


class _Stage(NamedTuple):
    start: Callable[[Descent], Matrix]
    labels: np.ndarray
    contrast: float | Scalar
    rough: bool


def _run(first: Descent, stages: Sequence[_Stage]) -> Descent:
    """Stages on the off-block criterion, which share one compiled solver."""
    starts, labels, contrasts, rough = zip(*stages, strict=True)

    def run(last: Descent, stage: tuple[Any, ...]) -> tuple[Descent, None]:
        number, labels, contrast, rough = stage
        start = lax.switch(number, starts, last)
        assert isinstance(last.criterion, OffBlock)
        last = last._replace(criterion=replace(last.criterion, contrast=contrast))
        return advance(last, start, labels, rough), None

    levels = jnp.array(contrasts, first.loss.dtype)
    return lax.scan(
        run, first, (np.arange(len(stages)), np.array(labels), levels, np.array(rough))
    )[0]


def _eigenvectors(task: Task, weights: Weights, last: Descent) -> Matrix:
    """Of a Hermitian element of the algebra. In the canonical frame each lies in an exact block."""
    stack = last.criterion.stack
    if task.criterion == "pooled":  # Like that criterion, this ignores a rotation of the matrices.
        return lapack.eigh(sum_outer(stack, stack) + sum_inner(stack, stack))[1]
    norms = jnp.sqrt(jnp.sum(abs2(stack), axis=(0, 2)))
    x, y = to_operators(matmul(safe_divide(weights, norms).astype(stack.dtype), stack))
    element = x + matmul(x, y)  # Real skew matrices show only in a product.
    return lapack.eigh(element + dagger(element))[1]


def off_block(task: Task, stack: Stack, frozen: Flag | bool = False) -> OffBlock:
    """The off-block criterion of a task."""
    one, labels = jnp.ones((), stack.real.dtype), task.labels
    inside, pooled = jnp.asarray(labels[:, None] == labels), task.criterion == "pooled"
    return OffBlock(stack, inside, _CONTRAST * one, 0 * one, jnp.asarray(frozen), task.kind, pooled)


def descend_off_block(task: Task, stack: Stack, weights: Weights) -> Descent:
    """Minimise the off-block criterion. With larger blocks, keep the best of several groupings."""
    start = begin(off_block(task, stack), task.identity(stack))
    singles = np.arange(len(stack), dtype=np.int32)
    if task.kind != "orthogonal":
        # The second pass removes the rounding errors of an ill-conditioned first.
        start = _run(start, [_Stage(_stay, singles, 1, True)] * 2)

    def attempt(contrast: float | Scalar) -> Descent:
        stages = [_Stage(partial(_eigenvectors, task, weights), singles, contrast, True)]
        if not task.diagonal:
            stages.append(_Stage(partial(_grouped, task.sizes), task.labels, contrast, True))
        return _run(start, [*stages, _Stage(_stay, task.labels, _CONTRAST, False)])

    if task.diagonal or task.criterion == "pooled":
        return attempt(_FIRST_CONTRASTS[0])

    def again(state: tuple[Array, Descent]) -> tuple[Array, Descent]:
        count, best = state
        return count + 1, _better(best, attempt(jnp.array(_FIRST_CONTRASTS)[count]))

    def in_doubt(state: tuple[Array, Descent]) -> Flag:
        return (state[0] < len(_FIRST_CONTRASTS)) & ~(state[1].misfit < ROUGH)

    return lax.while_loop(in_doubt, again, (jnp.int32(0), begin(start.criterion, start.basis)))[1]


def _better(first: Descent, second: Descent) -> Descent:
    """The lower of two minima, and the first if they are the same one."""
    lower = second.loss < first.loss - epsilon(first.loss) ** 0.5
    wins = jnp.where(first.converged == second.converged, lower, second.converged)
    return select(wins | ~jnp.isfinite(first.loss), second, first)
