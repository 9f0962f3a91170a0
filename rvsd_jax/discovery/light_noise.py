"""Distinct orthogonal blocks under light noise, for a few times the price of exact ones.

The eigenvectors of one element still fall into groups, but close eigenvalues amplify the noise in
them. A Gauss–Newton step takes that out again.
"""

import numpy as np

from rvsd_jax.discovery.classes import look_alike
from rvsd_jax.discovery.eigenspaces import components, strongest_links
from rvsd_jax.discovery.exact import Exact, Graph
from rvsd_jax.discovery.findings import ordered
from rvsd_jax.discovery.fit import is_hermitian
from rvsd_jax.discovery.matrix_set import MatrixSet
from rvsd_jax.discovery.pairwise import BlockCommutator, solve_by_pairs
from rvsd_jax.discovery.proposals import is_tightly_coupled
from rvsd_jax.discovery.split import Split, block_sums, orthonormal, spans
from rvsd_jax.discovery.thresholds import CLEAR, PASSES, ROUNDING
from rvsd_jax.linalg.arrays import dagger


def _groups(graph: Graph) -> np.ndarray | None:
    """The eigenvectors' blocks, if their couplings have one clear gap."""
    if len(graph.weights) < len(graph.basis):
        return None
    links = np.append(strongest_links(graph.weights), np.diagonal(graph.weights).max())
    links = np.maximum(links, ROUNDING**2 * links.max())
    k = np.argmax(links[1:] / links[:-1])
    return components(graph.weights > links[k]) if links[k + 1] > CLEAR**2 * links[k] else None


def _pair_sums(stack: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The sum of squares between each two blocks, both ways, for the layout (n, m, n)."""
    sums = block_sums(np.einsum("ikj,ikj->ij", stack, stack.conj()).real, labels, labels)
    return (sums + sums.T).astype(float)


def _polished(operators: list, split: Split) -> tuple[Split, np.ndarray, np.ndarray] | None:
    """The split, its transformed operators, and each pair's misfit; None if it never settles."""
    basis, labels, n = split.basis, split.u_labels, len(split.basis)
    single = np.complex64 if basis.dtype.kind == "c" else np.float32
    for _ in range(PASSES):
        transformed = np.empty((len(operators), n, n), basis.dtype)
        for b, out in zip(operators, transformed, strict=True):
            np.matmul(dagger(basis), b @ basis, out=out)
        # The step is a small correction, so single precision loses nothing of it.
        rough = transformed.astype(single)
        operator = BlockCommutator(rough, split, "orthogonal", is_hermitian(transformed))
        outside = np.multiply(rough.swapaxes(0, 1), ~split.inside[:, None], order="C")
        scale = float(np.abs(outside[:, 0]).max()) or 1
        outside /= scale
        before = _pair_sums(outside, labels)
        gradient = operator.transpose(outside)
        x = solve_by_pairs(operator, split, -gradient, 0 * before, ROUNDING**0.5, before)
        after = _pair_sums(outside + operator(x), labels)
        turn = scale * operator.pairs.pair(x)[0]
        angle, rough = np.linalg.norm(turn), turn.astype(single)
        basis = basis + basis @ (turn + rough @ rough / 2)
        # What the linear model neglects must be below the noise, and below rounding in the basis.
        if angle**2 * before.sum() < after.sum() and angle**3 < ROUNDING * CLEAR:
            return split._replace(basis=basis, rows=dagger(basis)), transformed, scale**2 * after
        basis = orthonormal(basis)
    return None


def lightly_noisy_blocks(
    matrices: MatrixSet, graph: Graph, rng: np.random.Generator
) -> tuple[Exact, float] | None:
    """The blocks and their residual, if they are distinct and all lie at one level of noise."""
    groups = _groups(graph)
    if groups is None or not groups.any():
        return None
    each = np.arange(matrices.n)
    grouped = Split(graph.basis, dagger(graph.basis), each, each).relabelled(groups)
    split, classes = ordered(grouped, np.arange(grouped.count))
    operators = matrices.few(rng)
    polished = _polished(operators, split)
    if polished is None:
        return None
    split, transformed, misfits = polished

    sizes, apart = split.sizes[0], ~np.eye(split.count, dtype=bool)
    entries = (2 * len(operators) * np.outer(sizes, sizes))[apart]
    noise = (misfits[apart].sum() / entries.sum()) ** 0.5
    ratios = np.sqrt(misfits[apart] / entries) / noise
    # A pair may leave too much; and a block too little, if it belongs to a level of its own.
    quietest = np.sqrt(misfits.sum(axis=1) / (2 * len(operators) * sizes * (matrices.n - sizes)))
    if ratios.max() > CLEAR**0.5 or quietest.min() * CLEAR < noise:
        return None
    blocks = [transformed[:, x, x] for x in spans(split.u_labels)]
    for size in np.flatnonzero(np.bincount(sizes) > 1):
        alike = np.array([b for b in blocks if b.shape[1] == size])
        if look_alike(alike, "orthogonal", np.full(len(alike), noise), rng).max() + 1 < len(alike):
            return None
    members = sorted((np.flatnonzero(groups == j) for j in range(split.count)), key=len)
    loose = [
        split.basis[:, span]
        for span, x in zip(spans(split.u_labels), members, strict=True)
        if len(x) > 1 and not is_tightly_coupled(graph.spectrum[x], graph.weights[np.ix_(x, x)])
    ]
    residual = (misfits.sum() / 2 / np.vdot(transformed, transformed).real) ** 0.5
    return Exact(split, classes, loose, np.inf), float(residual)
