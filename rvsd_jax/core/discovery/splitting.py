"""Splitting operators again and again, wherever the coupling is below a threshold."""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from rvsd_jax.core.discovery.commutator import RESOLUTION, Commutator, null_element
from rvsd_jax.core.discovery.structure import Kind, block_sums
from rvsd_jax.linalg.arrays import abs2, dagger

_MOST_CUTS = 12
_ATTEMPTS = 12
_WORST_CONDITION = 1e4  # Beyond this, "blocks" are the split eigenvectors of a Jordan block.


class Part(NamedTuple):
    """Orthonormal columns for one block's part of U and of V."""

    u: np.ndarray
    v: np.ndarray


def rows_for(kind: Kind, basis: np.ndarray, v_basis: np.ndarray) -> np.ndarray:
    """What multiplies the operators on the left, when ``basis`` does on the right."""
    return dagger(basis) if kind in ("orthogonal", "congruence") else np.linalg.inv(v_basis)


def join(parts: list[Part]) -> tuple[np.ndarray, ...]:
    """The bases of U and V, and their labels."""
    sides = list(zip(*parts, strict=True))
    labels = [np.repeat(np.arange(len(parts)), [x.shape[1] for x in side]) for side in sides]
    return *map(np.hstack, sides), *labels


def _invariant_subspaces(
    matrix: np.ndarray, hermitian: bool, cuts: np.ndarray | None = None
) -> tuple[list[np.ndarray], np.ndarray]:
    """Bases for the eigenvalues between cuts in their real parts, by default at the widest gaps."""
    if hermitian:
        values, vectors = np.linalg.eigh(matrix)
    else:
        triangle, vectors = scipy.linalg.schur(matrix)
        values = np.diagonal(triangle).real
    if cuts is None:
        ordered = np.sort(values)
        gaps = np.diff(ordered)
        widest = np.argsort(-gaps)[:_MOST_CUTS]
        widest = np.sort(
            widest[gaps[widest] > max(0.05 * gaps.max(), 1e-6 * np.linalg.norm(matrix))]
        )
        cuts = ordered[widest] + gaps[widest] / 2
    chosen = np.searchsorted(cuts, values) == np.arange(len(cuts) + 1)[:, None]
    if hermitian:
        return [vectors[:, x] for x in chosen], cuts
    reorder = scipy.linalg.get_lapack_funcs("trsen", (triangle,))
    return [reorder(x, triangle, vectors, job="N")[1][:, : x.sum()] for x in chosen], cuts


def _merge(energy: np.ndarray, widths: np.ndarray, threshold: float) -> list[list[int]]:
    """Merge clusters until the projector of each is null to within the threshold."""
    groups = [[k] for k in range(len(widths))]
    while len(groups) > 1:
        members = np.array([np.isin(np.arange(len(widths)), group) for group in groups], float)
        between, sizes = members @ (energy + energy.T) @ members.T, members @ widths
        np.fill_diagonal(between, 0)
        quotients = between.sum(axis=1) / (sizes * (1 - sizes / sizes.sum()))
        worst = int(quotients.argmax())
        if quotients[worst] <= threshold**2:
            break
        groups[int((between[worst] / sizes).argmax())] += groups[worst]
        del groups[worst]
    return groups


def split_once(
    operators: np.ndarray, kind: Kind, element: tuple[np.ndarray, np.ndarray], threshold: float
) -> list[Part]:
    """The parts that one element of the algebra separates cleanly; none if it fails to."""
    us, cuts = _invariant_subspaces(element[0], kind == "orthogonal")
    vs = _invariant_subspaces(element[1], False, cuts)[0] if kind == "equivalence" else us

    def gather(group: list[int]) -> Part:
        return Part(*(np.linalg.qr(np.hstack([x[k] for k in group]))[0] for x in (us, vs)))

    # A cluster with no part of V joins its neighbour.
    owners = np.maximum(np.cumsum([v.shape[1] > 0 for v in vs]) - 1, 0)
    parts = [gather(list(np.flatnonzero(owners == k))) for k in range(owners[-1] + 1)]
    us, vs = [x.u for x in parts], [x.v for x in parts]
    basis, v_basis, u_labels, v_labels = join(parts)
    if len(parts) == 1 or (
        kind != "orthogonal" and max(map(np.linalg.cond, (basis, v_basis))) > _WORST_CONDITION
    ):
        return []
    energy = abs2(rows_for(kind, basis, v_basis) @ operators @ basis).sum(axis=0)
    widths = np.bincount(u_labels) + np.bincount(v_labels)
    groups = _merge(block_sums(energy, v_labels, u_labels), widths, threshold)
    return [gather(group) for group in groups] if len(groups) > 1 else []


def finest_parts(
    operators: np.ndarray,
    kind: Kind,
    threshold: float,
    rng: np.random.Generator,
    element: np.ndarray | None = None,
) -> list[Part]:
    """Split with random elements of the algebra, starting with the one given, until none does."""
    adjoint_operator, parts = Commutator(operators, kind), []
    _, dim_v, dim_u = operators.shape
    # Real blocks of complex type keep offering elements that split nothing.
    attempts = 0 if min(dim_u, dim_v) == 1 else _ATTEMPTS if dim_u <= 64 else _ATTEMPTS // 4
    for attempt in range(attempts):
        if element is None or attempt:
            start = adjoint_operator.random(rng, hermitian=attempt % 2 == 0)
            element = null_element(adjoint_operator, threshold, start)
        if element is None:
            break
        if parts := split_once(operators, kind, adjoint_operator.pair(element), threshold):
            break
    if not parts:
        return [Part(*(np.eye(n, dtype=operators.dtype) for n in (dim_u, dim_v)))]
    basis, v_basis, _, v_labels = join(parts)
    rows, finest = rows_for(kind, basis, v_basis), []
    for k, part in enumerate(parts):
        # A part meets less of the noise than the whole did.
        lower = max(threshold * (part.u.shape[1] / dim_u) ** 0.25, min(threshold, 2 * RESOLUTION))
        inner = finest_parts(rows[v_labels == k] @ operators @ part.u, kind, lower, rng)
        finest += [Part(part.u @ x.u, part.v @ x.v) for x in inner]
    return finest
