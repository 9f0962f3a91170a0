"""Subspace clustering as a vector space decomposition (Chandra, Garg, Kayal, Mittal and Sinha).

A point a stands for the polynomial (a · x)^d. Those of a subspace A_j span U_j = Sym^d(A_j), and
their partial derivatives span V_j = Sym^(d−1)(A_j). So the derivatives map each U_j into its V_j,
while the sums U and V can be read from the points without knowing their clusters.

Polynomials are written in the monomials that are orthonormal in the Bombieri inner product, where
⟨(a · x)^d, (b · x)^d⟩ = (a · b)^d. No distance then depends on the axes of the points. Whitening
instead takes the bases of U and V in which the points' coordinates are orthonormal columns. The
true blocks are then orthogonal to each other, so noise harms less, but they depend on the points.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import combinations_with_replacement
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.blocks import Blocks, check_fit, in_order
from rvsd_jax.linalg.arrays import (
    abs2,
    is_traced,
    matmul,
    row_products,
    safe_divide,
    safe_sqrt,
)
from rvsd_jax.linalg.checks import positive_integer, require_finite
from rvsd_jax.linalg.factors import orthonormal
from rvsd_jax.linalg.failure import fail_unless
from rvsd_jax.linalg.inputs import as_inexact
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.linalg.no_derivative import no_derivative
from rvsd_jax.linalg.shapes import Flag, Matrix, Operators, Sizes
from rvsd_jax.lowrank.dense import dominant_basis

Points = Float[Array, "points n"]


def monomials(n: int, degree: int) -> int:
    """The dimension of Sym^degree of an n-dimensional space."""
    return math.comb(n + degree - 1, degree)


def block_dims(dims: tuple[int, ...], degree: int) -> Sizes:
    """The pairs (dim U_j, dim V_j) for subspaces of these dimensions."""
    return tuple((monomials(dim, degree), monomials(dim, degree - 1)) for dim in dims)


def terms(n: int, degree: int) -> list[tuple[int, ...]]:
    """Each monomial as the ascending list of its variables, in the order of the coordinates."""
    return list(combinations_with_replacement(range(n), degree))


def tensored[Either: (Array, np.ndarray)](x: Either, degree: int) -> Either:
    """Rows whose inner products are those of ``x`` to the power ``degree``."""
    variables = np.array(terms(x.shape[1], degree))
    repeats = [math.prod(map(math.factorial, np.bincount(term))) for term in variables]
    weights = np.sqrt(math.factorial(degree) / np.array(repeats, float)).astype(x.dtype)
    factors: list[Any] = [x[:, column] for column in variables.T]
    return reduce(operator.mul, factors) * weights[None]


def partial_derivatives(n: int, degree: int, dtype: Any) -> Operators:
    """∂/∂x_i over the degree, so that B_i takes (a · x)^d to a_i (a · x)^(d−1), and Σ BᵀB = I."""
    rows = {term: row for row, term in enumerate(terms(n, degree - 1))}
    places, powers = [], []
    for column, term in enumerate(terms(n, degree)):
        for variable in set(term):
            first = term.index(variable)
            places.append((variable, rows[term[:first] + term[first + 1 :]], column))
            powers.append(term.count(variable))
    entries = np.sqrt(np.array(powers) / degree).astype(dtype)
    zeros = jnp.zeros((n, len(rows), monomials(n, degree)), dtype)
    return zeros.at[tuple(np.array(places, np.int32).T)].set(entries, unique_indices=True)


def whitened_derivatives[Either: (Array, np.ndarray)](
    x: Either, upper: Either, lower: Either
) -> Either:
    """The derivatives from U to V, from the whitened coordinates of each point in both."""
    rows = row_products(x, lower)
    product: Any = np.matmul if isinstance(x, np.ndarray) else matmul
    return product(rows.T, upper).reshape(x.shape[1], lower.shape[1], -1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ClusteringOperators:
    """A clustering problem as the arguments of :func:`decompose`.

    Below, D and E are the numbers of monomials in n variables of the degree and of one less.
    After whitening, the operators have shape (n, dim V, dim U), and both spaces are None.

    Attributes:
        operators: Shape (n, E, D). The partial derivatives, divided by the degree. They are exact:
            the points, and their noise, enter only through ``domain`` and ``codomain``.
        domain: Shape (D, dim U). An orthonormal basis of U, the dominant subspace of the points
            scaled to length 1 and tensored to the degree.
        codomain: Shape (E, dim V). The same for V, in one degree less.
        independence: Shape (2,). For U and for V, the last singular value of the tensored points
            that is kept, over the first. Noise in the points grows by about its inverse, and it
            is 0 if the blocks are not independent. It has no derivative.
        dims: The static (dim U_j, dim V_j) pairs.
        subspace_dims: The static dimensions of the subspaces.
    """

    operators: Float[Array, "n E D"] = field(repr=False)
    domain: Float[Array, "D u"] | None = field(repr=False)
    codomain: Float[Array, "E v"] | None = field(repr=False)
    independence: Float[Array, " 2"]
    dims: Sizes = field(metadata={"static": True})
    subspace_dims: tuple[int, ...] = field(metadata={"static": True})

    @entry_point
    @maskable
    def recover(self, decomposition: Blocks) -> list[Matrix]:
        """The subspaces, from the U_j alone: each is the span of the variables that U_j depends on.

        Args:
            decomposition: Blocks of these operators, from any method, with or without ``dims``.

        Returns:
            An orthonormal basis of each subspace, with shape (n, subspace_dims[j]).

        Raises:
            ValueError: The blocks have other sizes than ``dims``. Under a trace that gives NaN.
        """
        check_fit(self.operators, decomposition)
        error = ValueError(f"the blocks must have the sizes {self.dims}, in any order")
        held = decomposition.num_blocks, len(decomposition.u_labels), len(decomposition.v_labels)
        if held != (len(self.dims), *map(sum, zip(*self.dims, strict=True))):
            raise error
        fields = "u_basis", "u_labels", "v_basis", "v_labels", "num_blocks", "dims"
        bases, sizes_match = _recover(self, Blocks(*(getattr(decomposition, x) for x in fields)))
        return fail_unless(sizes_match, bases, lambda: error)


@jax.jit
def _recover(problem: ClusteringOperators, blocks: Blocks) -> tuple[list[Matrix], Flag]:
    sizes_match = jnp.asarray(True)
    if blocks.dims != problem.dims:
        blocks, _, _, sizes_match = in_order(blocks, problem.dims)
    n, spaces = len(problem.operators), blocks.u_subspaces()
    gradients = [matmul(problem.operators, space).reshape(n, -1) for space in spaces]
    pairs = zip(gradients, problem.subspace_dims, strict=True)
    return [dominant_basis(gradient, dim)[0] for gradient, dim in pairs], sizes_match


def check_points(points: Any) -> None:
    """Require a real matrix that is not empty."""
    shape = points.shape
    if len(shape) != 2 or 0 in shape or jnp.iscomplexobj(points):
        raise ValueError(f"points must be a real matrix with a row for each, not shape {shape}")


def check_dims(dims: Sequence[int], n: float = math.inf) -> tuple[int, ...]:
    """Require the dimensions of proper subspaces of R^n."""
    if not np.iterable(dims) or not (listed := tuple(positive_integer("dims", d) for d in dims)):
        raise ValueError(f"dims must list each subspace's dimension, such as (2, 3), not {dims!r}")
    if max(listed) >= n:
        raise ValueError(f"dims must give each cluster a dimension below {n}, not {listed}")
    return listed


def check_degree(points: Points, dims: tuple[int, ...], degree: int, whiten: bool) -> int:
    """Require a degree at which the points can span independent blocks, within memory."""
    if (degree := positive_integer("degree", degree)) < 2:
        raise ValueError("degree must be at least 2")
    count, n = points.shape
    dim_u, dim_v = (sum(side) for side in zip(*block_dims(dims, degree), strict=True))
    if count < dim_u or monomials(n, degree - 1) < dim_v:
        raise ValueError(
            f"at degree {degree}, subspaces of dimensions {dims} need at least {dim_u} points "
            f"and room to be independent; there are {count} points in R^{n}"
        )
    columns = monomials(n, degree)
    operators = count * n * dim_v if whiten else n * monomials(n, degree - 1) * columns
    require_memory(4 * (count * columns + operators), points.dtype, f"degree {degree} in R^{n}")
    return degree


@entry_point
@maskable
def clustering_operators(
    points: ArrayLike, dims: Sequence[int], degree: int = 2, *, whiten: bool = False
) -> ClusteringOperators:
    """The operators whose blocks are the linear subspaces that the points lie near.

    It works under jit and vmap, and is differentiable in the points. The blocks are unique if the
    subspaces' symmetric powers of one degree less are independent. For affine subspaces, append
    a constant column. If n is far above the sum of ``dims``, project the points on that many
    principal axes first, as :func:`cluster_subspaces` does.

    Args:
        points: Real, with shape (points, n).
        dims: The subspaces' dimensions, static.
        degree: Static, and at least 2. Degree 2 needs independent subspaces; higher ones allow
            more subspaces, but none that intersect.
        whiten: False gives the published operators. True restricts them to U and V, in bases where
            the tensored points are white. That bears more noise, and takes less memory.

    Returns:
        :class:`ClusteringOperators`, with ``operators``, ``domain``, ``codomain`` and ``dims`` for
        :func:`decompose`, and ``recover`` to turn its result into subspaces.

    Raises:
        ValueError: The points are too few or not finite, or the subspaces cannot be independent.

    >>> import rvsd_jax as rv
    >>> truth = rv.planted_subspaces(jax.random.key(0), dims=(1, 2), n=4, noise=1e-5)
    >>> ops = clustering_operators(truth.points, (1, 2))
    >>> out = rv.decompose(ops.operators, dims=ops.dims, domain=ops.domain, codomain=ops.codomain)
    >>> bool(rv.match_blocks(ops.recover(out), truth.bases).distances.max() < 1e-3)
    True
    """
    x = as_inexact(points, "points")
    check_points(x)
    dims = check_dims(dims)
    degree = check_degree(x, dims, degree, whiten)
    if not is_traced(x):
        require_finite("the points", x)
    return _reduce(x, dims, degree, bool(whiten))


@partial(jax.jit, static_argnums=(1, 2, 3))
def _reduce(
    points: Points, dims: tuple[int, ...], degree: int, whiten: bool
) -> ClusteringOperators:
    x = safe_divide(points, lax.stop_gradient(jnp.max(jnp.abs(points), axis=1, keepdims=True)))
    x = safe_divide(x, safe_sqrt(jnp.sum(abs2(x), axis=1, keepdims=True)))
    sizes, spaces, weakest = block_dims(dims, degree), [], []
    for power, side in zip((degree, degree - 1), zip(*sizes, strict=True), strict=True):
        features = tensored(x, power)
        basis, values = dominant_basis(features.T, sum(side))
        # The values are NaN if a point is not finite, and the basis must show that too.
        spaces.append(orthonormal(matmul(features, basis)) if whiten else basis + 0 * values[0])
        weakest.append(safe_divide(values[sum(side) - 1], values[0]))
    independence = no_derivative("independence", jnp.stack(weakest), points)
    if whiten:
        operators = whitened_derivatives(x, *spaces)
        return ClusteringOperators(operators, None, None, independence, sizes, dims)
    operators = partial_derivatives(x.shape[1], degree, x.dtype)
    return ClusteringOperators(operators, spaces[0], spaces[1], independence, sizes, dims)
