"""Sparse square matrices as one list of entries, however many the matrices are."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph

from rvsd_jax.discovery.matrix_set import MatrixSet
from rvsd_jax.discovery.thresholds import DENSE


class Entries(NamedTuple):
    """Entry k is ``values[k]``, at ``(rows[k], columns[k])`` of matrix ``which[k]``."""

    which: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    n: int

    @staticmethod
    def of(matrices: MatrixSet) -> Entries:
        """The entries of sparse matrices, each divided by the largest of its matrix."""
        flat = matrices.given.tocoo()
        which, (rows, columns) = flat.row, divmod(flat.col, matrices.n)
        values = flat.data / np.where(matrices.largest > 0, matrices.largest, 1)[which]
        return Entries(which, rows, columns, values, matrices.n).take(values != 0)

    def take(self, chosen: Any) -> Entries:
        which, rows, columns, values = (x[chosen] for x in self[:4])
        return Entries(which, rows, columns, values, self.n)

    def components(self) -> np.ndarray:
        """The connected component of each coordinate, in the joint pattern of the matrices."""
        ones = np.ones(len(self.rows), bool)
        pattern = scipy.sparse.csr_array((ones, (self.rows, self.columns)), (self.n, self.n))
        return csgraph.connected_components(pattern, directed=False)[1]

    def combination(self, weights: np.ndarray) -> Any:
        """Σ weights_i B_i, dense if it is tiny."""
        values, places = self.values * weights[self.which], (self.rows, self.columns)
        if self.n**2 > DENSE:
            return scipy.sparse.csr_array((values, places), (self.n, self.n))
        total = np.zeros((self.n, self.n), values.dtype)
        np.add.at(total, places, values)
        return total

    def matrix_set(self) -> MatrixSet:
        """The matrices that have any entries."""
        present, which = np.unique(self.which, return_inverse=True)
        places = self.rows.astype(np.int64) * self.n + self.columns
        flat = scipy.sparse.csr_array((self.values, (which, places)), (len(present), self.n**2))
        return MatrixSet(flat if self.n**2 > DENSE else flat.toarray(), self.n)

    def _times(self, basis: Any) -> Entries:
        """(B_i · basis)ᵀ for all i, by one product with the rows that have entries."""
        lines, which = np.unique(self.which.astype(np.int64) * self.n + self.rows, False, True)
        tall = scipy.sparse.csr_array((self.values, (which, self.columns)), (len(lines), self.n))
        product = (tall @ basis).tocoo()
        matrix, row = divmod(lines[product.row], self.n)
        return Entries(matrix, product.col, row, product.data, self.n)

    def transformed(self, basis: Any, rounding: float) -> Entries:
        """basisᵀ B_i basis for a real sparse basis, less the entries that cancel."""
        result = self
        for _ in range(2):
            result = result._times(basis)
            result = result.take(np.abs(result.values) > rounding)
        return result

    def split(self, order: np.ndarray, sizes: np.ndarray) -> Iterator[Entries]:
        """The diagonal blocks of these sizes, once the coordinates are put in this order.

        Each block's entries are sorted, so equal blocks have equal arrays.
        """
        places, starts = np.argsort(order), np.cumsum(sizes) - sizes
        rows, columns = places[self.rows], places[self.columns]
        moved = self._replace(rows=rows, columns=columns)
        moved = moved.take(np.lexsort((self.which, rows * self.n + columns)))
        ends = np.searchsorted(moved.rows, np.append(starts, self.n)).tolist()
        for start, size, first, last in zip(starts, sizes, ends, ends[1:], strict=False):
            part = moved.take(slice(first, last))
            yield part._replace(rows=part.rows - start, columns=part.columns - start, n=int(size))
