"""The search for square matrices, dense or sparse, with shortcuts for orthogonal blocks."""

import numpy as np

from rvsd_jax.discovery.exact import Exact, Graph, exact_blocks, misfits
from rvsd_jax.discovery.findings import Findings, level
from rvsd_jax.discovery.levels import has_light_split
from rvsd_jax.discovery.light_noise import lightly_noisy_blocks
from rvsd_jax.discovery.matrix_set import MatrixSet
from rvsd_jax.discovery.precision import Precision, stored_precision
from rvsd_jax.discovery.search import search
from rvsd_jax.discovery.split import Kind, Split
from rvsd_jax.discovery.thresholds import CLEAR, DENSE, ELEMENTS, ROUNDING
from rvsd_jax.linalg.arrays import dagger

_EXACT = ROUNDING * CLEAR**2
"""What the eigenvectors of an exact problem may leave off its blocks: they are not polished."""


def _splits_again(matrices: MatrixSet, columns: np.ndarray, rng: np.random.Generator) -> bool:
    """Whether an exact block has blocks of its own, at a higher level of noise."""
    block = np.array([dagger(columns) @ (x @ columns) for x in matrices.few(rng)])
    return has_light_split(block, "orthogonal", rng)


def _verified(
    matrices: MatrixSet, graph: Graph, exact: bool, precision: Precision, rng: np.random.Generator
) -> tuple[Exact, float] | None:
    """The exact blocks and their residual, if there are any."""
    found = exact_blocks(matrices, graph, rng)
    if found is None or (found.split.count == 1 and not exact):  # Noise also leaves one block.
        return None
    rounding = max(precision.relative, precision.absolute * matrices.n * matrices.scales.max())
    residual, worst = misfits(matrices, found, rng)
    if worst > _EXACT or (rounding > _EXACT and found.closest < CLEAR * rounding):
        return None
    return found, residual


def _shortcut(
    matrices: MatrixSet, exact: bool, precision: Precision, rng: np.random.Generator
) -> tuple[Exact, float] | None:
    """Blocks from one eigendecomposition, if they are the only answer or the one asked for."""
    # In a large network, an unlucky element hardly tells some vertices apart.
    for _ in range(ELEMENTS // 2 if exact else 1):
        graph = Graph.of(matrices, rng)
        if quick := _verified(matrices, graph, exact, precision, rng):
            break
    if quick is None and not exact and matrices.n**2 > DENSE:
        quick = lightly_noisy_blocks(matrices, graph, rng)
    if quick and not exact and any(_splits_again(matrices, x, rng) for x in quick[0].loose):
        return None
    return quick


def search_square(
    matrices: MatrixSet, kind: Kind, tol: float | None, rng: np.random.Generator
) -> tuple[Findings, float | None]:
    """The blocks; and the share that lies off them, if it is known without transforming."""
    n = matrices.n
    if not matrices.scales.any():
        split = Split(np.eye(n), np.eye(n), np.arange(n), np.arange(n))
        return Findings(split, np.zeros(n, int), 0.0, (level(split, 0),)), 0.0
    tol = 0.0 if tol is None and matrices.is_pattern() else tol
    precision = stored_precision(matrices.values)
    # Whatever commutes with a normal matrix commutes with its adjoint, so the kinds then agree.
    orthogonal = kind == "orthogonal" or (kind == "similarity" and matrices.is_normal(rng))
    comparable = matrices.smallest > precision.arithmetic
    if orthogonal and comparable and (tol or 0) <= _EXACT:
        quick = _shortcut(matrices, tol is not None, precision, rng)
        if quick is not None:
            found, residual = quick
            noise = residual if found.split.count > 1 else np.nan
            return Findings(
                found.split, found.classes, noise, (level(found.split, noise),)
            ), residual
    return search(matrices.dense(), kind, rng, tol=tol, precision=precision, weigh=True), None
