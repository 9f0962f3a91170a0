"""Choosing the basis of each block, and the copies of each class, by commuting operators."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph

from rvsd_jax.applications.sectors.gathering import as_entries
from rvsd_jax.applications.sectors.sparse_basis import compact, sandwich
from rvsd_jax.discovery.eigenspaces import close_groups
from rvsd_jax.discovery.matrix_set import WORKING_COPIES
from rvsd_jax.discovery.precision import stored_precision
from rvsd_jax.discovery.split import gaussian, spans
from rvsd_jax.discovery.thresholds import CLEAR, ROUNDING
from rvsd_jax.linalg.arrays import dagger
from rvsd_jax.linalg.checks import require_finite
from rvsd_jax.linalg.inputs import double_precision
from rvsd_jax.linalg.limits import require_memory


class Observables:
    """Named operators that commute, as Hermitian parts of norm at most 1."""

    def __init__(self, operators: Mapping[str, Any]) -> None:
        if not isinstance(operators, Mapping) or not operators:
            raise ValueError("quantum_numbers must map one name or more to operators")
        self.operators, self.rounding = {}, ROUNDING
        for name, given in operators.items():
            entries = as_entries(given, f"the operator {name}")
            entries.data = double_precision(entries.data)
            require_finite(f"the entries of the operator {name}", entries.data)
            if entries.ndim != 2 or entries.shape[0] != entries.shape[1]:
                raise ValueError(f"the operator {name} must be square, not {entries.shape}")
            stored = stored_precision(entries.data) if entries.nnz else None
            absolute = stored.absolute / np.abs(entries.data).max() if stored else 0
            self.rounding = max(self.rounding, absolute, stored.relative if stored else 0)
            self.operators[name] = entries.tocsr()
        self.parts = [
            (name, phase * scale, part / scale)
            for name, a in self.operators.items()
            for scale in [abs(a).sum(axis=1).max() or 1]
            for phase, part in ((1, (a + a.T.conj()) / 2), (1j, (a - a.T.conj()) / 2j))
            if phase == 1 or abs(part).max() > CLEAR * self.rounding * scale
        ]
        """The operator of each part, the factor that restores it, and the part."""

    @property
    def is_complex(self) -> bool:
        """Whether their eigenvectors may need complex numbers."""
        return any(part.dtype.kind == "c" for *_, part in self.parts)

    def check(self, n: int, rng: np.random.Generator) -> None:
        """Refuse operators of another size, or with no common eigenvectors."""
        x = rng.standard_normal(n)
        for i, (name, _, a) in enumerate(self.parts):
            if a.shape[0] != n:
                raise ValueError(f"the operator {name} has size {a.shape[0]}, and the matrices {n}")
            for other, _, b in self.parts[:i]:
                if np.linalg.norm(a @ (b @ x) - b @ (a @ x)) > CLEAR * self.rounding * n**0.5:
                    partner = "its adjoint" if other == name else other
                    raise ValueError(f"the operator {name} does not commute with {partner}")


def _common_eigenvectors(matrices: list[np.ndarray], tolerance: float) -> np.ndarray:
    """By falling eigenvalues of each Hermitian matrix in turn, within the ties of those before."""
    n = len(matrices[0])
    vectors, labels = np.eye(n, dtype=np.result_type(*matrices)), np.zeros(n, int)
    for matrix in matrices:
        # A multiple of the identity, as most are, parts nothing.
        if np.abs(matrix - matrix[0, 0] * np.eye(n)).max() <= tolerance / n:
            continue
        keys = np.zeros(n)
        for span in (x for x in spans(labels) if x.stop > x.start + 1):
            keys[span], turn = np.linalg.eigh(-dagger(vectors[:, span]) @ matrix @ vectors[:, span])
            vectors[:, span] = vectors[:, span] @ turn
        labels = close_groups([labels, keys], tolerance)
    return vectors


def _coupled_copies(
    seen: list[Any], names: list[str], labels: np.ndarray, classes: np.ndarray, tolerance: float
) -> np.ndarray:
    """A label for each block, shared by the copies that the operators couple."""
    links = []
    for name, matrix in zip(names, seen, strict=True):
        entries = matrix.tocoo()
        ends = labels[np.array(entries.coords)[:, np.abs(entries.data) > tolerance]]
        if np.any(classes[ends[0]] != classes[ends[1]]):
            raise ValueError(
                f"the operator {name} couples blocks that are not equivalent, so it gives them no "
                "quantum numbers; add it to the matrices to get the blocks common to all"
            )
        links.append(ends[:, ends[0] != ends[1]])
    first, second = np.hstack(links)
    graph = scipy.sparse.csr_array((np.ones(len(first)), (first, second)), (len(classes),) * 2)
    return csgraph.connected_components(graph, directed=False)[1]


def _separated(
    seen: list[Any], columns: np.ndarray, tolerance: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The mixing of k copies that uncouples them, and each operator on each new copy.

    ``columns`` has shape (k, d). On the copies an operator is Σ X ⊗ Y. Its partial traces against
    I and against a random matrix are combinations of the X, which the mixing diagonalises.
    """
    k, d = columns.shape
    require_memory(WORKING_COPIES * len(seen) * (k * d) ** 2, seen[0].dtype, "the quantum numbers")
    flat = columns.ravel()
    tiles = np.array([x[flat][:, flat].toarray() for x in seen]).reshape(-1, k, d, k, d)
    if k == 1:
        return np.ones((1, 1)), tiles[:, :, :, 0]
    probe = gaussian(rng, (d, d), tiles.dtype)
    probes = np.array([np.eye(d), probe + dagger(probe)]) / d
    traces = np.einsum("qaibj,pji->pqab", tiles, probes).reshape(-1, k, k)
    mixing = _common_eigenvectors(list(traces), tolerance)
    return mixing, np.einsum("ac,qaibj,bc->qcij", mixing.conj(), tiles, mixing, optimize=True)


def _phases(columns: Any, least: float) -> np.ndarray:
    """The factors that make the first entry of each column positive, among those above least."""
    columns = scipy.sparse.csc_array(columns)
    columns.data = columns.data * (np.abs(columns.data) > least)
    columns.eliminate_zeros()
    columns.sort_indices()
    leading = columns.data[columns.indptr[:-1]]
    return np.abs(leading) / leading


def _descending(values: np.ndarray, tolerance: float) -> np.ndarray:
    """The order of the columns of a table, by each row in turn."""
    return np.argsort(close_groups(-values, tolerance), kind="stable")


class _Class:
    """The copies of one block, once the operators have fixed them."""

    def __init__(
        self,
        basis: Any,
        seen: list[Any],
        groups: list[np.ndarray],
        tolerance: float,
        rng: np.random.Generator,
    ) -> None:
        """Each group holds the column numbers of some coupled copies, in shape (copies, size)."""
        d, self.copies, restricted = groups[0].shape[1], [], []
        for group in groups:
            mixing, inside = _separated(seen, group, tolerance, rng)
            support, old = compact(basis[:, group.ravel()])
            old = old if isinstance(old, np.ndarray) else old.toarray()
            new = np.tensordot(mixing, old.reshape(len(old), -1, d), (0, 1))
            self.copies += [(support, x) for x in new]
            restricted.append(inside)
        inside = np.concatenate(restricted, axis=1)
        order = _descending(np.trace(inside, axis1=2, axis2=3).real / d, tolerance)
        self.copies, inside = [self.copies[j] for j in order], inside[:, order]

        # One rotation serves all the copies, which so stay equal. Ties go to earlier coordinates.
        support, first = self.copies[0]
        position = dagger(first) @ (first / np.sqrt(1 + support)[:, None])
        turn = _common_eigenvectors([*inside.swapaxes(0, 1).reshape(-1, d, d), position], tolerance)
        least = tolerance / CLEAR
        turn = turn * _phases(first @ turn, least)
        self.values = np.einsum("ij,qcij->qcj", turn.conj(), inside @ turn).real
        """Of each operator, copy and column."""
        turned = [(support, x @ turn) for support, x in self.copies]
        self.copies = [(support, x * _phases(x[:, :1], least)) for support, x in turned]

    def columns(self, n: int) -> Iterator[scipy.sparse.csc_array]:
        for support, x in self.copies:
            part = scipy.sparse.csc_array(x)
            yield scipy.sparse.csc_array(
                (part.data, support[part.indices], part.indptr), (n, x.shape[1])
            )


def label_blocks(
    observables: Observables,
    basis: Any,
    labels: np.ndarray,
    classes: np.ndarray,
    noise: float,
    rng: np.random.Generator,
) -> tuple[scipy.sparse.csc_array, np.ndarray, dict[str, np.ndarray]]:
    """An orthonormal basis of the same classes whose columns are the operators' eigenvectors.

    Blocks still run from small to large, with each class in one run. Beyond that the classes,
    their copies and the columns of a block are all in the order of falling values.

    Returns:
        The basis, the class of each block, and each operator's value on each column.
    """
    basis, n = scipy.sparse.csc_array(basis), len(labels)
    tolerance = min(max(ROUNDING**0.5, CLEAR * max(noise, observables.rounding)), 1 / CLEAR)
    names, factors, parts = map(list, zip(*observables.parts, strict=True))
    seen = [sandwich(basis.T.conj(copy=False), x, basis) for x in parts]
    coupled = _coupled_copies(seen, names, labels, classes, tolerance)
    columns, found = spans(labels), []
    for members in spans(classes):
        numbers = np.array([np.arange(x.start, x.stop) for x in columns[members]])
        order = np.argsort(coupled[members], kind="stable")
        groups = np.split(numbers[order], np.flatnonzero(np.diff(coupled[members][order])) + 1)
        found.append(_Class(basis, seen, groups, tolerance, rng))
    keys = np.array([(-x.values.shape[2], *x.values[:, 0, 0]) for x in found]).T
    found = [found[j] for j in _descending(keys, tolerance)]

    basis = scipy.sparse.hstack([part for x in found for part in x.columns(n)], "csc")
    values = np.hstack([x.values.reshape(len(parts), -1) for x in found])
    probe, totals = rng.standard_normal(n), dict.fromkeys(names, np.zeros(n))
    for name, factor, part, own in zip(names, factors, parts, values, strict=True):
        if np.abs(part @ (basis @ probe) - basis @ (own * probe)).max() > CLEAR * tolerance:
            advice = "" if basis.dtype.kind == "c" else "; pass the matrices as complex"
            raise ValueError(
                f"no basis in which equivalent blocks are equal diagonalises {name}{advice}"
            )
        totals[name] = totals[name] + factor * own
    return basis, np.repeat(np.arange(len(found)), [len(x.copies) for x in found]), totals
