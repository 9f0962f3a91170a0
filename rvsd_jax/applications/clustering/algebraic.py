"""Subspace clustering as one decomposition: pure, static and differentiable."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from rvsd_jax.applications.clustering import constants
from rvsd_jax.applications.clustering.operators import Points, clustering_operators, monomials
from rvsd_jax.core.options import Method, OwnMethod
from rvsd_jax.core.pipeline import decompose
from rvsd_jax.core.result import Decomposition
from rvsd_jax.core.status import Status, either_failure, first_failure
from rvsd_jax.linalg.arrays import abs2, cross, matmul, tolerance
from rvsd_jax.linalg.factors import inverse
from rvsd_jax.linalg.no_derivative import no_derivative
from rvsd_jax.linalg.shapes import Integer, Matrix, Scalar, Vector
from rvsd_jax.lowrank.dense import dominant_basis


class Recipe(NamedTuple):
    """The static choices of the algebraic form."""

    dims: tuple[int, ...]
    affine: bool
    degree: int | None
    method: Method | OwnMethod
    polish: bool


class Separated(NamedTuple):
    labels: Int[Array, " points"]
    bases: list[Matrix]
    offsets: Float[Array, "s n"]
    status: Integer
    decomposition: Decomposition
    uncertainty: Float[Array, " s"]


def least_degree(dims: tuple[int, ...], n: int) -> int:
    """The first degree at which the subspaces can be independent, going by dimensions."""
    for degree in range(2, constants.MOST_DEGREE + 1):
        if sum(monomials(d, degree - 1) for d in dims) <= monomials(n, degree - 1):
            return degree
    raise ValueError(
        f"subspaces of dimensions {dims} in R^{n} are dependent to degree {constants.MOST_DEGREE}"
    )


def nearest(points: Points, bases: list[Matrix], offsets: Array | None = None) -> Array:
    """The number of the subspace that each point is nearest to."""
    apart = [points if offsets is None else points - offsets[j][None] for j in range(len(bases))]
    pairs = zip(apart, bases, strict=True)
    errors = [jnp.sum(abs2(x - matmul(matmul(x, b), b.T)), axis=1) for x, b in pairs]
    return jnp.argmin(jnp.stack(errors), axis=0).astype(jnp.int32)


def _refitted(points: Points, bases: list[Matrix]) -> list[Matrix]:
    """K-subspaces: fit each subspace by least squares to the points nearest to it, and repeat."""

    def step(_: Array, bases: list[Matrix]) -> list[Matrix]:
        labels = nearest(points, bases)
        groups = [jnp.where(labels[None] == j, points.T, 0) for j in range(len(bases))]
        return [dominant_basis(x, b.shape[1])[0] for x, b in zip(groups, bases, strict=True)]

    return lax.fori_loop(0, constants.STEPS, step, lax.stop_gradient(bases))


def _linear(
    points: Points, dims: tuple[int, ...], recipe: Recipe, key: Array | None
) -> tuple[list[Matrix], Integer, Decomposition]:
    """Linear subspaces of these dimensions: reduce, decompose and recover."""
    n = points.shape[1]
    axes = dominant_basis(points.T, sum(dims))[0] if sum(dims) < n else None
    problem = clustering_operators(
        points if axes is None else matmul(points, axes),
        dims,
        least_degree(dims, n) if recipe.degree is None else recipe.degree,
        whiten=recipe.method != "published",
    )
    found = decompose(
        problem.operators,
        dims=problem.dims,
        domain=problem.domain,
        codomain=problem.codomain,
        method=recipe.method,
        key=key,
        check=False,
    )
    bases = [basis if axes is None else matmul(axes, basis) for basis in problem.recover(found)]
    status = first_failure(
        (Status.NOT_FINITE, jnp.all(jnp.isfinite(points))),
        (Status.RANK_DEFICIENT, jnp.min(problem.independence) > tolerance(points)),
    )
    bases = _refitted(points, bases) if recipe.polish else bases
    return bases, either_failure(status, found.status), found


def _flatten(basis: Matrix, centre: Vector, height: Scalar) -> tuple[Matrix, Vector]:
    """An affine subspace as a basis and an offset, from the span of its (x − centre, height)."""
    last = basis[-1]
    point = matmul(basis[:-1], last) / jnp.sum(abs2(last))
    directions = dominant_basis(basis[:-1] - jnp.outer(point, last), len(last) - 1)[0]
    point = centre + height * point
    return directions, point - matmul(directions, matmul(point, directions))


def _uncertainty(points: Points, own: Array, basis: Matrix, affine: bool) -> Scalar:
    """The way from a subspace to the least-squares fit of its points, and that fit's own error."""
    size = jnp.sum(own).astype(points.dtype)
    x = jnp.where(own[:, None], points, 0)
    x = jnp.where(own[:, None], x - jnp.sum(x, axis=0, keepdims=True) / size, 0) if affine else x
    inside = matmul(x, basis)
    residuals, covariance = x - matmul(inside, basis.T), inverse(cross(inside, inside))
    step = matmul(covariance, cross(inside, residuals))
    variance = jnp.sum(abs2(residuals - matmul(inside, step))) / (size - basis.shape[1] - affine)
    error = jnp.sqrt(jnp.sum(abs2(step)) + variance * jnp.trace(covariance))
    return jnp.where((error < 1) & (size > basis.shape[1] + affine), error, 1)


def _separate(points: Points, recipe: Recipe, key: Array | None) -> Separated:
    scale = lax.stop_gradient(jnp.max(jnp.abs(points)))
    scale = jnp.where(scale > 0, scale, 1)
    x, n = points / scale, points.shape[1]
    if recipe.affine:
        centre = jnp.mean(x, axis=0)
        height = jnp.sqrt(jnp.mean(abs2(x - centre[None])) * n)
        lifted = jnp.column_stack([x - centre[None], jnp.full(len(x), height)])
        spans, status, found = _linear(lifted, tuple(dim + 1 for dim in recipe.dims), recipe, key)
        flats = [_flatten(span, centre, height) for span in spans]
        bases, offsets = [flat[0] for flat in flats], jnp.stack([flat[1] for flat in flats])
    else:
        bases, status, found = _linear(x, recipe.dims, recipe, key)
        offsets = jnp.zeros((len(bases), n), x.dtype)
    labels = nearest(x, bases, offsets)
    x, still = lax.stop_gradient((x, bases))
    errors = [_uncertainty(x, labels == j, basis, recipe.affine) for j, basis in enumerate(still)]
    uncertainty = no_derivative("uncertainty", jnp.stack(errors), points)
    return Separated(labels, bases, scale * offsets, status, found, uncertainty)


_compiled = jax.jit(_separate, static_argnums=1)


def separate(points: Points, recipe: Recipe, key: Array | None) -> Separated:
    """A caller's own method runs outside our jit, as in ``decompose``, so it may use NumPy."""
    return (_separate if callable(recipe.method) else _compiled)(points, recipe, key)
