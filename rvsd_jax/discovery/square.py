"""The search for square matrices as a whole, with shortcuts for orthogonal blocks."""

import numpy as np

from rvsd_jax.discovery.exact import EXACT, Exact, Graph, exact_blocks, misfits
from rvsd_jax.discovery.findings import Findings, level
from rvsd_jax.discovery.levels import has_light_split
from rvsd_jax.discovery.light_noise import lightly_noisy_blocks
from rvsd_jax.discovery.matrix_set import WORKING_COPIES, MatrixSet
from rvsd_jax.discovery.precision import Precision, stored_precision
from rvsd_jax.discovery.search import search
from rvsd_jax.discovery.split import Kind, Split, rms, spans, triangular_factor
from rvsd_jax.discovery.thresholds import CLEAR, DENSE, ELEMENTS
from rvsd_jax.linalg.arrays import abs2, dagger
from rvsd_jax.linalg.limits import require_memory


def _splits_again(matrices: MatrixSet, columns: np.ndarray, rng: np.random.Generator) -> bool:
    """Whether an exact block has blocks of its own, at a higher level of noise."""
    block = np.array([dagger(columns) @ (x @ columns) for x in matrices.few(rng)])
    return has_light_split(block, "orthogonal", rng)


def _counts_blocks(matrices: MatrixSet, split: Split, rng: np.random.Generator) -> bool:
    """Whether two blocks are not zero. Noise leaves one block too, and dead channels beside it."""
    image = (rng.standard_normal(matrices.n) @ matrices.random(rng)) @ split.basis
    sizes = np.bincount(split.u_labels, abs2(image)) ** 0.5
    return bool(np.sum(sizes > EXACT * sizes.max()) > 1)


def _verified(
    matrices: MatrixSet, graph: Graph, precision: Precision, rng: np.random.Generator
) -> tuple[Exact, float] | None:
    """The exact blocks and their residual, if there are any."""
    found = exact_blocks(matrices, graph, rng)
    if found is None:
        return None
    rounding = max(precision.relative, precision.absolute * matrices.n * matrices.scales.max())
    residual, worst = misfits(matrices, found, rng)
    if worst > EXACT or (rounding > EXACT and found.closest < CLEAR * rounding):
        return None
    return found, residual


def _shortcut(
    matrices: MatrixSet, exact: bool, part: bool, precision: Precision, rng: np.random.Generator
) -> tuple[Exact, float] | None:
    """Blocks from one eigendecomposition, if they are the only answer or the one asked for."""
    # In a large network, an unlucky element hardly tells some vertices apart.
    for _ in range(ELEMENTS // 2 if exact else 1):
        graph = Graph.of(matrices, rng)
        if quick := _verified(matrices, graph, precision, rng):
            break
    if exact:
        return quick
    if not (quick and (part or _counts_blocks(matrices, quick[0].split, rng))):
        quick = lightly_noisy_blocks(matrices, graph, rng) if matrices.n**2 > DENSE else None
        if not (quick and _counts_blocks(matrices, quick[0].split, rng)):
            return None
    return None if any(_splits_again(matrices, x, rng) for x in quick[0].loose) else quick


def _tidy(found: Findings, kind: Kind) -> Split:
    """With the first block of each class orthonormal, and its copies aligned with it."""
    basis, factors = found.split.basis.copy(), {}
    for span, group in zip(spans(found.split.u_labels), found.classes, strict=True):
        if group not in factors:
            factors[group] = np.linalg.inv(triangular_factor(basis[:, span]))
        basis[:, span] = basis[:, span] @ factors[group]
        if kind == "similarity":
            basis[:, span] *= len(factors[group]) ** 0.5 / np.linalg.norm(basis[:, span])
    rows = np.linalg.inv(basis) if kind == "similarity" else dagger(basis)
    return found.split._replace(basis=basis, rows=rows)


def _residual(matrices: MatrixSet, split: Split) -> float:
    if split.count == 1:
        return 0.0
    energy = abs2(split.rows @ matrices.normalized() @ split.basis)
    totals = energy.sum(axis=(1, 2))
    return rms(np.sqrt(energy[:, ~split.inside].sum(axis=1) / np.where(totals > 0, totals, 1)))


def search_square(
    matrices: MatrixSet,
    kind: Kind,
    tol: float | None,
    rng: np.random.Generator,
    *,
    precision: Precision | None = None,
    part: bool = False,
) -> tuple[Findings, float]:
    """The blocks, and the share of each matrix that lies off them, as a root mean square.

    Args:
        precision: How finely the matrices were stored. If None it is read from them.
        part: Whether they are one of several exact blocks, and so cannot hold heavy noise.
    """
    n = matrices.n
    require_memory(WORKING_COPIES * n**2, matrices.dtype, f"a basis of size {n:,}")
    if not matrices.scales.any():
        split = Split(np.eye(n), np.eye(n), np.arange(n), np.arange(n))
        return Findings(split, np.zeros(n, int), 0.0, (level(split, 0),)), 0.0
    tol = 0.0 if tol is None and matrices.is_pattern() else tol
    precision = precision or stored_precision(matrices.values)
    # Whatever commutes with a normal matrix commutes with its adjoint, so the kinds then agree.
    orthogonal = kind == "orthogonal" or (kind == "similarity" and matrices.is_normal(rng))
    comparable = matrices.smallest > precision.arithmetic
    if orthogonal and comparable and (tol or 0) <= EXACT:
        quick = _shortcut(matrices, tol is not None, part, precision, rng)
        if quick is not None:
            (split, classes, *_), residual = quick
            noise = residual if split.count > 1 else np.nan
            return Findings(split, classes, noise, (level(split, noise),)), residual
    found = search(matrices.dense(), kind, rng, tol=tol, precision=precision, weigh=True)
    if kind != "orthogonal":
        found = found._replace(split=_tidy(found, kind))
    return found, _residual(matrices, found.split)
