"""The search for large sparse matrices, one piece at a time.

The connected components of the joint pattern are blocks already, and an equitable partition
splits the large ones further. Each distinct piece is then searched alone.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from rvsd_jax.discovery.eigenspaces import close_groups
from rvsd_jax.discovery.entries import Entries
from rvsd_jax.discovery.equitable import cell_basis, refined_colours
from rvsd_jax.discovery.exact import EXACT
from rvsd_jax.discovery.findings import Findings, Level, level
from rvsd_jax.discovery.matching import Block, match
from rvsd_jax.discovery.matrix_set import WORKING_COPIES, MatrixSet
from rvsd_jax.discovery.precision import is_short, stored_precision
from rvsd_jax.discovery.split import Kind, Split, spans
from rvsd_jax.discovery.square import search_square
from rvsd_jax.discovery.thresholds import CLEAR, DENSE, ELEMENTS, LIGHT, ROUNDING
from rvsd_jax.linalg.arrays import abs2
from rvsd_jax.linalg.limits import fits_in_memory, require_memory

Progress = Callable[[list[Any], list[float]], Iterable[Any]]
"""Yields the items of a list, given the work that each one takes."""


class Piece(NamedTuple):
    """The matrices on a component, which may stand in several places."""

    entries: Entries
    starts: list[int]
    irreducible: bool
    """Whether that is known without a search."""
    quotient: bool
    """Whether it is what remains of a component once its symmetric parts are taken out."""

    @property
    def is_searched(self) -> bool:
        fits = fits_in_memory(WORKING_COPIES * self.entries.n**2, self.entries.values.dtype)
        return not self.irreducible and (fits or not self.quotient)


class SparseFindings(NamedTuple):
    """Findings whose ``basis`` and ``rows`` are sparse."""

    found: Findings
    residual: float
    irreducible: np.ndarray
    """Whether each block was shown not to split."""


def _are_few(values: np.ndarray) -> bool:
    """Whether entries repeat, as those of a model do. Noise would make them all differ."""
    return ELEMENTS * len(np.unique(np.abs(values))) <= len(values)


def is_worth_keeping_sparse(matrices: MatrixSet) -> bool:
    """Not if a tiny matrix may be a zero that was computed: only the dense search can tell."""
    if not matrices.sparse or matrices.n <= DENSE:
        return False
    least = stored_precision(matrices.values).arithmetic * matrices.largest.max()
    tiny = (matrices.given[[i]].data for i, x in enumerate(matrices.largest) if 0 < x <= least)
    in_other_units = all(_are_few(x) and not is_short(x) for x in tiny)
    return in_other_units or not fits_in_memory(matrices.working_entries, matrices.dtype)


def _has_distinct_diagonal(
    entries: Entries, components: np.ndarray, noise: float, rng: np.random.Generator
) -> np.ndarray:
    """For each component, whether the diagonal matrices tell all its coordinates apart.

    Whatever commutes with those is diagonal, and so constant on a connected pattern.
    """
    diagonal = entries.take(~np.isin(entries.which, entries.which[entries.rows != entries.columns]))
    weights = rng.normal(size=(2, entries.which.max(initial=0) + 1))[:, diagonal.which]
    values = diagonal.values.real + np.pi * diagonal.values.imag
    keys = [np.bincount(diagonal.rows, x * values, entries.n) for x in weights]
    groups = close_groups([components, *keys], min(noise, 1 / 2))
    return np.bincount(components, np.bincount(groups)[groups] > 1) == 0


def _pieces(
    entries: Entries, kind: Kind, noise: float, rng: np.random.Generator
) -> tuple[Any, list[Piece]]:
    """A sparse orthogonal basis in which the matrices fall into pieces, and the distinct pieces.

    Entries up to ``noise`` may be noise, so they prove no piece irreducible.
    """
    whole, colours = entries.components(), refined_colours(entries)
    large = np.bincount(whole)[whole] > DENSE
    keys = np.where(large, whole.astype(np.int64) * entries.n + colours, -1 - np.arange(entries.n))
    basis, constant = cell_basis(np.unique(keys, return_inverse=True)[1])
    components = whole
    if not constant.all():
        entries = entries.transformed(basis, ROUNDING * (CLEAR if kind == "orthogonal" else 1))
        entries = entries.take(constant[entries.rows] == constant[entries.columns])
        components = entries.components()
    sizes, order = np.bincount(components), np.lexsort((colours, components))
    irreducible = sizes == 1
    if kind != "congruence":
        strong = entries.take(np.abs(entries.values) > noise).components()
        connected = np.bincount(components, np.bincount(strong)[strong]) == sizes**2
        irreducible |= connected & _has_distinct_diagonal(entries, components, noise, rng)
    quotient = np.bincount(components, constant & np.isin(whole, whole[~constant])) > 0
    pieces: dict[tuple, Piece] = {}
    starts = (np.cumsum(sizes) - sizes).tolist()
    for j, part in enumerate(entries.split(order, sizes)):
        key = part.n, *(x.tobytes() for x in part[:4])
        piece = pieces.setdefault(key, Piece(part, [], bool(irreducible[j]), bool(quotient[j])))
        piece.starts.append(starts[j])
    return basis.tocsc()[:, order], list(pieces.values())


def _require_room(pieces: list[Piece], dtype: np.dtype) -> None:
    searched = [x for x in pieces if x.is_searched]
    largest = max((x.entries.n for x in searched), default=0)
    require_memory(WORKING_COPIES * largest**2, dtype, f"a component of size {largest:,}")
    stored = sum(len(x.starts) * x.entries.n**2 for x in searched)
    require_memory(5 * stored, dtype, f"the basis of components of size up to {largest:,}")


def _search(
    piece: Piece, search: Callable[[MatrixSet], tuple[Findings, float]]
) -> tuple[Findings, float]:
    """A piece's blocks and residual. One that does not split keeps its own coordinates."""
    n, dtype = piece.entries.n, piece.entries.values.dtype
    found, residual = None, 0.0
    if piece.is_searched:
        found, residual = search(piece.entries.matrix_set())
        if found.split.count > 1:
            return found, residual
    eye = scipy.sparse.eye_array(n, dtype=dtype, format="csc") if n**2 > DENSE else np.eye(n)
    split = Split(eye, eye, *np.zeros((2, n), int))
    if found is None:
        return Findings(split, np.zeros(1, int), np.nan, ()), residual
    return found._replace(split=split), residual


def _sides(split: Split, span: slice) -> tuple[Any, Any]:
    """The columns and the rows of one block."""
    return split[:2] if split.count == 1 else (split.basis[:, span], split.rows[span])


def _class_representatives(
    piece: Piece, found: Findings, total: int, noise: float
) -> Iterator[Block]:
    split, columns = found.split, spans(found.split.u_labels)
    for j in np.unique(found.classes, return_index=True)[1]:
        basis, rows = _sides(split, columns[j])
        yield Block(piece.entries, basis, rows, total, noise)


def _side_by_side(parts: list[tuple[int, Any]], n: int) -> scipy.sparse.csc_array:
    """The n × n matrix of these groups of columns, each beginning at its own row."""
    values, rows, lengths = [], [], []
    for start, part in parts:
        sparse, (height, width) = scipy.sparse.issparse(part), part.shape
        part = part.tocsc() if sparse else part
        values.append(part.data if sparse else part.ravel("F"))
        own = part.indices if sparse else np.tile(np.arange(height, dtype=np.int32), width)
        rows.append(start + own)
        lengths.append(np.diff(part.indptr) if sparse else np.full(width, height))
    ends = np.append(0, np.cumsum(np.concatenate(lengths)))
    ends = ends.astype(scipy.sparse.get_index_dtype(maxval=ends[-1]))
    return scipy.sparse.csc_array((np.concatenate(values), np.concatenate(rows), ends), (n, n))


def _assembled(
    outer: Any, pieces: list[Piece], found: list[Findings], matched: tuple, kind: Kind
) -> tuple[Split, np.ndarray, np.ndarray]:
    """All the blocks from small to large, their classes, and which are known to be irreducible."""
    (firsts, turns), blocks, offset = matched, [], 0
    for piece, (split, classes, *_) in zip(pieces, found, strict=True):
        for span, j in zip(spans(split.u_labels), (offset + classes).tolist(), strict=True):
            basis, rows = _sides(split, span)
            if j in turns:
                basis = basis @ turns[j]
                rows = np.linalg.inv(turns[j]) @ rows if kind == "similarity" else None
            shown = piece.irreducible or piece.is_searched
            blocks += [(basis.shape[1], firsts[j], x, shown, basis, rows) for x in piece.starts]
        offset += classes[-1] + 1
    blocks.sort(key=lambda x: x[:3])
    sizes, groups, starts, known, bases, inverses = zip(*blocks, strict=True)

    def joined(parts: Iterable[Any]) -> Any:
        return outer @ _side_by_side(list(zip(starts, parts, strict=True)), outer.shape[0])

    basis, labels = joined(bases), np.repeat(np.arange(len(sizes)), sizes)
    inverse = joined(x.T for x in inverses).T if kind == "similarity" else basis.T.conj(copy=False)
    classes = np.cumsum(np.diff(groups, prepend=-1) != 0) - 1
    return Split(basis, inverse, labels, labels), classes, np.array(known)


def _exact_level(pieces: list[Piece], found: list[Findings]) -> Level:
    """The blocks that leave no more than rounding."""
    sizes: list[int] = []
    for piece, own in zip(pieces, found, strict=True):
        exact = [x.sizes[:, 0].tolist() for x in own.levels if x.noise <= EXACT]
        sizes += (exact[-1] if exact else [piece.entries.n]) * len(piece.starts)
    return Level(ROUNDING, np.stack([np.sort(sizes)] * 2, axis=1))


def search_sparse(
    matrices: MatrixSet, kind: Kind, tol: float | None, rng: np.random.Generator, progress: Progress
) -> SparseFindings:
    """The blocks of each piece. Memory follows the largest piece, and the basis."""
    precision, entries = stored_precision(matrices.values), Entries.of(matrices)
    if kind == "orthogonal":  # In the other kinds a small entry may be in other units.
        entries = entries.take(np.abs(entries.values) > ROUNDING / CLEAR)
    smallest = matrices.largest[matrices.largest > 0].min(initial=np.inf)
    precision = precision._replace(absolute=precision.absolute / smallest)
    rounding = max(precision.relative, precision.absolute)
    if tol is None and rounding <= EXACT and (matrices.is_pattern() or _are_few(matrices.values)):
        tol = 0.0
    outer, pieces = _pieces(
        entries, kind, LIGHT if tol is None else CLEAR * max(rounding, tol), rng
    )
    _require_room(pieces, matrices.dtype)

    # A quotient counts twice, for the motifs beside it may be zero blocks and yet show exact data.
    part = sum(len(x.starts) + x.quotient for x in pieces if len(x.entries.values)) > 1
    search = partial(search_square, kind=kind, tol=tol, rng=rng, precision=precision, part=part)
    work = [float(x.entries.n) ** 3 * x.is_searched + DENSE**2 for x in pieces]
    results = [_search(x, search) for x in progress(pieces, work)]
    found = [x[0] for x in results]
    # A piece that does not split shows no noise, but has that of the others.
    noise = max(x.noise if x.split.count > 1 else 0 for x in found)
    blocks = [
        block
        for piece, own in zip(pieces, found, strict=True)
        for block in _class_representatives(piece, own, len(matrices), max(rounding, noise))
    ]
    split, classes, shown = _assembled(outer, pieces, found, match(blocks, kind, rng), kind)

    energies = np.array([len(x.starts) * abs2(x.entries.values).sum() for x in pieces])
    residual = float(np.sqrt(energies @ [x[1] ** 2 for x in results] / (energies.sum() or 1)))
    noise = noise if split.count > 1 else np.nan
    levels = [level(split, noise)]
    if noise > EXACT and 1 < len((exact := _exact_level(pieces, found)).sizes) < split.count:
        levels.insert(0, exact)
    whole = Findings(
        split,
        classes,
        noise,
        tuple(levels),
        min((x.next_residual for x in found if np.isfinite(x.next_residual)), default=np.nan),
        max(x.uncertainty for x in found),
        settled=all(x.settled for x in found),
        decided=all(x.decided for x in found),
    )
    return SparseFindings(whole, residual, shown)
