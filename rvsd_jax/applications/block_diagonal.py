"""Simultaneous block diagonalisation of square matrices."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax

from rvsd_jax.applications.joint.fit import Kind, fit_blocks, off_block_share
from rvsd_jax.backend.cpu import DENSE_UP_TO
from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.options import check_tol
from rvsd_jax.core.result import DecompositionError, Verdict, checked
from rvsd_jax.core.unknown_count import doubt_of, status_of
from rvsd_jax.discovery.findings import Findings, Level
from rvsd_jax.discovery.matrix_set import MatrixSet
from rvsd_jax.discovery.split import spans
from rvsd_jax.discovery.square import search_square
from rvsd_jax.linalg.arrays import (
    dagger,
    generator,
    is_traced,
    matmul,
)
from rvsd_jax.linalg.checks import check_choice, positive_integer
from rvsd_jax.linalg.factors import inverse
from rvsd_jax.linalg.inputs import (
    as_inexact,
    as_numbers,
    double_precision,
    is_sparse,
    working_dtype,
)
from rvsd_jax.linalg.limits import require_memory


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BlockDiagonalization(Verdict):
    """A basis in which every matrix is block diagonal: see :meth:`transform`."""

    basis: Array = field(repr=False)
    """Columns grouped by block."""
    labels: Array = field(repr=False)
    """The block number of each column."""
    classes: Array
    """The class of each block. Blocks of one class are equal, and only their sum is unique."""
    residual: Array
    """The share of each transformed matrix that lies off the blocks, as a root mean square."""
    status: Array
    """An integer from :class:`Status`."""
    sizes: tuple[int, ...] = field(metadata={"static": True})
    kind: Kind = field(metadata={"static": True})
    levels: tuple[Level, ...] | None = field(default=None, repr=False)
    """If the sizes were searched for, the nested answers that the data support, coarsest first."""
    next_residual: float | None = field(default=None, repr=False)
    """If the sizes were searched for, the share of a block that the best further split left off."""

    @entry_point
    @maskable
    def transform(self, matrices: Any) -> Array:
        """basis⁻¹ · B · basis for a similarity, or basisᴴ · B · basis for the other kinds."""
        rows = inverse(self.basis) if self.kind == "similarity" else dagger(self.basis)
        array = as_inexact(matrices, "matrices")
        if is_traced(array):  # A failure's NaN gradient goes back only through the basis.
            array = jnp.where(jnp.isfinite(rows).all(), array, lax.stop_gradient(array))
        return matmul(rows, matmul(array, self.basis))


def _check_shape(shapes: set[tuple[int, ...]]) -> int:
    shape = min(shapes, default=())
    if len(shapes) != 1 or len(shape) != 2 or shape[0] != shape[1] or shape[0] == 0:
        raise ValueError(f"matrices must be square and of one size, not {sorted(shapes)}")
    return shape[0]


def _gather(matrices: Any) -> tuple[MatrixSet, np.dtype]:
    """The matrices in double precision, and the dtype of the result."""
    if is_sparse(matrices) and not scipy.sparse.issparse(matrices):
        matrices = as_numbers(matrices, "matrices")
    alone = scipy.sparse.issparse(matrices) or getattr(matrices, "ndim", 0) == 2
    items: Any = [matrices] if alone else matrices
    whole = isinstance(items, np.ndarray | Array)
    n = _check_shape({items.shape[1:]} if whole and len(items) else set(map(np.shape, items)))
    require_memory(12 * n**2, float, f"a basis of size {n}")
    if not whole and any(map(scipy.sparse.issparse, items)):
        entries = [
            scipy.sparse.coo_array(
                x if scipy.sparse.issparse(x) else double_precision(x, "matrices")
            )
            for x in items
        ]
        which = np.repeat(np.arange(len(entries)), [x.nnz for x in entries])
        places = np.concatenate([x.row.astype(np.int64) * n + x.col for x in entries])
        given = np.concatenate([x.data for x in entries])
        flat = scipy.sparse.csr_array(
            (double_precision(given), (which, places)), (len(entries), n**2)
        )
    else:
        require_memory(2 * len(items) * n**2, float, "these matrices", "pass them as sparse")
        given = as_numbers(items, "matrices")
        flat = double_precision(given).reshape(len(given), -1)
    return MatrixSet(flat, n), working_dtype(given.dtype)


def _tidy(found: Findings, kind: Kind) -> np.ndarray:
    """The basis, with the first block of each class orthonormal and its copies aligned with it."""
    basis, factors = found.split.basis.copy(), {}
    for span, group in zip(spans(found.split.u_labels), found.classes, strict=True):
        if group not in factors:
            factors[group] = np.linalg.inv(np.linalg.qr(basis[:, span], mode="r"))
        basis[:, span] = basis[:, span] @ factors[group]
        if kind == "similarity":
            basis[:, span] *= len(factors[group]) ** 0.5 / np.linalg.norm(basis[:, span])
    return basis


@partial(jax.jit, static_argnums=(1, 2))
def _with_sizes(
    matrices: Array, kind: Kind, sizes: tuple[int, ...], key: Array | None
) -> BlockDiagonalization:
    fit = fit_blocks(matrices, kind, sizes, key)
    classes = jnp.arange(len(sizes), dtype=jnp.int32)
    return BlockDiagonalization(**fit._asdict(), classes=classes, sizes=sizes, kind=kind)


def _searched(
    matrices: MatrixSet, dtype: np.dtype, kind: Kind, tol: float | None, key: Array | None
) -> BlockDiagonalization:
    found, residual = search_square(matrices, kind, tol, generator(key))
    basis, labels = found.split.basis, found.split.u_labels
    if residual is None:
        basis = basis if kind == "orthogonal" else _tidy(found, kind)
        rows = np.linalg.inv(basis) if kind == "similarity" else dagger(basis)
        residual = (
            off_block_share(np, rows @ matrices.normalized() @ basis, labels) if labels.any() else 0
        )
    return BlockDiagonalization(
        basis=jax.device_put(basis.astype(dtype, copy=False)),
        labels=jax.device_put(labels.astype(np.int32)),
        classes=jax.device_put(found.classes.astype(np.int32)),
        residual=jax.device_put(np.asarray(residual, np.finfo(dtype).dtype)),
        status=jax.device_put(np.int32(status_of(found))),
        sizes=tuple(found.split.sizes[0].tolist()),
        kind=kind,
        levels=tuple(x._replace(sizes=x.sizes[:, 0]) for x in found.levels),
        next_residual=found.next_residual,
    )


def _in_order(found: BlockDiagonalization, sizes: tuple[int, ...]) -> BlockDiagonalization:
    """Renumber blocks that run from small to large, to follow ``sizes``."""
    numbers = np.argsort(sizes, kind="stable").astype(np.int32)
    basis, labels, classes = map(np.asarray, (found.basis, numbers[found.labels], found.classes))
    columns = np.argsort(labels, kind="stable")
    arrays = jax.device_put((basis[:, columns], labels[columns], classes[np.argsort(numbers)]))
    return replace(found, basis=arrays[0], labels=arrays[1], classes=arrays[2], sizes=sizes)


def _plain_with_sizes(
    matrices: MatrixSet,
    dtype: np.dtype,
    kind: Kind,
    sizes: tuple[int, ...],
    tol: float | None,
    key: Array | None,
) -> tuple[BlockDiagonalization, str]:
    """What a jitted call gives; or else the search's blocks, which may repeat. Also why not ok.

    In a large problem the search goes first, as it is far quicker, and stands if it is exact.
    """

    @cache
    def compiled() -> BlockDiagonalization:
        return _with_sizes(jnp.asarray(matrices.normalized(), dtype), kind, sizes, key)

    if matrices.n <= DENSE_UP_TO and compiled().ok:
        return compiled(), ""
    found = _searched(matrices, dtype, kind, tol, key)
    for level in found.levels or ():
        if level.sizes.tolist() == sorted(sizes) != list(found.sizes):
            found = _searched(matrices, dtype, kind, level.noise, key)
    matches = found.ok and list(found.sizes) == sorted(sizes)
    if matches and (found.residual < np.finfo(dtype).eps ** 0.5 or not compiled().ok):
        return _in_order(found, sizes), ""
    return compiled(), f"no blocks of sizes {sizes} fit; the data support {found.sizes}"


@entry_point
@maskable
def block_diagonalize(
    matrices: Any,
    kind: Kind = "orthogonal",
    *,
    sizes: Sequence[int] | None = None,
    tol: float | None = None,
    key: Array | None = None,
    check: bool = True,
) -> BlockDiagonalization:
    """Find one basis that makes all the matrices block diagonal, with the finest blocks.

    Each matrix counts equally, whatever its scale. Real input gives a real basis, and blocks
    that only split over the complex numbers stay whole. With no structure there is one block.

    Args:
        matrices: Shape (m, n, n), or a list of dense or SciPy sparse matrices.
        kind: "orthogonal" (unitary if complex) or "similarity" for basis⁻¹ · B · basis, and
            "congruence" for basisᴴ · B · basis.
        sizes: The static block sizes, which jit, vmap and grad need; they then also need that no
            two blocks are equivalent. ``(1,) * n`` is joint diagonalisation.
        tol: The relative size of the noise, which picks one of the result's ``levels``. If None
            it is read from the data; 0 accepts only exact blocks.
        key: A JAX random key. None stands for one fixed key, so results repeat.
        check: As in ``decompose``.

    Returns:
        A :class:`BlockDiagonalization`, with ``basis`` of shape (n, n) and the ``sizes``.

    >>> ring = np.roll(np.eye(6), 1, axis=0)
    >>> block_diagonalize([ring]).sizes
    (1, 1, 2, 2)
    """
    check_choice("kind", kind, Kind)
    tol = check_tol(tol)
    sizes = None if sizes is None else tuple(positive_integer("sizes", x) for x in sizes)
    if is_traced(matrices, key):
        if sizes is None:
            raise ValueError("give sizes under jit, vmap or grad; a plain call finds them")
        array = as_inexact(matrices, "matrices")
        _check_total(sizes, _check_shape({array.shape[1:]}))
        result = _with_sizes(array, kind, sizes, key)
        return checked(result, ("basis",)) if check else result

    gathered, dtype = _gather(matrices)
    if sizes is None:
        result = _searched(gathered, dtype, kind, tol, key)
        cause = doubt_of(result)
    else:
        _check_total(sizes, gathered.n)
        result, cause = _plain_with_sizes(gathered, dtype, kind, sizes, tol, key)
    if check and not result.ok:
        raise DecompositionError(result, cause)
    return result


def _check_total(sizes: tuple[int, ...], n: int) -> None:
    if sum(sizes) != n:
        raise ValueError(f"sizes add up to {sum(sizes)}, but the matrices have size {n}")
