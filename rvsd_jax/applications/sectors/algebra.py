"""The structure of the *-algebra that square matrices generate, and of its commutant.

By Wedderburn's theorem the algebra is a sum over the classes of blocks. A class of k copies
contributes the matrices over a division algebra D, and its commutant is the k × k matrices over D.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse

from rvsd_jax.applications.sectors.sparse_basis import SparseBasis, compact
from rvsd_jax.discovery.exact import EXACT
from rvsd_jax.discovery.matrix_set import MatrixSet
from rvsd_jax.discovery.split import spans
from rvsd_jax.discovery.square import search_square
from rvsd_jax.discovery.thresholds import CLEAR, ROUNDING
from rvsd_jax.linalg.arrays import dagger

_TYPES = {0: "real", 1: "complex", 3: "quaternion"}


def _dense(a: Any) -> np.ndarray:
    return a.toarray() if scipy.sparse.issparse(a) else a


def _imaginary_units(
    basis: SparseBasis, elements: list[Any], span: slice, noise: float, rng: np.random.Generator
) -> list[np.ndarray]:
    """The 0, 1 or 3 skew orthogonal matrices that commute with a real irreducible block."""
    d = span.stop - span.start
    if d % 2 or basis.columns.dtype.kind == "c":
        return []
    # Such a unit doubles every eigenvalue of a symmetric element.
    (element,) = map(_dense, basis.restrict(elements[:1], span))
    values = np.linalg.eigvalsh(element + element.T)
    if np.max(values[1::2] - values[::2]) > max(ROUNDING**0.5, CLEAR * noise) * np.linalg.norm(
        element
    ):
        return []
    # Over the complex numbers the block then has two halves, which are equivalent for quaternions.
    block = np.array([_dense(x) for x in basis.restrict(elements, span)], complex)
    found, _ = search_square(MatrixSet.of(block), "orthogonal", noise * (noise > EXACT), rng)
    if found.split.count != 2:
        return []
    first, second = (found.split.basis[:, x] for x in spans(found.split.u_labels))
    units = [2 * (first @ dagger(first)).imag]
    if found.classes[0] == found.classes[1]:
        units += [2 * (first @ dagger(second)).real, 2 * (first @ dagger(second)).imag]
    return units


def _generators(units: np.ndarray) -> np.ndarray:
    """Vectors whose images under the units, the identity among them, are an orthonormal basis."""
    d = units.shape[1]
    rest, found = np.eye(d), []
    if len(units) == 1:
        return rest
    for _ in range(d // len(units)):
        column = rest[:, np.argmax(np.diagonal(rest))]
        found.append(column / np.linalg.norm(column))
        rest = rest - (units @ found[-1]).T @ (units @ found[-1])
    return np.array(found)


@dataclass(frozen=True)
class MatrixAlgebra:
    """The algebra that matrices generate with their adjoints and the identity, class by class.

    Real matrices generate it over the real numbers. Both bases are orthonormal in the Frobenius
    inner product, and are made one matrix at a time: sparse if the matrices were.

    Attributes:
        dimensions: The size of a block of each class.
        multiplicities: The number of its copies.
        types: "real", "complex" or "quaternion": the numbers that commute with one block.
    """

    dimensions: tuple[int, ...]
    multiplicities: tuple[int, ...]
    types: tuple[str, ...]
    _copies: list[list[slice]] = field(repr=False)
    _units: list[list[np.ndarray]] = field(repr=False)
    _basis: SparseBasis = field(repr=False)
    _sparse: bool = field(repr=False)

    @property
    def dimension(self) -> int:
        """How many matrices :meth:`basis` yields."""
        return sum(d * d // (1 + len(x)) for d, x in zip(self.dimensions, self._units, strict=True))

    @property
    def commutant_dimension(self) -> int:
        """How many matrices :meth:`commutant` yields."""
        pairs = zip(self.multiplicities, self._units, strict=True)
        return sum(k * k * (1 + len(x)) for k, x in pairs)

    def _classes(self) -> Iterator[tuple[list[Any], list[np.ndarray]]]:
        """The columns of each copy, and the imaginary units."""
        for copies, units in zip(self._copies, self._units, strict=True):
            yield [self._basis.columns[:, x] for x in copies], units

    def _outer(self, left: Any, right: Any) -> Any:
        """left · rightᴴ over the square root of their rank, for sparse orthonormal columns."""
        (rows, a), (columns, b), n = compact(left), compact(right), left.shape[0]
        part = scipy.sparse.coo_array(a @ b.T.conj() / a.shape[1] ** 0.5)
        whole = scipy.sparse.csr_array((part.data, (rows[part.row], columns[part.col])), (n, n))
        return whole if self._sparse else whole.toarray()

    def commutant(self) -> Iterator[Any]:
        """A basis of the n × n matrices that commute with the algebra."""
        for copies, units in self._classes():
            for to, source in product(copies, repeat=2):
                for turned in (to, *(to @ scipy.sparse.csc_array(x) for x in units)):
                    yield self._outer(turned, source)

    def basis(self) -> Iterator[Any]:
        """A basis of the algebra: its matrix units, times each unit of their class's type."""
        for copies, imaginary in self._classes():
            units = np.array([np.eye(copies[0].shape[1]), *imaginary])

            def orbit(x: np.ndarray, copies: list = copies, units: np.ndarray = units) -> Any:
                images = scipy.sparse.csc_array((units @ x).T)
                return scipy.sparse.hstack([copy @ images for copy in copies], "csc")

            generators = _generators(units)
            for source in map(orbit, generators):
                for to, unit in product(generators, units):
                    yield self._outer(orbit(unit @ to), source)


def algebra_of(
    matrices: MatrixSet, basis: SparseBasis, labels: np.ndarray, classes: np.ndarray, noise: float
) -> MatrixAlgebra:
    """The algebra of matrices whose irreducible orthogonal blocks are known."""
    rng, columns = np.random.default_rng(0), spans(labels)
    elements = [scipy.sparse.csr_array(x) for x in (matrices.random(rng), *matrices.few(rng))]
    copies = [columns[members] for members in spans(classes)]
    units = [_imaginary_units(basis, elements, x[0], noise, rng) for x in copies]
    complex_field = basis.columns.dtype.kind == "c"
    return MatrixAlgebra(
        tuple(x[0].stop - x[0].start for x in copies),
        tuple(map(len, copies)),
        tuple("complex" if complex_field else _TYPES[len(x)] for x in units),
        copies,
        units,
        basis,
        matrices.sparse,
    )
