"""Orthogonal blocks of noise-free matrices, for the price of one eigendecomposition.

After Murota, Kanno, Kojima and Kojima: the eigenspaces of one Hermitian element of the matrix
algebra, joined wherever a second element couples them, span the classes of blocks.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse import csgraph

from rvsd_jax.discovery.findings import ordered
from rvsd_jax.discovery.matrix_set import MatrixSet
from rvsd_jax.discovery.proposals import is_tightly_coupled
from rvsd_jax.discovery.split import Split, block_sums, gaussian, polar, spans
from rvsd_jax.discovery.thresholds import CLEAR, DENSE, ROUNDING, UNEVEN
from rvsd_jax.linalg.arrays import abs2, dagger

EXACT = ROUNDING * CLEAR**2
"""What the eigenvectors of an exact problem may leave off its blocks: they are not polished."""

# Eigenvalues this far apart leave their vectors half the digits. The matrices have norm about 1.
_DISTINCT = ROUNDING**0.5
_COUPLED = _DISTINCT / CLEAR
_ROUNDS = 4
_SAMPLES = 24


class Algebra(Protocol):
    """Matrices of order n, seen through random combinations."""

    @property
    def n(self) -> int: ...

    def random(self, rng: np.random.Generator) -> Any: ...


class Exact(NamedTuple):
    """Blocks that are still to be verified."""

    split: Split
    classes: np.ndarray
    loose: list[np.ndarray]
    """The columns of one block from each class that might split again, with a little noise."""
    closest: float
    """The least distance between two eigenvalues that were told apart, over their spread."""


def _eigenspaces(matrices: Algebra, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """A generic Hermitian element's eigenvalues, eigenvectors, and labels for its eigenspaces."""
    element = matrices.random(rng)
    element = element + element.T.conj()
    spectrum, basis = np.linalg.eigh(
        element.toarray() if scipy.sparse.issparse(element) else element
    )
    # Close eigenvalues would mix their vectors, so they are left for other elements to separate.
    apart = max(_DISTINCT, np.ptp(spectrum) / len(spectrum) / CLEAR**1.5)
    labels = np.cumsum(np.diff(spectrum, prepend=spectrum[0]) > apart)
    for _ in range(_ROUNDS):
        shared = np.flatnonzero(np.bincount(labels)[labels] > 1)
        if len(shared) == 0:
            break
        other, columns = matrices.random(rng), basis[:, shared]
        coupled = [dagger(x @ columns) @ basis for x in (other, other.T.conj())]
        weights = rng.standard_normal((2, labels[-1] + 1))[:, labels] * matrices.n**0.5
        starts = np.diff(labels, prepend=-1) > 0
        for span in (span for span in spans(labels) if span.stop - span.start > 1):
            first = np.searchsorted(shared, span.start)
            rows = [x[first : first + span.stop - span.start] for x in coupled]
            local = sum(
                x[:, span] + (x * w) @ dagger(x) for x, w in zip(rows, weights, strict=True)
            )
            values, rotation = np.linalg.eigh(local)
            basis[:, span] = basis[:, span] @ rotation
            starts[span.start + 1 : span.stop] = np.diff(values) > max(
                _COUPLED, np.ptp(values) / CLEAR**3
            )
        labels, before = np.cumsum(starts) - 1, labels[-1]
        if labels[-1] == before:
            break
    return spectrum, basis, labels


class Graph(NamedTuple):
    """The eigenspaces of one generic element, and how a second one couples them."""

    spectrum: np.ndarray
    basis: np.ndarray
    spaces: np.ndarray
    """The eigenspace of each column."""
    coupling: np.ndarray
    weights: np.ndarray
    """The sum of squares of the couplings between each two eigenspaces."""

    @staticmethod
    def of(matrices: Algebra, rng: np.random.Generator) -> Graph:
        spectrum, basis, spaces = _eigenspaces(matrices, rng)
        coupling = dagger(basis) @ (matrices.random(rng) @ basis)
        weights = block_sums(abs2(coupling), spaces, spaces)
        return Graph(spectrum, basis, spaces, coupling, weights + weights.T)


def aligned_eigenspaces(
    columns: np.ndarray, coupling: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Rotate t eigenspaces so that the strongest couplings are multiples of the identity."""
    t = len(weights)
    k = len(coupling) // t
    tiles = coupling.reshape(t, k, t, k)
    tree = csgraph.minimum_spanning_tree(scipy.sparse.csr_array(-np.triu(weights, 1)))
    order, parents = csgraph.breadth_first_order(tree, 0, directed=False)
    turns = np.tile(np.eye(k, dtype=coupling.dtype), (t, 1, 1))
    for child in order[1:]:
        there, back = tiles[child, :, parents[child]], dagger(tiles[parents[child], :, child])
        # The two are often equally strong, and equivalent blocks must then choose alike.
        turns[child] = polar(max(there, back / UNEVEN, key=np.linalg.norm)) @ turns[parents[child]]
    return (columns.reshape(-1, t, k).swapaxes(0, 1) @ turns).swapaxes(0, 1)


def _copies(loops: np.ndarray, rng: np.random.Generator, depth: int) -> Exact | None:
    """Split the k dimensions of an eigenspace, given k×k matrices that couple it to itself."""
    k = loops.shape[1]
    loops = loops - np.trace(loops, axis1=1, axis2=2)[:, None, None] * np.eye(k) / k
    _, values, span = np.linalg.svd(loops.reshape(len(loops), -1), full_matrices=False)
    units = span[values > _DISTINCT].reshape(-1, k, k) * k**0.5
    # Skew units that anticommute make the complex numbers or the quaternions: nothing splits them.
    products = np.einsum("aji,bjk->abik", units.conj(), units)
    clifford = (
        products + products.swapaxes(0, 1) - 2 * np.multiply.outer(np.eye(len(units)), np.eye(k))
    )
    real = units.dtype.kind != "c" and np.allclose(units, -dagger(units), atol=CLEAR * _DISTINCT)
    if len(units) and not (real and np.allclose(clifford, 0, atol=CLEAR * _DISTINCT)):
        inner = MatrixSet.of(units)
        return (
            exact_blocks(inner, Graph.of(inner, rng), rng, depth + 1) if depth < _ROUNDS else None
        )
    algebra = [np.eye(k), *units[:2], *([units[0] @ units[1]] if len(units) > 1 else [])]
    basis = np.zeros((k, 0), loops.dtype) if len(units) else np.eye(k, dtype=loops.dtype)
    while basis.shape[1] < k:
        vector = scipy.linalg.null_space(basis.T)[:, 0] if basis.size else np.eye(k)[0]
        basis = np.column_stack([basis, *(unit @ vector for unit in algebra)])
    labels = np.arange(k) // len(algebra)
    return Exact(Split(basis, dagger(basis), labels, labels), np.zeros(labels[-1] + 1, int), [], 1)


def exact_blocks(
    matrices: MatrixSet, graph: Graph, rng: np.random.Generator, depth: int = 0
) -> Exact | None:
    """The finest orthogonal blocks, not yet verified; None if the eigenspaces are inconsistent."""
    spectrum, basis, spaces, coupling, weights = graph
    count, groups = csgraph.connected_components(
        scipy.sparse.csr_array(weights > _COUPLED**2), directed=False
    )
    widths, labels, classes = np.bincount(spaces), np.zeros(matrices.n, int), [-1]
    others = [matrices.random(rng) for _ in range(4 if widths.max() > 1 else 0)]
    values, loose = np.bincount(spaces, spectrum) / widths, []
    for members in (np.flatnonzero(groups == group) for group in range(count)):
        indices, k = np.flatnonzero(groups[spaces] == groups[members[0]]), widths[members[0]]
        if np.any(widths[members] != k):
            return None
        labels[indices] = len(classes) - 1
        # In a large block, only a split that would outrank the exact one is worth a search.
        bound = _DISTINCT if len(members) > DENSE else 1 / CLEAR
        among = weights if count == 1 else weights[np.ix_(members, members)]
        if len(members) > 1 and not is_tightly_coupled(values[members], among, bound):
            loose.append(len(classes) - 1)
        if k == 1:
            classes.append(classes[-1] + 1)
            continue
        columns = aligned_eigenspaces(basis[:, indices], coupling[np.ix_(indices, indices)], among)
        mixed = [
            np.tensordot(columns, gaussian(rng, (len(members),), basis.dtype), (1, 0))
            for _ in range(2 * len(others))
        ]
        loops = [dagger(a) @ (b @ c) for a, b, c in zip(mixed, others, mixed[::-1], strict=False)]
        inner = _copies(np.array(loops), rng, depth)
        if inner is None:
            return None
        basis[:, indices] = (columns @ inner.split.basis).reshape(len(basis), -1)
        labels[indices] += np.tile(inner.split.u_labels, len(members))
        classes += (classes[-1] + 1 + inner.classes).tolist()
    split, numbers = ordered(Split(basis, dagger(basis), labels, labels), np.array(classes[1:]))
    closest = np.diff(values).min(initial=np.inf) / (np.std(spectrum) or 1)
    return Exact(split, numbers, [basis[:, labels == j] for j in loose], closest)


def misfits(matrices: MatrixSet, found: Exact, rng: np.random.Generator) -> tuple[float, float]:
    """The share that lies off the blocks, and the worst block's misfit, its first copy included.

    Both are root mean squares over the matrices. In large matrices, each large block is tested on
    random combinations of its columns.
    """
    basis, blocks = found.split.basis, spans(found.split.u_labels)
    if len(blocks) == 1:
        return 0.0, 0.0
    samples = [basis[:, span] for span in blocks]
    mixing: dict[int, np.ndarray] = {}
    for j, x in enumerate(samples):
        if matrices.n > DENSE and (d := x.shape[1]) > _SAMPLES:
            mixing.setdefault(d, rng.standard_normal((d, _SAMPLES)) / _SAMPLES**0.5)
            samples[j] = x @ mixing[d]
    columns, ends = np.hstack(samples), np.cumsum([x.shape[1] for x in samples])
    firsts = np.searchsorted(found.classes, found.classes)
    squares = []
    for matrix in matrices.witnesses(rng):
        image = matrix @ columns
        total, parts = np.linalg.norm(image) or 1, np.split(image, ends[:-1], axis=1)
        inside = [dagger(basis[:, span]) @ x for span, x in zip(blocks, parts, strict=True)]
        for span, part, block in zip(blocks, parts, inside, strict=True):
            part -= basis[:, span] @ block
        outside = np.add.reduceat(abs2(image).sum(axis=0), np.append(0, ends[:-1]))
        unequal = [0 if j == k else abs2(inside[j] - inside[k]).sum() for j, k in enumerate(firsts)]
        squares.append(np.array([outside, unequal]) / total**2)
    outside, unequal = np.mean(squares, axis=0)
    worst = np.max((outside + unequal) * matrices.n / found.split.sizes[0])
    return float(outside.sum() ** 0.5), float(worst**0.5)
