"""Points on perturbed subspaces, with the true blocks of their clustering operators."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Int

from rvsd_jax.applications.clustering.operators import (
    Points,
    check_dims,
    clustering_operators,
    partial_derivatives,
    terms,
)
from rvsd_jax.backend.entry import entry_point
from rvsd_jax.core.blocks import Blocks
from rvsd_jax.linalg.arrays import as_key, einsum, matmul
from rvsd_jax.linalg.checks import positive_integer
from rvsd_jax.linalg.factors import orthonormal
from rvsd_jax.linalg.limits import require_memory
from rvsd_jax.linalg.shapes import Matrix
from rvsd_jax.theory.models import Instance, add_noise, check_levels, gaussians


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PlantedSubspaces:
    """Points near linear subspaces, and the truth.

    Attributes:
        points: Shape (points, n), with noise, one cluster after another.
        clean: The same points before noise.
        labels: Shape (points,). The subspace of each point.
        bases: An orthonormal basis of each subspace, with shape (n, dims[j]).
    """

    points: Points = field(repr=False)
    clean: Points = field(repr=False)
    labels: Int[Array, " points"] = field(repr=False)
    bases: list[Matrix] = field(repr=False)

    @property
    def dims(self) -> tuple[int, ...]:
        """The dimension of each subspace."""
        return tuple(basis.shape[-1] for basis in self.bases)

    @entry_point
    def instance(self, degree: int = 2) -> Instance:
        """The problem that :func:`clustering_operators` makes of the points, and its answer.

        Args:
            degree: As in :func:`clustering_operators`.

        Returns:
            An :class:`Instance`. Its ``domain`` and ``codomain`` come from the noisy points, and
            its ``u_basis`` and ``v_basis`` hold the true U_j and V_j, so they span the true U and
            V. The operators are exact, so ``clean`` is ``operators``.
        """
        problem = clustering_operators(self.points, self.dims, degree)
        return Instance(
            **vars(_true_blocks(self.bases, degree)),
            operators=problem.operators,
            clean=problem.operators,
            domain=problem.domain,
            codomain=problem.codomain,
        )


def symmetric_power(basis: Matrix, degree: int) -> Matrix:
    """A basis of Sym^degree of a subspace: the products of that many of its linear forms."""
    if degree == 1:
        return basis
    n, dim = basis.shape
    columns = {term: column for column, term in enumerate(terms(dim, degree - 1))}
    factors, last = np.array([(columns[term[:-1]], term[-1]) for term in terms(dim, degree)]).T
    # Multiplying by a variable is the transpose of differentiating by it.
    times_variable = partial_derivatives(n, degree, basis.dtype)
    lower = symmetric_power(basis, degree - 1)
    return einsum("ied,ik,ek->dk", times_variable, basis[:, last], lower[:, factors])


@partial(jax.jit, static_argnums=1)
def _true_blocks(bases: list[Matrix], degree: int) -> Blocks:
    u, v = ([symmetric_power(basis, power) for basis in bases] for power in (degree, degree - 1))
    return Blocks.from_subspaces(u, v)


@entry_point
def planted_subspaces(
    key: Array,
    dims: Sequence[int],
    n: int,
    points: int = 50,
    *,
    smoothing: ArrayLike = 10.0,
    noise: ArrayLike = 0.0,
    dtype: Any = None,
) -> PlantedSubspaces:
    """Draw Gaussian points on perturbed copies of one subspace, and add Gaussian noise.

    Subspace j is spanned by G + smoothing · G_j, for standard Gaussian matrices G_j and the first
    columns of a common one G. Without smoothing the subspaces are nested, and cannot be told apart.

    Args:
        key: A JAX random key.
        dims: The subspaces' dimensions.
        n: The dimension of the space.
        points: The number of points on each subspace.
        smoothing: Small values are about the angle between two subspaces, and the default makes
            them all but independently random. It may be traced.
        noise: ‖ΔX‖_F / ‖X‖_F for the matrix X of all points. It may be traced.
        dtype: Real; JAX's default float if None.

    Returns:
        :class:`PlantedSubspaces`. Its ``instance(degree)`` holds the true U_j and V_j.

    >>> truth = planted_subspaces(jax.random.key(0), dims=(1, 2), n=4, smoothing=0.1, noise=1e-5)
    >>> truth.points.shape, truth.instance().dims
    ((100, 4), ((1, 1), (3, 2)))
    """
    n, points = positive_integer("n", n), positive_integer("points", points)
    dims, dtype = check_dims(dims, n), jnp.zeros((), float if dtype is None else dtype).dtype
    if dtype not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, not {dtype}")
    check_levels(smoothing=smoothing, noise=noise)
    require_memory(4 * n * (points * len(dims) + sum(dims)), dtype, "these points")
    return _draw(as_key(key), dims, n, points, dtype, smoothing, noise)


@partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _draw(
    key: Array, dims: tuple[int, ...], n: int, each: int, dtype: Any, smoothing: Array, noise: Array
) -> PlantedSubspaces:
    key, noise_key = jax.random.split(key)
    shapes = [(n, max(dims))] + [(n, dim) for dim in dims] + [(each, dim) for dim in dims]
    common, *draws = gaussians(key, shapes, dtype)
    shifts, coordinates = draws[: len(dims)], draws[len(dims) :]
    smoothing = jnp.asarray(smoothing, dtype)
    bases = [orthonormal(common[:, : shift.shape[1]] + smoothing * shift) for shift in shifts]
    clean = jnp.vstack([matmul(x, basis.T) for x, basis in zip(coordinates, bases, strict=True)])
    noisy = add_noise(clean, gaussians(noise_key, [clean.shape], dtype)[0], noise)
    return PlantedSubspaces(noisy, clean, jnp.arange(len(clean), dtype=jnp.int32) // each, bases)
