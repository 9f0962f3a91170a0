"""What ``block_diagonalize`` returns."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax
from jaxtyping import Bool, Inexact, Int

from rvsd_jax.applications.joint.criteria import Kind
from rvsd_jax.applications.sectors.algebra import MatrixAlgebra, algebra_of
from rvsd_jax.applications.sectors.gathering import gather, has_sparse
from rvsd_jax.applications.sectors.sparse_basis import (
    SparseBasis,
    is_array_sized,
    on_device,
    sandwich,
)
from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.result import Verdict
from rvsd_jax.discovery.findings import Level
from rvsd_jax.discovery.matrix_set import MatrixSet
from rvsd_jax.discovery.thresholds import CLEAR
from rvsd_jax.linalg.arrays import dagger, is_traced, matmul
from rvsd_jax.linalg.factors import inverse
from rvsd_jax.linalg.inputs import as_inexact, double_precision, working_dtype
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.linalg.shapes import Integer, Labels, Matrix, PerBlock, Scalar


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BlockDiagonalization(Verdict):
    """A basis in which every matrix is block diagonal: see :meth:`transform`.

    Attributes:
        stored_basis: What :attr:`basis` and :attr:`sparse_basis` are made from.
        labels: The block number of each column.
        classes: The class of each block. Blocks of one class are equal, and only their sum is
            unique.
        residual: The share of each transformed matrix that lies off the blocks, as a root mean
            square.
        status: An integer from :class:`Status`.
        sizes: The size of each block.
        kind: The kind of change of basis.
        levels: If the sizes were searched for, the nested answers that the data support,
            coarsest first.
        next_residual: If the sizes were searched for, the share of a block that the best further
            split left off.
        irreducible: If the sizes were searched for, whether each block was shown not to split.
            Only the rest of a sparse network that is too large for memory may not have been.
        quantum_numbers: For each named operator, its eigenvalue on each column.
        uncertainty: If the sizes were given and fitted, the likely share of other blocks in each
            block's columns, at most 1. NaN where any noise would fit as well, as in a pencil.
    """

    stored_basis: Matrix | SparseBasis = field(repr=False)
    labels: Labels = field(repr=False)
    classes: Int[Array, " s"]
    residual: Scalar
    status: Integer
    sizes: tuple[int, ...] = field(metadata={"static": True})
    kind: Kind = field(metadata={"static": True})
    levels: tuple[Level, ...] | None = field(default=None, repr=False)
    next_residual: float | None = field(default=None, repr=False)
    irreducible: Bool[Array, " s"] | None = field(default=None, repr=False)
    quantum_numbers: dict[str, Inexact[Array, " n"]] | None = field(default=None, repr=False)
    uncertainty: PerBlock | None = None

    @property
    def basis(self) -> Any:
        """Columns grouped by block: an array, or sparse if 12 such arrays would exceed memory."""
        stored = self.stored_basis
        return stored.public if isinstance(stored, SparseBasis) else stored

    @property
    def sparse_basis(self) -> scipy.sparse.csc_array:
        """The basis as a SciPy array in double precision. For sparse input, none is made dense."""
        return self._on_host.columns

    @property
    def representatives(self) -> tuple[int, ...]:
        """The number of the first block of each class."""
        return tuple(np.unique(np.asarray(self.classes), return_index=True)[1].tolist())

    @property
    def block_values(self) -> dict[str, np.ndarray]:
        """For each named operator, its value on each block; NaN where it varies in the block."""
        found = {}
        for name, each in (self.quantum_numbers or {}).items():
            values, starts = np.asarray(each), self._starts[:-1]
            means = np.add.reduceat(values, starts) / np.diff(self._starts)
            spread = np.maximum.reduceat(np.abs(values - np.repeat(means, self.sizes)), starts)
            share = max(CLEAR * float(self.residual), np.finfo(values.dtype).eps ** 0.5)
            found[name] = np.where(spread <= share * np.abs(values).max(), means, np.nan)
        return found

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum((0, *self.sizes))

    @cached_property
    def _on_host(self) -> SparseBasis:
        if isinstance(self.stored_basis, SparseBasis):
            return self.stored_basis
        basis = double_precision(self.stored_basis)
        rows = np.linalg.inv(basis) if self.kind == "similarity" else dagger(basis)
        sides = scipy.sparse.csc_array(basis), scipy.sparse.csr_array(rows)
        return SparseBasis(*sides, self.stored_basis.dtype)

    def _span(self, block: Any) -> slice:
        count = len(self.sizes)
        if not isinstance(block, numbers.Integral) or not -count <= int(block) < count:
            raise ValueError(f"blocks must be numbers from 0 to {count - 1}, not {block!r}")
        return slice(*self._starts[int(block) % count :][:2].tolist())

    def _check_order(self, shape: tuple[int, ...]) -> None:
        if shape[-2:] != (n := int(self._starts[-1]), n):
            raise ValueError(f"the basis has size {n}, but the matrices have shape {shape}")

    def _gather(self, matrices: Any) -> tuple[MatrixSet, np.dtype]:
        gathered, dtype = gather(matrices)
        self._check_order((gathered.n,) * 2)
        return gathered, dtype

    def _transform_dense(self, matrices: Any, spans: list[slice]) -> list[Array]:
        array, stored = as_inexact(matrices, "matrices"), self.stored_basis
        self._check_order(array.shape)
        if isinstance(stored, SparseBasis):
            parts = ((stored.rows[x], stored.columns[:, x]) for x in spans)
            sides = [[on_device(x, stored.dtype) for x in part] for part in parts]
        else:
            rows = inverse(stored) if self.kind == "similarity" else dagger(stored)
            sides = [[rows[..., x, :], stored[..., x]] for x in spans]
            if is_traced(array):  # A failure's NaN gradient goes back only through the basis.
                array = jnp.where(jnp.isfinite(rows).all(), array, lax.stop_gradient(array))
        return [matmul(rows, matmul(array, columns)) for rows, columns in sides]

    def _transform_sparse(self, matrices: Any, spans: list[slice]) -> list[Any]:
        (gathered, dtype), basis = self._gather(matrices), self._on_host
        results: list[Any] = []
        items, alone = gathered.each(), getattr(matrices, "ndim", 0) == 2
        dtype = working_dtype(np.result_type(dtype, basis.dtype))
        for span in spans:
            size = span.stop - span.start
            if size == gathered.n:
                parts = [sandwich(basis.rows, x, basis.columns) for x in items]
            else:
                parts = basis.restrict(items, span)
            if is_array_sized(size):
                require_memory(2 * len(items) * size**2, dtype, "the result", "ask for blocks")
                stack = np.array([x.toarray() if scipy.sparse.issparse(x) else x for x in parts])
                results.append(on_device(stack[0] if alone else stack, dtype))
            else:
                parts = [scipy.sparse.csr_array(x, dtype=dtype) for x in parts]
                results.append(parts[0] if alone else parts)
        return results

    @entry_point
    @maskable
    def transform(self, matrices: Any, blocks: int | Sequence[int] | None = None) -> Any:
        """basis⁻¹ · B · basis for a similarity, or basisᴴ · B · basis for the other kinds.

        Args:
            matrices: One matrix or several, dense or sparse.
            blocks: The number of one diagonal block, or several numbers, such as
                :attr:`representatives`. None stands for the whole matrices.

        Returns:
            An array of shape (m, size, size), or (size, size) for one matrix; for several blocks,
            a list of these. At a size where :attr:`basis` is sparse, so is each matrix.
        """
        several = blocks is not None and np.ndim(blocks) > 0
        chosen = np.ravel(np.asarray(blocks)).tolist()
        whole = [slice(0, int(self._starts[-1]))]
        spans = whole if blocks is None else [self._span(x) for x in chosen]
        on_host = isinstance(self.stored_basis, SparseBasis) and not is_traced(matrices)
        if on_host and has_sparse(matrices):
            results = self._transform_sparse(matrices, spans)
        else:
            results = self._transform_dense(matrices, spans)
        return results if several else results[0]

    def algebra(self, matrices: Any) -> MatrixAlgebra:
        """The algebra that the matrices generate, and its commutant.

        Args:
            matrices: Those whose orthogonal blocks were searched for.

        Returns:
            Each class's dimension, multiplicity and type, and bases of both algebras.
        """
        if self.kind != "orthogonal" or self.irreducible is None:
            raise ValueError('the algebra needs kind="orthogonal", and a call without sizes')
        if not np.all(self.irreducible):
            size = self.sizes[int(np.argmin(self.irreducible))]
            raise ValueError(f"the block of size {size:,} was not shown to be irreducible")
        labels, classes = np.asarray(self.labels), np.asarray(self.classes)
        noise = max(float(self.residual), float(jnp.finfo(self._on_host.dtype).eps))
        return algebra_of(self._gather(matrices)[0], self._on_host, labels, classes, noise)
