"""Square matrices, dense or sparse, each scaled to Frobenius norm 1."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

from rvsd_jax.discovery.split import gaussian
from rvsd_jax.discovery.thresholds import ELEMENTS, MOST_OPERATORS, ROUNDING
from rvsd_jax.linalg.checks import require_finite
from rvsd_jax.linalg.limits import require_memory

WORKING_COPIES = 12
"""A search holds about this many dense copies of what it works on."""
_EXACT_RESIDUAL = 2e10  # Multiplications, beyond which the residual is sampled.


class MatrixSet:
    """The matrices, flattened into the rows of one array, and the factors that normalise them."""

    def __init__(self, flat: Any, n: int) -> None:
        self.n, self.dtype, self.sparse = n, flat.dtype, scipy.sparse.issparse(flat)
        if self.sparse:
            largest = abs(flat).max(axis=1).toarray().ravel()
        else:
            parts = np.ascontiguousarray(flat).view(float)
            largest = np.maximum(parts.max(axis=1), -parts.min(axis=1))
        require_finite("the matrices", largest)
        self.values = flat.data if self.sparse else flat
        """The stored entries, as given."""
        self.given = flat
        self.largest = largest
        """The size of each matrix's largest entry."""
        positive = largest[largest > 0]
        self.smallest = float(positive.min() / positive.max()) if len(positive) else 1.0
        """The size of the smallest matrix that is not zero, beside the largest."""
        # Squares of entries this far from 1 could leave the range of a float.
        if np.abs(np.log10(np.where(largest > 0, largest, 1))).max() > 100:
            flat = scipy.sparse.diags_array(1 / np.maximum(largest, 1e-300)) @ flat
        self.flat = flat
        norms = (
            np.sqrt(abs(flat).power(2).sum(axis=1))
            if self.sparse
            else np.array([np.linalg.norm(row) for row in flat])
        )
        self.scales = np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)

    @staticmethod
    def of(matrices: np.ndarray) -> MatrixSet:
        return MatrixSet(matrices.reshape(len(matrices), -1), matrices.shape[1])

    def __len__(self) -> int:
        return len(self.scales)

    @property
    def working_entries(self) -> int:
        """The memory that a search for noisy blocks takes."""
        return WORKING_COPIES * len(self) * self.n**2

    def matrix(self, i: int) -> Any:
        """One matrix, up to scale."""
        return (self.flat[[i]] if self.sparse else self.flat[i]).reshape((self.n, self.n))

    def each(self) -> list[scipy.sparse.csr_array]:
        """Sparse matrices as given."""
        flat, shape = self.given, (self.n, self.n)
        parts = map(slice, flat.indptr[:-1], flat.indptr[1:], strict=True)
        return [
            scipy.sparse.csr_array((flat.data[x], divmod(flat.indices[x], self.n)), shape)
            for x in parts
        ]

    def combination(self, weights: np.ndarray) -> Any:
        """Σ weights_i B_i, sparse if the set is."""
        weights = weights * self.scales
        if self.sparse:
            entries = self.flat.tocoo()
            values = entries.data * weights[entries.row]
            return scipy.sparse.csr_array((values, divmod(entries.col, self.n)), (self.n, self.n))
        return (weights @ self.flat).reshape(self.n, self.n)

    def random(self, rng: np.random.Generator) -> Any:
        """A Gaussian combination of norm about 1."""
        return self.combination(gaussian(rng, (len(self),), self.dtype) / len(self) ** 0.5)

    def few(self, rng: np.random.Generator) -> list[Any]:
        """The matrices with norm 1, or, if they are many, some random combinations."""
        if len(self) > ELEMENTS:
            return [self.random(rng) for _ in range(ELEMENTS)]
        return [self.matrix(i) * scale for i, scale in enumerate(self.scales) if scale]

    def witnesses(self, rng: np.random.Generator) -> Iterator[Any]:
        """Every matrix up to scale, or, if that is too much work, a few random combinations."""
        affordable = int(np.clip(_EXACT_RESIDUAL / self.n**3, 2, MOST_OPERATORS))
        if len(self) > affordable:
            return (self.random(rng) for _ in range(affordable))
        return map(self.matrix, range(len(self)))

    def _stacked(self, flat: Any) -> np.ndarray:
        require_memory(self.working_entries, self.dtype, "the search for noisy blocks")
        return (flat.toarray() if self.sparse else flat).reshape(-1, self.n, self.n)

    def dense(self) -> np.ndarray:
        """The matrices as given, with shape (m, n, n)."""
        return self._stacked(self.given)

    def normalized(self) -> np.ndarray:
        """The matrices with norm 1, with shape (m, n, n)."""
        return self._stacked(self.flat) * self.scales[:, None, None]

    def is_normal(self, rng: np.random.Generator) -> bool:
        """Whether each matrix commutes with its adjoint, judged on a random vector."""
        x = rng.standard_normal(self.n)
        for b in map(self.matrix, range(len(self))):
            there, back = b.T.conj() @ (b @ x), b @ (b.T.conj() @ x)
            if np.linalg.norm(there - back) > ROUNDING * np.linalg.norm(there):
                return False
        return True

    def is_pattern(self) -> bool:
        """Whether the entries are integers and largely zero, as in a graph: such data are exact."""
        values = self.values
        if not np.array_equal(values.ravel()[: self.n], np.round(values.ravel()[: self.n])):
            return False
        few = np.count_nonzero(values) < 0.7 * len(self) * self.n**2
        return bool(few and np.array_equal(values, np.round(values)))
