"""After splitting: polish the bases, then find and align equivalent blocks."""

import numpy as np
import scipy

from rvsd_jax.core.discovery.commutator import Commutator, null_element
from rvsd_jax.core.discovery.splitting import Part, join, rows_for
from rvsd_jax.core.discovery.structure import Kind, Structure, block_sums, polar
from rvsd_jax.linalg.arrays import abs2, dagger

_STEPS = 8


def _separate(
    operators: np.ndarray, kind: Kind, parts: list[Part]
) -> tuple[np.ndarray, np.ndarray]:
    """The operators in the parts' bases: on the blocks, and off them."""
    basis, v_basis, u_labels, v_labels = join(parts)
    full = rows_for(kind, basis, v_basis) @ operators @ basis
    blocks = np.where(v_labels[:, None] == u_labels, full, 0)
    return blocks, full - blocks


def _step(
    kind: Kind, parts: list[Part], blocks: np.ndarray, outside: np.ndarray, damping: float
) -> list[Part]:
    operator = Commutator(blocks, kind, sign=-1)
    b = -operator.pull_back(np.hstack(list(outside))).view(float)
    normal = scipy.sparse.linalg.LinearOperator(
        (b.size, b.size),
        lambda x: operator(x.view(blocks.dtype)).view(float) + damping * x,
        dtype=float,
    )
    x, y = operator.pair(
        scipy.sparse.linalg.cg(normal, b, rtol=1e-3, maxiter=300)[0].view(blocks.dtype)
    )
    basis, v_basis, u_labels, v_labels = join(parts)
    basis = polar(basis + basis @ x) if kind == "orthogonal" else basis + basis @ x
    v_basis = v_basis + v_basis @ y if kind == "equivalence" else basis
    return [
        Part(np.linalg.qr(basis[:, u_labels == k])[0], np.linalg.qr(v_basis[:, v_labels == k])[0])
        for k in range(len(parts))
    ]


def polish(
    operators: np.ndarray, kind: Kind, parts: list[Part], damping: float
) -> tuple[list[Part], float]:
    """Gauss–Newton steps on the off-block part; also return its share of the norm.

    The damping keeps equivalent blocks from drifting into each other.
    """
    blocks, outside = _separate(operators, kind, parts)
    for _ in range(_STEPS):
        before = np.linalg.norm(outside)
        if before <= 1e-15 * np.linalg.norm(blocks):
            break
        moved = _step(kind, parts, blocks, outside, damping)
        trial = _separate(operators, kind, moved)
        if np.linalg.norm(trial[1]) < before:
            parts, (blocks, outside) = moved, trial
        if np.linalg.norm(outside) > 0.999 * before:
            break
    return parts, float(np.linalg.norm(outside) / np.linalg.norm(blocks))


def classify(
    operators: np.ndarray, kind: Kind, parts: list[Part], threshold: float, rng: np.random.Generator
) -> Structure:
    """Group equivalent blocks, and give each copy the basis in which it equals the first.

    A random element of the blocks' own algebra maps each block onto every copy of it.
    """
    basis, v_basis, u_labels, v_labels = join(parts)
    blocks, classes = _separate(operators, kind, parts)[0], np.arange(len(parts))
    tied = kind in ("orthogonal", "similarity")
    operator = Commutator(blocks, "similarity" if tied else "equivalence")
    element = null_element(operator, threshold, operator.random(rng, hermitian=False))
    if element is None:
        return Structure(
            basis, rows_for(kind, basis, v_basis), u_labels, v_labels, classes, simple=True
        )
    d, e = operator.pair(element)
    misfit = abs2(operator.residuals(element)).reshape(len(e), -1, len(d)).sum(axis=1)
    sizes = block_sums(abs2(d), u_labels, u_labels) + block_sums(abs2(e), v_labels, v_labels)
    maps = block_sums(misfit, v_labels, u_labels) < threshold**2 * sizes
    for j, k in zip(*np.nonzero(np.tril(maps, -1)), strict=True):
        u, u_first, v, v_first = u_labels == j, u_labels == k, v_labels == j, v_labels == k
        turns = [d[np.ix_(u, u_first)], e[np.ix_(v, v_first)]]
        invertible = all(len(x) == len(x.T) and np.linalg.cond(x) < 1e4 for x in turns)
        if classes[j] != j or classes[k] != k or not invertible:
            continue
        if kind == "orthogonal":
            turns = [polar(turns[0])] * 2
        scale = np.linalg.norm(turns[0]) / len(turns[0]) ** 0.5
        if kind == "congruence":
            copy = dagger(turns[0]) @ blocks[:, v][:, :, u] @ turns[0]
            scale = (
                np.linalg.norm(copy) / np.linalg.norm(blocks[:, v_first][:, :, u_first])
            ) ** 0.5
        classes[j] = k
        basis[:, u], v_basis[:, v] = (
            basis[:, u] @ turns[0] / scale,
            v_basis[:, v] @ turns[1] / scale,
        )
    scalar = np.diagonal(d) @ np.eye(len(parts))[u_labels] / np.bincount(u_labels)
    simple = np.linalg.norm(d - np.diag(scalar[u_labels])) < 0.05 * np.linalg.norm(d)
    return Structure(
        basis, rows_for(kind, basis, v_basis), u_labels, v_labels, classes, simple=bool(simple)
    )
