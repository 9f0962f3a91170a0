"""Orthogonal blocks of noise-free matrices, for the price of one eigendecomposition.

After Murota, Kanno, Kojima and Kojima: the eigenspaces of one Hermitian element of the matrix
algebra, joined wherever a second element couples them, span the classes of blocks.
"""

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse import csgraph

from rvsd_jax.core.discovery.matrix_set import MatrixSet
from rvsd_jax.core.discovery.structure import (
    Structure,
    block_sums,
    cut,
    gaussian,
    polar,
)
from rvsd_jax.linalg.arrays import abs2, dagger

# Both are relative to matrices of Frobenius norm about 1.
_COUPLED = 1e-8
_DISTINCT = 1e-7
_ROUNDS = 4
_SAMPLED_FROM = 512
_SAMPLES = 24


def _spans(labels: np.ndarray) -> list[slice]:
    ends = np.cumsum(np.bincount(labels))
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def _eigenspaces(matrices: MatrixSet, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal columns, and labels for the eigenspaces of a generic Hermitian element."""
    element = matrices.random(rng)
    element = element + element.T.conj()
    values, basis = np.linalg.eigh(element.toarray() if matrices.sparse else element)
    # Close eigenvalues would mix their vectors, so they are left for other elements to separate.
    labels = cut(values, max(_DISTINCT, min(1e-3, 0.005 / len(values)) * np.ptp(values)))
    for _ in range(_ROUNDS):
        shared = np.flatnonzero(np.bincount(labels)[labels] > 1)
        if len(shared) == 0:
            break
        other, columns = matrices.random(rng), basis[:, shared]
        coupled = [dagger(x @ columns) @ basis for x in (other, other.T.conj())]
        weights = rng.standard_normal((2, labels[-1] + 1))[:, labels] * matrices.n**0.5
        starts = np.diff(labels, prepend=-1) > 0
        for span in (span for span in _spans(labels) if span.stop - span.start > 1):
            first = np.searchsorted(shared, span.start)
            rows = [x[first : first + span.stop - span.start] for x in coupled]
            local = sum(
                x[:, span] + (x * w) @ dagger(x) for x, w in zip(rows, weights, strict=True)
            )
            values, rotation = np.linalg.eigh(local)
            basis[:, span] = basis[:, span] @ rotation
            starts[span.start + 1 : span.stop] = np.diff(values) > max(
                _DISTINCT, 1e-4 * np.ptp(values)
            )
        labels, before = np.cumsum(starts) - 1, labels[-1]
        if labels[-1] == before:
            break
    return basis, labels


def _align(columns: np.ndarray, coupling: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Rotate t eigenspaces so that the strongest couplings are multiples of the identity."""
    t = len(weights)
    k = len(coupling) // t
    tiles = coupling.reshape(t, k, t, k)
    tree = csgraph.minimum_spanning_tree(scipy.sparse.csr_array(-np.triu(weights, 1)))
    order, parents = csgraph.breadth_first_order(tree, 0, directed=False)
    turns = np.tile(np.eye(k, dtype=coupling.dtype), (t, 1, 1))
    for child in order[1:]:
        there, back = tiles[child, :, parents[child]], dagger(tiles[parents[child], :, child])
        turns[child] = polar(max(there, back, key=np.linalg.norm)) @ turns[parents[child]]
    return (columns.reshape(-1, t, k).swapaxes(0, 1) @ turns).swapaxes(0, 1)


def _copies(loops: np.ndarray, rng: np.random.Generator, depth: int) -> Structure | None:
    """Split the k dimensions of an eigenspace, given k×k matrices that couple it to itself."""
    k = loops.shape[1]
    loops = loops - np.trace(loops, axis1=1, axis2=2)[:, None, None] * np.eye(k) / k
    _, values, span = np.linalg.svd(loops.reshape(len(loops), -1), full_matrices=False)
    units = span[values > 10 * _COUPLED].reshape(-1, k, k) * k**0.5
    # Skew units that anticommute make the complex numbers or the quaternions: nothing splits them.
    products = np.einsum("aji,bjk->abik", units.conj(), units)
    clifford = (
        products + products.swapaxes(0, 1) - 2 * np.multiply.outer(np.eye(len(units)), np.eye(k))
    )
    real = units.dtype.kind != "c" and np.allclose(units, -dagger(units), atol=1e-5)
    if len(units) and not (real and np.allclose(clifford, 0, atol=1e-5)):
        return exact_blocks(MatrixSet.of(units), rng, depth + 1) if depth < _ROUNDS else None
    spinners = [np.eye(k), *units[:2], *([units[0] @ units[1]] if len(units) > 1 else [])]
    basis = np.zeros((k, 0), loops.dtype) if len(units) else np.eye(k, dtype=loops.dtype)
    while basis.shape[1] < k:
        vector = scipy.linalg.null_space(basis.T)[:, 0] if basis.size else np.eye(k)[0]
        basis = np.column_stack([basis, *(unit @ vector for unit in spinners)])
    labels = np.arange(k) // len(spinners)
    return Structure(basis, dagger(basis), labels, labels, np.zeros(labels[-1] + 1, int))


def exact_blocks(matrices: MatrixSet, rng: np.random.Generator, depth: int = 0) -> Structure | None:
    """The finest orthogonal blocks, not yet verified; None if the eigenspaces are inconsistent."""
    basis, spaces = _eigenspaces(matrices, rng)
    coupling = dagger(basis) @ (matrices.random(rng) @ basis)
    weights = block_sums(abs2(coupling), spaces, spaces)
    weights += weights.T
    count, groups = csgraph.connected_components(
        scipy.sparse.csr_array(weights > _COUPLED**2), directed=False
    )
    widths, labels, classes = np.bincount(spaces), np.zeros(matrices.n, int), [-1]
    others = [matrices.random(rng) for _ in range(4 if widths.max() > 1 else 0)]
    for members in (np.flatnonzero(groups == group) for group in range(count)):
        indices, k = np.flatnonzero(groups[spaces] == groups[members[0]]), widths[members[0]]
        if np.any(widths[members] != k):
            return None
        labels[indices] = len(classes) - 1
        if k == 1:
            classes.append(classes[-1] + 1)
            continue
        columns = _align(
            basis[:, indices], coupling[np.ix_(indices, indices)], weights[np.ix_(members, members)]
        )
        mixed = [
            np.tensordot(columns, gaussian(rng, (len(members),), basis.dtype), (1, 0))
            for _ in range(2 * len(others))
        ]
        loops = [dagger(a) @ (b @ c) for a, b, c in zip(mixed, others, mixed[::-1], strict=False)]
        inner = _copies(np.array(loops), rng, depth)
        if inner is None:
            return None
        basis[:, indices] = (columns @ inner.basis).reshape(len(basis), -1)
        labels[indices] += np.tile(inner.u_labels, len(members))
        classes += (classes[-1] + 1 + inner.classes).tolist()
    found = Structure(basis, dagger(basis), labels, labels, np.array(classes[1:])).ordered()
    return found._replace(rows=dagger(found.basis))


def orthogonal_residual(matrices: MatrixSet, found: Structure, rng: np.random.Generator) -> float:
    """The root mean square over the matrices of the share that lies off the blocks.

    In large matrices, each large block is tested on random combinations of its columns.
    """
    if len(found.classes) == 1:
        return 0.0
    spans, shares = _spans(found.u_labels), []
    samples = [found.basis[:, span] for span in spans]
    for k, x in enumerate(samples):
        if matrices.n > _SAMPLED_FROM and x.shape[1] > _SAMPLES:
            samples[k] = x @ rng.standard_normal((x.shape[1], _SAMPLES)) / _SAMPLES**0.5
    columns, ends = np.hstack(samples), np.cumsum([x.shape[1] for x in samples])
    for matrix in matrices.witnesses(rng):
        image = matrix @ columns
        total = np.linalg.norm(image)
        for span, part in zip(spans, np.split(image, ends[:-1], axis=1), strict=True):
            part -= found.basis[:, span] @ (found.rows[span] @ part)
        shares.append(float(np.linalg.norm(image) / total) if total else 0.0)
    return float(np.sqrt(np.mean(np.square(shares))))
