"""Simultaneous block diagonalisation of square matrices."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import scipy.sparse
from jax import Array

from rvsd_jax.applications.joint.criteria import Kind, Task
from rvsd_jax.applications.joint.fit import CAUSES, JointFit, fit_blocks, fit_concrete
from rvsd_jax.applications.sectors.gathering import gather, order_of
from rvsd_jax.applications.sectors.quantum_numbers import Observables, label_blocks
from rvsd_jax.applications.sectors.result import BlockDiagonalization
from rvsd_jax.applications.sectors.sparse_basis import SparseBasis
from rvsd_jax.backend.cpu import DENSE_UP_TO
from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.options import check_tol
from rvsd_jax.core.result import DecompositionError, checked
from rvsd_jax.core.status import Status
from rvsd_jax.core.unknown_count import search_failure, status_of
from rvsd_jax.discovery.matrix_set import WORKING_COPIES, MatrixSet
from rvsd_jax.discovery.sparse import SparseFindings, is_worth_keeping_sparse, search_sparse
from rvsd_jax.discovery.square import search_square
from rvsd_jax.linalg.arrays import generator, is_traced
from rvsd_jax.linalg.checks import check_choice, positive_integer
from rvsd_jax.linalg.inputs import as_inexact, rounded
from rvsd_jax.linalg.limits import require_memory


def _fitted(task: Task, fit: JointFit) -> BlockDiagonalization:
    classes = jax.device_put(np.arange(len(task.sizes), dtype=np.int32))
    return BlockDiagonalization(
        fit.basis,
        fit.labels,
        classes,
        fit.residual,
        fit.status,
        task.sizes,
        task.kind,
        uncertainty=fit.uncertainty,
    )


def _with_bar(pieces: list[Any], work: list[float], shown: bool) -> Iterator[Any]:
    """The pieces of a sparse problem, with a bar on standard error once they take a while."""
    from tqdm import tqdm

    layout = "{l_bar}{bar}| {elapsed}<{remaining}"
    with tqdm(total=sum(work), bar_format=layout, delay=1, leave=False, disable=not shown) as bar:
        for number, (piece, share) in enumerate(zip(pieces, work, strict=True), 1):
            label = f"component {number:,} of {len(pieces):,}, size {piece.entries.n:,}"
            bar.set_description(label, refresh=shown and piece.entries.n > 1000)
            yield piece
            bar.update(share)


def _searched(
    matrices: MatrixSet,
    dtype: np.dtype,
    kind: Kind,
    tol: float | None,
    key: Array | None,
    observables: Observables | None = None,
    progress: bool = False,
) -> BlockDiagonalization:
    rng, values = generator(key), None
    if sparse := is_worth_keeping_sparse(matrices):
        outcome = search_sparse(matrices, kind, tol, rng, partial(_with_bar, shown=progress))
    else:
        found, residual = search_square(matrices, kind, tol, rng)
        outcome = SparseFindings(found, residual, np.ones(len(found.classes), bool))
    found, residual, irreducible = outcome
    (basis, rows, labels, _), classes, status = found.split, found.classes, status_of(found)
    if observables is not None and status == Status.OK:
        fixed, classes, seen = label_blocks(observables, basis, labels, classes, residual, rng)
        basis, rows = fixed if sparse else fixed.toarray(), fixed.T.conj(copy=False)
        values = {name: jax.device_put(rounded(x, name)) for name, x in seen.items()}
    return BlockDiagonalization(
        stored_basis=SparseBasis(scipy.sparse.csc_array(basis), scipy.sparse.csr_array(rows), dtype)
        if sparse
        else jax.device_put(basis.astype(dtype, copy=False)),
        labels=jax.device_put(labels.astype(np.int32)),
        classes=jax.device_put(classes.astype(np.int32)),
        residual=jax.device_put(np.asarray(residual, np.finfo(dtype).dtype)),
        status=jax.device_put(np.int32(status)),
        sizes=tuple(found.split.sizes[0].tolist()),
        kind=kind,
        levels=tuple(x._replace(sizes=x.sizes[:, 0]) for x in found.levels),
        next_residual=found.next_residual,
        irreducible=jax.device_put(irreducible),
        quantum_numbers=values,
    )


def _in_order(found: BlockDiagonalization, sizes: tuple[int, ...]) -> BlockDiagonalization:
    """Renumber blocks that run from small to large, to follow ``sizes``."""
    numbers = np.argsort(sizes, kind="stable").astype(np.int32)
    basis, labels, classes = map(np.asarray, (found.basis, numbers[found.labels], found.classes))
    columns = np.argsort(labels, kind="stable")
    arrays = jax.device_put((basis[:, columns], labels[columns], classes[np.argsort(numbers)]))
    return replace(found, stored_basis=arrays[0], labels=arrays[1], classes=arrays[2], sizes=sizes)


def _plain_with_sizes(
    matrices: MatrixSet, dtype: np.dtype, task: Task, tol: float | None, key: Array | None
) -> BlockDiagonalization:
    """What a jitted call gives; or, if that is not ok, the search's blocks, which may repeat."""

    def matches(found: BlockDiagonalization) -> bool:
        return bool(found.ok) and list(found.sizes) == sorted(task.sizes)

    if task.kind == "orthogonal" and matrices.n > DENSE_UP_TO:
        found = _searched(matrices, dtype, task.kind, 0, key)  # Exact blocks cost it far less.
        if matches(found):
            return _in_order(found, task.sizes)
    fitted = _fitted(task, fit_concrete(task, matrices, dtype, key))
    if int(fitted.status) == Status.OK:
        return fitted
    found = _searched(matrices, dtype, task.kind, tol, key)
    for level in found.levels or ():
        if level.sizes.tolist() == sorted(task.sizes) != list(found.sizes):
            found = _searched(matrices, dtype, task.kind, level.noise, key)
    return _in_order(found, task.sizes) if matches(found) else fitted


@entry_point
@maskable
def block_diagonalize(
    matrices: Any,
    kind: Kind = "orthogonal",
    *,
    sizes: Sequence[int] | None = None,
    tol: float | None = None,
    quantum_numbers: Mapping[str, Any] | None = None,
    key: Array | None = None,
    check: bool = True,
    progress: bool = False,
) -> BlockDiagonalization:
    """Find one basis that makes all the matrices block diagonal, with the finest blocks.

    Each matrix counts equally, whatever its scale. Real input gives a real basis, and blocks
    that only split over the complex numbers stay whole. With no structure there is one block.

    Args:
        matrices: Shape (m, n, n), or a list of dense or sparse matrices. Sparse ones are
            searched one connected component at a time.
        kind: "orthogonal" (unitary if complex) or "similarity" for basis⁻¹ · B · basis, and
            "congruence" for basisᴴ · B · basis.
        sizes: The static block sizes, for the best fit with an ``uncertainty`` for each block.
            ``(1,) * n`` is joint diagonalisation. Jit, vmap and grad need them, and then also
            need that no two blocks are equivalent.
        tol: The relative size of the noise, which picks one of the result's ``levels``. If None
            it is read from the data; 0 accepts only exact blocks.
        quantum_numbers: Commuting normal operators by name, for an orthogonal search. The columns
            become their eigenvectors, by falling eigenvalues and with a positive first entry.
        key: A JAX random key. None stands for one fixed key, so results repeat.
        check: As in ``decompose``.
        progress: Whether a long search of sparse matrices shows a bar on standard error.

    Returns:
        A :class:`BlockDiagonalization`, with ``basis`` of shape (n, n) and the ``sizes``.

    >>> ring = np.roll(np.eye(6), 1, axis=0)
    >>> block_diagonalize([ring]).sizes
    (1, 1, 2, 2)
    """
    check_choice("kind", kind, Kind)
    tol = check_tol(tol)
    sizes = None if sizes is None else tuple(positive_integer("sizes", x) for x in sizes)
    if quantum_numbers is not None and (kind != "orthogonal" or sizes is not None):
        raise ValueError('quantum_numbers needs kind="orthogonal", and a call without sizes')
    if is_traced(matrices, key):
        if sizes is None:
            raise ValueError("give sizes under jit, vmap or grad; a plain call finds them")
        array = as_inexact(matrices, "matrices")
        _check_total(sizes, order_of({array.shape[1:]}))
        result = _fitted(Task(kind, sizes), fit_blocks(Task(kind, sizes), array, key))
        return checked(result, ("stored_basis",)) if check else result

    observables = None if quantum_numbers is None else Observables(quantum_numbers)
    gathered, dtype = gather(matrices, as_complex=bool(observables and observables.is_complex))
    if observables is not None:
        observables.check(gathered.n, generator(key))
    if sizes is None:
        result = _searched(gathered, dtype, kind, tol, key, observables, progress)
        cause = search_failure(result)
    else:
        _check_total(sizes, gathered.n)
        require_memory(WORKING_COPIES * gathered.n**2, float, "a fit of given sizes")
        result = _plain_with_sizes(gathered, dtype, Task(kind, sizes), tol, key)
        return checked(result, ("stored_basis",), CAUSES) if check else result
    if check and not result.ok:
        raise DecompositionError(result, cause)
    return result


def _check_total(sizes: tuple[int, ...], n: int) -> None:
    if sum(sizes) != n:
        raise ValueError(f"sizes add up to {sum(sizes)}, but the matrices have size {n}")
