"""``cluster_subspaces``."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvsd_jax.applications.clustering import constants
from rvsd_jax.applications.clustering.algebraic import Recipe, nearest, separate
from rvsd_jax.applications.clustering.decomposed import Decomposed, decompositions
from rvsd_jax.applications.clustering.flats import Flats
from rvsd_jax.applications.clustering.graphs import Sample
from rvsd_jax.applications.clustering.operators import check_dims, check_points
from rvsd_jax.applications.clustering.partition import partition
from rvsd_jax.applications.starts import Start, Started
from rvsd_jax.backend.entry import entry_point
from rvsd_jax.backend.masking import maskable
from rvsd_jax.core.options import Method, OwnMethod
from rvsd_jax.core.pipeline import decompose
from rvsd_jax.core.result import Decomposition, Verdict, checked
from rvsd_jax.core.status import Status
from rvsd_jax.core.unknown_count import clear_decomposition
from rvsd_jax.linalg.arrays import generator, is_traced, matmul
from rvsd_jax.linalg.checks import check_choice, positive_integer, require_finite
from rvsd_jax.linalg.inputs import as_inexact, as_numbers, double_precision, working_dtype

_DEPENDENT = (
    "the subspaces are not independent at this degree, they intersect, or dims are wrong; try a "
    "higher degree, or polish=True"
)
CAUSES = {
    Status.RANK_DEFICIENT: _DEPENDENT,
    Status.DEGENERATE: _DEPENDENT,
    Status.WRONG_SIZES: "the subspaces found do not have these dims; try polish=True",
    Status.TOO_NOISY: (
        "no clear split into distinct subspaces: the number of clusters is wrong, or was not given "
        "and does not show, or the points are too noisy; check=False returns the best guess"
    ),
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Clustering(Verdict, Started):
    """Cluster j lies near ``offsets[j]`` plus the span of ``bases[j]``.

    Attributes:
        labels: Shape (points,). The cluster of each point.
        bases: Orthonormal columns for each subspace.
        offsets: Shape (s, n). The point of each subspace nearest the origin; 0 for a linear one.
        status: An integer from :class:`Status`.
        model: The mixture that labels new points, after a plain call that polishes.
        start_code: ``start`` as a number: whether the answer was polished from the
            "decomposition" or from a "spectral" clustering.
        decomposition: That of the points' :func:`clustering_operators`. It is None if the default
            found none: the spectra of the tensored points have no gap, or no blocks are clear.
        uncertainty: Shape (s,). The expected error of each subspace given its points, as the root
            sum of squared sines. It is 1 if they do not determine it. It has no derivative.
        overlap: Shape (s,). The share of each cluster's points that ``model`` expects to belong
            to another, with each point left out of the fit. It is None without a model.
    """

    labels: Array = field(repr=False)
    bases: list[Array] = field(repr=False)
    offsets: Array = field(repr=False)
    status: Array
    model: Flats | None = field(default=None, repr=False)
    start_code: Array | None = field(default=None, repr=False)
    decomposition: Decomposition | None = field(default=None, repr=False)
    uncertainty: Array | None = None
    overlap: Array | None = None

    @property
    def dims(self) -> tuple[int, ...]:
        """The dimension of each subspace."""
        return tuple(basis.shape[-1] for basis in self.bases)

    @entry_point
    def predict(self, points: Any) -> Array:
        """The labels of new points."""
        if np.ndim(points) != 2 or np.shape(points)[1] != self.offsets.shape[1]:
            raise ValueError(f"points must be rows of length {self.offsets.shape[1]}")
        if self.model is not None:
            return jnp.asarray(self.model.predict(_finite(points)), jnp.int32)
        return nearest(as_inexact(points, "points"), self.bases, self.offsets)


def _finite(points: Any) -> np.ndarray:
    x = double_precision(points, "points")
    require_finite("the points", x)
    return x


def _polished(
    points: Any,
    count: int | None,
    dims: tuple[int, ...] | None,
    affine: bool | None,
    method: Method | OwnMethod | None,
    key: Array | None,
) -> Clustering:
    x, dtype = _finite(points), working_dtype(points.dtype)
    scale, rng = np.abs(x).max() or 1, generator(key)

    def solve(operators: np.ndarray, visible: int) -> Decomposition | None:
        if method is None:
            return clear_decomposition(operators, visible, rng)
        return decompose(operators, count, method=method, key=key, check=False)

    def decomposed(x: np.ndarray, sample: Sample) -> Iterator[Decomposed]:
        if method is None or dims is None:
            yield from decompositions(sample, count, affine, solve, rng)
        else:
            alone = _algebraic(x, Recipe(dims, bool(affine), None, method, False), key)
            assert alone.decomposition is not None
            labels = np.unique(np.asarray(alone.labels), return_inverse=True)[1]
            yield Decomposed(alone.decomposition, labels, sum(dims) + len(dims) * bool(affine))

    def put(values: Any, kind: Any = dtype) -> Array:
        return jax.device_put(np.asarray(values, kind))

    found = partition(x / scale, count, dims, affine, decomposed, rng)
    model = found.model
    return Clustering(
        labels=put(found.labels, np.int32),
        bases=[put(each.basis) for each in found.subspaces],
        offsets=put([scale * each.offset for each in found.subspaces]),
        status=put(Status.OK if found.distinct else Status.TOO_NOISY, np.int32),
        model=model._replace(origin=model.origin * scale, projection=model.projection / scale),
        start_code=put(found.start, np.int32),
        decomposition=found.decomposition,
        uncertainty=put([each.uncertainty for each in found.subspaces]),
        overlap=put(found.overlap),
    )


def _algebraic(points: Any, recipe: Recipe, key: Array | None) -> Clustering:
    """Points on the host lose their offset there, before JAX's dtype can round them."""
    fits = is_traced(points) or np.can_cast(points.dtype, working_dtype(points.dtype))
    if fits or not recipe.affine:
        found = separate(as_inexact(points, "points"), recipe, key)
    else:
        x = double_precision(points, "points")
        origin = np.nan_to_num(x[0], posinf=0, neginf=0)
        found = separate(as_inexact(x - origin, "points"), recipe, key)
        shift = as_inexact(origin, "points")
        shifts = [shift - matmul(basis, matmul(shift, basis)) for basis in found.bases]
        found = found._replace(offsets=found.offsets + jnp.stack(shifts))
    return Clustering(**found._asdict(), start_code=jax.device_put(np.int32(Start.DECOMPOSITION)))


@entry_point
@maskable
def cluster_subspaces(
    points: Any,
    num_clusters: int | None = None,
    *,
    dims: Sequence[int] | None = None,
    affine: bool | None = None,
    polish: bool = True,
    degree: int | None = None,
    method: Method | OwnMethod | None = None,
    key: Array | None = None,
    check: bool = True,
) -> Clustering:
    """Group points that lie near a union of linear or affine subspaces.

    Args:
        points: Real, with a row for each point.
        num_clusters: At most 200. If None, the length of ``dims``, or else chosen from the data.
        dims: The subspaces' dimensions, in the order wanted. If None they come from the data.
        affine: Whether the subspaces miss the origin. None allows both, or means False without
            ``polish`` and under a transformation.
        polish: False is the decomposition alone, which needs ``dims``. True, in a plain call,
            chooses degree and ranks from the data, adds spectral starts and refines them by EM,
            in time linear in the number of points. Under jit, vmap or grad it needs ``dims``, and
            fits the decomposition's subspaces again to the points nearest to each.
        degree: Without ``polish``: 2 needs independent subspaces, and higher degrees allow more.
            None takes the least that the dimensions allow.
        method: As in :func:`decompose`. None is "spectral", or, in a plain call that polishes,
            a split in NumPy, which compiles nothing.
        key: A JAX random key. None stands for one fixed key, so results repeat.
        check: As in ``decompose``.

    Returns:
        A :class:`Clustering`. For points of shape (N, n), ``labels`` has shape (N,), ``bases[j]``
        has (n, dims[j]), ``offsets`` has (num_clusters, n) and ``uncertainty`` (num_clusters,).

    Raises:
        ValueError: A shape or an option is wrong.
        DecompositionError: The clusters are not distinct, or no count was given and none shows.

    >>> t = np.arange(1.0, 21.0)[:, None]
    >>> labels = cluster_subspaces(np.vstack([t * [1, 0, 1], t * [0, 1, 1]]), 2).labels
    >>> len(set(labels[:20].tolist())), len(set(labels.tolist()))
    (1, 2)
    """
    points = (as_inexact if is_traced(points) else as_numbers)(points, "points")
    check_points(points)
    shape = points.shape
    dims = None if dims is None else check_dims(dims, shape[1])
    count = None if num_clusters is None else positive_integer("num_clusters", num_clusters)
    if dims is not None:
        if count not in (None, len(dims)):
            raise ValueError(f"num_clusters is {count}, but dims lists {len(dims)} subspaces")
        count = len(dims)
    if (count or 1) > shape[0]:
        raise ValueError(f"{shape[0]} sample(s) cannot form {count} clusters")
    if (count or 1) > constants.MOST_CLUSTERS:
        raise ValueError(f"there can be at most {constants.MOST_CLUSTERS} clusters, not {count}")
    if degree is not None and (polish or positive_integer("degree", degree) < 2):
        raise ValueError("degree must be at least 2, and applies only with polish=False")
    if method is not None and not callable(method):
        check_choice("method", method, Method)
    if polish and not is_traced(points, key):
        result = _polished(points, count, dims, affine, method, key)
    elif dims is None:
        raise ValueError("give dims under jit, vmap or grad, and with polish=False")
    else:
        recipe = Recipe(dims, bool(affine), degree, method or "spectral", polish)
        result = _algebraic(points, recipe, key)
    return checked(result, ("bases", "offsets"), CAUSES) if check else result
